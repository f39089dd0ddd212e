"""Trains a small transformer on Python's standard library, in each kind of low precision."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from tqdm import tqdm

import jaxcast

WIDTH, HEADS, LAYERS, LENGTH, BATCH = 128, 4, 2, 64, 8
TILES = jaxcast.ScaledFormat("float4_e2m1fn", (16, 16), scale="float8_e4m3fn", tensor_scale=True)


@dataclasses.dataclass(frozen=True)
class Setup:
    recipe: str | jaxcast.Recipe | None = None
    weights: str = "float32"
    state: str | None = None  # for `low_precision`; without it, Optax keeps the weights' dtype
    autocast: str | None = None  # the dtype of the products that have no recipe


SETUPS = {
    "float32": Setup(),
    "autocast_bf16": Setup(autocast="bfloat16"),
    "autocast_f16": Setup(autocast="float16"),
    "autocast_fp8": Setup("fp8", autocast="bfloat16"),  # fp8 layers, and 16-bit attention
    **{name: Setup(name) for name in ("int8", "fp8", "fp8_blockwise", "mxfp8", "nvfp4")},
    "nvfp4_nearest": Setup(jaxcast.Recipe("nvfp4", TILES, "nvfp4", hadamard=True)),
    "bf16_state": Setup(None, "bfloat16", "bfloat16"),
    "mxfp8_state": Setup(None, "bfloat16", "mxfp8_e4m3"),
    "bf16_nearest": Setup(None, "bfloat16"),
}


@functools.cache
def corpus() -> tuple[np.ndarray, np.ndarray]:
    """Bytes to train on, and those of other modules to judge by."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = b"".join(file.read_bytes() for file in files[::8])
    train = b"".join(file.read_bytes() for file in files if file not in files[::8])
    return np.frombuffer(train, np.uint8), np.frombuffer(held_out, np.uint8)


def batches(text: np.ndarray, count: int, seed: int) -> np.ndarray:
    starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(count, BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)]


def initial(key: Array) -> dict[str, Any]:
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    keys = iter(jax.random.split(key, 7))

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), shape) / np.sqrt(shape[-2])

    layers = {name: normal(LAYERS, a * WIDTH, b * WIDTH) for name, (a, b) in shapes.items()}
    tables = {"bytes": normal(256, WIDTH) * 4, "places": normal(LENGTH, WIDTH)}
    return {"layers": layers, "head": normal(WIDTH, 256), **tables}


def loss(params: dict[str, Any], tokens: Array, key: Array, recipe: Any) -> Array:
    """In nats a byte. As in published runs, the tables, attention and head have no recipe."""
    params = jaxcast.tree.astype(params, jnp.float32)
    norm = functools.partial(jax.nn.standardize, epsilon=1e-5)

    def layer(x: Array, item: tuple[dict[str, Array], Array]) -> tuple[Array, None]:
        weights, layer_key = item
        keys = dict(zip(weights, jax.random.split(layer_key, 4), strict=True))

        def linear(x: Array, name: str) -> Array:
            numbers = ((2,), (0,)), ((), ())
            return jaxcast.dot_general(x, weights[name], numbers, recipe=recipe, key=keys[name])

        heads = jnp.split(linear(norm(x), "qkv").reshape(BATCH, LENGTH, 3 * HEADS, -1), 3, axis=2)
        x += linear(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape), "out")
        return x + linear(jax.nn.relu(linear(norm(x), "up")), "down"), None

    x = params["bytes"][tokens[:, :-1]] + params["places"]
    x, _ = lax.scan(layer, x, (params["layers"], jax.random.split(key, LAYERS)))
    logits = norm(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def loss_of(setup: Setup) -> Callable[[dict[str, Any], Array, Array], Array]:
    model = functools.partial(loss, recipe=setup.recipe)
    if setup.autocast is None:
        return model
    # `where` keeps the logits in float32.
    return jaxcast.autocast(model, setup.autocast, where=lambda site: "head" not in site.weight)


def trainer(setup: Setup, steps: int) -> Callable[[int], tuple[np.ndarray, float, float]]:
    """A function from a seed to the training losses, the held-out loss, and bytes a parameter."""
    model = loss_of(setup)

    @jax.jit
    def run(key: Array, training: Array, held_out: Array) -> tuple[Array, Array, Any]:
        start_key, optimizer_key, step_key = jax.random.split(key, 3)
        rate = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps)
        optimizer = optax.adam(rate)
        if setup.state:
            optimizer = jaxcast.optim.low_precision(optimizer, key=optimizer_key, state=setup.state)

        def step(carry: Any, item: Any) -> tuple[Any, Array]:
            params, state = carry
            value, grads = jax.value_and_grad(model)(params, *item)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), value

        params = jaxcast.tree.astype(initial(start_key), setup.weights)
        items = training, jax.random.split(step_key, steps)
        (params, state), curve = lax.scan(step, (params, optimizer.init(params)), items)
        final = lax.map(lambda tokens: model(params, tokens, step_key), held_out)
        return curve, final.mean(), (params, state)

    def train(seed: int) -> tuple[np.ndarray, float, float]:
        data = batches(corpus()[0], steps, seed), batches(corpus()[1], 1 + steps // 10, 0)
        curve, final, kept = run(jax.random.key(seed), *data)
        count = sum(x.size for x in jax.tree.leaves(kept[0]))
        return np.asarray(curve), float(final), sum(x.nbytes for x in jax.tree.leaves(kept)) / count

    return train


def plot(curves: dict[str, np.ndarray], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    first = next(iter(curves))
    window = np.ones(1 + len(curves[first]) // 16)
    for name, curve in curves.items():
        style = "--" if "nearest" in name else ":" if "autocast" in name else "-"
        for axes, values in ((left, curve), (right, curve - curves[first])):
            smooth = np.convolve(values, window / window.size, "valid")
            axes.plot(smooth, style, label=name)
    left.set(xlabel="step", ylabel="training loss, nats a byte")
    right.set(xlabel="step", ylabel=f"loss above that of {first}")
    left.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="where to draw the loss curves")
    options = parser.parse_args()
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds must be 1 or more")
    curves, baseline = {}, None
    print("setup          held-out loss  spread over first bytes a parameter")
    for name in tqdm(options.only, "Training", leave=False):
        train = trainer(SETUPS[name], options.steps)
        runs = [train(seed) for seed in range(options.seeds)]
        losses, finals, sizes = map(np.array, zip(*runs, strict=True))
        curves[name], mean = losses.mean(0), finals.mean()
        baseline = baseline or mean
        figures = f"{mean:13.3f} {np.ptp(finals):7.3f} {mean / baseline - 1:+10.1%}"
        tqdm.write(f"{name:14} {figures} {sizes[0]:17.2f}")
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
