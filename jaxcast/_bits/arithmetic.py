"""The arithmetic of scaling, on the bits.

XLA's own arithmetic will not do: the CPU flushes subnormals, the GPU's division is not
correctly rounded, and a division by a constant becomes a multiplication. These functions take
and return lanes, and expect finite values unless they say otherwise.
"""

from __future__ import annotations

import functools
import math
import operator

import numpy as np
from jax import Array, lax

from jaxcast._bits.decode import Exact, Fields
from jaxcast._bits.lanes import (
    as_float,
    constant,
    maximum,
    minimum,
    resize,
    select,
    shift_left,
    shift_right,
    signed,
    unsigned,
)
from jaxcast._bits.round import float_code
from jaxcast._formats.formats import FLOAT32, Float
from jaxcast._formats.modes import Rounding


def _to_float(integer: Array, format: Float = FLOAT32) -> Array:
    return lax.convert_element_type(signed(integer), np.dtype(format.name))


def _nearest_integer(value: Array) -> Array:
    """For float32 values below 2**22. Beside 1.5 * 2**23, the last mantissa bit weighs 1."""
    offset = np.float32(1.5 * 2**FLOAT32.mantissa_bits)
    return signed(value + offset) - offset.view(np.int32)


def _with_sign(magnitude: Array, x: Fields) -> Array:
    return unsigned(magnitude) | (x.lanes ^ x.magnitude)


def normalized(x: Fields) -> Array:
    """The magnitude as a signed code, with a subnormal's exponent field below 1."""
    format = x.format
    assert isinstance(format, Float)
    count = signed(_to_float(x.magnitude, format))  # a subnormal counts the smallest steps
    subnormal = count + constant(count, format.step_exponent << format.mantissa_bits)
    magnitude = signed(x.magnitude)
    return select(magnitude < 1 << format.mantissa_bits, subnormal, magnitude)


def scale_for_rounding(x: Fields, power: Array) -> Array:
    """`x * 2**power`, exactly, for a product that cannot overflow.

    A product below the normal range becomes the smallest normal number, which every element
    format rounds the same way.
    """
    assert isinstance(x.format, Float)
    mantissa_bits = x.format.mantissa_bits
    scaled = maximum(normalized(x) + (power << mantissa_bits), 1 << mantissa_bits)
    return _with_sign(select(x.is_zero, 0, scaled), x)


def scale_to_odd(x: Fields, power: Array) -> Array:
    """`x * 2**power` for any `x`, saturating, and rounded to odd so that it can round again."""
    assert isinstance(x.format, Float)
    negative, significand, exponent = x.exact
    scaled = _rounded(Exact(negative, significand, exponent + power), x.format, "to_odd")
    return select(x.is_nan, x.lanes, select(x.is_inf, _with_sign(x.magnitude - 1, x), scaled))


def scale_element(x: Fields, power: Array) -> Array:
    """`x * 2**power`, saturating, for an `x` so short that even a subnormal product is exact."""
    format = x.format
    assert isinstance(format, Float)
    mantissa_bits, magnitude = format.mantissa_bits, signed(x.magnitude)
    field = (magnitude >> mantissa_bits) + power
    scaled = magnitude + (power << mantissa_bits)
    # The code of a subnormal is its value in the smallest steps. Beside 2**mantissa_bits, the
    # adder leaves that count in the low bits.
    count = as_float(scaled - constant(scaled, format.step_exponent << mantissa_bits), format)
    subnormal = signed(count + 2.0**mantissa_bits) & ((1 << mantissa_bits) - 1)
    scaled = minimum(unsigned(select(field < 1, subnormal, scaled)), format.max_code)
    return _with_sign(select(x.is_zero, 0, scaled), x)


def _rounded(value: Exact, target: Float, rounding: Rounding = "nearest_even") -> Array:
    """A finite value of `target`."""
    if target.bits > 32:
        value = Exact(value.negative, resize(value.significand, 64), resize(value.exponent, 64))
    code = minimum(float_code(value, target, None, rounding, None), target.max_code)
    negative = value.negative if target.has_negative_zero else value.negative & (code != 0)
    return code | select(negative, target.sign_bit, 0, code.dtype)


def shortened(x: Fields, precision: int) -> Exact:
    """Float32 values that have only so many significant bits, without the zeros that follow."""
    zeros = FLOAT32.precision - precision
    negative, significand, exponent = x.exact
    # A subnormal may have its bits lower down.
    spare = minimum(unsigned(lax.population_count((significand & -significand) - 1)), zeros)
    return Exact(negative, significand >> spare, exponent + signed(spare))


def multiply(*factors: Exact, target: Float = FLOAT32, bits: int = 32) -> Array:
    """The product, rounded once and saturated. The significands must fit `bits` together."""
    negative = functools.reduce(operator.xor, (factor.negative for factor in factors))
    significand = math.prod(resize(factor.significand, bits) for factor in factors)
    exponent = sum(resize(factor.exponent, bits) for factor in factors)
    return _rounded(Exact(negative, significand, exponent), target)  # type: ignore[arg-type]


def add(first: Array, second: Array) -> Array:
    """IEEE float32 addition of numbers that are not negative. It may give infinity."""
    big, small = (
        Fields(code, FLOAT32).exact for code in (maximum(first, second), minimum(first, second))
    )
    spare, distance = 3, unsigned(big.exponent - small.exponent)  # the last spare bit is sticky
    whole = small.significand << spare
    aligned = shift_right(whole, distance)
    aligned |= select(shift_left(aligned, distance) != whole, 1, 0, aligned.dtype)
    total = Exact(big.negative, (big.significand << spare) + aligned, big.exponent - spare)
    return minimum(float_code(total, FLOAT32, None, "nearest_even", None), FLOAT32.nonfinite_code)


def divide(numerator: Array, denominator: Array, *, specials: bool = True) -> Array:
    """IEEE float32 division, but saturating, and with zero for a division by zero.

    Without `specials`, NaN and infinity are read as large numbers.
    """
    a, b = Fields(numerator, FLOAT32), Fields(denominator, FLOAT32)
    mantissa_bits = FLOAT32.mantissa_bits
    codes = [normalized(a), normalized(b)]
    top, bottom = (code & ((1 << mantissa_bits) - 1) | 1 << mantissa_bits for code in codes)
    extra_bits = FLOAT32.precision + 2

    # Float division gets within a few dozen of the integer quotient. The remainder is then small
    # enough to survive the products' wrapping, and a second division leaves it below one half.
    reciprocal = 1 / _to_float(bottom)
    quotient = _nearest_integer(_to_float(top) * reciprocal * 2.0**21) << (extra_bits - 21)
    remainder = (top << extra_bits) - quotient * bottom
    correction = _nearest_integer(_to_float(remainder) * reciprocal)
    remainder -= correction * bottom
    # One more bit, set if anything remains, keeps an inexact quotient from looking like a tie.
    significand = 2 * (quotient + correction) + lax.sign(remainder)

    exponent = (codes[0] >> mantissa_bits) - (codes[1] >> mantissa_bits) - (extra_bits + 1)
    significand = select(a.is_zero | b.is_zero, 0, unsigned(significand))
    negative = (a.negative ^ b.negative) & ~b.is_zero
    result = _rounded(Exact(negative, significand, exponent), FLOAT32)
    if not specials:
        return result
    sign = result >> 31 << 31
    result = select(b.is_inf, sign, select(a.is_inf & ~b.is_zero, sign | FLOAT32.max_code, result))
    return select(a.is_nan | b.is_nan | (a.is_inf & b.is_inf), FLOAT32.nan_code, result)
