"""A training step in each recipe, beside the same recipe written plainly in jax.numpy."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scaled import plain_dequantize, plain_quantize
from timing import jitted, race, table, values
from whole import compile_seconds

import jaxcast
from jaxcast._matmul.recipes import NAMED
from jaxcast._matmul.rounding import HADAMARD

MATRIX = ((1,), (0,)), ((), ())


def _plain_round(x: jax.Array, format: Any, key: Any = None) -> jax.Array:
    """With blocks along the last axis. Stochastic fp4 adds noise of the local step's size."""
    if format is None:
        return x
    if key is None:
        return plain_dequantize(format, *plain_quantize(format, x, stored=False))
    _, scale, tensor, _ = plain_quantize(format, x)
    step = scale.astype(x.dtype) * tensor
    scaled = jnp.clip(x.reshape(*step.shape[:-1], -1) / step, -6, 6)
    spacing = jnp.where(jnp.abs(scaled) < 2, 0.5, jnp.where(jnp.abs(scaled) < 4, 1, 2))
    noisy = jnp.floor(scaled / spacing + jax.random.uniform(key, scaled.shape)) * spacing
    return (noisy * step).reshape(x.shape)


def plain_dot(recipe: jaxcast.Recipe, x: jax.Array, w: jax.Array, key: jax.Array) -> jax.Array:
    a, b, c = recipe.activations, recipe.weights, recipe.gradients

    def mixed(x: jax.Array) -> jax.Array:
        return (x.reshape(-1, 16) @ HADAMARD.T).reshape(x.shape) if recipe.hadamard else x

    def backward(kept: Any, g: jax.Array) -> tuple[Any, ...]:
        x, w, key = kept
        keys = jax.random.split(key) if recipe.stochastic_gradients else (None, None)
        d_x = _plain_round(g, c, keys[0]) @ _plain_round(w, b).T
        return d_x, _plain_round(mixed(x.T), a) @ _plain_round(mixed(g.T), c, keys[1]).T, None

    dot = jax.custom_vjp(lambda x, w, key: _plain_round(x, a) @ _plain_round(w.T, b).T)
    dot.defvjp(lambda *operands: (dot(*operands), operands), backward)
    return dot(x, w, key)


def _step(dot: Any, weights: list[jax.Array], x: jax.Array, key: jax.Array) -> Any:
    def loss(weights: list[jax.Array]) -> jax.Array:
        y = x
        for w, own in zip(weights, jax.random.split(key, len(weights)), strict=True):
            y = jnp.tanh(dot(y, w, own))
        return (y**2).mean()

    return jax.grad(loss)(weights)


def recipes_table(width: int, tokens: int) -> str:
    x = jnp.asarray(values("float32", tokens * width).reshape(tokens, -1).clip(-9, 9)) / 3
    weights = [jnp.roll(x[:width], i, 0).T / np.sqrt(width) for i in range(8)]
    key, rows = jax.random.key(0), []
    for name, recipe in NAMED.items():
        ours = functools.partial(
            _step, lambda x, w, key, r=recipe: jaxcast.dot_general(x, w, MATRIX, recipe=r, key=key)
        )
        steps = {
            "ours": ours,
            "plain": functools.partial(_step, functools.partial(plain_dot, recipe)),
            "float32": functools.partial(_step, lambda x, w, key: x @ w),
        }
        calls = {label: jitted(step, weights[:4], x, key) for label, step in steps.items()}
        first, second = (np.ravel(calls[label]()[0]) for label in ("ours", "plain"))
        if not np.corrcoef(first, second)[0, 1] > 0.8:
            raise SystemExit(f"The gradients of {name} are unlike those of the plain version.")
        times = race(calls)
        few, many = (compile_seconds(ours, weights[:count], x, key) for count in (2, 8))
        ratios = times["plain"] / times["ours"], times["ours"] / times["float32"], many / few
        rows.append([name, *(f"{ratio:.2f}×" for ratio in ratios)])
    header = ["recipe", "speed over plain", "time over float32", "compiling 8 layers over 2"]
    return table(header, rows)
