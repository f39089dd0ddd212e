"""What a cast loses, element by element. `stats` counts it, and `raise` checks it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxcast._bits.decode import Fields, decode
from jaxcast._bits.lanes import constant, resize, select, shift_right, width
from jaxcast._bits.round import float_code, on_float_grid, on_integer_grid, round_off
from jaxcast._formats.formats import BOOL, Float, Format, Integer
from jaxcast._formats.modes import Rounding


class Losses(NamedTuple):
    """Boolean arrays, with the meanings that `CastStats` gives."""

    nan: Array
    overflow: Array
    underflow: Array
    inexact: Array


def find(
    lanes: Array, source: Format, target: Format, rounding: Rounding, noise: Array | None
) -> Losses:
    fields = decode(lanes, source, target)
    if isinstance(target, Float):
        overflow, to_zero, moved = _to_float(fields, target, rounding, noise)
    else:
        overflow, to_zero, moved = _to_integer(fields, target, rounding, noise)
    number = ~fields.is_nan
    inexact = (moved | overflow) & number
    if target == BOOL:  # any other value becomes True, which is no overflow
        overflow = to_zero = lax.full_like(number, False)
    underflow = to_zero & ~fields.is_zero & number
    return Losses(fields.is_nan, overflow & number, underflow, inexact)


def either(real: Losses, imag: Losses) -> Losses:
    """The losses of complex elements: those of either part."""
    nan = real.nan | imag.nan
    return Losses(nan, *((a | b) & ~nan for a, b in zip(real[1:], imag[1:], strict=True)))


def _to_float(
    x: Fields, target: Float, rounding: Rounding, noise: Array | None
) -> tuple[Array, Array, Array]:
    code = float_code(x.exact, target, x.format, rounding, noise)
    unrounded, _ = on_float_grid(x.exact, target, x.format)
    overflow = select(x.is_inf, not target.has_inf, code > constant(code, target.max_code))
    to_zero = (code == 0) & target.has_zero
    if not target.signed:
        overflow, to_zero = overflow | x.is_below(target), to_zero & ~x.negative
    return overflow, to_zero, unrounded.inexact & ~x.is_inf


def _to_integer(
    x: Fields, target: Integer, rounding: Rounding, noise: Array | None
) -> tuple[Array, Array, Array]:
    unrounded, shift = on_integer_grid(x.exact)
    steps = unrounded.steps
    if isinstance(x.format, Float):
        steps = round_off(unrounded, rounding, x.negative, noise)
    bits = max(width(steps), target.bits)
    limit = select(x.negative, -target.min, target.max, np.dtype(f"uint{bits}"))
    overflow = (resize(steps, bits) > shift_right(limit, resize(shift, bits))) | x.is_inf
    return overflow, steps == 0, unrounded.inexact
