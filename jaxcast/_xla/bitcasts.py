"""A bitcast that XLA's constant folder gets right.

The folder copies a bitcast's memory, and ignores its layout. A transposed constant that enters an
inner function has another layout than that function's bitcasts expect, so its elements would come
out in the wrong places. The folder puts them in order for a reshape, which costs nothing to run.
"""

from __future__ import annotations

import math
from typing import Any

import jax
from jax import Array, lax

from jaxcast import _compat


def bitcast(x: Array, dtype: Any) -> Array:
    """Between dtypes of one width. A vector needs this too, since `vmap` may add axes to it."""
    shape = jax.typeof(x).shape  # A Python number has no shape of its own.
    size = math.prod(shape)
    if isinstance(size, int) and size > _compat.LARGEST_FOLDED_BITCAST:
        return lax.bitcast_convert_type(x, dtype)
    return lax.reshape(lax.bitcast_convert_type(lax.reshape(x, (1, *shape)), dtype), shape)
