"""Every pass takes what `jax.jit` takes, compiles as rarely, and holds on to nothing."""

import concurrent.futures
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
from jax.extend.core import Primitive
from jax.interpreters import mlir
from pass_cases import PASSES, each_pass

import jaxcast
from jaxcast import harden

W, X = jnp.eye(8), jnp.asarray(normal(2, 8))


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
def test_a_step_count_is_traced_from_the_second_call_on(wrap, compiles):
    def step(w, count, rate, x, labels):
        picked = jnp.take_along_axis(jax.nn.relu(x @ w), labels[:, None], 1).astype("float16")
        return count + 1, picked * rate

    wrapped, count, batches = wrap(step), 0, []
    for i in range(4):
        x, labels = np.full((2, 8), i + 1.0), np.array([0, i])
        count, picked = wrapped(W, count, np.float32(i / 2), x, labels)
        assert isinstance(count, jax.Array)
        assert (int(count), np.asarray(picked)[1, 0]) == (i + 1, (i + 1) * i / 2)
        batches += map(weakref.ref, (x, labels))
    del x, labels, picked
    gc.collect()
    assert len(compiles) == 2
    assert not any(batch() is not None for batch in batches)


@each_pass
def test_wrapping_again_compiles_nothing(wrap, compiles):
    def layer(held, x):
        return jax.nn.relu(x @ held["w"] + held["bias"]).astype("bfloat16")

    zeros = np.zeros((1, 8), np.float32)
    for bias in (1, 2, 3):
        held = {"bias": np.full(8, bias, np.float32), "w": W}
        assert np.asarray(wrap(functools.partial(layer, held))(zeros)).tolist() == [[bias] * 8]
    assert len(compiles) == 1


@each_pass
def test_a_function_and_its_constants_are_freed(wrap):
    def make():
        bias = jnp.ones(8) + 1
        return (lambda w, x: x @ w + bias), weakref.ref(bias)

    function, bias = make()
    wrap(function)(W, X)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None and bias() is None


def test_each_value_of_a_number_compiles_once(compiles):
    wrapped, ones = harden(lambda x, size: x[:, :size]), np.ones((1, 4), np.float32)
    assert [wrapped(ones, size).shape[1] for size in (2, 3, 2, 3)] == [2, 3, 2, 3]
    assert len(compiles) == 2


def test_a_linen_model_with_a_list_compiles_once(compiles):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Stack(nn.Module):
        widths: list

        @nn.compact
        def __call__(self, x):
            return x[:, : self.widths[0]]

    ones = np.ones((1, 4), np.float32)
    assert [harden(Stack([n]).apply)({}, ones).shape[1] for n in (2, 2, 3)] == [2, 2, 3]
    assert len(compiles) == 2


def test_a_dataclass_is_known_by_what_it_holds_now(compiles):
    wrapped, first = harden(lambda settings, x: x * settings.gain), Settings(2.0)
    one, two = np.ones(1, np.float32), np.ones(2, np.float32)
    assert [wrapped(it, one).tolist() for it in (first, Settings(2.0))] == [[2], [2]]
    assert len(compiles) == 1
    first.gain = 3.0
    assert wrapped(Settings(2.0), two).tolist() == [2, 2] and wrapped(first, one).tolist() == [3]


def test_equal_values_of_other_types_are_other_arguments():
    wrapped = harden(lambda value: repr(value))
    values = [1, 1.0, True, (1,), (True,), frozenset([2]), Frozen(1), Frozen(1.0)]
    assert [wrapped(value) for value in values] == list(map(repr, values))


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@pytest.mark.parametrize("name", ["policy", "bwd"])
def test_functions_that_differ_in_a_primitive_s_parameter(name):
    scale = Primitive("scale")
    scale.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(scale, mlir.lower_fun(lambda x, **it: x * it[name], False))
    for factor in (2, 3):
        wrapped = jaxcast.dequantizing(lambda x, k=factor: scale.bind(x, **{name: k}))
        assert wrapped(W[0, 0]) == factor


def test_threads_share_one_wrapper():
    wrapped = harden(lambda x, shift: (x + shift).astype("int8"))
    shifts = [i % 40 for i in range(120)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda shift: int(wrapped(np.float32(0.5), shift)), shifts)
    assert list(results) == shifts


def test_someone_else_s_wrapper_around_a_pass_is_not_skipped():
    inner = harden(lambda x: 3 * x)
    assert harden(jax.grad(inner))(jnp.float32(2)) == 3
    assert harden(functools.wraps(inner)(lambda x: inner(x) + 1))(jnp.float32(2)) == 7


def test_a_pass_can_decorate_a_method():
    class Layer:
        gain = 2

        @harden
        def __call__(self, x):
            return (x * self.gain).astype("int8")

    assert Layer()(jnp.float32(1.7)) == 3


def test_the_logger_says_why_a_function_is_traced_at_every_call(caplog):
    with caplog.at_level("INFO", "jaxcast"):
        harden(Model(2.0))(X)
    assert "because a Model may change" in caplog.text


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
        (jax.jit(lambda x: x + np.arange(8.0)), jax.jit(lambda x: x + np.arange(1.0, 9))),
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
        functools.partial(harden(model), jnp.ones(())),
        functools.partial(harden(model.__call__), jnp.ones(())),
        functools.partial(harden(lambda model: model(jnp.ones(()))), model),
        functools.partial(harden(lambda settings: jnp.float32(settings.gain)), settings),
        functools.partial(harden(lambda batch: jnp.float32(batch.x)), batch),
    ]
    assert [call() for call in calls] == [2] * 5
    model.w = settings.gain = batch.x = 3.0
    assert [call() for call in calls] == [3] * 5


def test_zeros_of_opposite_sign_are_two_arguments():
    function = harden(lambda x, sign: jnp.copysign(x, sign))
    assert [function(jnp.ones(()), sign) for sign in (0.0, -0.0)] == [1, -1]


def test_a_loop_bound_is_concrete_under_grad():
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
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    function = wrap(lambda w, x: (x @ w).astype("bfloat16"))
    exported = jax.export.export(jax.jit(function))(W, rows)
    np.testing.assert_array_equal(exported.call(W, X), X.astype("bfloat16"))


def test_where_must_be_a_function():
    with pytest.raises(TypeError, match="where=lambda site"):
        harden(abs, where="head")
