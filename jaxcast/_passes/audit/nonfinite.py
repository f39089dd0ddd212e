"""The pass of `audit` that finds where the result's first NaN or infinity came from.

Each float array carries a second one, which says whom to blame for each element that is not finite.
An element that is masked out takes its blame with it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._interp.choosing import sealed_around
from jaxcast._interp.driver import Input
from jaxcast._interp.measuring import is_inexact_type, widened
from jaxcast._interp.rewriter.passes import Carried, Pass, as_arrays
from jaxcast._interp.sites import site_of
from jaxcast._interp.values import Static
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import ELEMENTWISE, REDUCTIONS, Kind, moved_operands
from jaxcast._passes.audit.report import Origin

# A blame is an int32, and the least is the one to report. An operation's is below _ARGUMENT: the
# loop iterations so far, times the number of nodes, plus its node's number. A constant's is
# _CONSTANT plus the number of the node that reads it.
_ARGUMENT = 2**30
_CONSTANT = _ARGUMENT + 1
_NOBODY = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Blamed(Carried):
    values: Array
    blame: Array

    def array(self) -> Array:
        return self.values

    def row(self, index: Array) -> _Blamed:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), self)


class _Trail(NamedTuple):
    iterations: Array
    #: The least blame of what went where no blame can follow: into a Ref, or into integer bits.
    hidden: Array


class Found(NamedTuple):
    blame: Array
    #: The `Origin` of each node, by its number.
    origins: Static

    def origin(self) -> Origin:
        blame, origins = int(self.blame), self.origins.value
        if blame < _ARGUMENT:
            return origins[blame % len(origins)]
        if blame == _ARGUMENT:
            return Origin("<the arguments>", "", "argument")
        if blame < _NOBODY:
            return dataclasses.replace(origins[blame - _CONSTANT], operation="constant")
        return Origin("<unknown>", "", "constant")


class Finder(Pass):
    is_differentiable = False
    counts_iterations = True

    def __init__(self, _: list[Input]) -> None:
        self._numbers: dict[Node, int] = {}

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        nodes = [node for node in body.walk() if not sealed_around(node)]
        self._numbers = {node: number for number, node in enumerate(nodes)}
        whole = (Kind.SIMPLE, Kind.SEALED, Kind.OPAQUE)
        operations = (node for node in nodes if node.is_own or node.kind in whole)
        return {node for node in operations if any(map(is_inexact_type, node.result_types))}

    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        """`extra` is what the function's Refs held. Only the run that counts may change them."""
        copies = map(jax.new_ref, extra)
        constants = [next(copies) if isinstance(x, jax.Ref) else x for x in constants]
        inputs = [next(copies) if isinstance(x, jax.Ref) else x for x in inputs]
        inputs = [_blamed_on(_ARGUMENT, x) for x in inputs]
        return constants, inputs, _Trail(jnp.int32(0), jnp.int32(_NOBODY))

    def carry(self, value: Any, node: Node) -> Any:
        return _blamed_on(_CONSTANT + self._numbers[node], value)

    def at_iteration(self, node: Node, index: Array | None, state: _Trail) -> _Trail:
        most = _ARGUMENT // len(self._numbers) - 1
        return state._replace(iterations=jnp.minimum(state.iterations + 1, most))

    def rewrite(self, node: Node, operands: list[Any], state: _Trail) -> tuple[list[Any], Any]:
        results = node.bind(as_arrays(operands))
        operands = [self.carry(operand, node) for operand in operands]
        floats = [operand for operand in operands if isinstance(operand, _Blamed)]
        if _only_moves(node):
            return list(map(_Blamed, results, _moved_blames(node, operands))), state

        hides = node.name == "bitcast_convert_type" or any(map(_is_out_of_sight, _types(node)))
        if hides:
            state = state._replace(hidden=_least([state.hidden, *_overall(floats)]))
        own = state.iterations * len(self._numbers) + self._numbers[node]

        def with_blame(result: Any) -> Any:
            if not _can_carry_blame(jax.typeof(result)):
                return result
            sources = _sources(node, floats)
            inherited = _least([blame for _, blame in sources])
            if hides:
                inherited = jnp.minimum(inherited, state.hidden)
            before = _worst([level for level, _ in sources])
            after = _level(result)
            inherited = jnp.minimum(inherited, _blameless(after))
            blame = jnp.where(after > before, jnp.minimum(inherited, own), inherited)
            return _Blamed(result, _typed_like(result, jnp.where(after > 0, blame, _NOBODY)))

        return list(map(with_blame, results)), state

    def fork(self, state: _Trail, axes: tuple[Any, ...]) -> _Trail:
        return state._replace(hidden=_jax.varying_over(axes, state.hidden))

    def join(self, state: _Trail, shards: _Trail) -> _Trail:
        return _Trail(shards.iterations.max(0), shards.hidden.min(0))

    def finish(self, results: list[Any], state: _Trail) -> Found:
        blames = [it.blame.min(initial=_NOBODY) for it in results if isinstance(it, _Blamed)]
        blame = _least(blames)
        origins = tuple(map(_origin, self._numbers))
        return Found(jnp.where(blame == _NOBODY, state.hidden, blame), Static(origins))


