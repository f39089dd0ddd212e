"""What `audit_rounding` has to do with each node of a program, and to which line it belongs."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxcast._formats.formats import Float, format_of, is_supported
from jaxcast._interp.sites import source_of
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import ELEMENTWISE, FLOAT64_CALL, Kind, plain_cast
from jaxcast._passes.casts import can_lose
from jaxcast._passes.precision.dtypes import float_dtypes, is_wide
from jaxcast._passes.precision.operations import (
    BITCAST,
    Origins,
    has_floats,
    is_one_operation,
    leaves_of,
    only_moves,
)


class Role(enum.Enum):
    #: It has an effect and no result, so it is left out.
    EFFECT = enum.auto()
    #: It has to run in its own dtype, in the reference too.
    NARROW = enum.auto()
    MOVE = enum.auto()
    #: Its results fit its dtype whenever its operands do, as those of `max` and `abs` do.
    EXACT = enum.auto()
    #: It rounds its exact result once.
    ROUNDS = enum.auto()
    #: A cast to a float format that may not be its result's dtype, or with modes of its own.
    CAST = enum.auto()
    #: It rounds many times inside, as a sum or a factorization does.
    LIBRARY = enum.auto()
    #: It stands for a program that rounds only its results.
    CALL = enum.auto()


_EXACT = frozenset(
    """
    neg max min clamp floor ceil round rem real imag complex conj sort top_k approx_top_k cummax
    cummin reduce_max reduce_min reduce_window_max reduce_window_min pmax pmin scatter-max
    scatter-min select_and_gather_add jaxcast_astype
    """.split()  # noqa: SIM905
)
#: XLA computes these in many steps, which together lose more than the last digit.
_SERIES = frozenset(
    """
    lgamma digamma polygamma igamma igammac igamma_grad_a regularized_incomplete_beta zeta erf_inv
    """.split()  # noqa: SIM905
)
_ON_REFS = "new_ref", "empty_ref", "free_ref", "freeze", "get", "swap", "addupdate", "pin", "unpin"


class Roles:
    """Each node's role. It raises if the program cannot run again without repeating an effect."""

    def __init__(self, body: Body) -> None:
        self.body, self._origins = body, Origins(body)
        self.roles: dict[Node, Role] = {}
        #: For each node whose role is `CALL`: its program, and how many operands that skips.
        self.calls: dict[Node, tuple[Roles, int]] = {}
        #: The operations that hide roundings from the reference, each with its line.
        self.unseen: list[str] = []
        #: The calls, loops and branches that the other nodes lie in.
        self.entered: set[Node] = set()
        for node in leaves_of(body, self._enters):
            if role := self._role(node):
                self.roles[node] = role

    def _enters(self, node: Node) -> bool:
        if _has_a_portable_arm(node) or scaling_function(node):
            return False
        self.entered.add(node)
        return True

    def _role(self, node: Node) -> Role | None:
        if node.name == FLOAT64_CALL:
            return self._call(node, Body(node.params["jaxpr"]), 0)
        if _has_a_portable_arm(node):
            return self._call(node, node.bodies[-1], 1)
        if scaling_function(node):
            return Role.ROUNDS
        if node.name not in _ON_REFS and jaxprs.has_side_effects(node.eqn):
            _check_can_be_left_out(node)
            return Role.EFFECT
        if not has_floats(node):
            return None
        if self._origins.is_draw(node):
            return Role.NARROW
        if only_moves(node):
            return Role.MOVE
        if _can_widen(node):
            return _role_of_arithmetic(node)
        if self._hides_roundings(node):
            self.unseen.append(f"the {node.name} at {source_of(node)}")
        return Role.NARROW

    def _call(self, node: Node, body: Body, skipped: int) -> Role:
        self.calls[node] = inner, _ = Roles(body), skipped
        self.unseen += inner.unseen
        return Role.CALL

    def _hides_roundings(self, node: Node) -> bool:
        if node.name == BITCAST:
            return self._origins.rebuilds_floats(node)
        if node.kind is Kind.OPAQUE:
            return node.may_hide_work
        return node.kind is Kind.SEALED or bool(float_dtypes(node.result_types))


def _has_a_portable_arm(node: Node) -> bool:
    """Where jaxcast works on the bits of floats for one platform, it has floats for the rest."""
    platforms = node.params.get("branches_platforms") if node.kind is Kind.COND else None
    return node.is_own and platforms is not None and platforms[-1] is None


def scaling_function(node: Node) -> Callable[..., Any] | None:
    """`jnp.frexp` and `jnp.ldexp` work on bits too, so in float64 they have to be called anew."""
    name = node.params["name"] if node.name == "jit" else node.name.lower()
    functions: dict[Any, Any] = {("frexp", 1, 2): jnp.frexp, ("ldexp", 2, 1): jnp.ldexp}
    return functions.get((name, len(node.operand_types), len(node.result_types)))


def _check_can_be_left_out(node: Node) -> None:
    if node.result_types or any(map(jaxprs.is_ref_type, node.operand_types)):
        raise TypeError(
            f"audit_rounding runs the function many times, and cannot without repeating the effect "
            f"of the {node.name} at {source_of(node)}. Call that outside the function, and pass "
            "its result in."
        )


def _can_widen(node: Node) -> bool:
    is_known = all(map(is_supported, float_dtypes([*node.operand_types, *node.result_types])))
    is_fixed = node.name.startswith("jaxcast_") and node.name != "jaxcast_astype"
    return is_known and is_one_operation(node) and not is_fixed and node.name != BITCAST


def _role_of_arithmetic(node: Node) -> Role:
    if node.name == "addupdate":
        return Role.ROUNDS
    if not float_dtypes(node.result_types):
        return Role.EXACT
    if node.name == "reduce_precision" or _is_own_cast_to_a_float(node):
        return Role.CAST
    if dtypes := plain_cast(node.eqn):
        return Role.ROUNDS if can_lose(*map(format_of, dtypes)) else Role.EXACT
    is_real = all(dtype.kind != "c" for dtype in float_dtypes(node.operand_types))
    if node.name in _EXACT or (is_real and node.name in ("abs", "sign")):
        return Role.EXACT
    return Role.ROUNDS if node.name in ELEMENTWISE - _SERIES else Role.LIBRARY


def _is_own_cast_to_a_float(node: Node) -> bool:
    """`round_to` an integer format is like `floor`: a step of the program, and no loss."""
    via = node.params.get("via")
    return node.name == "jaxcast_astype" and (via is None or isinstance(via, Float))


def is_float64_already(node: Node) -> bool:
    dtypes = float_dtypes(node.result_types or node.operand_types)
    return bool(dtypes) and all(map(is_wide, dtypes))
