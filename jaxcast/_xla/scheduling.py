"""Telling XLA what not to merge or fold, and what to finish first. No value changes."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _compat

_Tree = TypeVar("_Tree")


def disguised_off_cpu(x: Array) -> Array:
    """Off the CPU, XLA does not merge work on the result with the same work on `x`."""
    return lax.platform_dependent(x, cpu=lambda x: x, default=lax.optimization_barrier)


def hidden_from_folding(x: Array) -> Array:
    """The same floats, which XLA neither stores nor knows to be constant.

    Folding a reduction over a large constant, such as a new optimizer's zeros, takes it minutes.
    """
    return jnp.where(lax.optimization_barrier(np.True_), x, np.nan)


def ready_together_on_cpu(arrays: _Tree) -> _Tree:
    """On the CPU, no work on any of the results starts until all of `arrays` are computed."""

    # A barrier would not do: jax 0.10 drops it before it orders the work, and inside `shard_map`
    # it makes each array vary over every axis that the others do.
    def through_a_loop_that_never_runs(arrays: _Tree) -> _Tree:
        return lax.while_loop(
            lambda _: lax.optimization_barrier(np.False_),
            lambda arrays: jax.tree.map(lambda x: lax.full_like(x, 1), arrays),
            arrays,
        )

    return lax.platform_dependent(
        arrays, cpu=through_a_loop_that_never_runs, default=lambda arrays: arrays
    )


def stored(x: Array) -> Array:
    """The same array, which XLA will store rather than compute again for each reader."""
    if not _compat.CPU_DROPS_BARRIERS:
        return lax.optimization_barrier(x)

    # It does not fuse across a loop, even one that never runs.
    def never(_: Array) -> Any:
        return lax.platform_dependent(
            cpu=lambda: lax.optimization_barrier(np.False_), default=lambda: np.False_
        )

    return lax.while_loop(never, lambda x: lax.full_like(x, 1), x)


def unfolded(x: Array, platform: str, is_constant: bool) -> Array:
    """The same array, kept from the constant folder if it is large: that can take minutes."""
    is_free = platform == "cpu" and _compat.CPU_DROPS_BARRIERS
    is_large = isinstance(x.size, int) and x.size > 1024
    return lax.optimization_barrier(x) if is_large and (is_constant or is_free) else x


def may_be_embedded(x: Any) -> bool:
    """Whether an array is small enough to become a constant in the compiled program.

    XLA's CPU compiler crashes on a program that keeps such a constant of 6-bit floats.
    """
    return isinstance(x.size, int) and x.size <= 1024
