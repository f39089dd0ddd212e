"""A ragged dot as plain dots, which read only the experts whose groups have rows.

Rows that lie past the last group give zeros. The gradient of the rows is a ragged dot too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._matmul.factors import Factor, Frozen
from jaxcast._matmul.operations import LHS, RESULT, RHS, AxisGroups, Dot, Part, RaggedDot
from jaxcast._matmul.product import Product
from jaxcast._matmul.routes.task import Task
from jaxcast._scaled.moves import indexable_rank

#: Gives a plain dot's product, by whichever route fits it.
_Compute = Callable[[Task], Array]

#: A tile's rows are a multiple of this, as a GPU's matrix instructions have them.
_TILE_STEP = 16


def suits(task: Task) -> bool:
    """Whether the weights' first axis has an expert for each group, and no block spans two."""
    product, operation, frozen = task.product, task.product.operation, task.second
    if not isinstance(operation, RaggedDot) or product.factors[1] != RHS:
        return False
    if task.target.is_partitioned:  # XLA would gather experts that are split among devices.
        return False
    if operation.group_axes != (0,) or operation.params.get("group_offset") is not None:
        return False
    if task.rest[0].ndim != 1 or frozen.index_shape or any(0 in it for it in product.shapes):
        return False
    return _indexed(frozen) <= indexable_rank(frozen.stack)


def by_row(task: Task, compute: _Compute) -> Array:
    """For few rows: one dot with no loop, in which each row picks its own expert."""
    product, ends = task.product, _ends(task)
    axes, groups = _ragged_axes(product), product.groups
    rows = lax.iota(np.int32, product.shapes[LHS][axes[LHS]])
    # A row past the last group reads that group's expert again.
    group = _group_of(jnp.minimum(rows, ends[-1] - 1), ends)
    groups = groups._replace(
        rows=tuple(tuple(it for it in groups.rows[part] if it != axes[part]) for part in axes),
        batch=tuple((axes[part], *groups.batch[part]) for part in axes),
    )
    lhs, (_, *expert), result = product.shapes
    dot = product._replace(
        operation=Dot(()), groups=groups, shapes=(lhs, (len(rows), *expert), result)
    )
    sums = compute(Task(task.target, dot, task.first, _experts(task.second, group), ()))
    return _where_rows(rows < ends[-1], axes[product.wanted], sums, jnp.zeros_like(sums))


def by_group(task: Task, compute: _Compute) -> Array:
    """A loop over tiles of rows, each within one group. At most one expert is wide at a time."""
    product, x, ends = task.product, task.dense_rows(), _ends(task)
    axes = _ragged_axes(product)
    source, destination = axes[product.factors[0]], axes[product.wanted]
    length = x.shape[source]
    tile = _tile_length(task, length)
    dot = _of_one_expert(product, tile)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, result = state
        group = _group_of(done, ends)
        start, end = jnp.minimum(done, length - tile), jnp.minimum(done + tile, ends[group])
        rows = Factor(lax.dynamic_slice_in_dim(x, start, tile, source))
        sums = compute(Task(task.target, dot, rows, _experts(task.second, group), ()))
        places = start + lax.iota(np.int32, tile)
        before = lax.dynamic_slice_in_dim(result, start, tile, destination)
        sums = _where_rows((done <= places) & (places < end), destination, sums, before)
        return end, lax.dynamic_update_slice_in_dim(result, sums, start, destination)

    zeros = jnp.zeros(product.shapes[product.wanted], product.dtype)
    filled = jnp.minimum(ends[-1], length)
    return lax.while_loop(lambda state: state[0] < filled, step, (jnp.int32(0), zeros))[1]


def _tile_length(task: Task, length: int) -> int:
    """Twice an even share of the rows, so that most groups take one tile."""
    if not isinstance(length, int):
        return length
    steps = -(-2 * length // (len(task.rest[0]) * _TILE_STEP))
    return min(steps * _TILE_STEP, length)


def _ends(task: Task) -> Array:
    return jnp.cumsum(astype(task.rest[0], np.int32, overflow="saturate"), dtype=np.int32)


def _group_of(rows: Array, ends: Array) -> Array:
    """The first group that ends after each row, which is never an empty one."""
    return lax.argmax(
        rows[..., None] < lax.expand_dims(ends, range(rows.ndim)), rows.ndim, np.int32
    )


def _indexed(frozen: Frozen) -> int:
    """How many axes of the stack lie before an expert's own."""
    return 1 if frozen.layer is None else frozen.indexed + 1


def _experts(frozen: Frozen, group: Array) -> Frozen:
    layer = group if frozen.layer is None else frozen.layer * frozen.shape[0] + group
    return dataclasses.replace(frozen, layer=layer, indexed=_indexed(frozen))


def _ragged_axes(product: Product) -> dict[Part, int]:
    """The axis of each part that the groups lie along."""
    assert isinstance(product.operation, RaggedDot)
    axis, rows = product.operation.ragged_axis, product.groups.rows
    return {LHS: axis, RHS: 0, RESULT: rows[RESULT][rows[LHS].index(axis)]}


def _of_one_expert(product: Product, tile: int) -> Product:
    """The dot of this many rows with weights that lack the axis of groups."""
    shapes = [
        (*shape[:axis], *(() if part == RHS else (tile,)), *shape[axis + 1 :])
        for shape, (part, axis) in zip(product.shapes, _ragged_axes(product).items(), strict=True)
    ]
    groups = ((lhs, tuple(axis - 1 for axis in rhs), result) for lhs, rhs, result in product.groups)
    return product._replace(operation=Dot(()), groups=AxisGroups(*groups), shapes=tuple(shapes))


def _where_rows(condition: Array, axis: int, yes: Array, no: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(condition, yes.shape, [axis]), yes, no)
