"""Products in float16, and the powers of two that keep them in range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from product_model import CASES, assert_close, in_scaled_float16, jitted_products, products

from jaxcast._matmul import powers
from jaxcast._matmul.half import NARROW, in_float16

DOT = CASES["dot"]


def halved(case):
    operation = case.operation()
    return lambda x, w: in_float16(operation, [x, w, *case.rest])


@pytest.fixture(scope="module")
def dot_products():
    return jax.jit(lambda *arrays: products(halved(DOT), *arrays))


@pytest.mark.parametrize(
    "exponents", [(120, -120, -5), (-135, 100, 20), (-70, -65, 100), (50, 50, 50)]
)
def test_the_whole_range_of_float32(exponents, dot_products):
    arrays = [np.ldexp(x / 3, e) for x, e in zip(DOT.arrays(), exponents, strict=True)]
    for got, want in zip(
        dot_products(*arrays), DOT.modelled(in_scaled_float16, *arrays), strict=True
    ):
        tolerance = max(1e-6 * np.abs(want).max(), 2.0**-149)
        np.testing.assert_allclose(np.asarray(got).astype(float), want, atol=tolerance, rtol=0)


@pytest.mark.parametrize("k", [-80, -40, 30, 90])
def test_gradients_scale_exactly_with_the_loss(k, dot_products):
    x, w, g = (a / 3 for a in DOT.arrays())
    pairs = zip(dot_products(x, w, np.ldexp(g, k))[1:], dot_products(x, w, g)[1:], strict=True)
    for got, unscaled in pairs:
        assert_same(got, np.ldexp(np.asarray(unscaled), k))


def test_what_is_not_finite_touches_only_its_own_sums(dot_products):
    x, w, g = (np.abs(a) + 1 for a in DOT.arrays())
    want = np.array(dot_products(x, w, g)[0])
    x[0, 0, 0], x[0, 1, 1], x[0, 1, 2] = np.nan, np.inf, -np.inf
    want[0, 0], want[1, 1], want[1, 2] = np.nan, np.inf, -np.inf
    assert_same(dot_products(x, w, g)[0], want)


def test_zeros_and_a_result_beyond_float32(dot_products):
    x, w, g = (np.ones(shape, "f4") for shape in DOT.shapes)
    y, d_x, _ = dot_products(x * 2**100, w * -(2**100), g * 0)
    assert (y == -np.inf).all() and not d_x.any()


def test_the_largest_element_cannot_round_to_infinity(dot_products):
    x, w, g = (np.full(shape, np.nextafter(np.float32(2), 0), "f4") for shape in DOT.shapes)
    assert (dot_products(x, w, g)[0] == 24 * 2 * 2).all()


def test_an_operand_that_is_float16_already():
    x, w, g = DOT.arrays()
    x = x.astype("f2")
    x[0, 0, 0] = 65504
    got = jitted_products(halved(DOT), x, w, g)
    assert [a.dtype.name for a in got] == ["float32", "float16", "float32"]
    assert_close(got, DOT.modelled(in_scaled_float16, x, w, g), 2**-11)


@pytest.mark.parametrize("name", ["dot", "grouped"])
@pytest.mark.sweep
def test_second_derivatives_have_float32_s_range(name):
    case = CASES[name]
    x, w, _ = case.arrays()

    def penalty(function, x, w, factor):
        gradients = jax.grad(lambda x, w: (function(x, w) ** 2).sum(), (0, 1))(x, w)
        return factor * sum((gradient**2).sum() for gradient in gradients)

    second = jax.jit(jax.grad(penalty, (1, 2)), static_argnums=0)
    ours = halved(case)
    got = second(ours, x, w, 1.0)
    assert_close(got, second(lambda x, w: case.function(x, w, *case.rest), x, w, 1.0), 3e-3)
    for tiny, unscaled in zip(second(ours, x, w, 2.0**-60), got, strict=True):
        assert_same(tiny, unscaled * 2.0**-60)


def test_there_is_no_forward_mode():
    x, w, _ = DOT.arrays()
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(halved(DOT), (x, w), (x, w))


def test_a_policy_can_save_the_narrow_values_alone(capsys):
    policy = jax.checkpoint_policies.save_only_these_names(NARROW)
    layer = jax.checkpoint(lambda x, w: jnp.sin(halved(DOT)(x * 2, w * 2)), policy=policy)
    jax.ad_checkpoint.print_saved_residuals(layer, *DOT.arrays()[:2])
    lines = capsys.readouterr().out.splitlines()
    saved = sorted(line.split()[0] for line in lines if "from the argument" not in line)
    assert saved == ["f16[24,2,5]", "f16[7,2,24]", "f32[2,5,7]", "i32[]", "i32[]"]


@pytest.mark.parametrize("way", [powers.on_the_bits, powers.in_two_steps])
def test_times_a_power_of_two(way):
    x = np.random.default_rng(0).integers(0, 2**32, 4096, np.uint32).view("f4")
    x[:5] = 0, -0.0, np.inf, -np.inf, 1e-45
    for exponent in (-252, -150, -24, -1, 0, 1, 127, 163, 226):
        with np.errstate(all="ignore"):
            want = (x.astype(float) * 2.0**exponent).astype("f4")
        # Only a CPU flushes subnormals, and it takes the other way.
        is_subnormal = [(a != 0) & (np.abs(a) < 2.0**-126) for a in (x, want)]
        kept = ~(is_subnormal[0] | is_subnormal[1]) | (way is powers.on_the_bits)
        assert_same(np.asarray(jax.jit(way)(x, np.int32(exponent)))[kept], want[kept])
