"""A call, taken apart into the arrays to trace and a layout of all the rest."""

from __future__ import annotations

import enum
import inspect
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcast._interp import models, nnx_state
from jaxcast._interp.values import SIMPLE_TYPES, cache_key, is_quantized, is_traceable
from jaxcast._scaled.quantized import Quantized, without_float6_constant


class _Slot(enum.Enum):
    """What stands in a layout for a leaf that it does not hold."""

    ARRAY = enum.auto()
    #: An array that tracing would alter. If the function returns it, the caller gets the original.
    ORIGINAL = enum.auto()
    NNX_NODE = enum.auto()


class _Weak(weakref.ref[Any]):
    """The function that owns a cache must not be kept alive by that cache."""


class Layout(NamedTuple):
    """A call without its arrays."""

    leaves: list[Any]
    #: That of `(fn, args, kwargs)` down to the NNX objects, and that of those objects.
    structures: tuple[Any, Any]

    def filled(self, arrays: list[Any]) -> tuple[Any, nnx_state.Graph, dict[int, int]]:
        """`(fn, args, kwargs)`, its NNX objects, and by `id` the places of what it may return."""
        given, (outer, inner) = iter(arrays), self.structures
        leaves = [_filled(leaf, given) for leaf in self.leaves]
        graph = nnx_state.Graph.from_pytree(inner.unflatten(leaves[outer.num_leaves :]))
        leaves = [graph.nodes.get(i, leaf) for i, leaf in enumerate(leaves)]
        places = {id(x): i for i, x in enumerate(leaves) if self.leaves[i] is not _Slot.ARRAY}
        return outer.unflatten(leaves[: outer.num_leaves]), graph, places


def _filled(leaf: Any, arrays: Iterator[Any]) -> Any:
    if leaf is _Slot.ARRAY or leaf is _Slot.ORIGINAL:
        return next(arrays)
    return leaf() if isinstance(leaf, _Weak) else leaf


class Arguments:
    """The function and the arguments of one call, as they are now."""

    def __init__(self, fn: Any, args: Any, kwargs: Any) -> None:
        node_types, objects = nnx_state.node_types(), []
        whole = (Quantized, *node_types)

        def is_leaf(node: Any) -> bool:
            objects.append(node)
            return isinstance(node, whole)

        leaves, outer = jax.tree.flatten((models.as_pytree(fn), args, kwargs), is_leaf)
        nodes = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, node_types)}
        self.graph = nnx_state.Graph(nodes)
        in_nodes, inner = jax.tree.flatten(self.graph.as_pytree(), is_quantized)
        self.leaves, self._structures = leaves + in_nodes, (outer, inner)
        self._slots = [
            _Slot.NNX_NODE if i in nodes else _slot(x) for i, x in enumerate(self.leaves)
        ]
        self._holders = [it for it in objects if type(it) not in _PLAIN and _is_holder(it, whole)]

        pairs = zip(self.leaves, self._slots, strict=True)
        traced = (x for x, slot in pairs if slot is _Slot.ARRAY or slot is _Slot.ORIGINAL)
        self.arrays = [without_float6_constant(x) if is_quantized(x) else x for x in traced]

        #: The function, or else the model's class, with which the call's traces are to be freed.
        self.owner = type(fn)
        if leaves and (inspect.isfunction(leaves[0]) or _wraps_a_function(self._slots[0])):
            self.owner, self._slots[0] = leaves[0], _Weak(leaves[0])

    def key(self) -> Hashable:
        """It raises `MayChange` if no cache can tell when the function would do something else."""
        leaves = [it if type(it) in (_Slot, _Weak) else cache_key(it) for it in self._slots]
        # A pytree's structure holds its settings, but would not notice a change inside one.
        attributes = (value for holder in self._holders for value in vars(holder).values())
        settings = [*filter(_is_setting, attributes), *self.graph.settings()]
        inside = (cache_key(it) for it in settings if type(it) not in SIMPLE_TYPES)
        return self._structures, *leaves, *inside

    def layout(self) -> Layout:
        return Layout(self._slots, self._structures)


_PLAIN = SIMPLE_TYPES | {dict, list, tuple, float}


def _slot(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return _Slot.ARRAY
    if not is_traceable(leaf):
        return leaf
    is_numpy = isinstance(leaf, np.ndarray | np.generic)
    is_unaltered = is_numpy and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
    return _Slot.ARRAY if is_unaltered else _Slot.ORIGINAL


def _wraps_a_function(leaf: Any) -> bool:
    return hasattr(leaf, "__wrapped__") and isinstance(leaf, Hashable)


def _is_holder(node: Any, whole: tuple[type, ...]) -> bool:
    is_container = jax.tree_util.is_tree_node(type(node)) and not isinstance(node, whole)
    return is_container and hasattr(node, "__dict__")


def _is_setting(value: Any) -> bool:
    kind = type(value)
    return kind not in _PLAIN and not (jax.tree_util.is_tree_node(kind) or is_traceable(value))
