"""Scaling by powers of two, over the whole of float32's range.

Exponents are read from the bits, because a CPU flushes a subnormal as soon as it computes with it.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._bits import arithmetic
from jaxcast._bits.decode import Exact, Fields
from jaxcast._bits.lanes import as_float, minimum, select, unsigned
from jaxcast._bits.round import float_code
from jaxcast._formats.formats import FLOAT32

_MANTISSA_BITS = FLOAT32.mantissa_bits


def _is_ordinary(x: Fields) -> Array:
    """Whether each value is finite and not zero."""
    return ~x.is_zero & (x.magnitude <= FLOAT32.max_code)


def exponent_of(x: Array) -> Array:
    """floor(log2(|x|)) of float32 values, as int32. It is 0 for zero, infinity and NaN."""
    fields = Fields(unsigned(x), FLOAT32)
    exponent = (arithmetic.normalized(fields) >> _MANTISSA_BITS) - FLOAT32.bias
    return select(_is_ordinary(fields), exponent, 0)


def power_of_two(exponent: Array) -> Array:
    """2**exponent, or the nearest power of two that is a normal float32."""
    field = jnp.clip(exponent + FLOAT32.bias, 1, 2 * FLOAT32.bias)
    return as_float(unsigned(field << _MANTISSA_BITS), FLOAT32)


def shifted(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, for float32 values whose products are all normal numbers."""
    fields = Fields(unsigned(x), FLOAT32)
    moved = unsigned(arithmetic.normalized(fields) + (exponent << _MANTISSA_BITS))
    sign = fields.lanes ^ fields.magnitude
    return as_float(select(_is_ordinary(fields), moved | sign, fields.lanes), FLOAT32)


def times_power_of_two(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, rounded as one IEEE operation, for float32 values and one exponent.

    The exponent is at most 254. It may be below -252 only if `x` is below 2**100.
    """
    return lax.platform_dependent(x, exponent, cpu=on_the_bits, default=in_two_steps)


def in_two_steps(x: Array, exponent: Array) -> Array:
    """Float32 may not hold the whole factor, but it holds each half of it."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)


def on_the_bits(x: Array, exponent: Array) -> Array:
    fields = Fields(unsigned(x), FLOAT32)
    negative, significand, own_exponent = fields.exact
    moved = Exact(negative, significand, own_exponent + exponent)
    code = minimum(float_code(moved, FLOAT32, None, "nearest_even", None), FLOAT32.nonfinite_code)
    sign = fields.lanes ^ fields.magnitude
    return as_float(select(_is_ordinary(fields), code | sign, fields.lanes), FLOAT32)


def largest_finite(x: Array) -> Array:
    """The largest finite magnitude of float32 values, or 0 if there is none."""
    magnitude = Fields(unsigned(x), FLOAT32).magnitude
    finite = select(magnitude <= FLOAT32.max_code, magnitude, 0)
    return as_float(finite.max(initial=np.uint32(0)), FLOAT32)


def balancing_exponent(first: Array, second: Array) -> Array:
    """What to add to one factor's exponent and take from the other's, before scales are applied.

    These are the exponents of two scales. The result is 0 unless one lies near an end of float32.
    """
    excesses = [exponent - jnp.clip(exponent, -64, 100) for exponent in (first, second)]
    return excesses[1] - excesses[0]
