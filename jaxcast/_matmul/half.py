"""Products in float16 that cannot overflow, because each factor is scaled before it is narrowed."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxcast._cast.astype import astype
from jaxcast._cast.scope import own_code
from jaxcast._matmul.operations import LHS, RESULT, RHS, Operation, Part
from jaxcast._matmul.powers import (
    balancing_exponent,
    exponent_of,
    largest_finite,
    power_of_two,
    times_power_of_two,
)
from jaxcast._matmul.product import Product
from jaxcast._matmul.rederived import rederived
from jaxcast._matmul.rounding import standing_for
from jaxcast._matmul.sharding import (
    examples_first,
    forward_product,
    left_to_the_compiler,
    saveable_as_a_dot,
)
from jaxcast._matmul.tangent import Factors, Kept, nonzero, tangent_of

#: The name, for a remat policy, of a product's narrow operands, their scales and its result.
NARROW = "jaxcast.narrow"

#: The largest magnitude is scaled to between 2**14 and 2**15, from where it cannot round to inf.
_TOP_EXPONENT = 14

_FLOAT32 = np.dtype(np.float32)


class _Half(NamedTuple):
    """The values `data * 2**exponent`.

    Derivatives pass through `original`, whose dtype has the range for them. Nothing reads its
    values, so XLA does not store it.
    """

    original: Array
    data: Any = None
    exponent: Any = None


@own_code
def in_float16(operation: Operation, operands: Sequence[Array]) -> Array:
    """The operation on float32 or float16 operands, in float16, with a float32 result."""
    return _in_float16(operation, list(operands))


@functools.partial(jax.jit, static_argnums=0)
def _in_float16(operation: Operation, operands: list[Array]) -> Array:
    wide = [astype(x, _FLOAT32) for x in operands[:2]]
    product, sharding = forward_product(
        operation, [*wide, *operands[2:]], preferred_element_type=_FLOAT32
    )
    product = product._replace(dtypes=(operands[LHS].dtype, operands[RHS].dtype, _FLOAT32))

    def body(lhs: Array, rhs: Array, *rest: Array) -> Array:
        halves = {
            part: _named(_narrowed(product.without_padding(part, x, rest)))
            for part, x in ((LHS, lhs), (RHS, rhs))
        }
        return _product(product, halves, rest)

    return checkpoint_name(left_to_the_compiler(body, sharding)(*operands), NARROW)


def _narrowed(x: Array) -> _Half:
    values = lax.stop_gradient(x)
    if x.dtype == np.float16:
        return _Half(x, values, lax.full_like(values, 0, np.int32, shape=()))
    exponent = exponent_of(largest_finite(values)) - _TOP_EXPONENT
    return _Half(x, astype(times_power_of_two(values, -exponent), np.float16), exponent)


def _named(half: _Half) -> _Half:
    return _Half(half.original, *checkpoint_name((half.data, half.exponent), NARROW))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(product: Product, halves: Factors, rest: Sequence[Array]) -> Array:
    first, second = (halves[part] for part in product.factors)
    total = product.sum(first.data, second.data, *rest, dtype=_FLOAT32)
    total = times_power_of_two(total, first.exponent + second.exponent)
    return examples_first(astype(total, product.dtype))


@own_code
def _with_tangent(product: Product, primals: Any, slopes: Any) -> tuple[Array, Array]:
    halves, rest = primals
    function = functools.partial(_product, product)
    result = rederived(function(halves, rest), function, halves, rest)
    if product.wanted == RESULT:
        result = saveable_as_a_dot(product, result)
    tangents = nonzero({part: half.original for part, half in slopes[0].items()})
    return result, tangent_of(result, _HalfGradients(product), tangents, Kept(halves, rest))


_product.defjvp(_with_tangent, symbolic_zeros=True)


class _HalfGradients(NamedTuple):
    """The gradients are products of the same kind, so that every order scales its cotangent."""

    product: Product

    def factors(self, kept: Kept, cotangent: Array, wanted: Collection[Part]) -> dict[Part, Any]:
        given = self.product.wanted
        cotangent = self.product.without_padding(given, cotangent, kept.rest)
        known = {**kept.operands, given: _narrowed(cotangent)}
        return {it: {part: half for part, half in known.items() if part != it} for it in wanted}

    def gradient(self, part: Part, factors: Factors, rest: Sequence[Array]) -> Array:
        return _product(self.product.giving(part), factors, rest)

    def with_scales_applied(self, factors: Factors) -> dict[Part, Array]:
        """Float16 lacks the range for all examples. Float32 holds its values, and so does TF32."""
        shift = balancing_exponent(*(half.exponent for half in factors.values()))
        pairs = zip(factors.items(), (shift, -shift), strict=True)
        return {part: _widened(half, own) for (part, half), own in pairs}


def _widened(half: _Half, exponent: Array) -> Array:
    """The values times `2**exponent`."""
    values = astype(half.data, _FLOAT32) * power_of_two(half.exponent + exponent)
    return standing_for(astype(half.original, _FLOAT32) * power_of_two(exponent), values)
