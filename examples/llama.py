"""A language model of the Llama family in plain JAX, with a cache of keys and values.

Its parameters are a dictionary. Every matrix is [out, in], as in a Hugging Face checkpoint.

    "embedding"   [vocabulary, width]
    "layers"      a list. An entry is one layer, or several that are stacked and run under `scan`
    "norm"        [width]
    "head"        [vocabulary, width]. Without it, the embedding is the output layer too
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    depth: int
    heads: int
    key_heads: int
    head_width: int
    longest_text: int
    rope_base: float
    norm_epsilon: float


def layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The parameters of one layer. It may also have "lora": a pair (down, up) for any matrix."""
    queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
    return {
        "input_layernorm": (config.width,),
        "self_attn.q_proj": (queries, config.width),
        "self_attn.k_proj": (keys, config.width),
        "self_attn.v_proj": (keys, config.width),
        "self_attn.o_proj": (config.width, queries),
        "post_attention_layernorm": (config.width,),
        "mlp.gate_proj": (config.mlp_width, config.width),
        "mlp.up_proj": (config.mlp_width, config.width),
        "mlp.down_proj": (config.width, config.mlp_width),
    }


class Cache(NamedTuple):
    """Each is [layer, key head, position, head width]."""

    keys: Array
    values: Array


def empty_cache(config: Config, length: int) -> Cache:
    shape = config.depth, config.key_heads, length, config.head_width
    return Cache(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))


def read(
    config: Config, params: Params, tokens: Array, cache: Cache | None = None, start: Any = 0
) -> tuple[Array, Cache | None]:
    """A vector for each token, and the new cache. The cache holds the `start` tokens before."""
    positions = start + jnp.arange(len(tokens))
    frequencies = config.rope_base ** (-np.arange(0, config.head_width, 2) / config.head_width)
    angles = positions[:, None, None] * np.float32(frequencies)
    rotation = jnp.cos(angles), jnp.sin(angles)

    def step(state: Any, layer: Params) -> Any:
        x, cache, index = state
        normed = _norm(config, x, layer["input_layernorm"])
        mixed, cache = _attention(config, layer, normed, positions, rotation, cache, index)
        x += mixed
        x += _mlp(layer, _norm(config, x, layer["post_attention_layernorm"]))
        return (x, cache, index + 1), None

    state = params["embedding"][tokens], cache, 0
    for layer in params["layers"]:
        is_stack = layer["input_layernorm"].ndim == 2
        state, _ = lax.scan(step, state, layer) if is_stack else step(state, layer)
    x, cache, _ = state
    return _norm(config, x, params["norm"]), cache


def logits(params: Params, vectors: Array) -> Array:
    return vectors @ params.get("head", params["embedding"]).T


def loss(config: Config, params: Params, tokens: Array) -> Array:
    """The mean cross-entropy of each token, given those before it."""
    vectors, _ = read(config, params, tokens[:-1])
    scores = jax.nn.log_softmax(logits(params, vectors))
    return -jnp.take_along_axis(scores, tokens[1:, None], axis=1).mean()


def _linear(layer: Params, name: str, x: Array) -> Array:
    y = x @ layer[name].T
    if name in layer.get("lora", {}):
        down, up = layer["lora"][name]
        y += x @ down.T @ up.T
    return y


def _norm(config: Config, x: Array, gain: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_epsilon) * gain


def _mlp(layer: Params, x: Array) -> Array:
    gate = jax.nn.silu(_linear(layer, "mlp.gate_proj", x))
    return _linear(layer, "mlp.down_proj", gate * _linear(layer, "mlp.up_proj", x))


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _attention(
    config: Config,
    layer: Params,
    x: Array,
    positions: Array,
    rotation: tuple[Array, Array],
    cache: Cache | None,
    index: Any,
) -> tuple[Array, Cache | None]:
    queries, keys, values = (
        _linear(layer, f"self_attn.{name}_proj", x).reshape(len(x), -1, config.head_width)
        for name in "qkv"
    )
    queries = _rotated(queries, *rotation).reshape(len(x), config.key_heads, -1, config.head_width)
    keys, values = _rotated(keys, *rotation).swapaxes(0, 1), values.swapaxes(0, 1)
    if cache is not None:
        corner = index, 0, positions[0], 0
        cache = Cache(
            lax.dynamic_update_slice(cache.keys, keys[None], corner),
            lax.dynamic_update_slice(cache.values, values[None], corner),
        )
        keys, values = cache.keys[index], cache.values[index]
    # In a long text, the scores are the largest array. So all else is done before or after them.
    queries = queries.transpose(1, 2, 0, 3) / config.head_width**0.5
    scores = jnp.einsum("kgtd,ksd->kgts", queries, keys)
    scores += jnp.where(jnp.arange(keys.shape[1]) <= positions[:, None], 0, -jnp.inf)
    shares = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = jnp.einsum("kgts,ksd->kgtd", shares, values) / shares.sum(-1, keepdims=True)
    mixed = mixed.transpose(2, 0, 1, 3).reshape(len(x), -1)
    return _linear(layer, "self_attn.o_proj", mixed), cache
