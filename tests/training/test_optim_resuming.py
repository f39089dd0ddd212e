"""Runs of `low_precision` that resume from a saved state. Never regenerate the files in data/."""

import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import assert_same
from optim_cases import KEY, MX, PARAMS, stepper

from jaxcast.optim import low_precision

DATA = Path(__file__).parents[1] / "data"


def test_a_resumed_run_equals_an_unbroken_one():
    first, second = (
        low_precision(optax.adam(1e-3), key=jax.random.key(i), state=MX) for i in (0, 1)
    )
    carries = [(PARAMS, first.init(PARAMS))]
    step, resumed_step = jax.jit(stepper(first)), jax.jit(stepper(second))
    for _ in range(6):
        carries.append(step(carries[-1])[0])
    resumed = pickle.loads(pickle.dumps(jax.device_get(carries[3])))
    for _ in range(3):
        resumed = resumed_step(resumed)[0]
    jax.tree.map(assert_same, resumed, carries[6])
    assert len({tuple(state.key.tolist()) for _, state in carries}) == 7


@pytest.mark.parametrize("name", ["bfloat16", "mxfp8", "nvfp4", "zero points"])
def test_a_state_from_an_earlier_release_continues(name):
    """The files hold Adam's state for the loss |w|² / 2."""
    stored = pickle.loads((DATA / "low_precision_states.pickle").read_bytes())[name]
    optimizer = low_precision(optax.adam(1e-2), key=KEY, state=stored["format"])
    params, pickled = stored["after 3 steps"]
    with np.load(DATA / "low_precision_leaves.npz") as saved:
        from_leaves = jax.tree.map_with_path(
            lambda path, x: saved[name + jax.tree_util.keystr(path)].view(x.dtype).reshape(x.shape),
            jax.eval_shape(optimizer.init, params),
        )
    step = jax.jit(stepper(optimizer))
    for state in (pickled, from_leaves):
        got = step(step((params, state))[0])[0]
        jax.tree.map(assert_like_but_for_fused_arithmetic, got, stored["after 5 steps"])


@pytest.mark.parametrize("name", ["float16", "float8_e4m3fn"])
def test_a_state_that_was_saved_without_scales_continues(name):
    """The next update depends on the stored moments alone, and not on how the new ones are kept."""
    stored = pickle.loads((DATA / "low_precision_unscaled_states.pickle").read_bytes())[name]
    optimizer = low_precision(optax.adam(1e-2, b2=0.9), key=KEY, state=name)
    (params, pickled), (want, _) = stored["after 3 steps"], stored["after 4 steps"]
    fresh = jax.jit(optimizer.init)(params)
    with np.load(DATA / "low_precision_unscaled_leaves.npz") as saved:
        from_leaves = jax.tree.map_with_path(
            lambda path, x: saved[name + jax.tree_util.keystr(path)].view(x.dtype).reshape(x.shape),
            fresh._replace(scales={}),
        )
    loaded_over_a_fresh_state = from_leaves._replace(scales=fresh.scales)
    step = jax.jit(stepper(optimizer))
    for state in (pickled, from_leaves, loaded_over_a_fresh_state):
        (got, state), _ = step((params, state))
        jax.tree.map(assert_like_but_for_fused_arithmetic, got, want)
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, fresh)


@pytest.mark.parametrize("format", [None, "bfloat16", MX], ids=str)
def test_a_key_gives_the_bits_of_an_earlier_release(format):
    stored = pickle.loads((DATA / "low_precision_from_a_key.pickle").read_bytes())
    adam = optax.adam(2**-7, b1=0.75, b2=0.875)
    optimizer, params = low_precision(adam, key=jax.random.key(7), state=format), stored["start"]
    step = jax.jit(stepper(optimizer))
    got = step(step((params, jax.jit(optimizer.init)(params)))[0])[0]
    jax.tree.map(assert_like_but_for_fused_arithmetic, got, stored["after 2 steps"][format])


def assert_like_but_for_fused_arithmetic(got, want):
    """Whether XLA forms an FMA moves a float32 by a step or so. Other bits would move far more."""
    if got.dtype == np.float32:
        np.testing.assert_allclose(got, want, rtol=1e-6)
    else:
        assert_same(got, want)
