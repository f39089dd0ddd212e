"""`in_float64` gives what the flag gives, cast once, under every transformation."""

import functools
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import collectives, compiled, cpu_mesh
from jax import lax
from jax.experimental import io_callback, pallas
from precision_cases import POINTS, decay, flax_model, gaussian_process, line_of, with_the_flag

import jaxcast
from jaxcast import in_float64

X = np.float32([0.3, 1.7, -0.9, 2.1])


def cancelling(x):
    """In float32 this has no right digit, and nor do its derivatives."""
    return (jnp.sin(x + 1e-7) - jnp.sin(x)).sum() * 1e7


def with_argmax(x):
    return cancelling(x) * x[jnp.argmax(1 + 1e-9 * x)] + jax.nn.logsumexp(jnp.sort(x))


def with_algebra(x):
    matrix = jnp.outer(x, x) + 1e-6 * jnp.diag(1 + x * x)
    return 1e-6 * jnp.linalg.solve(matrix, x * x)[0] + jnp.linalg.eigvalsh(matrix)[0]


def with_complex(x):
    return cancelling(jnp.abs(jnp.fft.fft(jnp.exp(1j * x))))


def with_loops(x):
    def step(total, row):
        return lax.cond(row > 0, jax.checkpoint(cancelling), jnp.cos, row + total), None

    return lax.scan(step, 0.0, x)[0] * jnp.searchsorted(jnp.arange(3.0), x[1])


@jax.custom_jvp
def steeper(x):
    return x


steeper.defjvp(lambda x, slope: (steeper(*x), slope[0] * (1 + 1e-9 * x[0][jnp.argmax(x[0])])))


def with_a_rule(x):
    return cancelling(x) + 1e9 * (steeper(x) - x).sum()


FUNCTIONS = [with_argmax, with_algebra, with_complex, with_loops, with_a_rule]
TRANSFORMS = {
    "grad": jax.grad,
    "hessian": jax.hessian,
    "vmap_of_grad": lambda f: lambda x: jax.vmap(jax.grad(f), 1)(jnp.stack([x, 2 * x], 1)),
    "grad_of_grad": lambda f: jax.grad(lambda x: jax.grad(f)(x)[1]),
    "grad_of_jvp": lambda f: jax.grad(lambda x: jax.jacfwd(f)(x)[1]),
    "grad_of_remat": lambda f: jax.grad(jax.checkpoint(f)),
    "grad_of_scan": lambda f: jax.grad(lambda x: lax.map(f, jnp.stack([x, 2 * x]))[1]),
}


