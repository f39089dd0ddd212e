"""`dot_general`, its recipes, and `round_gradient`."""

import dataclasses
import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax import lax
from product_model import (
    E4M3,
    FP4,
    KEY,
    MATRIX,
    RECIPES,
    ROWS,
    STACK,
    assert_close,
    jitted_products,
    modelled,
    operands,
    products,
)

from jaxcast import (
    Recipe,
    ScaledFormat,
    dequantize,
    dot_general,
    fake_quantize,
    quantize,
    round_gradient,
    round_to,
)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sweep
def test_three_products(name):
    recipe, arrays = RECIPES[name], operands(37, 150, 133)
    given = recipe if name in ("nearest", "odd") else name
    got = products(lambda x, w: dot_general(x, w, STACK, recipe=given, key=KEY), *arrays)
    want = modelled(recipe, *arrays)
    if name == "nvfp4":
        explicit = products(lambda x, w: dot_general(x, w, STACK, recipe=recipe, key=KEY), *arrays)
        jax.tree.map(assert_same, got, explicit)
        got, want = got[:1], want[:1]
    assert_close(got, want)


@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", FP4])
@pytest.mark.sweep
def test_stochastic_gradients_average_to_the_true_ones(format, hadamard):
    recipe = Recipe(None, None, format, stochastic_gradients=True, hadamard=hadamard)
    x, w, g = operands(20, 8, 24, ())
    g = g.clip(-1.4, 1.4)  # within fp4's range, mixed or not

    def draw(key):
        return products(lambda x, w: dot_general(x, w, MATRIX, recipe=recipe, key=key), x, w, g)[1:]

    draws = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 2000))
    for got, want in zip(draws, (g @ w.T, x.T @ g), strict=True):
        assert got.std(0).min() > 0
        assert (np.abs(got.mean(0) - want) < 5 * got.std(0) / np.sqrt(len(got))).all()


def test_the_two_gradients_have_their_own_bits():
    recipe, identity = Recipe(None, None, "int8", stochastic_gradients=True), np.eye(32, dtype="f4")
    dot = lambda x, w: dot_general(x, w, MATRIX, recipe=recipe, key=KEY)  # noqa: E731
    _, first, second = products(dot, identity, identity, np.full((32, 32), 0.5, "f4"))
    assert 0.4 < (first != second).mean() < 0.6


@pytest.mark.parametrize("seed", range(12))
def test_with_no_rounding_it_is_lax_s(seed):
    rng = random.Random(seed)
    batch, summed, left, right = (
        [f"{kind}{i}" for i in range(rng.randrange(3))] for kind in "bslr"
    )
    sizes = {name: rng.choice([1, 2, 3, 5]) for name in batch + summed + left + right}
    sides = [
        rng.sample(names, len(names)) for names in (batch + summed + left, batch + summed + right)
    ]
    numbers = [[tuple(map(side.index, names)) for side in sides] for names in (summed, batch)]
    x, w = (np.asarray(normal(*map(sizes.get, side), seed=seed)) for side in sides)
    plain = lambda x, w: lax.dot_general(x, w, numbers)  # noqa: E731
    g = np.asarray(normal(*plain(x, w).shape))
    for recipe in (None, Recipe(None, None, None, hadamard=seed % 2 == 1)):
        ours = functools.partial(dot_general, dimension_numbers=numbers, recipe=recipe)
        assert_close(products(ours, x, w, g), products(plain, x, w, g))


@pytest.mark.parametrize("name", ["fp8", "mxfp8"])
@pytest.mark.sweep
def test_bfloat16_operands_and_several_axes(name):
    x, w, g = (a.astype("bfloat16") for a in operands(6, 40, 15, (1,)))
    dot = functools.partial(
        dot_general, dimension_numbers=(((2, 3), (0, 1)), ((), ())), recipe=name
    )
    got = products(dot, x.reshape(2, 3, 5, 8), w.reshape(5, 8, 3, 5), g.reshape(2, 3, 3, 5))
    assert {a.dtype.name for a in got} == {"bfloat16"}
    want = modelled(RECIPES[name], x, w, g)
    assert_close([a.reshape(b.shape) for a, b in zip(got, want, strict=True)], want, 2**-8)
    wide = dot(x.reshape(2, 3, 5, 8), w.reshape(5, 8, 3, 5), preferred_element_type="float32")
    assert_close([wide.reshape(want[0].shape)], want[:1])


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
@pytest.mark.sweep
def test_vmap_scan_and_remat(name):
    arrays, dot = operands(16, 32, 16), lambda x, w: dot_general(x, w, MATRIX, recipe=name, key=KEY)
    want = [
        np.stack(it)
        for it in zip(*(products(dot, *(a[i] for a in arrays)) for i in (0, 1)), strict=True)
    ]
    scanned = lambda x, w: lax.map(lambda pair: jax.checkpoint(dot)(*pair), (x, w))  # noqa: E731
    for function in (jax.vmap(dot), scanned):
        assert_close(jax.jit(functools.partial(products, function))(*arrays), want)


