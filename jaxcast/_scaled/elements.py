"""Taking the scales out of values, and putting them back, element by element.

Each function here has two ways to the same bits. `hardware` says to use the processor's own float
arithmetic, which `stages` asks for only where it cannot flush. Scales broadcast to the elements.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._bits import arithmetic
from jaxcast._bits.decode import Fields
from jaxcast._bits.lanes import as_float, constant, pin, select, signed, store, unsigned
from jaxcast._cast.astype import astype
from jaxcast._formats.formats import BFLOAT16, FLOAT32, FLOAT64, Float, format_of
from jaxcast._formats.scaled import ScaledFormat, element_of, has_power_scales, scale_of
from jaxcast._scaled.scales import Scales, carrier_of, fields


def is_moderate(format: ScaledFormat) -> bool:
    """Whether the elements lie so far within float32's range that its ends do not matter."""
    element = element_of(format)
    return element.step_exponent >= -30 and element.max <= 2**40


def _pinned(x: Array) -> Array:
    """Keeps XLA from reordering products, or forming an FMA."""
    return as_float(pin(unsigned(x), FLOAT32), FLOAT32)


def _powers(scale: Array, carrier: Float) -> tuple[Array, Array]:
    """The exponent of each e8m0 scale, and whether it is NaN."""
    format = format_of(scale.dtype)
    assert isinstance(format, Float)
    code = signed(unsigned(scale).astype(f"uint{carrier.bits}"))
    return code - format.bias, code == format.nan_code


def quotient(
    format: ScaledFormat,
    x: Array,
    scales: Scales,
    *,
    given: bool,
    hardware: bool,
    nan: bool = False,
) -> Array:
    """`x` over its scales, yet to be rounded.

    Unless the scales were `given`, `x` is finite and in range wherever they are not NaN. Where they
    are, the result is 0, or NaN if `nan` is asked for.
    """
    carrier, keeps_nan = carrier_of(format, x.dtype), nan or given
    values = fields(x, carrier)

    def each(array: Array) -> Array:
        return jnp.broadcast_to(array, x.shape)

    if has_power_scales(format):
        power, broken = map(each, _powers(scales.scale, carrier))
        cannot_overflow = is_moderate(format) and not given
        scale = arithmetic.scale_for_rounding if cannot_overflow else arithmetic.scale_to_odd
        if_broken = carrier.nan_code if keeps_nan else 0
        return as_float(select(broken, if_broken, scale(values, -power)), carrier)

    divisor = _divisor(format, scales, hardware)
    if hardware:
        # XLA would multiply by the reciprocal of a divisor that it saw to be a broadcast.
        value = as_float(values.lanes, FLOAT32)
        disguised = select(value != value, value, each(as_float(divisor.lanes, FLOAT32)))
        result = unsigned(value / disguised)
    else:
        result = arithmetic.divide(values.lanes, each(divisor.lanes), specials=keeps_nan)
    gives_zero = divisor.is_zero if keeps_nan else divisor.is_zero | divisor.is_nan
    return as_float(select(each(gives_zero), 0, result), FLOAT32)


def _divisor(format: ScaledFormat, scales: Scales, hardware: bool) -> Fields:
    """Each scale in float32, times any tensor scale."""
    scale = fields(scales.scale)
    if not format.tensor_scale:
        return scale
    if hardware:
        return Fields(unsigned(as_float(scale.lanes, FLOAT32) * scales.tensor_scale), FLOAT32)
    factor = fields(scales.tensor_scale)
    short_scale = arithmetic.shortened(scale, scale_of(format).precision)
    broken = scale.is_nan | (factor.magnitude > FLOAT32.max_code)
    code = select(broken, FLOAT32.nan_code, arithmetic.multiply(short_scale, factor.exact))
    return Fields(code, FLOAT32)


def _element_precision(format: ScaledFormat) -> int:
    """The significant bits of an element less its zero point."""
    element = element_of(format)
    return element.bits if format.zero_point else element.precision


def _precision(format: ScaledFormat) -> int:
    """The significant bits of all but the last factor: the element, and any e4m3fn scale."""
    own = _element_precision(format)
    return own + scale_of(format).precision if format.tensor_scale else own


