"""The two decisions that read Python's call stack, because JAX offers no other way to make them.

Neither changes a value. tests/test_call_stack.py fails when a JAX release breaks one.
"""

from __future__ import annotations

import inspect
import traceback
from pathlib import Path
from types import CodeType
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad

from jaxcast import _compat


def _running_functions() -> list[CodeType]:
    """Innermost first."""
    return [frame.f_code for frame, _ in traceback.walk_stack(None)]


def can_use_custom_jvp() -> bool:
    """False in a Pallas kernel before jax 0.12, unless the kernel itself is differentiating.

    There, Mosaic GPU cannot lower a `custom_jvp`, and nothing public says that a kernel is being
    traced.
    """
    if _compat.KERNELS_LOWER_CUSTOM_JVP:
        return True
    autodiff_file = inspect.getfile(ad.JVPTracer)
    pallas_folder = str(Path(autodiff_file).parent.with_name("pallas"))
    for code in _running_functions():
        if code.co_filename == autodiff_file:
            return True
        if code.co_filename.startswith(pallas_folder):
            return False
    return True


def axes_whose_shards_all_run_this() -> tuple[Any, ...]:
    """The `shard_map` axes being traced; or none, in a branch or loop that shards may skip.

    A collective over these axes cannot wait for a shard that never comes. Neither a type nor a
    lowering context says whether an operation lies inside a branch.
    """
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:
        return ()
    callers = _running_functions()
    shard_map_file = inspect.getfile(inspect.unwrap(jax.shard_map))
    while callers and callers[-1].co_filename != shard_map_file:
        callers.pop()  # A branch around the whole `shard_map` is taken by all of its shards.
    branching = {inspect.unwrap(f).__code__ for f in (lax.cond, lax.switch, lax.while_loop)}
    return axes if branching.isdisjoint(callers) else ()
