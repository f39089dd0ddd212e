"""The three products of a layer, on stacks of matrices: [batch, M, K] and [batch, K, N]."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._bits import randomness
from jaxcast._cast.astype import astype
from jaxcast._cast.scope import own_code
from jaxcast._formats.formats import FORMATS, format_of, holds
from jaxcast._products.recipes import Recipe, rounded
from jaxcast._scaled.formats import ScaledFormat, element_of
from jaxcast._scaled.quantize import quantize

_FP8 = ("float8_e4m3fn", "float8_e5m2")
_SIGNS = np.array([1 if sign == "+" else -1 for sign in "+++-+------+-+--"])
MIXER = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4) * _SIGNS / 4


class Factor(NamedTuple):
    """An operand of a product: `values`, times a `scale` that is the same all along the sum."""

    values: Array
    scale: Array | None = None  # float32, of the same rank


class Layer(NamedTuple):
    recipe: Recipe
    precision: Any
    dtypes: tuple[np.dtype[Any], ...]  # of lhs, rhs and the result

    def factor(self, x: Array, format: Any, axis: int, key: Any = None) -> Factor:
        """Rounds an operand for a sum over `axis`, which is -1 or -2."""
        if format is None:
            return Factor(x)
        options = {} if key is None else {"rounding": "stochastic", "key": key}
        if not isinstance(format, ScaledFormat):
            return Factor(rounded(x, format, **options))
        if isinstance(format.block, tuple) and axis == -2:
            *others, across, along = format.block
            format, axis = dataclasses.replace(format, block=(*others, along, across)), -1
        options |= {
            "axis": axis,
            "scale_rounding": self.recipe.scale_rounding if key is None else "up",
        }
        is_plain = not (format.zero_point or format.tensor_scale) and format.element in FORMATS
        if is_plain and format.block in (None, -1) and element_of(format).bits == 8:
            q = quantize(x, format, **options)
            return Factor(q.data, astype(q.scale, np.float32).reshape(q.scale.shape or (1, 1, 1)))
        return Factor(rounded(x, format, **options))

    def multiply(self, left: Factor, right: Factor, axes: tuple[int, int], dtype: Any) -> Array:
        """Sums over these axes of the two. The left's other axis comes first in the result."""
        wide = np.dtype(np.float64 if np.float64 in self.dtypes else np.float32)
        numbers = ((axes[0] % 3,), (axes[1] % 3,)), ((0,), (0,))
        dot = functools.partial(
            lax.dot_general, dimension_numbers=numbers, precision=self.precision
        )

        def widened(common: Any, *operands: Array) -> Array:
            return dot(*(astype(x, common) for x in operands), preferred_element_type=wide)

        def as_stored(a: Array, b: Array) -> Array:
            """Lets narrow elements reach the hardware's product, as they are or on their way in."""
            names = {a.dtype.name, b.dtype.name}
            if names == {"int8"} and isinstance(n := a.shape[axes[0]], int) and n < 2**17:
                return astype(dot(a, b, precision=None, preferred_element_type=np.int32), wide)
            if _FP8[0] in names and names <= set(_FP8):
                return dot(a, b, precision=None, preferred_element_type=wide)
            candidates = *self.dtypes[:2], wide
            common = next(
                t for t in candidates if all(holds(format_of(t), FORMATS[n]) for n in names)
            )
            # An exact widening needs no guard, which XLA might not fuse.
            return widened(
                common, *(x.astype(common) if x.dtype.name in _FP8 else x for x in (a, b))
            )

        on_cpu = functools.partial(widened, wide)  # which has no narrow products
        result = lax.platform_dependent(left.values, right.values, cpu=on_cpu, default=as_stored)
        if left.scale is not None:
            result *= left.scale if axes[0] == -1 else left.scale.mT
        if right.scale is not None:
            result *= right.scale if axes[1] == -2 else right.scale.mT
        return astype(result, dtype)


def _has_no_direction(format: Any) -> bool:
    """Whether a matrix is rounded alike, whichever of its axes is summed over."""
    block = getattr(format, "block", None)
    return block is None or (isinstance(block, tuple) and block[-1] == block[-2])


def _mixed(x: Array) -> Array:
    """The Hadamard transform of each 16 rows. It cancels out of a sum over the rows."""
    batch, rows, columns = x.shape
    padded = jnp.pad(astype(x, np.float32), [(0, 0), (0, -rows % 16), (0, 0)])
    groups = padded.reshape(batch, (rows + 15) // 16, 16, columns)
    return jnp.matmul(MIXER.astype(np.float32), groups, precision="highest").reshape(padded.shape)


def _forward(layer: Layer, lhs: Array, rhs: Array | Factor, key: Any) -> tuple[Array, Any]:
    recipe = layer.recipe
    left = layer.factor(lhs, recipe.activations, -1)
    right = rhs if isinstance(rhs, Factor) else layer.factor(rhs, recipe.weights, -2)
    # Where rounding afresh would give the same again, keep the rounded operand instead.
    kept_lhs = left if _has_no_direction(recipe.activations) and not recipe.hadamard else lhs
    kept_rhs = right if _has_no_direction(recipe.weights) else rhs
    result = layer.multiply(left, right, (-1, -2), layer.dtypes[2])
    return result, (kept_lhs, kept_rhs, key)


@own_code
def _backward(layer: Layer, is_frozen: bool, kept: Any, cotangent: Array) -> tuple[Any, ...]:
    (lhs, rhs, key), recipe = kept, layer.recipe
    keys = [None, None] if key is None else randomness.leaf_seeds(key, 2)

    gradient = layer.factor(cotangent, recipe.gradients, -1, keys[0])
    weights = rhs if isinstance(rhs, Factor) else layer.factor(rhs, recipe.weights, -1)
    if is_frozen:
        if weights.scale is not None:  # which runs along this sum, so it goes in first
            scale = weights.scale * (1 if gradient.scale is None else gradient.scale)
            scaled = astype(astype(gradient.values, np.float32) * scale, layer.dtypes[0])
            gradient, weights = Factor(scaled), Factor(weights.values)
        return layer.multiply(gradient, weights, (-1, -1), layer.dtypes[0]), None, None
    d_lhs = layer.multiply(gradient, weights, (-1, -1), layer.dtypes[0])

    if recipe.hadamard:
        lhs, cotangent = _mixed(lhs), _mixed(cotangent)
    if recipe.hadamard or key is not None or not _has_no_direction(recipe.gradients):
        gradient = layer.factor(cotangent, recipe.gradients, -2, keys[1])
    activations = lhs if isinstance(lhs, Factor) else layer.factor(lhs, recipe.activations, -2)
    return d_lhs, layer.multiply(activations, gradient, (-2, -2), layer.dtypes[1]), None


@functools.partial(jax.jit, static_argnums=0)
def product(layer: Layer, lhs: Array, rhs: Array | Factor, key: Array | None) -> Array:
    """A `Factor` for `rhs` is used as it is, and gets no gradient. `key` is raw."""
    function = jax.custom_vjp(lambda *operands: _forward(layer, *operands)[0])
    function.defvjp(
        functools.partial(_forward, layer),
        functools.partial(_backward, layer, isinstance(rhs, Factor)),
    )
    return function(lhs, rhs, key)
