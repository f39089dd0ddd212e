"""Sharded 2-bit arrays. XLA's collectives refuse them, or corrupt the heap."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, compiled, cpu_mesh, normal
from jax import NamedSharding, P

from jaxcast import ScaledFormat, astype, dequantize, quantize, stats
from jaxcast._scaled import moves
from jaxcast.optim import low_precision

FORMAT, X = ScaledFormat("uint2", 32, zero_point=True), normal(8, 96)
ROWS, ACROSS_BLOCKS = P(("a", "b")), P("a", "b")


def run(function, *args):
    """Looks at the program before it runs, since a bad one would take the process with it."""
    executable = compiled(function, *args)
    assert not re.findall(r"[su]2\[[^=\n]* (?:all-|collective-)\S+\(", executable.as_text())
    return jax.jit(function)(*args)


@pytest.fixture(scope="module")
def whole():
    return jax.device_get(quantize(X, FORMAT))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [ROWS, ACROSS_BLOCKS], ids=str)
def test_gathered(whole, spec, axis_type):
    mesh = cpu_mesh(axis_type)
    sharding, everywhere = NamedSharding(mesh, spec), NamedSharding(mesh, P())
    q = whole.to_device(sharding)
    assert_same(run(dequantize, q), dequantize(whole))
    assert q.to_device(everywhere).data.is_fully_replicated
    for got in (
        q.to_device(everywhere),
        q.to_device(jax.devices()[1]),
        run(lambda q: q.to_device(everywhere), q),
        run(lambda x: quantize(x, FORMAT).to_device(everywhere), jax.device_put(X, sharding)),
    ):
        jax.tree.map(assert_same, got, whole)
    got = run(lambda data: astype(data, "int2", device=everywhere), q.data)
    assert_same(got, astype(whole.data, "int2"))


@pytest.mark.sweep
@pytest.mark.parametrize("format", [FORMAT, ScaledFormat("int4", 32), "mxfp4", "nvfp4"], ids=str)
def test_rows_of_a_sharded_table(format):
    whole = jax.device_get(quantize(X, format))
    q = whole.to_device(NamedSharding(cpu_mesh(), ROWS))

    def picks(q):
        return q[3], q[1:6], q[np.array([1, 5])]

    for got in (run(picks, q), picks(q)):
        for rows, want in zip(got, picks(whole), strict=True):  # A sum over shards drops -0's sign.
            np.testing.assert_array_equal(dequantize(jax.device_get(rows)), dequantize(want))


def test_moves_and_counts(whole):
    sharding = NamedSharding(cpu_mesh(), ACROSS_BLOCKS)

    def work(q, x):
        counts = stats(x, FORMAT, scale=q.scale, zero_point=q.zero_point)
        return moves.reshaped(q, (24, 32)), moves.sliced(q, (1, 32), (6, 96)), counts

    got = run(work, whole.to_device(sharding), jax.device_put(X, sharding))
    jax.tree.map(assert_same, got, jax.jit(work)(whole, X))


@pytest.mark.sweep
def test_optimizer_state():
    optimizer = low_precision(optax.sgd(1, momentum=0.9), key=np.uint32([1, 2]), state=FORMAT)

    def two_steps(w):
        _, state = optimizer.update(w, optimizer.init(w), w)
        return optimizer.update(jnp.zeros_like(w), state, w)[0]

    sharded = jax.device_put(X, NamedSharding(cpu_mesh(), ACROSS_BLOCKS))
    assert_same(run(two_steps, sharded), jax.jit(two_steps)(X))