def _is_exact(format: ScaledFormat) -> bool:
    """Whether float32 holds the product, if it does not overflow."""
    scale = scale_of(format)
    fits = _precision(format) + scale.precision <= FLOAT32.precision
    is_coarse = element_of(format).step_exponent + scale.step_exponent >= FLOAT32.step_exponent
    return fits and is_coarse and not format.tensor_scale


def multiplies_once(format: ScaledFormat, dtype: Any) -> bool:
    """Whether one float32 multiplication, that does not flush, rounds as `product` must."""
    return (
        is_moderate(format) and dtype != np.float64 and (dtype == np.float32 or _is_exact(format))
    )


def can_multiply(format: ScaledFormat, dtype: Any) -> bool:
    """Whether `product` can use the hardware, given scales far from float32's ends."""
    splits = is_moderate(format) and dtype != np.float64 and _precision(format) <= 12
    return splits or multiplies_once(format, dtype)


def product(
    format: ScaledFormat,
    dtype: Any,
    elements: Array,
    scales: Scales,
    *,
    hardware: bool,
    bounded: bool,
) -> Array:
    """The exact product of float32 elements and their scales, rounded once, saturating.

    `bounded` says that the scales lie far from float32's ends. The bits need 64-bit types.
    """
    if hardware:
        return _product_in_hardware(format, dtype, elements, scales, bounded)
    target, element = format_of(dtype), element_of(format)
    assert isinstance(target, Float)
    if has_power_scales(format) and is_moderate(format):
        carrier = FLOAT64 if target == FLOAT64 else FLOAT32
        values = fields(elements, carrier)
        power, broken = _powers(scales.scale, carrier)
        code = arithmetic.scale_element(values, jnp.broadcast_to(power, elements.shape))
        broken = jnp.broadcast_to(broken, elements.shape)
    else:
        values, carrier = fields(elements), target
        code, broken = _product_of_significands(format, values, scales, target)
    if element.has_inf:  # No element of ours is infinite, but another quantizer's may be.
        end = code & constant(code, carrier.sign_bit) | carrier.max_code
        code = select(values.is_inf, end, code)
    if element.has_nan:
        broken |= values.is_nan
    result = store(select(broken, carrier.nan_code, code), carrier)
    return result if carrier == target else astype(result, dtype, overflow="saturate")


def _product_in_hardware(
    format: ScaledFormat, dtype: Any, elements: Array, scales: Scales, bounded: bool
) -> Array:
    factor = astype(scales.scale, np.float32)
    if format.tensor_scale:
        elements, factor = _pinned(elements * factor), scales.tensor_scale
    result = elements * (factor if bounded else select(lax.is_finite(factor), factor, np.nan))
    if not multiplies_once(format, dtype):
        result = _to_odd(_pinned(result), elements, factor)
    is_wide = format_of(dtype).max >= BFLOAT16.max
    in_range = bounded and is_wide and not element_of(format).has_inf
    return astype(result, dtype, overflow=None if in_range else "saturate")


def _product_of_significands(
    format: ScaledFormat, values: Fields, scales: Scales, target: Float
) -> tuple[Array, Array]:
    """The product's code in `target`, and where the scales make it NaN."""
    scale, last_precision = fields(scales.scale), scale_of(format).precision
    factors = [
        arithmetic.shortened(values, _element_precision(format)),
        arithmetic.shortened(scale, last_precision),
    ]
    broken = (values.is_inf & scale.is_zero) | (scale.magnitude > FLOAT32.max_code)
    if format.tensor_scale:
        tensor_scale, last_precision = fields(scales.tensor_scale), FLOAT32.precision
        factors.append(tensor_scale.exact)
        broken |= tensor_scale.magnitude > FLOAT32.max_code
    bits = 64 if _precision(format) + last_precision > 32 else 32
    return arithmetic.multiply(*factors, target=target, bits=bits), broken


def _to_odd(rounded: Array, short: Array, factor: Array) -> Array:
    """Turns `short * factor` from rounded to nearest into rounded to odd, which can round again.

    `short` has up to 12 bits, as each half of the factor does, so the error comes out exactly.
    """
    high = as_float(unsigned(factor) >> 12 << 12, FLOAT32)
    error = _pinned(_pinned(short * high) - rounded) + short * _pinned(factor - high)
    code = unsigned(rounded)
    inward = (code ^ unsigned(error)) >> 31
    return as_float(select(lax.abs(error) > 0, (code - inward) | 1, code), FLOAT32)
