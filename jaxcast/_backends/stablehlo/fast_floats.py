"""Fast paths between floats. Each gives the general path's bits where it applies, else None.

They are chosen by the traits of the formats and by the platform, never by the pair.
"""

from __future__ import annotations

import numpy as np
from jax import Array, lax

from jaxcast._backends.stablehlo.general import LaneCast
from jaxcast._bits import encode
from jaxcast._bits.decode import Fields, decode
from jaxcast._bits.lanes import (
    Lane,
    as_float,
    as_value,
    constant,
    maximum,
    minimum,
    pin,
    resize,
    select,
    signed,
    unsigned,
    xla_convert,
)
from jaxcast._bits.round import Unrounded, round_off
from jaxcast._formats.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    Float,
    Format,
    Integer,
    holds,
)

#: The formats that every platform computes in.
CARRIERS = (FLOAT32, FLOAT64)

#: The formats that XLA converts to and from float32 exactly, and in hardware.
_HARDWARE: dict[str, tuple[Format, ...]] = {
    "cpu": (FLOAT16,),
    "cuda": (FLOAT16, BFLOAT16, FORMATS["float8_e4m3fn"], FORMATS["float8_e5m2"]),
}


def in_hardware(work: LaneCast, source: Float, target: Float) -> Array | None:
    """float32 to and from the formats that the platform has instructions for, to nearest."""
    cast, hardware = work.cast, _HARDWARE.get(work.platform, ())
    if cast.rounding != "nearest_even" or not cast.keeps_nan:
        return None
    narrowing = source == FLOAT32 and target in hardware
    widening = target == FLOAT32 and source in hardware and source != BFLOAT16  # that is a shift
    # In a kernel that Triton emits, a convert to fp8 saturates.
    if cast.overflow == "nonfinite" and ((narrowing and target.bits > 8) or widening):
        value = as_float(pin(work.lanes, source), source)
        return xla_convert(value, target) if narrowing else unsigned(value.astype(np.float32))
    if cast.overflow == "saturate" and narrowing and target != BFLOAT16:  # a clamp may flush
        low, high = np.float32(target.min), np.float32(target.max)
        return xla_convert(lax.clamp(low, as_float(work.lanes, source), high), target)
    return None


def is_default_on_cpu(work: LaneCast) -> bool:
    modes = work.cast.rounding, work.cast.overflow
    return work.platform == "cpu" and modes == ("nearest_even", "nonfinite") and work.cast.keeps_nan


def to_float64(work: LaneCast, source: Float, target: Float) -> Array | None:
    """From float32, by the CPU's convert. That may flush a subnormal, so count its steps too."""
    if (source, target) != (FLOAT32, FLOAT64) or not is_default_on_cpu(work):
        return None
    lanes = pin(work.lanes, source)
    magnitude = signed(Fields(lanes, source).magnitude)
    steps = select(magnitude < 1 << source.mantissa_bits, magnitude, 0)
    subnormal = as_value(steps, target) * 2.0**source.step_exponent
    return unsigned(as_float(lanes, source).astype(np.float64)) | unsigned(subnormal)


def from_float64(work: LaneCast, source: Float, target: Float) -> Array | None:
    """To float32, by the CPU's convert. That flushes a subnormal, so the adder rounds those."""
    if (source, target) != (FLOAT64, FLOAT32) or not is_default_on_cpu(work):
        return None
    lanes = pin(work.lanes, source)
    magnitude = as_float(Fields(lanes, source).magnitude, source)
    converted = unsigned(as_float(lanes, source).astype(np.float32))
    addend = 2.0 ** (target.step_exponent + source.mantissa_bits)  # Its last bit is one step.
    subnormal = resize(unsigned(magnitude + addend), 32) | converted & np.uint32(target.sign_bit)
    return select(magnitude < 2.0**target.min_exponent, subnormal, converted)


def same_exponent(work: LaneCast, source: Float, target: Float) -> Array | None:
    """Between IEEE-style floats of which one is the other cut short, in any mode.

    The sign rides along, and a carry out of the last binade gives infinity.
    """
    cast, drop = work.cast, source.mantissa_bits - target.mantissa_bits
    if not (source.has_inf and target.has_inf and source.bias == target.bias):
        return None
    if cast.overflow != "nonfinite" or not cast.keeps_nan:
        return None
    if drop <= 0:
        return resize(work.lanes, next(n for n in (16, 32, 64) if n >= target.bits)) << -drop
    x = Fields(work.lanes, source)
    code = round_off(Unrounded(x.lanes, drop), cast.rounding, x.negative, work.noise)
    if not work.may_be_nan:
        return code
    # Setting bits makes a NaN too. LLVM does not always vectorise a select of bfloat16 results.
    return code | select(x.is_nan, target.nan_code, 0, code.dtype)


