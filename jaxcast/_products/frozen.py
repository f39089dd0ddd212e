"""Products with `Quantized` weights, which are used as they are and have no gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._products.gradients import with_derivative_of
from jaxcast._products.narrow import narrow_dot
from jaxcast._products.operations import RESULT, RHS, Part, Product, in_order
from jaxcast._products.scaling import FLOAT32_RANGE
from jaxcast._products.sums import Factor, multiply, multiply_on, placed
from jaxcast._products.targets import Target, for_the_target
from jaxcast._scaled.blocks import at_rank
from jaxcast._scaled.quantize import dequantize
from jaxcast._scaled.quantized import Quantized


class Frozen(NamedTuple):
    """Narrow weights. With a `layer`, they are that one of a stack, which is not copied."""

    stack: Quantized
    layer: Array | None = None

    @property
    def weights(self) -> Quantized:
        return self.stack if self.layer is None else self.stack[self.layer]


def frozen_product(
    product: Product, weight: Part, frozen: Frozen, other: Factor, rest: Sequence[Array]
) -> Array:
    """The result, or the activations' gradient. `weight` is the part that is frozen."""

    def dequantized(other: Factor, frozen: Frozen, rest: Sequence[Array]) -> Array:
        weights = Factor(dequantize(frozen.weights))
        first, second = (weights if part == weight else other for part in product.factors)
        return multiply(product, first, second, rest)

    def narrow(other: Factor, frozen: Frozen, rest: Sequence[Array]) -> Array:
        function = functools.partial(_narrow_product, product)
        return for_the_target(function, product, other._replace(original=None), frozen)

    function = with_derivative_of(dequantized, narrow) if product.is_dot else dequantized
    return function(other, frozen, rest)


def _narrow_product(product: Product, target: Target, other: Factor, frozen: Frozen) -> Array:
    """A dot on the weights as they are stored. Here they are always the right operand."""
    q = frozen.weights
    scale = None if target.platform == "cpu" else _channel_scales(product, q)
    if scale is not None and product.wanted != RESULT:
        return multiply_on(product, target, _with_scales(product, other, scale), Factor(q.data), ())
    if scale is not None and other.scale is not None:  # both may reach the hardware narrow
        return multiply_on(product, target, other, Factor(q.data, scale), ())

    part, rows = product.factors[0], other.values
    if other.scale is not None:
        rows = other.dense(product.sum_dtype if target.platform == "cpu" else product.dtypes[part])
    numbers, precision = product.dimension_numbers(part, RHS), product.operation.params["precision"]
    result = narrow_dot(rows, frozen.stack, numbers, precision, product.dtype, index=frozen.layer)
    return in_order(result, product.dot_order(part, RHS))


def _channel_scales(product: Product, q: Quantized) -> Array | None:
    """The float32 scales, if the forward product can apply them after its sums."""
    if q.zero_point is not None or q.tensor_scale is not None:
        return None
    scale = at_rank(astype(q.scale, np.float32), q.ndim)
    summed = product.giving(RESULT).axes(RHS).summed
    shape = [1 if axis in summed else length for axis, length in enumerate(q.shape)]
    can_wait = all(have in (1, want) for have, want in zip(scale.shape, shape, strict=True))
    return jnp.broadcast_to(scale, shape) if can_wait else None


def _with_scales(product: Product, cotangent: Factor, scale: Array) -> Factor:
    """The backward product sums along the channels, so the cotangent takes their scales first."""
    wide = product.sum_dtype
    scaled = cotangent.dense(wide) * astype(placed(product.giving(RESULT), RHS, scale), wide)
    # Float16 has not the range for a gradient that is yet to be multiplied by the elements.
    return Factor(astype(scaled, product.dtype) if product.dtype.name in FLOAT32_RANGE else scaled)
