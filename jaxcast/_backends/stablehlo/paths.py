"""Choosing a path for a cast, and the fast paths that go by way of float32 or float64.

Like those of `fast_floats`, each gives the general path's bits where it applies, else None.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxcast._backends.stablehlo import fast_floats, general
from jaxcast._backends.stablehlo.general import LaneCast
from jaxcast._bits import encode
from jaxcast._bits.decode import Fields
from jaxcast._bits.lanes import (
    Lane,
    as_float,
    as_value,
    constant,
    pin,
    resize,
    select,
    unsigned,
    xla_convert,
)
from jaxcast._formats.formats import BFLOAT16, BOOL, FLOAT32, FLOAT64, Float, Format, Integer, holds
from jaxcast._formats.modes import Cast


def convert(work: LaneCast) -> Array:
    """Casts lanes by the first fast path that applies, or else by the general path."""
    source, target = work.cast.source, work.cast.target
    if work.cast.is_identity:
        return work.lanes
    for path in _PATHS.get((type(source), type(target)), ()):
        if (result := path(work, source, target)) is not None:
            return result
    return general.convert(work)


def widened(work: LaneCast, carrier: Float) -> LaneCast:
    """The same cast, with its values first cast to `carrier`."""
    step = Cast.of(work.cast.source, carrier, "nearest_even", "nonfinite")
    lanes = convert(LaneCast(work.lanes, step, None, work.platform))
    cast = dataclasses.replace(work.cast, source=carrier)
    return work._replace(lanes=lanes, cast=cast, may_be_nan=work.cast.source.has_nan)


def through_float32(work: LaneCast, source: Format, target: Float) -> Array | None:
    """Widens to float32 first, where that rounds nothing that lies in the target's range."""
    small_target = isinstance(source, Integer) and target.max < 2**FLOAT32.mantissa_bits
    if FLOAT32 in (source, target) or not (small_target or holds(FLOAT32, source)):
        return None
    cast, wide = work.cast, widened(work, FLOAT32)
    keeps_specials = cast.keeps_nan and (cast.overflow == "nonfinite" or not source.has_inf)
    if target == BFLOAT16 and holds(target, source) and keeps_specials:
        return wide.lanes >> (FLOAT32.bits - target.bits)  # nothing to round
    return convert(wide)


def short_to_float64(work: LaneCast, source: Float, target: Float) -> Array | None:
    """Widens to float32 first. The CPU's convert goes on from there, if it has nothing to flush."""
    if target != FLOAT64 or source.bits > 16 or not holds(FLOAT32, source):
        return None
    if not fast_floats.is_default_on_cpu(work) or not source.has_zero:
        return None  # With no zero there are no subnormals, and `widen` has little to do.
    wide = widened(work, FLOAT32)
    if source.step_exponent < FLOAT32.min_exponent:
        return convert(wide)
    return unsigned(as_float(wide.lanes, FLOAT32).astype(np.float64))


def from_bool(work: LaneCast, source: Integer, target: Float) -> Array | None:
    """Multiplies the code of 1. Before jax 0.12, a select of bfloat16 codes is not vectorised."""
    if source != BOOL or not target.has_zero:
        return None
    lanes = resize(work.lanes, max(target.bits, 8))
    return lanes * constant(lanes, target.encode(1))


def integer_in_hardware(work: LaneCast, source: Integer, target: Float) -> Array | None:
    """To float32 or float64, to nearest: every processor rounds this once."""
    if target not in fast_floats.CARRIERS or work.cast.rounding != "nearest_even":
        return None
    if holds(target, source):  # with no rounding to lose, XLA may merge this as it likes
        return unsigned(
            as_value(work.lanes, target) if source.bits < 32 else work.lanes.astype(target.name)
        )
    if work.platform != "other":
        return xla_convert(work.lanes, target)
    if source.bits > 32:
        return None
    # StableHLO leaves the rounding of a convert open, but not that of a sum.
    high, low = (as_value(part, target) for part in (work.lanes >> 8, work.lanes & 255))
    return pin(unsigned(high * 256 + low), target)


def integer_to_odd(work: LaneCast, source: Integer, target: Float) -> Array | None:
    """A wide integer to a short float: rounds it to odd first, so that float32 holds it.

    Rounding to odd, with two bits to spare, changes the outcome of no deterministic mode.
    """
    if target.bits > 16 or holds(FLOAT32, source) or work.cast.rounding == "stochastic":
        return None
    x, stride = Fields(work.lanes, source), FLOAT32.precision - target.precision - 2
    # The larger the value, the more low bits go: `stride` more at a time.
    mask: Lane = (1 << stride) - 1
    for drop in range(2 * stride, source.bits - FLOAT32.precision + stride, stride):
        fits = x.magnitude >> (FLOAT32.precision + drop - stride) == 0
        mask = select(fits, mask, (1 << drop) - 1, x.lanes.dtype)
    mask = constant(x.lanes, mask)
    # A signed comparison is the cheaper one. It misses only the lowest integer, which is exact.
    is_long = (lax.abs(x.lanes) if source.signed else x.lanes) > 1 << FLOAT32.precision
    odd = select(is_long, (x.lanes | ((x.lanes & mask) + mask)) & ~mask, x.lanes)
    if source.bits == 32 and work.platform != "other":  # exact, so it needs no pin
        lanes = unsigned(odd.astype(np.float32))
        cast = dataclasses.replace(work.cast, source=FLOAT32)
        return convert(LaneCast(lanes, cast, None, work.platform, may_be_nan=False))
    return convert(widened(work._replace(lanes=odd), FLOAT32))


def to_integer(work: LaneCast, source: Float, target: Integer) -> Array | None:
    """Widens fast. Then the hardware rounds, if a flushed subnormal would give 0 anyway."""
    if target == BOOL:
        return None
    cast, carrier = work.cast, FLOAT32 if holds(FLOAT32, source) else FLOAT64
    x = Fields(widened(work, carrier).lanes, carrier)
    modes = ["toward_zero"] if work.platform == "other" else ["toward_zero", "nearest_even"]
    if cast.overflow != "saturate" or cast.rounding not in modes:  # Triton has no `lax.round`
        return general.float_to_integer(x, cast, work.noise)
    value = as_float(x.lanes, carrier)
    if source == carrier:
        value = select(value != value, 0, value)
    elif source.has_nan:  # LLVM would move a float test back to the narrow type, which is slow
        # Without an infinity, the widening has tested the narrow code, and LLVM merges the two.
        is_nan = x.is_nan if source.has_inf else Fields(work.lanes, source).is_nan
        value = as_float(select(is_nan, 0, x.lanes), carrier)
    if cast.rounding == "nearest_even":
        value = lax.round(value, lax.RoundingMethod.TO_NEAREST_EVEN)
    return encode.saturate_float(value, x, cast)


_PATHS: dict[tuple[type, type], Sequence[Callable[[LaneCast, Any, Any], Array | None]]] = {
    (Float, Float): (short_to_float64, *fast_floats.PATHS, through_float32),
    (Float, Integer): (to_integer,),
    (Integer, Float): (
        from_bool,
        fast_floats.widen_by_doubling,
        integer_in_hardware,
        through_float32,
        integer_to_odd,
    ),
}
