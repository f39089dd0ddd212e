"""`simulate` equals the model edited by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh, normal
from jax import lax

from jaxcast import Recipe, dot_general, harden, simulate

X, KEY = normal(6, 40), np.uint32([1, 2])
DOT = functools.partial(dot_general, recipe="mxfp8")


def times(x, w):
    return DOT(x, w, (((x.ndim - 1,), (0,)), ((), ())))


def assert_equivalent(function, edited, params, grad=jax.value_and_grad):
    got, want = (
        grad(lambda p, f=f: (f(p, X) ** 2).sum())(params)
        for f in (simulate(function, "mxfp8"), edited)
    )
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())
    assert not np.allclose(function(params, X), edited(params, X), rtol=1e-3)


@pytest.mark.sweep
def test_einsum_tied_embeddings_and_stacked_layers():
    params = {
        "table": normal(9, 40),
        "layers": normal(2, 40, 40) / 6,
        "a": normal(40, 3),
        "b": normal(40, 5),
    }

    def model(params, x, product=lambda x, w: jnp.einsum("md,dn->mn", x, w)):
        x += params["table"][jnp.arange(6)]
        x = lax.scan(
            lambda x, w: (jnp.tanh(jax.checkpoint(product)(x, w)), None), x, params["layers"]
        )[0]
        x = (x @ x.T) @ x  # no weight here
        joined = (
            jnp.concatenate([params["a"], params["b"]], axis=1).astype("bfloat16").astype(x.dtype)
        )
        return product(x, params["table"].T)[:, :8] + product(x, joined) + x @ (joined * 2)

    with pytest.warns(match="computed from weights") as warned:
        assert_equivalent(model, functools.partial(model, product=times), params)
    assert len(warned) == 1


@pytest.mark.sweep
def test_a_weight_on_the_left():
    edited = lambda w, x: jnp.moveaxis(DOT(x, w, (((1,), (1,)), ((), ()))), 0, 2)  # noqa: E731
    assert_equivalent(
        lambda w, x: lax.dot_general(w, x, (((1,), (1,)), ((), ()))), edited, normal(2, 40, 3)
    )


@pytest.mark.sweep
def test_flax_linen():
    nn = pytest.importorskip("flax.linen")

    def model(**options):
        return nn.Sequential([nn.Dense(8, **options), nn.relu, nn.DenseGeneral((2, 3), **options)])

    params, seen = model().init(jax.random.key(0), X), []
    assert_equivalent(model().apply, model(dot_general=DOT).apply, params)
    with pytest.warns(match="picked none of the 2 sites"):
        unchanged = simulate(lambda p, x: model().apply(p, x), "fp8", where=seen.append)(params, X)
    np.testing.assert_allclose(unchanged, model().apply(params, X), atol=1e-5)
    assert [site.weight for site in seen] == [f"['params']['layers_{i}']['kernel']" for i in (0, 2)]
    assert seen[1].scope.endswith("layers_2") and seen[1].source.startswith(__file__)


def test_flax_nnx(nnx):
    def edited(layer, x):
        return times(x, layer.kernel[...]) + layer.bias[...]

    assert_equivalent(lambda layer, x: layer(x), edited, nnx.Linear(40, 8, rngs=nnx.Rngs(0)))


@pytest.mark.sweep
def test_equinox():
    eqx = pytest.importorskip("equinox")

    def edited(mlp, x):
        first, second = mlp.layers
        return (
            times(jax.nn.relu(times(x, first.weight.T) + first.bias), second.weight.T) + second.bias
        )

    mlp = eqx.nn.MLP(40, 3, 8, 1, key=jax.random.key(0))
    assert_equivalent(lambda mlp, x: jax.vmap(mlp)(x), edited, mlp, eqx.filter_value_and_grad)


def test_inside_harden_and_around_it():
    function = lambda w, x: x.astype("bfloat16") @ w.astype("bfloat16")  # noqa: E731
    w = normal(40, 4)
    want = times(X.astype("bfloat16"), w.astype("bfloat16"))
    for both in (harden(simulate(function, "mxfp8")), simulate(harden(function), "mxfp8")):
        np.testing.assert_array_equal(jax.vmap(both, (None, 0))(w, X[None])[0], want)


@pytest.mark.sweep
def test_each_product_iteration_and_shard_has_its_own_bits():
    recipe = Recipe(None, None, "int8", stochastic_gradients=True)

    def model(w, x):
        local = lambda w, x: lax.map(lambda pair: jnp.stack([row @ w for row in pair]), x)  # noqa: E731
        mapped = jax.shard_map(
            local, mesh=cpu_mesh(), in_specs=(jax.P(), jax.P("a")), out_specs=jax.P("a")
        )
        return (mapped(w, x[:4]).sum() + local(w, x[4:]).sum()) / 2

    def noise(key):
        return jax.grad(simulate(model, recipe, key=key), 1)(jnp.eye(64), jnp.ones((6, 2, 64)))

    rows = np.vstack([np.reshape(jax.jit(noise)(key), (12, 64)) for key in (KEY, KEY + 1)])
    assert set(rows.flat) == {0, 1} and len(np.unique(rows, axis=0)) == 24


def test_the_bits_for_a_key_are_those_of_the_release():
    def model(w, x):
        on_shards = jax.shard_map(
            jnp.matmul, mesh=cpu_mesh(), in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")
        )
        parts = [
            x[0] @ w,
            w @ x[1],
            lax.map(lambda row: row @ w, x[2:4]),
            jax.checkpoint(jnp.matmul)(x[4], w),
            lax.cond(x[0, 0] > 0, lambda: x[5] @ w, lambda: x[5] @ w @ w),
            on_shards(x[6:8], w),
            x[8] @ w,
        ]
        return sum(part.sum() for part in parts) / 2

    halves_rounded = simulate(model, Recipe(None, None, "int8", stochastic_gradients=True), key=KEY)
    bits = jax.jit(jax.grad(halves_rounded, 1))(jnp.eye(16), jnp.ones((9, 16)))
    released = "2a04 927f 1740 22b4 9664 8721 be61 c071 66eb"
    assert np.packbits(np.uint8(bits)).tobytes().hex(" ", 2) == released


def test_a_custom_derivative_is_kept():
    function = jax.custom_vjp(lambda w, x: x @ w)
    function.defvjp(lambda w, x: (x @ w, w), lambda w, g: (jnp.full_like(w, 7), None))
    w = normal(40, 4)
    value, gradient = jax.value_and_grad(lambda w: simulate(function, "mxfp8")(w, X).sum())(w)
    assert value == pytest.approx(float(times(X, w).sum()), 1e-5) and (gradient == 7).all()


@pytest.mark.parametrize(
    ("function", "recipe", "words"),
    [
        (jax.grad(lambda w, x: (x @ w).sum()), "fp8", "Give it the forward function"),
        (lambda w, x: x @ (2 * w), "fp8", "found no product"),
        (lambda w, x: x @ w, lambda site: "fp6", "Unknown recipe"),
        (lambda w, x: x @ w, "fp6", "Unknown recipe"),
    ],
)
def test_errors(function, recipe, words):
    with pytest.raises(ValueError, match=words):
        simulate(function, recipe)(normal(40, 4), X)


@pytest.mark.sweep
def test_only_a_stochastic_gradient_needs_a_key():
    w, layer = normal(40, 4), simulate(lambda w, x: (x @ w).sum(), "nvfp4")
    want = dot_general(X, w, (((1,), (0,)), ((), ())), recipe="nvfp4", key=KEY).sum()
    assert layer(w, X) == pytest.approx(float(want), 1e-5)
    with pytest.raises(ValueError, match="needs a key"):
        jax.grad(layer)(w, X)
