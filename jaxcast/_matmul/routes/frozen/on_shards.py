"""The CPU's kernel in a program that is split among devices. XLA cannot split the kernel's call.

So each device gets a task of its own, on the weights that it holds, and the rows come to those.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._backends import libraries
from jaxcast._cast.astype import astype
from jaxcast._matmul.factors import Factor
from jaxcast._matmul.operations import AxisGroups
from jaxcast._matmul.product import Product
from jaxcast._matmul.routes.frozen import kernel
from jaxcast._matmul.routes.frozen.weight_shards import labels_of_parts, movable, own_weights
from jaxcast._matmul.routes.task import Machine, Task
from jaxcast._xla.shards import Labels, ShardedSum, Split, Splits

_ONE_DEVICE = Machine("cpu")
#: Gives a shard's product, by whichever route fits it.
_Compute = Callable[[Task], Array]


def suits(task: Task) -> bool:
    """Whether the kernel would take the whole product, if that were on one device."""
    if not task.target.reaches_shards or not kernel.suits(task._replace(target=_ONE_DEVICE)):
        return False
    return all(map(_jax.can_partition, [*task.product.shapes, task.second.stack.shape]))


def multiply(task: Task, compute: _Compute) -> Array:
    product, frozen, first = task.product, task.second, _rows(task)
    labels = _TaskLabels.of(task)
    frozen = dataclasses.replace(frozen, stack=movable(frozen.stack))
    leaves, structure = jax.tree.flatten((frozen, first, task.rest))  # The elements come first.

    of_leaves = labels_of_parts(frozen.stack, labels.stack)
    of_leaves += [] if frozen.layer is None else [labels.weights[: frozen.layer.ndim]]
    of_leaves += [labels.rows for _ in jax.tree.leaves(first)]
    of_leaves += [(None,) * x.ndim for x in task.rest]

    def on_a_shard(splits: Splits, *shards: Array) -> Array:
        frozen, first, rest = jax.tree.unflatten(structure, shards)
        return _terms(Task(_ONE_DEVICE, product, first, frozen, rest), labels, splits, compute)

    result = jax.ShapeDtypeStruct(product.shapes[product.wanted], product.sum_dtype)
    identity = repr((_release(), product, structure))
    total = ShardedSum(on_a_shard, (*of_leaves, labels.result), result, identity)
    return astype(total(*leaves), product.dtype)


@functools.cache
def _release() -> tuple[list[str], int]:
    installed = importlib.metadata.distributions(name="jaxcast")
    return [it.version for it in installed], libraries.INTERFACE


def _rows(task: Task) -> Factor:
    """The rows in float32, or else in a form from which the kernel can sum integers."""
    first = task.first
    if first.scale is not None and first.values.dtype == np.int8:
        return Factor(first.values, first.scale)
    rows = astype(task.dense_rows(), np.float32)
    if first.rounder is not None and kernel.gives_int8_rows(first.rounder):
        return Factor(rows, None, first.original, first.rounder)
    return Factor(rows)


class _TaskLabels(NamedTuple):
    rows: Labels
    weights: Labels
    stack: Labels
    result: Labels

    @staticmethod
    def of(task: Task) -> _TaskLabels:
        product, frozen, (x_axes, axes) = task.product, task.second, task.axes
        weights = tuple(f"weight {axis}" for axis in range(len(frozen.shape)))
        shared = dict(zip(x_axes.batch + x_axes.summed, axes.batch + axes.summed, strict=True))
        rows = tuple(
            weights[shared[axis]] if axis in shared else f"row {axis}"
            for axis in range(task.first.values.ndim)
        )
        entries = (f"entry {axis}" for axis in range(frozen.stack.ndim - len(frozen.entry_shape)))
        stack = (*entries, *weights[len(frozen.index_shape) :])
        result = {
            destination: own[axis]
            for part, own in zip(product.factors, (rows, weights), strict=True)
            for axis, destination in product.destinations(part).items()
        }
        return _TaskLabels(rows, weights, stack, tuple(result[axis] for axis in sorted(result)))


def _terms(task: Task, labels: _TaskLabels, splits: Splits, compute: _Compute) -> Array:
    """One device's part of the sums. `task` has its shards, but still the whole `Product`."""
    frozen, is_here = own_weights(task.second, [splits[label] for label in labels.stack])
    product, of_rows = _of_a_shard(task.product, labels, splits), [splits[it] for it in labels.rows]
    task = task._replace(product=product, first=_own_rows(task, of_rows), second=frozen)
    if is_here is not None:
        task = _with_entries_apart(task)
    if product.is_dot:
        terms = compute(task)
    else:
        (axis,) = task.axes[0].kept
        terms = _ragged_terms(task, of_rows[axis], splits[labels.weights[0]], compute)
    if is_here is None:
        return terms
    is_here = lax.expand_dims(is_here, range(is_here.ndim, len(frozen.shape)))
    terms = jnp.where(task.product.placed(product.factors[1], is_here), terms, np.float32(0))
    return terms.sum(range(len(labels.result), terms.ndim))


