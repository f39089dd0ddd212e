"""A program as one graph of values, which can be searched in either direction."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxcast._jaxprs.flow import Flow
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import PAIRWISE


class Value(NamedTuple):
    """A node's result. An input or a constant has no `maker`."""

    maker: Node | None
    #: Which of the results or inputs it is. For a constant, the `id` of its object.
    place: int


#: Which of a node's operands a search passes through.
Passage = Callable[[Node], slice]
EVERY_OPERAND, NO_OPERAND = slice(None), slice(0)


class Graph(Flow[frozenset[Value]]):
    """Marks each operand with the values that it may be, as if no call, loop or branch were there.

    jaxcast's own calls, and bodies that cannot be followed, are single nodes.
    """

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.constants: dict[Value, Any] = {}
        #: The nodes that make values, which are all but those that were entered.
        self.makers: dict[Node, None] = {}
        inputs = [frozenset({Value(None, place)}) for place in range(len(body.jaxpr.invars))]
        #: The values that each of the program's results may be.
        self.outputs = self.through(body, inputs)
        self._uses: dict[Value, list[tuple[Node, int]]] = collections.defaultdict(list)
        for node in self.makers:
            for place, values in enumerate(self.operands[node]):
                for value in values:
                    self._uses[value].append((node, place))

    def constant(self, value: Any) -> frozenset[Value]:
        self.constants[found := Value(None, id(value))] = value
        return frozenset({found})

    def join(self, first: frozenset[Value], second: frozenset[Value]) -> frozenset[Value]:
        return first | second

    def enters(self, node: Node) -> bool:
        return not node.is_own

    def results(self, node: Node, operands: list[frozenset[Value]]) -> list[frozenset[Value]]:
        if node.name in PAIRWISE:
            return operands
        self.makers[node] = None
        return [frozenset({value}) for value in results_of(node)]

    def operands_of(self, node: Node, places: slice = EVERY_OPERAND) -> set[Value]:
        return set[Value]().union(*self.operands[node][places])

    def upstream(self, values: Iterable[Value], passage: Passage) -> set[Value]:
        """These values, and those that they come from by way of `passage` alone."""
        found = set(values)
        pending = list(found)
        while pending:
            if node := pending.pop().maker:
                new = self.operands_of(node, passage(node)) - found
                found |= new
                pending += new
        return found

    def uses_of(self, node: Node) -> list[tuple[Node, int]]:
        """Each node that takes one of this one's results, with the operand's place."""
        return [use for value in results_of(node) for use in self._uses.get(value, ())]

    def uses_downstream(self, node: Node, passage: Passage) -> set[tuple[Node, int]]:
        """Each node, with the operand's place, that this one's results pass through."""
        found: set[tuple[Node, int]] = set()
        pending = [node]
        while pending:
            for user, place in self.uses_of(pending.pop()):
                passes = place in range(len(user.eqn.invars))[passage(user)]
                if passes and (user, place) not in found:
                    found.add((user, place))
                    pending.append(user)
        return found


def results_of(node: Node) -> list[Value]:
    return [Value(node, place) for place in range(len(node.eqn.outvars))]


def makers_of(values: Iterable[Value]) -> set[Node]:
    return {value.maker for value in values if value.maker is not None}
