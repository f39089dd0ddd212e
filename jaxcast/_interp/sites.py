"""Where in the user's code an equation came from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sysconfig
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import jax
from jax.extend import source_info_util

from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Node

_JAX = os.path.dirname(jax.__file__) + os.sep
_JAXCAST = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@dataclasses.dataclass(frozen=True)
class Site:
    """A cast or a product in your function, as a `where` or `recipe` function sees it.

    Args:
        source: Your `file:line`: the innermost one outside installed packages.
        scope: The path of `jax.named_scope`s, which in Flax linen names the layer.
        weight: For a product, the key path of its weight in the first argument. Otherwise "".
        backward: Whether it belongs to a backward pass.
        operation: The name of its primitive, such as "dot_general".
        shapes: The shape of each of its operands.

    >>> def show(site):
    ...     print(site.scope, site.weight, site.operation, site.shapes)
    ...     return True
    >>> layer = jax.named_scope("head")(lambda params, x: x @ params["w"])
    >>> y = jaxcast.simulate(layer, "fp8", where=show)({"w": jnp.eye(2)}, jnp.eye(2))
    head ['w'] dot_general ((2, 2), (2, 2))
    """

    __module__ = "jaxcast"

    source: str
    scope: str = ""
    weight: str = ""
    backward: bool = False
    # A site that was pickled without these two reads them from the class.
    operation: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()


def site_of(node: Node, weight: str = "") -> Site:
    scopes = (name for is_scope, name in node.names if is_scope and not name.startswith("jaxcast."))
    shapes = tuple(getattr(aval, "shape", ()) for aval in node.operand_types)
    return Site(source_of(node), "/".join(scopes), weight, node.is_backward, node.name, shapes)


class _File(NamedTuple):
    is_installed: bool
    #: Whether it belongs to JAX, to jaxcast or to Python itself.
    is_plumbing: bool


@functools.cache
def _file(path: str) -> _File:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path).parts)
    is_standard = path.startswith((_STANDARD_LIBRARY, "<frozen")) and not is_installed
    return _File(is_installed, is_standard or path.startswith((_JAX, _JAXCAST)))


def source_of(node: Node) -> str:
    """The innermost file:line outside installed packages, or else outside JAX."""
    innermost_first = [node, *reversed(node.enclosing())]
    frames = (frame for it in innermost_first for frame in jaxprs.stack_within_jaxpr(it.eqn))
    in_a_library = None
    for path, line in frames:
        if _file(path).is_plumbing:
            continue
        if not _file(path).is_installed:
            return f"{path}:{line}"
        in_a_library = in_a_library or f"{path}:{line}"
    return in_a_library or "<unknown>"


def _with_a_line_of_the_user(node: Node) -> Node:
    """The node, or the call around it if it lies in a library's jitted function.

    The rewriter inlines calls, and a later pass must still find the user's line.
    """
    while node.outer is not None:
        files = (_file(path) for path, _ in jaxprs.stack_within_jaxpr(node.eqn))
        if not all(file.is_plumbing or file.is_installed for file in files):
            break
        node = node.outer
    return node


@contextlib.contextmanager
def located_at(node: Node) -> Iterator[None]:
    """Gives whatever is traced meanwhile this node's line, scope and context."""
    eqn, stack = node.eqn, _with_a_line_of_the_user(node).eqn.source_info.traceback
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(stack, name_stack=names), eqn.ctx.manager:
        yield
