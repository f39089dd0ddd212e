"""`dot_general`: its arguments, checked and made into an operation."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcast._bits import randomness
from jaxcast._cast.operands import float_operand
from jaxcast._cast.scope import own_code
from jaxcast._matmul.layer import under_recipe
from jaxcast._matmul.operations import RHS, Dot
from jaxcast._matmul.recipes import Recipe, needs_key, recipe_of
from jaxcast._scaled.quantized import Quantized


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: str | Recipe | None = None,
    key: ArrayLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.dot_general`, with the operands of its product and of both gradients rounded.

    Each of the three products rounds the original operands afresh, with blocks along the axis
    that it sums over. With a recipe, only reverse-mode derivatives exist.

    Args:
        lhs: The activations.
        rhs: The weights. A `Quantized` is used as it is, and has no gradient.
        dimension_numbers, precision, preferred_element_type, out_sharding: As for
            `jax.lax.dot_general`.
        recipe: A `Recipe`, "int8", "fp8", "fp8_blockwise", "mxfp8" or "nvfp4". None rounds nothing.
        key: A PRNG key, which only the gradient of a recipe with stochastic gradients needs.

    Returns:
        The product, with the shape, dtype and sharding that `jax.lax.dot_general` would give.

    >>> x, w = jnp.array([[1.0, 0.3]]), jnp.array([[1.0], [1.0]])
    >>> jaxcast.dot_general(x, w, (((1,), (0,)), ((), ())), recipe="mxfp8")
    Array([[1.3125]], dtype=float32)
    """
    if isinstance(lhs, Quantized):
        raise TypeError(
            "Only rhs, the weights, may be a Quantized. Swap the two, or dequantize it."
        )
    params = {
        "dimension_numbers": _hashable(dimension_numbers),
        "precision": tuple(precision) if isinstance(precision, list) else precision,
        "preferred_element_type": preferred_element_type,
        "out_sharding": out_sharding,
    }
    operation = Dot(tuple(params.items()))
    if recipe is None and not isinstance(rhs, Quantized):
        return operation.plain(lhs, rhs)  # unmarked, so that the passes see an ordinary product
    return _rounded(operation, None if recipe is None else recipe_of(recipe), lhs, rhs, key)


@own_code
def _rounded(operation: Dot, recipe: Recipe | None, lhs: Any, rhs: Any, key: Any) -> Array:
    x = _floats(lhs)
    weights = (
        dataclasses.replace(rhs, dtype=x.dtype) if isinstance(rhs, Quantized) else _floats(rhs)
    )
    words = None
    if key is not None and recipe is not None and needs_key(recipe):
        randomness.use_up(key)
        words = randomness.key_words(key)
    return under_recipe(operation, recipe, [x, weights], weight=RHS, key=words)


def _floats(x: Any) -> Array:
    float_operand(x, "dot_general with a recipe")
    return jnp.asarray(x)


def _hashable(dimension_numbers: Any) -> Any:
    return tuple(
        tuple(tuple(map(operator.index, axes)) for axes in pair) for pair in dimension_numbers
    )
