"""`optim.low_precision`."""

import collections
import itertools
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, compiled, normal, temporary_bytes
from jax import lax
from optimizer import EMBEDDING, cpu_temporaries, h100_temporaries
from optimizer import adam as narrow_adam

from jaxcast import Quantized, ScaledFormat, audit, dequantize, quantize, tree
from jaxcast.optim import low_precision

KEY, MX = np.uint32([1, 2]), "mxfp8_e4m3"
PARAMS = tree.astype({"w": normal(32, 64), "b2": normal(), "bias": normal(64)}, "bfloat16")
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


def stepper(optimizer, gradient=lambda params, _: params):
    def step(carry, item=None):
        params, state = carry
        updates, state = optimizer.update(gradient(params, item), state, params)
        return (optax.apply_updates(params, updates), state), updates

    return step


def run(optimizer, params, steps, **options):
    start = params, optimizer.init(params)
    return lax.scan(stepper(optimizer, **options), start, jnp.arange(steps))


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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_apply_updates_lands_on_a_neighbour_without_bias(dtype):
    w, g = (
        normal(50_000).astype(dtype),
        normal(50_000, seed=1) * 10 ** normal(50_000, seed=2).clip(-3, 3),
    )
    optimizer, total = low_precision(optax.sgd(-1), key=KEY), w.astype("f4") + g
    (got, _), updates = jax.jit(stepper(optimizer, lambda *_: g))((w, optimizer.init(w)))
    low, high = (
        np.asarray(tree.astype(total, dtype, rounding=way), float) for way in ("down", "up")
    )
    got = np.asarray(got, float)
    assert updates.dtype == "float32" and ((got == low) | (got == high)).all()
    assert abs(((got - total) / np.maximum(high - low, 1e-30)).mean()) < 0.01


def test_a_second_moment_decays():
    shrinking = {"gradient": lambda p, step: jnp.full_like(p, jnp.where(step < 1000, 1, 0.01))}
    w, adam = jnp.ones(512, "bfloat16"), optax.adam(1e-6)
    want = run(adam, w.astype("float32"), 3400, **shrinking)[0][1][0].nu.mean()
    stuck = run(adam, w[:1], 3400, **shrinking)[0][1][0].nu.mean()
    ours = (
        run(low_precision(adam, key=KEY, state="bfloat16"), w, 3400, **shrinking)[0][1].inner[0].nu
    )
    assert stuck > 3 * want and ours.mean(dtype="float32") == pytest.approx(float(want), rel=0.03)


@pytest.mark.parametrize(
    "state", [MX, "float16", ScaledFormat("int8", 32, zero_point=True)], ids=str
)
def test_rarely_seen_rows_get_no_huge_update(state):
    """They share their blocks with a column of large gradients."""

    def gradient(_, step):
        seen = jax.random.bernoulli(jax.random.fold_in(KEY, step), 0.02, (16, 32))
        return jnp.where(seen, 1e-3, 0).at[:, 0].set(10)

    w, adam = jnp.zeros((16, 32)), optax.adam(1)
    want = jnp.abs(run(adam, w, 300, gradient=gradient)[1]).max()
    got = run(low_precision(adam, key=KEY, state=state), w, 300, gradient=gradient)[1]
    assert state != MX or jnp.abs(got).max() <= want
    assert jnp.abs(got).max() < 100


INT8 = ScaledFormat("int8", 32)
FOUR_KINDS = {
    "sgd": optax.sgd(1, momentum=0.9),
    "adam": optax.adam(1),
    "lion": optax.lion(1, b2=0.9, weight_decay=0),
    "adafactor": optax.adafactor(
        1, momentum=0.9, factored=False, multiply_by_parameter_scale=False, clipping_threshold=None
    ),
}


@pytest.fixture(scope="module", params=FOUR_KINDS)
def beside_a_busy_weight(request):
    """Every update in float32 and with int8 state, by step, row and column.

    Each row is a block. Column 0 has a large gradient at every step. The next 15 columns have one
    small gradient at the start, and the last 16 have one now and then.
    """
    grads = np.zeros((400, 128, 32), np.float32)
    grads[:, :, 0], grads[0, :, 1:16] = 1, 1e-3
    grads[:, :, 16:] = 1e-2 * (np.random.default_rng(0).random((400, 128, 16)) < 0.02)

    def updates(optimizer):
        def from_zero(w, grads):
            return lax.scan(stepper(optimizer, lambda _, g: g), (w, optimizer.init(w)), grads)[1]

        return np.asarray(jax.jit(from_zero)(np.zeros_like(grads[0]), grads))

    inner = FOUR_KINDS[request.param]
    return request.param, updates(inner), updates(low_precision(inner, key=KEY, state=INT8))


def test_an_idle_weight_comes_to_rest(beside_a_busy_weight):
    name, wide, narrow = beside_a_busy_weight
    assert not narrow[200:, :, 1:16].any()
    if name == "sgd":  # Its updates are linear in its state, so they are unbiased too.
        assert wide[:, :, 1:16].sum(0).mean() == pytest.approx(-0.01)
        assert narrow[:, :, 1:16].sum(0).mean() == pytest.approx(-0.01, rel=0.3)


def test_a_rarely_seen_weight_gets_no_huge_update(beside_a_busy_weight):
    _, wide, narrow = beside_a_busy_weight
    assert 0 < np.abs(narrow[:, :, 16:]).max() <= np.abs(wide).max()


