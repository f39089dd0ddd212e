import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cpu_mesh, normal
from jax import lax
from jax.experimental import pallas

import jaxcast
from jaxcast import audit

X = jnp.array([1.0, 1e9, 1e-9, 0.1])


def line_of(function, marker):
    lines, first = inspect.getsourcelines(function)
    (offset,) = (i for i, line in enumerate(lines) if line.rstrip().endswith(f"# {marker}"))
    return f"{__file__}:{first + offset}"


def narrow(x):
    return x.astype("float16").astype("float32")  # narrow


@jax.custom_jvp
def with_jvp(x):
    return narrow(x)


with_jvp.defjvps(lambda tangent, _, x: tangent)


@jax.custom_vjp
def with_vjp(x):
    return narrow(x)


with_vjp.defvjp(lambda x: (narrow(x), None), lambda _, g: (g,))


def counted_loop(x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + narrow(x)), (0, x))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("function", "runs"),
    [
        (narrow, 1),
        (jax.jit(jax.jit(narrow)), 1),
        (jax.vmap(narrow), 1),
        (jax.checkpoint(narrow), 1),
        (with_jvp, 1),
        (with_vjp, 1),
        (jax.jit(with_vjp), 1),
        (lambda x: lax.scan(lambda c, s: (c, narrow(x * s)), 0, jnp.ones(5))[1], 5),
        (counted_loop, 3),
        (lambda x: lax.cond(x[0] > 0, narrow, jnp.sin, x), 1),
        (lambda x: lax.cond(x[0] < 0, narrow, jnp.sin, x), 0),
        (lambda x: narrow(x) + narrow(x), 2),
    ],
)
def test_finds_the_line_and_adds_up(function, runs):
    result, (entry,) = audit(function)(X)
    jax.tree.map(assert_same, result, function(X))
    assert entry.source == line_of(narrow, "narrow")
    assert (entry.from_dtype, entry.to_dtype) == ("float32", "float16")
    stats = entry.stats
    assert (stats.size, stats.overflow, stats.underflow, stats.inexact) == (
        4 * runs,
        runs,
        runs,
        3 * runs,
    )


def test_implicit_casts_are_blamed_on_their_caller():
    def mix(counts, half):
        scaled = counts * half  # product
        return scaled, jnp.where(half > 0, counts, half)  # where

    counts, half = jnp.array([70_000, 1]), jnp.ones(2, "float16")
    jnp.where(half > 0, counts, half)  # JAX now has a trace of its own that points here
    _, report = audit(mix)(counts, half)
    assert {e.source for e in report if e.stats.overflow} == {
        line_of(mix, "product"),
        line_of(mix, "where"),
    }


def test_casts_in_a_custom_backward_pass():
    compress = jax.custom_vjp(lambda x: x)
    compress.defvjp(lambda x: (x, None), lambda _, g: (narrow(g),))
    _, (entry,) = audit(jax.grad(lambda x: (compress(x) * X).sum()))(X)
    assert (entry.stats.overflow, entry.stats.underflow) == (1, 1)


@pytest.mark.sweep
def test_jaxcast_calls_count_in_their_own_modes():
    def step(x, key):
        a = jaxcast.astype(x, "float16", rounding="up")  # up
        b = jaxcast.astype(x, "int8", rounding="stochastic", key=key)  # stochastic
        c = jaxcast.round_to(x, "float6_e2m3fn")  # grid
        return a, b, c, jaxcast.stats(x, "int4"), jaxcast.astype(a, "float32")

    key = jax.random.key(0)
    for function in (step, jax.jit(step)):
        result, report = audit(function)(X, key)
        jax.tree.map(assert_same, result, step(X, key))
        entries = {entry.source: entry for entry in report}
        assert len(report) == 3
        assert entries[line_of(step, "up")].stats.underflow == 0
        assert entries[line_of(step, "stochastic")].stats.underflow == (result[1] == 0).sum()
        assert entries[line_of(step, "grid")].to_dtype == "float6_e2m3fn"


def mixed_precision_loss(first, second, x):
    hidden = jax.vmap(first)(x) * 1e7
    saved = hidden.astype("float16")  # overflows
    out = jax.vmap(second)(jnp.tanh(saved))
    return out.astype("float32").mean() * 1e-9  # underflows


def check_mixed_precision(step, *args):
    result, report = audit(step)(*args)
    jax.tree.map(assert_same, result, step(*args))
    assert report[0].source == line_of(mixed_precision_loss, "overflows")
    assert report[0].stats.overflow > 0
    assert report[1].source == line_of(mixed_precision_loss, "underflows")
    assert report[1].stats.underflow == report[1].stats.size == 8 * 4
    assert all(entry.source.startswith(__file__) for entry in report)


