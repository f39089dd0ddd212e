"""Scaled formats, as data. A new named one is a row of `NAMED`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxcast import _compat
from jaxcast._formats.formats import (
    FLOAT32,
    FORMATS,
    GRIDS,
    Float,
    FloatFormat,
    Format,
    Integer,
    format_named,
    holds,
)
from jaxcast._formats.modes import check_name
from jaxcast._formats.unscaled import unscaled_spelling

SCALES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu")


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class ScaledFormat:
    """Narrow elements, and a scale for each block of them.

    Args:
        element: An integer or signed float dtype of up to 16 bits. For `fake_quantize`, also a
            `FloatFormat`, or a 6-bit float on any JAX.
        block: None for the whole array. A number for that many along the axis, or -1 for all of
            it. A tuple for one such size on each of the axes that end there.
        scale: "float32", "bfloat16", "float16", "float8_e4m3fn" or "float8_e8m0fnu".
        zero_point: Whether each block of integer elements also has an offset.
        tensor_scale: Whether e4m3fn scales share one float32 factor.

    >>> per_row = jaxcast.ScaledFormat("int8", -1)
    >>> q = jaxcast.quantize(jnp.array([[1.0, -127.0], [63.5, 20.0]]), per_row)
    >>> q.data.tolist(), q.scale.tolist()
    ([[1, -127], [127, 40]], [[1.0], [0.5]])
    """

    __module__ = "jaxcast"

    element: str | FloatFormat
    block: int | tuple[int, ...] | None
    scale: str
    zero_point: bool
    tensor_scale: bool

    def __init__(
        self,
        element: DTypeLike | FloatFormat,
        block: int | tuple[int, ...] | None = None,
        *,
        scale: DTypeLike = "float32",
        zero_point: bool = False,
        tensor_scale: bool = False,
    ) -> None:
        element = unscaled_spelling(element, "a ScaledFormat's element is")
        grid = format_named(element)
        is_unsigned_float = isinstance(grid, Float) and not grid.signed
        if grid.bits > 16 or not holds(FLOAT32, grid) or is_unsigned_float:
            raise ValueError(
                f"{grid} cannot be an element. Choose an integer, or a signed float, of up to 16 "
                "bits and within float32's range."
            )
        scale = str(unscaled_spelling(scale, "a ScaledFormat's scale is"))
        check_name("scale", scale, SCALES)
        if not isinstance(zero_point, bool) or not isinstance(tensor_scale, bool):
            raise TypeError(
                "A ScaledFormat's zero_point and tensor_scale are True or False. Give their "
                "values to quantize."
            )
        takes_zero_point = isinstance(grid, Integer) and scale != "float8_e8m0fnu"
        if zero_point and (tensor_scale or not takes_zero_point):
            raise ValueError(
                "A zero point needs integer elements, a scale other than float8_e8m0fnu, and no "
                "tensor scale."
            )
        if tensor_scale and scale != "float8_e4m3fn":
            raise ValueError(f"A tensor scale needs scale='float8_e4m3fn', not {scale}.")
        values = element, _checked_block(block), scale, zero_point, tensor_scale
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        words = [repr(self.element)]
        if self.block is not None:
            words.append(repr(self.block))
        if self.scale != "float32":
            words.append(f"scale={self.scale!r}")
        words += [f"{flag}=True" for flag in ("zero_point", "tensor_scale") if getattr(self, flag)]
        return f"ScaledFormat({', '.join(words)})"


def _checked_block(block: Any) -> Any:
    if block is None:
        return None
    sizes = block if isinstance(block, tuple | list) else [block]
    whole = all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in sizes)
    if not (sizes and whole and all(n > 0 or n == -1 for n in sizes)):
        raise ValueError(
            f"block must be None, a positive integer, -1 or a tuple of them, not {block!r}."
        )
    return tuple(map(int, sizes)) if len(sizes) > 1 else int(sizes[0])


def _mx(element: str) -> ScaledFormat:
    return ScaledFormat(element, 32, scale="float8_e8m0fnu")


NAMED = {
    "mxfp8_e4m3": _mx("float8_e4m3fn"),
    "mxfp8_e5m2": _mx("float8_e5m2"),
    "mxfp6_e2m3": _mx("float6_e2m3fn"),
    "mxfp6_e3m2": _mx("float6_e3m2fn"),
    "mxfp4": _mx("float4_e2m1fn"),
    "nvfp4": ScaledFormat("float4_e2m1fn", 16, scale="float8_e4m3fn", tensor_scale=True),
}
_NAMES = {format: name for name, format in NAMED.items()}


def storable(format: ScaledFormat) -> ScaledFormat:
    """Checks that an array can hold the elements."""
    if format.element in GRIDS:
        problem = f"Storing {name_of(format)} needs jax {_compat.FIRST_WITH_NEWER_FLOATS} or later"
    elif format.element not in FORMATS:
        problem = f"No dtype stores the elements of {format}"
    else:
        return format
    raise ValueError(f"{problem}. jaxcast.fake_quantize(x, {name_of(format)!r}) gives the values.")


def name_of(format: ScaledFormat) -> str | ScaledFormat:
    """The name, where there is one."""
    return _NAMES.get(format, format)


@functools.cache
def element_of(format: ScaledFormat) -> Format:
    return format_named(format.element)


def scale_of(format: ScaledFormat) -> Float:
    scale = FORMATS[format.scale]
    assert isinstance(scale, Float)
    return scale


def has_power_scales(format: ScaledFormat) -> bool:
    return scale_of(format).mantissa_bits == 0
