"""Walks a program, and traces each node again: as it was, or as the pass would have it.

Control flow is rebuilt by JAX's public functions, so the result can be transformed like any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxcast import _jax
from jaxcast._interp.rewriter.passes import REPLACEABLE_SCOPE, Carried, Pass, as_arrays
from jaxcast._interp.sites import located_at
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind

#: A node's results, and the pass's next state.
Step = tuple[list[Any], Any]

#: Builds a node with bodies anew, from the rewriter, the node, its operands and the state.
Rebuilder = Callable[["Rewriter", Node, list[Any], Any], Step]

_WITH_RULES = Kind.CUSTOM_JVP, Kind.CUSTOM_VJP, Kind.HIGH
_WIDE_DTYPES = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


class Rewriter:
    def __init__(self, rule: Pass, program: Body, rebuilders: Mapping[Kind, Rebuilder]) -> None:
        self.rule, self._rebuilders = rule, rebuilders
        #: For each loop, the places in its carry at which a `Carried` value does not last.
        self.plain_carries: dict[Node, set[int]] = {}
        self._planned: set[Node] = set()
        self._entered: set[Node] = set()
        self._left: set[Node] = set()
        self._mesh = _explicit_mesh(program)
        self.plan(program, None)

    def plan(self, body: Body, outer: Node | None, leaving: Sequence[Node] = ()) -> None:
        """Asks the pass what to change in a body, and notes which nodes lie on the way there."""
        self._left.update(leaving)
        planned = self.rule.plan(body, outer) - self._left
        self._planned |= planned
        targets = [node.outer for node in planned]
        for node in body.walk():
            has_rules = node.kind in (Kind.CUSTOM_JVP, Kind.CUSTOM_VJP) and not node.is_own
            if has_rules and self.rule.looks_in_rules(node):
                targets.append(node)
        reachable = body.walk(into_own=self.rule.enters_own_calls)
        targets += [node for node in reachable if self.rule.opens(node)]
        for target in targets:
            while target is not None and target not in self._entered:
                self._entered.add(target)
                target = target.outer

    def run(
        self, body: Body, inputs: Sequence[Any], state: Any, constants: Sequence[Any] | None = None
    ) -> Step:
        jaxpr = body.jaxpr
        constants = body.constants if constants is None else constants
        values = dict(zip(jaxpr.constvars, constants, strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        for node in body.nodes:
            with located_at(node):
                results, state = self._step(node, [read(var) for var in node.eqn.invars], state)
            values.update(zip(node.eqn.outvars, results, strict=True))
        return [_as_staged(read(var)) for var in jaxpr.outvars], state

    def _step(self, node: Node, operands: list[Any], state: Any) -> Step:
        is_carrying = any(isinstance(operand, Carried) for operand in operands)
        if not (is_carrying or node in self._planned or node in self._entered):
            return node.bind(operands), state

        is_open = self.rule.enters_own_calls or not node.is_own
        is_open &= node.kind is not Kind.SEALED or self.rule.opens(node)
        rebuild = self._rebuilders.get(node.kind) if is_open and node not in self._planned else None
        if rebuild and node.kind in _WITH_RULES and not self.rule.is_differentiable:
            rebuild = self._rebuilders[Kind.CALL]
        if rebuild and self._replaces_its_product(node, is_carrying):
            rebuild = self._rebuilders[Kind.CALL]
        if rebuild:
            return rebuild(self, node, operands, self.on_this_mesh(state))
        if node in self._left or not (is_carrying or node in self._planned):
            return node.bind(as_arrays(operands)), state
        with _wide_types_of(node):
            operands = list(map(_as_staged, operands))
            return self.rule.rewrite(node, operands, self.on_this_mesh(state))

    def _replaces_its_product(self, node: Node, is_carrying: bool) -> bool:
        if node.kind is not Kind.CUSTOM_JVP or (True, REPLACEABLE_SCOPE) not in node.names:
            return False
        return is_carrying or not self._planned.isdisjoint(node.walk())

    def on_this_mesh(self, state: Any) -> Any:
        """An explicit mesh is part of an array's type, and `auto_axes` changes the mesh."""
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            mesh = self._mesh

        def moved(x: Any) -> Any:
            own = jax.typeof(x).sharding.mesh
            if own == mesh or not (own.explicit_axes or mesh.explicit_axes):
                return x
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))

        return jax.tree.map(moved, state)


def _as_staged(value: Any) -> Any:
    """A literal is held as a Python number, which has no shape or dtype to ask for."""
    return jnp.asarray(value) if np.isscalar(value) and not hasattr(value, "shape") else value


def _explicit_mesh(program: Body) -> Any:
    """A program can have explicitly sharded inputs although no mesh has been set."""
    avals = (var.aval for var in (*program.jaxpr.constvars, *program.jaxpr.invars))
    meshes = (aval.sharding.mesh for aval in avals if jaxprs.is_array_type(aval))
    return next((mesh for mesh in meshes if mesh.explicit_axes), jax.sharding.get_abstract_mesh())


def _wide_types_of(node: Node) -> Any:
    """The function may have turned 64-bit types on for just this node."""
    avals = (*node.operand_types, *node.result_types)
    is_wide = any(getattr(aval, "dtype", None) in _WIDE_DTYPES for aval in avals)
    needs_flag = is_wide and not _jax.x64_enabled()
    return jax.enable_x64(True) if needs_flag else contextlib.nullcontext()
