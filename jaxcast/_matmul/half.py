"""Products in float16 that cannot overflow, because each factor is scaled before it is narrowed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxcast._cast.astype import astype
from jaxcast._cast.scope import own_code
from jaxcast._matmul.gradients import reverse_only
from jaxcast._matmul.operations import LHS, RESULT, RHS, Operation, Part
from jaxcast._matmul.powers import exponent_of, largest_finite, times_power_of_two
from jaxcast._matmul.product import Product
from jaxcast._matmul.sharding import forward_product, left_to_the_compiler, saveable_as_a_dot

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


def _product(product: Product, halves: dict[Part, _Half], rest: Sequence[Array]) -> Array:
    """Its gradients are products of the same kind, so that every order scales its cotangent."""
    halves = {
        part: half._replace(original=reverse_only(half.original)) for part, half in halves.items()
    }
    return _scaled_sum(product, halves, rest)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scaled_sum(product: Product, halves: dict[Part, _Half], rest: Sequence[Array]) -> Array:
    first, second = (halves[part] for part in product.factors)
    total = product.sum(first.data, second.data, *rest, dtype=_FLOAT32)
    return astype(times_power_of_two(total, first.exponent + second.exponent), product.dtype)


def _forward(product: Product, halves: dict[Part, _Half], rest: Sequence[Array]) -> Any:
    result = _product(product, halves, rest)
    if product.wanted == RESULT:
        result = saveable_as_a_dot(product, result)
    return result, (halves, rest)


def _backward(product: Product, kept: Any, cotangent: Array) -> Any:
    halves, rest = kept
    cotangent = product.without_padding(product.wanted, cotangent, rest)
    known = halves | {product.wanted: _narrowed(cotangent)}
    gradients = {}
    for wanted in halves:
        others = {part: half for part, half in known.items() if part != wanted}
        gradients[wanted] = _Half(_product(product.giving(wanted), others, rest))
    return gradients, None


_scaled_sum.defvjp(_forward, _backward)
