"""Which values of a program are weights, and which were computed from weights alone."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcast import _jax
from jaxcast._cast.operands import is_real_float
from jaxcast._jaxprs.flow import Flow
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import CASTS, OWN_PRODUCTS, PAIRWISE, PRODUCTS, moved_operands
from jaxcast._matmul.operations import Operation, operation_of


class Nature(enum.IntEnum):
    """A value that may be either of two has the greater nature."""

    #: A number, or an array filled from numbers alone, such as padding.
    FILLER = 0
    WEIGHT = 1
    #: Computed from weights, and from arrays that the function closed over.
    DERIVED = 2
    ACTIVATION = 3


class Mark(NamedTuple):
    nature: Nature
    #: The key paths of the weights that it came from.
    paths: tuple[str, ...] = ()
    #: For a matrix that is no weight, and has only been moved or cast: where it came from.
    elsewhere: str = ""

    @property
    def is_weight(self) -> bool:
        return self.nature is Nature.WEIGHT

    @property
    def is_from_weights(self) -> bool:
        return bool(self.paths)

    @property
    def text(self) -> str:
        return ", ".join(self.paths)


_FILLER, _ACTIVATION = Mark(Nature.FILLER), Mark(Nature.ACTIVATION)


def product_of(node: Node) -> Operation | None:
    return operation_of(node.name, node.params) if node.name in PRODUCTS else None


def is_own_product(node: Node) -> bool:
    """Whether this is one of jaxcast's calls that multiply, such as `dot_general`."""
    if not node.is_own:
        return False
    names = (it.name for it in (node, *node.walk(into_own=True)))
    return any(name in PRODUCTS or name in OWN_PRODUCTS for name in names)


class Weights(Flow[Mark]):
    """`paths` has the key path of each input that is a weight, and None for the others.

    `places` says where in the call each input lies, for the marks of those others.
    """

    def __init__(self, paths: Sequence[str | None], places: Sequence[str] = ()) -> None:
        super().__init__()
        self._paths, self._places = paths, places or [""] * len(paths)

    def follow(self, body: Body, outer: Node | None) -> None:
        """Marks the operands of the nodes in the program, or in a rule of `outer`."""
        if outer is None:
            avals = (var.aval for var in body.jaxpr.invars)
            marks = list(map(_of_input, self._paths, self._places, avals))
        else:
            # Another argument has had its warning in the function whose rule this is.
            marks = [mark._replace(elsewhere="") for mark in self.operands.get(outer, [])]
        inputs = body.jaxpr.invars
        marks = (marks + [_ACTIVATION] * len(inputs))[: len(inputs)]
        self.through(
            body, [_of_value(mark, var.aval) for mark, var in zip(marks, inputs, strict=True)]
        )

    def factors(self, node: Node) -> list[Mark]:
        """The marks of a product's two operands. Inside a sealed body, they are the body's."""
        while node not in self.operands:
            assert node.outer is not None
            node = node.outer
            if node in self.operands:
                from_weights = (mark for mark in self.operands[node] if mark.is_from_weights)
                return [_ACTIVATION, _derived(self._joined(from_weights))]
        return self.operands[node][:2]

    def constant(self, value: Any) -> Mark:
        if np.ndim(value) == 0:
            return _FILLER
        nature = Nature.ACTIVATION if _jax.is_traced(value) else Nature.DERIVED
        return Mark(nature, (), "an array from a closure" if _is_float_matrix(value) else "")

    def join(self, first: Mark, second: Mark) -> Mark:
        nature = max(first.nature, second.nature)
        origins = [mark.elsewhere for mark in (first, second) if mark != _FILLER]
        elsewhere = min(origins, default="")  # which is "" unless both are from elsewhere
        if nature is Nature.ACTIVATION:
            return Mark(nature, (), elsewhere)
        return Mark(nature, tuple(dict.fromkeys(first.paths + second.paths)), elsewhere)

    def enters(self, node: Node) -> bool:
        return not node.is_own

    def results(self, node: Node, operands: list[Mark]) -> list[Mark]:
        if node.name in PAIRWISE:
            return operands
        mark = self._result(node, operands)
        return [_of_value(mark, aval) for aval in node.result_types]

    def _result(self, node: Node, operands: list[Mark]) -> Mark:
        if node.name in CASTS:
            return operands[0]
        if node.name == "gather":
            # Rows that data picks are an embedding's. Matrices are still weights, of experts say.
            sizes = [size for size in node.params["slice_sizes"] if size != 1]
            return _derived(operands[0] if len(sizes) > 1 else self._joined(operands))
        if node.name == "select_n" and _FILLER in operands[1:]:  # a mask, and no choice of weights
            return _derived(self._joined(operands[1:]))
        if moved := moved_operands(node.eqn):
            return self._joined(operands[moved])
        weights = sum(mark.is_weight for mark in operands)
        if weights == 1 and (product_of(node) or is_own_product(node)):
            return _ACTIVATION  # Its other operand is data, even if the function closed over that.
        return _derived(self._joined(operands))

    def _joined(self, marks: Any) -> Mark:
        return functools.reduce(self.join, marks, _FILLER)


def _derived(mark: Mark) -> Mark:
    return Mark(Nature.DERIVED if mark.is_weight else mark.nature, mark.paths)


def _of_input(path: str | None, place: str, aval: Any) -> Mark:
    if path is not None:
        return Mark(Nature.WEIGHT, (path,))
    return Mark(Nature.ACTIVATION, (), place if _is_float_matrix(aval) else "")


def _is_float_matrix(x: Any) -> bool:
    return getattr(x, "ndim", 0) >= 2 and is_real_float(x.dtype)


def _of_value(mark: Mark, aval: Any) -> Mark:
    """A weight times a number is computed from weights, wherever the number came from."""
    is_number = getattr(aval, "shape", None) == () and not mark.is_from_weights
    return _FILLER if is_number else mark
