"""A recipe around an operation: which operand is rounded how, in each of its three products."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxcast import _compat
from jaxcast._bits import randomness
from jaxcast._cast.scope import own_code
from jaxcast._matmul.factors import Factor, Frozen
from jaxcast._matmul.gradients import reverse_only
from jaxcast._matmul.operations import LHS, RESULT, RHS, Dot, Operation, Part, RaggedDot
from jaxcast._matmul.product import Product, in_order
from jaxcast._matmul.recipes import Recipe, needs_key
from jaxcast._matmul.rounding import Rounder, hadamard_mixed, has_no_direction
from jaxcast._matmul.routes.block_scaled import is_block_scaled
from jaxcast._matmul.routes.frozen.kernel import gives_int8_rows
from jaxcast._matmul.routes.multiply import multiply, times_frozen
from jaxcast._matmul.sharding import (
    forward_product,
    left_to_the_compiler,
    saveable_as_a_dot,
    varying_like_all,
)
from jaxcast._scaled.quantized import Quantized, without_float6_constant


@own_code
def under_recipe(
    operation: Operation,
    recipe: Recipe | None,
    operands: Sequence[Any],
    *,
    weight: Part,
    key: Array | None,
) -> Array:
    """The operation, with the factors of its product and of both gradients rounded.

    `weight` is the place of the weights among the `operands`, 0 or 1. They may be a `Quantized`,
    or `Frozen`. `key` is raw.
    """
    operands = [Frozen(x) if isinstance(x, Quantized) else x for x in operands]
    if isinstance(frozen := operands[weight], Frozen):
        operands[weight] = dataclasses.replace(frozen, stack=without_float6_constant(frozen.stack))
    elif recipe is None:
        return operation.plain(*operands)
    key = key if recipe is not None and needs_key(recipe) else None
    return _under_recipe(operation, recipe, weight, operands, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _under_recipe(
    operation: Operation, recipe: Recipe | None, weight: Part, operands: list[Any], key: Any
) -> Array:
    product, sharding = forward_product(operation, operands)
    arguments = operands[1 - weight], operands[weight], operands[2:]
    if recipe is None:
        return _with_nothing_rounded(product.of(1 - weight, weight), sharding, *arguments)
    layer = Layer(product, recipe, weight)
    if isinstance(operands[weight], Frozen):
        return _with_frozen_weights(layer, sharding, *arguments, key)
    function = _trained_dot if product.is_dot else _with_trained_weights
    return left_to_the_compiler(functools.partial(function, layer), sharding)(*arguments, key)


def _with_trained_weights(
    layer: Layer, activations: Array, weights: Array, rest: Sequence[Array], key: Any
) -> Array:
    def forward(*arguments: Any) -> tuple[Array, _Kept]:
        result, kept = layer.forward(*arguments)
        return saveable_as_a_dot(layer.product, result), kept

    function = jax.custom_vjp(lambda *arguments: layer.forward(*arguments)[0])
    function.defvjp(forward, lambda kept, cotangent: (*layer.backward(kept, cotangent), None, None))
    return function(reverse_only(activations), reverse_only(weights), rest, key)


def _trained_dot(
    layer: Layer, activations: Array, weights: Array, rest: Sequence[Array], key: Any
) -> Array:
    """Gives a dot its weights on the right, so that its random bits do not depend on their side."""
    product, operation = layer.product, layer.product.operation
    assert isinstance(operation, Dot)
    axes = product.axes(layer.activation)
    needs_rows = layer.mixes and not axes.kept  # the Hadamard transform pads an axis of rows
    if needs_rows:
        activations = activations[..., None]
    if layer.weight == LHS:
        operation = operation.swapped()
    inner, _ = forward_product(operation, [activations, weights], out_sharding=None)
    result = _with_trained_weights(Layer(inner, layer.recipe, RHS), activations, weights, rest, key)
    if needs_rows:
        result = result.squeeze(len(axes.batch))
    return in_order(result, product.of(layer.activation, layer.weight).dot_order)


def _with_nothing_rounded(product: Product, sharding: Any, *arguments: Any) -> Array:
    """The product with frozen weights is then linear, so it has derivatives in both directions."""
    linear = left_to_the_compiler(functools.partial(times_frozen, product), sharding)

    def saveable(*arguments: Any) -> Array:
        return saveable_as_a_dot(product, times_frozen(product, *arguments))

    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        # Remat keeps the very weights that it is given, where a scan would store resharded copies.
        kept = jax.checkpoint(linear, prevent_cse=False) if _compat.remat_transposes() else linear
        tangent = kept(tangents[0], *primals[1:])
        return left_to_the_compiler(saveable, sharding)(*primals), tangent

    function = jax.custom_jvp(linear)
    function.defjvp(own_code(derivative))
    return function(*arguments)


def _with_frozen_weights(
    layer: Layer, sharding: Any, activations: Array, frozen: Frozen, rest: Sequence[Array], key: Any
) -> Array:
    """Keeps for the backward pass the very arrays that it was given.

    A scan would store anything made from them once for each iteration, even a resharded copy.
    """
    activations = reverse_only(varying_like_all(activations, frozen, rest, key))
    own_sharding = sharding and sharding.update(spec=jax.typeof(activations).sharding.spec)

    def result(*arguments: Any) -> Array:
        return layer.forward(*arguments)[0]

    def saveable_result(*arguments: Any) -> Array:
        return saveable_as_a_dot(layer.product, result(*arguments))

    def forward(activations: Array, *kept: Any) -> tuple[Array, Any]:
        return left_to_the_compiler(saveable_result, sharding)(activations, *kept), kept

    def backward(kept: Any, cotangent: Array) -> tuple[Any, ...]:
        gradient = left_to_the_compiler(layer.frozen_backward, own_sharding)(cotangent, *kept)
        return gradient, None, None, None

    function = jax.custom_vjp(lambda *arguments: left_to_the_compiler(result, sharding)(*arguments))
    function.defvjp(forward, backward)
    return function(activations, frozen, rest, key)


class _Kept(NamedTuple):
    """What the backward pass needs. An operand that it would round alike is kept rounded."""

    activations: Array | Factor
    weights: Array | Factor | Frozen
    rest: Sequence[Array]
    key: Array | None


class Layer(NamedTuple):
    """An operation under a recipe. `weight` is the part that holds the weights."""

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
        product = self.product
        activations = product.without_padding(self.activation, activations, rest)
        if not isinstance(weights, Frozen):
            weights = product.without_padding(self.weight, weights, rest)
        x = self._rounded(product, self.activation, activations)
        w = self._rounded(product, self.weight, weights)
        result = multiply(product, {self.activation: x, self.weight: w}, rest)
        keeps_x = has_no_direction(self.recipe.activations) and not self.mixes
        keeps_w = has_no_direction(self.recipe.weights)
        return result, _Kept(x if keeps_x else activations, w if keeps_w else weights, rest, key)

    def backward(self, kept: _Kept, cotangent: Array) -> tuple[Array, Array]:
        """The gradients of the activations and of the weights."""
        first_key, second_key = self._gradient_keys(kept.key)
        product = self.product.giving(self.activation)
        cotangent = product.without_padding(RESULT, cotangent, kept.rest)
        g = self._rounded(product, RESULT, cotangent, first_key)
        w = self._rounded(product, self.weight, kept.weights)
        d_activations = multiply(product, {RESULT: g, self.weight: w}, kept.rest)

        product, activations = self.product.giving(self.weight), kept.activations
        if self.mixes:
            activations = _mixed(product, self.activation, activations)
            cotangent = _mixed(product, RESULT, cotangent)
        if self.mixes or second_key is not None or not has_no_direction(self.recipe.gradients):
            g = self._rounded(product, RESULT, cotangent, second_key)
        x = self._rounded(product, self.activation, activations)
        d_weights = multiply(product, {self.activation: x, RESULT: g}, kept.rest)
        return d_activations, d_weights

    def frozen_backward(
        self, cotangent: Array, frozen: Frozen, rest: Sequence[Array], key: Any
    ) -> Array:
        """The gradient of the activations alone."""
        # The barrier stops XLA from widening these weights early, or only once for both passes.
        cotangent, frozen = lax.optimization_barrier((cotangent, frozen))
        product, (first_key, _) = self.product.giving(self.activation), self._gradient_keys(key)
        cotangent = product.without_padding(RESULT, cotangent, rest)
        g = self._rounded(product, RESULT, cotangent, first_key)
        return multiply(product, {RESULT: g, self.weight: frozen}, rest)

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
        if (product.is_dot and is_block_scaled(rounder.format)) or gives_int8_rows(rounder):
            return Factor(rounder.values(x, axes), original=x, rounder=rounder)
        return Factor(rounder.values(x, axes))


def _mixed(product: Product, part: Part, x: Any) -> Array:
    separate_sums = product.operation.separate_sums(part, product.wanted)
    return hadamard_mixed(x, product.axes(part).summed, separate_sums)
