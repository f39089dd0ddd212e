"""Multiplying two rounded factors, so that narrow elements reach the hardware's product."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._formats.formats import format_of, holds
from jaxcast._products.gradients import with_derivative_of
from jaxcast._products.operations import RESULT, Part, Product, RaggedDot, in_order
from jaxcast._products.powers import exponent_of, power_of_two, shifted

_E4M3, _E5M2 = "float8_e4m3fn", "float8_e5m2"
_FLOAT32_RANGE = ("float32", "bfloat16")

#: Fewer products of int8 values than this cannot overflow int32.
_INT32_TERMS = 2**17
#: A sum of products of bytes stays a normal float32 under two factors as large, or small, as 2**32.
_MODERATE_EXPONENT = 32
#: Any element stays a normal float32 or bfloat16 under a factor as large, or small, as 2**90.
_ELEMENT_EXPONENT = 90


class Factor(NamedTuple):
    """A rounded operand: `values`, times any `scale`, which is the same all along the sum.

    Elements cannot carry a derivative, so the operand that they came from stays beside them. Only
    a second derivative reads it, and XLA does not store it for a first one.
    """

    values: Array
    scale: Array | None = None  # float32, of the same rank
    original: Array | None = None

    def dense(self, dtype: Any) -> Array:
        """The values that it stands for, with derivative 1 in the original."""
        if self.scale is None:
            return astype(self.values, dtype)
        values = astype(astype(self.values, np.float32) * self.scale, dtype)
        if self.original is None:
            return values
        return with_derivative_of(lambda x, _: astype(x, dtype), lambda _, y: y)(
            self.original, values
        )


def multiply(product: Product, first: Factor, second: Factor, rest: Sequence[Array]) -> Array:
    """The product, in its own dtype. `rest` are the operation's operands after the first two."""

    def plain(first: Factor, second: Factor, rest: Sequence[Array]) -> Array:
        operands = (factor.dense(product.sum_dtype) for factor in (first, second))
        return astype(product.sum(*operands, *rest, dtype=product.sum_dtype), product.dtype)

    return with_derivative_of(plain, functools.partial(_multiply, product))(first, second, rest)


def _multiply(product: Product, first: Factor, second: Factor, rest: Sequence[Array]) -> Array:
    parts = product.factors
    if first.scale is not None and second.scale is not None:
        total = sum_of_products(product, first.values, second.values, *rest)
        scales = placed(product, parts[0], first.scale), placed(product, parts[1], second.scale)
        return astype(_times_both(total, *scales), product.dtype)

    first, second = _near_its_values(first, second.values), _near_its_values(second, first.values)
    total = sum_of_products(product, first.values, second.values, *rest)
    for part, factor in zip(parts, (first, second), strict=True):
        if factor.scale is not None:
            total *= astype(placed(product, part, factor.scale), total.dtype)
    return astype(total, product.dtype)


def sum_of_products(product: Product, first: Array, second: Array, *rest: Array) -> Array:
    """The product of two arrays as they are, in the dtype of the sums."""
    return lax.platform_dependent(
        first,
        second,
        *rest,
        cpu=functools.partial(_widened, product, product.sum_dtype),  # it has no narrow products
        default=functools.partial(as_stored, product),
    )


def _widened(product: Product, dtype: Any, first: Array, second: Array, *rest: Array) -> Array:
    return product.sum(astype(first, dtype), astype(second, dtype), *rest, dtype=product.sum_dtype)


def as_stored(product: Product, first: Array, second: Array, *rest: Array) -> Array:
    """Lets narrow elements reach the hardware's product, as they are or widened on their way in."""
    names = {first.dtype.name, second.dtype.name}
    narrow_sum: Callable[..., Array] = functools.partial(product.sum, first, second, *rest)
    if product.is_dot and names == {"int8"} and _fits_int32(product, first):
        return astype(narrow_sum(dtype=np.int32, precision=None), product.sum_dtype)
    if product.is_dot and names in ({_E4M3}, {_E4M3, _E5M2}):
        return narrow_sum(dtype=product.sum_dtype, precision=None)
    common = _common_dtype(product, first.dtype, second.dtype)
    # An exact widening needs no guard, which XLA might not fuse.
    operands = (x.astype(common) if x.dtype.name in (_E4M3, _E5M2) else x for x in (first, second))
    return _widened(product, common, *operands, *rest)


