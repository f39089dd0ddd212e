"""`audit_rounding` measures the true error, and blames the line that causes it."""

import gc
import math
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh, normal
from jax import lax
from jax.experimental import io_callback, pallas
from precision_cases import (
    POINTS,
    decay,
    flax_model,
    gaussian_process,
    line_of,
    relative_error,
    with_the_flag,
)

import jaxcast
from jaxcast import audit_rounding
from jaxcast._passes.precision.audit_rounding import _most_lines

mpmath = pytest.importorskip("mpmath")
mp = mpmath.mp.clone()
mp.dps = 50

SMALL = np.float32([1e-6, 3e-6, 7e-6])


def variance(x):
    gain = jnp.tanh(x[0])
    spread = (x * x).mean() - x.mean() ** 2
    scaled = spread * gain
    return jnp.sqrt(scaled)


def true_variance(x):
    mean = mp.fsum(x) / len(x)
    return [mp.sqrt(mp.fsum((it - mean) ** 2 for it in x) / len(x) * mp.tanh(x[0]))]


def long_sum(x):
    term = x[0] * x[0]
    total = lax.fori_loop(0, 100_000, lambda _, total: total + term, 0.0)
    return total / 7


def ill_conditioned(x):
    right = jnp.exp(x)
    solution = jnp.linalg.solve(HILBERT, right)
    return solution * 3


HILBERT = np.float32(1 / (1 + np.add.outer(np.arange(6), np.arange(6))))


def true_solution(x):
    return list(3 * mp.lu_solve(mp.matrix(HILBERT.tolist()), mp.matrix(list(map(mp.exp, x)))))


def log_of_one_plus(x):
    small = jnp.sin(x)
    near_one = 1 + small
    largest = jnp.maximum(near_one, 0.5)
    return jnp.log(largest)


def bad_slope(x):
    """Its value is accurate. The two terms of its derivative cancel."""
    y = 1024 * x
    ratio = jnp.sinh(y) / y
    return (3 * ratio).sum()


