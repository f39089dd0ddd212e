"""A bitcast that XLA's constant folder gets right.

The folder copies a bitcast's memory, and ignores its layout. A transposed constant that enters an
inner function has another layout than that function's bitcasts expect, so its elements would come
out in the wrong places. The folder puts them in order for a reshape, which costs nothing to run.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array, lax

from jaxcast import _compat, _jax

_is_for_a_kernel = contextvars.ContextVar("is_for_a_kernel", default=False)


@contextlib.contextmanager
def plain_in_a_kernel() -> Iterator[None]:
    """Pallas's compilers have no such fault, and reshapes defeat Mosaic GPU's choice of layouts."""
    token = _is_for_a_kernel.set(_jax.is_tracing_a_kernel())
    try:
        yield
    finally:
        _is_for_a_kernel.reset(token)


def bitcast(x: Array, dtype: Any) -> Array:
    """Between dtypes of one width. A vector needs this too, since `vmap` may add axes to it."""
    shape = jax.typeof(x).shape  # A Python number has no shape of its own.
    size = math.prod(shape)
    if _is_for_a_kernel.get() or (isinstance(size, int) and size > _compat.LARGEST_FOLDED_BITCAST):
        return lax.bitcast_convert_type(x, dtype)
    return lax.reshape(lax.bitcast_convert_type(lax.reshape(x, (1, *shape)), dtype), shape)
