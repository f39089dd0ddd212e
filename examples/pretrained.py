"""Runs jaxcast's passes over MiniLM, a real model in plain JAX that knows nothing of jaxcast."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array

import jaxcast

MODEL, LAYERS, HEADS = "sentence-transformers/all-MiniLM-L6-v2", 6, 12
SENTENCES = [
    "a small cat is sleeping on the warm floor",
    "the kitten rests on a rug by the fire",
    "interest rates rose again in the third quarter too",
]


def embed(weights: dict[str, Array], tokens: Array) -> Array:
    """BERT, computed in the dtype of its weights, with a mean over the tokens."""

    def linear(name: str, x: Array) -> Array:
        with jax.named_scope(name):
            return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        with jax.named_scope(name):
            unit = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-12).astype(x.dtype)
            return unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x = norm("embeddings.LayerNorm", x + weights["embeddings.token_type_embeddings.weight"][0])
    for layer in (f"encoder.layer.{i}." for i in range(LAYERS)):
        parts = (linear(f"{layer}attention.self.{part}", x) for part in ("query", "key", "value"))
        q, k, v = (part.reshape(*tokens.shape, HEADS, -1) for part in parts)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / q.shape[-1] ** 0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(x.dtype), v)
        x += linear(layer + "attention.output.dense", mixed.reshape(x.shape))
        x = norm(layer + "attention.output.LayerNorm", x)
        hidden = jax.nn.gelu(linear(layer + "intermediate.dense", x), approximate=False)
        x = norm(layer + "output.LayerNorm", x + linear(layer + "output.dense", hidden))
    return x.astype(jnp.float32).mean(1)


def load() -> tuple[dict[str, Any], np.ndarray]:
    weights = jaxcast.checkpoint.load(hf_hub_download(MODEL, "model.safetensors"))
    with open(hf_hub_download(MODEL, "vocab.txt"), encoding="utf-8") as file:
        ids = {word: i for i, word in enumerate(file.read().splitlines())}
    tokens = [[ids[word] for word in f"[CLS] {text} [SEP]".split()] for text in SENTENCES]
    return {name: x for name, x in weights.items() if x.dtype == np.float32}, np.int32(tokens)


def errors(weights: dict[str, Any], tokens: np.ndarray) -> tuple[dict[str, float], jaxcast.Report]:
    """The relative error of each way of running it, and the audit of float16."""

    def in_float16(weights: dict[str, Array], tokens: Array) -> Array:
        return embed(jax.tree.map(lambda x: x.astype(jnp.float16), weights), tokens)

    simulated = functools.partial(jaxcast.simulate, embed, key=jax.random.key(0))
    audited, report = jaxcast.audit(in_float16)(weights, tokens)
    results = {
        "float16": audited,
        "float16, hardened": jaxcast.harden(in_float16, overflow="saturate")(weights, tokens),
        "autocast, bfloat16": jaxcast.autocast(embed)(weights, tokens),
        "autocast, float16": jaxcast.autocast(embed, "float16")(weights, tokens),
        **{recipe: simulated(recipe)(weights, tokens) for recipe in ("mxfp8", "nvfp4")},
    }
    exact = jax.jit(embed)(weights, tokens)
    size = jnp.linalg.norm(exact)
    return {name: float(jnp.linalg.norm(x - exact) / size) for name, x in results.items()}, report


if __name__ == "__main__":
    found, worst = errors(*load())
    print(worst[:5], end="\n\n")
    for way, error in found.items():
        print(f"{way:18} {error:6.2%} error in the embeddings")
