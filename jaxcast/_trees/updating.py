"""Adding one update to one parameter, for `tree.add`."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._cast.operands import is_array, is_real_float
from jaxcast._cast.scope import own_code
from jaxcast._formats.formats import format_of
from jaxcast._scaled.quantized import Quantized

#: Casts a leaf to a dtype, by the modes given or else by the call's. Its errors name the leaf.
Caster = Callable[..., Array]


@own_code
def add_to_leaf(cast: Caster, param: Any, update: Any, overflow: Any) -> Any:
    """The parameter plus its update, in the parameter's dtype."""
    parts = jax.tree.leaves(update)
    # An update of None has no parts, and float0 is the gradient of an integer or a key.
    if all(getattr(part, "dtype", None) == jax.dtypes.float0 for part in parts):
        return param
    # A model has static leaves too, such as its activation functions.
    if not any(map(_holds_numbers, [param, *parts])):
        return param
    param, update = _as_array(param), _as_array(update)
    if not is_array(param):
        raise TypeError(f"Cannot update a {type(param).__name__}. {_cure(param)}")
    if not is_array(update):
        raise TypeError(f"The update must be an array or None, not {type(update).__name__}.")
    if jnp.broadcast_shapes(param.shape, update.shape) != param.shape:
        raise ValueError(f"The update has shape {update.shape}, but must fit {param.shape}.")

    dtype = jax.dtypes.canonicalize_dtype(param.dtype)
    if dtype.kind == "c":
        return astype(param, dtype) + astype(update, dtype)
    wide = float if np.float64 in (param.dtype, update.dtype) else np.float32
    if is_real_float(dtype):
        return cast(astype(param, wide) + astype(update, wide), dtype)
    if dtype.kind == "b":
        return astype(astype(param, wide) + astype(update, wide), dtype)
    # One policy serves the whole tree, and "nonfinite" can only be meant for its floats.
    if overflow in (None, "nonfinite"):
        overflow = "saturate" if is_real_float(update.dtype) else "wrap"
    if param.dtype != dtype and np.any(param.astype(dtype) != param):
        raise ValueError(
            f"This integer does not fit {dtype}, the widest that JAX holds while jax_enable_x64 is "
            "off. Turn that on, or give None as its update."
        )
    return _add_to_integers(cast, astype(param, dtype), update, overflow)


def _as_array(x: Any) -> Any:
    """Gives a Python number JAX's default dtype, and leaves anything else as it is."""
    if type(x) is int:
        return np.asarray(x)  # The default dtype might not hold it, and would wrap it.
    return astype(x, type(x)) if type(x) in (bool, float, complex) else x


def _holds_numbers(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Number) or hasattr(leaf, "dtype")


def _cure(param: Any) -> str:
    if isinstance(param, Quantized):
        return "Dequantize it first, or give None as its update."
    if isinstance(param, jax.Ref):
        return "Write ref[...] = jaxcast.tree.add(ref[...], update)."
    return "Give an array of numbers there, or None as its update."


def _add_to_integers(cast: Caster, param: Array, update: Any, overflow: Any) -> Array:
    """The exact sum with the update's whole part, under the overflow policy."""
    wrapped = param + astype(update, param.dtype, overflow="wrap")
    if overflow == "wrap":
        return wrapped
    # No wider integer need exist. But a wrapped sum is off by 2**bits or more, which float32 sees.
    format = format_of(param.dtype)
    whole_part = jnp.trunc(astype(update, np.float32, rounding="toward_zero"))
    rough = astype(param, np.float32) + whole_part
    error = rough - astype(wrapped, np.float32)
    fits = jnp.abs(error) < 2.0 ** (format.bits - 1)
    # The cast applies the policy to a float32 that is sure to lie past the same end of the range.
    above, below = float(format.max + 1), float(format.min - 1 - abs(format.min) // 2**23)
    beyond = jnp.where(error > 0, jnp.maximum(rough, above), jnp.minimum(rough, below))
    overflowed = cast(jnp.where(fits, 0, beyond), param.dtype, overflow=overflow)
    return jnp.where(fits, wrapped, overflowed)
