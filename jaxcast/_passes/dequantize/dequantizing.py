"""`dequantizing`: running a function that was written for arrays on `Quantized` weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxcast._cast.operands import is_real_float
from jaxcast._interp.choosing import check_function, is_logging, log_product, warn
from jaxcast._interp.driver import Driver, Input
from jaxcast._interp.rewriter.passes import as_array, as_arrays
from jaxcast._interp.sites import Site, site_of, source_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import PAIRWISE, Kind
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.layer import under_recipe
from jaxcast._matmul.operations import Operation, operation_of
from jaxcast._passes.dequantize.untouched import Untouched
from jaxcast._passes.dequantize.view import View
from jaxcast._passes.dequantize.view_moves import kept_narrow
from jaxcast._passes.recipes import (
    RecipePass,
    Recipes,
    backward_product_error,
    checked_recipes,
    key_for_recipes,
    recipe_at,
)
from jaxcast._passes.weights import Weights, is_own_product, product_of
from jaxcast._scaled.quantized import Quantized

_Result = TypeVar("_Result")


def dequantizing(
    fn: Callable[..., _Result], /, *, recipe: Recipes | None = None, key: ArrayLike | None = None
) -> Callable[..., _Result]:
    """Runs a function that was written for arrays on `Quantized` arguments.

    The result is that of `fn` on `tree.dequantize` of them, up to the rounding of sums. But each
    stays narrow until a product takes it, or some other operation needs its values.

    Args:
        fn: A pure function. Its `Quantized` arguments have no gradient, and the others do.
            It may hold `Quantized` weights itself, if it is a pytree or a `functools.partial`.
        recipe: For the other operand of each product with a `Quantized`, as for `simulate`.
        key: For a recipe with stochastic gradients.

    Returns:
        A function with the results of `fn`. A `Quantized` that `fn` returns untouched comes back
        as it was. It compiles as one under `jax.jit` does.

    >>> layer = lambda params, x: x @ params["w"] + params["b"]
    >>> params = {"w": jnp.full((32, 2), 0.5), "b": jnp.ones(2)}
    >>> small = jaxcast.tree.quantize(params, "mxfp4", axis=-2)
    >>> jaxcast.dequantizing(layer)(small, jnp.ones(32))
    Array([17., 17.], dtype=float32)
    """
    check_function("dequantizing", fn)
    recipes = None if recipe is None else checked_recipes(recipe)
    driver = Driver(_Dequantize, (recipes,), takes_quantized=True, explain=_explain)
    return driver.around(fn, key_for_recipes(recipes, key))


def _explain(error: Exception) -> None:
    if isinstance(error, TypeError | AttributeError) and "Quantized" in str(error):
        error.add_note(
            "Under dequantizing, a function gets each Quantized argument as an array, and should "
            "use it as one. If it closes over Quantized weights, pass them as an argument instead."
        )


class _Dequantize(RecipePass):
    """It plans nothing: the rewriter brings it each node that has a `View` as an operand."""

    def __init__(self, inputs: list[Input], recipes: Recipes | None) -> None:
        self._recipes = recipes
        self._weights = Weights(
            [(it.path or it.place) if it.is_quantized else None for it in inputs]
        )
        #: The products that a recipe should reach, and has not yet.
        self._awaited: dict[Node, None] = {}
        #: What became of each product, for the log.
        self._outcomes: dict[Node, str] = {}

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        if outer is None:
            self._program = body
        if self._recipes is not None or is_logging():
            self._weights.follow(body, outer)
        if outer is None and is_logging():
            self._outcomes = {it: self._why_left(it) for it in body.walk() if product_of(it)}
        if outer is None and self._recipes is not None:
            self._awaited = dict.fromkeys(filter(self._should_have_a_recipe, body.walk()))
            if not self._awaited:
                warn("dequantizing applies its recipe nowhere: no product takes a Quantized.")
        return set()

    def _site(self, node: Node) -> Site:
        marks = self._weights.operands.get(node, [])
        weights = [mark for mark in marks if mark.is_weight] or marks
        return site_of(node, ", ".join(mark.text for mark in weights if mark.is_from_weights))

    def _why_left(self, node: Node) -> str:
        if self._site(node).weight:
            return "left, since its weight has to be dequantized before it gets there"
        return "left, since neither operand is a Quantized"

    def _should_have_a_recipe(self, node: Node) -> bool:
        is_closed = node.kind is Kind.OPAQUE or (
            node.kind is Kind.SEALED and any(map(product_of, node.walk()))
        )
        if not (is_closed or product_of(node) or is_own_product(node)):
            return False
        site = self._site(node)
        return bool(site.weight) and recipe_at(self._recipes, site) is not None

    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        marks = [x if isinstance(x, Quantized) else None for x in inputs]
        self._returned = Untouched().through(self._program, marks)
        inputs = [View.of(lax.stop_gradient(x)) if isinstance(x, Quantized) else x for x in inputs]
        return super().start(constants, inputs, extra)

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        if not node.is_own and product_of(node) and (found := _frozen_product(node, operands)):
            return self._multiply(node, *found, state)
        return kept_narrow(node, operands) or node.bind(_widened_late(node, operands)), state

    def _multiply(
        self, node: Node, operation: Operation, operands: list[Any], side: int, state: Any
    ) -> tuple[list[Any], Any]:
        recipe = None if self._recipes is None else recipe_at(self._recipes, self._site(node))
        if recipe is not None and node.is_backward:
            raise backward_product_error("dequantizing", node, "recipe=recipe")
        self._awaited.pop(node, None)
        self._outcomes[node] = "takes its Quantized narrow" + (
            f", under {recipe}" if recipe else ""
        )
        key, state = self.key_for(recipe, [operands[1 - side], operands[side].stack.data], state)
        return [under_recipe(operation, recipe, operands, weight=side, key=key)], state

    def deliver(self, results: list[Any]) -> list[Any]:
        return [q or it for q, it in zip(self._returned, results, strict=True)]

    def finish(self, results: list[Any], state: Any) -> None:
        for node, outcome in self._outcomes.items() if is_logging() else ():
            log_product("dequantizing", node, outcome, self._site(node).weight)
        for source in dict.fromkeys(map(source_of, self._awaited)):
            warn(
                f"dequantizing does not apply its recipe at {source}: the weight has to be "
                "dequantized before it gets there. To accept that, give a recipe function that "
                "returns None for this site."
            )


def _frozen_product(node: Node, operands: list[Any]) -> tuple[Operation, list[Any], int] | None:
    """The operation, its operands of which one is `Frozen`, and that one's place."""
    views = [side for side in (1, 0) if isinstance(operands[side], View)]
    sides = [side for side in views if not operands[side].is_lookup] or views
    if not all(is_real_float(aval.dtype) for aval in node.operand_types[:2]):
        return None
    side, view = sides[0], operands[sides[0]]
    if side == 0 and view.is_lookup:
        return None
    view = view.with_index_in_order()
    params = _params_through(node, view, side)
    if params is None:
        params, view = node.params, view.holding(view.copied())
    operation = operation_of(node.name, params)
    if view is None or operation is None:
        return None
    q = dataclasses.replace(view.whole, dtype=node.operand_types[side].dtype)
    roundings = view.roundings(node.result_types[0].dtype)
    frozen = Frozen(q, view.index, roundings, max(view.indexed, 1), view.missing)
    return operation, [frozen if i == side else as_array(x) for i, x in enumerate(operands)], side


