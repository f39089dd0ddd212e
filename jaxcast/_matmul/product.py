"""One of an operation's three products: its axes, and its plain sums."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxcast._matmul.operations import LHS, RESULT, RHS, AxisGroups, Dot, Operation, Part, Shape

#: The two parts that give each part, in the order in which they are usually multiplied.
_FACTORS = {RESULT: (LHS, RHS), LHS: (RESULT, RHS), RHS: (LHS, RESULT)}
#: The dimension numbers for two factors that are both [batch, kept, summed].
MATRICES = ((2,), (2,)), ((0,), (0,))


class FactorAxes(NamedTuple):
    """The axes of one factor, by what one product does with them."""

    batch: tuple[int, ...]
    kept: tuple[int, ...]
    summed: tuple[int, ...]


class Product(NamedTuple):
    """The product of two of an operation's parts, the `factors`, which gives the third."""

    operation: Operation
    groups: AxisGroups
    shapes: tuple[Shape, ...]  # of the three parts
    dtypes: tuple[np.dtype[Any], ...]  # likewise
    precision: Any
    factors: tuple[Part, Part] = (LHS, RHS)

    @property
    def wanted(self) -> Part:
        return _third(*self.factors)

    @property
    def is_dot(self) -> bool:
        return isinstance(self.operation, Dot)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.dtypes[self.wanted]

    @property
    def sum_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64 if np.float64 in self.dtypes else np.float32)

    def of(self, first: Part, second: Part) -> Product:
        return self._replace(factors=(first, second))

    def giving(self, wanted: Part) -> Product:
        return self.of(*_FACTORS[wanted])

    def axes(self, part: Part) -> FactorAxes:
        kept, summed = self.groups[_third(part, self.wanted)], self.groups[self.wanted]
        return FactorAxes(self.groups.batch[part], kept[part], summed[part])

    def destinations(self, part: Part) -> dict[int, int]:
        """Where each batch or kept axis of a factor lies in the part that is wanted."""
        shared = self.groups.batch, self.groups[_third(part, self.wanted)]
        pairs = (zip(group[part], group[self.wanted], strict=True) for group in shared)
        return {axis: destination for group in pairs for axis, destination in group}

    def placed(self, part: Part, scale: Array) -> Array:
        """A factor's scale, with its axes where the part that is wanted has them."""
        destinations, shape = self.destinations(part), [1] * len(self.shapes[self.wanted])
        for axis, destination in destinations.items():
            shape[destination] = scale.shape[axis]
        order = [destinations.get(axis, -1) for axis in range(scale.ndim)]
        return in_order(scale, order).reshape(shape)

    def without_padding(self, part: Part, x: Array, rest: Sequence[Array]) -> Array:
        return self.operation.without_padding(self.groups, part, x, *rest)

    @property
    def dot_order(self) -> list[int]:
        """Which axis of the wanted part each axis of the factors' `dot_general` is."""
        order = list(self.groups.batch[self.wanted])
        for part in self.factors:
            order += [self.destinations(part)[axis] for axis in sorted(self.axes(part).kept)]
        return order

    def with_leading_axis(self, size: int, mapped: Collection[Part]) -> Product:
        """A dot's product under `vmap`: the `mapped` factors and their product have a new axis."""
        parts = {*mapped, self.wanted}
        joins = _third(*parts) if len(parts) == 2 else AxisGroups._fields.index("batch")

        def moved(index: int, part: Part) -> tuple[int, ...]:
            if part not in parts:
                return self.groups[index][part]
            later = tuple(axis + 1 for axis in self.groups[index][part])
            return (0, *later) if index == joins else later

        groups = (tuple(moved(index, part) for part in range(3)) for index in range(4))
        shapes = ((size, *it) if part in parts else it for part, it in enumerate(self.shapes))
        return self._replace(groups=AxisGroups(*groups), shapes=tuple(shapes))

    def of_matrices(self, first: Shape, second: Shape) -> Product:
        """A dot's product, for factors of these shapes from `as_matrices`."""
        operation, result = Dot((("dimension_numbers", MATRICES),)), (*first[:2], second[1])
        dtypes = tuple(self.dtypes[part] for part in (*self.factors, self.wanted))
        groups = operation.axis_groups(3, 3)
        return Product(operation, groups, (first, second, result), dtypes, self.precision)

    def from_matrices(self, result: Array) -> Array:
        """Gives the result of `of_matrices` the axes of the part that is wanted."""
        order = self.dot_order
        return in_order(result.reshape([self.shapes[self.wanted][axis] for axis in order]), order)

    def sum(self, first: Array, second: Array, *rest: Array, dtype: Any) -> Array:
        """Sums the factors' products in `dtype`, as JAX does. `rest` are any further operands."""
        if self.is_dot:
            a, b = map(self.axes, self.factors)
            numbers = (a.summed, b.summed), (a.batch, b.batch)
            result = lax.dot_general(first, second, numbers, self.precision, dtype)
            return in_order(result, self.dot_order)
        options = {"precision": self.precision, "preferred_element_type": dtype}

        def of_factors(first: Array, second: Array, *rest: Array) -> Array:
            known = dict(zip(self.factors, (first, second), strict=True))

            def plain(missing: Array | None) -> Array:
                lhs, rhs = known.get(LHS, missing), known.get(RHS, missing)
                return self.operation.plain(lhs, rhs, *rest, out_sharding=None, **options)

            if self.wanted == RESULT:
                return plain(None)
            like = lax.full_like(first, 0, shape=self.shapes[self.wanted])
            return jax.linear_transpose(plain, like)(known[RESULT])[0]

        # JAX transposes only for a cotangent of the sums' dtype. But the equations that it writes
        # take narrower factors too, and the hardware should get those.
        wide = (jax.typeof(x).update(dtype=np.dtype(dtype)) for x in (first, second))
        return jaxpr_as_fun(jax.make_jaxpr(of_factors)(*wide, *rest))(first, second, *rest)[0]


def _third(first: Part, second: Part) -> Part:
    return LHS + RHS + RESULT - first - second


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
