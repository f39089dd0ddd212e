"""The kinds of product. Each says where its axes lie, and how to take its three products.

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
import numpy as np
from jax import Array, lax

Part = int
LHS, RHS, RESULT = 0, 1, 2
Shape = tuple[int, ...]

#: The two parts that give each part, in the order in which they are multiplied.
FACTORS = {RESULT: (LHS, RHS), LHS: (RESULT, RHS), RHS: (LHS, RESULT)}
#: The dimension numbers for two factors that are both [batch, kept, summed].
MATRICES = ((2,), (2,)), ((0,), (0,))


class AxisGroups(NamedTuple):
    """An operation's axes as [batch, rows, inner] times [batch, inner, columns].

    Each field gives the axes of every part that has them, in matching order. An axis that is in no
    field, such as an image's height, is spanned by no block.
    """

    batch: Mapping[Part, Sequence[int]]
    rows: Mapping[Part, Sequence[int]]
    inner: Mapping[Part, Sequence[int]]
    columns: Mapping[Part, Sequence[int]]


class FactorAxes(NamedTuple):
    """The axes of one factor, by what one product does with them."""

    batch: tuple[int, ...]
    kept: tuple[int, ...]
    summed: tuple[int, ...]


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

    @abc.abstractmethod
    def gradient(
        self, product: Product, first: Array, second: Array, *rest: Array, **options: Any
    ) -> Array:
        """An operand's gradient. `options` are `precision` and `preferred_element_type`."""

    def terms(self, lhs_shape: Shape, rhs_shape: Shape) -> int:
        """How many terms each sum of the result has."""
        inner = self.axis_groups(len(lhs_shape), len(rhs_shape)).inner
        return math.prod(rhs_shape[axis] for axis in inner[RHS])

    def separate_sums(self, part: Part, wanted: Part) -> int:
        """Into how many equal runs, each summed apart, a gradient cuts a factor's summed axis."""
        return 1


class Product(NamedTuple):
    """One of an operation's three products: the one that gives the part `wanted`."""

    operation: Operation
    wanted: Part
    shapes: tuple[Shape, ...]  # of the three parts
    dtypes: tuple[np.dtype[Any], ...]  # likewise

    @property
    def factors(self) -> tuple[Part, Part]:
        return FACTORS[self.wanted]

    @property
    def is_dot(self) -> bool:
        return isinstance(self.operation, Dot)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.dtypes[self.wanted]

    @property
    def sum_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64 if np.float64 in self.dtypes else np.float32)

    @property
    def axis_groups(self) -> AxisGroups:
        return self.operation.axis_groups(len(self.shapes[LHS]), len(self.shapes[RHS]))

    def giving(self, wanted: Part) -> Product:
        return self._replace(wanted=wanted)

    def axes(self, part: Part) -> FactorAxes:
        batch, *groups = self.axis_groups
        (kept,) = (group for group in groups if part in group and self.wanted in group)
        (summed,) = (group for group in groups if self.wanted not in group)
        return FactorAxes(tuple(batch[part]), tuple(kept[part]), tuple(summed[part]))

    def destinations(self, part: Part) -> dict[int, int]:
        """Where each batch or kept axis of a factor lies in the part that is wanted."""
        shared = (group for group in self.axis_groups if part in group and self.wanted in group)
        return {
            axis: destination
            for group in shared
            for axis, destination in zip(group[part], group[self.wanted], strict=True)
        }

    def dimension_numbers(self, first: Part, second: Part) -> Any:
        """Those of the `dot_general` of the two factors, taken in this order."""
        a, b = self.axes(first), self.axes(second)
        return (a.summed, b.summed), (a.batch, b.batch)

    def dot_order(self, first: Part, second: Part) -> list[int]:
        """Which axis of the wanted part each axis of that `dot_general`'s result is."""
        order = [self.destinations(first)[axis] for axis in self.axes(first).batch]
        for part in (first, second):
            order += [self.destinations(part)[axis] for axis in sorted(self.axes(part).kept)]
        return order

    def of_matrices(self, first: Shape, second: Shape) -> Product:
        """A dot's product, for factors of these shapes from `as_matrices`."""
        params = {"dimension_numbers": MATRICES, "precision": self.operation.params["precision"]}
        dtypes = (*(self.dtypes[part] for part in self.factors), self.dtype)
        return Product(
            Dot(tuple(params.items())), RESULT, (first, second, (*first[:2], second[1])), dtypes
        )

    def from_matrices(self, result: Array) -> Array:
        """Gives the result of `of_matrices` the axes of the part that is wanted."""
        order = self.dot_order(*self.factors)
        return in_order(result.reshape([self.shapes[self.wanted][axis] for axis in order]), order)

    def sum(self, first: Array, second: Array, *rest: Array, dtype: Any, **changes: Any) -> Array:
        """Sums the factors' products in `dtype`. `changes` may set `precision`."""
        options = {"precision": self.operation.params["precision"], **changes}
        options["preferred_element_type"] = dtype
        if self.wanted == RESULT:
            return self.operation.plain(first, second, *rest, out_sharding=None, **options)
        return self.operation.gradient(self, first, second, *rest, **options)


