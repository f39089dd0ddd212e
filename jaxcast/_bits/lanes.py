"""Moving between arrays and the integer *lanes* that the body computes in.

In lanes, a float is its code in an unsigned integer, and an integer is itself, at least
8 bits wide. Compilers leave integer arithmetic alone: it is neither flushed nor merged.
A shift by the lane's width or more is each compiler's choice: use `shift_left` or `shift_right`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from jaxcast import _compat
from jaxcast._formats.formats import BOOL, FLOAT32, Float, Format, Integer
from jaxcast._xla import scheduling
from jaxcast._xla.bitcasts import bitcast

#: A lane, or a constant that stands for one.
Lane = Array | int


def integer_dtype(bits: int, signed: bool = False) -> np.dtype[Any]:
    return np.dtype(f"{'' if signed else 'u'}int{bits}")


def width(x: Array) -> int:
    return x.dtype.itemsize * 8


def is_signed(x: Array) -> bool:
    return x.dtype.kind == "i"


def constant(like: Array, value: Any) -> Any:
    """A Python number as a scalar of the dtype of `like`. Arrays pass through."""
    return value if isinstance(value, Array) else like.dtype.type(value)


def resize(x: Array, bits: int) -> Array:
    """Extends or truncates integers, keeping their signedness."""
    return lax.convert_element_type(x, integer_dtype(bits, is_signed(x)))


def view(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else bitcast(x, dtype)


def unsigned(x: Array) -> Array:
    return view(x, integer_dtype(width(x)))


def signed(x: Array) -> Array:
    return view(x, integer_dtype(width(x), signed=True))


def as_float(code: Array, format: Float) -> Array:
    return view(resize(code, format.bits), np.dtype(format.name))


def as_value(whole: Array, format: Float) -> Array:
    """Integers that int32 and the format both hold, as floats. Every compiler has this convert."""
    return lax.convert_element_type(signed(resize(whole, 32)), np.dtype(format.name))


def select(condition: Array, yes: Any, no: Any, dtype: Any = None) -> Array:
    """`where`, for operands of one dtype. Give `dtype` if both are Python numbers."""
    dtype = np.dtype(dtype or (yes if isinstance(yes, Array) else no).dtype)
    yes, no = (
        side if isinstance(side, Array) else lax.full_like(condition, dtype.type(side), dtype)
        for side in (yes, no)
    )
    return lax.select(condition, yes, no)


def minimum(x: Array, y: Lane) -> Array:
    return lax.min(x, constant(x, y))


def maximum(x: Array, y: Lane) -> Array:
    return lax.max(x, constant(x, y))


def shift_left(x: Array, distance: Lane) -> Array:
    """For unsigned lanes, and any distance: all is shifted out past the lane's width."""
    return _shift(lax.shift_left, x, distance)


def shift_right(x: Array, distance: Lane) -> Array:
    return _shift(lax.shift_right_logical, x, distance)


def _shift(operation: Callable[[Array, Any], Array], x: Array, distance: Lane) -> Array:
    if isinstance(distance, int):
        return operation(x, constant(x, distance)) if distance < width(x) else lax.full_like(x, 0)
    return select(distance < width(x), operation(x, distance), 0)


def pin(code: Array, format: Float) -> Array:
    """The same values, behind an integer operation. Use it on both sides of a float convert.

    Without one, XLA merges the converts of a chain, hands over a bfloat16 that it never rounded,
    or forms an FMA across the cast. A pair of bitcasts is not enough to stop it.
    """
    code = resize(code, format.bits)
    if format.has_inf and format.bits > 8:
        return minimum(code, (1 << format.bits) - 2)  # changes one NaN into another
    return code & (code | 1)


def xla_convert(value: Array, target: Float) -> Array:
    """XLA's own convert, for casts that it gets right."""
    return pin(unsigned(lax.convert_element_type(value, np.dtype(target.name))), target)


