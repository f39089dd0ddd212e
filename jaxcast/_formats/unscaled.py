"""Reading the dtypes and unscaled formats that users write. `parser` adds the scaled ones."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxcast._formats.formats import (
    GRIDS,
    FloatFormat,
    format_of,
    nickname_hint,
    unsupported,
)


def parse_dtype(dtype: Any) -> np.dtype[Any]:
    """A supported NumPy dtype. Python's types and None stand for JAX's default dtypes."""
    if dtype is None or any(dtype is default for default in (int, float, complex)):
        return jax.dtypes.canonicalize_dtype(dtype or float)
    if isinstance(dtype, str) and nickname_hint(dtype):  # NumPy would read "f16" as 16 bytes
        raise unsupported(dtype)
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        raise unsupported(dtype) from None
    format_of(dtype)
    return dtype


def unscaled_spelling(format: Any, taker: str) -> FloatFormat | str:
    """A `FloatFormat` as it is, or the name of an integer or float dtype.

    `taker` starts the sentence of an error that lists the choices, as in "round_to takes".
    """
    if isinstance(format, FloatFormat):
        return format
    if (name := str(getattr(format, "__name__", format))) in GRIDS:
        return name
    choices = f"{taker} an integer or float dtype, or a FloatFormat"
    try:
        dtype = parse_dtype(format)
    except TypeError:
        raise TypeError(f"Unknown format {format!r}: {nickname_hint(format) or choices}.") from None
    if dtype.kind in "bc":
        raise TypeError(f"Cannot round to {dtype}: {choices}.")
    return dtype.name
