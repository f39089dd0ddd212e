"""`autocast` on the gradients of three models, against the same models written in bfloat16.

Each model takes a `dtype`, and uses it as Flax's layers do. Weights are stored in float32 and cast
where they are used. Norms compute in float32 and return `dtype`. Attention's scores and the logits
are float32 sums, and softmax and the loss are float32. All else is `dtype`, the residual stream
too. `autocast` is given the model with `dtype=float32`.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import h100
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from timing import against, table

import jaxcast

LAYERS, HEAD_WIDTH, VOCABULARY, CLASSES = 4, 64, 256, 100
STAGES, BLOCKS_IN_A_STAGE = 3, 2

Params = dict[str, Any]


class Size(NamedTuple):
    sequences: int
    tokens: int
    width: int
    images: int
    pixels: int
    channels: int


ON_A_CPU = Size(sequences=4, tokens=64, width=128, images=8, pixels=32, channels=16)
ON_AN_H100 = Size(sequences=8, tokens=1024, width=1024, images=128, pixels=64, channels=64)


def _norm(params: Params, x: Array, axes: tuple[int, ...]) -> Array:
    wide = x.astype(jnp.float32)
    mean = wide.mean(axes, keepdims=True)
    variance = jnp.maximum(0, jnp.square(wide).mean(axes, keepdims=True) - jnp.square(mean))
    factor = lax.rsqrt(variance + 1e-6) * params["scale"]
    return ((x - mean) * factor + params["bias"]).astype(x.dtype)


_layer_norm = functools.partial(_norm, axes=(-1,))
_batch_norm = functools.partial(_norm, axes=(0, 1, 2))


def _dense(params: Params, x: Array) -> Array:
    return x @ params["kernel"].astype(x.dtype) + params["bias"].astype(x.dtype)


def _cross_entropy(head: Params, x: Array, labels: Array) -> Array:
    logits = jnp.matmul(x, head["kernel"].astype(x.dtype), preferred_element_type=jnp.float32)
    logs = jax.nn.log_softmax(logits + head["bias"])
    return -jnp.take_along_axis(logs, labels[..., None], -1).mean()


def _attention(params: Params, x: Array) -> Array:
    heads = (*x.shape[:2], -1, HEAD_WIDTH)
    q, k, v = (_dense(params[name], x).reshape(heads) for name in ("query", "key", "value"))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q / HEAD_WIDTH**0.5, k, preferred_element_type="float32")
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, jnp.finfo(jnp.float32).min)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(x.dtype), v)
    return _dense(params["out"], mixed.reshape(x.shape))


def _layer(params: Params, x: Array) -> Array:
    x += _attention(params, _layer_norm(params["first_norm"], x))
    hidden = jax.nn.gelu(_dense(params["up"], _layer_norm(params["second_norm"], x)))
    return x + _dense(params["down"], hidden)


def transformer(params: Params, tokens: Array, labels: Array, dtype: Any) -> Array:
    """A list of layers is unrolled, and stacked layers run in a `scan`."""
    x = params["embedding"].astype(dtype)[tokens] + params["positions"].astype(dtype)
    if isinstance(params["layers"], list):
        for layer in params["layers"]:
            x = _layer(layer, x)
    else:
        x, _ = lax.scan(lambda x, layer: (_layer(layer, x), None), x, params["layers"])
    return _cross_entropy(params["head"], _layer_norm(params["norm"], x), labels)


def _convolution(params: Params, x: Array, stride: int = 1) -> Array:
    kernel, layout = params["kernel"].astype(x.dtype), ("NHWC", "HWIO", "NHWC")
    x = lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)
    return _batch_norm(params["norm"], x)


def residual_network(params: Params, images: Array, labels: Array, dtype: Any) -> Array:
    x = jax.nn.relu(_convolution(params["stem"], images.astype(dtype)))
    for block in params["blocks"]:
        stride = 2 if "shortcut" in block else 1
        y = _convolution(block["second"], jax.nn.relu(_convolution(block["first"], x, stride)))
        if "shortcut" in block:
            x = _convolution(block["shortcut"], x, stride)
        x = jax.nn.relu(x + y)
    return _cross_entropy(params["head"], x.mean((1, 2)), labels)


class _Initializer:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape: int, deviation: float = 1) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) * np.float32(deviation)

    def labels(self, count: int, *shape: int) -> np.ndarray:
        return self.rng.integers(count, size=shape, dtype=np.int32)

    def norm(self, width: int) -> Params:
        scale, bias = self.normal(2, width, deviation=0.1)
        return {"scale": 1 + scale, "bias": bias}

    def dense(self, inputs: int, outputs: int) -> Params:
        kernel = self.normal(inputs, outputs, deviation=inputs**-0.5)
        return {"kernel": kernel, "bias": self.normal(outputs, deviation=0.1)}

    def convolution(self, side: int, inputs: int, outputs: int) -> Params:
        kernel = self.normal(side, side, inputs, outputs, deviation=inputs**-0.5 / side)
        return {"kernel": kernel, "norm": self.norm(outputs)}


def _transformer_arguments(size: Size, seed: int) -> tuple[Params, Any, Any]:
    new, width = _Initializer(seed), size.width

    def layer() -> Params:
        attention = {name: new.dense(width, width) for name in ("query", "key", "value", "out")}
        norms = {"first_norm": new.norm(width), "second_norm": new.norm(width)}
        feed_forward = {"up": new.dense(width, 4 * width), "down": new.dense(4 * width, width)}
        return attention | norms | feed_forward

    params = {
        "embedding": new.normal(VOCABULARY, width),
        "positions": new.normal(size.tokens, width),
        "layers": [layer() for _ in range(LAYERS)],
        "norm": new.norm(width),
        "head": new.dense(width, VOCABULARY),
    }
    tokens, labels = new.labels(VOCABULARY, 2, size.sequences, size.tokens)
    return params, tokens, labels


def _stacked_arguments(size: Size, seed: int) -> tuple[Params, Any, Any]:
    params, tokens, labels = _transformer_arguments(size, seed)
    stacked = jax.tree.map(lambda *layers: np.stack(layers), *params["layers"])
    return params | {"layers": stacked}, tokens, labels


def _residual_arguments(size: Size, seed: int) -> tuple[Params, Any, Any]:
    new, blocks, inputs = _Initializer(seed), [], size.channels
    for index in range(STAGES * BLOCKS_IN_A_STAGE):
        outputs = size.channels * 2 ** (index // BLOCKS_IN_A_STAGE)
        block = {
            "first": new.convolution(3, inputs, outputs),
            "second": new.convolution(3, outputs, outputs),
        }
        if outputs != inputs:
            block["shortcut"] = new.convolution(1, inputs, outputs)
        blocks.append(block)
        inputs = outputs
    stem, head = new.convolution(3, 3, size.channels), new.dense(inputs, CLASSES)
    images = new.normal(size.images, size.pixels, size.pixels, 3)
    return {"stem": stem, "blocks": blocks, "head": head}, images, new.labels(CLASSES, size.images)


#: Each model's loss, and a function from a size and a seed to its arguments.
MODELS: dict[str, tuple[Callable[..., Array], Callable[[Size, int], Any]]] = {
    "transformer, unrolled": (transformer, _transformer_arguments),
    "transformer, in a `scan`": (transformer, _stacked_arguments),
    "residual network": (residual_network, _residual_arguments),
}


def gradients(loss: Callable[..., Array]) -> dict[str, Callable[..., Any]]:
    """The contenders. They are new functions each time, of which JAX has no trace."""

    def written_in(dtype: Any) -> Callable[..., Array]:
        # A pass would see through a `functools.partial`, to a function that it has traced.
        return lambda *arguments: loss(*arguments, dtype=dtype)

    losses = {
        "float32": written_in(jnp.float32),
        "by hand": written_in(jnp.bfloat16),
        "bfloat16": jaxcast.autocast(written_in(jnp.float32), "bfloat16"),
        "float16": jaxcast.autocast(written_in(jnp.float32), "float16"),
    }
    return {name: jax.grad(function) for name, function in losses.items()}


def _errors(loss: Callable[..., Array], batches: list[Any]) -> dict[str, float]:
    """The norm of each gradient's difference from float32's, over the norm of float32's."""

    def flattened(gradient: Callable[..., Any], **options: Any) -> np.ndarray:
        compiled = jax.jit(gradient, compiler_options=options)
        leaves = jax.tree.leaves([compiled(*arguments) for arguments in batches])
        return np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=np.float64)

    found = {name: flattened(gradient) for name, gradient in gradients(loss).items()}
    # On a CPU, XLA skips roundings that the model asks for, such as that of a convolution's result.
    found["as written"] = flattened(gradients(loss)["by hand"], xla_allow_excess_precision=False)
    exact = found.pop("float32")
    return {name: np.linalg.norm(x - exact) / np.linalg.norm(exact) for name, x in found.items()}


