"""What made the operand of a cast, as far as the module being lowered shows."""

from __future__ import annotations

from typing import Any

from jaxcast import _jax
from jaxcast._backends.stablehlo.guarded import Producer

#: These move elements, and never turn into a convert.
_MOVES = {f"stablehlo.{name}" for name in ("reshape", "transpose", "slice", "dynamic_slice")}
_KNOWN: dict[str, Producer] = {"stablehlo.divide": "division", "stablehlo.constant": "constant"}


def _origin(value: Any) -> Any:
    """The operation that computed the elements, or the block whose argument they are."""
    while not isinstance(value.owner, _jax.ir.Block) and value.owner.operation.name in _MOVES:
        value = value.owner.operation.operands[0]
    return value.owner


def producer(ctx: _jax.Context, value: Any) -> Producer:
    """An argument is one of the whole program.

    Those of an inner function do not count, nor those of a piece that `custom_partitioning`
    lowers apart: XLA inlines both beside their producers.
    """
    origin = _origin(value)
    if not isinstance(origin, _jax.ir.Block):
        return _KNOWN.get(origin.operation.name, "unknown")
    attributes: Any = origin.owner.operation.attributes
    is_main = "sym_visibility" in attributes and attributes["sym_visibility"].value == "public"
    return "argument" if is_main and _jax.is_whole_program(ctx) else "unknown"
