"""Choosing between two ways to one value by whether the compiler may split the program."""

from __future__ import annotations

from typing import Any

from jax import Array

from jaxcast import _jax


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