def _seconds_to_trace(loss: Callable[..., Array], arguments: Any) -> dict[str, float]:
    """The median over rounds, in each of which every contender is traced afresh."""

    def seconds(gradient: Callable[..., Any]) -> float:
        start = time.perf_counter()
        jax.jit(gradient).trace(*arguments)
        return time.perf_counter() - start

    rounds = [
        {name: seconds(gradient) for name, gradient in gradients(loss).items()} for _ in range(5)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}


def _cells(figures: dict[str, float], pattern: str) -> list[str]:
    """The figure by hand, and then each of `autocast`'s with its ratio to that."""
    by_hand = figures["by hand"]
    ours = (figures[name] for name in ("bfloat16", "float16"))
    return [pattern.format(by_hand), *(f"{pattern.format(x)} ({x / by_hand:.2f}×)" for x in ours)]


_COLUMNS = ["bfloat16 by hand", "`autocast`, bfloat16", "`autocast`, float16"]


def cpu_table() -> str:
    """The error against float32 over four seeds, and the time to trace."""
    errors, errors_as_written, times = [], [], []
    for name, (loss, arguments) in MODELS.items():
        batches = [arguments(ON_A_CPU, seed) for seed in range(4)]
        found = _errors(loss, batches)
        errors.append([name, "error", *_cells(found, "{:.2%}")])
        cells = _cells(found | {"by hand": found["as written"]}, "{:.2%}")
        errors_as_written.append([name, "error, with no rounding skipped", *cells])
        seconds = _seconds_to_trace(loss, batches[0])
        times.append([name, "time to trace", *_cells(seconds, "{:.3f} s")])
    return table(["gradient of", "measure", *_COLUMNS], errors + errors_as_written + times)


