"""Taking Flax NNX objects through a trace, and bringing back what the function changed in them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxcast._interp.values import Static, is_traceable

_Path = tuple[Any, ...]


def _nnx() -> Any:
    """Flax is optional. A caller who has an NNX object has imported it."""
    return sys.modules.get("flax.nnx")


def node_types() -> tuple[type, ...]:
    return (nnx.Pytree, nnx.Variable) if (nnx := _nnx()) else ()


class Objects:
    """Some NNX objects, which may share variables, as they are now."""

    def __init__(self, nodes: dict[int, Any]) -> None:
        self.nodes = nodes
        self._parts: dict[_Path, Any] = dict(_nnx().iter_graph(nodes)) if nodes else {}
        self._values = {path: _values_in(part) for path, part in self._parts.items()}

    @classmethod
    def from_pytree(cls, pytree: Any) -> Objects:
        return cls(_nnx().merge(*pytree) if pytree else {})

    def as_pytree(self) -> Any:
        return _nnx().split(self.nodes) if self.nodes else None

    def settings(self) -> list[Any]:
        """The attributes that are neither arrays nor containers."""
        return [part for part in self._parts.values() if _is_setting(part)]

    def changes(self, stored_like: Callable[[Any, Any], Any]) -> list[tuple[Static, Any]]:
        """What has changed since, by path. `stored_like(new, old)` is how to store a new array."""
        now, changes = Objects(self.nodes), []
        for path in self._parts.keys() ^ now._parts.keys():
            if path in self._parts or _is_container(now._parts[path]):
                raise ValueError(
                    f"The function adds or removes {'.'.join(map(str, path[1:]))} in an NNX "
                    "object. Under a pass it may change variables, and add them. Do the rest first."
                )
        for path, part in now._parts.items():
            old, new = self._values.get(path, []), now._values[path]
            if len(old) == len(new) and all(map(operator.is_, old, new)):
                continue
            if path in self._parts and isinstance(part, _nnx().Variable):
                part = part.get_raw_value()
            elif _is_setting(part):
                part = Static(part)
            if len(old) == 1 and is_traceable(part):
                part = stored_like(part, old[0])
            changes.append((Static(path), part))
        return changes

    def apply(self, changes: list[tuple[Static, Any]]) -> None:
        nnx = _nnx()
        for path, value in changes:
            if isinstance(variable := self._parts.get(path.value), nnx.Variable):
                variable.set_raw_value(value)  # Unlike `nnx.update`, this refuses to leak a tracer.
                continue
            value = value.value if isinstance(value, Static) else value
            nnx.update(self.nodes, nnx.traversals.unflatten_mapping({path.value: value}))


def _is_container(part: Any) -> bool:
    if part is None or isinstance(part, _nnx().Variable) or is_traceable(part):
        return False
    return isinstance(part, _nnx().Pytree) or jax.tree_util.is_tree_node(type(part))


def _is_setting(part: Any) -> bool:
    return not (isinstance(part, _nnx().Variable) or is_traceable(part) or _is_container(part))


def _values_in(part: Any) -> list[Any]:
    if isinstance(part, _nnx().Variable):
        return jax.tree.leaves(part.get_raw_value())
    return [] if _is_container(part) else [part]
