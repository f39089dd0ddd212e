"""Products with a `Quantized` weight in plain `lax` operations, for a lowering to call.

Where the compiler may split them across devices, none reshapes the elements. That would move them
whenever a block straddles two shards.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._bits import lanes
from jaxcast._cast.astype import astype
from jaxcast._formats.formats import BFLOAT16, format_of, holds
from jaxcast._formats.parser import parse_scaled
from jaxcast._matmul.narrow_axes import Axes
from jaxcast._matmul.powers import exponent_of, power_of_two, shifted
from jaxcast._scaled import elements
from jaxcast._scaled.blocks import at_rank
from jaxcast._scaled.quantize import dequantize
from jaxcast._scaled.quantized import Quantized, blocks_in
from jaxcast._scaled.scales import Scales
from jaxcast._scaled.stages import DequantizeStage, Hardware
from jaxcast._xla import ordering


def _for_each_element(per_block: Array, q: Quantized) -> Array:
    """Repeats each block's entry for its elements. The result broadcasts to their shape."""
    result = at_rank(per_block, q.ndim)
    for axis, size in enumerate(blocks_in(q).block_shape(q.shape)):
        if result.shape[axis] not in (1, q.shape[axis]):
            before, (count, *after) = result.shape[:axis], result.shape[axis:]
            runs = jnp.broadcast_to(
                lax.expand_dims(result, [axis + 1]), (*before, count, size, *after)
            )
            result = runs.reshape(*before, count * size, *after)
            result = lax.slice_in_dim(result, 0, q.shape[axis], axis=axis)
    return result


def _decoder(q: Quantized, dtype: Any, platform: str) -> Callable[..., Array]:
    """`dequantize` as an elementwise function of the leaves of `q`, with its blocks repeated."""
    format, structure = parse_scaled(q.format), jax.tree.structure(q)
    stage = DequantizeStage(format, blocks_in(q), dtype)
    # Only a GPU is known not to flush subnormals.
    hardware = Hardware(multiplies=platform == "cuda" and elements.multiplies_once(format, dtype))

    def decode(*leaves: Array) -> Array:
        parts = jax.tree.unflatten(structure, leaves)
        scales = Scales(parts.scale, parts.tensor_scale, parts.zero_point)
        return stage.compute(hardware, parts.data, scales, None)

    return decode


def _decoded(q: Quantized, dtype: Any, platform: str) -> Array:
    return _decoder(q, dtype, platform)(
        *(_for_each_element(part, q) for part in jax.tree.leaves(q))
    )


def decoding_in_sum(x: Array, q: Quantized, axes: Axes, wide: Any, platform: str) -> Array:
    """Multiplies the weight by each row, and sums. Unlike a dot, a sum fuses with the decoding."""
    free, shared = axes.x_free(x.ndim), axes.weight_batch + axes.weight_summed
    partner = dict(zip(shared, axes.x_batch + axes.x_summed, strict=True))
    rows = jnp.transpose(astype(x, wide), [*free, *(partner[axis] for axis in sorted(shared))])
    row_shape = rows.shape[: len(free)]
    rows = rows.reshape(math.prod(row_shape), *rows.shape[len(free) :])

    def sums_of(rows: Array) -> Array:
        """One reduction for all of these rows, so that the weight is read and decoded once."""
        spread = [lax.broadcast_in_dim(row, q.shape, sorted(shared)) for row in rows]
        if platform == "cuda":
            return jnp.stack(_sums_decoded_by_reducer(spread, q, axes.weight_summed))
        return jnp.stack(_sums(spread, _decoded(q, wide, platform), axes.weight_summed))

    if platform == "cuda" and q.ndim - 1 not in axes.weight_summed:
        # XLA fuses a sum down columns only if its state is under 12 bytes, so take one row each.
        sums = jax.vmap(lambda row: sums_of(row[None])[0])(rows)
    else:
        sums = sums_of(rows)

    kept = [axis for axis in range(q.ndim) if axis not in axes.weight_summed]
    batch = [len(free) + kept.index(axis) for axis in axes.weight_batch]
    outputs = [len(free) + kept.index(axis) for axis in axes.weight_free(q.ndim)]
    sums = sums.reshape(*row_shape, *sums.shape[1:])
    return jnp.transpose(sums, [*batch, *range(len(free)), *outputs])