def widen_through_float16(work: LaneCast, source: Float, target: Float) -> Array | None:
    """An 8-bit or 4-bit float to float32. Its bits are a float16's, but for the bias.

    The processor's convert from float16 takes care of subnormals.
    """
    cast, spare = work.cast, FLOAT16.exponent_bits - source.exponent_bits
    if (
        work.platform != "cpu"
        or target != FLOAT32
        or source.bits > 8
        or not source.has_negative_zero
    ):
        return None
    if source.has_inf == (spare > 0) or (source.has_nan and not cast.keeps_nan):
        return None
    if source.has_inf and cast.overflow != "nonfinite":
        return None
    top = resize(work.lanes, 16) << (16 - source.bits)
    half = unsigned(signed(top) >> spare) & ((1 << 15) | (1 << (15 - spare)) - 1)
    value = as_float(half, FLOAT16).astype(np.float32) * 2.0 ** (FLOAT16.bias - source.bias)
    if not spare:
        return unsigned(value)
    # Setting bits makes a NaN too. A select is not vectorised if its results go on to bfloat16.
    return unsigned(value) | select(
        Fields(work.lanes, source).is_nan, target.nan_code, 0, np.uint32
    )


def widen(work: LaneCast, source: Float, target: Float) -> Array | None:
    """To a float32 or float64 that holds the source: move the fields, and rebias."""
    same_bias = source.bias == target.bias
    if target not in CARRIERS or not holds(target, source):
        return None
    if not same_bias and source.step_exponent < target.min_exponent:
        return None
    x = decode(work.lanes, source, target)
    code = x.magnitude << (target.mantissa_bits - source.mantissa_bits)
    code += (target.bias - source.bias) << target.mantissa_bits
    if not source.has_zero:
        code = maximum(code, target.floor_code(source.min))
    elif not same_bias:
        # A subnormal is its code times the smallest step, and is normal in the target.
        count = signed(x.magnitude if source.bits > 32 else resize(x.magnitude, 32))
        value = lax.convert_element_type(count, np.dtype(target.name))
        subnormal = unsigned(value * constant(value, 2.0**source.step_exponent))
        code = select(count < constant(count, 1 << source.mantissa_bits), subnormal, code)
    return encode.finish(encode.limit(code, x, work.cast), x, work.cast)


def widen_by_doubling(work: LaneCast, source: Format, target: Float) -> Array | None:
    """To a short float that holds the source, in lanes no wider than that float.

    Shifted into place, a float's fields or a small integer are the code of the value over a power
    of two. Doubling a value adds 1 to its exponent field, or doubles its code if that field is 0.
    """
    if work.platform != "cpu" or target.bits > 16 or not holds(target, source):
        return None
    if not target.has_zero or (isinstance(source, Integer) and source.bits >= 8):
        return None  # Each bit of an integer takes a step, so a convert is faster for long ones.
    if isinstance(source, Integer) and not source.signed and target in _HARDWARE["cpu"]:
        return None  # The processor's two converts are faster.
    x = Fields(resize(work.lanes, 8 if target.bits <= 8 else 16), source)
    shift = target.precision - source.precision
    code, one = x.magnitude << shift, 1 << target.mantissa_bits
    if isinstance(source, Float) and not source.has_zero:
        code += (target.bias - source.bias) * one
        return encode.finish(maximum(code, target.floor_code(source.min)), x, work.cast)
    doublings = source.step_exponent - target.step_exponent - shift
    until_normal = min(doublings, target.mantissa_bits - shift)
    for _ in range(-doublings):
        code -= minimum(code >> 1, one)
    for _ in range(until_normal):
        code += minimum(code, one)
    if doublings > until_normal:
        code += select(x.magnitude == 0, 0, (doublings - until_normal) * one, code.dtype)
    return encode.finish(encode.limit(code, x, work.cast), x, work.cast)


def _suits_the_adder(work: LaneCast, source: Float, target: Float) -> bool:
    """Whether adding a large power of two rounds to the target's grid.

    The sum keeps no bit below the addend's last. If that bit weighs one step of the target, the
    adder rounds to nearest even, just as the cast should.
    """
    return (
        source in CARRIERS
        and work.cast.rounding == "nearest_even"
        and target.has_zero
        and target.bits < source.mantissa_bits
        and target.step_exponent > source.min_exponent  # flushed inputs round to 0 anyway
        and target.max_exponent + source.mantissa_bits < source.max_exponent
    )


def round_by_adding(work: LaneCast, source: Float, target: Float) -> Array | None:
    """float32 or float64 to a much smaller float, to nearest.

    addend:   0 | exponent + drop | 0 0 ... 0 | the code that the binade starts from
    sum:      0 | exponent + drop | 0 0 ... 0 | that code + the rounded count of steps
    """
    if not _suits_the_adder(work, source, target):
        return None
    x, limits = Fields(work.lanes, source), work.cast.limits
    drop = source.mantissa_bits - target.mantissa_bits
    magnitude = minimum(x.magnitude, source.floor_code(target.magnitude(limits.positive)))
    first_field = target.min_exponent + source.bias
    field = maximum(magnitude >> source.mantissa_bits, first_field)
    per_field = (1 << source.mantissa_bits) + (1 << target.mantissa_bits)
    offset = (drop << source.mantissa_bits) - (first_field << target.mantissa_bits)
    total = as_float(magnitude, source) + as_float(field * per_field + offset, source)
    code = unsigned(total) & ((1 << target.bits) - 1)
    if limits.infinite != limits.positive:
        code = select(x.is_inf, limits.infinite, code)
    return encode.finish(code, x, work.cast)


