"""`dot_general`: from any dimension numbers to stacks of matrices, and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcast._bits import randomness
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import float_operand, varying_alike
from jaxcast._cast.scope import own_code
from jaxcast._products.gradients import reverse_only
from jaxcast._products.layer import Factor, Layer, product
from jaxcast._products.recipes import Recipe, needs_key, recipe_of
from jaxcast._scaled.blocks import at_rank
from jaxcast._scaled.quantize import dequantize
from jaxcast._scaled.quantized import Quantized


@own_code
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
        recipe: A `Recipe`, "int8", "fp8", "fp8_blockwise", "mxfp8" or "nvfp4". None rounds nothing.
        key: A PRNG key, for a recipe with stochastic gradients. Any other ignores it.

    >>> x, w = jnp.array([[1.0, 0.3]]), jnp.array([[1.0], [1.0]])
    >>> jaxcast.dot_general(x, w, (((1,), (0,)), ((), ())), recipe="mxfp8")
    Array([[1.3125]], dtype=float32)
    """
    plain = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    if isinstance(lhs, Quantized):
        raise TypeError(
            "Only rhs, the weights, may be a Quantized. Swap the two, or dequantize it."
        )
    if recipe is None and not isinstance(rhs, Quantized):
        return plain(lhs, rhs)
    recipe = recipe_of(Recipe(None, None, None) if recipe is None else recipe, key)
    x = _floats(lhs)
    weights = lax.stop_gradient(rhs) if isinstance(rhs, Quantized) else _floats(rhs)
    words = None
    if needs_key(recipe):
        randomness.use_up(key)
        words = randomness.key_words(key)

    def dense(weights: Any) -> Array:
        return dequantize(weights, x.dtype) if isinstance(weights, Quantized) else weights

    # This also has JAX check the arguments.
    result = jax.eval_shape(lambda x, weights: plain(x, dense(weights)), x, weights)
    rhs_dtype = x.dtype if isinstance(weights, Quantized) else weights.dtype
    layer = Layer(recipe, precision, (x.dtype, rhs_dtype, result.dtype))
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers

    def body(x: Array, weights: Any, words: Any) -> Array:
        left = _stacked(reverse_only(x), lhs_batch, lhs_summed, sum_last=True)
        right: Any
        if isinstance(weights, Quantized):
            stack = functools.partial(_stacked, batch=rhs_batch, summed=rhs_summed, sum_last=False)
            right = jax.tree.map(stack, _as_factor(weights, rhs_summed, x.dtype))
        else:
            right = _stacked(reverse_only(weights), rhs_batch, rhs_summed, sum_last=False)
        operands, structure = jax.tree.flatten((left, right, words))
        return product(layer, *jax.tree.unflatten(structure, varying_alike(*operands))).reshape(
            result.shape
        )

    # Flattening sharded axes is left to the compiler.
    sharding = result.sharding
    if sharding is not None and sharding.mesh.explicit_axes:
        body = jax.sharding.auto_axes(body, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
    return body(x, weights, words)


def _floats(x: Any) -> Array:
    float_operand(x, "dot_general with a recipe")
    return jnp.asarray(x)


def _stacked(x: Array, batch: Sequence[int], summed: Sequence[int], sum_last: bool) -> Array:
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    groups = (batch, free, summed) if sum_last else (batch, summed, free)
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return jnp.transpose(x, [axis for group in groups for axis in group]).reshape(sizes)


def _as_factor(q: Quantized, summed: Sequence[int], dtype: Any) -> Factor:
    """Keeps the elements narrow if the scales can wait until after the sum."""
    scale = at_rank(astype(q.scale, np.float32), q.ndim)
    shape = [1 if axis in summed else length for axis, length in enumerate(q.shape)]
    can_wait = all(have in (1, want) for have, want in zip(scale.shape, shape, strict=True))
    if not can_wait or q.zero_point is not None or q.tensor_scale is not None:
        return Factor(dequantize(q, dtype))
    return Factor(jnp.asarray(q.data), jnp.broadcast_to(scale, shape))
