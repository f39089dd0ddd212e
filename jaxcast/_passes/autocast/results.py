"""Which results of bfloat16 products may be rounded."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxcast._jaxprs.graph import EVERY_OPERAND, NO_OPERAND, Graph, makers_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._passes.arithmetic import reaching
from jaxcast._passes.simulate.weights import is_own_product, product_of


def float32_results(body: Body, narrowed: set[Node]) -> dict[Node, str]:
    """The narrowed products whose results stay float32, each with the reason."""
    graph = Graph(body)
    operands = (value for node in narrowed for value in graph.operands_of(node, slice(2)))
    feeding = makers_of(graph.upstream(operands, _between_products))
    exponents = reaching(graph, lambda node: node.name in ("exp", "exp2"))
    last = dict.fromkeys(narrowed - feeding, "it feeds no narrowed product")
    return last | dict.fromkeys(narrowed & exponents, "it reaches exp")


def _between_products(node: Node) -> slice:
    """Logits that choose the next token reach the next product too, but only as an index."""
    dtypes = (getattr(aval, "dtype", bool) for aval in node.result_types)
    gives_floats = any(jnp.issubdtype(dtype, np.inexact) for dtype in dtypes)
    is_product = product_of(node) or is_own_product(node)
    return EVERY_OPERAND if gives_floats and not is_product else NO_OPERAND
