"""Every difference between the JAX versions that jaxcast supports."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax

_VERSION = jax.__version_info__

#: The `inline` argument that keeps a `jit` out of the enclosing jaxpr.
INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

#: The parameter of a `composite` that holds its jaxpr.
COMPOSITE_BODY = "call_jaxpr" if _VERSION >= (0, 11) else "jaxpr"

#: The first jax that computes with the 6-bit floats and float8_e5m3fnu. Earlier ones name them.
FIRST_WITH_NEWER_FLOATS = "0.12.2"
HAS_NEWER_FLOATS = _VERSION >= (0, 12, 2)

#: Whether XLA's CPU code for a small loop can hold a bitcast from a 4-bit float.
SMALL_LOOPS_BITCAST_FLOAT4 = _VERSION >= (0, 12)

#: Whether XLA's CPU compiler drops an `optimization_barrier` before it fuses and orders the work.
CPU_DROPS_BARRIERS = _VERSION < (0, 11)

#: Whether XLA's CPU compiler refuses some batched dots of bfloat16 operands with a float32 result.
CPU_REFUSES_BFLOAT16_DOTS = _VERSION < (0, 12, 1)

#: Whether it sums some batched dots in bfloat16, if their result is bfloat16 too.
CPU_SUMS_IN_BFLOAT16 = (0, 11) <= _VERSION < (0, 12, 1)

#: XLA folds no bitcast of more elements than this.
LARGEST_FOLDED_BITCAST = 1024 if _VERSION >= (0, 12, 1) else math.inf

#: Before this, XLA fails to compile a scaled dot of MXFP4, and widens one of NVFP4.
SCALED_DOT_TAKES_FLOAT4 = _VERSION >= (0, 12, 1)

#: Before this, `auto_axes` may take a whole sum for each device's term of an unreduced result.
AUTO_AXES_GIVES_TERMS = _VERSION >= (0, 12, 1)

#: Before this, a `scan`'s gradient loses the rule of each `custom_jvp` in its forward pass.
SCAN_KEEPS_CUSTOM_JVP = _VERSION >= (0, 12, 1)

#: Before this, Mosaic GPU cannot lower a `custom_jvp`.
KERNELS_LOWER_CUSTOM_JVP = _VERSION >= (0, 12)


def remat_transposes() -> bool:
    """Whether a tangent may pass through `jax.checkpoint`. Under this upgrade flag it may not."""
    return not getattr(jax.config, "jax_remat3", False)


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many are carried."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def parts_of(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr without its constants, and those. Before jax 0.11 there are two classes of jaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def without_constants(jaxpr: Any) -> Any:
    """The same code, which holds on to none of its constants."""
    bare, _ = parts_of(jaxpr)
    return bare.with_consts([]) if hasattr(bare, "with_consts") else bare
