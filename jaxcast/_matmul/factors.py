"""What a product multiplies: a `Factor`, which it has rounded, or `Frozen` weights."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcast._bits import lanes
from jaxcast._cast.astype import astype
from jaxcast._formats.formats import format_of
from jaxcast._matmul.rounding import Rounder
from jaxcast._scaled.quantize import with_derivative_of
from jaxcast._scaled.quantized import Quantized


class Factor(NamedTuple):
    """A rounded operand: `values`, times any `scale`, which is the same all along the sum.

    The `original` stays beside it where a second derivative may need that, since elements cannot
    carry one, or where a B200 would round it again with `rounder`. XLA stores only what is read.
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
    """`Quantized` weights, which are used as they are stored and have no gradient."""

    stack: Quantized
    #: If this is not None, the weights are `stack[layer]`. The CPU's kernel reads that in place.
    layer: Array | None = None
    #: The dtypes that their values must be rounded to, in turn. With none, they may stay exact.
    roundings: tuple[np.dtype[Any], ...] = dataclasses.field(default=(), metadata={"static": True})

    def weights(self) -> Quantized:
        if self.layer is None:
            return self.stack

        def taken(part: Array) -> Array:
            if part.ndim == 0:  # which belongs to the whole stack
                return part
            # To slice a narrow float, XLA would widen the whole stack, so this slices its codes.
            # The barrier stops XLA from making a copy of those before the loop.
            part, layer = lax.optimization_barrier((part, self.layer))
            format = format_of(part.dtype)
            codes = lax.dynamic_index_in_dim(lanes.load(part, format), layer, keepdims=False)
            return lanes.store(codes, format)

        return jax.tree.map(taken, self.stack)
