"""Giving a program's products their recipes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxcast._interp.choosing import sealed_around
from jaxcast._interp.sites import Site, source_of
from jaxcast._jaxprs.nodes import Node
from jaxcast._matmul.recipes import Recipe, needs_key, recipe_of
from jaxcast._passes.keys import KeyedPass, raw_key

#: A recipe, its name, or a function that gives either, or None, for each site.
Recipes = str | Recipe | Callable[[Site], str | Recipe | None]

#: The scope of `autocast`'s float16 products, which are closed to other passes.
FLOAT16_SCOPE = "jaxcast.float16"


def checked_recipes(recipe: Recipes) -> Recipes:
    return recipe if callable(recipe) else recipe_of(recipe)


def recipe_at(recipes: Recipes | None, site: Site) -> Recipe | None:
    recipe = recipes(site) if callable(recipes) else recipes
    return None if recipe is None else recipe_of(recipe)


def key_for_recipes(recipes: Recipes | None, key: Any) -> Array | None:
    """Uses the key up, unless there is one recipe and it needs none."""
    is_unused = recipes is None or (isinstance(recipes, Recipe) and not needs_key(recipes))
    return None if is_unused else raw_key(key)


class RecipePass(KeyedPass):
    def key_for(self, recipe: Recipe | None, arrays: Sequence[Any], state: Any) -> tuple[Any, Any]:
        """Only a recipe that rounds at random takes a key, and moves the state on."""
        return self.next_key(arrays, state) if recipe and needs_key(recipe) else (None, state)


def check_is_forward(call: str, products: list[Node], argument: str) -> None:
    for node in products:
        # A linear solve holds its own transpose, even in a forward function.
        if node.is_backward and sealed_around(node) is None:
            raise backward_product_error(call, node, argument)


def backward_product_error(call: str, node: Node, argument: str) -> ValueError:
    return ValueError(
        f"{call} met a product of a backward pass, at {source_of(node)}. Give it the forward "
        f"function, and differentiate the result: jax.grad(jaxcast.{call}(loss, {argument}))."
    )