def assert_cast_once(got, want):
    """Two float64 programs may differ in their last bits, which a cancellation then magnifies."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, theirs, rtol=2e-7, atol=1e-7 * np.abs(theirs).max())


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.sweep
def test_value_and_gradient(function):
    got = jax.jit(jax.value_and_grad(in_float64(function)))(X)
    assert_cast_once(got, with_the_flag(jax.value_and_grad(function), X))


@pytest.mark.parametrize(
    "function", [with_argmax, *(pytest.param(it, marks=pytest.mark.sweep) for it in FUNCTIONS[1:])]
)
@pytest.mark.parametrize("name", list(TRANSFORMS)[1:])
def test_transformations(function, name):
    transform = TRANSFORMS[name]
    got = jax.jit(transform(in_float64(function)))(X)
    assert_cast_once(got, with_the_flag(transform(function), X))


@pytest.mark.sweep
def test_it_equals_a_process_with_the_flag_on():
    code = (
        "import pickle, sys, jax, test_in_float64 as t\n"
        "x = t.X.astype('float64')\n"
        "results = [jax.jit(f)(x) for f in t.FUNCTIONS]\n"
        "sys.stdout.buffer.write(pickle.dumps(jax.device_get(results)))"
    )
    folder = Path(__file__).parent
    paths = os.pathsep.join([str(folder), str(folder.parent), *sys.path])
    environment = os.environ | {"JAX_ENABLE_X64": "1", "PYTHONPATH": paths}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment)
    want = np.float32(pickle.loads(output))
    np.testing.assert_array_equal([in_float64(f)(X) for f in FUNCTIONS], want)


def test_with_the_flag_on(x64):
    value, gradient = jax.value_and_grad(in_float64(cancelling))(np.float64(X))
    assert (value.dtype, gradient.dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(gradient, -np.sin(np.float64(X) + 5e-8), rtol=1e-7)


def test_arguments_are_widened_exactly():
    seen = in_float64(lambda x: x * 2.0**100)
    assert seen(np.float32(2**-149)) == 2**-49
    assert seen(jnp.bfloat16(1.5)).dtype == np.float32
    assert in_float64(lambda z: z * z - 1)(np.complex64(1 + 2**-20 * 1j)) == -(2**-40) + 2**-19 * 1j


def test_64_bit_values_are_kept():
    near = np.array([1 + 2.0**-40])
    function = in_float64(lambda a, z, n, s: (a - 1, z - 1j, n - 2**40, s - 1, near - jnp.ones(1)))
    results = function(near, near * 1j, np.array([2**40 + 3]), near[0])
    assert [it.item() for it in results] == [2**-40, 2**-40 * 1j, 3, 2**-40, 2**-40]
    assert [it.dtype.name for it in results[:3]] == ["float32", "complex64", "int32"]
    assert jax.jit(in_float64(functools.partial(jnp.subtract, near)))(1.0) == 2**-40
    assert in_float64(lambda n: n * n // 2**20)(np.array(2**20)) == 2**20
    assert in_float64(lambda a: a)(near).dtype == np.float32


def test_results_are_cast_once():
    def function(x):
        big = jnp.int64(2**40)
        return {"tiny": x * 2.0**-149, "ints": (big, -big, jnp.uint64(big)), "own": x.astype("f2")}

    got = in_float64(function)(jnp.float32(1))
    assert np.asarray(got["tiny"]).view(np.uint32) == 1 and got["own"].dtype == np.float16
    assert [it.item() for it in got["ints"]] == [2**31 - 1, -(2**31), 2**32 - 1]


def test_keys_pass_through():
    key, u = in_float64(lambda key: (jax.random.split(key), jax.random.uniform(key)))(
        jax.random.key(0)
    )
    assert key.shape == (2,) and 0 < u < 1


def test_a_custom_vjp_keeps_its_rule():
    @jax.custom_vjp
    def function(x):
        return x.sum()

    function.defvjp(lambda x: (x.sum(), x), lambda x, g: (g * ((1 + 1e-9 * x) - 1) * 1e9,))
    np.testing.assert_allclose(jax.grad(in_float64(function))(X), X, rtol=1e-6)
    np.testing.assert_allclose(jax.jacrev(jax.grad(in_float64(function)))(X), np.eye(4), atol=1e-6)


def test_closed_over_tracers():
    def outer(shift, x):
        return in_float64(lambda x: cancelling(x + shift))(x)

    with jax.checking_leaks():
        got = jax.jit(jax.vmap(jax.grad(outer), (0, None)))(X, X)
    np.testing.assert_allclose(got, -np.sin(np.float64(X)[:, None] + X).sum(1), atol=1e-6)


def test_what_does_not_vary_stays_so():
    function = in_float64(lambda x, limit: (x.sum(), limit + 1))
    assert jax.vmap(function, (0, None), (0, None))(X, 1.0 * X[0])[1].shape == ()

    def loss(x):
        total, limit = function(x, jnp.float32(2))
        return total * lax.while_loop(lambda it: it < 10, lambda it: 2 * it, limit)

    np.testing.assert_array_equal(jax.grad(loss)(X), [12] * 4)


def test_a_named_axis_and_a_transpose():
    centred = jax.vmap(in_float64(lambda x: (x + 1e9) - lax.pmean(x + 1e9, "i")), axis_name="i")
    np.testing.assert_allclose(centred(X), X - X.mean(), atol=1e-6)
    (back,) = jax.linear_transpose(in_float64(lambda x: x * (1 + 2.0**-30) - x), X)(X)
    np.testing.assert_allclose(back, X * 2.0**-30, rtol=1e-6)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharding(axis_type):
    mesh, want = cpu_mesh(axis_type), with_the_flag(jax.grad(cancelling), X)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("a")))

    def total(x):
        return lax.psum(cancelling(x), "a")

    on_shards = functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P())
    with jax.set_mesh(mesh):
        for function in on_shards(in_float64(total)), in_float64(on_shards(total)):
            assert_cast_once(jax.jit(jax.grad(function))(x), want)
        gradient = compiled(jax.grad(in_float64(cancelling)), x)
        assert_cast_once(gradient(x), want)
        assert gradient(x).sharding.spec == jax.P("a") and not collectives(gradient)
        assert jax.vmap(in_float64(cancelling))(x).sharding.spec == jax.P("a")


def test_export_with_a_symbolic_size():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    function = in_float64(lambda x: cancelling(x) * x[x.argmax()] / x.shape[0])
    np.testing.assert_allclose(jax.export.export(jax.jit(function))(shape).call(X), function(X))


def test_a_device_without_float64_is_an_error():
    with pytest.raises(ValueError, match="cannot run on tpu"):
        jax.jit(in_float64(cancelling)).trace(X).lower(lowering_platforms=("tpu",))


def test_refs():
    total = jax.new_ref(jnp.float32(0))

    def function(ref, x):
        inner = jax.new_ref(x + 1e9)
        ref[...] += inner[...]
        ref[...] -= 1e9
        total[...] += 1
        return cancelling(inner[...] - 1e9)

    ref = jax.new_ref(jnp.ones(4))
    in_float64(function)(ref, X)
    np.testing.assert_allclose(ref[...], X + 1, atol=1e-6)
    assert total[...] == 1
    through_a_ref = in_float64(lambda x: cancelling(jax.new_ref(x)[...]))
    np.testing.assert_allclose(jax.grad(through_a_ref)(X), -np.sin(X), atol=1e-6)


def test_no_other_thread_sees_the_flag():
    seen = []

    def function(x):
        thread = threading.Thread(target=lambda: seen.append(jnp.zeros(1).dtype))
        thread.start(), thread.join()
        seen.append(jnp.zeros(1).dtype)
        return x

    in_float64(function)(X)
    assert [*seen, jnp.zeros(1).dtype] == [np.float32, np.float64, np.float32]


def test_it_traces_once_for_numpy_arguments_too():
    traces = []

    def function(x, n):
        traces.append(x.dtype)
        return x * n

    for value in 2**40, 2**41:
        assert in_float64(function)(np.float64(1), np.array(value)) == float(value)
    assert traces == [np.float64]


def test_the_other_passes_leave_it_alone():
    inside = in_float64(lambda w, x: (x @ w).astype("float16").astype("float32")[:, :1])

    def model(w, x):
        return inside(w, x), x @ w

    w, x = np.full((8, 8), 0.3, np.float32), np.float32([[1] * 8, [1e5] * 8])
    for wrap in (
        jaxcast.autocast,
        functools.partial(jaxcast.harden, overflow="saturate"),
        lambda fn: jaxcast.simulate(fn, "mxfp8"),
    ):
        np.testing.assert_array_equal(wrap(model)(w, x)[0], [[np.float16(2.4)], [np.inf]])
    report = jaxcast.audit(model)(w, x[:1])[1]
    assert not report and "not seen" not in str(report)


def test_around_a_pass_and_itself():
    saturating = jaxcast.harden(lambda x: x.astype("float16"), overflow="saturate")
    assert in_float64(saturating)(jnp.float32(1e9)) == 65504
    assert jax.grad(in_float64(in_float64(cancelling)))(X) == pytest.approx(-np.sin(X), abs=1e-6)


def test_code_that_cannot_be_widened_is_named():
    def function(x, dtype):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, dtype), x)

    with pytest.raises(TypeError, match="cannot widen the pure_callback") as error:
        in_float64(function)(X, "float64")
    assert line_of(function, 1) in str(error.value)
    with pytest.warns(match="pure_callback .* still works in float32"):
        np.testing.assert_allclose(in_float64(function)(X, "float32"), np.sin(X))

    def copy(source, target):
        target[...] = source[...]

    kernel = pallas.pallas_call(copy, jax.ShapeDtypeStruct((4,), "float32"), interpret=True)
    with pytest.warns(match="pallas_call at .*test_in_float64.py"):
        jax.eval_shape(in_float64(lambda x: kernel(x.astype("float32"))), X)


def test_an_effect_runs_once_or_is_an_error():
    calls = []

    def function(x):
        io_callback(calls.append, None, jnp.int32(1), ordered=True)
        return x.sum()

    jax.block_until_ready(in_float64(function)(X)), jax.effects_barrier()
    assert calls == [1]
    with pytest.raises(TypeError, match="would repeat the io_callback"):
        jax.grad(in_float64(function))(X)


def test_nnx_variables_keep_their_dtypes(nnx):
    norm = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    y = in_float64(norm)(np.float32([[10000], [10001]]))
    np.testing.assert_allclose(y, [[-1], [1]], rtol=1e-4)
    assert norm.var[...] == 0.25 and norm.var[...].dtype == np.float32


def test_a_gaussian_process():
    scales = np.float32([1, 0.3])
    got = jax.jit(jax.value_and_grad(in_float64(gaussian_process)))(scales, POINTS)
    assert_cast_once(got, with_the_flag(jax.value_and_grad(gaussian_process), scales, POINTS))


def test_a_flax_model():
    apply, params, x = flax_model()
    assert_cast_once(in_float64(apply)(params, x), with_the_flag(apply, params, x))


@pytest.mark.sweep
def test_a_diffrax_solve():
    def final(rate):
        return decay(rate)[-1]

    got = jax.jit(jax.value_and_grad(in_float64(final)))(jnp.float32(2))
    assert_cast_once(got, with_the_flag(jax.value_and_grad(final), np.float32(2)))
