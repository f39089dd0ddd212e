"""Evaluating a jaxpr on demand: an equation runs when a result first needs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import ELEMENTWISE, MOVES, Kind


class Replay:
    """One evaluation of a program that has no side effects.

    Args:
        program: What to evaluate.
        read_input: Gives the input at a position. It is called once, when that is first needed.
        shared: The results of costly equations, by position. Replays that are given the same
            dictionary run each costly equation once between them, and each cheap one apiece.
    """

    def __init__(
        self, program: Body, read_input: Callable[[int], Any], shared: dict[int, list[Any]]
    ) -> None:
        jaxpr = program.jaxpr
        self._program, self._read_input, self._shared = program, read_input, shared
        self._values = dict(zip(jaxpr.constvars, program.constants, strict=True))
        self._inputs = {var: position for position, var in enumerate(jaxpr.invars)}
        self._makers = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}

    def output(self, position: int) -> Any:
        var = self._program.jaxpr.outvars[position]
        if isinstance(var, Literal):
            return var.val
        for index in sorted(self._equations_needed(var)):
            node = self._program.nodes[index]
            results = self._shared[index] if index in self._shared else self._run(node)
            if not _is_cheap(node):
                self._shared[index] = results
            self._values.update(zip(node.eqn.outvars, results, strict=True))
        return self._value(var)

    def _value(self, var: Any) -> Any:
        if var not in self._values:
            self._values[var] = self._read_input(self._inputs[var])
        return self._values[var]

    def _equations_needed(self, result: Any) -> set[int]:
        needed: set[int] = set()
        waiting = [result]
        while waiting:
            var = waiting.pop()
            index = self._makers.get(var)
            if index is None or index in needed or var in self._values:
                continue
            needed.add(index)
            if index not in self._shared:
                waiting += _variables_read(self._program.nodes[index])
        return needed

    def _run(self, node: Node) -> list[Any]:
        # As a jaxpr of its own, the equation keeps the source line and the scope that audits show.
        operands = _variables_read(node)
        alone = self._program.jaxpr.replace(
            constvars=[], invars=operands, outvars=node.eqn.outvars, eqns=[node.eqn]
        )
        return jaxprs.evaluate(alone, [], list(map(self._value, operands)))


def _variables_read(node: Node) -> list[Any]:
    return list(dict.fromkeys(var for var in node.eqn.invars if not isinstance(var, Literal)))


def _is_cheap(node: Node) -> bool:
    """Whether XLA can repeat it inside another kernel, for less than storing its result costs."""
    if node.kind in (Kind.CALL, Kind.CUSTOM_JVP, Kind.CUSTOM_VJP):
        return all(map(_is_cheap, node.bodies[0].nodes))
    if node.kind is not Kind.SIMPLE or node.eqn.effects:
        return False
    is_test = all(getattr(aval, "dtype", None) == np.bool_ for aval in node.result_types)
    return is_test or node.name in ELEMENTWISE or node.name in MOVES
