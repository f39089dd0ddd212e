"""The kinds of product: a dot, a ragged dot and a convolution. Each says where its axes lie.

An operation has three parts: its two operands and its result. Any two of them give the third. The
operands give the result, and an operand with the result's cotangent gives the other's gradient.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Part = int
LHS, RHS, RESULT = 0, 1, 2
Shape = tuple[int, ...]
#: Some axes of each of the three parts, in matching order.
AxesByPart = tuple[tuple[int, ...], ...]


class AxisGroups(NamedTuple):
    """An operation's axes as [batch, rows, inner] times [batch, inner, columns].

    `groups[part]` is the group that this part lacks, so the product that gives it sums over that.
    An axis that is in no group, such as an image's height, is spanned by no block.
    """

    columns: AxesByPart
    rows: AxesByPart
    inner: AxesByPart
    batch: AxesByPart


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A bilinear operation. `items` are the keyword arguments of its function in `jax.lax`."""

    items: tuple[tuple[str, Any], ...]

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.items)

    @abc.abstractmethod
    def plain(self, *operands: Any, **changes: Any) -> Array:
        """The operation as JAX does it, with these changes to its arguments."""

    @abc.abstractmethod
    def axis_groups(self, lhs_rank: int, rhs_rank: int) -> AxisGroups:
        """Where the axes of its three parts lie."""

    def terms(self, lhs_shape: Shape, rhs_shape: Shape) -> int:
        """How many terms each sum of the result has."""
        inner = self.axis_groups(len(lhs_shape), len(rhs_shape)).inner
        return math.prod(rhs_shape[axis] for axis in inner[RHS])

    def separate_sums(self, part: Part, wanted: Part) -> int:
        """Into how many equal runs, each summed apart, a gradient cuts a factor's summed axis."""
        return 1

    def without_padding(self, groups: AxisGroups, part: Part, x: Array, *rest: Array) -> Array:
        """One of its parts, with zeros wherever it is not read, so that those set no scale."""
        return x


def _dot_axis_groups(
    numbers: Any, lhs_rank: int, rhs_rank: int, rhs_group_axes: Sequence[int] = ()
) -> AxisGroups:
    (lhs_inner, rhs_inner), (lhs_batch, rhs_batch) = (map(tuple, pair) for pair in numbers)
    rows = tuple(axis for axis in range(lhs_rank) if axis not in (*lhs_batch, *lhs_inner))
    taken = (*rhs_batch, *rhs_inner, *rhs_group_axes)
    columns = tuple(axis for axis in range(rhs_rank) if axis not in taken)
    first_row, first_column = len(lhs_batch), len(lhs_batch) + len(rows)
    of_result = tuple(range(first_column + len(columns)))
    return AxisGroups(
        columns=((), columns, of_result[first_column:]),
        rows=(rows, (), of_result[first_row:first_column]),
        inner=(lhs_inner, rhs_inner, ()),
        batch=(lhs_batch, rhs_batch, of_result[:first_row]),
    )


class Dot(Operation):
    def plain(self, *operands: Any, **changes: Any) -> Array:
        return lax.dot_general(*operands, **self.params | changes)

    def axis_groups(self, lhs_rank: int, rhs_rank: int) -> AxisGroups:
        return _dot_axis_groups(self.params["dimension_numbers"], lhs_rank, rhs_rank)

    def swapped(self) -> Dot:
        """The same sums with the operands exchanged, so that the columns come before the rows."""
        numbers = tuple(pair[::-1] for pair in self.params["dimension_numbers"])
        return Dot(tuple((self.params | {"dimension_numbers": numbers}).items()))


class RaggedDot(Operation):
    """Its third operand is the groups' sizes."""

    @property
    def _numbers(self) -> Any:
        return self.params["ragged_dot_dimension_numbers"]

    @property
    def ragged_axis(self) -> int:
        """The axis of the left operand that is cut into groups."""
        (axis,) = self._numbers.lhs_ragged_dimensions
        return axis

    @property
    def group_axes(self) -> tuple[int, ...]:
        """The axis of the right operand that has a matrix for each group, if there is one."""
        return tuple(self._numbers.rhs_group_dimensions)

    def plain(self, *operands: Any, **changes: Any) -> Array:
        return lax.ragged_dot_general(*operands, **self.params | changes)

    def axis_groups(self, lhs_rank: int, rhs_rank: int) -> AxisGroups:
        numbers = self._numbers.dot_dimension_numbers
        return _dot_axis_groups(numbers, lhs_rank, rhs_rank, self.group_axes)

    def without_padding(self, groups: AxisGroups, part: Part, x: Array, *rest: Array) -> Array:
        """The padding is whatever lies past the last group, along the ragged axis."""
        ragged, filled = self.ragged_axis, rest[0].sum(-1)
        shared = groups.rows if ragged in groups.rows[LHS] else groups.inner
        if ragged in groups.batch[LHS] or not shared[part]:  # JAX reads all of a ragged batch
            return x
        place = shared[LHS].index(ragged)
        leading = (*groups.batch[part], *shared[part][:place]) if filled.ndim else ()
        position = lax.broadcasted_iota(filled.dtype, x.shape, shared[part][place])
        return jnp.where(position < lax.broadcast_in_dim(filled, x.shape, leading), x, 0)


class Convolution(Operation):
    """Its rows are the batch of images, and its columns the output channels."""

    def plain(self, *operands: Any, **changes: Any) -> Array:
        return lax.conv_general_dilated(*operands, **self.params | changes)

    def axis_groups(self, lhs_rank: int, rhs_rank: int) -> AxisGroups:
        images, kernel, result = map(tuple, self.params["dimension_numbers"])
        return AxisGroups(
            columns=((), kernel[:1], result[1:2]),
            rows=(images[:1], (), result[:1]),
            inner=(images[1:2], kernel[1:2], ()),
            batch=((), (), ()),
        )

    def terms(self, lhs_shape: Shape, rhs_shape: Shape) -> int:
        return math.prod(rhs_shape[axis] for axis in self.params["dimension_numbers"].rhs_spec[1:])

    def separate_sums(self, part: Part, wanted: Part) -> int:
        if wanted == LHS:
            return self.params["feature_group_count"] * self.params["batch_group_count"]
        return self.params["batch_group_count"] if part == LHS else 1


_KINDS: dict[str, Any] = {
    "dot_general": Dot,
    "conv_general_dilated": Convolution,
    "ragged_dot_general": RaggedDot,
}


def operation_of(primitive_name: str, params: Mapping[str, Any]) -> Operation | None:
    """The operation of a jaxpr's equation, or None if the equation is no product."""
    kind = _KINDS.get(primitive_name)
    if kind is None or (kind is Dot and not params["dimension_numbers"][0][0]):
        return None
    return kind(tuple(params.items()))
