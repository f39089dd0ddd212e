"""Three kinds of language model in bfloat16, under `jaxcast.autocast` and `torch.autocast`.

A trained model's scores and logits are large and differ by little, which random weights do not
show. Each model is written in plain float32 JAX. It needs the packages of `make test-peers`.
"""

from __future__ import annotations

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from jax import Array, lax
from timing import against, table

import jaxcast

#: Two chapters of the manual that Python's `help` shows.
TEXT = topics["objects"] + topics["execmodel"]

#: By the names that Transformers gives them.
Weights = dict[str, Array]


def _layer_norm(w: Weights, name: str, x: Array) -> Array:
    unit = jax.nn.standardize(x, epsilon=1e-5, algorithm="stable")
    return unit * w[f"{name}.weight"] + w[f"{name}.bias"]


def _linear(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def _rotated(x: Array, width: int, base: float) -> Array:
    """Turns the first `width` elements of each head by angles that grow with the position."""
    frequencies = np.float32(base ** (-np.arange(0, width, 2) / width))
    angles = (jnp.arange(len(x), dtype=np.float32)[:, None] @ frequencies[None])[:, None]
    first, second, rest = jnp.split(x, [width // 2, width], -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _attention(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(len(q), -1)


def pythia(w: Weights, tokens: Array) -> Array:
    x = w["gpt_neox.embed_in.weight"][tokens]
    for layer in (f"gpt_neox.layers.{i}." for i in range(6)):
        y = _layer_norm(w, layer + "input_layernorm", x)
        fused = _linear(w, layer + "attention.query_key_value", y).reshape(len(x), 8, -1)
        q, k, v = jnp.split(fused, 3, -1)
        mixed = _attention(_rotated(q, 16, 1e4), _rotated(k, 16, 1e4), v)
        y = _layer_norm(w, layer + "post_attention_layernorm", x)
        hidden = jax.nn.gelu(_linear(w, layer + "mlp.dense_h_to_4h", y), approximate=False)
        x += _linear(w, layer + "attention.dense", mixed)
        x += _linear(w, layer + "mlp.dense_4h_to_h", hidden)
    return _layer_norm(w, "gpt_neox.final_layer_norm", x) @ w["head"].T


def gpt2(w: Weights, tokens: Array) -> Array:
    def dense(name: str, x: Array) -> Array:
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["head"][tokens] + w["transformer.wpe.weight"][: len(tokens)]
    for layer in (f"transformer.h.{i}." for i in range(12)):
        fused = dense(layer + "attn.c_attn", _layer_norm(w, layer + "ln_1", x))
        x += dense(layer + "attn.c_proj", _attention(*jnp.split(fused.reshape(-1, 36, 64), 3, 1)))
        hidden = jax.nn.gelu(dense(layer + "mlp.c_fc", _layer_norm(w, layer + "ln_2", x)))
        x += dense(layer + "mlp.c_proj", hidden)
    return _layer_norm(w, "transformer.ln_f", x) @ w["head"].T


def smollm2(w: Weights, tokens: Array) -> Array:
    def norm(name: str, x: Array) -> Array:
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    x = w["head"][tokens]
    for layer in (f"model.layers.{i}." for i in range(30)):
        y = norm(layer + "input_layernorm", x)
        parts = (_linear(w, f"{layer}self_attn.{name}_proj", y) for name in "qkv")
        q, k, v = (part.reshape(len(x), -1, 64) for part in parts)
        mixed = _attention(_rotated(q, 64, 1e5), _rotated(k, 64, 1e5), v)
        x += _linear(w, layer + "self_attn.o_proj", mixed)
        y = norm(layer + "post_attention_layernorm", x)
        gate, up = (_linear(w, f"{layer}mlp.{name}_proj", y) for name in ("gate", "up"))
        x += _linear(w, layer + "mlp.down_proj", jax.nn.silu(gate) * up)
    return norm("model.norm", x) @ w["head"].T


PYTHIA = "EleutherAI/pythia-70m"
MODELS: dict[str, Callable[[Weights, Array], Array]] = {
    PYTHIA: pythia,
    "openai-community/gpt2": gpt2,
    "HuggingFaceTB/SmolLM2-135M-Instruct": smollm2,
}


class Score(NamedTuple):
    perplexity: float
    #: The mean KL divergence of the next token's distribution from that in Transformers' float32.
    divergence: float


def scores(name: str, length: int = 512) -> dict[str, Score]:
    """Those of our float32, of `jaxcast.autocast` and of `torch.autocast`, on `length` tokens."""
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer in module.modules():
        if isinstance(layer, transformers.Conv1D):
            # The same values. In GPT-2's own layout, many CPUs take minutes in bfloat16.
            layer.weight.data = layer.weight.data.T.contiguous().T
    tokens = np.int32(transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids)
    given, wanted = tokens[:length], tokens[1 : length + 1]

    def in_torch(is_narrow: bool) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=is_narrow, cache_enabled=False):
            return module(torch.tensor(given[None]).long()).logits[0].float().numpy()

    exact = torch.tensor(in_torch(False)).double().log_softmax(-1)

    def score(logits: Any) -> Score:
        logs = torch.tensor(np.asarray(logits)).double().log_softmax(-1)
        perplexity = logs[np.arange(length), wanted].mean().neg().exp()
        return Score(perplexity.item(), (exact.exp() * (exact - logs)).sum(-1).mean().item())

    head = module.get_output_embeddings().weight
    named = (("head" if x is head else key, x) for key, x in module.named_parameters())
    weights = {key: x.detach().numpy() for key, x in named}
    found = {
        "float32": score(jax.jit(MODELS[name])(weights, given)),
        "jaxcast": score(jaxcast.autocast(MODELS[name])(weights, given)),
        "torch": score(in_torch(True)),
    }
    if not found["float32"].divergence < found["jaxcast"].divergence / 100:
        raise SystemExit(f"{name} is not the model in Transformers, or was not narrowed: {found}")
    return found


def divergence_table() -> str:
    """Targets: at most half of PyTorch's divergence, and 1.2 times float32's perplexity."""
    rows = []
    for name in MODELS:
        wide, ours, theirs = scores(name).values()
        rows.append(
            [
                name,
                f"{wide.perplexity:.2f}",
                against(f"{ours.perplexity:.2f}", ours.perplexity <= 1.2 * wide.perplexity),
                f"{theirs.perplexity:.2f}",
                against(f"{ours.divergence:.3g}", ours.divergence <= theirs.divergence / 2),
                f"{theirs.divergence:.3g}",
            ]
        )
    columns = ["`autocast`", "`torch.autocast`"]
    perplexities = [f"perplexity, {way}" for way in ("float32", *columns)]
    return table(["model", *perplexities, *(f"divergence, {way}" for way in columns)], rows)
