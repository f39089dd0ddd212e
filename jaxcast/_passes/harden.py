"""`harden`: making each of JAX's own casts in a function a `jaxcast.astype`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

from jax import lax

from jaxcast._cast.astype import make_request, run
from jaxcast._cast.operands import Operand, is_real_float
from jaxcast._formats.modes import check_name
from jaxcast._interp.choosing import Chooser, Where, check_function
from jaxcast._interp.driver import Driver, Input
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._interp.sites import source_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._passes.casts import is_replaceable_cast, obstacle_to_cast

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def harden(
    fn: Callable[_Args, _Result],
    /,
    *,
    overflow: Literal["saturate", "saturate_keep_inf", "raise"] | None = None,
    where: Where | None = None,
) -> Callable[_Args, _Result]:
    """Makes each cast in `fn`, implicit ones too, a `jaxcast.astype`.

    Harden the gradient function to cover the casts of cotangents too. jaxcast's own calls, and
    constants that JAX converts while tracing, are unchanged.

    Args:
        fn: A pure function.
        overflow: The policy for casts from a float. Integers still wrap.
        where: A function of a `Site`, which picks the casts to change.

    Returns:
        A jitted function with the arguments and results of `fn`.

    >>> to_half = jaxcast.harden(lambda x: x.astype(jnp.float16), overflow="saturate")
    >>> print(to_half(jnp.array([1.0, 1e9])).tolist())
    [1.0, 65504.0]
    """
    check_function("harden", fn, where)
    if overflow is not None:
        check_name("overflow", overflow, ("saturate", "saturate_keep_inf", "raise"))
    return Driver(_Harden, (overflow, where)).around(fn)


class _Harden(Pass):
    changes_derivatives = True

    def __init__(self, _: list[Input], overflow: Any, where: Where | None) -> None:
        self._overflow, self._chooser = overflow, Chooser("harden", "cast", where)

    def looks_in_rules(self, node: Node) -> bool:
        return True

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        planned = {node for node in body.walk() if not node.is_own and self._changes(node)}
        if outer is None:
            self._chooser.check_something_was_picked()
        return planned

    def _changes(self, node: Node) -> bool:
        if node.may_hide_work:
            self._chooser.leaves_opaque(node)
        if reason := obstacle_to_cast(node):
            self._chooser.leaves(node, reason)
        return is_replaceable_cast(node) and self._chooser.picks(node)

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        (x,), dtype = operands, node.params["new_dtype"]
        if x.dtype.kind == "c" and dtype.kind not in "cb":
            x = lax.real(x)  # JAX's own cast drops the imaginary part.
        from_float = is_real_float(x.dtype) or x.dtype.kind == "c"
        request = make_request(Operand(x), dtype, overflow=self._overflow if from_float else None)
        if request.overflow == "raise":
            request = dataclasses.replace(request, label=f"At {source_of(node)}: ")
        results = [run(request, Operand(x), None, None)]
        if node.params["weak_type"] or node.params["sharding"] is not None:
            results = node.bind(results)  # The original also sets these two.
        return results, state
