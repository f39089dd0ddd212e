"""The memory and the time of an Adam step whose state `low_precision` keeps narrow."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import h100
import jax
import numpy as np
import optax
from timing import jitted, race, table, values

from jaxcast import ScaledFormat
from jaxcast.optim import low_precision

STATES = {
    "bfloat16": "bfloat16",
    "MXFP8": "mxfp8_e4m3",
    "int8, blocks of 128": ScaledFormat("int8", 128),
    "NVFP4": "nvfp4",
}
EMBEDDING = [jax.ShapeDtypeStruct((50257, 4096), "bfloat16")]


def transformer(layers: int, width: int) -> list[jax.ShapeDtypeStruct]:
    """The matrices of a model with so many layers."""
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes] * layers


def adam(state: Any) -> optax.GradientTransformation:
    return low_precision(optax.adam(1e-3), key=np.uint32([0, 1]), state=state)


def step_of(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def _count(params: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(params))


def stored_bytes(optimizer: optax.GradientTransformation, params: Any) -> float:
    """The weights and the state, for each parameter."""
    leaves = jax.tree.leaves((params, jax.eval_shape(optimizer.init, params)))
    return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in leaves) / 8 / _count(params)


def cpu_temporaries(optimizer: optax.GradientTransformation, params: Any) -> float:
    """Bytes for each parameter, with the old weights and state donated, as in training."""
    step = jax.jit(step_of(optimizer), donate_argnums=(0, 1))
    program = step.lower(params, jax.eval_shape(optimizer.init, params), params).compile()
    return program.memory_analysis().temp_size_in_bytes / _count(params)


def h100_temporaries(optimizer: optax.GradientTransformation, params: Any) -> float:
    """Bytes for each parameter, as compiled for an H100. Nothing runs."""
    cost = h100.cost(step_of(optimizer), params, jax.eval_shape(optimizer.init, params), params)
    return cost.temporary_bytes / _count(params)


def optimizer_table(layers: int = 6, width: int = 256) -> str:
    """The target is under 2 bytes a parameter of temporaries, in both columns."""
    model = transformer(layers, width)
    timed = [
        jax.device_put(values("bfloat16", x.size).reshape(x.shape)) for x in transformer(1, 512)
    ]
    optimizers = {name: adam(state) for name, state in {"float32": None, **STATES}.items()}
    times = race(
        {
            name: jitted(step_of(optimizer), timed, jax.jit(optimizer.init)(timed), timed)
            for name, optimizer in optimizers.items()
        },
        rounds=5,
    )
    has_plugin = importlib.util.find_spec("jax_cuda13_plugin") is not None
    rows = [
        [
            name,
            f"{stored_bytes(optimizer, model):.2f}",
            f"{cpu_temporaries(optimizer, model):.2f}",
            f"{h100_temporaries(optimizer, EMBEDDING):.2f}" if has_plugin else "no CUDA plugin",
            f"{times[name] / times['float32']:.1f}×",
        ]
        for name, optimizer in optimizers.items()
    ]
    header = [
        "Adam's state",
        "bytes a parameter stored",
        f"temporaries on the CPU, {layers} layers",
        "temporaries on an H100, one 50257 × 4096 matrix",
        "CPU time over float32 state",
    ]
    return table(header, rows)


if __name__ == "__main__":
    print(optimizer_table())
