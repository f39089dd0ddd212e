"""`emulate` gives what narrow hardware would, operation by operation."""

import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import cpu_mesh, normal
from jax import lax
from jax.experimental import pallas
from precision_cases import POINTS, decay, flax_model, gaussian_process, line_of, relative_error

import jaxcast
from jaxcast import _jax, emulate, reference

HALVES = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
ONE = jnp.ones(())


def as_tf32(x):
    """To nearest even, on the bits."""
    bits = np.asarray(x).view(np.uint32)
    return ((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13).view(np.float32)


def step(xp, x, y):
    constant = x.dtype.type if xp is np else float
    return xp.sqrt(x * x + y) / constant(3) + (y - x * constant(0.1)) / (x * x + constant(1))


@HALVES
def test_it_equals_numpy_s_narrow_arithmetic(dtype):
    x, y = normal(4096, scale=100), np.abs(normal(4096, seed=1))

    def program(x, y):
        x = lax.fori_loop(0, 5, lambda _, x: step(jnp, x, y), x)
        return lax.while_loop(
            lambda it: it[0] < 5, lambda it: (it[0] + 1, step(jnp, it[1], y)), (0, x)
        )[1]

    want = x.astype(dtype)
    with np.errstate(all="ignore"):
        for _ in range(10):
            want = step(np, want, y.astype(dtype))
    assert want.dtype == dtype and np.isnan(want).any() == (dtype == np.float16)
    np.testing.assert_array_equal(emulate(program, dtype)(x, y), want.astype(np.float32))


@pytest.mark.parametrize("rounding", ["down", "up"])
def test_a_division_by_a_constant_is_a_division(rounding):
    whole = np.arange(1, 41, dtype=np.float32)
    divide = emulate(
        lambda x: [x[i] / d for i, d in enumerate((7, 41, 47))], "float16", rounding=rounding
    )
    np.testing.assert_array_equal(divide(np.float32([[7], [41], [47]]) * whole), [whole] * 3)


@pytest.mark.parametrize(
    ("format", "rounding", "want"),
    [
        ("float8_e4m3fn", "nearest_even", [0.625, np.nan]),
        ("float8_e5m2", "toward_zero", [0.5, 512]),
        ("float6_e3m2fn", "up", [0.625, 28]),
        (jaxcast.FloatFormat(5, 1), "down", [0.5, 512]),
        ("int8", "up", [2, 127]),
    ],
)
def test_formats_and_roundings(format, rounding, want):
    got = emulate(lambda x: x + x, format, rounding=rounding)(np.float32([0.3, 300]))
    np.testing.assert_array_equal(got, np.float32(want))


def test_sums_products_and_scatters_round_once():
    ones = np.ones(1001, np.float32)

    def function(x):
        return x.sum(), x @ x, jnp.zeros(1).at[jnp.zeros(1001, int)].add(x)[0]

    assert emulate(function, "bfloat16")(ones) == (1000, 1000, 1000)


def test_moves_round_nothing_and_comparisons_see_rounded_operands():
    x = np.float32([1.001, 1.002])

    def function(x):
        moved = jnp.where(jnp.arange(2) > 0, x[::-1], x.at[0].set(x[1]))
        return moved, x[0] == x[1], x.argmax(), jnp.arange(257, 259).astype("float32")

    moved, is_equal, place, cast = emulate(function, "bfloat16")(x)
    np.testing.assert_array_equal(moved, x[::-1])
    assert is_equal and place == 0 and cast.tolist() == [256, 258]


def test_complex_numbers_and_refs():
    def function(z, ref):
        lax.fori_loop(0, 300, lambda *_: jax.ref.addupdate(ref, (), 1.0), None)
        return z * 2

    ref = jax.new_ref(jnp.zeros(()))
    assert emulate(function, "bfloat16")(np.complex64(257 + 259j), ref) == 512 + 520j
    assert ref[...] == 256


def test_where_picks_operations():
    def function(x):
        y = x * 1.001
        return y + 0.001

    only = emulate(function, "bfloat16", where=lambda site: site.source == line_of(function, 1))
    assert only(ONE) == np.float32(1) + np.float32(0.001)
    with pytest.warns(match="picked none"):
        emulate(function, "bfloat16", where=lambda site: site.operation == "sin")(ONE)


def test_each_operation_and_iteration_has_its_own_bits():
    def function(x):
        return x + 2.0**-8, x + 2.0**-8, lax.map(lambda _: x + 2.0**-8, jnp.arange(2))

    run = jax.jit(
        lambda key: emulate(function, "bfloat16", rounding="stochastic", key=key)(jnp.ones(2000))
    )
    first, second, rows = run(jax.random.key(0))
    ups = np.stack([first, second, *rows, run(jax.random.key(1))[0]]) > 1
    np.testing.assert_allclose(np.corrcoef(ups), np.eye(5), atol=0.1)
    np.testing.assert_allclose(ups.mean(1), 0.5, atol=0.05)
    np.testing.assert_array_equal(run(jax.random.key(0))[0], first)


def test_random_numbers_are_data():
    def draw(key):
        return jax.random.normal(key, (4096,))

    got = emulate(lambda key: 2 * draw(key), "bfloat16")(jax.random.key(0))
    want = 2 * reference.astype(np.asarray(draw(jax.random.key(0))), "bfloat16")
    np.testing.assert_array_equal(got, want.astype(np.float32))


def test_derivatives():
    def cube(x):
        return jax.nn.relu(x) * x / (1 / x)

    x, half = np.float32(1.5), ml_dtypes.bfloat16
    forward = jax.grad(emulate(cube, "bfloat16"))(x)
    assert forward == pytest.approx(6.75, rel=0.01) and forward != np.float32(half(float(forward)))
    both = emulate(jax.grad(cube), "bfloat16")(x)
    assert both == pytest.approx(6.75, rel=0.02) and both == np.float32(half(float(both)))
    assert jax.grad(emulate(lambda x: x + 1, "float8_e4m3fn"))(np.float32(1e-3)) == 1


def test_it_reaches_the_iterations_of_a_linear_solve():
    def solve(b):
        def by_adding(_, b):
            return lax.fori_loop(0, 1000, lambda _, total: total + b, 0 * b)

        return lax.custom_linear_solve(lambda x: x / 1000, b, by_adding, symmetric=True)

    assert jax.value_and_grad(emulate(solve, "bfloat16"))(ONE) == (256, 1000)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharding(axis_type):
    mesh, x = cpu_mesh(axis_type), np.float32([257, 1, 2, 1])
    total = jax.shard_map(
        lambda x: lax.psum((x / 1).sum(), "a"), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P()
    )
    with jax.set_mesh(mesh):
        assert emulate(lambda x: total(x / 1), "bfloat16")(jax.device_put(x, jax.P("a"))) == 260


def test_tf32_rounds_only_the_operands_of_default_products():
    a, b = normal(8, 8), normal(8, 8, seed=1)
    preset = lax.DotAlgorithmPreset

    def function(a, b):
        settings = None, "high", preset.TF32_TF32_F32
        rounded = [jnp.dot(a, b, precision=it) for it in settings]
        rounded.append(lax.conv(a[..., None], b.T[..., None], (1,), "VALID")[..., 0])
        exact = [jnp.dot(a, b, precision=it) for it in ("highest", preset.F32_F32_F32)]
        return rounded, exact, a * b, jnp.einsum("i,j->ij", a[0], b[0])

    rounded, exact, product, outer = emulate(function, "tf32")(a, b)
    for y in rounded:
        assert relative_error(y, np.float64(as_tf32(a)) @ as_tf32(b)) < 2e-7
    for y in exact:
        assert relative_error(y, np.float64(a) @ b) < 2e-7
    assert relative_error(rounded[0], np.float64(a) @ b) > 1e-4
    np.testing.assert_array_equal(product, a * b)
    np.testing.assert_array_equal(outer, np.outer(a[0], b[0]))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """jaxcast chooses its product while lowering. This has it choose a GPU's, and emulates that."""
    lower, platform = _jax.lower_function, _jax.platform

    def is_product(ctx):
        return ctx.primitive.name == "jaxcast_dot"

    def lower_emulated(function, ctx, *operands):
        return lower(emulate(function, "tf32") if is_product(ctx) else function, ctx, *operands)

    monkeypatch.setattr(_jax, "lower_function", lower_emulated)
    monkeypatch.setattr(_jax, "platform", lambda ctx: "cuda" if is_product(ctx) else platform(ctx))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("recipe", "precision", "is_spared"),
    [
        ("mxfp8", None, True),
        pytest.param("fp8", None, True, marks=pytest.mark.sweep),
        pytest.param("int8", None, True, marks=pytest.mark.sweep),
        # An element times such a block's scale has more bits than TF32.
        pytest.param("fp8_blockwise", None, False, marks=pytest.mark.sweep),
        pytest.param("fp8_blockwise", "highest", True, marks=pytest.mark.sweep),
        pytest.param("nvfp4", "highest", True, marks=pytest.mark.sweep),
    ],
)
def test_our_own_products_under_tf32(recipe, precision, is_spared, request):
    x, w = normal(16, 128), normal(128, 16, seed=1)

    def layer(x, w):
        return jaxcast.dot_general(x, w, (((1,), (0,)), ((), ())), precision, recipe=recipe)

    want = np.float64(jax.jit(layer)(x, w))
    request.getfixturevalue("as_on_a_gpu")
    with pytest.warns(match="decided only when it compiles"):
        error = relative_error(emulate(layer, "tf32")(x, w), want)
    assert error < 1e-6 if is_spared else 1e-5 < error < 2**-11


