"""Fast paths. Each gives the general path's bits where it applies, and None elsewhere.

They are chosen by the traits of the formats and by the platform, never by the pair.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxcast._formats import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    Float,
    Format,
    Integer,
    holds,
)
from jaxcast._modes import Cast
from jaxcast._stablehlo import encode, general
from jaxcast._stablehlo.decode import Fields, decode
from jaxcast._stablehlo.lanes import (
    Lane,
    as_float,
    constant,
    maximum,
    minimum,
    pinned_code,
    resize,
    select,
    signed,
    unsigned,
)
from jaxcast._stablehlo.round import Unrounded, round_off

#: The formats that every platform computes in.
_CARRIERS = (FLOAT32, FLOAT64)

#: The formats that XLA converts to and from float32 exactly, and in hardware.
_HARDWARE_FLOATS: dict[str, tuple[Format, ...]] = {
    "cpu": (FLOAT16,),
    "cuda": (FLOAT16, BFLOAT16, FORMATS["float8_e4m3fn"], FORMATS["float8_e5m2"]),
}


class Job(NamedTuple):
    lanes: Array
    cast: Cast
    noise: Array | None
    platform: str

    def widened(self, carrier: Float) -> Job:
        """The same job, with its values first cast to `carrier`."""
        step = Cast.of(self.cast.source, carrier, "nearest_even", "nonfinite")
        lanes = convert(Job(self.lanes, step, None, self.platform))
        return self._replace(lanes=lanes, cast=dataclasses.replace(self.cast, source=carrier))


def convert(job: Job) -> Array:
    """Casts lanes by the first fast path that applies, or else by the general path."""
    if job.cast.is_identity:
        return job.lanes
    for path in PATHS:
        if (result := path(job)) is not None:
            return result
    return general.convert(job.lanes, job.cast, job.noise)


def _xla_convert(value: Array, target: Float) -> Array:
    return pinned_code(lax.convert_element_type(value, np.dtype(target.name)), target)


def from_one_bit(job: Job) -> Array | None:
    """A bool to a float: choose between two codes."""
    target = job.cast.target
    if job.cast.source != BOOL or not (isinstance(target, Float) and target.has_zero):
        return None
    return select(job.lanes != 0, target.encode(1), 0, np.dtype(f"uint{max(target.bits, 8)}"))


def integer_in_hardware(job: Job) -> Array | None:
    """An integer to float32 or float64, to nearest: every processor rounds this once."""
    cast = job.cast
    if not (isinstance(cast.source, Integer) and isinstance(cast.target, Float)):
        return None
    if cast.target not in _CARRIERS or cast.rounding != "nearest_even":
        return None
    return _xla_convert(job.lanes, cast.target)


def float_in_hardware(job: Job) -> Array | None:
    """float32 to and from the formats that the platform has instructions for, to nearest."""
    cast, hardware = job.cast, _HARDWARE_FLOATS.get(job.platform, ())
    source, target = cast.source, cast.target
    if not (isinstance(source, Float) and isinstance(target, Float)):
        return None
    if cast.rounding != "nearest_even" or not cast.keeps_nan:
        return None
    widening = source in hardware and source != BFLOAT16 and target == FLOAT32
    if widening and cast.overflow == "nonfinite":
        return unsigned(lax.convert_element_type(as_float(job.lanes, source), np.float32))
    if source != FLOAT32 or target not in hardware:
        return None
    value = as_float(job.lanes, FLOAT32)
    if cast.overflow == "saturate" and target != BFLOAT16:  # a clamp may flush its subnormals
        value = lax.clamp(np.float32(target.min), value, np.float32(target.max))
    elif cast.overflow != "nonfinite":
        return None
    return _xla_convert(value, target)


def float_to_integer_in_hardware(job: Job) -> Array | None:
    """A float to an integer, saturating, in the modes where a subnormal gives 0 anyway."""
    cast = job.cast
    if not (isinstance(cast.source, Float) and isinstance(cast.target, Integer)):
        return None
    if cast.target == BOOL or cast.overflow != "saturate":
        return None
    if cast.rounding not in ("toward_zero", "nearest_even"):
        return None
    carrier = FLOAT32 if holds(FLOAT32, cast.source) else FLOAT64
    value = as_float(job.widened(carrier).lanes, carrier)
    if cast.rounding == "nearest_even":
        value = lax.round(value, lax.RoundingMethod.TO_NEAREST_EVEN)
    return encode.saturate_float(value, cast)


def widen(job: Job) -> Array | None:
    """A float to a float32 or float64 that holds it: move the fields, and rebias."""
    cast = job.cast
    source, target = cast.source, cast.target
    if not (isinstance(source, Float) and isinstance(target, Float)):
        return None
    if target not in _CARRIERS or not holds(target, source):
        return None
    same_bias = source.bias == target.bias
    if not same_bias and source.step_exponent < target.min_exponent:
        return None
    x = decode(job.lanes, source, target)
    shift = target.mantissa_bits - source.mantissa_bits
    if same_bias and source.has_inf and cast.keeps_nan and cast.overflow != "saturate":
        return x.lanes << shift
    code = (x.magnitude << shift) + ((target.bias - source.bias) << target.mantissa_bits)
    if not source.has_zero:
        code = maximum(code, target.floor_code(source.min))
    elif not same_bias:
        # A subnormal is its code times the smallest step, and is normal in the target.
        count = signed(x.magnitude if source.bits > 32 else resize(x.magnitude, 32))
        value = lax.convert_element_type(count, np.dtype(target.name))
        subnormal = unsigned(value * constant(value, 2.0**source.step_exponent))
        code = select(count < constant(count, 1 << source.mantissa_bits), subnormal, code)
    return encode.finish(encode.limit(code, x, cast), x, cast)


def through_float32(job: Job) -> Array | None:
    """Widens to float32 first, where that rounds nothing that lies in the target's range."""
    source, target = job.cast.source, job.cast.target
    if FLOAT32 in (source, target) or target == BOOL:
        return None
    if isinstance(source, Integer) and isinstance(target, Integer):
        return None
    small_target = isinstance(source, Integer) and target.max < 2**FLOAT32.mantissa_bits
    return convert(job.widened(FLOAT32)) if small_target or holds(FLOAT32, source) else None


