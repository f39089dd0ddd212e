"""The axes of a product with a `Quantized` weight, which all of its routes share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxcast._bits import lanes
from jaxcast._formats.formats import format_of
from jaxcast._scaled.quantized import Quantized


class Axes(NamedTuple):
    """`lax.dot_general`'s dimension numbers. A free axis is neither summed nor a batch axis."""

    x_summed: tuple[int, ...]
    weight_summed: tuple[int, ...]
    x_batch: tuple[int, ...]
    weight_batch: tuple[int, ...]

    @classmethod
    def checked(cls, dimension_numbers: Any, x_shape: Any, weight_shape: Any) -> Axes:
        """Raises JAX's own error if the numbers do not suit these shapes."""
        axes = cls(
            *(tuple(map(operator.index, axes)) for pair in dimension_numbers for axes in pair)
        )
        operands = (jax.ShapeDtypeStruct(shape, "float32") for shape in (x_shape, weight_shape))
        jax.eval_shape(lambda x, w: lax.dot_general(x, w, axes.dimension_numbers), *operands)
        return axes

    @property
    def dimension_numbers(self) -> lax.DotDimensionNumbers:
        return (self.x_summed, self.weight_summed), (self.x_batch, self.weight_batch)

    def x_free(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in self.x_summed + self.x_batch]

    def weight_free(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in self.weight_summed + self.weight_batch]

    def of_result(self, of_x: Sequence[Any], of_weight: Sequence[Any]) -> tuple[Any, ...]:
        """Given something for each axis of the operands, such as a length, that of the result's."""
        from_x = (of_x[axis] for axis in (*self.x_batch, *self.x_free(len(of_x))))
        return (*from_x, *(of_weight[axis] for axis in self.weight_free(len(of_weight))))

    def with_new_rows(self) -> Axes:
        """For an `x` with one more axis in front."""
        return self._replace(x_summed=_later(self.x_summed), x_batch=_later(self.x_batch))

    def with_new_outputs(self) -> Axes:
        """For a weight with one more axis in front."""
        summed, batch = _later(self.weight_summed), _later(self.weight_batch)
        return self._replace(weight_summed=summed, weight_batch=batch)

    def with_new_batch(self) -> Axes:
        """For operands that both have one more axis in front."""
        both = self.with_new_rows().with_new_outputs()
        return both._replace(x_batch=(0, *both.x_batch), weight_batch=(0, *both.weight_batch))


def _later(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def taken_from_stack(q: Quantized, index: Array | None) -> Quantized:
    """`q[index]`, or with no index `q` itself. A scalar part belongs to the whole stack."""
    if index is None:
        return q

    def taken(part: Array) -> Array:
        if part.ndim == 0:
            return part
        # To slice a narrow float, XLA would widen the whole stack, so this slices its codes. The
        # barrier stops XLA from making a copy of those before the loop.
        format = format_of(part.dtype)
        part, place = lax.optimization_barrier((part, index))
        codes = lanes.load(part, format)
        return lanes.store(
            lax.dynamic_index_in_dim(codes, place, keepdims=False, allow_negative_indices=False),
            format,
        )

    return jax.tree.map(taken, q)
