"""`simulate`: applying a recipe to each product with a weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from jax.typing import ArrayLike

from jaxcast._interp.choosing import Where, check_function
from jaxcast._interp.driver import Driver, Input
from jaxcast._interp.models import checked_argnums
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._matmul.layer import under_recipe
from jaxcast._passes.layers import Choice, LayerFinder
from jaxcast._passes.recipes import (
    RecipePass,
    Recipes,
    checked_recipes,
    key_for_recipes,
)
from jaxcast._passes.weights import product_of

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def simulate(
    fn: Callable[_Args, _Result],
    recipe: Recipes,
    /,
    *,
    key: ArrayLike | None = None,
    where: Where | None = None,
    argnums: int | Sequence[int] | None = None,
) -> Callable[_Args, _Result]:
    """Applies a recipe to each dot, convolution and ragged dot in `fn` that has exactly one weight.

    A weight stays one after anything that only casts, moves, repeats or pads it, or joins it to
    other weights. Give the forward function, and differentiate the result.

    Args:
        fn: A function or a model.
        recipe: As for `dot_general`; or a function from a `Site` to a recipe, or to None.
        key: For stochastic gradients. Each product and loop iteration has its own bits from it, so
            call `simulate` inside the step, with that step's key.
        where: A function of a `Site`, which picks the products to change.
        argnums: The positional arguments that hold the weights. By default the weights are those
            of `fn` itself, if it is a model that holds any, and else its first argument.

    Returns:
        A jitted function with the arguments and results of `fn`.

    >>> layer = lambda params, x: x @ params["w"]
    >>> jaxcast.simulate(layer, "mxfp8")({"w": jnp.full((1, 1), 0.3)}, jnp.ones((1, 1)))
    Array([[0.3125]], dtype=float32)
    """
    check_function("simulate", fn, where)
    recipes = checked_recipes(recipe)
    driver = Driver(_Simulate, (recipes, where), checked_argnums(argnums))
    return driver.around(fn, key_for_recipes(recipes, key))


class _Simulate(RecipePass):
    def __init__(self, inputs: list[Input], recipes: Recipes, where: Where | None) -> None:
        self._finder = LayerFinder("simulate", inputs, recipes, where)
        self._choices: dict[Node, Choice] = {}

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        choices = self._finder.find(body, outer)
        self._choices |= choices
        return set(choices)

    def looks_in_rules(self, node: Node) -> bool:
        return self._finder.takes_a_weight(node)

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        (recipe, weight, _), operation = self._choices[node], product_of(node)
        assert operation is not None
        key, state = self.key_for(recipe, operands[:2], state)
        return [under_recipe(operation, recipe, operands, weight=weight, key=key)], state
