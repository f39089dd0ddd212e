"""Which of a program's results are its `Quantized` inputs, handed on through calls and loops."""

from __future__ import annotations

from typing import Any

from jaxcast._jaxprs.flow import Flow
from jaxcast._jaxprs.nodes import Node
from jaxcast._scaled.quantized import Quantized


class Untouched(Flow[Quantized | None]):
    """Marks a value with the `Quantized` that it is, whichever way the branches go."""

    def constant(self, value: Any) -> None:
        return None

    def join(self, first: Quantized | None, second: Quantized | None) -> Quantized | None:
        return first if first is second else None

    def results(self, node: Node, operands: list[Any]) -> list[Any]:
        return operands if node.name == "pvary" else [None] * len(node.result_types)

    def _visit(self, node: Node, operands: list[Any]) -> list[Any]:
        """A body may get a row or a shard, and give back just that one, or several copies."""
        types = zip(operands, node.operand_types, strict=True)
        shapes = {q: aval.shape for q, aval in types if q is not None}
        marks = zip(super()._visit(node, operands), node.result_types, strict=True)
        return [q if q is not None and shapes[q] == aval.shape else None for q, aval in marks]
