"""The one way in which every pass is traced and run. `jax.jit` keeps the traces."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxcast._cast.astype import astype
from jaxcast._interp import models
from jaxcast._interp.arguments import Arguments, Skeleton
from jaxcast._interp.choosing import LOGGER, is_logging
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._interp.rewriter.program import rewrite
from jaxcast._interp.values import (
    MayChange,
    Static,
    cache_key,
    is_number,
    is_quantized,
    is_traceable,
)
from jaxcast._jax import jaxprs

#: A `jit` for each function, so that its traces are freed with it, as those of `jit(fn)` are.
_JITTED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Input(NamedTuple):
    """What a pass is told of one of the program's inputs."""

    #: Its key path as text, if it is one of the weights.
    path: str | None
    #: Its key path in the call as text, such as `args[1]['w']`.
    place: str
    is_quantized: bool


@dataclasses.dataclass(frozen=True)
class Driver:
    """Runs functions under one pass. Equal drivers share their traces.

    Args:
        make_pass: Gives the `Pass`, from a list of `Input` and then the `settings`.
        argnums: The arguments that hold the weights, if not the default ones.
        enter: Gives the array that the function sees, from the caller's and all the weights.
        takes_quantized: Whether the function sees each `Quantized` as a dense array.
        explain: May add a note to an error that the function raises.
    """

    make_pass: Callable[..., Pass]
    settings: tuple[Any, ...] = ()
    argnums: tuple[int, ...] | None = None
    enter: Callable[[Any, list[Any]], Any] | None = None
    takes_quantized: bool = False
    explain: Callable[[Exception], None] | None = None

    def around(self, fn: Callable[..., Any], key: Any = None) -> Callable[..., Any]:
        """`fn` under a pass that only changes it."""
        return models.under_pass(fn, self._result, key)

    def _result(self, fn: Any, key: Any, args: Any, kwargs: Any) -> Any:
        return self.run(Arguments(fn, args, kwargs), key)[0]

    def run(self, arguments: Arguments, extra: Any = None) -> tuple[Any, Any]:
        """The function's result, and what the pass found. `extra` is for `Pass.start`."""
        outputs, found = self.computed(arguments, extra)
        return outputs.delivered(arguments), found

    def computed(self, arguments: Arguments, extra: Any = None) -> tuple[_Outputs, Any]:
        """The first half of `run`, for a caller who needs the program's own list of results."""
        try:
            key: Hashable = arguments.key(), cache_key(self), is_logging()
            jitted = _JITTED.get(arguments.owner) or _JITTED.setdefault(arguments.owner, _new_jit())
        except MayChange as kind:
            LOGGER.info("The function is traced at every call, because a %s may change.", kind)
            key, jitted = None, _new_jit()
        return jitted(_StaticCall(key, self, arguments.skeleton), arguments.arrays, extra)

    def transformed(self, function: Any, arrays: list[Any], extra: Any) -> tuple[list[Any], Any]:
        """Traces `function`, which takes a list like `arrays`, and runs it under the pass."""
        is_dense = is_quantized if self.takes_quantized else None
        values, structure = jax.tree.flatten(arrays, is_dense)
        types = [jaxprs.type_of(x.data, x.dtype) if is_quantized(x) else x for x in values]
        jaxpr = jax.make_jaxpr(lambda *xs: function(jax.tree.unflatten(structure, xs)))(*types)
        pairs = zip(function.paths, values, strict=True)
        inputs = [Input(path, place, is_quantized(x)) for (path, place), x in pairs]
        return rewrite(self.make_pass(inputs, *self.settings), jaxpr, values, extra)


@dataclasses.dataclass(frozen=True)
class _StaticCall:
    """The static argument of a `jit`. Two are equal if one trace serves both."""

    key: Hashable
    driver: Driver = dataclasses.field(compare=False)
    skeleton: Skeleton = dataclasses.field(compare=False)


class _Outputs(NamedTuple):
    arrays: list[Any]
    structure: Static

    def delivered(self, arguments: Arguments) -> Any:
        """Changes the call's NNX objects as the function did, and gives its result."""
        parts, structure, changes = self.structure.value.unflatten(self.arrays)
        arguments.graph.apply(changes)
        parts = [_delivered(part, arguments.leaves) for part in parts]
        return structure.value.unflatten(parts)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Returned:
    """Stands for a leaf of the call that the function gives back untouched."""

    place: int


def _delivered(part: Any, leaves: list[Any]) -> Any:
    if isinstance(part, _Returned):
        return leaves[part.place]
    return part.value if isinstance(part, Static) else part


def _new_jit() -> Any:
    def jaxcast_pass(call: _StaticCall, arrays: list[Any], extra: Any) -> Any:
        function = _Function(call.driver, call.skeleton)
        results, found = call.driver.transformed(function, arrays, extra)
        return _Outputs(results, Static(function.structure)), found

    return jax.jit(jaxcast_pass, static_argnums=0)


class _Function:
    """The user's function, from a list of arrays to another. It notes what tracing finds out."""

    def __init__(self, driver: Driver, skeleton: Skeleton) -> None:
        self._driver, self._skeleton = driver, skeleton
        #: By `id`, each array that `enter` made, and the one that it was made from.
        self._originals: dict[int, Any] = {}

    def __call__(self, arrays: list[Any]) -> list[Any]:
        (fn, args, kwargs), graph, returnable = self._skeleton.filled(arrays)
        weights = models.weight_paths(fn, args, self._driver.argnums)
        places = models.places_in_call(fn, args, kwargs)
        self.paths = [(weights.get(id(x)), places.get(id(x), "?")) for x in jax.tree.leaves(arrays)]
        if enter := self._driver.enter:
            held = [x for x in arrays if id(x) in weights]
            seen = [enter(x, held) if isinstance(x, jax.Array) else x for x in arrays]
            self._originals = {id(x): old for x, old in zip(seen, arrays, strict=True)}
            (fn, args, kwargs), graph, returnable = self._skeleton.filled(seen)
        try:
            result = fn(*args, **kwargs)
        except Exception as error:
            if self._driver.explain:
                self._driver.explain(error)
            raise
        leaves, structure = jax.tree.flatten(result, lambda node: id(node) in returnable)
        parts = [self._leaving(leaf, returnable) for leaf in leaves]
        outputs = parts, Static(structure), graph.changes(self._stored_like)
        leaves, self.structure = jax.tree.flatten(outputs)
        self._originals = {}  # These tracers must not outlive their trace.
        return leaves

    def _leaving(self, leaf: Any, returnable: dict[int, int]) -> Any:
        if id(leaf) in returnable:
            return _Returned(returnable[id(leaf)])
        if is_traceable(leaf) or is_number(leaf):
            return self._originals.get(id(leaf), leaf)
        return Static(leaf)

    def _stored_like(self, new: Any, old: Any) -> Any:
        """A variable that `enter` gave another dtype keeps its own."""
        original = self._originals.get(id(old), old)
        return new if original is old else astype(new, original.dtype)
