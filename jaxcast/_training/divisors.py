"""Finding the leaves of an optimizer's state that it divides by, from the flow of its data.

A leaf is a divisor if it reaches the updates, at this step or a later one, only by being divided
by. Reaching some divisor is not enough: AdaBelief's momentum does, and so does any momentum whose
update is normalised afterwards. But a leaf that is never negative is no momentum, so for such a
leaf it is enough: COCOB both multiplies and divides by its largest gradient.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jaxcast._jax import jaxprs
from jaxcast._jaxprs.flow import Flow, Mark
from jaxcast._jaxprs.nodes import Node
from jaxcast._jaxprs.primitives import MOVES, PAIRWISE, PRODUCTS, REDUCTIONS, Kind
from jaxcast._training.step import TracedStep

#: For each primitive that treats an operand as a divisor, which operand that is. A logarithm has
#: the same pole at zero, and `atan2` is how some optimizers divide without an epsilon.
_DIVIDES_BY = {"div": 1, "atan2": 1, "rsqrt": 0, "log": 0, "log2": 0, "triangular_solve": 0}


class Routes(NamedTuple):
    """The leaves that a value was computed from, by their positions, and how each got there."""

    undivided: frozenset[int] = frozenset()
    divided_by: frozenset[int] = frozenset()
    #: These went through code that may or may not divide by them.
    unseen: frozenset[int] = frozenset()


class Divisors(NamedTuple):
    """Positions among the leaves of the state."""

    certain: frozenset[int]
    possible: frozenset[int]
    #: The names of the operations that hide what becomes of the possible ones.
    hidden_by: list[str]


def find_divisors(step: TracedStep) -> Divisors:
    flow = _Division()
    own_routes = [Routes(frozenset({position})) for position in range(step.state_size)]
    _, results = _over_all_steps(flow, step, own_routes, Routes())
    updates = functools.reduce(flow.join, results, flow.written_to_refs)

    has_sign, _ = _over_all_steps(_Negatives(), step, [False] * step.state_size, True)
    momenta = {position for position in updates.undivided if has_sign[position]}
    certain = updates.divided_by - momenta - updates.unseen
    possible = updates.unseen - momenta
    hidden_by = sorted(name for name, leaves in flow.hidden.items() if leaves & possible)
    return Divisors(certain, possible, hidden_by)


def _over_all_steps(
    flow: Flow[Mark], step: TracedStep, state: list[Mark], other: Mark
) -> tuple[list[Mark], list[Mark]]:
    """The marks of the state and of the updates, once further steps no longer change them.

    `other` is the mark of the gradients and the parameters.
    """
    while True:
        inputs = [state[i] if i < step.state_size else other for i in step.input_positions]
        results = flow.through(step.program, inputs)
        following = list(map(flow.join, state, results))
        if following == state:
            return state, results[step.state_size :]
        state = following


class _Negatives(Flow[bool]):
    """Marks every value that may be negative."""

    def constant(self, value: Any) -> bool:
        return not _is_known_not_negative(value)

    def join(self, first: bool, second: bool) -> bool:
        return first or second

    def results(self, node: Node, operands: list[bool]) -> list[bool]:
        is_even_power = node.name == "integer_pow" and node.params["y"] % 2 == 0
        if is_even_power or node.name in ("abs", "square"):
            return [False]
        if node.name == "mul" and node.eqn.invars[0] is node.eqn.invars[1]:
            return [False]
        if node.name == "max":
            return [all(operands)]
        if node.name in ("add", "mul", "div", "min", "sqrt", "convert_element_type"):
            return [any(operands)]
        may_be_negative = node.name not in MOVES or any(operands[MOVES[node.name]])
        return [may_be_negative] * len(node.result_types)


class _Division(Flow[Routes]):
    def __init__(self) -> None:
        super().__init__()
        #: The leaves that went into each operation that cannot be followed.
        self.hidden: dict[str, frozenset[int]] = {}
        #: Whatever goes into a Ref may come out anywhere, so it counts as reaching the updates.
        self.written_to_refs = Routes()

    def constant(self, value: Any) -> Routes:
        return Routes()

    def join(self, first: Routes, second: Routes) -> Routes:
        return Routes(*(a | b for a, b in zip(first, second, strict=True)))

    def results(self, node: Node, operands: list[Routes]) -> list[Routes]:
        if node.name in PAIRWISE:
            return operands
        divisor = _divisor_operand(node)
        if divisor is not None:
            divided_by = frozenset().union(*operands[divisor])
            operands = [*operands]
            operands[divisor] = Routes(divided_by=divided_by)
        routes = functools.reduce(self.join, operands, Routes())

        if _uses_refs(node) or _may_hide_a_division(node):
            self.hidden[node.name] = self.hidden.get(node.name, frozenset()) | routes.undivided
            routes = Routes(divided_by=routes.divided_by, unseen=routes.undivided | routes.unseen)
            if _uses_refs(node):
                self.written_to_refs = self.join(self.written_to_refs, routes)
        elif _is_reduction(node):
            # One element hardly counts in a sum of many, unless it has been divided by.
            routes = routes._replace(undivided=frozenset())
        # A test, such as `nu > 0`, only chooses between other values.
        return [Routes() if _is_bool(aval) else routes for aval in node.result_types]


def _divisor_operand(node: Node) -> int | None:
    if node.name == "integer_pow":
        return 0 if node.params["y"] < 0 else None
    if node.name == "pow":
        exponent = node.eqn.invars[1]
        is_positive = isinstance(exponent, Literal) and _is_known_not_negative(exponent.val)
        return None if is_positive else 0
    return _DIVIDES_BY.get(node.name)


def _is_known_not_negative(constant: Any) -> bool:
    if isinstance(constant, jax.Array | jax.Ref):  # These may be traced, or on a device.
        return False
    value = np.asarray(constant)
    return value.dtype.kind in "biuf" and bool(np.all(value >= 0))


def _may_hide_a_division(node: Node) -> bool:
    """A sealed body cannot be followed, but can be seen to hold no division, as a scatter's can."""
    inside = [node, *node.walk(into_own=True)]
    if any(it.kind is Kind.OPAQUE for it in inside):
        return True
    return any(_divisor_operand(it) is not None for it in inside[1:])


def _is_reduction(node: Node) -> bool:
    """A product that leaves an array, such as a rotation, keeps its elements apart."""
    is_inner_product = node.name in PRODUCTS and node.result_types[0].size == 1
    is_reduction = is_inner_product or node.name in REDUCTIONS
    return is_reduction and node.operand_types[0].size > node.result_types[0].size


def _uses_refs(node: Node) -> bool:
    return any(map(jaxprs.is_ref_type, [*node.operand_types, *node.result_types]))


def _is_bool(aval: Any) -> bool:
    return getattr(aval, "dtype", None) == np.bool_
