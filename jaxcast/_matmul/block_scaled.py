"""MX and NVFP4 products on the block-scaled tensor cores of a B200, through `lax.scaled_dot`.

Only a lowering knows the GPU. So the ordinary product is always traced, and this one takes its
place where the GPU has those cores. XLA then drops the ordinary one as unused.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _compat
from jaxcast._cast.astype import astype
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._matmul.gradients import with_derivative_of
from jaxcast._matmul.operations import MATRICES, FactorAxes, Part, Product, joined
from jaxcast._matmul.rounding import Rounder
from jaxcast._matmul.scaling import times_both_on_a_gpu
from jaxcast._matmul.targets import Target, for_the_target
from jaxcast._scaled.quantized import Quantized, blocks_in

_E4M3, _E5M2, _FLOAT4 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
#: For each dtype of scale, the length of block and the elements that the tensor cores take.
_HARDWARE = {"float8_e8m0fnu": (32, (_E4M3, _E5M2, _FLOAT4)), _E4M3: (16, (_FLOAT4,))}


class Source(NamedTuple):
    """A factor before it is rounded. Frozen weights are rounded already, and have no `rounder`."""

    operand: Any
    rounder: Rounder | None


def _hardware_takes(element: Any, scale: str, length: int) -> bool:
    block, elements = _HARDWARE.get(scale, (None, ()))
    is_compiled = element != _FLOAT4 or _compat.SCALED_DOT_TAKES_FLOAT4
    return length == block and element in elements and is_compiled


def is_block_scaled(format: Any) -> bool:
    """Whether the tensor cores take a factor that a recipe rounds to this format."""
    if not isinstance(format, ScaledFormat) or format.block is None:
        return False
    length = format.block[-1] if isinstance(format.block, tuple) else format.block
    return _hardware_takes(format.element, format.scale, length)


def _scale_dtype(product: Product, part: Part, source: Source) -> str | None:
    """That of a factor that the tensor cores take, or None."""
    if source.rounder is not None:
        format: Any = source.rounder.format
        return format.scale if is_block_scaled(format) else None
    q = jax.eval_shape(lambda frozen: frozen.weights, source.operand)
    summed = product.axes(part).summed
    sizes = (1,) * q.ndim + blocks_in(q).sizes
    blocked = {axis: size for axis, size in enumerate(sizes[-q.ndim :]) if size != 1}
    if len(summed) != 1 or list(blocked) != list(summed):
        return None
    is_taken = _hardware_takes(q.data.dtype.name, q.scale.dtype.name, blocked[summed[0]])
    is_one_array = q.tensor_scale is None or q.tensor_scale.ndim == 0
    return q.scale.dtype.name if is_taken and is_one_array else None


def can_take(product: Product, sources: Sequence[Source]) -> bool:
    lengths = [length for shape in product.shapes for length in shape]
    if not product.is_dot or product.sum_dtype != np.float32:
        return False
    if not all(isinstance(length, int) and length > 0 for length in lengths):
        return False
    first, second = map(functools.partial(_scale_dtype, product), product.factors, sources)
    return first is not None and first == second


def on_tensor_cores(product: Product, sources: Sequence[Source], ordinary: Array) -> Array:
    """The product of sources that it `can_take`, or on any other hardware the `ordinary` one."""
    arrays = [(x, None if rounder is None else rounder.key) for x, rounder in sources]
    rounders = [None if rounder is None else rounder._replace(key=None) for _, rounder in sources]

    def choose(target: Target, ordinary: Array, arrays: Any) -> Array:
        if not target.has_block_scaled_cores:
            return ordinary
        keyed = [
            Source(operand, None if rounder is None else rounder._replace(key=key))
            for (operand, key), rounder in zip(arrays, rounders, strict=True)
        ]
        return scaled_product(product, keyed)

    chosen = functools.partial(for_the_target, choose, product)
    return with_derivative_of(lambda ordinary, _: ordinary, chosen)(ordinary, arrays)


def scaled_product(product: Product, sources: Sequence[Source]) -> Array:
    """The product by `lax.scaled_dot`, which any platform can run."""
    first, second = (
        _operand(source, product.axes(part))
        for part, source in zip(product.factors, sources, strict=True)
    )
    total = lax.scaled_dot(
        first.data,
        second.data,
        lhs_scale=first.scale,
        rhs_scale=second.scale,
        dimension_numbers=MATRICES,
        preferred_element_type=np.float32,
    )
    total = times_both_on_a_gpu(total, first.tensor_scale, second.tensor_scale)
    return product.from_matrices(astype(total, product.dtype))


class _Operand(NamedTuple):
    data: Array  # [batch, kept, summed], in whole blocks
    scale: Array  # [batch, kept, blocks]
    tensor_scale: Array


def _operand(source: Source, axes: FactorAxes) -> _Operand:
    # The result's axes come in the order that each factor has them.
    groups = [axes.batch, tuple(sorted(axes.kept)), axes.summed]
    if source.rounder is None:
        q = source.operand.weights
        data, scale = joined(q.data, groups), joined(q.scale, groups)
    else:
        q, data, scale = _rounded(source.rounder, source.operand, groups)
    length, _ = _HARDWARE[scale.dtype.name]
    padding = [(0, 0, 0), (0, 0, 0), (0, scale.shape[2] * length - data.shape[2], 0)]
    data = lax.pad(data, data.dtype.type(0), padding)
    return _Operand(data, scale, jnp.float32(1) if q.tensor_scale is None else q.tensor_scale)


def _rounded(
    rounder: Rounder, x: Array, groups: Sequence[tuple[int, ...]]
) -> tuple[Quantized, Array, Array]:
    """`x` quantized, and its elements and each row's scales as [batch, kept, summed]."""
    batch, kept, summed = groups
    # A cotangent's random bits depend on the order of its elements, so it is transposed afterwards.
    is_transposed = min(summed, default=0) < min(kept, default=0)
    if is_transposed:
        q = rounder.quantized(joined(x, [batch, summed, kept]), FactorAxes((0,), (2,), (1,)))
    else:
        q = rounder.quantized(joined(x, groups), FactorAxes((0,), (1,), (2,)))
    data, scale = (q.data.mT, q.scale.mT) if is_transposed else (q.data, q.scale)
    assert isinstance(rounder.format, ScaledFormat)
    across = rounder.format.block[:-1] if isinstance(rounder.format.block, tuple) else ()
    for axis, size in zip((1, 0), reversed(across), strict=False):  # a tile's rows share its scale
        rows = data.shape[axis]
        scale = lax.slice_in_dim(
            jnp.repeat(scale, rows if size < 0 else size, axis), 0, rows, 1, axis
        )
    return q, data, scale
