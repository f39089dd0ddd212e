"""Every pass takes what `jax.jit` takes, compiles as rarely, and holds on to nothing."""

import dataclasses
import enum
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax

import jaxcast
from jaxcast import audit, harden, simulate

W, X = jnp.eye(4), jnp.asarray(normal(2, 4))


def without_report(wrapped):
    return lambda *args, **kwargs: wrapped(*args, **kwargs)[0]


PASSES = {
    "harden": harden,
    "audit": lambda fn: without_report(audit(fn)),
    "simulate": lambda fn: simulate(fn, jaxcast.Recipe(None, "bfloat16", None)),
    "autocast": jaxcast.autocast,
    "dequantizing": jaxcast.dequantizing,
    "audit_products": lambda fn: without_report(jaxcast.audit_products(fn, "mxfp8")),
}
each_pass = pytest.mark.parametrize("wrap", PASSES.values(), ids=PASSES)


@pytest.fixture
def compiles():
    """Has an entry for each time that XLA compiles."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@each_pass
def test_python_steps_and_64_bit_batches_compile_once(wrap, compiles):
    traces = []

    def step(w, count, rate, x, labels):
        traces.append(count)
        picked = jnp.take_along_axis(jax.nn.relu(x @ w), labels[:, None], 1).astype("float16")
        return count + 1, picked * rate

    wrapped, batches = wrap(step), []
    for count in range(4):
        x, labels = np.full((2, 4), count + 1.0), np.array([0, count])
        following, picked = wrapped(W, count, count / 2, x, labels)
        assert (int(following), np.asarray(picked)[1, 0]) == (count + 1, (count + 1) * count / 2)
        batches += map(weakref.ref, (x, labels))
    del x, labels, following, picked
    gc.collect()
    assert (len(traces), len(compiles)) == (1, 1)
    assert not any(batch() is not None for batch in batches)


@each_pass
def test_a_new_wrapper_sees_new_weights_without_compiling(wrap, compiles):
    held = {"bias": np.zeros(4, np.float32)}

    def model(w, x):
        return jax.nn.relu(x @ w + held["bias"]).astype("bfloat16")

    zeros = np.zeros((1, 4), np.float32)
    for bias in (1, 2, 3):
        held["bias"] = np.full(4, bias, np.float32)
        assert np.asarray(wrap(model)(W, zeros)).tolist() == [[bias] * 4]
    assert len(compiles) == 1


def noise(is_partitionable):
    def function(x):
        with jax.threefry_partitionable(is_partitionable):
            return x + jax.random.bits(jax.random.key(0), x.shape, "uint8")

    return function


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (noise(True), noise(False)),
        (lambda x: jnp.copysign(x, 0.0), lambda x: jnp.copysign(x, -0.0)),
        (lambda x: jnp.sin(x) - x, lambda x: x - jnp.sin(x)),
        (lambda x: jnp.cumsum(x, 0), lambda x: jnp.cumsum(x, 1)),
        (jax.jit(lambda x: x + np.arange(4.0)), jax.jit(lambda x: x + np.arange(1.0, 5))),
        (jax.jit(lambda x: x + W[0]), jax.jit(lambda x: x + W[1])),
        (lambda x: lax.map(jnp.sin, x), lambda x: lax.map(jnp.cos, x)),
    ],
)
def test_programs_that_differ_are_not_shared(first, second):
    for function in (first, second):
        np.testing.assert_allclose(harden(function)(X), function(X), 1e-6)


class Model:
    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return (x * self.w).astype("float16")


@dataclasses.dataclass
class Settings:
    gain: float


class Batch:
    def __init__(self, x):
        self.x = x


def test_a_changed_object_is_traced_again():
    model, settings, batch = Model(2.0), Settings(2.0), Batch(2.0)
    calls = [
        functools.partial(harden(model), 1.0),
        functools.partial(harden(model.__call__), 1.0),
        functools.partial(harden(lambda model: model(jnp.ones(()))), model),
        functools.partial(harden(lambda settings: jnp.float32(settings.gain)), settings),
        functools.partial(harden(lambda batch: jnp.float32(batch.x)), batch),
    ]
    assert [call() for call in calls] == [2] * 5
    model.w = settings.gain = batch.x = 3.0
    assert [call() for call in calls] == [3] * 5


@pytest.mark.parametrize("needs_it", [False, True])
def test_zeros_of_opposite_sign_are_two_arguments(needs_it):
    function = harden(lambda x, sign: jnp.copysign(x, float(sign) if needs_it else sign))
    assert [function(jnp.ones(()), sign) for sign in (0.0, -0.0)] == [1, -1]


def test_only_the_numbers_that_are_needed_stay_concrete(compiles):
    def function(x, size, step, training):
        return (x[:, :size] * step if training else x).astype("bfloat16")

    wrapped, ones = harden(function), np.ones((1, 4), np.float32)
    for step in range(6):
        assert np.asarray(wrapped(ones, 2, step, True)).tolist() == [[step] * 2]
    assert len(compiles) == 2
    assert wrapped(ones, 3, 1, True).shape == (1, 3) and wrapped(ones, 3, 1, False).shape == (1, 4)


def test_a_numpy_array_that_is_needed_is_not_kept(compiles):
    wrapped = harden(lambda x, order: x[np.lexsort([order])].astype("float16"))
    values, order = np.float32([5, 6, 7]), np.array([2, 0, 1])
    assert np.asarray(wrapped(values, order)).tolist() == [6, 7, 5]
    order[:] = 0, 2, 1
    assert np.asarray(wrapped(values, order)).tolist() == [5, 7, 6] and len(compiles) == 1


def test_a_number_can_be_used_as_under_jit():
    assert harden(lambda count: count.astype("float16"))(3).dtype == "float16"


def test_a_loop_bound_stays_concrete_under_grad():
    function = harden(lambda x, times: lax.fori_loop(0, times + 1, lambda _, x: 2 * x, x))
    assert jax.grad(function)(1.0, 2) == 8


def test_a_python_number_is_cast_from_its_exact_value():
    assert harden(jaxcast.astype)(1 + 2**-11 + 2**-40, "float16") == 1 + 2**-10
    assert harden(lambda n: jaxcast.astype(n // 2**40, "int8"))(2**41) == 2
    assert harden(lambda n: jaxcast.astype(n, "int32", overflow="saturate"))(np.array(2**40)) > 0


@pytest.mark.parametrize("count", [2**40, np.int64([2**40]), np.int64([-(2**40)])])
def test_an_integer_beyond_32_bits_is_not_wrapped(count):
    assert harden(lambda count: jnp.abs(count >> 32))(count) == 256


def test_other_leaves_come_back_as_they_went_in():
    mode = enum.IntEnum("Mode", "FAST")(1)
    given = ["text", None, 0.1, 7, True, mode, np.array([0.1]), len, {3}]
    *returned, _ = harden(lambda *xs: (*xs, X.astype("float16")))(*given)
    assert all(a is b for a, b in zip(returned, given, strict=True))


def test_the_function_s_own_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        harden(lambda x, size: x[: int(size)] * (1 / 0))(X, 1)


def test_closed_over_tracers_and_settings():
    def outer(w):
        return harden(lambda x: (x * w).astype("bfloat16").astype("float32").sum())(jnp.ones(2))

    assert [jax.jit(jax.grad(outer))(w) for w in (1.0, 3.0)] == [2, 2]
    zeros = harden(lambda: jnp.zeros(1) + jnp.ones(1, "bfloat16"))
    with jax.enable_x64(True):
        assert zeros().dtype == np.float64
    assert zeros().dtype == np.float32


@each_pass
def test_export_with_a_symbolic_batch(wrap):
    if wrap in (PASSES["audit"], PASSES["audit_products"]):
        with pytest.raises(TypeError, match="outermost"):
            jax.jit(wrap(lambda w, x: x @ w))(W, X)
        return
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), np.float32)
    function = wrap(lambda w, x: (x @ w).astype("bfloat16"))
    exported = jax.export.export(jax.jit(function))(W, rows)
    np.testing.assert_array_equal(exported.call(W, X), X.astype("bfloat16"))


def test_where_must_be_a_function():
    with pytest.raises(TypeError, match="where=lambda site"):
        harden(abs, where="head")
