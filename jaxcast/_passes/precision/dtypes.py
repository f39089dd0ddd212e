"""The float and complex dtypes, and their 64-bit forms."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype


def is_float_dtype(dtype: Any) -> bool:
    """Complex dtypes count too."""
    return isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.inexact)


def float_dtypes(avals: Iterable[Any]) -> list[np.dtype[Any]]:
    """Those of these arrays and Refs that hold floats."""
    return [aval.dtype for aval in avals if is_float_dtype(getattr(aval, "dtype", None))]


def wide_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def is_wide(dtype: np.dtype[Any]) -> bool:
    return dtype == wide_dtype(dtype)


def widened(x: Any) -> Any:
    """An array of floats exactly, in 64 bits, and anything else as it is. The flag must be on."""
    dtypes = [] if isinstance(x, jax.Ref) else float_dtypes([jax.typeof(x)])
    if not dtypes or is_wide(dtypes[0]):
        return x
    # A literal is a Python number, which may have more digits than its type.
    return astype(x if isinstance(x, Array) else np.asarray(x, dtypes[0]), wide_dtype(dtypes[0]))


def on_each_part(function: Callable[[Array], Array], x: Array) -> Array:
    """Applies a function of real arrays to one, or to both parts of a complex array."""
    if x.dtype.kind != "c":
        return function(x)
    return lax.complex(function(lax.real(x)), function(lax.imag(x)))
