"""The cost of `in_float64`, `emulate` and `audit_rounding`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from timing import jitted, race, table

import jaxcast

STEPS = 20


def gaussian_process(points: Array) -> Array:
    kernel = jnp.exp(-50 * (points[:, None] - points) ** 2) + 1e-4 * jnp.eye(len(points))
    values = jnp.sin(6 * points)
    return jax.scipy.stats.multivariate_normal.logpdf(values, 0 * values, kernel)


def pendulums(angles: Array) -> Array:
    def step(state: tuple[Array, Array], _: None) -> Any:
        angle, speed = state
        speed -= 0.01 * jnp.sin(angle)
        return (angle + 0.01 * speed, speed), None

    return lax.scan(step, (angles, 0 * angles), length=200)[0][0].sum()


def float64_table() -> str:
    cases = {
        "a Gaussian process's likelihood, 500 points": (gaussian_process, 500),
        "200 steps of 4,096 pendulums": (pendulums, 4096),
        "`logsumexp` of 2²⁰ values": (jax.nn.logsumexp, 2**20),
    }
    rows = []
    for name, (function, size) in cases.items():
        x = np.linspace(0, 1, size, dtype=np.float32)
        with jax.enable_x64(True):
            wide = jnp.asarray(x, np.float64)
        row = [name]
        for transform in (lambda it: it), jax.grad, jax.value_and_grad:
            ours = jitted(transform(jaxcast.in_float64(function)), jnp.asarray(x))
            flag = jax.enable_x64(True)(jitted(transform(function), wide))
            for got, want in zip(jax.tree.leaves(ours()), jax.tree.leaves(flag()), strict=True):
                want = np.asarray(want)
                np.testing.assert_allclose(got, want, 1e-6, 1e-6 * np.abs(want).max())
            times = race({"ours": ours, "flag": flag}, 25)
            row.append(f"{times['ours'] / times['flag']:.2f}×")
        rows.append(row)
    return table(["`in_float64`'s time over the flag's", "value", "gradient", "both"], rows)


def newton_step(x: Any, a: Any, rounded: Callable[[Any], Any]) -> Any:
    return rounded(rounded(x + rounded(a / x)) * 0.5)


def emulate_table(size: int = 2**18) -> str:
    a = np.random.default_rng(0).uniform(1, 100, size).astype(np.float16)

    def roots(a: Any, rounded: Callable[[Any], Any] = lambda x: x) -> Any:
        if not isinstance(a, Array):
            return functools.reduce(lambda x, _: newton_step(x, a, rounded), range(STEPS), a)
        return lax.fori_loop(0, STEPS, lambda _, x: newton_step(x, a, rounded), a)

    single = a.astype(np.float32)
    contenders = {
        "`emulate`": jitted(jaxcast.emulate(roots, "float16"), jnp.asarray(single)),
        "NumPy's float16": lambda: roots(a),
    }
    if importlib.util.find_spec("pychop"):
        from pychop import Chop

        on_numpy, on_jax, array = Chop(5, 10), Chop(5, 10), jnp.asarray(single)
        contenders["pychop, on NumPy"] = lambda: roots(single, on_numpy)
        contenders["pychop, on JAX"] = lambda: functools.reduce(
            lambda x, _: newton_step(x, array, on_jax), range(STEPS), array
        ).block_until_ready()
        contenders["pychop, inside `jax.jit`"] = jitted(lambda a: roots(a, on_jax), array)
    np.testing.assert_array_equal(contenders["`emulate`"](), roots(a))
    times = race(contenders)
    rows = [
        [name, f"{seconds * 1e3:.1f} ms", f"{seconds / times['`emulate`']:.1f}×"]
        for name, seconds in times.items()
    ]
    return table([f"{STEPS} Newton steps in float16, on 2¹⁸ values", "time", "over ours"], rows)


def long_function(lines: int) -> Callable[[Array], Array]:
    """Two operations a line. The line in the middle is a cancellation."""
    body = [f"    x = x * {1 + (-1) ** i / 64} + {(i % 7 - 3) / 100}" for i in range(lines)]
    body[lines // 2] = "    x = (x + 1) ** 2 - (x + 300) ** 2 + 89999 + 599 * x"
    scope: dict[str, Any] = {}
    exec("\n".join(["def function(x):", *body, "    return x"]), scope)
    return scope["function"]


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    seen: list[str] = []

    def listen(event: str, *_: Any, **__: Any) -> None:
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def audit_table(sizes: tuple[int, ...] = (200, 2000)) -> str:
    rows, x = [], np.linspace(1, 2, 256, dtype=np.float32)
    for lines in sizes:
        audited, times = jaxcast.audit_rounding(long_function(lines)), []
        with compilations() as seen:
            for _ in range(2):
                start = time.process_time()
                report = audited(x)[1]
                times.append(f"{time.process_time() - start:.1f} s")
        if report[0].source != f"<string>:{lines // 2 + 2}":
            raise SystemExit(f"audit_rounding blamed the wrong line:\n{report}")
        rows.append([f"{lines:,} lines", str(len(seen)), *times])
    return table(["`audit_rounding` of", "compilations", "CPU time, first call", "second"], rows)