def h100_table() -> str:
    """Temporaries and kernels, as compiled for an H100. Needs JAX's CUDA plugin, but no GPU.

    Target: bfloat16's temporaries are at most 1.15 times those by hand, and less under `scan`.
    """
    temporaries, kernels = [], []
    for name, (loss, arguments) in MODELS.items():
        batch = arguments(ON_AN_H100, 0)
        costs = {way: h100.cost(gradient, *batch) for way, gradient in gradients(loss).items()}
        sizes = {way: cost.temporary_bytes / 2**20 for way, cost in costs.items()}
        counts: dict[str, float] = {way: cost.kernels for way, cost in costs.items()}
        for rows, measure, figures in (
            (temporaries, "temporaries, MiB", sizes),
            (kernels, "kernels", counts),
        ):
            rows.append([name, measure, f"{figures['float32']:.0f}", *_cells(figures, "{:.0f}")])
        ratio = sizes["bfloat16"] / sizes["by hand"]
        holds = ratio < 1 if "scan" in name else ratio <= 1.15
        temporaries[-1][-2] = against(temporaries[-1][-2], holds)
    return table(["gradient of", "measure", "float32", *_COLUMNS], temporaries + kernels)


def recipes_h100_table() -> str:
    """The temporaries of `autocast(simulate(fn, recipe))`, as compiled for an H100.

    Target: fewer than those of `autocast(fn)`, in bfloat16.
    """

    def in_float32(*arguments: Any) -> Array:
        return transformer(*arguments, dtype=jnp.float32)

    def mebibytes(loss: Callable[..., Array], batch: Any) -> float:
        return h100.cost(jax.grad(jaxcast.autocast(loss)), *batch).temporary_bytes / 2**20

    recipes, rows = ("fp8", "mxfp8"), []
    for name, (loss, arguments) in MODELS.items():
        if loss is not transformer:
            continue
        batch = arguments(ON_AN_H100, 0)
        plain = mebibytes(in_float32, batch)
        sizes = [mebibytes(jaxcast.simulate(in_float32, recipe), batch) for recipe in recipes]
        cells = [against(f"{size:.0f} ({size / plain:.2f}×)", size < plain) for size in sizes]
        rows.append([name, f"{plain:.0f}", *cells])
    columns = [f"with `{recipe}` layers" for recipe in recipes]
    return table(["temporaries of the gradient, MiB", "`autocast`, bfloat16", *columns], rows)
