"""Running a model that is stored in 16 bits as if it were stored in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._jaxprs.graph import NO_OPERAND, Graph, makers_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import moved_operands

_SCOPE = "jaxcast.widened"


def widened(x: Array, weights: Sequence[Array]) -> Array:
    """The array that the function sees.

    A 16-bit model's inputs and caches are widened with its weights, since `lax` wants the dtypes
    of two operands to match. For the same reason, a float32 model's are left.
    """
    if not (_has_16_bits(x) and any(map(_has_16_bits, weights))):
        return x
    with jax.named_scope(_SCOPE):
        return astype(x, np.float32)


def _has_16_bits(x: Any) -> bool:
    return x.dtype in (jnp.bfloat16, jnp.float16)


def stored_dtypes(program: Body) -> dict[int, np.dtype[Any]]:
    """By place, the results that are a widened argument with some elements replaced, as a cache is.

    Each goes back in the dtype in which it came, so that it can be the carry of a loop.
    """
    widenings = {node for node in program.nodes if (True, _SCOPE) in node.names}
    if not widenings:
        return {}
    graph, dtypes = Graph(program), {}
    for place, (values, var) in enumerate(zip(graph.outputs, program.jaxpr.outvars, strict=True)):
        sources = makers_of(graph.upstream(values, _moved)) & widenings
        stored = (node.operand_types[0] for node in sources)
        found = {aval.dtype for aval in stored if aval.shape == var.aval.shape}
        if len(found) == 1:
            dtypes[place] = found.pop()
    return dtypes


def _moved(node: Node) -> slice:
    return moved_operands(node.eqn) or NO_OPERAND


def explain_mixed_dtypes(error: Exception) -> None:
    text = str(error)
    if isinstance(error, TypeError) and "float32" in text and "float16" in text:
        error.add_note(
            "autocast widens a model that is stored in 16 bits to float32. If the model names a "
            "16-bit dtype itself, in a cast or as a layer's dtype, change that to float32."
        )