def load(x: Array, format: Format, platform: str = "other") -> Array:
    """The lanes of an array."""
    if isinstance(format, Float):
        if format.bits >= 8:
            return view(x, integer_dtype(format.bits))
        if format.bits == 6:
            return _float6_code(x, format)
        is_small = isinstance(x.size, int) and x.size <= 2**16
        if platform == "cpu" and is_small and not _compat.SMALL_LOOPS_BITCAST_FLOAT4:
            return _float4_code(x)
        return resize(view(x, integer_dtype(format.bits)), 8)
    if format == BOOL:
        # Any byte but zero is True. XLA's select reads its last bit, and a convert may copy it.
        return minimum(lax.convert_element_type(x, np.uint8), 1)
    widen = functools.partial(
        lax.convert_element_type, new_dtype=integer_dtype(max(format.bits, 8), format.signed)
    )
    # On a GPU, XLA's convert reads the wrong elements. Symbolic shapes allow no other way.
    if format.bits == 2 and x.ndim and isinstance(x.size, int):
        return lax.platform_dependent(x, cuda=_from_whole_bytes, default=widen)
    return widen(x)


def _float4_code(x: Array) -> Array:
    """Needs no bitcast from float4. Scaled so, float16 has the same exponents and first bit."""
    half = unsigned(lax.optimization_barrier(x).astype(np.float16) * np.float16(2**-14))
    return resize((half >> 9) & 7 | (half >> 12) & 8, 8)


def widen_float6(x: Array) -> Array:
    """6-bit floats as float32. They have no bitcast, so this is the only way to read them."""
    # Without a barrier, XLA's GPU compiler would cancel a narrowing convert against this one.
    x = lax.platform_dependent(x, cpu=lambda x: x, default=lax.optimization_barrier)
    return x.astype(np.float32)


def _float6_code(x: Array, format: Float) -> Array:
    """Reads each code off its value."""
    wide = unsigned(widen_float6(x))
    magnitude, first_binade = wide & FLOAT32.magnitude_mask, 2.0**format.min_exponent
    # Lifted into the first binade, a subnormal has its mantissa in place, under a field 1 too high.
    lifted = unsigned(as_float(magnitude, FLOAT32) + first_binade) - (1 << FLOAT32.mantissa_bits)
    magnitude = select(magnitude < FLOAT32.floor_code(first_binade), lifted, magnitude)
    magnitude -= (FLOAT32.bias - format.bias) << FLOAT32.mantissa_bits
    code = magnitude >> (FLOAT32.mantissa_bits - format.mantissa_bits)
    return resize(code | (wide >> 31) * format.sign_bit, 8)


def _float6_value(code: Array, format: Float) -> Array:
    """The reverse of `_float6_code`. XLA's convert is right for values that need no rounding."""
    code = resize(code, 32)
    magnitude = code & format.magnitude_mask
    wide = magnitude << (FLOAT32.mantissa_bits - format.mantissa_bits)
    wide += (FLOAT32.bias - format.bias) << FLOAT32.mantissa_bits
    subnormal = unsigned(as_value(magnitude, FLOAT32) * 2.0**format.step_exponent)
    wide = select(magnitude < 1 << format.mantissa_bits, subnormal, wide)
    value = as_float(wide | code >> (format.bits - 1) << 31, FLOAT32)
    if scheduling.may_be_embedded(value):
        value = lax.optimization_barrier(value)  # This keeps the result from being folded.
    return lax.convert_element_type(value, np.dtype(format.name))


def _from_whole_bytes(x: Array) -> Array:
    """Widens 2-bit integers to 8 bits, by shifting each to the top of its byte and back."""
    *rows, length = x.shape
    count = (length + 3) // 4
    x = lax.optimization_barrier(x)  # the constant folder misreads the bitcast
    padded = lax.pad(x, x.dtype.type(0), [*[(0, 0, 0)] * len(rows), (0, 4 * count - length, 0)])
    dtype = integer_dtype(8, signed=x.dtype.name == "int2")
    packed = lax.bitcast_convert_type(padded.reshape(*rows, count, 4), dtype)
    above = 6 - 2 * lax.broadcasted_iota(dtype, (*rows, count, 4), x.ndim)
    return (packed[..., None] << above >> 6).reshape(padded.shape)[..., :length]


def store(lanes: Array, format: Format) -> Array:
    """The array that holds these lanes, each of which must fit the format."""
    if isinstance(format, Integer):
        return lax.convert_element_type(lanes, np.dtype(format.name))
    if format.bits == 6:
        return _float6_value(lanes, format)
    # Narrowing to 4 bits by bitcast instead trips XLA's constant folder.
    return as_float(lanes, format)
