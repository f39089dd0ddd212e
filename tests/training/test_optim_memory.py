"""What a step of `low_precision` stores, and what it computes twice to store less."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, compiled, normal, temporary_bytes
from optim_cases import INT8, KEY, MX, PARAMS, stepper
from optimizer import EMBEDDING, cpu_temporaries, h100_temporaries
from optimizer import adam as narrow_adam

from jaxcast import ScaledFormat
from jaxcast.optim import low_precision

pytestmark = pytest.mark.sweep


def test_a_compiled_step_equals_a_plain_one_and_repeats_nothing_costly():
    """With a side effect, a step runs in its own order. The effect must happen once."""
    calls = []

    def noting(grads, params):
        jax.debug.callback(lambda: calls.append(None))
        return grads

    rotation = np.eye(64, dtype=np.float32)[::-1]
    costly = optax.stateless(lambda grads, _: jax.tree.map(lambda g: g @ rotation, grads))
    params, results = [PARAMS["w"], PARAMS["bias"]], []
    for last in (optax.identity(), optax.stateless(noting)):
        inner = optax.chain(costly, optax.adam(2**-7, b1=0.5, b2=0.75), last)
        optimizer = low_precision(inner, key=KEY, state=MX)

        def step(params, optimizer=optimizer):
            return stepper(optimizer)((params, optimizer.init(params)))[0]

        traced = jax.jit(step).trace(params)
        assert str(traced.jaxpr).count("dot_general") == len(params)
        results.append(jax.tree.leaves(traced.lower().compile()(params)))
    jax.effects_barrier()
    jax.tree.map(assert_same, *results)
    assert len(calls) == 1


def test_memory():
    w, optimizer = (
        jnp.ones((512, 1024), "bfloat16"),
        low_precision(optax.adam(1), key=KEY, state=MX),
    )
    size = sum(x.nbytes for x in jax.tree.leaves((w, optimizer.init(w))))
    assert size / w.size == pytest.approx(4.06, abs=0.01)
    optimizer = low_precision(optax.adam(1), key=KEY, state="bfloat16")
    step = lambda carry: stepper(optimizer)(carry)[0]  # noqa: E731
    assert temporary_bytes(step, (w, optimizer.init(w))) < 8 * w.size + 4096  # the two moments


def test_on_the_cpu_the_layers_share_their_temporaries():
    assert cpu_temporaries(narrow_adam(MX), [jax.ShapeDtypeStruct((256, 256), "bfloat16")] * 8) < 2


@pytest.mark.parametrize("state", [MX, INT8], ids=str)
def test_an_h100_stores_no_wide_moment(state, cuda_plugin):
    assert h100_temporaries(narrow_adam(state), EMBEDDING) < 1


def test_xla_is_not_left_to_fold_the_scales_of_a_new_state():
    """It would take minutes for a large model, so the reduction must still be in the program."""
    optimizer = low_precision(optax.adam(1), key=KEY, state=ScaledFormat("int8", 64))
    assert " reduce(" in compiled(optimizer.init, normal(4, 256)).as_text()