def _with_entries_apart(task: Task) -> Task:
    """Leaves any sum over picked entries undone. Their axes come last in the result."""
    product, (x_axes, axes) = task.product, task.axes
    picked = [i for i, axis in enumerate(axes.summed) if axis < len(task.second.index_shape)]
    if not picked:
        return task
    groups, shapes, wanted = list(product.groups), list(product.shapes), product.wanted
    summed, batch = list(groups[wanted]), list(product.groups.batch)
    for part in product.factors:
        batch[part] += tuple(summed[part][i] for i in picked)
        summed[part] = tuple(axis for i, axis in enumerate(summed[part]) if i not in picked)
    batch[wanted] += tuple(len(shapes[wanted]) + i for i in range(len(picked)))
    shapes[wanted] += tuple(task.first.values.shape[x_axes.summed[i]] for i in picked)
    groups[wanted] = tuple(summed)
    apart = AxisGroups(*groups)._replace(batch=tuple(batch))
    # To round the rows again would now give them other blocks.
    first = Factor(task.first.values, task.first.scale)
    return task._replace(product=product._replace(groups=apart, shapes=tuple(shapes)), first=first)


def _of_a_shard(product: Product, labels: _TaskLabels, splits: Splits) -> Product:
    """Its result stays in the dtype of the sums, until the devices have added theirs up."""
    shapes, dtypes = list(product.shapes), list(product.dtypes)
    parts = (*product.factors, product.wanted)
    for part, own in zip(parts, (labels.rows, labels.weights, labels.result), strict=True):
        shapes[part] = tuple(
            n // splits[it].shards for n, it in zip(shapes[part], own, strict=True)
        )
    dtypes[product.wanted] = product.sum_dtype
    return product._replace(shapes=tuple(shapes), dtypes=tuple(dtypes))


def _own_rows(task: Task, splits: list[Split]) -> Factor:
    """The kernel may round a shard's rows again only if that gives the same blocks."""
    first, summed = task.first, task.axes[0].summed
    if first.rounder is None or all(splits[axis].shards == 1 for axis in summed):
        return first
    format: Any = first.rounder.format
    has_whole_blocks = format.block > 0 and first.values.shape[summed[-1]] % format.block == 0
    return first if has_whole_blocks else Factor(first.values)


def _ragged_terms(task: Task, of_rows: Split, of_experts: Split, compute: _Compute) -> Array:
    """The products of this device's rows with its experts. Every other row gives zeros."""
    product, (axis,) = task.product, task.axes[0].kept
    rows, experts = task.row_count, task.second.shape[0]
    sizes = jnp.maximum(astype(task.rest[0], np.int32, overflow="saturate"), 0)
    edges = jnp.cumulative_sum(sizes, dtype=np.int64, include_initial=True)
    edges = lax.dynamic_slice_in_dim(edges, of_experts.start(experts), experts + 1)
    edges = jnp.clip(edges - of_rows.start(rows), 0, rows).astype(np.int32)
    task = task._replace(rest=[jnp.diff(edges)])
    if of_experts.shards == 1:
        return compute(task)
    # The first group must start at the first row.
    first = jax.tree.map(lambda x: jnp.roll(x, -edges[0], axis), task.first)
    terms = compute(task._replace(first=first))
    return jnp.roll(terms, edges[0], product.destinations(product.factors[0])[axis])
