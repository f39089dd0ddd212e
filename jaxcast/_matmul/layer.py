"""A recipe around an operation: which operand is rounded how, in each of its three products."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcast import _compat
from jaxcast._bits import randomness
from jaxcast._cast.astype import astype
from jaxcast._cast.scope import own_code
from jaxcast._matmul.factors import Factor, Frozen
from jaxcast._matmul.gradients import reverse_only
from jaxcast._matmul.operations import LHS, RESULT, RHS, Dot, Operation, Part, RaggedDot
from jaxcast._matmul.powers import (
    balancing_exponent,
    exponent_of,
    largest_finite,
    power_of_two,
    times_power_of_two,
)
from jaxcast._matmul.product import Product, in_order
from jaxcast._matmul.recipes import Recipe, needs_key
from jaxcast._matmul.rederived import rederived
from jaxcast._matmul.rounding import Rounder, hadamard_mixed, has_no_direction, standing_for
from jaxcast._matmul.routes.block_scaled import is_block_scaled
from jaxcast._matmul.routes.frozen.kernel import gives_int8_rows
from jaxcast._matmul.routes.multiply import multiply, times_frozen
from jaxcast._matmul.sharding import (
    forward_product,
    left_to_the_compiler,
    mapped_like,
    saveable_as_a_dot,
    varying_like_all,
)
from jaxcast._matmul.tangent import Factors, Kept, nonzero, tangent_of
from jaxcast._scaled.quantize import with_derivative_of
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
    def derivative(primals: Any, slopes: Any) -> tuple[Array, Array]:
        tangents = nonzero({layer.activation: slopes[0], layer.weight: slopes[1]})
        activations, weights, rest, key = primals
        result, operands = layer.forward_and_kept(activations, weights, rest, wanted=tangents)
        result = rederived(result, layer.forward, activations, weights, rest)
        tangent = tangent_of(result, layer, tangents, Kept(operands, rest, key))
        return saveable_as_a_dot(layer.product, result), tangent

    function = jax.custom_jvp(lambda *arguments: layer.forward(*arguments[:3]))
    function.defjvp(own_code(derivative), symbolic_zeros=True)
    return function(mapped_like(activations, key), weights, rest, key)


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
    activations = reverse_only(mapped_like(varying_like_all(activations, frozen, rest, key), key))
    own_sharding = sharding and sharding.update(spec=jax.typeof(activations).sharding.spec)

    def result(*arguments: Any) -> Array:
        return layer.forward(*arguments[:3])

    def saveable_result(*arguments: Any) -> Array:
        values = rederived(result(*arguments), layer.forward, *arguments[:3])
        return saveable_as_a_dot(layer.product, values)

    def forward(activations: Array, *kept: Any) -> tuple[Array, Any]:
        return left_to_the_compiler(saveable_result, sharding)(activations, *kept), kept

    def backward(kept: Any, cotangent: Array) -> tuple[Any, ...]:
        gradient = left_to_the_compiler(layer.frozen_backward, own_sharding)(cotangent, *kept)
        return gradient, None, None, None

    function = jax.custom_vjp(lambda *arguments: left_to_the_compiler(result, sharding)(*arguments))
    function.defvjp(forward, backward)
    return function(activations, frozen, rest, key)


class _KeptOperand(NamedTuple):
    """An operand as the backward pass keeps it.

    If the rounder holds its result, only a second derivative needs the `original`.
    """

    original: Array
    rounder: Rounder


class Layer(NamedTuple):
    """An operation under a recipe. `weight` is the part that holds the weights."""

    product: Product  # the forward one
    recipe: Recipe
    weight: Part

    @property
    def activation(self) -> Part:
        return _other(self.weight)

    @property
    def mixes(self) -> bool:
        """A ragged dot's groups end anywhere, so mixing its rows would not cancel."""
        return self.recipe.hadamard and not isinstance(self.product.operation, RaggedDot)

    def forward(self, activations: Array, weights: Array | Frozen, rest: Sequence[Array]) -> Array:
        return self.forward_and_kept(activations, weights, rest, wanted=())[0]

    def forward_and_kept(
        self, activations: Array, weights: Any, rest: Sequence[Array], wanted: Collection[Part]
    ) -> tuple[Array, dict[Part, _KeptOperand]]:
        """The result, and the operands that the gradients of the `wanted` ones need."""
        product, factors, kept = self.product, dict[Part, Any](), {}
        for part, x in (self.activation, activations), (self.weight, weights):
            if isinstance(x, Frozen):
                factors[part] = x
                continue
            x = product.without_padding(part, x, rest)
            if _other(part) in wanted:
                factors[part], kept[part] = self._rounded_and_kept(part, x)
            else:
                factors[part] = self._rounded(product, part, x)
        return multiply(product, factors, rest), kept

    def _rounded_and_kept(self, part: Part, x: Array) -> tuple[Factor, _KeptOperand]:
        """The forward product's factor, and what the other operand's gradient needs of `x`."""
        rounder, later = self._rounder(part, None), self.product.giving(_other(part))
        is_alike = has_no_direction(rounder.format) and (part == self.weight or not self.mixes)

        def round_ahead(x: Array) -> Rounder:
            mixed = functools.partial(self._mixed, later, part)
            # The call hides the Hadamard transform from a remat policy that saves dots.
            return rounder.having_rounded(with_derivative_of(mixed, mixed)(x), later.axes(part))

        ahead = None
        # Weights are in memory anyway, so a copy for the backward pass alone would only add to it.
        if rounder.can_store(x.dtype) and (is_alike or part != self.weight):
            # Without remat, a `scan` would move the constants out of its loop and store them whole.
            ahead = jax.checkpoint(round_ahead, prevent_cse=False)(lax.stop_gradient(x))
        if ahead is None or not _is_smaller(ahead, x):
            return _factor(self.product, part, x, rounder), _KeptOperand(x, rounder)
        # The barriers stop XLA from keeping `x`, and rounding it only in the backward pass.
        if is_alike:
            ahead = lax.optimization_barrier(ahead)
            return _factor(self.product, part, x, ahead), _KeptOperand(x, ahead)
        afterwards, ahead = _together(x, ahead)
        return _factor(self.product, part, afterwards, rounder), _KeptOperand(x, ahead)

    def factors(self, kept: Kept, cotangent: Array, wanted: Collection[Part]) -> dict[Part, Any]:
        """The two rounded factors of each wanted gradient."""
        keys = dict(zip((self.activation, self.weight), self._gradient_keys(kept.key), strict=True))
        cotangent = self.product.without_padding(RESULT, cotangent, kept.rest)
        cotangent, operands = _no_earlier_than(cotangent, kept.operands)
        is_alike = has_no_direction(self.recipe.gradients) and not needs_key(self.recipe)
        factors, g = {}, None
        for part in wanted:
            product, other = self.product.giving(part), _other(part)
            if g is None or self.mixes or not is_alike:
                mixed = self._mixed(product, RESULT, cotangent)
                g = self._rounded(product, RESULT, mixed, keys[part])
            x, rounder = operands[other]
            factor = _factor(product, other, self._mixed(product, other, x), rounder)
            factors[part] = {other: factor, RESULT: g}
        return factors

    def gradient(self, part: Part, factors: Factors, rest: Sequence[Array]) -> Array:
        return multiply(self.product.giving(part), factors, rest)

    def with_scales_applied(self, factors: Factors) -> dict[Part, Array]:
        if all(factor.scale is None for factor in factors.values()):
            return {part: factor.values for part, factor in factors.items()}
        shift = balancing_exponent(*map(_exponent_of_scale, factors.values()))
        pairs, dtype = zip(factors.items(), (shift, -shift), strict=True), self.product.sum_dtype
        return {part: _widened(factor, own, dtype) for (part, factor), own in pairs}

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

    def _rounded(self, product: Product, part: Part, x: Array, gradient_key: Any = None) -> Factor:
        return _factor(product, part, x, self._rounder(part, gradient_key))

    def _mixed(self, product: Product, part: Part, x: Array) -> Array:
        """One factor of a product, after the Hadamard transform if that product has one."""
        if not self.mixes or product.wanted != self.weight:
            return x
        separate_sums = product.operation.separate_sums(part, product.wanted)
        return hadamard_mixed(x, product.axes(part).summed, separate_sums)


