"""Reading a jaxpr and its equations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters import ad


def sharded_as(x: Any, sharding: Any) -> Any:
    """Applies one of a `jit`'s shardings."""
    is_explicit = sharding.mesh.abstract_mesh.explicit_axes
    return (jax.sharding.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)


def names_around(eqn: JaxprEqn) -> list[tuple[bool, str]]:
    """Outermost first, each with whether it is a scope rather than a transformation."""
    return [(type(it).__name__ == "Scope", it.name) for it in eqn.source_info.name_stack.stack]


def stack_within_jaxpr(eqn: JaxprEqn) -> list[tuple[str, int]]:
    """The files and lines that made an equation, innermost first, up to its jaxpr's function."""
    stack = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in stack.frames] if stack else []


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def evaluate(jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, constants, *inputs)


def is_array_type(aval: Any) -> bool:
    """False for a Ref, a token, and a type that a user defined with `hijax`."""
    return isinstance(aval, jax.core.ShapedArray)


def is_ref_type(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def high_primitive(eqn: JaxprEqn) -> Any:
    """The `hijax` object that an equation applies, or None."""
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def name_of(eqn: JaxprEqn) -> str:
    """The primitive's name. `hijax` operations share one primitive, so their classes name them."""
    high = high_primitive(eqn)
    return eqn.primitive.name if high is None else type(high).__name__


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    high = high_primitive(eqn)
    return eqn.params if high is None else high.params


def closed_over_count(eqn: JaxprEqn) -> int:
    """How many of a `custom_vjp`'s first operands are values that its function closed over."""
    high = high_primitive(eqn)
    return eqn.params["num_consts"] if high is None else len(jax.tree.leaves(high.in_avals[:2]))


def prevents_cse(eqn: JaxprEqn) -> bool:
    """A `remat`'s setting. Under `jax_remat3`, jax 0.10 does not record it."""
    return bool(np.any(params_of(eqn).get("prevent_cse", True)))


def expansion(eqn: JaxprEqn) -> Any:
    """The jaxpr that a `hijax` operation stands for, from its flat operands to its flat results."""
    high = high_primitive(eqn)

    def expand(*operands: Any) -> list[Any]:
        return high.out_tree.flatten_up_to(high.expand(*high.in_tree.unflatten(operands)))

    with eqn.ctx.manager:
        return jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))


def has_side_effects(jaxpr: Any) -> bool:
    """JAX counts the use of a named axis as an effect too, but that is harmless to repeat."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in jaxpr.effects)


def effects_outside(jaxpr: Any) -> set[Any]:
    """Its effects, but for those on Refs of its own making."""
    return {it for it in jaxpr.effects if type(it).__name__ != "InternalMutableArrayEffect"}


def zeros_of(aval: Any) -> Any:
    return ad.zeros_like_aval(aval)


def type_of(array: Any, dtype: Any) -> Any:
    """The abstract value of an array like this one, but of another dtype."""
    return jax.typeof(array).update(dtype=dtype, weak_type=False)
