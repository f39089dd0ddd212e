"""Following facts about values through a program, without tracing it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from jax.extend.core import Literal

from jaxcast import _compat
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind

Mark = TypeVar("Mark")

_RUN_ONCE = (
    Kind.CALL,
    Kind.COMPOSITE,
    Kind.REMAT,
    Kind.SHARD_MAP,
    Kind.CUSTOM_JVP,
    Kind.CUSTOM_VJP,
    Kind.HIGH,
)


class Flow(Generic[Mark]):
    """Gives each value a mark, from the marks of the values that it was computed from.

    A loop's body is visited until its marks settle, so `join` must be able to rise only so far.
    """

    def __init__(self) -> None:
        #: The marks of each visited node's operands.
        self.operands: dict[Node, list[Mark]] = {}

    def constant(self, value: Any) -> Mark:
        """The mark of a literal, or of a value that the function closed over."""
        raise NotImplementedError

    def join(self, first: Mark, second: Mark) -> Mark:
        """The mark of a value that may be either, as after a branch."""
        raise NotImplementedError

    def results(self, node: Node, operands: list[Mark]) -> list[Mark]:
        """The marks of the results of a node that is not entered."""
        raise NotImplementedError

    def enters(self, node: Node) -> bool:
        """Whether to follow values through a node's bodies, where that is possible."""
        return True

    def through(self, body: Body, inputs: Sequence[Mark]) -> list[Mark]:
        """The marks of a body's results."""
        jaxpr = body.jaxpr
        marks = dict(zip(jaxpr.constvars, map(self.constant, body.constants), strict=True))
        marks.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Mark:
            return self.constant(var.val) if isinstance(var, Literal) else marks[var]

        for node in body.nodes:
            operands = self.operands[node] = [read(var) for var in node.eqn.invars]
            marks.update(zip(node.eqn.outvars, self._visit(node, operands), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _visit(self, node: Node, operands: list[Mark]) -> list[Mark]:
        if node.kind in (Kind.SIMPLE, Kind.SEALED, Kind.OPAQUE) or not self.enters(node):
            return self.results(node, operands)
        if node.kind in _RUN_ONCE:
            return self.through(node.bodies[0], operands)
        if node.kind is Kind.COND:
            branches = [self.through(body, operands[1:]) for body in node.bodies]
            return [functools.reduce(self.join, marks) for marks in zip(*branches, strict=True)]
        if node.kind is Kind.SCAN:
            fixed, carried = _compat.scan_counts(node.params)
            end = fixed + carried
            return self._loop(node.bodies[0], operands[:fixed], operands[fixed:end], operands[end:])
        test, step = node.bodies
        middle = node.params["cond_nconsts"]
        end = middle + node.params["body_nconsts"]
        carry = self._loop(step, operands[middle:end], operands[end:], [])
        self.through(test, operands[:middle] + carry)
        return carry

    def _loop(
        self, body: Body, fixed: list[Mark], carry: list[Mark], rows: list[Mark]
    ) -> list[Mark]:
        while True:
            results = self.through(body, fixed + carry + rows)
            joined = [self.join(old, new) for old, new in zip(carry, results, strict=False)]
            if joined == carry:
                return carry + results[len(carry) :]
            carry = joined


class Dependence(Flow[bool]):
    """Marks whatever is computed from a marked input."""

    def constant(self, value: Any) -> bool:
        return False

    def join(self, first: bool, second: bool) -> bool:
        return first or second

    def results(self, node: Node, operands: list[bool]) -> list[bool]:
        return [any(operands)] * len(node.eqn.outvars)
