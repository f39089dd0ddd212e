"""Which results of bfloat16 products may be rounded."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxcast._jaxprs.graph import EVERY_OPERAND, NO_OPERAND, Graph, makers_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import moved_operands
from jaxcast._passes.arithmetic import reaching
from jaxcast._passes.weights import is_own_product, product_of


def float32_results(body: Body, narrowed: set[Node]) -> dict[Node, str]:
    """The narrowed products whose results stay float32, each with the reason."""
    graph = Graph(body)
    operands = (value for node in narrowed for value in graph.operands_of(node, slice(2)))
    feeding = makers_of(graph.upstream(operands, _between_products))
    exponents = reaching(graph, lambda node: node.name in ("exp", "exp2"))
    last = dict.fromkeys(narrowed - feeding, "it feeds no narrowed product")
    shifted = (node for node in narrowed & feeding if _is_shifted_into(narrowed, node, graph))
    twice = dict.fromkeys(shifted, "the next product rounds it")
    return last | twice | dict.fromkeys(narrowed & exponents, "it reaches exp")


def _is_shifted_into(narrowed: set[Node], product: Node, graph: Graph) -> bool:
    """Whether a result is only shifted or scaled, as by a bias or rotary positions, and narrowed.

    Rounding it before that as well would save no memory, since no backward pass needs it.
    """
    if product.name == "conv_general_dilated":  # For a float32 result, a GPU widens the operands.
        return False
    seen, pending = {product}, [product]
    while pending:
        for user, place in graph.uses_of(pending.pop()):
            if user in narrowed:
                continue
            if user.name == "mul" or (user.name == "div" and place == 0):
                others = graph.upstream(graph.operands[user][1 - place], _between_products)
                if not narrowed.isdisjoint(makers_of(others)):  # A gate's gradient needs it.
                    return False
            elif user.name not in ("add", "sub", "neg") and not moved_operands(user.eqn):
                return False
            if user not in seen:
                seen.add(user)
                pending.append(user)
    return not all(moved_operands(node.eqn) for node in seen - {product})


def _between_products(node: Node) -> slice:
    """Logits that choose the next token reach the next product too, but only as an index."""
    dtypes = (getattr(aval, "dtype", bool) for aval in node.result_types)
    gives_floats = any(jnp.issubdtype(dtype, np.inexact) for dtype in dtypes)
    is_product = product_of(node) or is_own_product(node)
    return EVERY_OPERAND if gives_floats and not is_product else NO_OPERAND