@pytest.mark.parametrize(
    "format", [ROWS, ScaledFormat("int4", -1), ScaledFormat(E4M3), "nvfp4"], ids=str
)
@pytest.mark.parametrize("recipe", [None, "fp8"])
@pytest.mark.sweep
def test_quantized_weights(format, recipe):
    x, w, g = operands(5, 32, 7, ())
    q = quantize(w, format, axis=0)
    dense = dataclasses.replace(
        RECIPES["fp8"] if recipe else Recipe(None, None, None), weights=None
    )
    want = [a[0] for a in modelled(dense, x[None], np.asarray(dequantize(q))[None], g[None])]
    y, d_x, d_q = products(lambda x, q: dot_general(x, q, MATRIX, recipe=recipe), x, q, g)
    assert_close([y, d_x], want[:2])
    assert not d_q.scale.astype("float32").any()


def test_quantized_weights_have_derivatives_in_both_directions():
    x, w, _ = operands(3, 8, 4)
    stack = quantize(w, ROWS, axis=1)

    def derivatives(dot, x, stack):
        def each(x):
            return jnp.sin(jax.vmap(dot, (None, 0))(x, stack) / 9).sum()

        linear = jax.linear_transpose(jax.linearize(lambda x: dot(x, stack[0]), x)[1], x)
        return jax.jacfwd(each)(x), jax.grad(each)(x), jax.hessian(each)(x), *linear(x[:, :4])

    run = jax.jit(derivatives, static_argnums=0)
    got = run(lambda x, q: dot_general(x, q, MATRIX), x[0], stack)
    assert_close(got, run(jnp.matmul, x[0], dequantize(stack)))


def test_a_float16_gradient_through_quantized_weights():
    q = quantize(jnp.full((8, 256), 2**-6), ROWS, axis=0)
    x, g = jnp.ones((1, 8), "float16"), jnp.full((1, 256), 2**-13, "float16")
    assert (products(lambda x, q: dot_general(x, q, MATRIX), x, q, g)[1] == 2**-11).all()


def test_few_frozen_weights_are_wide_at_once():
    x, w, _ = operands(16, 256, 256, ())
    layers = [quantize(w, "mxfp4", axis=0)] * 8

    def loss(x, layers):
        return functools.reduce(lambda x, q: jnp.tanh(dot_general(x, q, MATRIX)), layers, x).sum()

    memory = jax.jit(jax.grad(loss)).lower(x, layers).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2.5 * w.nbytes


@pytest.mark.parametrize("name", ["int8", "fp8", "mxfp8", "frozen"])
@pytest.mark.sweep
def test_second_derivatives(name):
    x, w, _ = (normal(32, 32, seed=seed) / 6 for seed in range(3))
    q = quantize(w, ROWS, axis=0)

    def second(dot):
        def penalty(x, w):
            return (jax.grad(lambda x: jnp.sin(dot(x, w)).sum())(x) ** 2).sum()

        return jax.jit(jax.grad(penalty, (0, 1)))(x, w)

    if name == "frozen":
        got = second(lambda x, _: dot_general(x, q, MATRIX, recipe="int8"))[:1]
    else:
        got = second(lambda x, w: dot_general(x, w, MATRIX, recipe=name))
    for ours, exact in zip(got, second(jnp.dot), strict=False):
        assert np.linalg.norm(ours - exact) < 0.12 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", ["fp8", "int8", "frozen"])
