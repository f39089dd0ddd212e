"""A recipe around an operation: which operand is rounded how, in each of its three products."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxcast._bits import randomness
from jaxcast._cast.scope import own_code
from jaxcast._products import block_scaled
from jaxcast._products.frozen import Frozen, frozen_product
from jaxcast._products.gradients import reverse_only
from jaxcast._products.operations import (
    LHS,
    RESULT,
    RHS,
    Dot,
    Operation,
    Part,
    Product,
    RaggedDot,
    in_order,
)
from jaxcast._products.recipes import Recipe, needs_key
from jaxcast._products.rounding import Rounder, hadamard_mixed, has_no_direction
from jaxcast._products.sharding import forward_product, left_to_the_compiler
from jaxcast._products.sums import Factor, multiply, saveable_as_a_dot
from jaxcast._scaled.quantized import Quantized

_NO_ROUNDING = Recipe(None, None, None)


@own_code
def under_recipe(
    operation: Operation,
    recipe: Recipe | None,
    operands: Sequence[Any],
    *,
    weight: Part,
    key: Array | None,
    index: Array | None = None,
) -> Array:
    """The operation, with the factors of its product and of both gradients rounded.

    `weight` is the place of the weights among the `operands`, 0 or 1. They may be a `Quantized`,
    or with an `index` that layer of a stacked one. `key` is raw.
    """
    operands = list(operands)
    if isinstance(operands[weight], Quantized):
        operands[weight] = Frozen(lax.stop_gradient(operands[weight]), index)
    elif recipe is None:
        return operation.plain(*operands)
    recipe = recipe or _NO_ROUNDING
    return _under_recipe(operation, recipe, weight, operands, key if needs_key(recipe) else None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _under_recipe(
    operation: Operation, recipe: Recipe, weight: Part, operands: list[Any], key: Array | None
) -> Array:
    product, sharding = forward_product(operation, operands)
    function = _dot if product.is_dot else _layer
    body = functools.partial(function, product, recipe, weight)
    return left_to_the_compiler(body, sharding)(operands, key)


def _layer(product: Product, recipe: Recipe, weight: Part, operands: list[Any], key: Any) -> Array:
    layer = Layer(product, recipe, weight)
    activations, weights, rest = operands[1 - weight], operands[weight], operands[2:]
    if not isinstance(weights, Frozen):
        weights = reverse_only(weights)
    function = jax.custom_vjp(lambda *arguments: layer.forward(*arguments)[0])
    function.defvjp(layer.forward_for_gradient, layer.backward)
    return function(reverse_only(activations), weights, rest, key)


def _dot(product: Product, recipe: Recipe, weight: Part, operands: list[Any], key: Any) -> Array:
    """Gives a dot its weights on the right, so that its random bits do not depend on their side."""
    assert isinstance(product.operation, Dot)
    groups = product.axis_groups
    operation = product.operation if weight == RHS else product.operation.swapped()
    activations, weights = operands[1 - weight], operands[weight]
    has_rows = bool(groups.rows[LHS] if weight == RHS else groups.columns[RHS])
    needs_rows = recipe.hadamard and not has_rows  # the transform pads them
    if needs_rows:
        activations = activations[..., None]
    inner, _ = forward_product(operation, [activations, weights], out_sharding=None)
    result = _layer(inner, recipe, RHS, [activations, weights], key)
    if needs_rows:
        result = result.squeeze(len(groups.batch[RESULT]))
    return result if weight == RHS else in_order(result, product.dot_order(RHS, LHS))


class _Kept(NamedTuple):
    """What the backward pass needs. An operand that it would round alike is kept rounded."""

    activations: Array | Factor | None
    weights: Array | Factor | Frozen
    rest: Sequence[Array]
    key: Array | None


class Layer(NamedTuple):
    product: Product  # the forward one
    recipe: Recipe
    weight: Part

    @property
    def activation(self) -> Part:
        return LHS if self.weight == RHS else RHS

    @property
    def mixes(self) -> bool:
        """A ragged dot's groups end anywhere, so mixing its rows would not cancel."""
        return self.recipe.hadamard and not isinstance(self.product.operation, RaggedDot)

    def forward(
        self, activations: Array, weights: Array | Frozen, rest: Sequence[Array], key: Any
    ) -> tuple[Array, _Kept]:
        x = self._rounded(self.product, self.activation, activations)
        w = self._rounded(self.product, self.weight, weights)
        result = self._multiply(self.product, {self.activation: x, self.weight: w}, rest)
        keeps_x = has_no_direction(self.recipe.activations) and not self.mixes
        keeps_w = has_no_direction(self.recipe.weights)
        if isinstance(weights, Frozen):
            return result, _Kept(None, weights, rest, key)
        return result, _Kept(x if keeps_x else activations, w if keeps_w else weights, rest, key)

    def forward_for_gradient(self, *arguments: Any) -> tuple[Array, _Kept]:
        result, kept = self.forward(*arguments)
        return saveable_as_a_dot(self.product, result), kept

    def backward(self, kept: _Kept, cotangent: Array) -> tuple[Any, ...]:
        first_key, second_key = self._gradient_keys(kept.key)
        weights = kept.weights
        if isinstance(weights, Frozen):
            # The barrier stops XLA from widening these weights early, or only once for both passes.
            cotangent, weights = lax.optimization_barrier((cotangent, weights))

        product = self.product.giving(self.activation)
        g = self._rounded(product, RESULT, cotangent, first_key)
        w = self._rounded(product, self.weight, weights)
        d_activations = self._multiply(product, {RESULT: g, self.weight: w}, kept.rest, first_key)
        if isinstance(weights, Frozen):
            return d_activations, None, None, None

        product, activations = self.product.giving(self.weight), kept.activations
        if self.mixes:
            activations = _mixed(product, self.activation, activations)
            cotangent = _mixed(product, RESULT, cotangent)
        if self.mixes or second_key is not None or not has_no_direction(self.recipe.gradients):
            g = self._rounded(product, RESULT, cotangent, second_key)
        x = self._rounded(product, self.activation, activations)
        d_weights = self._multiply(product, {self.activation: x, RESULT: g}, kept.rest, second_key)
        return d_activations, d_weights, None, None

    def _gradient_keys(self, key: Array | None) -> Sequence[Any]:
        if not needs_key(self.recipe):
            return None, None
        if key is None:
            raise ValueError(
                "This recipe rounds gradients stochastically, so taking a gradient needs a key. "
                "Pass key=, with a new one for each layer and step."
            )
        return randomness.leaf_seeds(key, 2)

    def _rounder(self, part: Part, gradient_key: Any) -> Rounder:
        recipe = self.recipe
        if part != RESULT:
            format = recipe.weights if part == self.weight else recipe.activations
            return Rounder(format, recipe.scale_rounding)
        if gradient_key is None:
            return Rounder(recipe.gradients, recipe.scale_rounding)
        return Rounder(recipe.gradients, "up", gradient_key)

    def _rounded(self, product: Product, part: Part, x: Any, gradient_key: Any = None) -> Any:
        """One factor of a product. What is rounded already stays as it is."""
        if isinstance(x, Factor | Frozen):
            return x
        rounder, axes = self._rounder(part, gradient_key), product.axes(part)
        if product.is_dot and rounder.scale_can_wait:
            return Factor(*rounder.elements_and_scale(x, axes), original=x)
        is_needed = product.is_dot and block_scaled.is_block_scaled(rounder.format)
        return Factor(rounder.values(x, axes), original=x if is_needed else None)

    def _multiply(
        self, product: Product, factors: dict[Part, Any], rest: Any, gradient_key: Any = None
    ) -> Array:
        first, second = (factors[part] for part in product.factors)
        if isinstance(second, Frozen):
            result = frozen_product(product, self.weight, second, first, rest)
        elif isinstance(first, Frozen):
            result = frozen_product(product, self.weight, first, second, rest)
        else:
            result = multiply(product, first, second, rest)
        sources = [
            block_scaled.Source(factor.weights, None)
            if isinstance(factor, Frozen)
            else block_scaled.Source(factor.original, self._rounder(part, gradient_key))
            for part, factor in zip(product.factors, (first, second), strict=True)
        ]
        if block_scaled.can_take(product, sources):
            return block_scaled.on_tensor_cores(product, sources, result)
        return result


def _mixed(product: Product, part: Part, x: Any) -> Array:
    separate_sums = product.operation.separate_sums(part, product.wanted)
    return hadamard_mixed(x, product.axes(part).summed, separate_sums)
