"""`explain`: what a cast will do, in words."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxcast import reference
from jaxcast._backends import choice
from jaxcast._cast.astype import make_request
from jaxcast._cast.operands import Operand
from jaxcast._cast.request import Request
from jaxcast._formats.errors import CastError
from jaxcast._formats.formats import BOOL, Float, Format, covers, is_finer
from jaxcast._formats.modes import Backend, Cast, Overflow, Rounding, check_randomness
from jaxcast._formats.unscaled import parse_dtype

_ROUNDINGS: dict[Rounding, str] = {
    "nearest_even": "to the nearer neighbour, and a tie to the even one",
    "nearest_away": "to the nearer neighbour, and a tie away from zero",
    "toward_zero": "to the neighbour toward zero",
    "up": "to the neighbour toward +inf",
    "down": "to the neighbour toward -inf",
    "to_odd": "to the neighbour whose last bit is 1",
    "stochastic": "to either neighbour at random, the nearer the likelier",
}


def explain(
    source: DTypeLike | ArrayLike,
    target: DTypeLike | None,
    /,
    *,
    rounding: Rounding | None = None,
    overflow: Overflow | None = None,
    nan: float | None = None,
    key: ArrayLike | None = None,
    random_bits: ArrayLike | None = None,
    backend: Backend = "auto",
    copy: bool = False,
    device: Any = None,
) -> str:
    """Says what `astype` does with these options, from a dtype or an array to `target`.

    Args:
        source: A dtype, or an array. An array's size may decide the backend.
        target: The dtype to cast to.
        rounding, overflow, nan, key, random_bits, backend, copy, device: As for `astype`.
            Stochastic rounding needs no key here.

    Returns:
        Lines of text: the modes in force, the target's range, what special values become, and the
        backend.

    >>> print(jaxcast.explain("float32", "float8_e4m3fn", backend="stablehlo"))
    float32 -> float8_e4m3fn
      rounding  nearest_even (default): to the nearer neighbour, and a tie to the even one
      overflow  nonfinite (default): 3.4028235e+38 -> nan, -3.4028235e+38 -> nan
      range     -448 to 448; 4 significant bits; the smallest positive value is 0.001953125
      specials  nan -> nan, inf -> nan, -inf -> nan, -0.0 -> -0.0
      backend   stablehlo
    """
    is_array = isinstance(source, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    from_dtype = parse_dtype(source.dtype if is_array else source)  # type: ignore[union-attr]
    to_dtype = parse_dtype(target)
    x = Operand(np.zeros((), from_dtype))
    request = make_request(x, to_dtype, rounding, overflow, nan, backend)
    if key is not None or random_bits is not None:
        check_randomness(rounding, key=key, random_bits=random_bits)
    cast = request.cast(from_dtype)
    into, out_of = cast.target, cast.source

    def outcomes(*values: float) -> str:
        return ", ".join(_outcome(value, out_of, request, nan) for value in values)

    beyond = [end for end in (out_of.max, out_of.min) if not into.min <= end <= into.max]
    how = "no value needs rounding" if is_finer(into, out_of) else _ROUNDINGS[request.rounding]
    ends = "every finite value is in range" if covers(into, out_of) else outcomes(*beyond)
    lines = {
        "rounding": f"{_mode(request.rounding, rounding)}: {how}",
        "overflow": f"{_mode(request.overflow, overflow)}: {ends}",
        "range": _range(into),
    }
    if into == BOOL:
        lines = {"rule": "True where x != 0; rounding and overflow do not apply"}
    if isinstance(out_of, Float):
        specials = [v for v in (math.nan, math.inf, -math.inf) if out_of.encode(v) is not None]
        if out_of.has_negative_zero:
            specials.append(-0.0)
        lines["specials"] = outcomes(*specials)
    if from_dtype.kind == "c":
        lines["complex"] = "True if either part is" if into == BOOL else "each part is cast alone"
    size = math.prod(np.shape(source)) if is_array else None  # type: ignore[arg-type]
    lines["backend"] = _backend(request.backend, cast, size)
    return "\n".join(
        [f"{from_dtype} -> {to_dtype}", *(f"  {name:9} {text}" for name, text in lines.items())]
    )


def _mode(in_force: str, given: str | None) -> str:
    return f"{in_force} (default)" if given is None else in_force


def _outcome(value: float, source: Format, request: Request, nan: float | None) -> str:
    x = np.array(value, np.dtype(source.name))
    bits = np.uint32(0) if request.rounding == "stochastic" else None
    try:
        result = reference.astype(
            x,
            request.target.name,
            rounding=request.rounding,
            overflow=request.overflow,
            nan=nan,
            random_bits=bits,
        ).item()
    except CastError:
        result = "CastError"
    shown = x[()] if source.bits == 32 else x.item()  # NumPy prints float32 with fewer digits.
    return f"{shown!s} -> {result}"


def _range(format: Format) -> str:
    if not isinstance(format, Float):
        return f"{format.min} to {format.max}"
    bits = "1 significant bit" if format.precision == 1 else f"{format.precision} significant bits"
    return (
        f"{format.min:.9g} to {format.max:.9g}; {bits}; the smallest positive value is "
        f"{2.0**format.step_exponent:.9g}"
    )


def _backend(backend: Backend, cast: Cast, size: int | None) -> str:
    platform = choice.platform_of(jax.devices()[0])
    try:
        least = choice.native_from(backend, cast, platform)
    except RuntimeError as error:
        return f"{backend}, which will fail. {error}"
    if backend != "auto":
        return backend
    if least is None or (size is not None and size < least):
        traced = f"stablehlo (auto, on {platform})"
        eager = choice.native_from(backend, cast, platform, eager=True)
        if eager is None or (size is not None and size < eager):
            return traced
        return f"{traced}; an eager call takes custom_call from {eager:,} elements"
    smaller = f", from {least:,} elements; else stablehlo" if size is None else ""
    return f"custom_call (auto, on {platform}{smaller})"
