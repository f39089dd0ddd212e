"""The inputs of a product, as rows for each of a leaf's matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._jaxprs.nodes import Node
from jaxcast._matmul.product import joined
from jaxcast._passes.calibrate.axes import LeafAxes, operand_axes
from jaxcast._passes.calibrate.followed import Piece


class Inputs(NamedTuple):
    """Rows in sets. Each set is cut into runs, and each run meets one matrix."""

    #: [set, row, term]
    rows: Array
    #: [set, run]: how many rows each run has. They follow one another.
    sizes: Array
    #: [set × run]: the number of its matrix, or -1.
    matrices: Array
    #: [set × run, term]: the row of the matrix that each term meets, or else one past its last.
    places: Array


def inputs_of(
    node: Node, side: int, piece: Piece, axes: LeafAxes, x: Array, group_sizes: Array | None = None
) -> Inputs:
    """`x` is the product's other operand, and `group_sizes` a ragged dot's third."""
    operand, shape = operand_axes(node, side), node.operand_types[side].shape
    assert operand is not None
    x, apart, summed = astype(x, np.float32), list(operand.batch), list(operand.summed)
    if node.name == "dot_general":
        # Gathered experts may lie along any axis, even one that is summed.
        others = (axis for axis in range(len(shape)) if axis not in apart)
        apart += [axis for axis in others if piece.varying_along([axis]) & set(axes.apart)]
        summed = [axis for axis in summed if axis not in apart]
        rows = _rows_of_dot(node, side, x, apart, summed)
    elif group_sizes is None:
        rows = _patches(node, x)
    else:
        rows, group_sizes = _rows_of_ragged_dot(node, x, group_sizes)
    whole_sets = jnp.full((len(rows), 1), rows.shape[1], np.int32)
    sizes = whole_sets if group_sizes is None else group_sizes

    def for_each_run(leaf_map: Any) -> Array:
        """[run, term]. The sets that follow one of the operand's batch entries share its runs."""
        outputs = tuple(axis for axis in range(len(shape)) if axis not in apart + summed)
        kept = [1 if axis in outputs else length for axis, length in enumerate(shape)]
        leaf_map = jnp.broadcast_to(jnp.max(leaf_map, outputs, keepdims=True), kept)
        leaf_map = joined(leaf_map, [apart, [*summed, *outputs]])
        by_set = leaf_map.reshape(-1, sizes.shape[1], rows.shape[2])
        return jnp.repeat(by_set, len(rows) // len(by_set), 0).reshape(sizes.size, -1)

    def number_along(leaf_axes: Sequence[int]) -> Array:
        number = jnp.zeros((1,) * len(shape), np.int32)
        for axis in leaf_axes:
            number = number * axes.shape[axis] + piece.indices[axis]
        return for_each_run(number)

    is_there = for_each_run(piece.is_there)
    group = jnp.arange(sizes.size, dtype=np.int32) % axes.groups
    matrices = jnp.where(is_there.any(1), number_along(axes.apart)[:, 0] * axes.groups + group, -1)
    return Inputs(rows, sizes, matrices, jnp.where(is_there, number_along(axes.summed), axes.terms))


def _rows_of_dot(node: Node, side: int, x: Array, apart: list[int], summed: list[int]) -> Array:
    partners = {
        own: other
        for pair in node.params["dimension_numbers"]
        for own, other in zip(pair[side], pair[1 - side], strict=True)
    }
    for axis in apart:
        if axis not in partners:  # Each matrix along it meets all of the rows.
            partners[axis] = x.ndim
            x = jnp.broadcast_to(x[..., None], (*x.shape, node.operand_types[side].shape[axis]))
    rows = [axis for axis in range(x.ndim) if axis not in partners.values()]
    return joined(x, [[partners[i] for i in apart], rows, [partners[i] for i in summed]])


def _rows_of_ragged_dot(node: Node, x: Array, sizes: Array) -> tuple[Array, Array]:
    numbers = node.params["ragged_dot_dimension_numbers"]
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    before, (_, *after) = [*batch, *free[: free.index(ragged)]], free[free.index(ragged) :]
    shape = *(x.shape[axis] for axis in before), sizes.shape[-1]
    sizes = jnp.broadcast_to(sizes.astype(np.int32), shape).reshape(-1, shape[-1])
    rows = joined(x, [before, [ragged, *after], summed])
    return rows, sizes * math.prod(x.shape[axis] for axis in after)


def _patches(node: Node, x: Array) -> Array:
    """[group, place of the window, its elements]. Each window has its channels innermost."""
    params = node.params
    (batch, channels, *space), kernel, result = params["dimension_numbers"]
    padding = [
        (*ends, step - 1)
        for ends, step in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    x = jnp.transpose(x, (batch, *space, channels))
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *padding, (0, 0, 0)])
    for i in range(len(space)):
        corners = np.arange(node.result_types[0].shape[result[2 + i]]) * params["window_strides"][i]
        window = np.arange(node.operand_types[1].shape[kernel[2 + i]]) * params["rhs_dilation"][i]
        x = jnp.take(x, np.int32(corners[:, None] + window), 1 + 2 * i, mode="clip")
    end = x.ndim - 1
    x = x.reshape(*x.shape[:end], params["feature_group_count"], -1)
    return joined(x, [[end], [0, *range(1, end, 2)], [*range(2, end, 2), end + 1]])