#: Each has a function, its argument, its exact result, and its faulty line.
FAULTS = {
    "variance": (variance, 300 + normal(64), true_variance, line_of(variance, 2)),
    "sum": (long_sum, np.float32([0.3]), lambda x: [x[0] ** 2 * 100_000 / 7], line_of(long_sum, 2)),
    "solve": (ill_conditioned, np.zeros(6, "f4"), true_solution, line_of(ill_conditioned, 2)),
    "log": (
        log_of_one_plus,
        SMALL,
        lambda x: [mp.log(1 + mp.sin(it)) for it in x],
        line_of(log_of_one_plus, 2),
    ),
    "backward": (
        jax.grad(bad_slope),
        SMALL,
        lambda x: [mp.diff(lambda x: 3 * mp.sinh(1024 * x) / (1024 * x), it) for it in x],
        line_of(bad_slope, 3),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name):
    function, x, exactly, line = FAULTS[name]
    result, report = audit_rounding(function)(x)
    np.testing.assert_array_equal(result, jax.jit(function)(x))
    true = np.float64(exactly([mp.mpf(float(it)) for it in x]))
    assert report.error == pytest.approx(relative_error(np.ravel(result), true), rel=1e-4)
    assert report.error > 1e-4 and report.errors == report.error
    assert report[0].source == line and report[0].error > 30 * report[1].error
    assert line in report.keep_wide and report.tolerance == report.error / 100


def test_a_line_s_error_is_that_of_its_own_rounding():
    report = audit_rounding(log_of_one_plus)(SMALL)[1]
    near_one = 1 + np.sin(np.float64(SMALL))
    want = relative_error(np.log(np.float64(np.float32(near_one))), np.log(near_one))
    assert report[0].error == pytest.approx(want, rel=1e-6)
    assert len(report) == 3  # The maximum rounds nothing.
    # It and the logarithm would round their operands, though.
    assert report.keep_wide == {line_of(log_of_one_plus, i) for i in (2, 3, 4)}


def test_the_roundings_inside_one_operation_count():
    def function(x):
        return jnp.zeros(1).at[jnp.zeros(len(x), int)].add(x)

    report = audit_rounding(function)(np.full(100_000, 0.1, np.float32))[1]
    assert report.error > 1e-5 and report[0].error == pytest.approx(report.error)


def test_a_well_conditioned_program_raises_no_alarm():
    def function(x):
        return jnp.sqrt(jnp.exp(x) + x * x).sum()

    report = audit_rounding(function)(normal(16))[1]
    assert report.error < 2e-7 and "ordinary" in str(report) and "wide" not in str(report)
    assert audit_rounding(function, tolerance=1e-6)(normal(16))[1].keep_wide == set()


def test_no_line_can_leave_the_set_although_errors_cancel():
    errors = [5, 3, -4, 9, -1, 20, 1]
    chosen = _most_lines(range(7), lambda lines: abs(sum(errors[i] for i in lines)) <= 3)
    total = sum(errors[i] for i in chosen)
    assert abs(total) <= 3
    assert all(abs(total + errors[i]) > 3 for i in set(range(7)) - chosen)


def test_the_errors_of_each_leaf():
    def function(x, name):
        y = 1 + x / 100
        return {
            "wrong": jnp.log(y),
            "exact": x,
            "flags": y > 1,
            "big": x * 1e30 * 1e30,
            "name": name,
        }

    result, report = audit_rounding(function)(SMALL, "a")
    errors = report.errors
    assert result["name"] == "a" and errors.keys() == result.keys()
    assert (errors["exact"], errors["flags"], errors["big"]) == (0, pytest.approx(2 / 3), math.inf)
    assert 0.5 < errors["wrong"] < 1 and report.error == math.inf
    assert "no digit is right" in str(report) and "bools differ" in str(report)
    assert report.keep_wide == {line_of(function, i) for i in (1, 3, 6)}


def test_a_result_that_is_nan_anyway_is_not_called_accurate():
    report = audit_rounding(lambda x: jnp.log(-x))(SMALL)[1]
    assert "not finite in float64 either" in str(report) and "ordinary" not in str(report)


@pytest.mark.sweep
def test_constants_and_random_numbers_are_the_same():
    def function(key):
        return jax.random.normal(key, (64,)) * 2, jnp.ones(1) * 0.1

    assert audit_rounding(function)(jax.random.key(0))[1].error == 0


def test_loops_branches_and_calls():
    def function(x):
        x = jax.jit(lambda x: x)(
            jax.checkpoint(lambda x: lax.cond(x > 0, abs, lambda _: 1.0, x))(x)
        )
        steps = lax.while_loop(
            lambda it: 1 + it[0] > 1, lambda it: (it[0] / 2, it[1] + 1), (x, 0.0)
        )
        return steps[1]

    result, report = audit_rounding(function)(np.float32(1))
    assert (result, report.error) == (24, 29 / 53)
    assert report[0].error == report.error and "1 + it[0] > 1" in report[0].text


@pytest.mark.sweep
def test_frexp_and_an_iterative_solve_hide_nothing():
    def function(x):
        solution = jax.scipy.sparse.linalg.cg(lambda it: 3 * it, x)[0]
        return jnp.ldexp(*jnp.frexp(solution))

    result, report = audit_rounding(function)(SMALL)
    assert report.error == pytest.approx(relative_error(result, np.float64(SMALL) / 3), rel=1e-4)


def test_complex_numbers():
    def function(z):
        return jnp.abs(jnp.fft.fft((z + 1) - 1))

    z = np.complex64(SMALL * (1 + 2j))
    result, report = audit_rounding(function)(z)
    true = np.abs(np.fft.fft(np.complex128(z)))
    assert report.error == pytest.approx(relative_error(result, true), rel=1e-4)


@pytest.mark.parametrize("format", ["bfloat16", "tf32"])
def test_a_format(format):
    def function(x, w):
        y = x @ w
        return y * 2

    x, w = normal(8, 8), normal(8, 8, seed=1)
    result, report = audit_rounding(function, format)(x, w)
    np.testing.assert_array_equal(result, jaxcast.emulate(function, format)(x, w))
    assert report.error == pytest.approx(relative_error(result, 2 * np.float64(x) @ w))
    assert report[0].error > 1e-4 and line_of(function, 1) in report.keep_wide


def test_casts_between_floats_do_not_round_in_the_reference():
    def function(x):
        first = x.astype("bfloat16").astype("float32")
        second = jaxcast.round_to(x, "float16")
        third = lax.reduce_precision(x, 8, 15)
        return first, second, third, jaxcast.round_to(x, "int8")

    x = normal(64)
    results, report = audit_rounding(function)(x)
    want = [relative_error(it, np.float64(x)) for it in results[:3]]
    assert report.errors == pytest.approx((*want, 0))
    assert [it.error for it in report] == pytest.approx(want)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.sweep)])
