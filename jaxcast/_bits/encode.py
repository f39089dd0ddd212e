"""Turning rounded magnitudes into results: overflow, sign and special values."""

from __future__ import annotations

import numpy as np
from jax import Array, lax

from jaxcast._bits.decode import Fields
from jaxcast._bits.lanes import (
    constant,
    integer_dtype,
    maximum,
    minimum,
    resize,
    select,
    view,
)
from jaxcast._formats.formats import Float, Integer
from jaxcast._formats.modes import Cast


def limit(code: Array, x: Fields, cast: Cast) -> Array:
    """Applies the overflow policy to the code of a magnitude that was rounded without limit."""
    source, target, limits = cast.source, cast.target, cast.limits
    assert isinstance(target, Float)
    if source.max > target.max or -source.min > target.max:
        if limits.positive == limits.negative:
            code = minimum(code, limits.positive)
        else:
            code = minimum(code, select(x.negative, limits.negative, limits.positive, code.dtype))
        if len(set(limits)) == 1:
            return code  # infinity was read as a number beyond the range, like any other
    return select(x.is_inf, limits.infinite, code) if source.has_inf else code


def finish(code: Array, x: Fields, cast: Cast) -> Array:
    """Gives the code of a magnitude its sign, and replaces NaN."""
    source, target = cast.source, cast.target
    assert isinstance(target, Float)
    if not target.signed:
        below = target.nan_code if cast.overflow == "nonfinite" else 0
        code = select(x.is_below(target), below, code)
        if cast.overflow == "saturate_keep_inf":
            code = select(x.negative & x.is_inf, target.nan_code, code)
    # The sign of a NaN is free, so it can go on last. LLVM vectorises that order better.
    nan_first = cast.keeps_nan or not source.has_nan
    if source.has_nan and nan_first:
        code = select(x.is_nan, cast.nan_code, code)
    if source.signed and target.signed:
        negative = x.negative if target.has_negative_zero else x.negative & (code != 0)
        code |= select(negative, target.sign_bit, 0, code.dtype)
    return code if nan_first else select(x.is_nan, cast.nan_code, code)


def lane_dtype(format: Integer) -> np.dtype[np.integer]:
    return integer_dtype(max(format.bits, 8), format.signed)


def wrap(value: Array, target: Integer) -> Array:
    """Reduces integers modulo `2**bits`."""
    # XLA has merged a convert that changes signedness into the one before it. A bitcast is safe.
    dtype = lane_dtype(target)
    value = view(resize(value, dtype.itemsize * 8), dtype)
    if target.bits >= 8:
        return value
    if target.signed:
        return ((value & (2 * target.max + 1)) ^ -target.min) + target.min
    return value & target.max


def saturate_integer(value: Array, source: Integer, target: Integer) -> Array:
    if source.min < target.min:
        value = maximum(value, target.min)
    if source.max > target.max:
        value = minimum(value, target.max)
    return wrap(value, target)


def saturate_float(value: Array, x: Fields, cast: Cast) -> Array:
    """Truncates by a clamp, then a convert that is safe. `value` is 0 where `x` is NaN."""
    target, carrier = cast.target, x.format
    assert isinstance(target, Integer) and isinstance(carrier, Float)
    # The float nearest to the maximum may lie above it, so clamp to the one below.
    highest = carrier.magnitude(carrier.floor_code(target.max))
    clamped = lax.clamp(constant(value, target.min), value, constant(value, highest))
    # XLA's CPU code for a convert straight to 8 bits is the slower one.
    whole = lax.convert_element_type(clamped, np.int16 if target.bits <= 8 else lane_dtype(target))
    result = view(resize(whole, max(target.bits, 8)), lane_dtype(target))
    source = cast.source
    can_exceed = isinstance(source, Float) and (source.has_inf or source.max > highest)
    if highest != target.max and can_exceed:
        result = select(value > highest, target.max, result)
    return select(x.is_nan, cast.nan_code, result) if cast.nan_code else result