def _fits_int32(product: Product, first: Array) -> bool:
    terms = math.prod(first.shape[axis] for axis in product.axes(product.factors[0]).summed)
    return isinstance(terms, int) and terms < _INT32_TERMS


def _common_dtype(product: Product, *dtypes: Any) -> np.dtype[Any]:
    """An operand's dtype if it holds every value of these, and else that of the sums."""
    for candidate in product.dtypes[:2]:
        if all(holds(format_of(candidate), format_of(dtype)) for dtype in dtypes):
            return candidate
    return product.sum_dtype


def placed(product: Product, part: Part, scale: Array) -> Array:
    """A factor's scale, with its axes where the product's result has them."""
    destinations = product.destinations(part)
    shape = [1] * len(product.shapes[product.wanted])
    for axis, destination in destinations.items():
        shape[destination] = scale.shape[axis]
    order = [destinations.get(axis, -1) for axis in range(scale.ndim)]
    return in_order(scale, order).reshape(shape)


def split_scale(scale: Array) -> tuple[Array, Array]:
    """A power of two that any element can take exactly, and the rest of the scale."""
    exponent = jnp.clip(exponent_of(scale), -_ELEMENT_EXPONENT, _ELEMENT_EXPONENT)
    return power_of_two(exponent), shifted(scale, -exponent)


def times_power(elements: Array, power: Array, dtype: Any) -> Array:
    """Elements times the power from `split_scale`: in `dtype` if that is exact, or in float32."""
    is_exact = dtype.name in _FLOAT32_RANGE and holds(format_of(dtype), format_of(elements.dtype))
    dtype = dtype if is_exact else np.float32
    # An exact widening needs no guard, which XLA might not fuse.
    is_plain = elements.dtype.name in (_E4M3, _E5M2)
    return (elements.astype(dtype) if is_plain else astype(elements, dtype)) * power.astype(dtype)


def _near_its_values(factor: Factor, other: Array) -> Factor:
    """Moves the scale's exponent into the elements, if `other` may lie near float32's ends.

    The sum is then about as large as the result, so it neither overflows nor underflows before it.
    """
    if factor.scale is None or other.dtype.name not in _FLOAT32_RANGE:
        return factor
    power, remainder = split_scale(factor.scale)
    return Factor(times_power(factor.values, power, other.dtype), remainder)


def _times_both(total: Array, first_scale: Array, second_scale: Array) -> Array:
    """Applies two scales, of which one may be huge and the other tiny."""
    excess: Any = np.float32(1)
    for scale in (first_scale, second_scale):
        exponent = exponent_of(scale)
        exponent -= jnp.clip(exponent, -_MODERATE_EXPONENT, _MODERATE_EXPONENT)
        total *= astype(shifted(scale, -exponent), total.dtype)
        excess = excess * astype(power_of_two(exponent), total.dtype)
    # A sum of zero must not meet an infinite factor.
    return total * jnp.minimum(excess, jnp.finfo(total.dtype).max)


def saveable_as_a_dot(product: Product, result: Array) -> Array:
    """The forward product's result, from a `dot_general` with ones that XLA removes.

    A remat policy that would save the plain product saves this one, however the sums were taken.
    """
    if isinstance(product.operation, RaggedDot):  # which no such policy saves
        return result
    # A policy that leaves out dots with batch axes leaves out convolutions too.
    batch = tuple(product.axis_groups.batch[RESULT]) if product.is_dot else (0,)
    ones = lax.full_like(result, 1, shape=result.shape[: len(batch)])
    return lax.dot_general(result, ones, (((), ()), (batch, batch)), precision="highest")
