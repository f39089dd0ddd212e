"""Moving each loaded tensor from the host to where the user wants it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from jaxcast._layouts.scalars import is_scalar
from jaxcast._layouts.trees import is_prng_key
from jaxcast._scaled.quantized import Quantized


def on_host(value: Any) -> Any:
    return value if is_prng_key(value) else jax.tree.map(np.asarray, value)


def placed(name: str, value: Any, sharding: Callable[[str, tuple[int, ...]], Any] | None) -> Any:
    place = None if sharding is None or is_scalar(value) else sharding(name, value.shape)
    if place is None:
        return value
    if not isinstance(place, Sharding | jax.Device):
        raise TypeError(
            f"sharding gave {place!r} for {name}, not a Sharding, a device or None. "
            "A PartitionSpec needs its mesh: return NamedSharding(mesh, spec)."
        )
    try:
        if isinstance(value, Quantized):
            value = value.to_device(place)
        elif is_prng_key(value):
            value = jax.device_put(value, place)
        else:
            value = jax.device_put(_in_a_dtype_of_jax(value), place)
    except ValueError as error:
        raise ValueError(
            f"Cannot put {name}, of shape {value.shape}, on {place}: {error}"
        ) from None
    # A transfer holds on to its source, so without this wait the host could fill up with them.
    return jax.block_until_ready(value)


def _in_a_dtype_of_jax(x: NDArray[Any]) -> NDArray[Any]:
    """Without x64, `device_put` would narrow a 64-bit array whether its values fit or not."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if dtype == x.dtype:
        return x
    with np.errstate(all="ignore"):
        narrow = x.astype(dtype)
    if not np.array_equal(narrow, x, equal_nan=True):
        raise ValueError(
            f"JAX would store its {x.dtype} values as {dtype}, which changes them. Turn on "
            "jax_enable_x64, or return None for it to keep it on the host."
        )
    return narrow
