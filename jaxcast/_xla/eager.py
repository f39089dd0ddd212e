"""Telling, in a lowering, that a call is eager."""

from __future__ import annotations

from typing import Any

from jaxcast._jax import Context


def is_program_of(ctx: Context, name: str) -> bool:
    """Whether the whole program is one eager call of the primitive, or function, of this name."""
    attributes: Any = ctx.module_context.module.operation.attributes
    return attributes["sym_name"].value == f"jit_{name}"