def in_order(x: Array, order: Sequence[int]) -> Array:
    """Moves each axis `i` to the place `order[i]`."""
    return jnp.transpose(x, np.argsort(order).tolist())


def joined(x: Array, groups: Sequence[Sequence[int]]) -> Array:
    """Makes one axis of each group of axes."""
    lengths = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return jnp.transpose(x, [axis for group in groups for axis in group]).reshape(lengths)


def as_matrices(x: Array, axes: FactorAxes) -> Array:
    """A dot's factor as [batch, kept, summed]."""
    return joined(x, [axes.batch, sorted(axes.kept), axes.summed])


def _dot_axis_groups(
    numbers: Any, lhs_rank: int, rhs_rank: int, rhs_group_axes: Sequence[int] = ()
) -> AxisGroups:
    (lhs_inner, rhs_inner), (lhs_batch, rhs_batch) = numbers
    rows = [axis for axis in range(lhs_rank) if axis not in (*lhs_batch, *lhs_inner)]
    taken = (*rhs_batch, *rhs_inner, *rhs_group_axes)
    columns = [axis for axis in range(rhs_rank) if axis not in taken]
    first_row, first_column = len(lhs_batch), len(lhs_batch) + len(rows)
    return AxisGroups(
        batch={LHS: lhs_batch, RHS: rhs_batch, RESULT: range(first_row)},
        rows={LHS: rows, RESULT: range(first_row, first_column)},
        inner={LHS: lhs_inner, RHS: rhs_inner},
        columns={RHS: columns, RESULT: range(first_column, first_column + len(columns))},
    )


class Dot(Operation):
    def plain(self, *operands: Any, **changes: Any) -> Array:
        return lax.dot_general(*operands, **self.params | changes)

    def axis_groups(self, lhs_rank: int, rhs_rank: int) -> AxisGroups:
        return _dot_axis_groups(self.params["dimension_numbers"], lhs_rank, rhs_rank)

    def gradient(
        self, product: Product, first: Array, second: Array, *rest: Array, **options: Any
    ) -> Array:
        numbers = product.dimension_numbers(*product.factors)
        result = lax.dot_general(first, second, numbers, **options)
        return in_order(result, product.dot_order(*product.factors))

    def swapped(self) -> Dot:
        """The same sums with the operands exchanged, so that the columns come before the rows."""
        numbers = tuple(pair[::-1] for pair in self.params["dimension_numbers"])
        return Dot(tuple((self.params | {"dimension_numbers": numbers}).items()))


class RaggedDot(Operation):
    """Its third operand is the groups' sizes."""

    @property
    def _numbers(self) -> Any:
        return self.params["ragged_dot_dimension_numbers"]

    def plain(self, *operands: Any, **changes: Any) -> Array:
        return lax.ragged_dot_general(*operands, **self.params | changes)

    def axis_groups(self, lhs_rank: int, rhs_rank: int) -> AxisGroups:
        numbers, group_axes = self._numbers, self._numbers.rhs_group_dimensions
        return _dot_axis_groups(numbers.dot_dimension_numbers, lhs_rank, rhs_rank, group_axes)

    def gradient(
        self, product: Product, first: Array, second: Array, *rest: Array, **options: Any
    ) -> Array:
        group_axes = list(self._numbers.rhs_group_dimensions)
        if not group_axes:
            raise NotImplementedError(
                "A ragged dot has a gradient only if its ragged axis is neither contracted nor a "
                "batch axis, in jaxcast as in JAX."
            )
        (ragged_axis,) = self._numbers.lhs_ragged_dimensions
        order = product.dot_order(*product.factors)
        if product.wanted == LHS:
            ragged_axis = product.giving(RESULT).destinations(LHS)[ragged_axis]
        else:  # each group sums over its own rows, and the groups come first in the result
            order, group_axes = [*group_axes, *order], []
        numbers = lax.RaggedDotDimensionNumbers(
            product.dimension_numbers(*product.factors), [ragged_axis], group_axes
        )
        return in_order(lax.ragged_dot_general(first, second, rest[0], numbers, **options), order)


