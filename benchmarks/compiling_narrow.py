"""How long a model takes to compile under `dequantizing`, over the dense model's time."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from mixed_precision import MODELS, ON_A_CPU
from timing import against, table

import jaxcast

FORMATS = ("nvfp4", "int4", "int8")


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """To trace, lower and compile, with nothing cached."""
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(function).lower(*arguments).compile()
    return time.perf_counter() - start


def compiling_table() -> str:
    """Target: at most twice the dense model's time."""
    rows = []
    for name, (model, arguments) in MODELS.items():
        params, *batch = arguments(ON_A_CPU, 0)

        def forward(params: Any, batch: Any, model: Any = model) -> Any:
            return model(params, *batch, np.float32)

        runs = {"dense": functools.partial(_seconds, forward, params, batch)}
        for format in FORMATS:
            small, _ = jaxcast.quantize_weights(forward, params, [batch], format, calibrate=False)
            runs[format] = functools.partial(_seconds, jaxcast.dequantizing(forward), small, batch)
        best = np.min([[run() for run in runs.values()] for _ in range(3)], axis=0)
        cells = [against(f"{ratio:.1f}×", ratio <= 2) for ratio in best[1:] / best[0]]
        rows.append([name, f"{best[0]:.2f} s", *cells])
    return table(["time to compile", "dense", *FORMATS], rows)
