"""Timing contenders side by side, on a machine that may be noisy."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxcast import reference
from jaxcast._formats.formats import FORMATS, Float
from jaxcast._selfcheck import samples

Call = Callable[[], Any]


def race(
    contenders: Mapping[str, Call], rounds: int = 15, burst: int = 4, patience: float = 1
) -> dict[str, float]:
    """Seconds for each call: the median over rounds of the best of a short burst.

    Every round runs the contenders in a new order. One that has used `patience` seconds sits out.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)
    order, rng = list(contenders), random.Random(0)
    for call in contenders.values():
        call()
    for _ in range(rounds):
        rng.shuffle(order)
        for name in order:
            samples = []
            while len(samples) < burst and spent[name] < patience:
                start = time.perf_counter()
                contenders[name]()
                samples.append(time.perf_counter() - start)
                spent[name] += samples[-1]
            times[name] += [min(samples)] if samples else []
    return {name: statistics.median(samples) for name, samples in times.items()}


def jitted(function: Callable[..., Any], *args: Any) -> Call:
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*args))


def values(dtype: str, size: int) -> np.ndarray:
    """Bell-shaped values like scaled activations, with one in a thousand a large outlier."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(min(size, 2**23), np.float32) * 3
    x[::1000] *= 200
    format = FORMATS[dtype]
    x = x if format.signed else np.abs(x)
    x = x if isinstance(format, Float) else x.clip(format.min, format.max + 0.5).astype(np.int64)
    return np.resize(x.clip(format.min, None).astype(dtype), size)


def floor(source: str, target: str, size: int) -> Call:
    """A jitted integer operation that reads and writes as many bytes as the cast."""
    bits = FORMATS[source].bits, FORMATS[target].bits
    together = 8 // min(bits) if 1 < min(bits) < 8 else 1  # packed elements move as one byte
    wide, narrow = (f"uint{max(together * width, 8)}" for width in bits)
    with jax.enable_x64(True):
        words = jax.device_put(np.arange(size // together, dtype=np.uint32).astype(wide))
    call = jitted(lambda words: lax.convert_element_type(words >> 1, narrow), words)
    return jax.enable_x64(True)(call) if "uint64" in (wide, narrow) else call


def check(x: np.ndarray, got: Any, target: str, **options: Any) -> None:
    """Stops the benchmark unless the result is the reference's, on up to 2**21 elements."""
    x, got = x[: 2**21], got[: 2**21]
    if problem := samples.mismatch(x, got, reference.astype(x, target, **options)):
        raise SystemExit(f"Wrong result for {x.dtype} -> {target}, {options}: {problem}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def against(figure: str, holds: bool) -> str:
    """A table's cell, which stands out if its target is missed."""
    return figure if holds else f"**{figure}, which misses the target**"
