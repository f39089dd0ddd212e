"""Published models under `jaxcast.autocast` and under `torch.autocast`, on the CPU.

Each model is written in plain float32 JAX. Each side's error is measured against its own float32.
It needs the packages of `make test-peers`.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file
from timing import against, table

import jaxcast

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import pretrained


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Model(NamedTuple):
    """Both functions take the same weights and inputs."""

    weights: dict[str, np.ndarray]
    inputs: np.ndarray
    in_jax: Callable
    in_torch: Callable


def from_transformers(module):
    """A module's trainable weights, and its last hidden state as a function of such weights."""

    def forward(weights, tokens):
        return torch.func.functional_call(module, weights, (tokens.long(),)).last_hidden_state

    return {name: x.detach().numpy() for name, x in module.named_parameters()}, forward


def minilm():
    module = transformers.BertModel.from_pretrained(pretrained.MODEL, add_pooling_layer=False)
    weights, forward = from_transformers(module)
    tokens = pretrained.load()[1]
    return Model(weights, tokens, pretrained.embed, lambda *xs: forward(*xs).mean(1))


def t5_buckets(length):
    """Each of the nearest 8 distances has a bucket. The next 8 buckets reach to 128."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    distances = np.abs(offsets)
    far = 8 + np.floor(2 * np.log2(np.maximum(distances, 8) / 8)).astype(int)
    return np.where(distances < 8, distances, np.minimum(far, 15)) + 16 * (offsets > 0)


def t5_encoder(weights, tokens):
    def norm(x, gain):
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * gain

    def stacked(name):
        return jnp.stack([weights[f"encoder.block.{i}.layer.{name}.weight"] for i in range(8)])

    attention = {name: stacked(f"0.SelfAttention.{name}") for name in "qkvo"}
    dense = {name: stacked(f"1.DenseReluDense.{name}") for name in ("wi_0", "wi_1", "wo")}
    gains = {"first": stacked("0.layer_norm"), "second": stacked("1.layer_norm")}
    table = weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    bias = table[t5_buckets(tokens.shape[1])].transpose(2, 0, 1)

    def layer(x, w):
        y = norm(x, w["first"])
        q, k, v = ((y @ w[name].T).reshape(*tokens.shape, 6, 64) for name in "qkv")
        shares = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias)
        x += jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(*tokens.shape, -1) @ w["o"].T
        y = norm(x, w["second"])
        return x + (jax.nn.gelu(y @ w["wi_0"].T) * (y @ w["wi_1"].T)) @ w["wo"].T, None

    x, _ = lax.scan(layer, weights["shared.weight"][tokens], attention | dense | gains)
    return norm(x, weights["encoder.final_layer_norm.weight"])


@functools.cache
def flan_t5():
    name = "google/flan-t5-small"
    weights, forward = from_transformers(transformers.T5EncoderModel.from_pretrained(name))
    text = "Translate English to German: " + ", and ".join(pretrained.SENTENCES) + "."
    tokens = transformers.AutoTokenizer.from_pretrained(name)([text]).input_ids
    return Model(weights, np.int32(tokens), t5_encoder, forward)


def resnet18_of(convolve, relu, max_pool, images):
    """The features of ResNet-18, in either library. `convolve` includes the batch norm."""
    x = max_pool(relu(convolve(images, "conv1", "bn1", 2)))
    for block in (f"layer{stage}.{index}." for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if block.endswith(".0.") and block != "layer1.0." else 1
        y = relu(convolve(x, block + "conv1", block + "bn1", stride))
        y = convolve(y, block + "conv2", block + "bn2", 1)
        if stride == 2:
            x = convolve(x, block + "downsample.0", block + "downsample.1", stride)
        x = relu(x + y)
    return x.mean((2, 3))


def resnet18():
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name: x for name, x in stored.items() if name.endswith((".weight", ".bias"))}

    def statistics(norm):
        return stored[f"{norm}.running_mean"], stored[f"{norm}.running_var"]

    def in_jax(w, images):
        def convolve(x, name, norm, stride):
            kernel, (mean, variance) = w[f"{name}.weight"], statistics(norm)
            padding = [(kernel.shape[-1] // 2,) * 2] * 2
            x = lax.conv_general_dilated(x, kernel, (stride, stride), padding)
            gain = w[f"{norm}.weight"] / np.sqrt(variance + 1e-5)
            mean, gain, bias = (it[:, None, None] for it in (mean, gain, w[f"{norm}.bias"]))
            return (x - mean) * gain + bias

        def max_pool(x):
            padding = (0, 0), (0, 0), (1, 1), (1, 1)
            return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)

        features = resnet18_of(convolve, jax.nn.relu, max_pool, images)
        return features @ w["fc.weight"].T + w["fc.bias"]

    def in_torch(w, images):
        def convolve(x, name, norm, stride):
            kernel, (mean, variance) = w[f"{name}.weight"], map(torch.tensor, statistics(norm))
            x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
            return F.batch_norm(x, mean, variance, w[f"{norm}.weight"], w[f"{norm}.bias"])

        features = resnet18_of(convolve, F.relu, lambda x: F.max_pool2d(x, 3, 2, 1), images)
        return F.linear(features, w["fc.weight"], w["fc.bias"])

    # Noise at several scales, so that, as in a photograph, coarse features are the strongest.
    octaves = (normal(4, 3, side, side, seed=side) for side in (2, 4, 8, 16, 32))
    images = sum(jax.image.resize(x, (4, 3, 64, 64), "linear") for x in octaves) / 2
    return Model(weights, np.asarray(images), in_jax, in_torch)


def end_to_end(gradients):
    return np.concatenate([np.ravel(gradients[name]) for name in sorted(gradients)])


def in_precision(function, dtype):
    return function if dtype == "float32" else jaxcast.autocast(function, dtype)


def torch_forward(model, weights, dtype):
    with torch.autocast("cpu", getattr(torch, dtype), enabled=dtype != "float32"):
        return model.in_torch(weights, torch.tensor(model.inputs)).float()


def results(model, dtype):
    """JAX's and PyTorch's."""
    ours = jax.jit(in_precision(model.in_jax, dtype))(model.weights, model.inputs)
    theirs = torch_forward(model, jax.tree.map(torch.tensor, model.weights), dtype)
    return np.asarray(ours), theirs.numpy()


def gradients(model, dtype):
    """Those of every weight. The cotangent is near 1, so PyTorch needs no loss scale."""
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in model.weights.items()}
    result = torch_forward(model, weights, dtype)
    cotangent = normal(*result.shape)
    result.backward(torch.tensor(cotangent))

    def loss(weights, inputs):
        return jnp.vdot(in_precision(model.in_jax, dtype)(weights, inputs), cotangent)

    ours = jax.jit(jax.grad(loss))(model.weights, model.inputs)
    return end_to_end(ours), end_to_end({name: x.grad for name, x in weights.items()})


def error(got, want):
    return np.sqrt(np.square(got - want).sum(dtype=float) / np.square(want).sum(dtype=float))


def errors(run, model, dtypes=("bfloat16", "float16")):
    """For each dtype, our relative error and PyTorch's."""
    exact = run(model, "float32")
    if not error(*exact) < 1e-4:
        raise SystemExit("The model in JAX is not the one in PyTorch.")
    return [tuple(map(error, run(model, dtype), exact)) for dtype in dtypes]


def errors_table():
    """Target: no larger than `torch.autocast`'s."""
    rows = []
    for name, run, model in (
        ("ResNet-18, its logits", results, resnet18),
        ("Flan-T5-small's encoder, its result", results, flan_t5),
        ("the same, its gradient", gradients, flan_t5),
        ("MiniLM, its embeddings", results, minilm),
    ):
        rows.append([name])
        for ours, theirs in errors(run, model()):
            holds = ours <= np.nan_to_num(theirs, nan=np.inf)
            rows[-1] += [against(f"{ours:.3%}", holds), f"{theirs:.3%}".replace("nan%", "NaN")]
    return table(["error of", "bfloat16", "`torch.autocast`", "float16", "`torch.autocast`"], rows)
