"""Taking measurements of a program's arrays, however those are sharded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._cast.operands import is_real_float
from jaxcast._formats.formats import is_supported
from jaxcast._jax import jaxprs


def is_inexact_type(aval: Any) -> bool:
    if not (jaxprs.is_array_type(aval) and is_supported(aval.dtype)):
        return False
    return aval.dtype.kind == "c" or is_real_float(aval.dtype)


def ordinary(x: Any) -> Array:
    """The same values, without the `reduced` or `unreduced` mark that most operations refuse."""
    aval = jax.typeof(x)
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    if spec.reduced or spec.unreduced:
        bare = jax.P(*spec.partitions)
        x = jax.sharding.reshard(x, aval.sharding.update(spec=bare))
    if manual.reduced:
        x = lax.pcast(x, tuple(manual.reduced), to="varying")
    return lax.psum(x, tuple(manual.unreduced)) if manual.unreduced else x


def measured(measure: Callable[..., Any], *arrays: Any) -> Any:
    """Numbers about some pytrees, which every device gets. The compiler shards the work."""
    arrays = jax.tree.map(ordinary, arrays)
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        everywhere = jax.NamedSharding(mesh, jax.P())
        measure = jax.sharding.auto_axes(measure, axes=mesh.explicit_axes, out_sharding=everywhere)
    return measure(*arrays)


def widened(x: Array) -> Array:
    """At least 32 bits wide. XLA might otherwise look at a narrow value before it is rounded."""
    return x if x.dtype.itemsize >= 4 else astype(x, np.float32)


def has_nonfinite(values: Sequence[Any]) -> Array:
    floats = (ordinary(x) for x in values if is_inexact_type(jax.typeof(x)))
    answers = (~jnp.isfinite(widened(x)).all() for x in floats)
    return functools.reduce(jnp.logical_or, answers, jnp.zeros((), bool))