def test_it_reaches_into_autocast(dtype):
    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    w, x = normal(8, 8, scale=0.3), normal(8, 8, seed=1)
    result, report = audit_rounding(jax.grad(jaxcast.autocast(loss, dtype)))(w, x)
    true = with_the_flag(jax.grad(loss), w, x)
    assert report.error == pytest.approx(relative_error(result, true), rel=1e-6)
    assert report[0].source == line_of(loss, 1) and report[0].error > 1e-4


def test_in_float64_is_one_line_that_rounds_once():
    def cured(x):
        return jaxcast.in_float64(log_of_one_plus)(x)

    report = audit_rounding(cured)(SMALL)[1]
    assert 0 < report.error < 6e-8 and [it.source for it in report] == [line_of(cured, 1)]
    assert "ordinary" in str(report)


def test_float64_is_not_called_accurate(x64):
    report = audit_rounding(log_of_one_plus)(np.float64(SMALL))[1]
    assert "float64 already" in str(report) and "ordinary" not in str(report)
    assert audit_rounding(log_of_one_plus, "float32")(np.float64(SMALL))[1].error > 1e-3


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharding(axis_type):
    mesh, x = cpu_mesh(axis_type), np.float32([1e-6, 3e-6, 7e-6, 2e-6])

    def total(x):
        return lax.psum(log_of_one_plus(x).sum(), "a")

    function = jax.shard_map(total, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P())
    with jax.set_mesh(mesh):
        result, report = audit_rounding(lambda x: function(x) + x.sum())(
            jax.device_put(x, jax.P("a"))
        )
    true = (np.log1p(np.sin(np.float64(x))) + x).sum()
    assert report.error == pytest.approx(relative_error(result, true), rel=1e-4)
    assert report[0].source == line_of(log_of_one_plus, 2)


def test_no_effect_is_repeated(capfd):
    calls, count = [], jax.new_ref(jnp.zeros(()))

    def function(ref, x):
        count[...] += 1
        jax.ref.addupdate(ref, (), x)
        jax.debug.print("once {}", x[0])
        jax.jit(lambda: io_callback(calls.append, None, 1, ordered=True))()
        lax.fori_loop(0, 2, lambda i, _: jax.debug.callback(calls.append, i), None)
        return ref[...] - count[...]

    ref = jax.new_ref(jnp.ones(3))
    result, report = audit_rounding(function)(ref, SMALL)
    jax.effects_barrier()
    assert len(calls) == 3 and count[...] == 1 and capfd.readouterr().out.count("once") == 1
    np.testing.assert_array_equal(ref[...], 1 + SMALL)
    assert report.error == pytest.approx(relative_error(result, np.float64(SMALL)))
    assert report[0].source == line_of(function, 2)


def test_an_effect_whose_result_is_needed_is_an_error():
    calls = []

    def function(x):
        return io_callback(lambda x: calls.append(x) or x, x, x) + 1

    with pytest.raises(TypeError, match="repeating the effect of the io_callback") as error:
        audit_rounding(function)(SMALL)
    assert line_of(function, 1) in str(error.value) and not calls


def test_nnx_state_changes_once_and_a_returned_model_is_judged(nnx):
    def step(norm, x):
        norm(x)
        return norm

    norm, x = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), 300 + normal(64, 1)
    report = audit_rounding(step)(norm, x)[1]
    np.testing.assert_allclose(norm.mean[...], x.mean() / 2, rtol=1e-6)
    true = (1 + np.float64(x).var()) / 2
    assert report.error == pytest.approx(relative_error(norm.var[...], true), rel=1e-4)


def copy(source, target):
    target[...] = source[...] + 1


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        ("pure_callback", lambda x: jax.pure_callback(lambda x: x + 1, x, x)),
        ("pallas_call", lambda x: pallas.pallas_call(copy, x, interpret=True)(x)),
        ("bitcast_convert_type", lambda x: (x.view("int32") & -256).view("float32")),
    ],
)
def test_what_cannot_be_widened_is_named_and_not_called_accurate(name, hidden):
    with pytest.warns(match=f"cannot widen the {name} at .*test_audit_rounding.py"):
        report = audit_rounding(lambda x: hidden(x) - 1)(SMALL)[1]
    assert len(report.unseen) == 1 and "were not seen" in str(report)
    assert "ordinary" not in str(report) and "right" not in str(report)


