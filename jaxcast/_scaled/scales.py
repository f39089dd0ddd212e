"""Choosing each block's scale. Every step is one IEEE float32 operation, done on the bits."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxcast._bits import arithmetic
from jaxcast._bits.decode import Fields, decode
from jaxcast._bits.lanes import as_float, load, maximum, minimum, resize, select, signed, unsigned
from jaxcast._cast.astype import astype
from jaxcast._formats.formats import FLOAT32, FLOAT64, Float
from jaxcast._formats.scaled import ScaledFormat, element_of, has_power_scales, scale_of
from jaxcast._scaled.blocks import Blocks, at_rank, largest_across_shards
from jaxcast._xla import scheduling


class Scales(NamedTuple):
    """Arrays of the elements' rank. A part that the format lacks is None."""

    scale: Any = None
    tensor_scale: Any = None
    zero_point: Any = None


def fields(x: Array, format: Float = FLOAT32) -> Fields:
    """The values of `x` in `format`."""
    return decode(load(astype(x, format.name, overflow="saturate_keep_inf"), format), format)


def carrier_of(format: ScaledFormat, dtype: Any) -> Float:
    """The format that values of this dtype are scaled in."""
    return FLOAT64 if dtype == np.float64 and has_power_scales(format) else FLOAT32


def choose(format: ScaledFormat, blocks: Blocks, x: Array, rule: Any, given: Scales) -> Scales:
    """Fills in the parts that are not `given`. A block that is not finite has the scale NaN."""
    if given.scale is not None:
        return given
    values = fields(x, carrier_of(format, x.dtype))
    if has_power_scales(format):
        return Scales(_power_of_two(format, blocks, values, rule))
    element = element_of(format)
    if format.zero_point:
        sides = (select(side, values.magnitude, 0) for side in (~values.negative, values.negative))
        high, low = blocks.largest(*sides)
        extent, steps = arithmetic.add(high, low), element.max - element.min
        finite = maximum(high, low) <= FLOAT32.max_code
    else:
        (extent,), steps = blocks.largest(values.magnitude), element.max
        finite = extent <= FLOAT32.max_code  # NaN and infinity have the largest codes

    ideal, tensor_scale = _divided_by(extent, steps), given.tensor_scale
    if format.tensor_scale:
        if tensor_scale is None:
            tensor_scale = _tensor_scale(format, select(finite, extent, 0))
        each = lax.broadcast_in_dim(unsigned(tensor_scale), ideal.shape, range(ideal.ndim))
        ideal = arithmetic.divide(ideal, each)
    ideal = as_float(select(finite, ideal, FLOAT32.nan_code), FLOAT32)
    # Or else XLA works out each block's scale again for every element.
    scale = scheduling.stored(astype(ideal, format.scale, rounding=rule, overflow="saturate"))

    zero_point = given.zero_point
    if format.zero_point and zero_point is None:
        step = fields(scale)
        offset = np.float32(element.min) + as_float(arithmetic.divide(low, step.lanes), FLOAT32)
        offset = select(step.is_zero | step.is_nan, 0, offset)
        zero_point = astype(offset, element.name, rounding="nearest_even")
    return Scales(scale, tensor_scale, zero_point)


def _divided_by(numerator: Array, denominator: float) -> Array:
    """The float32 quotient of codes and a Python number."""
    with np.errstate(over="ignore"):
        code = np.float32(denominator).view(np.uint32)
    return arithmetic.divide(numerator, lax.full_like(numerator, code))


def _tensor_scale(format: ScaledFormat, amax: Array) -> Array:
    (overall,) = largest_across_shards([amax], range(amax.ndim))
    code = _divided_by(overall, scale_of(format).max * element_of(format).max)
    code = scheduling.stored(select(code == 0, FLOAT32.encode(1.0), code))
    return at_rank(as_float(code, FLOAT32), amax.ndim)


def _power_of_two(format: ScaledFormat, blocks: Blocks, values: Fields, rule: str) -> Array:
    """The largest of the scales that each element would need alone, so only a byte is stored.

    Subtracting codes divides, and the mantissas' borrow decides the rounding.
    """
    element, scale, carrier = element_of(format), scale_of(format), values.format
    assert isinstance(carrier, Float)
    one = 1 << carrier.mantissa_bits
    # `unit` is the code of the least magnitude that needs a scale of 1.
    unit = carrier.floor_code(element.max)
    if rule == "up":
        unit -= one - 1  # Just above half of the largest element.
    else:
        unit &= -one  # The start of the largest element's binade.
    if rule == "even":
        unit -= one >> element.precision  # A value half a step below rounds up to that.
    # A subnormal reads too large, but unless the elements stop at 1 it is still below every scale.
    magnitude = signed(values.magnitude)
    if element.max < 2:
        magnitude = maximum(arithmetic.normalized(values), -one)
    code = maximum(((magnitude - unit) >> carrier.mantissa_bits) + scale.bias, 0)
    broken = signed(values.magnitude) > carrier.max_code
    code = select(broken, scale.nan_code, minimum(code, scale.max_code))
    return as_float(blocks.largest(resize(unsigned(code), 8))[0], scale)