def round_in_place(work: LaneCast, source: Float, target: Float) -> Array | None:
    """For `round_to`: the saturated values of `round_by_adding`, in lanes of the source."""
    if not _suits_the_adder(work, source, target) or work.cast.overflow != "saturate":
        return None
    if not target.signed:
        return None
    x, drop = Fields(work.lanes, source), source.mantissa_bits - target.mantissa_bits
    magnitude = minimum(x.magnitude, source.floor_code(target.max))
    binade = maximum(magnitude & source.nonfinite_code, source.floor_code(2.0**target.min_exponent))
    addend = as_float(binade + (drop << source.mantissa_bits), source)
    # Under fast math, XLA cancels a float that is added and subtracted, unless the sum is pinned.
    total = as_float(pin(unsigned(as_float(magnitude, source) + addend), source), source)
    code = unsigned(total - addend)
    signed_code = code | (x.lanes ^ x.magnitude)
    if not target.has_negative_zero:
        signed_code = select(code == 0, 0, signed_code)
    return select(x.is_nan, x.lanes, signed_code)


def round_to_whole(work: LaneCast, source: Float, target: Integer) -> Array | None:
    """For `round_to`: saturated integers, to nearest, in lanes of the source. NaN passes."""
    cast = work.cast
    if (cast.rounding, cast.overflow) != ("nearest_even", "saturate") or work.platform == "other":
        return None  # Triton has no `lax.round`
    x = as_float(work.lanes, source)
    x = lax.clamp(
        constant(x, target.min), x, constant(x, source.magnitude(source.floor_code(target.max)))
    )
    code = unsigned(lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN))
    return select(code == constant(code, source.sign_bit), 0, code)


def narrow_in_16_bits(work: LaneCast, source: Float, target: Float) -> Array | None:
    """bfloat16 to a float of up to 8 bits, to nearest, without leaving 16-bit lanes.

    Those have no shift by a varying distance on most processors. So count in 256ths of the
    target's smallest step instead, which each binade up to the first normal one does twice as fast.
    """
    cast, drop = work.cast, source.precision
    if work.platform != "cpu" or source != BFLOAT16 or target.bits > 8 or not target.has_zero:
        return None
    if cast.rounding not in ("nearest_even", "nearest_away"):
        return None
    x = Fields(work.lanes, source)
    magnitude = minimum(x.magnitude, source.floor_code(target.magnitude(cast.limits.positive)))
    start = source.floor_code(2.0 ** (target.step_exponent - 2))  # all below half a step is 0
    steps = maximum(magnitude, start) - start
    for binade in range(target.precision):
        steps += maximum(steps, 1 << (drop + binade)) - (1 << (drop + binade))
    code = round_off(Unrounded(steps, drop), cast.rounding, x.negative, None)
    if cast.limits.infinite != cast.limits.positive:
        code = select(x.is_inf, cast.limits.infinite, code)
    return encode.finish(code, x, cast)


def narrow(work: LaneCast, source: Float, target: Float) -> Array | None:
    """float32 or float64 to a float with no finer steps, in any mode: round the code whole.

    Rebiasing the exponent field leaves the target's code, followed by the bits to drop.
    """
    first_field, one = target.min_exponent + source.bias, 1 << source.mantissa_bits
    if source not in CARRIERS or source.mantissa_bits < target.mantissa_bits:
        return None
    if first_field < target.has_zero:
        return None
    x = Fields(work.lanes, source)
    steps = x.magnitude
    drop: Lane = source.mantissa_bits - target.mantissa_bits
    if not target.has_zero:  # all that lies below the first binade takes its code, 0
        above = signed(steps) - first_field * one
        if first_field == 0:  # that binade is the source's top subnormal one, half as wide
            above += minimum(above - one, 0)
        steps = unsigned(maximum(above, 0))
    elif first_field > 1:  # below it, the field stops at the implicit bit, and more bits drop
        field = minimum(maximum(steps >> source.mantissa_bits, 1), first_field)
        steps -= (field - 1) << source.mantissa_bits
        drop = (drop + first_field) - field
    code = round_off(Unrounded(steps, drop), work.cast.rounding, x.negative, work.noise)
    return encode.finish(encode.limit(code, x, work.cast), x, work.cast)


PATHS = (
    in_hardware,
    to_float64,
    from_float64,
    same_exponent,
    widen_through_float16,
    widen,
    widen_by_doubling,
    round_by_adding,
    narrow_in_16_bits,
    narrow,
)