@pytest.mark.sweep
def test_extreme_scales_cancel(name):
    def dot(x, w):
        if name == "frozen":
            return dot_general(x, quantize(w, ROWS, axis=0), MATRIX)
        return dot_general(x, w, MATRIX, recipe=name)

    step = jax.jit(functools.partial(products, dot))
    for a, b, c in [(1e35, 1e-30, 1), (1e-36, 1e20, 1e10), (1e-30, 1e-7, 3e37), (3e37, 1e-36, 0.1)]:
        got = step(
            jnp.full((2, 64), a, "f4"), jnp.full((64, 2), b, "f4"), jnp.full((2, 2), c, "f4")
        )
        want = 64 * a * b, 2 * b * c, 2 * a * c * (name != "frozen")
        for result, value in zip(got, want, strict=True):
            np.testing.assert_allclose(result, value, rtol=1e-4)


@pytest.mark.parametrize(
    ("lengths", "block"),
    [((2, 8), 4), ((4, 2), 4), ((3, 2, 2), 4), ((3, 5), 4), ((3, 5), -1)],
    ids=str,
)
@pytest.mark.sweep
def test_blocks_lie_as_if_the_axes_were_flattened(lengths, block):
    format = ScaledFormat("int4", (2, block), scale="float8_e8m0fnu")
    recipe, size, axes = Recipe(format, format, format), math.prod(lengths), range(len(lengths))
    x, w, g = operands(size, size, 3, (1,))

    def dot(x, w):
        """The summed axes come first in lhs, and backwards in rhs."""
        x, w = x[0].T.reshape(*lengths, *lengths), w.reshape(*lengths, 3).T
        numbers = (axes, [len(lengths) - axis for axis in axes]), ((), ())
        return dot_general(x, w, numbers, recipe=recipe).reshape(g.shape)

    assert_close(jitted_products(dot, x, w, g), modelled(recipe, x, w, g))


def test_the_random_bits_for_a_key_never_change():
    recipe, eye = Recipe(None, None, "int8", stochastic_gradients=True), np.eye(4, dtype="f4")
    dot = lambda x, w: dot_general(x, w, MATRIX, recipe=recipe, key=KEY)  # noqa: E731
    gradients = products(dot, eye, eye, np.full((4, 4), 0.5, "f4"))[1:]
    assert ["".join(str(int(bit)) for bit in it.ravel()) for it in gradients] == [
        "1110110011010000",
        "1100010011011100",
    ]


@pytest.mark.sweep
def test_only_a_gradient_needs_a_key():
    x, w, _ = operands(4, 16, 16, ())
    assert_same(
        dot_general(x, w, MATRIX, recipe="nvfp4"),
        dot_general(x, w, MATRIX, recipe="nvfp4", key=KEY),
    )


def test_gradients_that_are_not_rounded_need_no_key():
    recipe, (x, w, g) = Recipe(None, None, None, stochastic_gradients=True), operands(2, 3, 4)
    got = jitted_products(lambda x, w: dot_general(x, w, STACK, recipe=recipe), x, w, g)
    assert_close(got, modelled(recipe, x, w, g))


@pytest.mark.parametrize(
    "format",
    [
        ScaledFormat("uint8", -1, zero_point=True),
        ScaledFormat(E4M3, -1, scale=E4M3, tensor_scale=True),
    ],
    ids=["zero point", "tensor scale"],
)
def test_a_row_of_bytes_with_more_than_its_scale(format):
    recipe, (x, w, g) = Recipe(format, None, None), operands(5, 8, 3)
    got = jax.jit(lambda x, w: dot_general(x, w, STACK, recipe=recipe))(x, w)
    assert_close([got], modelled(recipe, x, w, g)[:1])


def test_all_three_products_have_the_precision():
    dot = lambda x, w: dot_general(x, w, STACK, "high", recipe=Recipe(FP4, None, None))  # noqa: E731
    text = jax.jit(functools.partial(products, dot)).lower(*operands(2, 3, 4)).as_text()
    assert text.count("precision = [HIGH, HIGH]") == 3

    def in_a_block(x, w):
        with jax.default_matmul_precision("high"):
            return dot_general(x, w, STACK, recipe=Recipe(FP4, None, None))

    text = jax.jit(functools.partial(products, in_a_block)).lower(*operands(2, 3, 4)).as_text()
    assert text.count("precision = [HIGH, HIGH]") == 3


