"""`emulate`: what a function would give in a narrower arithmetic."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcast import _jax
from jaxcast._cast.round_to import round_to
from jaxcast._formats.formats import Float, FloatFormat, format_named, is_supported
from jaxcast._formats.modes import Rounding, check_randomness, resolve
from jaxcast._formats.parser import parse_format
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._interp.choosing import Chooser, Where, check_function
from jaxcast._interp.driver import Driver, Input
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import OWN_PRODUCTS, PRODUCTS, Kind
from jaxcast._passes.arithmetic import asks_for_precision
from jaxcast._passes.keys import KeyedPass, raw_key
from jaxcast._passes.precision.dtypes import float_dtypes, on_each_part
from jaxcast._passes.precision.operations import (
    BITCAST,
    Origins,
    has_floats,
    is_one_operation,
    leaves_of,
    only_moves,
)

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def emulate(
    fn: Callable[_Args, _Result],
    format: DTypeLike | FloatFormat,
    /,
    *,
    rounding: Rounding = "nearest_even",
    key: ArrayLike | None = None,
    where: Where | None = None,
) -> Callable[_Args, _Result]:
    """Rounds the operands and the results of each float operation in `fn` to `format`.

    Each operation is still computed in its own dtype, so a sum or a product of matrices rounds
    once. Each rounding has derivative 1. To emulate a backward pass, give it the gradient function.

    Args:
        fn: A function or a model.
        format: Any format of `round_to`. Or "tf32", which rounds only the operands of float32
            products that ask for no higher precision, as an NVIDIA GPU does.
        rounding: As for `round_to`.
        key: For stochastic rounding. Each operation and loop iteration has its own bits from it.
        where: A function of a `Site`, which picks the operations to round.

    Returns:
        A jitted function with the arguments and results of `fn`.

    >>> count = lambda start: jax.lax.fori_loop(0, 1000, lambda _, total: total + 1, start)
    >>> print(jaxcast.emulate(count, "bfloat16")(jnp.zeros(())))
    256.0
    """
    check_function("emulate", fn, where)
    arithmetic = Arithmetic.of("emulate", format, rounding)
    check_randomness(arithmetic.rounding, key=key)
    return Driver(Emulate, (arithmetic, where)).around(fn, raw_key(key))


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """A format, and how values are rounded to it."""

    format: FloatFormat | str
    rounding: Rounding
    #: Whether only the operands of float32 products are rounded.
    is_tf32: bool

    @classmethod
    def of(cls, call: str, format: Any, rounding: Any = "nearest_even") -> Arithmetic:
        is_tf32 = isinstance(format, str) and format == "tf32"
        parsed = FloatFormat(8, 10) if is_tf32 else parse_format(format, f"{call} takes 'tf32', or")
        if isinstance(parsed, ScaledFormat):
            raise TypeError(f"{call} takes no scaled format. To try {format!r}, use simulate.")
        return cls(parsed, resolve(format_named(parsed), rounding, None)[0], is_tf32)

    def rounded(self, x: Array, key: Any = None) -> Array:
        """An integer format has no infinity, so it saturates."""
        overflow: Any = "nonfinite" if isinstance(format_named(self.format), Float) else "saturate"
        return round_to(x, self.format, rounding=self.rounding, overflow=overflow, key=key)


class Emulate(KeyedPass):
    def __init__(self, _: list[Input], arithmetic: Arithmetic, where: Where | None) -> None:
        self._arithmetic = arithmetic
        self._chooser = Chooser("emulate", "product" if arithmetic.is_tf32 else "rounding", where)
        # jaxcast's own calls have exact meanings, but a GPU does not spare their products.
        self.enters_own_calls = arithmetic.is_tf32
        self._solves: set[Node] = set()
        #: By `id`, the results that are already in the format.
        self._rounded = weakref.WeakValueDictionary[int, Any]()

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        nodes = [it for it in leaves_of(body, self._enters) if has_floats(it)]
        if self._arithmetic.is_tf32:
            planned = set(filter(self._picks_product, nodes))
        else:
            origins = Origins(body)
            planned = {node for node in nodes if self._picks_operation(node, origins)}
        self._solves |= {
            it for node in planned for it in node.enclosing() if it.kind is Kind.SEALED
        }
        if outer is None:
            self._chooser.check_something_was_picked()
        return planned

    def _enters(self, node: Node) -> bool:
        """Other sealed nodes have rules for `vmap` or sharding, which opening them would lose."""
        can_open = node.kind is not Kind.SEALED or node.name == "custom_linear_solve"
        return can_open and (self.enters_own_calls or not node.is_own)

    def opens(self, node: Node) -> bool:
        return node in self._solves

    def _picks_operation(self, node: Node, origins: Origins) -> bool:
        if node.is_own or only_moves(node) or node.name == BITCAST or origins.is_draw(node):
            return False
        dtypes = float_dtypes([*node.operand_types, *node.result_types])
        if unknown := [dtype for dtype in dtypes if not is_supported(dtype)]:
            self._chooser.leaves(node, f"jaxcast does not know the dtype {unknown[0]}.")
        elif is_one_operation(node):
            return self._chooser.is_wanted(node)
        elif node.kind is Kind.SEALED or node.may_hide_work:
            self._chooser.leaves(node, "it cannot round the operations inside.")
        return False

    def _picks_product(self, node: Node) -> bool:
        if _takes_tf32(node):
            is_picked = self._chooser.is_wanted(node)
            self._chooser.log(node, "given TF32" if is_picked else "left, since it was not picked")
            return is_picked
        if node.name in PRODUCTS:
            self._chooser.log(node, "left, since a GPU would not use TF32")
        elif node.name in OWN_PRODUCTS and node.result_types[0].dtype == np.float32:
            self._chooser.leaves(node, "how jaxcast multiplies is decided only when it compiles.")
        elif node.may_hide_work:
            self._chooser.leaves_opaque(node)
        elif any(map(_takes_tf32, node.walk(into_own=True))):
            self._chooser.leaves(node, "it cannot round the products inside.")
        return False

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        operands, state = self._round_all(operands, state)
        if self._arithmetic.is_tf32:
            return node.bind(operands, precision=(lax.Precision.HIGHEST,) * 2), state
        if node.name == "div":
            # XLA would multiply by the reciprocal of a constant or a broadcast, which is inexact.
            still = lax.stop_gradient(operands[0])
            operands[1] = jnp.where(still != still, still, operands[1])
        results, state = self._round_all(node.bind(operands), state)
        if node.name == "addupdate":  # Its result is in the Ref.
            (operands[0][...],), state = self._round_all([operands[0][...]], state)
        self._rounded.update({id(x): x for x in results if isinstance(x, Array)})
        return results, state

    def _round_all(self, values: list[Any], state: Any) -> tuple[list[Any], Any]:
        def round_part(x: Array) -> Array:
            nonlocal state
            key, state = self.next_key([x], state)
            return self._arithmetic.rounded(x, key)

        def needs_rounding(x: Any) -> bool:
            return id(x) not in self._rounded and is_roundable(x)

        return [on_each_part(round_part, x) if needs_rounding(x) else x for x in values], state


def is_roundable(x: Any) -> bool:
    """An unreduced sum is rounded when it has been taken."""
    aval = jax.typeof(x)
    return not isinstance(x, jax.Ref) and bool(float_dtypes([aval])) and not _jax.is_unreduced(aval)


def _takes_tf32(node: Node) -> bool:
    """`precision="high"` means TF32 on a GPU too, and a dot that sums nothing is a `multiply`."""
    if node.name not in PRODUCTS or node.result_types[0].dtype != np.float32:
        return False
    if node.name == "dot_general" and not node.params["dimension_numbers"][0][0]:
        return False
    names_it = node.params["precision"] is lax.DotAlgorithmPreset.TF32_TF32_F32
    has_float32 = any(aval.dtype == np.float32 for aval in node.operand_types[:2])
    return has_float32 and (names_it or not asks_for_precision(node))
