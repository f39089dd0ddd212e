"""Arrays that JAX types as `reduced`: replicated, but with a cotangent that is left unsummed.

Few of JAX's operations take them, and no bitcast does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxcast import _compat


def as_varying(x: Any) -> Any:
    """Inside `shard_map`, makes a reduced value vary. Its derivative needs no communication."""
    axes = tuple(jax.typeof(x).manual_axis_type.reduced)
    return lax.pcast(x, axes, to="varying") if axes else x


def as_plain(x: Any) -> Any:
    """The same values, of a type that is not reduced."""
    x = as_varying(x)
    sharding = jax.typeof(x).sharding
    if not sharding.spec.reduced:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=sharding.spec.update(reduced=frozenset())))


def like(x: Any, original: Any) -> Any:
    """Outside `shard_map`, undoes `as_plain(original)` on a result."""
    if not (axes := jax.typeof(original).sharding.spec.reduced):
        return x
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=sharding.spec.update(reduced=axes)))


def auto_axes(function: Callable[..., Array], axes: Any, out_sharding: Any) -> Callable[..., Array]:
    """`jax.sharding.auto_axes`, for one result that may be unreduced."""
    spec = getattr(out_sharding, "spec", out_sharding)
    if _compat.AUTO_AXES_GIVES_TERMS or not spec.unreduced:
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=out_sharding)
    summed = jax.P(*spec.partitions, reduced=spec.reduced)
    if spec is not out_sharding:
        summed = out_sharding.update(spec=summed)
    automatic = jax.sharding.auto_axes(function, axes=axes, out_sharding=summed)
    return lambda *operands: jax.sharding.reshard(automatic(*operands), out_sharding)