@pytest.mark.sweep
def test_flax_linen():
    nn = pytest.importorskip("flax.linen")
    x, dot = normal(4, 40), functools.partial(dot_general, recipe="mxfp8")
    for layer in (nn.Dense(6, dot_general=dot), nn.DenseGeneral((2, 3), dot_general=dot)):
        params = layer.init(jax.random.key(0), x)
        kernel = np.asarray(params["params"]["kernel"]).reshape(1, 40, 6)
        y, _, want = modelled(RECIPES["mxfp8"], x[None], kernel, np.ones((1, 4, 6), "f4"))
        got = jax.grad(lambda p, layer=layer: layer.apply(p, x).sum())(params)["params"]["kernel"]
        assert_close([layer.apply(params, x).reshape(y.shape), got.reshape(want.shape)], [y, want])


def test_flax_nnx(nnx):
    x, dot = normal(4, 40), functools.partial(dot_general, recipe="int8")
    layer = nnx.Linear(40, 6, dot_general=dot, rngs=nnx.Rngs(0))
    want = modelled(RECIPES["int8"], x[None], np.asarray(layer.kernel[...])[None], normal(1, 4, 6))
    assert_close([layer(x)], [want[0][0]])


@pytest.mark.sweep
def test_round_gradient():
    x, g, noisy = normal(3, 40), normal(3, 40, seed=1), {"rounding": "stochastic"}

    def pulled(format, **options):
        _, pullback = jax.vjp(lambda x: round_gradient(x, format, **options), x)
        return pullback(g)[0]

    assert_same(round_gradient(x, FP4), x)
    assert_same(pulled(E4M3, rounding="up"), round_to(g, E4M3, rounding="up"))
    assert_same(pulled("mxfp4", axis=0), fake_quantize(g, "mxfp4", axis=0))
    got = jax.jit(lambda key, s: pulled(ROWS, key=key, scale=s, **noisy))(jax.random.key(0), 0.1)
    assert_same(got, fake_quantize(g, ROWS, key=jax.random.key(0), scale=0.1, **noisy))


def test_round_gradient_hides_no_overflow():
    g, keep = (
        np.float32([[np.inf, 1], [-np.inf, 1], [np.nan, 1], [1e9, 1]]),
        {"overflow": "saturate"},
    )
    formats = ["float16", "float8_e5m2", E4M3, FP4, "int8", "mxfp4", ROWS]
    cases = [(it, {}) for it in formats] + [(ROWS, {"scale": 1.0})]
    cases += [("float16", keep | {"nan": 0.0}), (ROWS, keep | {"scale": 1.0}), (FP4, {"nan": 0.0})]

    def pulled(g, format, options):
        return jax.vjp(lambda x: round_gradient(x, format, **options), g)[1](g)[0][:, 0]

    *kept, half, scaled, told = jax.jit(lambda g: [pulled(g, *case) for case in cases])(g)
    assert np.isfinite(kept).tolist() == [[False, False, False, True]] * len(kept)
    np.testing.assert_array_equal(kept[0], [np.inf, -np.inf, np.nan, 65504])
    np.testing.assert_array_equal(half, [65504, -65504, 0, 65504])
    np.testing.assert_array_equal(scaled, [127, -128, 0, 127])
    np.testing.assert_array_equal(told, [np.inf, -np.inf, 0, 6])


X = jnp.ones((2, 2))
FP8_DOT = functools.partial(dot_general, rhs=X, dimension_numbers=MATRIX, recipe="fp8")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: FP8_DOT(X, recipe="fp4"), "Unknown recipe.*'nvfp4'"),
        (lambda: jax.grad(lambda x: FP8_DOT(x, recipe="nvfp4").sum())(X), "needs a key"),
        (lambda: FP8_DOT(X.astype(int)), "floating-point array"),
        (lambda: FP8_DOT(quantize(X, ROWS)), "Only rhs"),
        (lambda: jax.jvp(FP8_DOT, [X], [X]), "no forward-mode derivative"),
        (lambda: jax.jit(jax.jacfwd(FP8_DOT))(X), "forward-mode"),
        (lambda: jax.jvp(lambda x: round_gradient(x, FP4), [X], [X]), "no forward-mode"),
        (lambda: round_gradient(X, FP4, rounding="stochastic"), "pass key="),
        (lambda: round_gradient(X, ROWS, overflow="wrap"), "Unknown overflow"),
        (lambda: Recipe("mxfp8", None, None), "mxfp8_e4m3"),
        (lambda: Recipe("bf16", None, None), "write 'bfloat16'"),
        (lambda: Recipe(ROWS, None, None, scale_rounding="even"), "Unknown scale_rounding"),
    ],
)
def test_errors(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
