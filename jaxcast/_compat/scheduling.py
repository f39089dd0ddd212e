"""Telling XLA what not to merge or fold, and what to finish first. No value changes."""

from __future__ import annotations

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
