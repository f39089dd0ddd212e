"""Multiplying two rounded factors, so that narrow elements reach the hardware's product."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._formats.formats import format_of, holds
from jaxcast._matmul import scaling
from jaxcast._matmul.gradients import with_derivative_of
from jaxcast._matmul.operations import RESULT, Part, Product, RaggedDot, as_matrices, in_order
from jaxcast._matmul.scaling import FLOAT8, FLOAT32_RANGE
from jaxcast._matmul.targets import Target, for_the_target

_E4M3, _E5M2 = FLOAT8

#: Fewer products of int8 values than this cannot overflow int32.
_INT32_TERMS = 2**17


class Factor(NamedTuple):
    """A rounded operand: `values`, times any `scale`, which is the same all along the sum.

    The operand that it came from stays beside it where a second derivative may need that, since
    elements cannot carry one, or where a B200 would. XLA does not store it unless it is read.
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

    def exact(first: Factor, second: Factor, rest: Sequence[Array]) -> Array:
        factors = (factor._replace(original=None) for factor in (first, second))
        return for_the_target(functools.partial(multiply_on, product), product, *factors, rest)

    return with_derivative_of(plain, exact)(first, second, rest)


def multiply_on(
    product: Product, target: Target, first: Factor, second: Factor, rest: Sequence[Array]
) -> Array:
    """The value of `multiply`, as this target computes it best."""
    has_scales = first.scale is not None or second.scale is not None
    if not has_scales or target.platform != "cuda" or target.is_partitioned:
        return _scaled_sums(product, target, first, second, rest)
    # XLA fuses scales into a product's kernel only if each follows one axis of the result.
    first, second = (
        jax.tree.map(functools.partial(as_matrices, axes=product.axes(part)), factor)
        for part, factor in zip(product.factors, (first, second), strict=True)
    )
    matrices = product.of_matrices(first.values.shape, second.values.shape)
    return product.from_matrices(_scaled_sums(matrices, target, first, second, rest))


def _scaled_sums(
    product: Product, target: Target, first: Factor, second: Factor, rest: Sequence[Array]
) -> Array:
    # On a GPU, XLA would then no longer fuse the elements into the product's kernel.
    if target.platform != "cuda":
        first, second = _near_its_values(first, second), _near_its_values(second, first)
    total = _sums(product, target, first.values, second.values, rest)
    scales = [
        placed(product, part, factor.scale)
        for part, factor in zip(product.factors, (first, second), strict=True)
        if factor.scale is not None
    ]
    if len(scales) == 1:
        total *= astype(scales[0], total.dtype)
    elif scales and target.platform == "cuda" and total.dtype == np.float32:
        total = scaling.times_both_on_a_gpu(total, *scales)
    elif scales:
        total = scaling.times_both(total, *scales)
    return astype(total, product.dtype)


def _near_its_values(factor: Factor, other: Factor) -> Factor:
    """Moves the scale's exponent into the elements, if `other` may lie near float32's ends.

    The sum is then about as large as the result, so it neither overflows nor underflows before it.
    """
    if (
        factor.scale is None
        or other.scale is not None
        or other.values.dtype.name not in FLOAT32_RANGE
    ):
        return factor
    return Factor(*scaling.with_exponent(factor.values, factor.scale, other.values.dtype))


def _sums(
    product: Product, target: Target, first: Array, second: Array, rest: Sequence[Array]
) -> Array:
    """Lets narrow elements reach the hardware's product, as they are or widened on their way in."""
    names, wide = {first.dtype.name, second.dtype.name}, product.sum_dtype
    if target.platform == "cpu":  # which has no narrow products
        return product.sum(astype(first, wide), astype(second, wide), *rest, dtype=wide)
    if product.is_dot and names == {"int8"} and _fits_int32(product, first):
        return astype(product.sum(first, second, dtype=np.int32, precision=None), wide)
    if product.is_dot and names in ({_E4M3}, {_E4M3, _E5M2}):
        return product.sum(first, second, dtype=wide, precision=None)
    common = _common_dtype(product, first.dtype, second.dtype)
    operands = scaling.widened(first, common), scaling.widened(second, common)
    return product.sum(*operands, *rest, dtype=wide)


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
