"""Casts with nothing to fuse with, on a CPU: the native kernel, and eager calls."""

from __future__ import annotations

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from casts import DIRECTED, E4M3, E5M2, FP4, Case, checked_cast, default_cast, short
from timing import Call, check, floor, race, table, values

import jaxcast
from jaxcast._backends import choice, libraries

BACKENDS = "stablehlo", "custom_call"
DEFAULT_CASES = [
    *(Case("float32", target) for target in ("bfloat16", "float16", "int32", "int8")),
    Case("int32", "bfloat16"),
    *(Case(source, target) for source in ("float32", "bfloat16") for target in (E4M3, E5M2)),
    *(Case(source, "float32") for source in (E4M3, E5M2)),
]
SATURATING_CASES = [Case(source, E4M3, None, "saturate") for source in ("float32", "bfloat16")]
ROUNDED_CASES = [
    Case("float32", target, rounding)
    for target in ("bfloat16", E4M3)
    for rounding in (*DIRECTED, "stochastic")
]


def _eager(case: Case, host: np.ndarray, x: jax.Array, backend: str = "auto") -> Call:
    """The cast outside `jit`, checked against the reference."""
    modes = {"rounding": case.rounding, "overflow": case.overflow}
    key = jax.random.key(0) if case.rounding == "stochastic" else None

    def call() -> jax.Array:
        result = jaxcast.astype(x, case.target, key=key, backend=backend, **modes)
        return result.block_until_ready()

    bits = None if key is None else jaxcast.random_bits(key, np.arange(min(x.size, 2**21)))
    check(host, call(), case.target, random_bits=bits, **modes)
    return call


def _eager_peers(case: Case, host: np.ndarray, x: jax.Array) -> dict[str, Call]:
    peers = {"jnp": lambda: jnp.astype(x, case.target).block_until_ready()}
    if importlib.util.find_spec("torch"):
        import torch

        tensor = torch.tensor(host.view(np.uint8)).view(getattr(torch, case.source))
        peers["PyTorch"] = lambda: tensor.to(getattr(torch, case.target))
    return peers


def _row(case: Case, size: int) -> list[str]:
    host = values(case.source, size)
    x = jax.device_put(host)
    calls = {backend: checked_cast(case, host, x, backend) for backend in BACKENDS}
    calls |= {"eager": _eager(case, host, x), "floor": floor(case.source, case.target, size)}
    if case in DEFAULT_CASES:
        calls |= _eager_peers(case, host, x)
    times = race(calls, rounds=25)

    def ratio(name: str, other: str) -> str:
        return f"{times[name] / times[other]:.2f}×" if other in times else ""

    floors = [ratio(name, "floor") for name in (*BACKENDS, "eager")]
    peers = [ratio("eager", name) for name in ("jnp", "PyTorch")]
    return [str(case), f"{times['floor'] * 1e6:.0f} µs", *floors, *peers]


def lone_casts_table(size: int = 2**21) -> str:
    """Each way's time over the floor's, and an eager call's over its peers' eager calls."""
    header = ["cast", "floor", "`stablehlo`", "`custom_call`", "eager"]
    header += ["eager, over jnp", "eager, over PyTorch"]
    rows = [_row(case, size) for case in DEFAULT_CASES + SATURATING_CASES + ROUNDED_CASES]
    return f"Kernels for {libraries.load('cpu').instruction_set}.\n\n{table(header, rows)}"


def _eager_speed(case: Case, size: int) -> float:
    host = values(case.source, size)
    x = jax.device_put(host)
    times = race({backend: _eager(case, host, x, backend) for backend in BACKENDS})
    return times["stablehlo"] / times["custom_call"]


def eager_routes_table(size: int = 2**21) -> str:
    """The kernel's speed over StableHLO's, for default casts that it takes only if they are eager.

    A cell has the figure at the route's smallest size, and then that at `size`.
    """

    def cell(case: Case) -> str:
        cast = default_cast(case)
        least = choice.native_from("auto", cast, "cpu", eager=True)
        if least is None or choice.native_from("auto", cast, "cpu"):
            return ""
        return ", ".join(f"{_eager_speed(case, count):.1f}×" for count in (least, size))

    names = ["float32", "bfloat16", "float16", E4M3, "int8", "int32"]
    rows = [
        [short(source), *(cell(Case(source, target)) for target in names)]
        for source in [*names, FP4, "int4"]
    ]
    return table(["from", *(f"to {short(target)}" for target in names)], rows)


if __name__ == "__main__":
    print(lone_casts_table(), eager_routes_table(), sep="\n\n")
