"""What a product multiplies: a `Factor`, which it has rounded, or `Frozen` weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcast._bits import lanes
from jaxcast._cast.astype import astype
from jaxcast._formats.formats import format_of
from jaxcast._matmul.operations import Shape
from jaxcast._matmul.rounding import Rounder
from jaxcast._scaled.moves import unravelled
from jaxcast._scaled.quantize import with_derivative_of
from jaxcast._scaled.quantized import Quantized


class Factor(NamedTuple):
    """A rounded operand: `values`, times any `scale`, which is the same all along the sum.

    The `original` stays beside it where a second derivative may need that, since elements cannot
    carry one, or where a route may round it again with `rounder`. XLA stores only what is read.
    """

    values: Array
    scale: Array | None = None  # float32, of the same rank
    original: Array | None = None
    rounder: Rounder | None = None

    def dense(self, dtype: Any) -> Array:
        """The values that it stands for, with derivative 1 in the original."""
        if self.scale is None:
            return astype(self.values, dtype)
        values = astype(astype(self.values, np.float32) * self.scale, dtype)
        if self.original is None:
            return values
        straight = with_derivative_of(lambda x, _: astype(x, dtype), lambda _, y: y)
        return straight(self.original, values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    """`Quantized` weights, which are used as they are stored and have no gradient.

    With no `layer`, the weights are `stack`. Otherwise they are entries of it, such as a scan's
    layer or each token's experts, which a route reads in place:

        stack.reshape(-1, *stack.shape[indexed:])[layer]

    So the axes of `layer` lead, and a product numbers the axes of `shape`.
    """

    stack: Quantized
    #: None, or int32 of any rank, within range. It counts entries in row-major order.
    layer: Array | None = None
    #: The dtypes that their values must be rounded to, in turn. With none, they may stay exact.
    roundings: tuple[np.dtype[Any], ...] = dataclasses.field(default=(), metadata={"static": True})
    #: How many leading axes of `stack` a `layer` indexes. No block spans two entries, but one
    #: scale for a whole array, or a tensor scale, may.
    indexed: int = dataclasses.field(default=1, metadata={"static": True})
    #: None, or booleans in the shape of `layer`: the entries that are all NaN instead, as
    #: `jnp.take` has them. No route sees this, because the product's lowering applies it.
    missing: Array | None = None

    @property
    def index_shape(self) -> Shape:
        return () if self.layer is None else self.layer.shape

    @property
    def entry_shape(self) -> Shape:
        return self.stack.shape if self.layer is None else self.stack.shape[self.indexed :]

    @property
    def shape(self) -> Shape:
        """That of the weights."""
        return (*self.index_shape, *self.entry_shape)

    def weights(self) -> Quantized:
        """A narrow copy, unless XLA fuses it with what reads it."""
        if self.layer is None:
            return self.stack

        def taken(part: Array) -> Array:
            if part.ndim == 0:  # which belongs to the whole stack
                return part
            # To slice a narrow float, XLA would widen the whole stack, so this slices its codes.
            # The barrier stops XLA from making a copy of those before the loop.
            part, layer = lax.optimization_barrier((part, self.layer))
            format = format_of(part.dtype)
            index = unravelled(layer, self.stack.shape[: self.indexed])[: part.ndim]
            return lanes.store(_entries(lanes.load(part, format), index), format)

        return jax.tree.map(taken, self.stack)


def _entries(x: Array, index: Sequence[Array]) -> Array:
    return x.at[tuple(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)