@pytest.mark.sweep
def test_flax_gradient_step():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            layers = nn.Dense(16), nn.Dense(4, dtype="float16")
            if self.is_initializing():
                return layers[1](layers[0](x))
            return mixed_precision_loss(*layers, x)

    x = jnp.asarray(normal(8, 5))
    params = Model().init(jax.random.key(0), x)
    check_mixed_precision(jax.jit(jax.value_and_grad(Model().apply)), params, x)


@pytest.mark.sweep
def test_equinox_gradient_step():
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)
    model = eqx.nn.MLP(5, 16, 8, 1, key=key), eqx.nn.Linear(16, 4, dtype=jnp.float16, key=key)
    step = eqx.filter_jit(eqx.filter_value_and_grad(lambda m, x: mixed_precision_loss(*m, x)))
    check_mixed_precision(step, model, jnp.asarray(normal(8, 5)))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded(axis_type):
    mesh, spec = cpu_mesh(axis_type), jax.P(("a", "b"))
    x = jax.device_put(X, jax.NamedSharding(mesh, spec))
    mapped = jax.shard_map(narrow, mesh=mesh, in_specs=spec, out_specs=spec)
    for function in (narrow, jax.jit(narrow), jax.jit(mapped), mapped):
        result, (entry,) = audit(function)(x)
        assert_same(result, narrow(X))
        assert (entry.stats.size, entry.stats.overflow) == (4, 1)


def test_other_arguments_and_results_pass_through():
    def function(x, name, *, dtype, times):
        return {"name": name, "y": [x.astype(dtype) for _ in range(times)]}

    for x in (X, np.asarray(X)):
        result, report = audit(function)(x, "run", dtype="bfloat16", times=2)
        assert (result["name"], len(result["y"]), report[0].stats.size) == ("run", 2, 8)


def test_64_bit_host_constant_is_not_narrowed():
    result, (entry,) = audit(lambda: jaxcast.astype(np.array(1 + 2**-11 + 2**-40), "float16"))()
    assert (result, entry.from_dtype) == (1 + 2**-10, "float64")


def test_lossless_function():
    _, report = audit(lambda x: x.astype("float32"))(jnp.ones(2, "bfloat16"))
    assert (len(report), repr(report)) == (0, "No lossy cast was seen.")


def test_tables_escape_file_names():
    scope = {}
    exec(compile("f = lambda x: x.astype('int8')", "<b>&co.py", "exec"), scope)
    _, report = audit(jax.named_scope("<i>")(scope["f"]))(X)
    assert (
        " ".join(repr(report).splitlines()[1].split())
        == "<b>&co.py:1 <i> float32 -> int8 4 1 2 0 3 1e+09"
    )
    assert "&lt;b&gt;&amp;co.py:1" in report._repr_html_()
    assert "<b>" not in report._repr_html_() and "<i>" not in report._repr_html_()


def test_after_a_checked_cast_has_failed():
    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.jit(lambda x: jaxcast.astype(x, "int8", overflow="raise"))(X).block_until_ready()
    assert audit(narrow)(X)[1][0].stats.overflow == 1


def test_errors():
    with pytest.raises(TypeError, match="outermost"):
        jax.jit(audit(narrow))(X)
    with pytest.raises(TypeError, match=r"audit\(fn\)\(x\)"):
        audit(X)


def add_narrowly(a, b):
    return a + narrow(b)


def in_a_kernel(x):
    def kernel(x_ref, result_ref):
        result_ref[...] = narrow(x_ref[...])

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.reduce(x, 0.0, add_narrowly, [0]),
        lambda x: lax.reduce_window(x, 0.0, add_narrowly, [2], [1], "VALID"),
        lambda x: x.at[jnp.array([0, 2])].apply(narrow),
        in_a_kernel,
    ],
)
def test_code_for_one_element_and_kernels_are_left_alone(function):
    with pytest.warns(match="audit does not count the casts of the"):
        result, report = audit(jax.jit(function))(X)
    assert_same(result, jax.jit(function)(X))
    assert not report and "were not seen" in repr(report)


def test_report_and_entry_are_public():
    _, report = audit(narrow)(X)
    assert isinstance(report, jaxcast.Report) and isinstance(report[0], jaxcast.Entry)


