"""Products with `Quantized` weights, which are used as they are and have no gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._matmul.gradients import with_derivative_of
from jaxcast._matmul.narrow import narrow_dot
from jaxcast._matmul.operations import RESULT, Part, Product, in_order
from jaxcast._matmul.scaling import FLOAT32_RANGE
from jaxcast._matmul.sums import Factor, multiply, multiply_on, placed
from jaxcast._matmul.targets import Target, for_the_target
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
        weights = Factor(dequantize(lax.stop_gradient(frozen.weights)))
        return multiply(product, *_in_turn(product, weight, weights, other), rest)

    def narrow(other: Factor, frozen: Frozen, rest: Sequence[Array]) -> Array:
        function = functools.partial(_narrow_product, product, weight)
        return for_the_target(function, product, other._replace(original=None), frozen)

    function = with_derivative_of(dequantized, narrow) if product.is_dot else dequantized
    return function(other, frozen, rest)


def _in_turn(
    product: Product, weight: Part, weights: Factor, other: Factor
) -> tuple[Factor, Factor]:
    return (weights, other) if product.factors[0] == weight else (other, weights)


def _narrow_product(
    product: Product, weight: Part, target: Target, other: Factor, frozen: Frozen
) -> Array:
    """A dot on the weights as they are stored."""
    q = frozen.weights
    scale = None if target.platform == "cpu" else _channel_scales(product, weight, q)
    if scale is not None and product.wanted != RESULT:
        factors = _in_turn(
            product, weight, Factor(q.data), _with_scales(product, weight, other, scale)
        )
        return multiply_on(product, target, *factors, ())
    if scale is not None and other.scale is not None:  # both may reach the hardware narrow
        factors = _in_turn(product, weight, Factor(q.data, scale), other)
        return multiply_on(product, target, *factors, ())

    (part,) = set(product.factors) - {weight}
    rows = other.values
    if other.scale is not None:
        rows = other.dense(product.sum_dtype if target.platform == "cpu" else product.dtypes[part])
    numbers = product.dimension_numbers(part, weight)
    precision = product.operation.params["precision"]
    result = narrow_dot(rows, frozen.stack, numbers, precision, product.dtype, index=frozen.layer)
    return in_order(result, product.dot_order(part, weight))


def _channel_scales(product: Product, weight: Part, q: Quantized) -> Array | None:
    """The float32 scales, if the forward product can apply them after its sums."""
    if q.zero_point is not None or q.tensor_scale is not None:
        return None
    scale = at_rank(astype(q.scale, np.float32), q.ndim)
    summed = product.giving(RESULT).axes(weight).summed
    shape = [1 if axis in summed else length for axis, length in enumerate(q.shape)]
    can_wait = all(have in (1, want) for have, want in zip(scale.shape, shape, strict=True))
    return jnp.broadcast_to(scale, shape) if can_wait else None


def _with_scales(product: Product, weight: Part, cotangent: Factor, scale: Array) -> Factor:
    """The backward product sums along the channels, so the cotangent takes their scales first."""
    wide = product.sum_dtype
    scaled = cotangent.dense(wide) * astype(placed(product.giving(RESULT), weight, scale), wide)
    # Float16 has not the range for a gradient that is yet to be multiplied by the elements.
    return Factor(astype(scaled, product.dtype) if product.dtype.name in FLOAT32_RANGE else scaled)
