"""Casts of whole real arrays. These are ordinary `lax` functions, callable by themselves."""

from __future__ import annotations

import dataclasses

from jax import Array

from jaxcast._backends.stablehlo import guarded
from jaxcast._backends.stablehlo.fast_floats import round_in_place, round_to_whole
from jaxcast._backends.stablehlo.general import LaneCast
from jaxcast._backends.stablehlo.paths import convert, widened
from jaxcast._bits.decode import Fields
from jaxcast._bits.lanes import constant, load, select, store, unsigned, widen_float6
from jaxcast._formats.formats import BOOL, FLOAT32, FLOAT64, Float, Format, Integer, holds
from jaxcast._formats.modes import Cast


def cast_array(
    x: Array, cast: Cast, noise: Array | None, platform: str, producer: guarded.Producer = "unknown"
) -> Array:
    # XLA crashes on returning a constant of 6-bit floats, so that one is cast like any other.
    if cast.is_identity and not (cast.source.bits == 6 and producer == "constant"):
        return x
    if platform == "cpu" and producer == "argument" and _widens_float6(cast):
        return _by_one_convert(x, cast.target)
    if cast.source.bits == 6:  # Its values are at hand in float32, and its codes are not.
        lanes, cast = unsigned(widen_float6(x)), dataclasses.replace(cast, source=FLOAT32)
        return store(convert(LaneCast(lanes, cast, noise, platform, may_be_nan=False)), cast.target)
    if (result := guarded.convert(x, cast, platform, producer)) is not None:
        return result
    work = LaneCast(load(x, cast.source, platform), cast, noise, platform)
    return store(convert(work), cast.target)


def _widens_float6(cast: Cast) -> bool:
    """To or from a 6-bit float. Those have no bitcast, so lanes would need a convert as well."""
    source, target = cast.source, cast.target
    return 6 in (source.bits, target.bits) and source != BOOL and holds(target, source)


def _by_one_convert(x: Array, target: Format) -> Array:
    """For an operand that has no NaN, and that XLA can neither fold nor merge with its producer."""
    assert isinstance(target, Float)
    result = x.astype(target.name)
    if target.specials != "fnuz":
        return result
    code = unsigned(result)  # XLA gives -0 its usual code, which is NaN here.
    return store(select(code == target.nan_code, 0, code), target)


def round_array(
    x: Array, there: Cast, home: Float, keep_nan: bool, noise: Array | None, platform: str
) -> Array:
    """Casts `there`, then toward zero to `home`. The narrow values never leave their lanes."""
    work, grid = LaneCast(load(x, there.source, platform), there, noise, platform), there.target
    carrier = FLOAT32 if holds(FLOAT32, there.source) else FLOAT64
    rounded = None
    if keep_nan and isinstance(grid, Float):
        rounded = round_in_place(widened(work, carrier), carrier, grid)
    elif keep_nan and isinstance(grid, Integer):
        rounded = round_to_whole(widened(work, carrier), carrier, grid)
    rounded, format = (convert(work), grid) if rounded is None else (rounded, carrier)
    back = Cast.of(format, home, "toward_zero", "nonfinite")
    result = convert(LaneCast(rounded, back, None, platform))
    if keep_nan and not format.has_nan:
        result = select(Fields(work.lanes, there.source).is_nan, home.nan_code, result)
    return store(result, home)


def is_within(x: Array, source: Float, low: float, high: float) -> Array:
    """Whether `low <= x <= high`, exactly: a float comparison would round the ends, and flush."""
    fields = Fields(load(x, source), source)
    magnitude = fields.magnitude
    highest, lowest = (constant(magnitude, source.floor_code(abs(end))) for end in (high, low))
    if low > 0:
        lowest += source.magnitude(int(lowest)) < low
        inside = ~fields.negative & (magnitude >= lowest) & (magnitude <= highest)
    else:
        inside = magnitude <= select(fields.negative, lowest, highest, magnitude.dtype)
    return inside & ~fields.is_nan
