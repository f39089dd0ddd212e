"""Products with `Quantized` weights, which are used as they are and have no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._products.operations import RESULT, Part, Product
from jaxcast._products.sums import Factor, multiply, placed, split_scale, times_power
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
    q = frozen.weights
    scale = _channel_scales(product, weight, q)
    if scale is None:
        weights = Factor(dequantize(q))
    elif product.wanted == RESULT:
        weights = Factor(jnp.asarray(q.data), scale)
    else:
        other, weights = _with_scales_first(product, weight, other, jnp.asarray(q.data), scale)
    factors = (weights, other) if product.factors[0] == weight else (other, weights)
    return multiply(product, *factors, rest)


def _channel_scales(product: Product, weight: Part, q: Quantized) -> Array | None:
    """The float32 scales, if the forward product can apply them after its sums."""
    if not product.is_dot or q.zero_point is not None or q.tensor_scale is not None:
        return None
    scale = at_rank(astype(q.scale, np.float32), q.ndim)
    summed = product.giving(RESULT).axes(weight).summed
    shape = [1 if axis in summed else length for axis, length in enumerate(q.shape)]
    can_wait = all(have in (1, want) for have, want in zip(scale.shape, shape, strict=True))
    return jnp.broadcast_to(scale, shape) if can_wait else None


def _with_scales_first(
    product: Product, weight: Part, cotangent: Factor, elements: Array, scale: Array
) -> tuple[Factor, Factor]:
    """The backward product sums along the channels, so their scales cannot wait.

    The elements take each scale's exponent and the cotangent the rest, so both stay in range.
    """
    power, remainder = split_scale(scale)
    elements = times_power(elements, power, product.dtype)
    remainder = placed(product.giving(RESULT), weight, remainder)
    scaled = cotangent.dense(product.sum_dtype) * astype(remainder, product.sum_dtype)
    return Factor(
        scaled if product.dtype == np.float64 else astype(scaled, elements.dtype)
    ), Factor(elements)
