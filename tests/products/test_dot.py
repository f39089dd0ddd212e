"""`dot_general`, its recipes, and `round_gradient`."""

import dataclasses
import functools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cpu_mesh, normal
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


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["int8", "nvfp4"])
@pytest.mark.sweep
def test_sharded(name, axis_type):
    x, w, g = operands(64, 32, 32, ())
    arrays = x.reshape(4, 16, 32), w, g.reshape(4, 16, 32)
    dot = lambda x, w: dot_general(x, w, (((2,), (0,)), ((), ())), recipe=name, key=KEY)  # noqa: E731
    want = products(dot, *arrays)
    with jax.set_mesh(cpu_mesh(axis_type)):
        specs = jax.P("a"), jax.P(None, "b"), jax.P("a", None, "b")
        got = jax.jit(functools.partial(products, dot))(*map(jax.device_put, arrays, specs))
    assert_close(got, want)
    assert axis_type == "Auto" or got[0].sharding.spec == specs[2]


def test_shard_map_sums_the_weights_gradient():
    x, w, g = operands(64, 32, 32, ())
    dot = lambda x, w: dot_general(x, w, MATRIX, recipe="mxfp8")  # noqa: E731
    mapped = jax.shard_map(
        dot, mesh=cpu_mesh(), in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")
    )
    assert_close(jax.jit(functools.partial(products, mapped))(x, w, g), products(dot, x, w, g))


@pytest.mark.parametrize(
    "format", [ROWS, ScaledFormat("int4", -1), ScaledFormat(E4M3), "nvfp4"], ids=str
)
@pytest.mark.parametrize("recipe", [None, "fp8"])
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


def dot_operands(compiled):
    """The types that each product reads. XLA may widen them inside its kernel, but not before."""
    text, found = compiled.program.as_text(), []
    types = dict(re.findall(r"(%[\w.-]+) = \(?(\w+)\[\d+,\d+", text.split("\nENTRY")[1]))
    for line in text.split("\nENTRY")[1].splitlines():
        if re.search(r'calls=%[\w.]*gemm|custom_call_target="__cublas', line) and (
            call := re.search(r" (?:fusion|custom-call)\((.*?)\)", line)
        ):
            found.append(
                {types[name] for name in re.findall(r"%[\w.-]+", call[1]) if name in types}
            )
    return found


@pytest.mark.parametrize(
    ("name", "narrow", "count"), [("fp8", {"f8e4m3fn", "f8e5m2"}, 3), ("int8", {"s8"}, 1)]
)
def test_narrow_products_on_an_h100(name, narrow, count, cuda_plugin):
    import h100

    shapes = [jax.ShapeDtypeStruct((2048, 2048), "bfloat16")] * 3
    dot = lambda x, w: dot_general(x, w, MATRIX, recipe=name)  # noqa: E731
    found = dot_operands(h100.compiled(functools.partial(products, dot), *shapes))
    assert len(found) == 3 and sum(bool(types) and types <= narrow for types in found) == count, (
        found
    )


@pytest.mark.parametrize("element", ["int8", "int4", E4M3])
def test_per_channel_weights_stay_narrow_on_an_h100(element, cuda_plugin):
    import h100

    x, w = (jax.ShapeDtypeStruct((rows, 4096), "bfloat16") for rows in (16, 4096))
    q = jax.eval_shape(lambda w: quantize(w, ScaledFormat(element, -1), axis=0), w)
    assert h100.cost(lambda x, q: dot_general(x, q, MATRIX), x, q).temporary_bytes < w.size // 4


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
        (lambda: Recipe("mxfp8", None, None), "mxfp8_e4m3"),
        (lambda: Recipe("bf16", None, None), "write 'bfloat16'"),
        (lambda: Recipe(ROWS, None, None, scale_rounding="even"), "Unknown scale_rounding"),
    ],
)
def test_errors(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
