"""Where in the user's code an equation of a jaxpr came from."""

from __future__ import annotations

import contextlib
import functools
import os
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxcast._cast.scope import OWN_SCOPE
from jaxcast._compat import jaxprs

_JAX = os.path.dirname(jax.__file__) + os.sep
_JAXCAST = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRANSFORM = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Frame(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_installed(self) -> bool:
        return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(self.file).parts)

    @property
    def is_plumbing(self) -> bool:
        standard = self.file.startswith((_STANDARD_LIBRARY, "<frozen")) and not self.is_installed
        return standard or self.file.startswith((_JAX, _JAXCAST))


class Site:
    """An equation, and the chain of those whose bodies hold it. `where` functions are given these.

    Attributes:
        weight: For a product, the key path of its weight, as text.
    """

    def __init__(self, eqn: JaxprEqn, outer: Site | None) -> None:
        self.eqn, self._outer, self.weight = eqn, outer, ""

    def __repr__(self) -> str:
        return f"Site(source={self.source!r}, scope={self.scope!r}, weight={self.weight!r})"

    @functools.cached_property
    def _own_frames(self) -> list[Frame]:
        return [Frame(*frame) for frame in jaxprs.stack_within_jaxpr(self.eqn)]

    @functools.cached_property
    def _frames(self) -> list[Frame]:
        """Innermost first."""
        return self._own_frames + (self._outer._frames if self._outer else [])

    @functools.cached_property
    def _names(self) -> list[tuple[bool, str]]:
        return (self._outer._names if self._outer else []) + jaxprs.names_around(self.eqn)

    @property
    def source(self) -> str:
        """The innermost file:line outside installed packages, or else outside JAX."""
        callers = [frame for frame in self._frames if not frame.is_plumbing]
        own = [frame for frame in callers if not frame.is_installed]
        return str([*own, *callers, "<unknown>"][0])

    @property
    def scope(self) -> str:
        """The path of `jax.named_scope`s."""
        return "/".join(name for is_scope, name in self._names if is_scope and name != OWN_SCOPE)

    @property
    def backward(self) -> bool:
        return (False, "transpose") in self._names

    @property
    def is_internal(self) -> bool:
        """Whether jaxcast itself called JAX here, other than to rewrite a function."""
        caller = next((it.file for it in self._frames if not it.file.startswith(_JAX)), "")
        return caller.startswith(_JAXCAST) and not caller.startswith(_TRANSFORM)

    @functools.cached_property
    def _inlined_from(self) -> Site | None:
        """The call to stand in for this body's lines, if those are all in libraries."""
        bodies = list(jaxprs_in_params(self.eqn.params))
        first = Site(bodies[0].eqns[0], None) if bodies and bodies[0].eqns else self
        if any(not (it.is_plumbing or it.is_installed) for it in first._own_frames):
            return None
        return (self._outer and self._outer._inlined_from) or self

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Gives what is traced meanwhile this equation's line, scope and context."""
        shown = (self._outer and self._outer._inlined_from) or self
        names = source_info_util.current_name_stack() + self.eqn.source_info.name_stack
        stack = shown.eqn.source_info.traceback
        with source_info_util.user_context(stack, name_stack=names), self.eqn.ctx.manager:
            yield


def warn_unreachable(call: str, kind: str, site: Site, picked: list[Site]) -> None:
    if picked := [it for it in picked if not it.is_internal]:
        warnings.warn(
            f"{call} cannot reach inside {site.eqn.primitive.name}, so it leaves the {kind} at "
            f"{picked[0].source} as it is. Call jaxcast there, or leave it out with where=.",
            stacklevel=2,
        )
