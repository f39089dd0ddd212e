"""Mixtures of experts on `Quantized` weights: the time and the memory that a few of them take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from timing import against, jitted, race, table

import jaxcast
from jaxcast import ScaledFormat

EXPERTS, INPUTS, OUTPUTS = 16, 2048, 4096
FORMATS = {
    "nvfp4": "nvfp4",
    "int4 in groups": ScaledFormat("int4", 128, scale="bfloat16"),
    "int8 by channel": ScaledFormat("int8", -1),
}
#: The most time that 2 of the experts may take in 4 bits, over float32's.
TARGET = 0.7


def taken(w: Array, x: Array, ids: Array) -> Array:
    """Each row meets the expert that its id names."""
    return jnp.einsum("ti,tio->to", x, jnp.take(w, ids, axis=0))


def ragged(w: Array, x: Array, ids: Array) -> Array:
    """The same, for rows that are sorted by their ids."""
    return lax.ragged_dot(x, w, jnp.bincount(ids, length=len(w)))


def ragged_gradient(w: Array, x: Array, ids: Array) -> Array:
    return jax.grad(lambda x: jnp.square(ragged(w, x, ids)).sum())(x)


def _two_alone(pair: list[Array], x: Array) -> Array:
    """What float32 takes at best: plain dots, with only the two experts that are used."""
    return jnp.concatenate([rows @ w for rows, w in zip(jnp.split(x, 2), pair, strict=True)])


def cpu_table(inputs: int = 1024, outputs: int = 2048) -> str:
    rng, used = np.random.default_rng(0), (3, 11)
    w = jnp.asarray(rng.standard_normal((EXPERTS, inputs, outputs), np.float32))
    stacks = {name: jaxcast.quantize(w, FORMATS[name], axis=1) for name in list(FORMATS)[:2]}
    pair, lines = [w[i] for i in used], []
    for name, function, rows in [
        ("`jnp.take`, then `einsum`", taken, 2),
        ("`ragged_dot`", ragged, 2),
        ("`ragged_dot`", ragged, 16),
    ]:
        x = jnp.asarray(rng.standard_normal((rows, inputs), np.float32))
        ids = jnp.repeat(jnp.array(used), rows // 2)
        calls = {it: jitted(jaxcast.dequantizing(function), q, x, ids) for it, q in stacks.items()}
        for format, q in stacks.items():
            want = _two_alone([jaxcast.dequantize(q[i]) for i in used], x)
            np.testing.assert_allclose(calls[format](), want, atol=1e-2)
        calls |= {"dense": jitted(function, w, x, ids), "alone": jitted(_two_alone, pair, x)}
        times = race(calls)
        cells = [name, str(rows), f"{times['dense'] * 1e3:.1f}"]
        for format in stacks:
            ratio = times[format] / times["dense"]
            cells.append(against(f"{ratio:.2g}", ratio <= TARGET))
        lines.append([*cells, f"{times['nvfp4'] / times['alone']:.2g}"])
    header = ["product", "rows", "float32, ms", *stacks, "nvfp4, over two plain float32 dots"]
    return (
        f"2 of {EXPERTS} experts of {inputs} by {outputs}: the time over float32's, for which the "
        f"target is {TARGET}.\n\n{table(header, lines)}"
    )


def h100_temporary_bytes(function: Callable[..., Array], format: str, rows: int) -> int:
    """For a function of the experts in one of the `FORMATS`, the rows and their ids."""
    import h100

    dense = jax.ShapeDtypeStruct((EXPERTS, INPUTS, OUTPUTS), jnp.bfloat16)
    q = jax.eval_shape(lambda w: jaxcast.quantize(w, FORMATS[format], axis=1), dense)
    x = jax.ShapeDtypeStruct((rows, INPUTS), jnp.bfloat16)
    return h100.cost(function, q, x, jax.ShapeDtypeStruct((rows,), jnp.int32)).temporary_bytes


def _dequantized_first(function: Callable[..., Array], q: Any, *rest: Array) -> Array:
    return function(jaxcast.dequantize(q), *rest)


def h100_table() -> str:
    lines = []
    for name, function, rows in [
        ("`jnp.take`, then `einsum`", taken, 2),
        ("`jnp.take`, then `einsum`", taken, 16),
        ("`ragged_dot`", ragged, 16),
        ("its gradient", ragged_gradient, 16),
        ("`ragged_dot`", ragged, 1024),
    ]:
        stored = [h100_temporary_bytes(jaxcast.dequantizing(function), it, rows) for it in FORMATS]
        widening = functools.partial(_dequantized_first, function)
        stored.append(h100_temporary_bytes(widening, "nvfp4", rows))
        lines.append([name, str(rows), *(f"{it / 1e6:.1f}" for it in stored)])
    header = ["product", "rows", *FORMATS, "nvfp4, dequantized first"]
    return (
        f"Temporaries in MB, compiled for an H100, with {EXPERTS} experts of {INPUTS} by "
        f"{OUTPUTS}. One expert takes {INPUTS * OUTPUTS * 2 / 1e6:.1f} in bfloat16."
        f"\n\n{table(header, lines)}"
    )
