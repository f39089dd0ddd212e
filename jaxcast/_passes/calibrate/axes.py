"""Which axes of a leaf its products sum, and so where its blocks lie."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._jaxprs.nodes import Node
from jaxcast._matmul.product import in_order, joined
from jaxcast._passes.calibrate.followed import Piece
from jaxcast._scaled.blocks import Shape


class OperandAxes(NamedTuple):
    """The axes of a product's weight operand."""

    #: Along these, each entry meets inputs of its own.
    batch: tuple[int, ...]
    summed: tuple[int, ...]
    #: Into how many groups a convolution splits its channels.
    groups: int = 1


def operand_axes(node: Node, side: int) -> OperandAxes | None:
    """None if the operand is not where such a product has its weight."""
    params = node.params
    if node.name == "dot_general":
        summed, batch = params["dimension_numbers"]
        return OperandAxes(tuple(batch[side]), tuple(summed[side]))
    if side == 0:
        return None
    if node.name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        (_, summed), (_, batch) = numbers.dot_dimension_numbers
        groups = numbers.rhs_group_dimensions
        return OperandAxes((*batch, *groups), tuple(summed)) if groups else None
    if params["batch_group_count"] > 1:
        return None
    _, channels, *window = params["dimension_numbers"].rhs_spec
    return OperandAxes((), (*window, channels), params["feature_group_count"])


@dataclasses.dataclass(frozen=True)
class LeafAxes:
    """A leaf as some matrices. Each has its own inputs, and is [summed, outputs]."""

    shape: Shape
    #: The axes that count the matrices, such as the layers of a stack and their experts.
    apart: tuple[int, ...]
    summed: tuple[int, ...]
    #: The summed axes along which blocks stay whole on their way to the product.
    blockable: tuple[int, ...]
    #: Each group of a convolution's outputs is a matrix too.
    groups: int

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.shape)) if i not in self.apart + self.summed)

    def length(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def terms(self) -> int:
        return self.length(self.summed)

    @property
    def matrix_count(self) -> int:
        return self.length(self.apart) * self.groups

    @property
    def stack(self) -> Shape:
        """The leading axes that count **layers**, which are quantized one at a time."""
        rank = 0
        for axis, length in enumerate(self.shape):
            if axis in self.apart:
                rank = axis + 1
            elif length > 1:
                break
        return self.shape[:rank]

    @property
    def layer(self) -> LeafAxes:
        """The axes of one entry of the stack."""
        rank = len(self.stack)
        apart, summed, blockable = (
            tuple(axis - rank for axis in axes if axis >= rank)
            for axes in (self.apart, self.summed, self.blockable)
        )
        return LeafAxes(self.shape[rank:], apart, summed, blockable, self.groups)

    def covers(self, other: LeafAxes) -> bool:
        """Whether the inputs of a product that sees the leaf as `other` suit these matrices."""
        return self.summed == other.summed and self.groups in (1, other.groups)

    def as_matrices(self, x: Array) -> Array:
        """An array of this shape as [matrix, summed, outputs]."""
        x = joined(x, [self.apart, self.summed, self.outputs])
        return joined(x.reshape(*x.shape[:2], self.groups, -1), [(0, 2), (1,), (3,)])

    def from_matrices(self, x: Array) -> Array:
        x = jnp.swapaxes(x.reshape(-1, self.groups, *x.shape[1:]), 1, 2)
        order = self.apart + self.summed + self.outputs
        return in_order(x.reshape([self.shape[axis] for axis in order]), order)

    def fitted(self, format: ScaledFormat) -> tuple[ScaledFormat, int]:
        """The format with its blocks along the summed axes, and the `axis` to give `quantize`."""
        if format.block is None:
            return format, -1
        *across, along = format.block if isinstance(format.block, tuple) else [format.block]

        def waste(axis: int) -> float:
            """Short blocks have more scales for each value."""
            return -(-self.shape[axis] // along) / self.shape[axis]

        best = min(reversed(self.blockable), key=waste)
        sizes = dict.fromkeys(self.summed if along == -1 else [best], along)
        outputs = sorted(self.outputs, key=lambda axis: self.shape[axis] > 1)
        if len(across) > len(outputs):
            raise ValueError(
                f"Blocks of {format.block} need {len(across)} axes of outputs, and it has "
                f"{len(outputs)}. Choose a block of fewer sizes."
            )
        sizes |= zip(reversed(outputs), reversed(across), strict=False)
        block = tuple(sizes.get(axis, 1) for axis in range(min(sizes), max(sizes) + 1))
        return dataclasses.replace(format, block=block), max(sizes) - len(self.shape)


def leaf_axes(node: Node, side: int, piece: Piece, shape: Shape) -> LeafAxes | None:
    """How one product sees a leaf of this shape. None if it sums no axis of the leaf cleanly."""
    operand, lengths = operand_axes(node, side), node.operand_types[side].shape
    if operand is None:
        return None
    free = [axis for axis in range(len(lengths)) if axis not in operand.batch + operand.summed]
    summed = piece.varying_along(operand.summed) - piece.gathered
    outputs = piece.varying_along(free) - piece.gathered
    if not summed or summed & outputs:
        return None
    apart = (i for i, length in enumerate(shape) if length > 1 and i not in summed | outputs)
    # Of axes that a reshape merged, only the innermost keeps its neighbours together.
    merged = (piece.varying_along([axis]) & summed for axis in operand.summed)
    blockable = {max(axes) for axes in merged if axes}
    has_whole_groups = [shape[axis] for axis in outputs] == [lengths[axis] for axis in free]
    groups = operand.groups if has_whole_groups else 1
    return LeafAxes(shape, tuple(apart), tuple(sorted(summed)), tuple(sorted(blockable)), groups)
