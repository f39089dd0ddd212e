"""A jaxpr as a tree of nodes.

JAX shares one jaxpr among all the calls of a jitted function. Here each call has nodes of its own,
so a pass can decide differently for each layer of a model.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxcast import _compat
from jaxcast._cast.scope import OWN_SCOPE
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.primitives import (
    CALLBACKS,
    FOREIGN,
    Kind,
    bodies_of,
    kind_of,
    main_body,
    only_passes_on,
)


class Body:
    """A jaxpr that lies inside the node `outer`, or is the whole program."""

    def __init__(self, jaxpr: Any, outer: Node | None = None) -> None:
        self.jaxpr, self.constants = _compat.parts_of(jaxpr)
        self.nodes = [Node(eqn, self, outer) for eqn in self.jaxpr.eqns]

    def walk(self, *, into_own: bool = False) -> Iterator[Node]:
        """Every node, at any depth and in order. By default, jaxcast's own calls stay closed."""
        for node in self.nodes:
            yield node
            if into_own or not node.is_own:
                yield from node.walk(into_own=into_own)


class Node:
    """An equation at one place in the program."""

    def __init__(self, eqn: JaxprEqn, body: Body, outer: Node | None) -> None:
        self.eqn, self._body, self.outer = eqn, body, outer
        self.name, self.kind = jaxprs.name_of(eqn), kind_of(eqn)
        #: Its scopes and transformations, outermost first, each with whether it is a scope.
        self.names: list[tuple[bool, str]] = jaxprs.names_around(eqn)
        if outer is not None:
            self.names = outer.names + self.names
        #: Whether one of jaxcast's calls made it.
        self.is_own = (True, OWN_SCOPE) in self.names

    @property
    def params(self) -> dict[str, Any]:
        return jaxprs.params_of(self.eqn)

    @property
    def operand_types(self) -> list[Any]:
        return [var.aval for var in self.eqn.invars]

    @property
    def result_types(self) -> list[Any]:
        return [var.aval for var in self.eqn.outvars]

    @property
    def is_backward(self) -> bool:
        return (False, "transpose") in self.names

    @property
    def may_hide_work(self) -> bool:
        """Whether it is opaque, and there may be a cast or a product inside that matters.

        There is none in a check such as `equinox.error_if`, which is given none of the floats.
        """
        if self.kind is not Kind.OPAQUE or not self.result_types or only_passes_on(self.eqn):
            return False
        if self.name not in CALLBACKS:
            types = self.operand_types + self.result_types
            return self.name in FOREIGN or not all(map(_is_integer_or_bool, types))
        callbacks = (node for node in self._body.nodes if node.name in CALLBACKS)
        from_the_host = {id(var) for node in callbacks for var in node.eqn.outvars}
        operands = (var.aval for var in self.eqn.invars if id(var) not in from_the_host)
        return not all(map(_is_integer_or_bool, operands))

    @functools.cached_property
    def bodies(self) -> list[Body]:
        return [Body(jaxpr, self) for jaxpr in bodies_of(self.eqn)]

    @functools.cached_property
    def main(self) -> tuple[Body, list[int]] | None:
        """If it is sealed, but one body gives its values: that, and which operands it takes."""
        if (found := main_body(self.eqn)) is None:
            return None
        jaxpr = _compat.parts_of(found[0])[0]
        return next(body for body in self.bodies if body.jaxpr is jaxpr), found[1]

    def walk(self, *, into_own: bool = False) -> Iterator[Node]:
        """The nodes inside this one."""
        for body in self.bodies:
            yield from body.walk(into_own=into_own)

    def enclosing(self) -> list[Node]:
        """The nodes that this one lies inside, outermost first."""
        return [] if self.outer is None else [*self.outer.enclosing(), self.outer]

    def bind(self, operands: Sequence[Any], **changes: Any) -> list[Any]:
        """Runs the equation, with any changes to its parameters."""
        primitive = self.eqn.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(self.eqn.params | changes))
        return list(results) if primitive.multiple_results else [results]


def _is_integer_or_bool(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return dtype is not None and not jnp.issubdtype(dtype, jnp.inexact)
