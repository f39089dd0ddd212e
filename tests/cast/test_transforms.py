"""jit, vmap, derivatives and control flow."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, key_bits, normal
from jax import lax

from jaxcast import astype, reference

SR = {"rounding": "stochastic"}
FP8 = "float8_e4m3fn"


@pytest.fixture(params=["stablehlo", "custom_call", "inline"])
def backend(request):
    if request.param == "custom_call":
        request.getfixturevalue("native")
    return request.param


def stochastic(x, key, dtype=FP8):
    return reference.astype(x, dtype, random_bits=key_bits(key, x.shape), **SR)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_same_bits(self):
        x = normal(5, 7, scale=300)
        got = self.variant(lambda x: astype(x, FP8, rounding="to_odd"))(x)
        assert_same(got, reference.astype(x, FP8, rounding="to_odd"))


def test_jaxpr_shows_one_primitive_with_its_modes():
    x = jnp.ones(3)
    cast = lambda x: astype(x, "int8", rounding="up", nan=-1)  # noqa: E731
    for jaxpr in (jax.make_jaxpr(cast)(x), jax.make_jaxpr(lambda: cast(x))()):
        assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["jaxcast_astype"]
        assert all(word in str(jaxpr) for word in ("rounding=up", "overflow=saturate", "nan=-1"))


def test_eval_shape():
    result = jax.eval_shape(lambda x: astype(x, "uint4"), jax.ShapeDtypeStruct((2, 5), "float16"))
    assert (result.shape, result.dtype) == ((2, 5), "uint4")


@pytest.mark.parametrize(("x_axis", "key_axis"), [(0, 0), (2, 0), (1, None), (None, 0)])
@pytest.mark.sweep
def test_vmap_gives_each_row_its_own_call(x_axis, key_axis, backend):
    x, keys = normal(3, 3, 3), jax.random.split(jax.random.key(0), 3)
    cast = lambda x, key: astype(x, FP8, key=key, backend=backend, **SR)  # noqa: E731
    got = jax.vmap(cast, (x_axis, key_axis))(x, keys if key_axis == 0 else keys[0])
    for i in range(3):
        row = x if x_axis is None else x.take(i, x_axis)
        assert_same(got[i], stochastic(row, keys[i if key_axis == 0 else 0]))


@pytest.mark.sweep
def test_nested_vmap_over_raw_keys(backend):
    x = normal(2, 3, 5)
    keys = np.random.default_rng(0).integers(0, 2**32, (2, 3, 2), np.uint32)
    cast = lambda x, key: astype(x, "int4", key=key, backend=backend, **SR)  # noqa: E731
    got = jax.vmap(jax.vmap(cast, (0, 1)), (0, 2))(x, keys.transpose())
    for i, j in itertools.product(range(2), range(3)):
        assert_same(got[i, j], stochastic(x[i, j], keys[i, j], "int4"))


@pytest.mark.parametrize("axes", [(1, 0), (None, 1), (0, 1)])
@pytest.mark.sweep
def test_vmap_over_random_bits(axes, backend):
    x, bits = normal(4, 4), key_bits(jax.random.key(1), (4, 4))
    cast = lambda x, bits: astype(x, FP8, random_bits=bits, backend=backend, **SR)  # noqa: E731
    got = jax.vmap(cast, axes)(x, bits)
    for i in range(4):
        row, noise = (
            a if axis is None else a.take(i, axis) for a, axis in zip((x, bits), axes, strict=True)
        )
        assert_same(got[i], reference.astype(row, FP8, random_bits=noise, **SR))


def test_vmap_keeps_the_axis(backend):
    x = normal(3, 5, scale=9)
    got = jax.vmap(lambda x: astype(x, "int4", backend=backend), 1, 1)(x)
    assert_same(got, reference.astype(x, "int4"))


@pytest.mark.sweep
def test_scan_and_remat(backend):
    x, keys = normal(4, 6), jax.random.split(jax.random.key(0), 4)

    @jax.checkpoint
    def step(total, item):
        y = astype(item[0], "bfloat16", key=item[1], backend=backend, **SR)
        return total + (astype(y, "float32") ** 2).sum(), y

    loss = lambda x: lax.scan(step, 0.0, (x, keys))  # noqa: E731
    (_, ys), gradient = jax.value_and_grad(loss, has_aux=True)(x)
    want = np.stack([stochastic(row, key, "bfloat16") for row, key in zip(x, keys, strict=True)])
    assert_same(ys, want)
    assert_same(gradient, 2 * want.astype(np.float32))


@pytest.mark.parametrize(
    "options", [{}, {"rounding": "up", "overflow": "saturate"}, {"overflow": "raise"}, SR]
)
@pytest.mark.sweep
def test_derivatives_use_the_default_modes(options, backend):
    if backend == "inline" and "raise" in options.values():
        options = {"overflow": "saturate_keep_inf"}
    if options == SR:
        options = {**SR, "key": jax.random.key(0)}
    cast = functools.partial(astype, backend=backend, **options)
    x, tangent = normal(64), normal(64, scale=500, seed=1)
    want = reference.astype(tangent, FP8)
    assert_same(jax.jvp(lambda x: cast(x, FP8), [x], [tangent])[1], want)
    assert_same(jax.linearize(lambda x: cast(x, FP8), x)[1](tangent), want)
    assert_same(jax.vjp(lambda x: cast(x, "float32"), x.astype(FP8))[1](tangent)[0], want)
    assert_same(jax.linear_transpose(lambda x: astype(x, "float32"), want)(tangent)[0], want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int32", "bool", "complex64"])
def test_derivatives_of_any_order_follow_jnp(dtype):
    def cubed(cast):
        return lambda x: (cast(jnp.real(cast(x, dtype)), "float32") ** 3).sum()

    x = jnp.array([0.5, -2.0, 3.0])
    for derivative in (jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.hessian(f))):
        ours, theirs = (jax.jit(derivative(cubed(cast)))(x) for cast in (astype, jnp.astype))
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_complex_and_integer_derivatives(x64):
    z = jnp.array([1 + 2j], jnp.complex64)
    square = lambda cast: lambda z: jnp.abs(cast(z, "complex128") ** 2).sum()  # noqa: E731
    assert_same(jax.grad(square(astype))(z), jax.grad(square(jnp.astype))(z))
    assert jax.grad(lambda i: astype(i, "float32"), allow_int=True)(1).dtype == jax.dtypes.float0
