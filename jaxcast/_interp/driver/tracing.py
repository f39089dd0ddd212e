"""Tracing a function as seldom as `jax.jit` would, on arguments of any kind."""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax

from jaxcast import _jax
from jaxcast._interp.driver.leaves import Role, Static, cache_key, contents_of, role_of
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.flow import Flow
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind
from jaxcast._scaled.quantized import Quantized

#: How many sets of untraced arguments keep their traces.
_MOST_VARIANTS = 32


@dataclasses.dataclass(eq=False)
class Trace:
    """The jaxpr of one kind of call, and how to make its outputs into the function's result."""

    jaxpr: Any
    #: For each input, its place among the call's leaves.
    places: list[int]
    #: The result. Its untraced leaves are `Static`, and the arguments among them are `_Given`.
    layout: Any
    #: The compiled passes over it, which the driver keeps here.
    programs: dict[Any, Any] = dataclasses.field(default_factory=dict)
    needs_checking: bool = True

    def result(self, outputs: list[Any], leaves: list[Any]) -> Any:
        parts, structure = jax.tree.unflatten(self.layout, outputs)
        values = [part.value if isinstance(part, Static) else part for part in parts]
        values = [leaves[value.place] if isinstance(value, _Given) else value for value in values]
        return jax.tree.unflatten(structure.value, values)


@dataclasses.dataclass
class _Given:
    """Stands for an argument, other than an array, that the function gives back untouched."""

    place: int


class _Variant:
    """The function with its untraced arguments filled in. JAX keeps its traces, by type."""

    def __init__(self, fn: Callable[..., Any], call: Call, places: list[int]) -> None:
        traced, structure, roles = set(places), call.structure, call.roles
        fixed = {i: leaf for i, leaf in enumerate(call.leaves) if i not in traced}

        def on_arrays(*arrays: Any) -> Any:
            leaves = fixed | dict(zip(places, arrays, strict=True))
            given = {id(leaves[i]): i for i in places if roles[i] is not Role.ARRAY}
            args, kwargs = jax.tree.unflatten(structure, [leaves[i] for i in range(len(leaves))])
            results, layout = jax.tree.flatten(fn(*args, **kwargs))
            results = [_Given(given[id(x)]) if id(x) in given else x for x in results]
            return [x if role_of(x) is Role.ARRAY else Static(x) for x in results], Static(layout)

        self._on_arrays, self._places, self._make_jaxpr = (
            on_arrays,
            places,
            jax.make_jaxpr(on_arrays),
        )
        self._callables = [fn, *filter(callable, fixed.values())]
        self._contents: list[Any] = []
        self._traces: dict[Any, Trace] = {}

    def is_stale(self) -> bool:
        now = self._read_contents()
        return len(now) != len(self._contents) or any(map(operator.is_not, now, self._contents))

    def _read_contents(self) -> list[Any]:
        return [leaf for function in self._callables for leaf in contents_of(function)]

    def trace(self, leaves: list[Any]) -> Trace:
        arrays = [_stand_in(leaves[i]) for i in self._places]
        jaxpr = self._make_jaxpr(*arrays)
        if jaxpr in self._traces:
            return self._traces[jaxpr]
        _, shapes = jax.make_jaxpr(self._on_arrays, return_shape=True)(*arrays)
        trace = Trace(jaxpr, self._places, jax.tree.structure(shapes))
        self._contents = self._read_contents()
        if not _jax.is_traced(*jaxpr.consts):
            self._traces[jaxpr] = trace
        return trace


def _stand_in(leaf: Any) -> Any:
    return jaxprs.type_of(leaf.data, leaf.dtype) if isinstance(leaf, Quantized) else leaf


class Call:
    """The arguments of one call, as leaves."""

    def __init__(self, args: Any, kwargs: Any, is_leaf: Callable[[Any], bool] | None) -> None:
        self.leaves, self.structure = jax.tree.flatten((args, kwargs), is_leaf)
        self._first, self._is_leaf = args[:1], is_leaf
        self.roles = list(map(role_of, self.leaves))

    def places_of(self, role: Role) -> set[int]:
        return {i for i, it in enumerate(self.roles) if it is role}

    def paths_in_first_argument(self) -> dict[int, str]:
        """The key path of each of its leaves as text, by place."""
        paths = (path[1:] for path, _ in jax.tree.leaves_with_path(self._first, self._is_leaf))
        return {i: jax.tree_util.keystr(path) or "." for i, path in enumerate(paths)}

    def key(self, untraced: Collection[int]) -> Hashable | None:
        keys = tuple((i, cache_key(self.leaves[i])) for i in sorted(untraced))
        return None if any(key is None for _, key in keys) else (self.structure, keys)


