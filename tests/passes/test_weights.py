"""`simulate` follows a weight through whatever only moves it, and warns of what it leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh, normal
from jax import lax

import jaxcast
from jaxcast import Recipe, simulate

W, X = normal(4, 4), jnp.eye(4)
RECIPE = Recipe(None, "float4_e2m1fn", None)


def rounded(w):
    return jaxcast.round_to(w, "float4_e2m1fn")


def around_a_ring(w):
    def local(w):
        w = lax.ppermute(w, "a", [(0, 1), (1, 0)])
        return lax.all_gather(lax.all_to_all(w, "a", 1, 0, tiled=True), "a", axis=1, tiled=True)

    specs = {"in_specs": jax.P("a"), "out_specs": jax.P(), "check_vma": False}
    return jax.shard_map(local, mesh=cpu_mesh(), **specs)(w)


MOVES = {
    "tile": lambda w: jnp.tile(w[:2], (2, 1)),
    "repeat": lambda w: jnp.repeat(w[:2], 2, axis=0),
    "pad": lambda w: jnp.pad(w[:3], ((1, 0), (0, 0))),
    "pad with edges": lambda w: jnp.pad(w[:3], ((1, 0), (0, 0)), mode="edge"),
    "zeros joined on": lambda w: jnp.concatenate([w[:3], jnp.zeros((1, 4))]),
    "written into zeros": lambda w: jnp.zeros((4, 4)).at[:3].set(w[:3]),
    "reverse": lambda w: w[::-1],
    "stride": lambda w: jnp.tile(w[::2], (2, 1)),
    "roll": lambda w: jnp.roll(w, 1, 0),
    "barrier": lambda w: lax.optimization_barrier((X, w))[1],
    "device_put": lambda w: jax.device_put((X, w))[1],
    "reduce_precision": lambda w: lax.reduce_precision(w, 8, 22),
    "carry": lambda w: lax.scan(lambda w, _: (w.T, None), w, length=3)[0],
    "stacked": lambda w: lax.map(lambda row: row[::-1], w),
    "while": lambda w: lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1].T), (0, w))[1],
    "cond": lambda w: lax.cond(X[0, 0] > 0, lambda: w.T, lambda: w),
    "where": lambda w: jnp.where(X > 0, w, w[::-1]),
    "collectives": around_a_ring,
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.sweep
def test_a_weight_that_is_only_moved(move):
    got = simulate(lambda w, x: x @ move(w), RECIPE)(W, X)
    np.testing.assert_array_equal(got, jax.jit(lambda w: rounded(move(w)))(W))


def test_a_weight_that_is_carried_round_a_loop():
    def model(w, x):
        return lax.scan(lambda w, _: (w[::-1], x @ w), w, length=2)[1]

    np.testing.assert_array_equal(simulate(model, RECIPE)(W, X), rounded(np.stack([W, W[::-1]])))


@pytest.mark.parametrize("cast", [lambda w: w, lambda w: jaxcast.astype(w, "float32")])
def test_a_float64_numpy_weight(cast):
    got = simulate(lambda w, x: x @ cast(w), RECIPE)(W.astype(np.float64), X)
    np.testing.assert_array_equal(got, rounded(W))


@pytest.mark.parametrize(
    ("left", "words"),
    [
        (lambda w, x, n: x @ (w * n), "computed from weights"),
        (lambda w, x, n: x @ (w * np.tri(4, dtype="f4")), "computed from weights"),
        (lambda w, x, n: x @ jnp.where(x > 0, w, 0), "computed from weights"),
        (lambda w, x, n: x @ w[np.array([1, 0, 3, 2])], "computed from weights"),
        (lambda w, x, n: x @ jnp.stack([w, w])[x.argmax(0) % 2], "computed from weights"),
        (lambda w, x, n: x @ jaxcast.fake_quantize(w, "mxfp4"), "computed from weights"),
        (lambda w, x, n: x @ lax.fori_loop(0, 2, lambda _, w: w / 2, w), "computed from weights"),
        (lambda w, x, n: w @ w, "both of its operands are weights"),
        (lambda w, x, n: x.astype("int8") @ w.astype("int8"), "for real floats"),
    ],
)
def test_a_product_that_is_left_gets_a_warning(left, words):
    def model(w, x, n):
        with jax.named_scope("left"):
            other = left(w, x, n)
        return x @ w, other

    with pytest.warns(match=f"leaves the dot_general at {__file__}.*{words}"):
        jax.eval_shape(simulate(model, RECIPE), W, X, 2.0)
    jax.eval_shape(simulate(model, RECIPE, where=lambda site: not site.scope), W, X, 2.0)


def language_model(params, tokens):
    x = params["table"][tokens] + params["places"][: len(tokens)]
    x += jax.nn.softmax(x @ x.T) @ x

    def block(carry, layer):
        x, state = carry
        q, k, v = jnp.split(jax.nn.standardize(x) * layer["gain"] @ layer["qkv"], 3, axis=-1)
        state = jnp.tanh(state @ params["recurrent"] + x[0])
        return (x + jax.nn.softmax(q @ k.T) @ v, state), None

    (x, state), _ = lax.scan(block, (x, params["start"]), params["layers"])
    return (x + state) @ params["table"].T


def test_an_ordinary_model_gives_no_warning():
    layers = {"gain": normal(2, 4), "qkv": normal(2, 4, 12)}
    params = {"table": normal(9, 4), "places": W, "layers": layers, "recurrent": W, "start": W[0]}
    seen = []
    narrow = simulate(language_model, lambda site: seen.append(site.weight) or "fp8")
    jax.eval_shape(narrow, params, np.arange(3))
    assert seen == ["['layers']['qkv']", "['recurrent']", "['table']"]


def test_a_linear_solve_is_no_backward_pass():
    def model(w, x):
        return jnp.linalg.solve(x.T @ x, (x @ w)[0])

    assert jax.eval_shape(simulate(model, RECIPE), W, X).shape == W.shape[1:]


def test_tokens_that_the_function_closes_over():
    def model(params):
        q = params["table"][np.arange(3)] @ params["w"]
        return jax.nn.softmax(q @ q.T) @ q

    jax.eval_shape(simulate(model, "fp8"), {"table": W, "w": W})


def test_convolutions_and_ragged_dots():
    def model(params, x):
        x = lax.ragged_dot(x @ params[0], params[1], np.int32([1, 3]))
        return lax.conv_general_dilated(x[None], params[2], (2,), [(1, 1)], lhs_dilation=(3,))

    params = W, normal(2, 4, 4, seed=1), normal(3, 4, 2, seed=2)
    got, want = (
        jax.jit(jax.value_and_grad(lambda p, f=f: jnp.sin(f(p, X)).sum()))(params)
        for f in (simulate(model, RECIPE), lambda p, x: model(jax.tree.map(rounded, p), x))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, want)


def test_layers_can_have_different_recipes():
    recipes = {"[0]": RECIPE, "[1]": None, "[2]": Recipe(None, "bfloat16", None)}
    got = simulate(lambda ws, x: [x @ w for w in ws], lambda site: recipes[site.weight])([W] * 3, X)
    np.testing.assert_array_equal(got, [rounded(W), W, W.astype("bfloat16")])
    with pytest.warns(match="picked none"):
        simulate(lambda w, x: x @ w, lambda site: None)(W, X)


def test_products_that_are_jaxcast_s_own_already():
    inner = simulate(lambda w, x: x @ w, RECIPE)
    with pytest.warns(match="jaxcast's own already"):
        np.testing.assert_array_equal(simulate(inner, "fp8")(W, X), rounded(W))


@pytest.mark.parametrize("recipe", ["int8", "fp8", "fp8_blockwise", "mxfp8", "nvfp4"])
def test_each_recipe_s_product_is_known_for_jaxcast_s_own(recipe):
    with pytest.warns(match="jaxcast's own already"):
        jax.eval_shape(simulate(simulate(lambda w, x: x @ w, recipe), RECIPE), W, X)


def test_a_quantized_weight_under_dequantizing_gets_a_warning():
    model = jaxcast.dequantizing(lambda ws, x: x @ ws[0] @ ws[1])
    with pytest.warns(match="Give dequantizing the recipe"):
        jax.eval_shape(simulate(model, RECIPE), [W, jaxcast.quantize(W, "mxfp4")], X)