def _added(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _sums(rows: list[Array], weight: Array, axes: tuple[int, ...]) -> list[Array]:
    terms = [row * weight for row in rows]
    # A CPU stores the operand of a long reduction, unless that has several results. The barrier
    # keeps XLA from dropping the spare one.
    spare = [jnp.zeros_like(weight)] if len(rows) == 1 else []
    zeros = [weight.dtype.type(0)] * len(terms + spare)
    return lax.optimization_barrier(lax.reduce(terms + spare, zeros, _added, axes))[: len(rows)]


def _sums_decoded_by_reducer(rows: list[Array], q: Quantized, axes: tuple[int, ...]) -> list[Array]:
    """For a GPU, where XLA's cost model often prefers to store a weight that takes work to decode.

    It cannot store what the reducer computes. Each of the reducer's operands is either raw, with an
    element's codes and the rows' entries, or else holds sums in the place of those entries.
    """
    dtype, parts = rows[0].dtype, jax.tree.leaves(q)
    decode, formats = _decoder(q, dtype, "cuda"), [format_of(part.dtype) for part in parts]
    codes = [
        jnp.broadcast_to(_for_each_element(lanes.load(part, format, "cuda"), q), q.shape)
        for part, format in zip(parts, formats, strict=True)
    ]
    not_raw = [np.False_, *(code.dtype.type(0) for code in codes)]

    def settled(state: Sequence[Array]) -> list[Array]:
        is_raw, *codes = state[: len(not_raw)]
        weight = decode(*map(lanes.store, codes, formats))
        return [lax.select(is_raw, entry * weight, entry) for entry in state[len(not_raw) :]]

    state = lax.reduce(
        [jnp.ones(q.shape, bool), *codes, *rows],
        [*not_raw, *[dtype.type(0)] * len(rows)],
        lambda first, second: [*not_raw, *_added(settled(first), settled(second))],
        axes,
    )
    # Without the barrier, XLA crashes in pruning the unused results of such a reducer. A sum of one
    # term may never have met the reducer.
    return settled(lax.optimization_barrier(state))


def with_wide_weight(
    x: Array, q: Quantized, axes: Axes, wide: Any, platform: str, precision: Any, partitioned: bool
) -> Array:
    """An ordinary dot. With many rows, decoding the weight first costs little beside it."""

    def dot(x: Array, weight: Array) -> Array:
        rows = astype(x, weight.dtype)
        return lax.dot_general(rows, weight, axes.dimension_numbers, precision, wide)

    if platform != "cpu" and wide == np.float32 and _scales_can_wait(q, axes):
        weight, scale = _elements_and_scale(q, x.dtype, platform)
        result = dot(x, weight)
        return result * _along_result(scale, axes, result.ndim)

    # XLA would otherwise decode every layer's weight before the first product.
    x, scale = ordering.together(x, q.scale, platform)
    q = dataclasses.replace(q, scale=scale)
    is_wide = platform == "cpu" or wide == np.float64  # a CPU has no narrow dots
    dtype = wide if is_wide else x.dtype
    if platform == "cpu" and not partitioned:
        return dot(x, dequantize(q, dtype))  # which uses the processor's arithmetic where it can
    return dot(x, _decoded(q, dtype, platform))


def _scales_can_wait(q: Quantized, axes: Axes) -> bool:
    """Whether each sum has one scale, which can then be applied after it."""
    scale_shape = at_rank(q.scale, q.ndim).shape
    is_plain = q.zero_point is None and q.tensor_scale is None
    is_plain &= elements.is_moderate(parse_scaled(q.format))
    return is_plain and all(scale_shape[axis] == 1 for axis in axes.weight_summed)


def _elements_and_scale(q: Quantized, dtype: Any, platform: str) -> tuple[Array, Array]:
    """Elements that a dot with rows of `dtype` can take, and the float32 scale of its sums."""
    element, scale = format_of(q.data.dtype), _for_each_element(astype(q.scale, np.float32), q)
    if platform == "cuda":
        # XLA widens the elements inside the dot's kernel, but only if nothing else is done to them.
        # So from fp8, where the widening is exact anyway, this does without astype's guard.
        dtype = dtype if holds(format_of(dtype), element) else np.float32
        is_float8 = element.name in ("float8_e4m3fn", "float8_e5m2")
        return q.data.astype(dtype) if is_float8 else astype(q.data, dtype), scale
    # With the scale's exponent in the elements, a sum is about as large as its result.
    dtype = dtype if dtype == jnp.bfloat16 and holds(BFLOAT16, element) else np.float32
    exponent = jnp.clip(exponent_of(scale), -90, 90)
    weight = astype(q.data, dtype) * astype(power_of_two(exponent), dtype)
    return weight, shifted(scale, -exponent)


def _along_result(scale: Array, axes: Axes, rank: int) -> Array:
    """Moves a scale's axes from the weight's places to the result's."""
    free = axes.weight_free(scale.ndim)
    scale = jnp.transpose(scale, [*axes.weight_batch, *free, *axes.weight_summed])
    scale = scale.reshape(scale.shape[: scale.ndim - len(axes.weight_summed)])
    return jnp.expand_dims(scale, range(len(axes.weight_batch), rank - len(free)))
