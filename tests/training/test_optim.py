"""`optim.low_precision` around real optimizers and models, and its mistakes."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, normal
from optim_cases import KEY, MX, PARAMS, run, stepper

from jaxcast import Quantized, ScaledFormat, audit, dequantize, quantize, tree
from jaxcast.optim import low_precision

OPTIMIZERS = {
    "adam": optax.adam(1e-3),
    "adamw": optax.adamw(1e-3, weight_decay=0.1),
    "adafactor": optax.adafactor(1e-3, min_dim_size_to_factor=16),
    "lion": optax.lion(1e-3),
    "muon": optax.contrib.muon(1e-3),
    "chain": optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.02, momentum=0.9)),
    "multi-steps": optax.MultiSteps(optax.adam(2e-3), 2).gradient_transformation(),
    "inject": optax.inject_hyperparams(optax.adam)(1e-3),
}


@pytest.mark.sweep
@pytest.mark.parametrize("state", ["bfloat16", MX])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_follows_float32(name, state):
    """Each step is under half of most weights' spacing, so rounding to nearest would lose it."""
    start = tree.astype(PARAMS, "float32")
    (want, _), _ = run(OPTIMIZERS[name], start, 100)
    (got, narrow), _ = run(low_precision(OPTIMIZERS[name], key=KEY, state=state), PARAMS, 100)
    moved, ours = (p["w"].astype("float32") - start["w"] for p in (want, got))
    assert got["w"].dtype == "bfloat16"
    assert (ours * moved).sum() / (moved**2).sum() == pytest.approx(1, abs=0.15)
    assert all(x.itemsize <= 2 for x in jax.tree.leaves(narrow) if x.shape == (32, 64))


@pytest.mark.parametrize(
    ("inner", "options"),
    [
        (optax.flatten(optax.adam(1)), {"state": "bfloat16"}),
        (optax.adam(1), {"state": ScaledFormat("int8", (2, 2, 2))}),
        (optax.adam(1), {"state": MX, "mask": lambda state: False}),
    ],
    ids=["no leaf like a parameter", "too few axes", "masked"],
)
def test_warns_if_it_narrows_nothing(inner, options):
    with pytest.warns(match=r"narrows nothing, and leaves state\[0\]\.mu"):
        jax.eval_shape(low_precision(inner, key=KEY, **options).init, PARAMS)
    jax.eval_shape(low_precision(optax.sgd(1), key=KEY, **options).init, PARAMS)


@pytest.mark.sweep
def test_hyperparameters_counts_and_masked_leaves_stay():
    optimizer = low_precision(OPTIMIZERS["inject"], key=KEY, state="bfloat16")
    state = stepper(optimizer)((PARAMS, optimizer.init(PARAMS)))[0][1].inner
    assert state.hyperparams["b2"] == np.float32(0.999) and state.count == 1
    only_mu = lambda state: (state[0]._replace(count=False, mu=True, nu=False), state[1])  # noqa: E731
    optimizer = low_precision(optax.adam(1), key=KEY, state=MX, mask=only_mu)
    _, (adam, _), scales = stepper(optimizer)((PARAMS, optimizer.init(PARAMS)))[0][1]
    assert adam.nu["w"].dtype == "float32" and len(scales) == 2  # a scalar has no blocks
    mu = Quantized(adam.mu["w"], **scales["3"], format=MX, axis=-1, dtype="float32")
    np.testing.assert_allclose(dequantize(mu), PARAMS["w"].astype("f4") / 10, atol=0.04)


@pytest.mark.sweep
def test_flax_train_state():
    train_state = pytest.importorskip("flax.training.train_state")
    optimizer = low_precision(optax.adam(1e-3), key=KEY, state=MX)
    state = train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=optimizer)
    got = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
    jax.tree.map(
        assert_same, got.params, jax.jit(stepper(optimizer))((PARAMS, state.opt_state))[0][0]
    )


@pytest.mark.parametrize("state", ["bfloat16", MX])
def test_flax_nnx_optimizer(state, nnx):
    layer = nnx.Linear(32, 32, param_dtype="bfloat16", rngs=nnx.Rngs(0))
    transformation = low_precision(optax.adam(1e-2), key=KEY, state=state)
    optimizer, x = nnx.Optimizer(layer, transformation, wrt=nnx.Param), normal(64, 32)

    @nnx.jit
    def step(layer, optimizer):
        loss, grads = nnx.value_and_grad(lambda layer: (layer(x) ** 2).mean())(layer)
        optimizer.update(layer, grads)
        return loss

    losses = [step(layer, optimizer) for _ in range(40)]
    assert losses[-1] < losses[0] / 10 and layer.kernel.dtype == "bfloat16"


@pytest.mark.sweep
def test_an_audit_shows_only_the_casts_that_are_stored():
    optimizer, w = low_precision(optax.adam(1), key=KEY, state=MX), PARAMS["bias"]
    state = jax.jit(optimizer.init)(w)
    _, report = audit(lambda w, state: optimizer.update(w, state, w))(w, state)
    rounded = collections.Counter()
    for entry in report:
        rounded[str(entry.to_dtype)] += int(entry.stats.size)
    assert rounded["float8_e4m3fn"] == 2 * w.size and rounded["bfloat16"] == w.size
    assert "bool" not in rounded


@pytest.mark.sweep
def test_a_step_exports_with_symbolic_shapes():
    optimizer = low_precision(optax.adam(2**-7, b1=0.5, b2=0.5), key=KEY, state=MX)
    step = jax.jit(lambda w: stepper(optimizer)((w, optimizer.init(w)))[0])
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, columns"), "bfloat16")
    w = PARAMS["w"][:3, :40]
    jax.tree.map(assert_same, jax.export.export(step)(shape).call(w), step(w))


@pytest.mark.sweep
def test_equinox_model():
    eqx = pytest.importorskip("equinox")
    model = tree.astype(
        eqx.nn.MLP(32, 1, 32, 1, use_final_bias=False, key=jax.random.key(0)), "bfloat16"
    )
    optimizer = low_precision(optax.adam(1e-2), key=KEY, state=MX)

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda m: m(jnp.ones(32, "bfloat16"))[0])(model)
        updates, state = optimizer.update(grads, state, model)
        return loss, tree.add(model, updates), eqx.apply_updates(model, updates), state

    before, model, widened, state = step(model, optimizer.init(eqx.filter(model, eqx.is_array)))
    assert model.layers[0].weight.dtype == "bfloat16" and len(state.scales) == 6
    assert_same(tree.astype(model, "float32").layers[0].weight, widened.layers[0].weight)
    assert step(model, state)[0] < before


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda o: o.init({"w": jnp.ones(2, "float8_e4m3fn")}), r"\['w'\]: .*16 bits or more"),
        (lambda o: o.init([quantize(normal(32), MX)]), "16 bits or more, not mxfp8_e4m3"),
        (lambda o: o.update(PARAMS, o.init(PARAMS)), "needs the parameters"),
        (lambda o: low_precision(o, key=0), "PRNG key"),
        (lambda o: low_precision(o, key=KEY, state="int8"), "state must .* not int8.*ScaledFormat"),
        (lambda o: low_precision(o, key=KEY, state="float8_e8m0fnu"), "signed float dtype"),
        (lambda o: low_precision(o, key=KEY, state="mxfp8"), "mxfp8_e4m3"),
        (lambda o: low_precision(o, key=KEY, state=MX, mask=True), "must be a function"),
    ],
)
def test_errors(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(low_precision(optax.adam(1), key=KEY))
