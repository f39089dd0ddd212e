"""What only a lowering knows of how the program is split among devices."""

from __future__ import annotations

from typing import Any

import jax
from jax import Array

from jaxcast import _jax


def axes_whose_shards_all_get_here() -> tuple[Any, ...]:
    """The `shard_map` axes over which a collective, lowered at this place, finds every shard.

    That is certain only in the `shard_map`'s own body. Shards may skip a branch or leave a loop,
    and JAX lowers a jitted function or a `scan` once for all of its callers, in branches or not.
    """
    around = _jax.ir.InsertionPoint.current.block.owner.operation
    if around.name != "sdy.manual_computation":
        return ()
    own_axes = str(around.attributes["manual_axes"])  # Those of an outer `shard_map` are not here.
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in manual_axes if f'"{axis}"' in own_axes)


def by_partitioning(*, whole: Array, split: Array) -> Array:
    """One of two equal arrays, picked while lowering. XLA drops whatever computes the other."""
    return _pick_p.bind(whole, split)


def _lower(ctx: _jax.Context, whole: Any, split: Any) -> list[Any]:
    return [split if _jax.is_partitioned(ctx) else whole]


def _batch(axis_data: Any, operands: Any, axes: Any) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _pick_p.bind(*operands), None
    return _pick_p.bind(*_jax.batch_in_front(axis_data, operands, axes)), 0


_pick_p: Any = _jax.primitive(
    "jaxcast_by_partitioning", lambda whole, _: whole, _lower, batch=_batch
)