def _other(operand: Part) -> Part:
    return LHS if operand == RHS else RHS


def _is_smaller(rounder: Rounder, x: Array) -> bool:
    """With very few rows, the scales and the Hadamard transform's padding outweigh the saving."""
    stored = sum(it.size * it.dtype.itemsize for it in jax.tree.leaves(rounder))
    saving = x.size * x.dtype.itemsize - stored
    return not isinstance(saving, int) or saving > 0


def _together(x: Array, rounder: Rounder) -> tuple[Array, Rounder]:
    x, rounder = lax.optimization_barrier((x, rounder))
    return x, lax.stop_gradient(rounder)


def _no_earlier_than(
    cotangent: Array, operands: Mapping[Part, _KeptOperand]
) -> tuple[Array, dict[Part, _KeptOperand]]:
    """The barriers stop XLA from making the wide factors long before their cotangent is ready."""
    results = {}
    for part, (original, rounder) in operands.items():
        if rounder.stored is not None:
            cotangent, rounder = _together(cotangent, rounder)
        elif rounder.format is not None:
            cotangent, original = lax.optimization_barrier((cotangent, original))
        results[part] = _KeptOperand(original, rounder)
    return cotangent, results


def _factor(product: Product, part: Part, x: Array, rounder: Rounder) -> Factor:
    axes = product.axes(part)
    if product.is_dot and rounder.scale_can_wait:
        return Factor(*rounder.elements_and_scale(x, axes), original=x)
    if (product.is_dot and is_block_scaled(rounder.format)) or gives_int8_rows(rounder):
        return Factor(rounder.values(x, axes), original=x, rounder=rounder)
    return Factor(rounder.values(x, axes))


def _exponent_of_scale(factor: Factor) -> Any:
    return np.int32(0) if factor.scale is None else exponent_of(largest_finite(factor.scale))


def _widened(factor: Factor, exponent: Array, dtype: Any) -> Array:
    """The values that a factor stands for, times `2**exponent`."""
    values, power = astype(factor.values, dtype), astype(power_of_two(exponent), dtype)
    if factor.scale is None or factor.original is None:
        return values * power
    values *= astype(times_power_of_two(factor.scale, exponent), dtype)
    return standing_for(astype(factor.original, dtype) * power, values)
