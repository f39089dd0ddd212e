"""The meaning of a cast, in plain NumPy.

Take the exact value, round it once as if the target's exponent had no upper limit, then
apply the overflow policy. This module is written to be read. It works on values, where
the backends work on bit patterns, and shares only argument checking with them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jaxcast._formats.errors import cast_error
from jaxcast._formats.formats import BOOL, GRIDS, Float, Format, Integer, format_of
from jaxcast._formats.modes import (
    Overflow,
    Rounding,
    check_complex,
    check_random_bits,
    check_randomness,
    default_overflow,
    nan_constant,
    resolve,
)

__all__ = ["astype"]

_Array = NDArray[Any]
_ONE = np.uint64(1)
_HALF = _ONE << np.uint64(63)  # one half, as a 64-bit binary fraction


class _Numbers(NamedTuple):
    """The numbers `±significand * 2**exponent`; zero stands in for NaN and infinity."""

    negative: _Array
    significand: _Array  # uint64
    exponent: _Array
    is_nan: _Array
    is_inf: _Array


def astype(
    x: ArrayLike,
    dtype: DTypeLike,
    /,
    *,
    rounding: Rounding | None = None,
    overflow: Overflow | None = None,
    nan: float | None = None,
    random_bits: ArrayLike | None = None,
) -> _Array:
    """Casts like `jaxcast.astype`, slowly, on the host. 64-bit types need no flag.

    Args:
        x: Anything that `numpy.asarray` takes.
        dtype: The dtype of the result. The 6-bit floats and float8_e5m3fnu work on any JAX.
        rounding, overflow, nan, random_bits: As for `jaxcast.astype`. There is no `key`: take its
            bits from `jaxcast.random_bits`.

    Returns:
        A NumPy array of `dtype` with the shape of `x`.

    >>> jaxcast.reference.astype(np.array([-2.5, 2.5, 300.0]), np.int8, rounding="down")
    array([ -3,   2, 127], dtype=int8)
    """
    x, dtype = np.asarray(x), np.dtype(dtype)
    source, target = _format(x.dtype), _format(dtype)
    rounding, overflow = resolve(target, rounding, overflow)
    overflow = overflow or default_overflow(source, target)
    check_complex(x.dtype, dtype, rounding)
    check_randomness(rounding, random_bits=random_bits)
    nan_constant(nan, target)
    if random_bits is not None:
        random_bits = np.asarray(random_bits)
        check_random_bits(random_bits, x.shape)
        random_bits = np.broadcast_to(random_bits, x.shape).ravel()

    # Complex values are cast part by part. A real value has the one part.
    parts = [x.real, x.imag] if x.dtype.kind == "c" else [x]
    results, bad = [], np.zeros(x.size, bool)
    with np.errstate(all="ignore"):
        for part in parts:
            value = _exact(part.ravel())
            if target == BOOL:
                result = (value.significand != 0) | value.is_inf
                results.append(result | (value.is_nan & (nan is None or bool(nan))))
                continue
            convert = _to_float if isinstance(target, Float) else _to_integer
            result, outside = convert(value, np.dtype(target.name), rounding, overflow, random_bits)
            if nan is not None:
                result[value.is_nan] = nan if convert is _to_float else int(nan)
            results.append(result)
            bad |= outside
            if nan is None and not target.has_nan:
                bad |= value.is_nan

        if overflow == "raise" and bad.any():
            first = np.unravel_index(bad.argmax(), x.shape)
            raise cast_error(x.dtype, dtype, int(bad.sum()), x[first], first)
        if dtype.kind == "c":
            combined = results[0].astype(dtype)
            combined.imag = results[1] if len(results) == 2 else 0
            return combined.reshape(x.shape)
        if dtype.kind == "b":
            return np.logical_or.reduce(results).reshape(x.shape)
        return results[0].astype(dtype).reshape(x.shape)  # exact: each is a value of dtype


def _format(dtype: np.dtype[Any]) -> Format:
    """NumPy holds the newer floats whether the installed JAX does or not."""
    return GRIDS.get(dtype.name) or format_of(dtype)


def _exact(x: _Array) -> _Numbers:
    source = _format(x.dtype)
    if isinstance(source, Integer):
        wide = x.astype(np.int64 if source.signed else np.uint64)
        never = np.zeros(x.shape, bool)
        return _Numbers(wide < 0, np.abs(wide).astype(np.uint64), never.astype(int), never, never)
    wide = x.astype(np.float64)
    fraction, exponent = np.frexp(np.where(np.isfinite(wide), np.abs(wide), 0))
    significand = np.ldexp(fraction, 53).astype(np.uint64)
    return _Numbers(np.signbit(wide), significand, exponent - 53, np.isnan(wide), np.isinf(wide))


def _times_power_of_two(n: _Array, power: _Array) -> _Array:
    """`floor(n * 2**power)` modulo `2**64`."""
    distance = np.minimum(np.abs(power), 63).astype(np.uint64)
    shifted = np.where(power >= 0, n << distance, n >> distance)
    return np.where(np.abs(power) < 64, shifted, np.uint64(0))


def _round(value: _Numbers, step: _Array | int, rounding: str, random_bits: Any) -> _Array:
    """The magnitude as a whole number of steps of size `2**step`, modulo `2**64`."""
    power = value.exponent - step
    whole = _times_power_of_two(value.significand, power)
    fraction = _times_power_of_two(value.significand, power + 64)  # its first 64 bits
    inexact = _times_power_of_two(whole, -power) != value.significand
    inexact &= power < 0
    odd = whole % 2 == 1

    match rounding:
        case "nearest_even":
            away = (fraction > _HALF) | ((fraction == _HALF) & odd)
        case "nearest_away":
            away = fraction >= _HALF
        case "toward_zero":
            away = np.zeros_like(inexact)
        case "up":
            away = inexact & ~value.negative
        case "down":
            away = inexact & value.negative
        case "to_odd":
            away = inexact & ~odd
        case "stochastic":
            away = (fraction >> np.uint64(32)) + random_bits >= 2**32
    return whole + away


def _binade(value: _Numbers) -> _Array:
    """`floor(log2(magnitude))`. Dropping the low bits keeps float64 from rounding up."""
    n = value.significand
    leading = np.where(n >> np.uint64(53) == 0, n, n >> np.uint64(11) << np.uint64(11))
    return np.frexp(leading.astype(np.float64))[1] - 1 + value.exponent


def _to_integer(
    value: _Numbers, dtype: np.dtype[Any], rounding: str, overflow: str, random_bits: Any
) -> tuple[_Array, _Array]:
    """The results as 64-bit integers, and which were out of range."""
    info = ml_dtypes.iinfo(dtype)
    wide = np.int64 if info.min < 0 else np.uint64
    magnitude = _round(value, 0, rounding, random_bits)
    limit = np.where(value.negative, np.uint64(-int(info.min)), np.uint64(info.max))
    huge = (value.significand != 0) & (_binade(value) >= 64)
    outside = (magnitude > limit) | huge | value.is_inf
    if overflow != "wrap":
        magnitude = np.where(outside, limit, magnitude)
    result = np.where(value.negative, -magnitude, magnitude)
    spare = 64 - info.bits  # shifting these out and back reduces modulo 2**bits
    return result.astype(wide) << wide(spare) >> wide(spare), outside


def _to_float(
    value: _Numbers, dtype: np.dtype[Any], rounding: str, overflow: str, random_bits: Any
) -> tuple[_Array, _Array]:
    """The results as float64, and which were out of range."""
    info = ml_dtypes.finfo(dtype)
    largest = float(info.max)
    # What the type makes of infinity: infinity, NaN or its maximum.
    nonfinite = abs(float(np.array(np.inf).astype(dtype)))
    has_nan = np.isnan(float(np.array(np.nan).astype(dtype)))

    step = np.maximum(_binade(value), info.minexp) - info.nmant
    magnitude = np.ldexp(_round(value, step, rounding, random_bits).astype(np.float64), step)

    too_large = magnitude > largest
    inward = rounding in ("toward_zero", "to_odd") or (
        np.where(value.negative, rounding == "up", rounding == "down")
    )
    stops = too_large & (inward | (overflow != "nonfinite"))
    magnitude = np.where(stops, largest, np.where(too_large, nonfinite, magnitude))
    magnitude[value.is_inf] = largest if overflow == "saturate" else nonfinite
    outside = too_large | (value.is_inf & (nonfinite != np.inf))
    result = np.where(value.negative, -magnitude, magnitude)

    lowest = float(info.min)
    if lowest >= 0:  # The type has no sign. If it has no zero either, zero is too low as well.
        is_zero = (value.significand == 0) & ~value.is_inf & ~value.is_nan
        too_low = np.where(is_zero, lowest > 0, value.negative & ~value.is_nan)
        result = np.maximum(np.abs(result), lowest)
        saturates = np.where(value.is_inf, overflow == "saturate", overflow != "nonfinite")
        result = np.where(too_low, np.where(saturates, lowest, np.nan), result)
        outside |= too_low

    result[value.is_nan] = np.nan if has_nan else 0
    return result, outside
