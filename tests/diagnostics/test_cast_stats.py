"""`CastStats`: its counts never wrap, stay exact, and go wherever a pytree does."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh
from jax import P, lax

from jaxcast import CastStats, stats

STEP = 2**31 - 1, 1, 2**24 + 1, 0, 2**30 + 3


def times(factor):
    return tuple(factor * count for count in STEP)


@pytest.mark.parametrize("x64", [False, True])
def test_doubling_never_wraps(x64):
    with jax.enable_x64(x64):
        total, one_nan = stats(jnp.ones(2**20), "float16"), stats(np.nan, "float16")
        for power in range(21, 53):
            total += total
            assert dataclasses.astuple(total + one_nan) == (2**power + 1, 1, 0, 0, 0)
        for _ in range(20):
            total += total
        assert total.size == 2.0**72


@pytest.mark.parametrize("start", ["numbers", "zeros_like"])
def test_a_scan_carries_exact_counts(start):
    step = CastStats(*map(jnp.int32, STEP))
    zero = CastStats(0, 0, 0, 0, 0) if start == "numbers" else jax.tree.map(jnp.zeros_like, step)
    total, _ = lax.scan(lambda total, _: (total + step, None), zero, length=1_000_003)
    assert dataclasses.astuple(total) == times(1_000_003)


def test_a_carry_in_a_gradient_step():
    def loss(rows):
        def layer(total, row):
            return total + stats(row, "float16"), row.sum()

        total, sums = lax.scan(layer, stats(rows[0], "float16"), rows)
        return sums.sum(), total

    gradient, total = jax.grad(loss, has_aux=True)(jnp.full((3, 2), 1e9))
    assert (gradient == 1).all() and dataclasses.astuple(total) == (8, 0, 8, 0, 8)


def test_sums_over_shards_and_rows_are_exact():
    rows = CastStats(*(jnp.full(4, count) for count in STEP))
    assert dataclasses.astuple(jax.tree.map(jnp.sum, rows)) == times(4)
    axes = "a", "b"
    psum = jax.shard_map(
        lambda row: lax.psum(row, axes), mesh=cpu_mesh(), in_specs=P(axes), out_specs=P()
    )
    assert dataclasses.astuple(jax.tree.map(jnp.squeeze, jax.jit(psum)(rows))) == times(4)
    assert jax.tree.map(jnp.mean, rows + rows).size == np.float32(2 * STEP[0])


def test_counts_read_inside_jit():
    large = CastStats(*times(5))
    size, nan = jax.jit(lambda counts: (counts.size, counts.nan))(large)
    assert (size, nan) == (np.float32(5 * STEP[0]), 5)
    with jax.enable_x64(True):
        assert jax.jit(lambda counts: counts.size)(large).item() == 5 * STEP[0]
    assert jax.eval_shape(lambda x: stats(x, "int8").nan, jnp.ones(2)).dtype == "int32"


def test_large_counts_are_shown_and_stored():
    total = CastStats(*STEP) + CastStats(*times(2))
    assert "6,442,450,941" in repr(total) and vars(total)["size"] == 3 * STEP[0]
    assert dataclasses.astuple(pickle.loads(pickle.dumps(total)) + total) == times(6)
    assert dataclasses.replace(total, nan=7) == CastStats(3 * STEP[0], 7, *times(3)[2:])
