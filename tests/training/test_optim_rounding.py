"""How `low_precision` rounds: without bias, with fresh bits, and no divisor to zero."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import E8M0, NAMES, normal
from jax import lax
from optim_cases import INT8, KEY, MX, run, stepper

from jaxcast import Quantized, ScaledFormat, dequantize, tree
from jaxcast.optim import low_precision

pytestmark = pytest.mark.sweep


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


def test_an_infinite_weight_stays_so():
    """Such as a bias that masks a logit. Subtracting it from its rounded sum would give NaN."""
    w, optimizer = jnp.array([-np.inf, np.inf, 1], "bfloat16"), low_precision(optax.sgd(1), key=KEY)
    (got, _), _ = jax.jit(stepper(optimizer, lambda *_: jnp.ones(3)))((w, optimizer.init(w)))
    assert got.tolist() == [-np.inf, np.inf, 0]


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
        scaled = ScaledFormat(format, 32, scale=E8M0) if format in NAMES else format
        return [
            dequantize(Quantized(x, **state.scales[str(i)], format=scaled, axis=-1, dtype="f4"))
            for i, x in enumerate(state.inner)
        ]

    def both(params):
        start = optimizer.init(params)
        return values(start), values(optimizer.update(params, start, params)[1])

    return jax.device_get(jax.jit(both)(params))


@pytest.mark.parametrize(
    ("format", "step"),
    [
        ("float8_e4m3fn", 2**-15),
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


def test_a_plain_dtype_saturates_but_keeps_an_infinity():
    values, largest = np.float32([3.4e38, -3.4e38, np.inf]), float(jnp.finfo("bfloat16").max)
    for leaves in state_after_a_step(storing(values), values, "bfloat16"):
        assert np.array(leaves).tolist() == [[largest, -largest, np.inf]] * 2


def test_a_leaf_that_may_be_a_divisor_is_kept_from_zero():
    values = np.full(32, 2**-20, np.float32)
    values[0] = 448  # which sets the scale to 1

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
        assert (np.float32([start.inner[0], state.inner[0]])[:, 1:] == 2**-9).all()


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
