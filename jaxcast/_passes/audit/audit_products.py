"""`audit_products`: how much a recipe would change each layer, and how large its inputs are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast import _jax
from jaxcast._cast.astype import astype
from jaxcast._interp.arguments import Arguments
from jaxcast._interp.choosing import check_function
from jaxcast._interp.driver import Driver, Input
from jaxcast._interp.measuring import measured
from jaxcast._interp.models import checked_argnums
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._interp.sites import Site
from jaxcast._interp.values import Static
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind
from jaxcast._matmul.layer import under_recipe
from jaxcast._passes.audit.audit import check_outermost
from jaxcast._passes.audit.product_report import ProductEntry, ProductReport
from jaxcast._passes.layers import Choice, LayerFinder
from jaxcast._passes.recipes import Recipes, checked_recipes
from jaxcast._passes.weights import product_of

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def audit_products(
    fn: Callable[_Args, _Result], recipe: Recipes, /, *, argnums: int | Sequence[int] | None = None
) -> Callable[_Args, tuple[_Result, ProductReport]]:
    """Wraps `fn` to run unchanged, and to report on each product that `simulate` would change.

    An entry has `source`, `scope` and `weight`; `amax`, the largest finite magnitude among the
    product's activations; and `error`, the RMS change that the recipe makes to this product alone,
    over the RMS of its result. Inside a `scan`, the last two have an element for each iteration.

    Args:
        fn: A function or a model.
        recipe: As for `simulate`.
        argnums: As for `simulate`.

    Returns:
        A function of the same arguments, which gives `fn`'s result and the entries, worst first.

    >>> model = lambda params, x: x @ params["exact"] + x @ params["rough"]
    >>> params = {"exact": jnp.ones((2, 1)), "rough": jnp.full((2, 1), 0.3)}
    >>> _, report = jaxcast.audit_products(model, "mxfp8")(params, jnp.full((1, 2), 4.0))
    >>> [(entry.weight, entry.amax, round(entry.error, 3)) for entry in report]
    [("['rough']", 4.0, 0.042), ("['exact']", 4.0, 0.0)]
    """
    check_function("audit_products", fn)
    driver = Driver(_Compare, (checked_recipes(recipe),), checked_argnums(argnums))

    @functools.wraps(fn, updated=())
    def audited(*args: _Args.args, **kwargs: _Args.kwargs) -> tuple[_Result, ProductReport]:
        check_outermost("audit_products", (args, kwargs))
        result, (sites, sizes) = driver.run(Arguments(fn, args, kwargs))
        check_outermost("audit_products", sizes)
        return result, ProductReport(map(_entry, sites.value, jax.device_get(sizes)))

    return audited


class _Sizes(NamedTuple):
    """Of one product, with an axis for each `scan` around it."""

    amax: Array
    #: The Euclidean norms of the recipe's change, and of the result.
    change: Array
    result: Array

    def plus(self, other: _Sizes) -> _Sizes:
        norms = map(jnp.hypot, self[1:], other[1:])
        return _Sizes(jnp.maximum(self.amax, other.amax), *norms)


class _Tally(NamedTuple):
    #: The iteration of the `scan` at each depth.
    iteration: Array
    sizes: list[_Sizes]


def _entry(site: Site, sizes: _Sizes) -> ProductEntry:
    with np.errstate(divide="ignore", invalid="ignore"):
        error = np.where(sizes.change == 0, np.float32(0), sizes.change / sizes.result)
    numbers = (x if x.ndim else float(x) for x in (np.asarray(sizes.amax), error))
    return ProductEntry(site.source, site.scope, site.weight, *numbers)


def _scan_lengths(node: Node) -> tuple[int, ...]:
    return tuple(it.params["length"] for it in node.enclosing() if it.kind is Kind.SCAN)


class _Compare(Pass):
    is_differentiable = False
    counts_iterations = True

    def __init__(self, inputs: list[Input], recipes: Recipes) -> None:
        self._finder = LayerFinder("audit_products", inputs, recipes, None)
        self._choices: dict[Node, Choice] = {}

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        self._choices = self._finder.find(body, outer)
        self._rows = {node: row for row, node in enumerate(self._choices)}
        return set(self._choices)

    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        shapes = list(map(_scan_lengths, self._choices))
        sizes = [_Sizes(*jnp.zeros((3, *shape), np.float32)) for shape in shapes]
        depth = max(map(len, shapes), default=0)
        return constants, inputs, _Tally(jnp.zeros(depth, np.int32), sizes)

    def at_iteration(self, node: Node, index: Array | None, state: _Tally) -> _Tally:
        if index is None:
            return state
        return state._replace(iteration=state.iteration.at[len(_scan_lengths(node))].set(index))

    def rewrite(self, node: Node, operands: list[Any], state: _Tally) -> tuple[list[Any], Any]:
        (recipe, weight, _), operation = self._choices[node], product_of(node)
        assert operation is not None
        (result,) = node.bind(operands)
        rounded = under_recipe(operation, recipe, operands, weight=weight, key=None)
        new = measured(_sizes_of, operands[1 - weight], rounded, result)

        sizes, row = list(state.sizes), self._rows[node]
        here = tuple(state.iteration[depth] for depth in range(sizes[row].amax.ndim))
        total = _Sizes(*(x[here] for x in sizes[row])).plus(new)
        if here:  # `at[()]` makes an empty array, on which jax 0.11.2 crashes inside `shard_map`
            total = jax.tree.map(lambda x, update: x.at[here].set(update), sizes[row], total)
        sizes[row] = total
        return [result], state._replace(sizes=sizes)

    def fork(self, state: _Tally, axes: tuple[Any, ...]) -> _Tally:
        fresh = state._replace(sizes=jax.tree.map(jnp.zeros_like, state.sizes))
        return jax.tree.map(functools.partial(_jax.varying_over, axes), fresh)

    def join(self, state: _Tally, shards: _Tally) -> _Tally:
        def joined(old: _Sizes, new: _Sizes) -> _Sizes:
            return old.plus(_Sizes(new.amax.max(0), _norm(new.change, 0), _norm(new.result, 0)))

        return state._replace(sizes=list(map(joined, state.sizes, shards.sizes)))

    def finish(self, results: list[Any], state: _Tally) -> Any:
        return Static([choice.site for choice in self._choices.values()]), state.sizes


def _sizes_of(activations: Array, rounded: Array, result: Array) -> _Sizes:
    x, rounded, result = (astype(it, np.float32) for it in (activations, rounded, result))
    amax = jnp.abs(x).max(initial=0, where=jnp.isfinite(x))
    return _Sizes(amax, _norm(rounded - result), _norm(result))


def _norm(x: Array, axis: int | None = None) -> Array:
    """Scaled first, because the squares might leave float32's range."""
    largest = jnp.abs(x).max(axis, initial=np.finfo(np.float32).tiny)
    return largest * jnp.sqrt(jnp.square(x / largest).sum(axis))
