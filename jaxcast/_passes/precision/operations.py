"""Which of a program's nodes compute with floats, and which only move them or draw them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcast._jax import jaxprs
from jaxcast._jaxprs.flow import Flow
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind, moved_operands, only_passes_on, plain_cast
from jaxcast._passes.precision.dtypes import float_dtypes

BITCAST = "bitcast_convert_type"

_SAMPLERS = inspect.getfile(inspect.unwrap(jax.random.uniform))

#: Besides the moves, these hold, show or mark values and change none.
_KEEPERS = frozenset(
    """
    new_ref empty_ref free_ref freeze get swap pin unpin empty empty2 zeros_like dce_sink tie
    create_linear ragged_all_to_all psend precv vary_unreduced_cast vary_unreduced_cast_p
    debug_callback debug_print inspect_sharding check jaxcast_reverse_only jaxcast_by_partitioning
    """.split()  # noqa: SIM905
)

#: Sealed, but each is one operation. Its body only says how two elements combine.
_FOLDS = "scatter", "reduce", "select_and_scatter"


def has_floats(node: Node) -> bool:
    return bool(float_dtypes([*node.operand_types, *node.result_types]))


def only_moves(node: Node) -> bool:
    if node.name == "convert_element_type":
        return plain_cast(node.eqn) is None
    return moved_operands(node.eqn) is not None or node.name in _KEEPERS or only_passes_on(node.eqn)


def is_one_operation(node: Node) -> bool:
    """Whether its meaning is known, and there is no program of the user's inside."""
    return node.kind is Kind.SIMPLE or (node.kind is Kind.SEALED and node.name.startswith(_FOLDS))


def leaves_of(body: Body, is_entered: Callable[[Node], bool]) -> Iterator[Node]:
    """The nodes that run, in order, without the calls, loops and branches that `is_entered`."""
    for node in body.nodes:
        can_enter = node.main is not None if node.kind is Kind.SEALED else bool(node.bodies)
        if can_enter and is_entered(node):
            for inner in [node.main[0]] if node.main else node.bodies:
                yield from leaves_of(inner, is_entered)
        else:
            yield node


class Origins(Flow[bool]):
    """Marks the program's own floats, and integers that hold their bits.

    What `jax.random` makes of random bits and constants is left unmarked. Those numbers are data:
    in another precision, a sampler would draw others, or round a uniform number up to 1.
    """

    def __init__(self, body: Body) -> None:
        super().__init__()
        self._is_in_a_sampler: Callable[[Node], bool] = functools.cache(_is_in_a_sampler)
        self.through(body, [bool(float_dtypes([var.aval])) for var in body.jaxpr.invars])

    def is_draw(self, node: Node) -> bool:
        if node.name.startswith(("random_", "rng_")):
            return True
        return not any(self.operands.get(node, ())) and self._is_in_a_sampler(node)

    def rebuilds_floats(self, node: Node) -> bool:
        """Whether it makes floats out of integers that came from the bits of floats."""
        makes_floats = node.name == BITCAST and bool(float_dtypes(node.result_types))
        return makes_floats and any(self.operands.get(node, [True]))

    def constant(self, value: Any) -> bool:
        return False

    def join(self, first: bool, second: bool) -> bool:
        return first or second

    def results(self, node: Node, operands: list[bool]) -> list[bool]:
        pairs = zip(operands, node.operand_types, strict=True)
        has_bits = any(it for it, aval in pairs if node.name == BITCAST or not float_dtypes([aval]))
        if node.is_own and node.name == "reduce_max":
            has_bits = False  # The largest magnitude only picks a scale, and any scale would do.

        def mark(aval: Any) -> bool:
            if float_dtypes([aval]):
                return not self.is_draw(node)
            return has_bits and getattr(aval, "dtype", None) != np.dtype(bool)

        return list(map(mark, node.result_types))


def _is_in_a_sampler(node: Node) -> bool:
    stacks = (jaxprs.stack_within_jaxpr(it.eqn) for it in (node, *node.enclosing()))
    return any(path == _SAMPLERS for stack in stacks for path, _ in stack)
