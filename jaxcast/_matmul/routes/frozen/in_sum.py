"""Multiplies the weights by each row, and sums. Unlike a dot, a sum fuses with the decoding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._bits import lanes
from jaxcast._cast.astype import astype
from jaxcast._formats.formats import format_of
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.product import in_order, joined
from jaxcast._matmul.routes.frozen.decoding import decoded, decoder, for_each_element
from jaxcast._matmul.routes.task import Task
from jaxcast._scaled.quantized import Quantized

#: If a GPU's sum reads each 4-bit code more often than this, XLA first stores them all as bytes.
_REREADS = 8


def multiply(task: Task) -> Array:
    product, platform, (x_axes, axes) = task.product, task.target.platform, task.axes
    x, frozen = astype(task.dense_rows(), product.sum_dtype), task.second
    dtypes, shared = (*frozen.roundings, x.dtype), sorted(axes.batch + axes.summed)
    partner = dict(zip(axes.batch + axes.summed, x_axes.batch + x_axes.summed, strict=True))
    rows = joined(x, [x_axes.kept, *([partner[axis]] for axis in shared)])

    def sums_of(rows: Array, frozen: Frozen) -> Array:
        """One reduction for all of these rows, so that the weights are read and decoded once."""
        q = frozen.weights()
        spread = [lax.broadcast_in_dim(row, q.shape, shared) for row in rows]
        if platform == "cuda":
            return jnp.stack(_sums_decoded_by_reducer(spread, q, dtypes, axes.summed))
        return jnp.stack(_sums(spread, decoded(q, dtypes, platform), axes.summed))

    if platform == "cuda" and len(frozen.shape) - 1 not in axes.summed:
        # XLA fuses a sum down columns only if its state is under 12 bytes, so take one row each.
        sums = _for_each_row(lambda row, frozen: sums_of(row[None], frozen)[0], rows, frozen)
    else:
        sums = sums_of(rows, frozen)

    of_x, of_weights = map(product.destinations, product.factors)
    order = [of_x[axis] for axis in x_axes.kept] + [of_weights[axis] for axis in sorted(of_weights)]
    sums = sums.reshape([product.shapes[product.wanted][axis] for axis in order])
    return astype(in_order(sums, order), product.dtype)


def _for_each_row(function: Callable[[Array, Frozen], Array], rows: Array, frozen: Frozen) -> Array:
    """A `vmap` over the rows. XLA would store codes that many of them share, as bytes."""
    if frozen.layer is not None:  # Each row picks the entries anew.
        picking = jax.vmap(lambda row, it: function(row, dataclasses.replace(frozen, layer=it)))
        return picking(rows, lax.broadcast(frozen.layer, [len(rows)]))
    runs = [(rows[i : i + _REREADS], frozen) for i in range(0, len(rows), _REREADS)]
    if len(runs) > 1:  # The barriers stop XLA from unpacking the codes once for all runs.
        runs = list(map(lax.optimization_barrier, runs))
    return jnp.concatenate([jax.vmap(function, (0, None))(*run) for run in runs])


def _added(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _sums(rows: list[Array], weight: Array, axes: tuple[int, ...]) -> list[Array]:
    terms = [row * weight for row in rows]
    # A CPU stores the operand of a long reduction, unless that has several results. The barrier
    # keeps XLA from dropping the spare one.
    spare = [jnp.zeros_like(weight)] if len(rows) == 1 else []
    zeros = [weight.dtype.type(0)] * len(terms + spare)
    return lax.optimization_barrier(lax.reduce(terms + spare, zeros, _added, axes))[: len(rows)]


def _sums_decoded_by_reducer(
    rows: list[Array], q: Quantized, dtypes: Sequence[Any], axes: tuple[int, ...]
) -> list[Array]:
    """For a GPU, where XLA's cost model often prefers to store a weight that takes work to decode.

    It cannot store what the reducer computes. Each of the reducer's operands is either raw, with an
    element's codes and the rows' entries, or else holds sums in the place of those entries.
    """
    dtype, parts = rows[0].dtype, jax.tree.leaves(q)
    decode, formats = decoder(q, dtypes, "cuda"), [format_of(part.dtype) for part in parts]
    codes = [
        jnp.broadcast_to(for_each_element(lanes.load(part, format, "cuda"), q), q.shape)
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
