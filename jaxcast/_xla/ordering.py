"""Keeping XLA from computing a value long before it is needed."""

from __future__ import annotations

import numpy as np
from jax import Array, lax

from jaxcast import _compat


def together(first: Array, second: Array, platform: str) -> tuple[Array, Array]:
    """The same arrays, of which XLA reads neither before both are ready. It may copy them."""
    if platform != "cpu" or not _compat.CPU_DROPS_BARRIERS:
        return lax.optimization_barrier((first, second))
    # A loop waits for all of its operands, even if it never runs.
    return lax.while_loop(
        lambda _: lax.optimization_barrier(np.False_),
        lambda pair: (lax.full_like(pair[0], 1), lax.full_like(pair[1], 1)),
        (first, second),
    )