def test_scope_direction_and_size():
    def loss(w):
        with jax.named_scope("block"), jax.named_scope("dense"):
            return 1e-9 * jax.jit(narrow)(w * 3).sum()

    _, (back, forth) = audit(jax.value_and_grad(loss))(jnp.array([0.1, -2.0]))
    assert (back.scope, back.backward, back.amax) == ("block/dense", True, float(np.float32(1e-9)))
    assert (forth.scope, forth.backward, forth.amax, forth.rescale) == (
        "block/dense",
        False,
        6,
        None,
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("values", "target", "rescale"),
    [
        ([1, 65520, np.inf], "float16", 0.5),
        ([0, 1e-9, np.nan], "float16", 2.0**16),
        ([1e-9, 1], "float16", 2.0**15),
        ([1e-9, 1e9], "float16", None),
        ([300, 4], "int8", 0.25),
        ([1, np.inf], "float8_e4m3fn", None),
    ],
)
def test_a_power_of_two_that_fits(values, target, rescale):
    (entry,) = audit(lambda x: x.astype(target))(jnp.float32(values))[1]
    assert entry.rescale == rescale
    if rescale:
        counts = jaxcast.stats(np.float32(values) * rescale, target)
        assert counts.overflow == counts.underflow == 0


def test_the_largest_magnitude_is_over_all_iterations_and_shards():
    rows = functools.partial(lax.map, lambda row: row.astype("float16"))
    mapped = jax.shard_map(rows, mesh=cpu_mesh(), in_specs=jax.P("a"), out_specs=jax.P("a"))
    (entry,) = audit(mapped)(jnp.float32([1, 2, -7, 3]))[1]
    assert entry.amax == 7


def test_counts_go_past_32_bits():
    def loop(x):
        return lax.fori_loop(0, 4200, lambda _, total: total + x.astype("int8")[0], jnp.int8(0))

    (entry,) = audit(loop)(jnp.zeros(2**20, "int16"))[1]
    assert entry.stats.size == 4200 * 2**20 > 2**32


def masked_softmax(x, mask):
    scores = x + jnp.where(mask, 0, -1e9)  # constant
    return jax.nn.softmax(scores)  # softmax


def late_overflow(x):
    def step(y, _):
        z = jnp.sqrt(y - 60_000)  # root
        with jax.named_scope("grow"):
            return y * 2, z  # product

    return lax.scan(step, x, length=3)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_first_nonfinite_after_a_constant_overflows():
    result, report = audit(masked_softmax)(jnp.ones(3, "float16"), jnp.zeros(3, bool))
    assert np.isnan(result).all() and "not finite" in repr(report)
    lines = [line_of(masked_softmax, marker) for marker in ("constant", "softmax")]
    assert report.first_nonfinite.source in lines
    assert (
        audit(masked_softmax)(jnp.ones(3, "float16"), jnp.arange(3) > 0)[1].first_nonfinite is None
    )


@pytest.mark.parametrize(
    ("x", "marker", "scope", "operation"),
    [(61_000, "product", "grow", "mul"), (40_000, "root", "", "sqrt")],
)
def test_first_nonfinite_in_arithmetic(x, marker, scope, operation):
    origin = audit(late_overflow)(jnp.float16(x))[1].first_nonfinite
    assert dataclasses.astuple(origin) == (line_of(late_overflow, marker), scope, operation)


def test_first_nonfinite_from_outside_or_in_one_shard():
    assert audit(jnp.abs)(jnp.float32(np.nan))[1].first_nonfinite.operation == "argument"
    assert audit(lambda x: x + np.inf)(X)[1].first_nonfinite.operation == "constant"
    mapped = jax.shard_map(jnp.exp, mesh=cpu_mesh(), in_specs=jax.P("a"), out_specs=jax.P("a"))
    assert audit(mapped)(X)[1].first_nonfinite.operation == "exp"


def test_a_second_call_traces_nothing():
    traces = []

    def function(x, name):
        traces.append(name)
        return x.astype("bfloat16")

    audited = audit(function)
    for scale in (1, 2):
        assert audited(X * scale, "a")[1][0].amax == 1e9 * scale
    assert traces == ["a"]


@pytest.mark.sweep
def test_a_long_report_stays_readable():
    def many(x):
        return [jax.named_scope("deep/" * 30 + str(i))(narrow)(x[:1]) for i in range(25)]

    report = audit(many)(X)[1]
    lines = repr(report).splitlines()
    assert len(report) == 25 and len(lines) == 22 and max(map(len, lines)) < 160
    assert "report[20:]" in lines[-1] and len(repr(report[20:]).splitlines()) == 6