def _params_through(node: Node, view: View, side: int) -> dict[str, Any] | None:
    """A product's arguments for what a view shows, or None if it needs a copy of the view."""
    shown = tuple(range(len(view.shown_shape)))
    if view.index_shape and node.name != "dot_general":
        return None
    if view.axes == shown:
        return node.params
    if set(view.axes) != set(shown):
        return None
    if node.name == "dot_general":
        numbers = _numbers_through(node.params["dimension_numbers"], view, side)
        return numbers and node.params | {"dimension_numbers": numbers}
    ragged = node.params.get("ragged_dot_dimension_numbers")
    if ragged is None or side == 0 or list(ragged.rhs_group_dimensions) != [0] or view.axes[0]:
        return None
    if numbers := _numbers_through(ragged.dot_dimension_numbers, view, side):
        ragged = lax.RaggedDotDimensionNumbers(numbers, ragged.lhs_ragged_dimensions, [0])
    return numbers and node.params | {"ragged_dot_dimension_numbers": ragged}


def _numbers_through(numbers: Any, view: View, side: int) -> Any:
    """A dot's dimension numbers for what a transposed view shows, if its result stays the same."""
    summed, batch = (list(pair) for pair in numbers)
    free = [axis for i, axis in enumerate(view.axes) if i not in (*summed[side], *batch[side])]
    if free != sorted(free):  # type: ignore[type-var]
        return None
    for pair in (summed, batch):
        pair[side] = tuple(view.axes[i] for i in pair[side])
    return tuple(summed), tuple(batch)


def _widened_late(node: Node, operands: list[Any]) -> list[Any]:
    """The barrier stops XLA from dequantizing before the other operands are ready."""
    ready = [i for i, x in enumerate(operands) if isinstance(x, View) or _is_large(x)]
    if node.name not in PAIRWISE and not all(isinstance(operands[i], View) for i in ready):
        held = lax.optimization_barrier({i: operands[i] for i in ready})
        operands = [held.get(i, x) for i, x in enumerate(operands)]
    return as_arrays(operands)


def _is_large(x: Any) -> bool:
    return not isinstance(x, jax.Ref) and x.ndim > 1