@dataclasses.dataclass
class _Concrete:
    """Which numbers and wide arrays stay concrete, for calls of one structure."""

    #: Those whose values the function is known to need.
    needed: set[int] = dataclasses.field(default_factory=set)
    #: Those that it may need, with their keys. Finding out takes a trace, so it waits for a change.
    suspected: dict[int, Any] = dataclasses.field(default_factory=dict)

    @property
    def places(self) -> set[int]:
        return self.needed | self.suspected.keys()


class Tracer:
    """Keeps a function's traces. It holds on to none of the arrays that it is called with."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._variants: collections.OrderedDict[Any, _Variant] = collections.OrderedDict()
        self._concrete: dict[Any, _Concrete] = {}

    def trace(self, call: Call, weights: set[int]) -> Trace:
        """`weights` are the places of arrays that are traced whatever the function does."""
        is_transformed = _jax.is_traced(*jax.tree.leaves(call.leaves))
        concrete = self._concrete.setdefault(
            (call.structure, tuple(call.roles), is_transformed), _Concrete()
        )
        self._free_changed(call, concrete)
        trace = self._first_that_works(call, concrete, weights)
        if trace.needs_checking:
            needed = _read_as_values(call, trace, is_transformed) - weights
            trace.needs_checking = bool(needed)
            if needed:
                concrete.needed |= needed
                return self.trace(call, weights)
        return trace

    def _free_changed(self, call: Call, concrete: _Concrete) -> None:
        for place, key in list(concrete.suspected.items()):
            if key is None or key != cache_key(call.leaves[place]):
                del concrete.suspected[place]
                try:
                    self._attempt(call, concrete.places)
                except Exception:
                    concrete.needed.add(place)

    def _first_that_works(self, call: Call, concrete: _Concrete, weights: set[int]) -> Trace:
        """A function can fail in any way on a tracer where it expects a number."""
        errors = []
        for places in _ever_more_concrete(call, concrete.places, weights):
            try:
                trace = self._attempt(call, places)
            except Exception as error:
                errors.append(error)
                continue
            for place in places - concrete.places:
                concrete.suspected[place] = cache_key(call.leaves[place])
            return trace
        raise errors[-1]

    def _attempt(self, call: Call, concrete: set[int]) -> Trace:
        untraced = concrete | call.places_of(Role.STATIC)
        key = call.key(untraced)
        variant = self._variants.pop(key, None)
        if variant is None or variant.is_stale():
            places = [i for i in range(len(call.leaves)) if i not in untraced]
            variant = _Variant(self._fn, call, places)
        trace = variant.trace(call.leaves)
        if key is not None:
            self._variants[key] = variant
            if len(self._variants) > _MOST_VARIANTS:
                self._variants.popitem(last=False)
        return trace


def _ever_more_concrete(call: Call, places: set[int], weights: set[int]) -> Iterator[set[int]]:
    yield places
    numbers = call.places_of(Role.NUMBER)
    flags = {i for i in numbers if isinstance(call.leaves[i], bool)}
    for more in (flags, numbers, call.places_of(Role.WIDE_ARRAY) - weights):
        if more - places:
            places = places | more
            yield places


def _read_as_values(call: Call, trace: Trace, is_transformed: bool) -> set[int]:
    """The places of traced numbers and wide arrays that tracing harms without an error."""
    soft = {
        var: place
        for var, place in zip(trace.jaxpr.jaxpr.invars, trace.places, strict=True)
        if call.roles[place] is not Role.ARRAY
    }
    if not soft:
        return set()
    # jaxcast's own calls round the exact value, which tracing would have rounded once already.
    body = Body(trace.jaxpr)
    own = (node for node in body.nodes if node.is_own or node.name.startswith("jaxcast_"))
    read = {id(var) for node in own for var in node.eqn.invars}
    places = {place for var, place in soft.items() if id(var) in read}
    if is_transformed:  # With a traced bound, `fori_loop` has no reverse derivative.
        flow = _Scalars()
        flow.through(body, [frozenset([soft[v]] if v in soft else []) for v in body.jaxpr.invars])
        loops = (marks for node, marks in flow.operands.items() if node.kind is Kind.WHILE)
        reaching = {place for marks in loops for mark in marks for place in mark}
        places |= {place for place in reaching if type(call.leaves[place]) is int}
    return places


class _Scalars(Flow[frozenset[int]]):
    """Marks each scalar with the places of the arguments that it was computed from."""

    def constant(self, value: Any) -> frozenset[int]:
        return frozenset()

    def join(self, first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
        return first | second

    def results(self, node: Node, operands: list[frozenset[int]]) -> list[frozenset[int]]:
        every = frozenset[int]().union(*operands)
        scalars = (getattr(aval, "shape", None) == () for aval in node.result_types)
        return [every if is_scalar else frozenset() for is_scalar in scalars]
