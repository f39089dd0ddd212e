"""How the products in the rule of a custom derivative relate to those of its function.

A rule is traced apart from the program, so nothing shows what its results go on to reach.
"""

from __future__ import annotations

import collections
from typing import Any

from jaxcast._jaxprs.flow import Dependence
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind
from jaxcast._passes.weights import product_of


def products_in(outer: Body | Node) -> list[Node]:
    return [node for node in outer.walk() if not node.is_own and product_of(node)]


def products_of_tangents(rule: Body, outer: Node) -> set[Node]:
    """Those in the rule of a `custom_jvp`. JAX transposes them into the backward products."""
    if outer.kind is not Kind.CUSTOM_JVP:
        return set()
    flow, count = Dependence(), len(outer.operand_types)
    flow.through(rule, [place >= count for place in range(len(rule.jaxpr.invars))])
    return {node for node in products_in(rule) if any(flow.operands.get(node, ()))}


def originals_of(rule: Body, outer: Node) -> dict[Node, Node]:
    """The function's product that each of the rule's repeats. Those of one form pair in order."""
    waiting = collections.defaultdict(list)
    for node in products_in(outer):
        waiting[_form(node)].append(node)
    originals, tangents = {}, products_of_tangents(rule, outer)
    for node in products_in(rule):
        alike = waiting[_form(node)]
        if alike and node not in tangents:
            # The last is never used up, since JAX adds products of zero tangents.
            originals[node] = alike.pop(0) if len(alike) > 1 else alike[0]
    return originals


def _form(node: Node) -> Any:
    shapes = tuple(aval.shape for aval in node.operand_types)
    return node.name, node.params.get("dimension_numbers"), shapes
