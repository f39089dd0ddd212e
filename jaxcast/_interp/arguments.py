"""A call, taken apart into the arrays to trace and a skeleton of all the rest."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxcast._interp import models, nnx_state
from jaxcast._interp.values import SIMPLE_TYPES, cache_key, is_quantized, is_traceable
from jaxcast._scaled.quantized import Quantized, without_float6_constant

# What stands in a skeleton for a leaf that it does not hold.
_ARRAY = object()
#: An array that tracing would alter. If the function returns it, the caller gets the original.
_ORIGINAL = object()
_NNX_NODE = object()


class _Weak(weakref.ref[Any]):
    """The function that owns a cache must not be kept alive by that cache."""


class Skeleton(NamedTuple):
    """A call without its arrays."""

    slots: list[Any]
    #: That of `(fn, args, kwargs)` down to the NNX objects, and that of those objects.
    structures: tuple[Any, Any]

    def filled(self, arrays: list[Any]) -> tuple[Any, nnx_state.Objects, dict[int, int]]:
        """`(fn, args, kwargs)`, its NNX objects, and by `id` the places of what it may return."""
        given, (outer, inner) = iter(arrays), self.structures
        leaves = [_filled(slot, given) for slot in self.slots]
        graph = nnx_state.Objects.from_pytree(inner.unflatten(leaves[outer.num_leaves :]))
        leaves = [graph.nodes.get(i, leaf) for i, leaf in enumerate(leaves)]
        places = {id(x): i for i, x in enumerate(leaves) if self.slots[i] is not _ARRAY}
        return outer.unflatten(leaves[: outer.num_leaves]), graph, places


def _filled(slot: Any, arrays: Iterator[Any]) -> Any:
    if slot is _ARRAY or slot is _ORIGINAL:
        return next(arrays)
    return slot() if isinstance(slot, _Weak) else slot


class Arguments:
    """The function and the arguments of one call, as they are now.

    This runs at every call, so it asks what it can of types: a model's own methods are slow.
    """

    def __init__(self, fn: Any, args: Any, kwargs: Any) -> None:
        #: The attributes of each pytree node that has any.
        self._fields: list[dict[str, Any]] = []
        leaves, outer = jax.tree.flatten((models.as_pytree(fn), args, kwargs), self._is_leaf)
        slots = [_ARRAY if _role(type(leaf)) == "array" else _slot(leaf) for leaf in leaves]
        self.graph = nnx_state.Objects(
            {i: leaves[i] for i, it in enumerate(slots) if it is _NNX_NODE}
        )
        in_nodes, inner = jax.tree.flatten(self.graph.as_pytree(), is_quantized)
        self.leaves, slots = leaves + in_nodes, slots + list(map(_slot, in_nodes))
        self.arrays = [
            leaf if slot is _ARRAY or not is_quantized(leaf) else without_float6_constant(leaf)
            for leaf, slot in zip(self.leaves, slots, strict=True)
            if slot is _ARRAY or slot is _ORIGINAL
        ]
        #: The function, or else the model's class, with which the call's traces are to be freed.
        self.owner: Any = type(fn)
        if slots and (inspect.isfunction(slots[0]) or _wraps_a_function(slots[0])):
            self.owner, slots[0] = slots[0], _Weak(slots[0])
        self.skeleton = Skeleton(slots, (outer, inner))

    def _is_leaf(self, node: Any) -> bool:
        role = _role(type(node))
        if role == "model":
            self._fields.append(object.__getattribute__(node, "__dict__"))
        return role in ("quantized", "nnx")

    def key(self) -> Hashable:
        """It raises `MayChange` if no cache can tell when the function would do something else."""
        slots = [it if it is _ARRAY else cache_key(it) for it in self.skeleton.slots]
        # A pytree's structure holds its settings, but would not notice a change inside one.
        held = [it for fields in self._fields for it in fields.values()] + self.graph.settings()
        others = [it for it in held if type(it) not in SIMPLE_TYPES and _role(type(it)) == "other"]
        settings = [cache_key(it) for it in others if not is_traceable(it)]
        return self.skeleton.structures, *slots, *settings


def _role_of(kind: type) -> Literal["array", "quantized", "nnx", "model", "container", "other"]:
    if issubclass(kind, jax.Array):
        return "array"
    if issubclass(kind, Quantized):
        return "quantized"
    if issubclass(kind, nnx_state.node_types()):
        return "nnx"
    if jax.tree_util.is_tree_node(kind):
        return "model" if kind.__dictoffset__ else "container"
    return "other"


_role: Callable[[type], str] = functools.lru_cache(1024)(_role_of)


def _slot(leaf: Any) -> Any:
    if _role(type(leaf)) == "nnx":
        return _NNX_NODE
    if not is_traceable(leaf):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic):
        return _ARRAY if jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype else _ORIGINAL
    return _ARRAY if isinstance(leaf, jax.Array) else _ORIGINAL


def _wraps_a_function(leaf: Any) -> bool:
    return hasattr(leaf, "__wrapped__") and isinstance(leaf, Hashable)
