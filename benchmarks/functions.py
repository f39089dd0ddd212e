"""`harden` and `audit` on the gradient of a 12-layer transformer in mixed precision."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from programs import transformer_layer
from timing import jitted, race, table, values

import jaxcast

LAYERS, WIDTH, TOKENS = 12, 256, 256


def _step() -> Callable[..., Any]:
    """A new function each time, of which JAX has no trace."""

    def loss(layers: list[Any], x: jax.Array, gain: jax.Array) -> jax.Array:
        for weights in layers:
            x = transformer_layer(jnp.astype, x, gain, weights)
        return (x.astype(jnp.float32) ** 2).mean()

    return jax.value_and_grad(loss)


def functions_table() -> str:
    def matrix(rows: int, columns: int) -> jax.Array:
        return jnp.asarray(values("float32", rows * columns).reshape(rows, -1).clip(-9, 9)) / 3

    shapes = [(WIDTH * a, WIDTH * b) for a, b in ((1, 3), (1, 1), (1, 4), (4, 1))]
    layers = [[matrix(*shape) / shape[0] for shape in shapes] for _ in range(LAYERS)]
    arguments = layers, matrix(TOKENS, WIDTH).astype("bfloat16"), jnp.ones(WIDTH)

    def tracing(wrap: Callable[[Any], Any]) -> float:
        start = time.perf_counter()
        jax.jit(wrap(_step())).trace(*arguments)
        return time.perf_counter() - start

    plain, hardened = np.median(
        [[tracing(f) for f in (jax.jit, jaxcast.harden)] for _ in range(5)], 0
    )
    audited = jaxcast.audit(_step())
    calls = {
        "plain": jitted(_step(), *arguments),
        "hardened": jitted(jaxcast.harden(_step()), *arguments),
        "audited": lambda: audited(*arguments),
    }
    times = race(calls)
    rows = {
        "a hardened step": times["hardened"] / times["plain"],
        "tracing it": hardened / plain,
        "a second audited call": times["audited"] / times["plain"],
    }
    lines = [[name, f"{ratio:.2f}×"] for name, ratio in rows.items()]
    return table(["12 layers", "time over plain"], lines) + "\n\n" + cached_calls_table()


def cached_calls_table() -> str:
    """The driver's own cost: a call outside `jit` that computes next to nothing."""
    import equinox  # The other tables run without it.

    trees = {
        "a dict": {f"w{i}": jnp.ones(4) for i in range(300)},
        "an Equinox model": equinox.nn.MLP(4, 4, 4, 149, key=jax.random.key(0)),
    }
    lines = []
    for name, tree in trees.items():
        wrappers = {"ours": jaxcast.harden, "theirs": equinox.filter_jit}
        calls = {it: functools.partial(wrap(_one_more), tree) for it, wrap in wrappers.items()}
        times = race(calls, burst=20)
        lines.append([name, f"{times['ours'] / times['theirs']:.2f}×"])
    return table(["a cached call with 300 arrays", "time over equinox.filter_jit"], lines)


def _one_more(tree: Any) -> jax.Array:
    return jax.tree.leaves(tree)[0] + 1
