"""Reading the exact value out of lanes."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxcast._bits.lanes import (
    constant,
    is_signed,
    maximum,
    resize,
    signed,
    unsigned,
    width,
)
from jaxcast._formats.formats import Float, Format, Integer


class Exact(NamedTuple):
    """The numbers `±significand * 2**exponent`. NaN and infinity read as large numbers."""

    negative: Array
    significand: Array  # unsigned
    exponent: Array  # signed, of the same width


@dataclasses.dataclass(frozen=True)
class Fields:
    """The lanes of a format, taken apart on demand so that unused parts cost nothing."""

    lanes: Array
    format: Format

    @functools.cached_property
    def _never(self) -> Array:
        return lax.full_like(self.lanes, False, np.bool_)

    @functools.cached_property
    def negative(self) -> Array:
        if not self.format.signed:
            return self._never
        if is_signed(self.lanes) or self.format.bits == width(self.lanes):
            return signed(self.lanes) < 0
        return self.lanes >> (self.format.bits - 1) != 0

    @functools.cached_property
    def magnitude(self) -> Array:
        """An integer's absolute value, or a float's code without its sign."""
        if isinstance(self.format, Float):
            return self.lanes & constant(self.lanes, self.format.magnitude_mask)
        return unsigned(lax.abs(self.lanes)) if is_signed(self.lanes) else self.lanes

    @functools.cached_property
    def is_nan(self) -> Array:
        format = self.format
        if isinstance(format, Integer) or not format.has_nan:
            return self._never
        if format.has_inf:
            return signed(self.magnitude) > format.nonfinite_code  # x86 compares signed only
        return (self.lanes if format.specials == "fnuz" else self.magnitude) == format.nan_code

    @functools.cached_property
    def is_inf(self) -> Array:
        if isinstance(self.format, Integer) or not self.format.has_inf:
            return self._never
        return self.magnitude == self.format.nonfinite_code

    @functools.cached_property
    def is_zero(self) -> Array:
        format = self.format
        if isinstance(format, Float) and not format.has_zero:
            return self._never
        if isinstance(format, Integer) or not format.has_negative_zero:
            return self.lanes == 0
        # LLVM turns `magnitude == 0` into a float comparison, which takes subnormals for zero,
        # when it can see a float behind the code. It does not see through this carry.
        carried = self.magnitude + constant(self.magnitude, format.magnitude_mask)
        return carried & constant(carried, format.sign_bit) == 0

    def is_below(self, target: Float) -> Array:
        """Whether each value lies below the range of a format that has no sign, however near."""
        return self.negative & ~self.is_zero if target.has_zero else self.negative | self.is_zero

    @functools.cached_property
    def exact(self) -> Exact:
        format, magnitude = self.format, self.magnitude
        if isinstance(format, Integer):
            return Exact(self.negative, magnitude, signed(lax.full_like(magnitude, 0)))
        field = magnitude >> format.mantissa_bits
        if format.has_zero:
            field = maximum(field, 1)  # subnormals share the exponent of the first binade
        # Taking all but 1 out of the exponent field leaves the implicit bit in its place.
        significand = magnitude - ((field - 1) << format.mantissa_bits)
        exponent = signed(field) - (format.bias + format.mantissa_bits)
        return Exact(self.negative, significand, exponent)


def decode(lanes: Array, source: Format, target: Format | None = None) -> Fields:
    """Widens lanes until they have room for the codes of both formats."""
    bits = max(source.bits, target.bits if isinstance(target, Float) else 0)
    return Fields(resize(lanes, 32 if bits <= 32 else 64), source)