def _origin(node: Node) -> Origin:
    site = site_of(node)
    name = node.params["name"].lstrip("_") if node.name == "jit" else node.name
    return Origin(site.source, site.scope, name)


def _types(node: Node) -> list[Any]:
    return node.operand_types + node.result_types


def _can_carry_blame(aval: Any) -> bool:
    if not is_inexact_type(aval) or _jax.is_unreduced(aval):
        return False
    return not (aval.sharding.spec.reduced or aval.manual_axis_type.reduced)


def _is_out_of_sight(aval: Any) -> bool:
    return jaxprs.is_ref_type(aval) or (is_inexact_type(aval) and not _can_carry_blame(aval))


def _level(x: Array) -> Array:
    """2 for NaN, 1 for an infinity, and 0 for the rest."""
    x = widened(x)
    return jnp.where(jnp.isnan(x), np.int8(2), jnp.isinf(x))


def _blamed_on(blame: int, value: Any) -> Any:
    """Gives a blame to a value that has none yet."""
    if isinstance(value, _Blamed) or not _can_carry_blame(jax.typeof(value)):
        return value
    value = jnp.asarray(value)
    level = _level(value)
    return _Blamed(value, jnp.where(level > 0, np.int32(blame), _blameless(level)))


def _blameless(level: Array) -> Array:
    """Sharded as its array is. A `where` between two numbers may not be."""
    return lax.full_like(level, _NOBODY, np.int32)


def _least(blames: Sequence[Any]) -> Any:
    return functools.reduce(jnp.minimum, blames, jnp.int32(_NOBODY))


def _worst(levels: Sequence[Any]) -> Any:
    return functools.reduce(jnp.maximum, levels, jnp.int8(0))


def _typed_like(result: Array, blame: Array) -> Array:
    """Inside `shard_map`, the blame must differ among just the shards that its array does."""
    if extra := _jax.varying_axes(blame) - _jax.varying_axes(result):
        blame = lax.pmin(blame, tuple(sorted(extra, key=str)))
    return blame


def _only_moves(node: Node) -> bool:
    moved = moved_operands(node.eqn)
    if moved is None or jaxprs.high_primitive(node.eqn) is not None:
        return False
    is_filling = node.name == "gather" and node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    types = node.operand_types[moved] + node.result_types
    return not is_filling and all(map(_can_carry_blame, types))


def _moved_blames(node: Node, operands: list[Any]) -> list[Array]:
    """The blames go wherever the values do."""
    blames = [it.blame if isinstance(it, _Blamed) else it for it in operands]
    if node.name == "ppermute":  # A shard that is sent nothing gets zeros.
        return [_NOBODY - node.bind([_NOBODY - blames[0]])[0]]
    return node.bind(blames)


def _overall(floats: list[_Blamed]) -> list[Array]:
    return [it.blame.min(initial=_NOBODY) for it in floats]


def _sources(node: Node, floats: list[_Blamed]) -> list[tuple[Array, Array]]:
    """For each operand, the worst level and the least blame among what each result depends on."""
    pairs = [(_level(it.values), it.blame) for it in floats]
    if node.name in ELEMENTWISE:
        return pairs
    if node.name in REDUCTIONS:
        return [_folded(pair, node.params["axes"]) for pair in pairs]
    if node.name == "dot_general" and len(pairs) == 2 and node.params["out_sharding"] is None:
        return [_along_product(node, side, pair) for side, pair in enumerate(pairs)]
    return [_across_shards(node, _folded(pair, None)) for pair in pairs]


def _folded(pair: tuple[Array, Array], axes: Any) -> tuple[Array, Array]:
    level, blame = pair
    return level.max(axes, initial=0), blame.min(axes, initial=_NOBODY)


def _along_product(node: Node, side: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
    """Folds one operand over the summed axes, and lays the rest out as the result does."""
    summed, batch = (axes[side] for axes in node.params["dimension_numbers"])
    kept = [axis for axis in range(pair[0].ndim) if axis not in summed]
    free = [axis for axis in kept if axis not in batch]
    order = [kept.index(axis) for axis in (*batch, *free)]
    others = node.result_types[0].ndim - len(kept)
    first_new = len(kept) if side == 0 else len(batch)
    level, blame = (
        jnp.expand_dims(x.transpose(order), range(first_new, first_new + others))
        for x in _folded(pair, tuple(summed))
    )
    return level, blame


def _across_shards(node: Node, pair: tuple[Array, Array]) -> tuple[Array, Array]:
    """A collective's result also depends on what the other shards hold."""
    named = jax.tree.leaves([node.params.get("axes"), node.params.get("axis_name")])
    manual = jax.sharding.get_abstract_mesh().manual_axes
    axes = tuple(name for name in named if name in manual)
    return (lax.pmax(pair[0], axes), lax.pmin(pair[1], axes)) if axes else pair
