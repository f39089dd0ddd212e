"""Moving 2-bit arrays that may be sharded.

XLA's collectives on a CPU refuse 2-bit integers, or write past the end of their buffers. So
wherever an operation may send such elements to another device, they travel as bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._cast import primitive
from jaxcast._cast.request import Request
from jaxcast._cast.scope import own_code


def as_bytes(x: Any) -> Any:
    """Widens a 2-bit array that may be sharded, and leaves any other as it is."""
    if not isinstance(x, Array) or x.dtype.name not in ("int2", "uint2"):
        return x
    may_be_sharded = jax.device_count() > 1 if _jax.is_traced(x) else len(x.sharding.device_set) > 1
    if not may_be_sharded:
        return x
    wide = primitive.apply(Request(np.dtype(np.int8), "toward_zero", "wrap"), x)
    sharding = jax.typeof(x).sharding
    if _jax.is_traced(x) and sharding.mesh.are_all_axes_explicit:
        return jax.sharding.reshard(wide, sharding)  # Or else XLA may move it before it is wide.
    return wide


@own_code
def moved(move: Callable[[Any], Any], x: Any) -> Any:
    """`move(x)`, for a function that only picks, repeats or places elements."""
    wide = as_bytes(x)
    if wide is x:
        return move(x)
    return lax.convert_element_type(_evenly_split(move(wide), x.shape), x.dtype)


def _evenly_split(x: Array, old_shape: tuple[int, ...]) -> Array:
    """Gathers each axis of a new length that the devices may not divide.

    XLA would carry such an axis in uneven shards, and gather it later, in 2 bits.
    """
    mesh = jax.typeof(x).sharding.mesh
    if not (_jax.is_traced(x) and mesh.are_all_axes_auto):
        return x
    may_be_uneven = [length not in old_shape and length % mesh.size != 0 for length in x.shape]
    if not any(may_be_uneven):
        return x
    spec = jax.P(*(None if uneven else jax.P.UNCONSTRAINED for uneven in may_be_uneven))
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))