def test_what_cannot_be_rounded_is_named():
    def copy(source, target):
        target[...] = source[...] @ source[...]

    def function(x):
        y = jax.pure_callback(np.sin, x, x)
        return pallas.pallas_call(copy, x, interpret=True)(y) + 1

    for format in "bfloat16", "tf32":
        with warnings.catch_warnings(record=True, action="always") as caught:
            jax.eval_shape(emulate(function, format), jnp.ones((2, 2)))
        callback, kernel = (str(it.message) for it in caught)
        assert f"pure_callback at {line_of(function, 1)}" in callback
        assert f"pallas_call at {line_of(function, 2)}" in kernel
    accepted = emulate(function, "bfloat16", where=lambda site: site.operation == "add")
    jax.eval_shape(accepted, jnp.ones((2, 2)))


def test_it_leaves_in_float64_and_jaxcast_s_casts_alone():
    wide = jaxcast.in_float64(lambda x: (x + 1e9) - 1e9 + 2.0**-20)
    assert emulate(wide, "bfloat16")(ONE) == 1 + 2.0**-20
    assert (
        emulate(lambda x: jaxcast.round_to(x, "float16"), "bfloat16")(ONE + 2.0**-10)
        == 1 + 2.0**-10
    )


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("mxfp8_e4m3", {}, TypeError, "use simulate"),
        ("float17", {}, TypeError, "emulate takes 'tf32', or"),
        ("float16", {"rounding": "nearest"}, ValueError, "nearest_even"),
        ("float16", {"rounding": "stochastic"}, ValueError, "pass key="),
        ("float16", {"key": np.zeros(2, np.uint32)}, ValueError, "only used by stochastic"),
        ("float16", {"where": "head"}, TypeError, "function of a jaxcast.Site"),
    ],
)
def test_bad_arguments(format, options, error, message):
    with pytest.raises(error, match=message):
        emulate(jnp.sin, format, **options)


@pytest.mark.sweep
def test_a_gaussian_process():
    """Its matrix is no longer positive definite in float16."""
    function, scales = jax.value_and_grad(gaussian_process), np.float32([1, 0.3])
    assert np.isnan(emulate(gaussian_process, "float16")(scales, POINTS))
    got, want = emulate(function, "float32")(scales, POINTS), jax.jit(function)(scales, POINTS)
    np.testing.assert_allclose(np.hstack(got), np.hstack(want), rtol=0.05)


def test_a_flax_model():
    apply, params, x = flax_model()
    want = np.float64(jax.jit(apply)(params, x))
    assert 1e-3 < relative_error(emulate(apply, "bfloat16")(params, x), want) < 3e-2
    assert 3e-5 < relative_error(emulate(apply, "tf32")(params, x), want) < 3e-3


@pytest.mark.sweep
def test_a_diffrax_solve():
    half = emulate(lambda rate: decay(rate, adaptive=False)[-1], "float16")
    value, slope = jax.jit(jax.value_and_grad(half))(jnp.float32(2))
    assert value == np.float16(value) and value == pytest.approx(np.exp(-2), rel=5e-3)
    assert slope == pytest.approx(-np.exp(-2), rel=5e-3)
