"""How each version of JAX lays out a jaxpr."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many are carried."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def sharded_as(x: Any, sharding: Any) -> Any:
    """Applies one of a `jit`'s shardings, if it has one."""
    if not isinstance(sharding, jax.NamedSharding):
        return x
    is_explicit = sharding.mesh.abstract_mesh.explicit_axes
    return (jax.sharding.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)


def names_around(eqn: JaxprEqn) -> list[tuple[bool, str]]:
    """Outermost first, each with whether it is a scope rather than a transformation."""
    return [(type(it).__name__ == "Scope", it.name) for it in eqn.source_info.name_stack.stack]


def stack_within_jaxpr(eqn: JaxprEqn) -> list[tuple[str, int]]:
    """The files and lines that made an equation, innermost first, up to its jaxpr's function."""
    stack = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in stack.frames] if stack else []
