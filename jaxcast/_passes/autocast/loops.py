"""What a loop keeps for its backward pass, which XLA cannot trim by fusing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Node
from jaxcast._jaxprs.primitives import Kind
from jaxcast._matmul.half import NARROW


def _products_that_were_left(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Attention's float32 scores would be the largest thing kept, so they are summed again."""
    if not jax.checkpoint_policies.dots_saveable(primitive, *operands, **params):
        return False
    is_float32 = params.get("preferred_element_type") == np.float32
    return not (is_float32 and operands[0].dtype == jnp.bfloat16)


_KEPT = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(NARROW), _products_that_were_left
)


def keeping_narrow_values(loop: Node, step: Callable[..., Any]) -> Callable[..., Any]:
    """A `scan`'s step that keeps the values named `NARROW`, and computes the rest again."""
    return jax.checkpoint(step, policy=_KEPT, prevent_cse=False) if _can_recompute(loop) else step


def is_kept_by_a_loop(node: Node) -> bool:
    """Whether to name a product's narrow values, for the policy of the loop around it."""
    around = {outer.kind for outer in node.enclosing()}
    # The rule of a `custom_jvp` may multiply tangents, and a name cannot be transposed.
    return Kind.SCAN in around and around.isdisjoint({Kind.REMAT, Kind.CUSTOM_JVP})


def _can_recompute(loop: Node) -> bool:
    """False if that would repeat an effect, or overrule the user's own `remat`."""
    if jaxprs.has_side_effects(loop.bodies[0].jaxpr):
        return False
    if any(node.kind is Kind.REMAT and not node.is_own for node in loop.walk()):
        return False
    remats = (node for node in loop.enclosing() if node.kind is Kind.REMAT)
    return all(node.params["policy"] is None for node in remats)
