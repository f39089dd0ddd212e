"""Running one pass over a whole program."""

from __future__ import annotations

from typing import Any

from jax import lax

from jaxcast import _jax
from jaxcast._cast.operands import is_array
from jaxcast._interp.rewriter import control, derivatives
from jaxcast._interp.rewriter.passes import Pass, as_arrays
from jaxcast._interp.rewriter.rewriter import Rebuilder, Rewriter
from jaxcast._jaxprs.nodes import Body
from jaxcast._jaxprs.primitives import Kind

_REBUILDERS: dict[Kind, Rebuilder] = {
    Kind.CALL: control.call,
    Kind.COMPOSITE: control.composite,
    Kind.REMAT: control.remat,
    Kind.SCAN: control.scan,
    Kind.WHILE: control.while_loop,
    Kind.COND: control.cond,
    Kind.SHARD_MAP: control.shard_map,
    Kind.CUSTOM_JVP: derivatives.custom_jvp,
    Kind.CUSTOM_VJP: derivatives.custom_vjp,
    Kind.HIGH: derivatives.high_operation,
    Kind.SEALED: derivatives.unsealed,
}


def rewrite(rule: Pass, jaxpr: Any, inputs: list[Any], extra: Any) -> tuple[list[Any], Any]:
    """The program's results under the pass, and what the pass found. `jaxpr` may be a `Body`."""
    body = jaxpr if isinstance(jaxpr, Body) else Body(jaxpr)
    rewriter = Rewriter(rule, body, _REBUILDERS)
    constants, inputs, state = rule.start(list(map(_unfolded, body.constants)), inputs, extra)
    results, state = rewriter.run(body, inputs, state, constants)
    found = rule.finish(results, rewriter.on_this_mesh(state))
    return as_arrays(rule.deliver(results)), found


def _unfolded(constant: Any) -> Any:
    """XLA would take seconds to fold what a pass computes of each large closed-over weight."""
    is_known = is_array(constant) and not _jax.is_traced(constant)
    is_weight = is_known and constant.dtype.name in ("float32", "bfloat16", "float16")
    return lax.optimization_barrier(constant) if is_weight and constant.size > 2**16 else constant