def storing(values):
    """An optimizer whose state becomes `values`, twice: as a momentum, and as a divisor."""

    def update(grads, state, params):
        return state[0] / state[1], [jnp.asarray(values), jnp.asarray(values)]

    return optax.GradientTransformation(lambda params: [params, params], update)


def state_after_a_step(inner, params, format):
    """The values of the state's leaves at the start, and after one step."""
    optimizer = low_precision(inner, key=KEY, state=format)

    def values(state):
        if not state.scales:
            return tree.astype(state.inner, "float32")
        return [
            dequantize(Quantized(x, **state.scales[str(i)], format=format, axis=-1, dtype="f4"))
            for i, x in enumerate(state.inner)
        ]

    def both(params):
        start = optimizer.init(params)
        return values(start), values(optimizer.update(params, start, params)[1])

    return jax.device_get(jax.jit(both)(params))


@pytest.mark.parametrize(
    ("format", "step"),
    [
        ("float8_e4m3fn", 2**-9),
        ("mxfp4", 0.5),
        (ScaledFormat("uint2", 32, zero_point=True), 2),
        pytest.param(
            "mxfp6_e2m3",
            0.125,
            marks=pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="no 6-bit floats"),
        ),
    ],
    ids=str,
)
def test_only_the_divisor_is_kept_from_zero(format, step):
    values = np.full((256, 32), step / 8, np.float32)
    values[:, :4] = 4, -2, 0, -step / 8
    for momentum, divisor in state_after_a_step(storing(values), values, format):
        assert (divisor[:, 2:] == step * np.sign(values[:, 2:])).all()
        assert momentum[:, 4:].mean() == pytest.approx(step / 8, rel=0.1)


def test_a_leaf_that_may_be_a_divisor_is_kept_from_zero():
    values = np.full(64, 2**-20, np.float32)

    def hidden(grads, state, params):
        return jax.pure_callback(np.negative, jax.typeof(grads), state[0]), [grads]

    def untraceable(grads, state, params, *, loss):
        return np.asarray(state[0]), [grads]

    for update, extra, words in [(hidden, {}, "see into"), (untraceable, {"loss": 1}, "be traced")]:
        inner = optax.GradientTransformation(lambda params: [params], update)
        inner = optax.GradientTransformationExtraArgs(*inner) if extra else inner
        optimizer = low_precision(inner, key=KEY, state="float8_e4m3fn")
        start = optimizer.init(values)
        with pytest.warns(match=f"cannot {words}"):
            _, state = optimizer.update(jnp.asarray(values), start, values, **extra)
        assert (np.float32([start.inner[0], state.inner[0]]) == 2**-9).all()


@pytest.mark.parametrize("format", ["bfloat16", MX])
def test_each_leaf_and_each_step_has_its_own_bits(format):
    values = normal(64, 32)
    inner = optax.GradientTransformation(lambda p: [p, p], lambda g, s, p: (g, [g, g]))
    start, after = state_after_a_step(inner, values, format)
    for first, second in itertools.combinations([*start, *after], 2):
        assert 0.28 < np.mean(first != second) < 0.39  # It is a third, if they are independent.


def test_the_weights_and_the_state_have_their_own_bits():
    total, zeros = normal(2048), np.zeros(2048, "bfloat16")
    inner = optax.GradientTransformation(lambda p: p, lambda g, s, p: (g, g))
    optimizer = low_precision(inner, key=KEY, state="bfloat16")
    step = jax.jit(stepper(optimizer, lambda *_: [total] * 3))
    (params, state), _ = step(([zeros] * 3, optimizer.init([zeros] * 3)))
    for first, second in itertools.combinations([*params, *state.inner], 2):
        assert 0.28 < np.mean(np.float32(first) != np.float32(second)) < 0.39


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


DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("name", ["bfloat16", "mxfp8", "nvfp4", "zero points"])
def test_a_state_from_an_earlier_release_continues(name):
    """Never regenerate these files. They hold Adam's state for the loss |w|² / 2."""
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


def assert_like_but_for_fused_arithmetic(got, want):
    """Whether XLA forms an FMA moves a float32 by a step or so. Other bits would move far more."""
    if got.dtype == np.float32:
        np.testing.assert_allclose(got, want, rtol=1e-6)
    else:
        assert_same(got, want)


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


def test_an_audit_shows_only_the_casts_that_are_stored():
    optimizer, w = low_precision(optax.adam(1), key=KEY, state=MX), PARAMS["bias"]
    state = jax.jit(optimizer.init)(w)
    _, report = audit(lambda w, state: optimizer.update(w, state, w))(w, state)
    rounded = collections.Counter()
    for entry in report:
        rounded[str(entry.to_dtype)] += int(entry.stats.size)
    assert rounded["float8_e4m3fn"] == 2 * w.size and rounded["bfloat16"] == w.size
    assert "bool" not in rounded


def test_a_step_exports_with_symbolic_shapes():
    optimizer = low_precision(optax.adam(2**-7, b1=0.5, b2=0.5), key=KEY, state=MX)
    step = jax.jit(lambda w: stepper(optimizer)((w, optimizer.init(w)))[0])
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, columns"), "bfloat16")
    w = PARAMS["w"][:3, :40]
    jax.tree.map(assert_same, jax.export.export(step)(shape).call(w), step(w))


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
        (lambda o: low_precision(o, key=KEY, state="int8"), "float dtype"),
        (lambda o: low_precision(o, key=KEY, state="mxfp8"), "mxfp8_e4m3"),
        (lambda o: low_precision(o, key=KEY, state=MX, mask=True), "must be a function"),
    ],
)
def test_errors(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(low_precision(optax.adam(1), key=KEY))
