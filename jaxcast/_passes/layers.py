"""Finding a program's layers: the products that have exactly one weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jaxcast._cast.operands import is_real_float
from jaxcast._interp.choosing import Chooser, Where, sealed_around, warn
from jaxcast._interp.driver import Input
from jaxcast._interp.sites import Site, site_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._matmul.recipes import Recipe
from jaxcast._passes.recipes import FLOAT16_SCOPE, Recipes, check_is_forward, recipe_at
from jaxcast._passes.weights import Weights, is_own_product, product_of


class Choice(NamedTuple):
    recipe: Recipe
    #: The place of the weight among the product's operands.
    weight: int
    site: Site


class LayerFinder:
    """Finds the products that have exactly one weight, and warns of those that it must leave."""

    def __init__(
        self, call: str, inputs: Sequence[Input], recipes: Recipes, where: Where | None
    ) -> None:
        self._call, self._recipes, self._where = call, recipes, where
        self._weights = Weights([it.path for it in inputs], [it.place for it in inputs])
        self._chosen: dict[Site, Recipe | None] = {}
        has_a_say = where is not None or callable(recipes)
        self._chooser = Chooser(call, "product", self._has_a_recipe if has_a_say else None)

    def takes_a_weight(self, node: Node) -> bool:
        return any(mark.is_weight for mark in self._weights.operands.get(node, ()))

    def find(self, body: Body, outer: Node | None) -> dict[Node, Choice]:
        self._weights.follow(body, outer)
        nodes = list(body.walk())
        products = [node for node in nodes if not node.is_own and product_of(node)]
        if outer is None:
            self._check(nodes, products)
        for node in nodes:
            self._warn_if_closed(node)
        choices = {node: choice for node in products if (choice := self._choice(node))}
        if outer is None:
            self._chooser.check_something_was_picked()
        return choices

    def _warn_if_closed(self, node: Node) -> None:
        """A weight may go into a call where no recipe can follow."""
        marks = zip(self._weights.operands.get(node, ()), node.operand_types, strict=False)
        weights = [(mark.text, aval) for mark, aval in marks if mark.is_from_weights]
        if weights and node.may_hide_work and not node.is_own:
            self._chooser.leaves_opaque(node, weights[0][0])
        narrow = [text for text, aval in weights if aval.dtype.itemsize == 1]
        if narrow and is_own_product(node):
            self._chooser.leaves(node, _QUANTIZED, narrow[0])
        elif is_own_product(node):
            self._chooser.log(node, "left, since it is jaxcast's own")

    def _check(self, nodes: list[Node], products: list[Node]) -> None:
        if any((True, FLOAT16_SCOPE) in node.names for node in nodes):
            raise ValueError(
                f"{self._call} cannot look inside the float16 products of autocast. Put autocast "
                "on the outside: jaxcast.autocast(jaxcast.simulate(fn, recipe), 'float16')."
            )
        check_is_forward(self._call, products, "recipe")
        if any(self._weight_of(node) is not None for node in products):
            return
        if not any(map(is_own_product, nodes)):
            raise ValueError(
                f"{self._call} found no product of an activation and a weight. The weights must be "
                "fn's own, its first positional argument, or named with argnums=. They must reach "
                "a product without arithmetic or a gather."
            )
        warn(
            f"{self._call} changes nothing: each product with a weight is jaxcast's own already. "
            "Give the recipe to the call that makes them."
        )

    def _weight_of(self, node: Node) -> int | None:
        left, right = (mark.is_weight for mark in self._weights.factors(node))
        return None if left == right else int(right)

    def _choice(self, node: Node) -> Choice | None:
        marks, weight = self._weights.factors(node), self._weight_of(node)
        text = ", ".join(mark.text for mark in marks if mark.is_from_weights)
        if not text:
            left, right = (mark.elsewhere for mark in marks)
            if left == right:  # A matrix times itself is no layer either.
                self._chooser.log(node, "left, since neither operand is a weight")
            else:
                others = " and ".join(filter(None, (left, right)))
                self._chooser.leaves(node, _ELSEWHERE.format(others))
            return None
        if weight is None:
            if sealed_around(node):
                self._chooser.picks(node, text)
            elif all(mark.is_weight for mark in marks):
                self._chooser.leaves(node, "both of its operands are weights.", text)
            else:
                self._chooser.leaves(node, _DERIVED, text)
            return None
        text = marks[weight].text
        if not all(is_real_float(aval.dtype) for aval in node.operand_types[:2]):
            self._chooser.leaves(node, "a recipe is for real floats that jaxcast knows.", text)
        elif self._chooser.picks(node, text):
            site = site_of(node, text)
            recipe = self._chosen.get(site) or recipe_at(self._recipes, site)
            assert recipe is not None
            self._chooser.log(node, f"given {recipe}", text)
            return Choice(recipe, weight, site)
        return None

    def _has_a_recipe(self, site: Site) -> bool:
        if self._where is not None and not self._where(site):
            return False
        self._chosen[site] = recipe_at(self._recipes, site)
        return self._chosen[site] is not None


_QUANTIZED = "its weight is a Quantized already. Give dequantizing the recipe, or dot_general."
_ELSEWHERE = (
    "it multiplies {}, and none of the weights. If there is a weight among those, pass it as an "
    "argument and name that with argnums=."
)
_DERIVED = (
    "an operand was computed from weights, by arithmetic or a gather, and so is no weight itself. "
    "Compute it outside the function, or call jaxcast.dot_general there."
)