def _suits_the_adder(cast: Cast) -> bool:
    """Whether adding a large power of two rounds to the target's grid.

    The sum keeps no bit below the addend's last. If that bit weighs one step of the target, the
    adder rounds to nearest even just as the cast should.
    """
    source, target = cast.source, cast.target
    return (
        isinstance(source, Float)
        and isinstance(target, Float)
        and source in _CARRIERS
        and cast.rounding == "nearest_even"
        and target.has_zero
        and target.bits < source.mantissa_bits
        and target.step_exponent > source.min_exponent  # flushed inputs round to 0 anyway
        and target.max_exponent + source.mantissa_bits < source.max_exponent
    )


def round_by_adding(job: Job) -> Array | None:
    """float32 or float64 to a much smaller float, to nearest.

    addend:   0 | exponent + drop | 0 0 ... 0 | code that the binade starts from
    sum:      0 | exponent + drop | 0 0 ... 0 | that code + the rounded count of steps
    """
    cast = job.cast
    if not _suits_the_adder(cast):
        return None
    source, target, limits = cast.source, cast.target, cast.limits
    assert isinstance(source, Float) and isinstance(target, Float)
    x, drop = Fields(job.lanes, source), source.mantissa_bits - target.mantissa_bits
    magnitude = minimum(x.magnitude, source.floor_code(target.magnitude(limits.positive)))
    first_field = target.min_exponent + source.bias
    field = maximum(magnitude >> source.mantissa_bits, first_field)
    per_field = (1 << source.mantissa_bits) + (1 << target.mantissa_bits)
    offset = (drop << source.mantissa_bits) - (first_field << target.mantissa_bits)
    total = as_float(magnitude, source) + as_float(field * per_field + offset, source)
    code = unsigned(total) & ((1 << target.bits) - 1)
    if limits.infinite != limits.positive:
        code = select(x.is_inf, limits.infinite, code)
    return encode.finish(code, x, cast)


def round_in_place(job: Job) -> Array | None:
    """For `round_to`: the saturated values of `round_by_adding`, in lanes of the source."""
    cast = job.cast
    source, target = cast.source, cast.target
    if not _suits_the_adder(cast) or cast.overflow != "saturate":
        return None
    assert isinstance(source, Float) and isinstance(target, Float)
    x, drop = Fields(job.lanes, source), source.mantissa_bits - target.mantissa_bits
    magnitude = minimum(x.magnitude, source.floor_code(target.max))
    binade = maximum(magnitude & source.nonfinite_code, source.floor_code(2.0**target.min_exponent))
    addend = as_float(binade + (drop << source.mantissa_bits), source)
    # XLA cancels a constant that is added and subtracted, but this one varies.
    code = unsigned((as_float(magnitude, source) + addend) - addend)
    signed_code = code | (x.lanes ^ x.magnitude)
    if not target.has_negative_zero:
        signed_code = select(code == 0, 0, signed_code)
    return select(x.is_nan, x.lanes, signed_code)


def narrow(job: Job) -> Array | None:
    """A wide float to one with no finer steps, in any mode: round the code as one integer.

    Rebiasing the exponent field leaves the target's code, followed by the bits to drop. Below
    the target's normal range, the field stops at the implicit bit and more bits drop.
    """
    cast = job.cast
    source, target = cast.source, cast.target
    if not (isinstance(source, Float) and isinstance(target, Float)):
        return None
    if source not in _CARRIERS or source.mantissa_bits < target.mantissa_bits:
        return None
    first_field = target.min_exponent + source.bias
    if first_field < 1 or not target.has_zero:
        return None
    x = Fields(job.lanes, source)
    steps = x.magnitude
    drop: Lane = source.mantissa_bits - target.mantissa_bits
    if first_field > 1:
        field = minimum(maximum(steps >> source.mantissa_bits, 1), first_field)
        steps -= (field - 1) << source.mantissa_bits
        drop = (drop + first_field) - field
    code = round_off(Unrounded(steps, drop), cast.rounding, x.negative, job.noise)
    return encode.finish(encode.limit(code, x, cast), x, cast)


PATHS: tuple[Callable[[Job], Array | None], ...] = (
    from_one_bit,
    integer_in_hardware,
    float_in_hardware,
    float_to_integer_in_hardware,
    widen,
    through_float32,
    round_by_adding,
    narrow,
)