class Convolution(Operation):
    """Its rows are the batch of images, and its columns the output channels."""

    def plain(self, *operands: Any, **changes: Any) -> Array:
        return lax.conv_general_dilated(*operands, **self.params | changes)

    def axis_groups(self, lhs_rank: int, rhs_rank: int) -> AxisGroups:
        images, kernel, result = self.params["dimension_numbers"]
        return AxisGroups(
            batch={LHS: (), RHS: (), RESULT: ()},
            rows={LHS: images[:1], RESULT: result[:1]},
            inner={LHS: images[1:2], RHS: kernel[1:2]},
            columns={RHS: kernel[:1], RESULT: result[1:2]},
        )

    def terms(self, lhs_shape: Shape, rhs_shape: Shape) -> int:
        return math.prod(rhs_shape[axis] for axis in self.params["dimension_numbers"].rhs_spec[1:])

    def separate_sums(self, part: Part, wanted: Part) -> int:
        if wanted == LHS:
            return self.params["feature_group_count"] * self.params["batch_group_count"]
        return self.params["batch_group_count"] if part == LHS else 1

    def gradient(
        self, product: Product, first: Array, second: Array, *rest: Array, **options: Any
    ) -> Array:
        if 0 in product.shapes[RESULT]:
            shape = product.shapes[product.wanted]
            return lax.full_like(first, 0, options["preferred_element_type"], shape)
        take = self._images_gradient if product.wanted == LHS else self._kernel_gradient
        return take(product.shapes, first, second, options)

    def _spans(self, shapes: Sequence[Shape]) -> list[tuple[int, ...]]:
        """For each spatial axis, the padding before it, and the three parts' dilated lengths."""
        params = self.params
        steps = params["lhs_dilation"], params["rhs_dilation"], params["window_strides"]
        lengths = [
            [_dilated(shape[axis], step) for axis, step in zip(spec[2:], own_steps, strict=True)]
            for shape, spec, own_steps in zip(
                shapes, params["dimension_numbers"], steps, strict=True
            )
        ]
        return list(zip((before for before, _ in params["padding"]), *lengths, strict=True))

    def _images_gradient(
        self, shapes: Sequence[Shape], cotangent: Array, kernel: Array, options: Any
    ) -> Array:
        """Runs the mirrored kernel over the cotangent, from output channels to input channels."""
        params, groups = self.params, self.separate_sums(RHS, LHS)
        images_spec, kernel_spec, result_spec = params["dimension_numbers"]
        kernel = _move_groups(kernel, groups, kernel_spec[0], kernel_spec[1])
        gradient = lax.conv_general_dilated(
            cotangent,
            lax.rev(kernel, kernel_spec[2:]),
            window_strides=params["lhs_dilation"],
            padding=[
                (window - 1 - before, image + before - result)
                for before, image, window, result in self._spans(shapes)
            ],
            lhs_dilation=params["window_strides"],
            rhs_dilation=params["rhs_dilation"],
            dimension_numbers=lax.ConvDimensionNumbers(
                result_spec, _exchanged(kernel_spec), images_spec
            ),
            feature_group_count=groups,
            **options,
        )
        return _move_groups(gradient, params["batch_group_count"], images_spec[1], images_spec[0])

    def _kernel_gradient(
        self, shapes: Sequence[Shape], images: Array, cotangent: Array, options: Any
    ) -> Array:
        """Runs the cotangent over the images as their kernel, with the batch as the channels."""
        params = self.params
        images_spec, kernel_spec, result_spec = map(_exchanged, params["dimension_numbers"])
        return lax.conv_general_dilated(
            images,
            cotangent,
            window_strides=params["rhs_dilation"],
            padding=[
                (before, result + window - 1 - image - before)
                for before, image, window, result in self._spans(shapes)
            ],
            lhs_dilation=params["lhs_dilation"],
            rhs_dilation=params["window_strides"],
            dimension_numbers=lax.ConvDimensionNumbers(images_spec, result_spec, kernel_spec),
            feature_group_count=params["batch_group_count"],
            batch_group_count=params["feature_group_count"],
            **options,
        )


def _dilated(length: int, step: int) -> int:
    return 0 if length == 0 else (length - 1) * step + 1


def _exchanged(spec: Sequence[int]) -> tuple[int, ...]:
    """A convolution's axes, with the two that are not spatial in each other's role."""
    return (spec[1], spec[0], *spec[2:])


def _move_groups(x: Array, groups: int, source: int, target: int) -> Array:
    """Cuts the axis `source` into equal groups, and lays them end to end along `target`."""
    if groups == 1:
        return x
    shape = list(x.shape)
    shape[source] //= groups
    cut = x.reshape(*shape[:source], groups, *shape[source:])
    shape[target] *= groups
    return jnp.moveaxis(cut, source, target).reshape(shape)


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