def test_the_text_of_a_line_stays_text():
    def function(x):
        return (1 + x) - 1  # <script>alert("&")</script>

    report = audit_rounding(function)(SMALL)[1]
    assert '(1 + x) - 1 # <script>alert("&")</script>' in str(report)
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()
    assert str(pickle.loads(pickle.dumps(report))) == str(report) == str(report[:1])


@pytest.mark.sweep
def test_it_compiles_two_programs_and_then_none(caplog):
    scope = {}
    exec("def function(x):\n" + "    x = x * 1.01 + 1\n" * 30 + "    return x", scope)
    with jax.log_compiles():
        reports = [audit_rounding(scope["function"])(SMALL)[1]]
        gc.collect()
        reports.append(audit_rounding(scope["function"])(SMALL + 1)[1])
    assert sum(it.message.startswith("Compiling") for it in caplog.records) == 2
    assert len(reports[0]) == 30 and reports[0].error != reports[1].error
    assert "10 more entries" in str(reports[0])


@pytest.mark.sweep
def test_a_function_s_constants_are_freed():
    constant = jnp.arange(3.0)
    audit_rounding(lambda x, constant=constant: x + constant)(SMALL)
    constant = weakref.ref(constant)
    gc.collect(), gc.collect()
    assert constant() is None


def test_a_fault_that_the_compiler_may_hide_is_shown():
    """Some versions of XLA turn this into `x`."""
    report = audit_rounding(lambda x: (1 + x) - 1)(SMALL)[1]
    assert report[0].error > 1e-3
    assert (report.error < 1e-6) == ("That is luck" in str(report))


def test_a_long_call_shows_its_progress(capsys, monkeypatch):
    audited = audit_rounding(log_of_one_plus)
    audited(SMALL)
    capsys.readouterr()
    audited(SMALL)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("jaxcast._passes.precision.audit_rounding._MANY_LINES", 2)
    audited(SMALL)
    assert "audit_rounding:   0%" in capsys.readouterr().err


def test_bad_calls():
    with pytest.raises(TypeError, match="outermost"):
        jax.jit(audit_rounding(jnp.sin))(SMALL)
    with pytest.raises(ValueError, match="tolerance is -1"):
        audit_rounding(jnp.sin, tolerance=-1)
    with pytest.raises(TypeError, match="audit_rounding takes 'tf32', or"):
        audit_rounding(jnp.sin, "float17")


@pytest.mark.sweep
def test_a_gaussian_process():
    function, scales = jax.value_and_grad(gaussian_process), np.float32([1, 0.3])
    (value, gradient), report = audit_rounding(function)(scales, POINTS)
    true = with_the_flag(function, scales, POINTS)
    want = relative_error(value, true[0]), relative_error(gradient, true[1])
    assert report.errors == pytest.approx(want, rel=0.02) and report.error > 1e-5
    assert {it.source for it in report[:2]} == {line_of(gaussian_process, i) for i in (3, 5)}


@pytest.mark.sweep
def test_a_flax_model():
    apply, params, x = flax_model()
    result, report = audit_rounding(apply, "bfloat16")(params, x)
    true = with_the_flag(apply, params, x)
    assert report.error == pytest.approx(relative_error(result, true), rel=1e-3)


@pytest.mark.sweep
def test_a_diffrax_solve():
    """Fixed steps of a third-order method multiply y by a polynomial."""
    result, report = audit_rounding(lambda rate: decay(rate, adaptive=False))(np.float32(2))
    z = -2 / 16
    true = (1 + z + z**2 / 2 + z**3 / 6) ** np.array([8, 16])
    assert report.error < 1e-6 and relative_error(result, true) < 1e-6 and not report.unseen
    slope, report = audit_rounding(jax.grad(lambda rate: decay(rate)[-1]))(np.float32(2))
    assert slope == pytest.approx(-np.exp(-2), rel=1e-3) and report.error < 1e-3


@pytest.mark.sweep
def test_many_diffrax_solves_at_once():
    rates = np.float32([1, 2])
    result, report = audit_rounding(jax.vmap(decay))(rates)
    np.testing.assert_allclose(result, np.exp(-np.outer(rates, [0.5, 1])), rtol=1e-4)
    assert 0 < report.error < 1e-4 and not report.unseen
