"""Each kind of product under a recipe, with its weights on either side, against NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
from jax import lax
from product_model import (
    CASES,
    E4M3,
    RECIPES,
    ROWS,
    assert_close,
    convolution_case,
    jitted_products,
    mixed,
    rounded,
)

from jaxcast import Recipe, ScaledFormat, dequantize, quantize, simulate
from jaxcast._matmul.layer import under_recipe
from jaxcast._matmul.operations import operation_of

#: Three formats, of which each shows the direction of its blocks. Power scales compile quickly.
BLOCKED = Recipe(
    ScaledFormat(E4M3, 4, scale="float8_e8m0fnu"),
    ScaledFormat("int4", (2, 5), scale="float8_e8m0fnu"),
    ScaledFormat("int8", -1, scale="float8_e8m0fnu"),
)


def layer(case, recipe, weight=1):
    operation = case.operation()
    return lambda x, w: under_recipe(operation, recipe, [x, w, *case.rest], weight=weight, key=None)


def rounder(recipe, weight=1):
    formats = [recipe.activations, recipe.activations, recipe.gradients]
    formats[weight] = recipe.weights
    return lambda x, part, across, along: rounded(x, formats[part], recipe, across, along)


@pytest.mark.parametrize(
    ("name", "recipe", "weight"),
    [
        *((name, BLOCKED, 1) for name in CASES),
        *((name, BLOCKED, 0) for name in ("dot", "ragged", "grouped")),
        *((name, RECIPES["fp8"], 1) for name in ("ragged", "convolution")),
        ("dot", Recipe(ROWS, ROWS, ROWS), 0),
    ],
    ids=lambda it: it.activations.element if isinstance(it, Recipe) else str(it),
)
@pytest.mark.sweep
def test_three_products(name, recipe, weight):
    case = CASES[name]
    got = case.products(layer(case, recipe, weight))
    assert_close(got, case.modelled(rounder(recipe, weight), *case.arrays()))


@pytest.mark.sweep
def test_a_convolution_is_mixed_along_its_batch():
    case, recipe = CASES["convolution"], dataclasses.replace(BLOCKED, hadamard=True)
    x, w, g = case.arrays()
    padded = convolution_case(batch=16).modelled(rounder(recipe), mixed(x, 0), w, mixed(g, 0))
    want = *case.modelled(rounder(recipe), x, w, g)[:2], padded[2]
    assert_close(jitted_products(layer(case, recipe), x, w, g), want)


@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("name", ["dot", "grouped", "grouped by batch"])
@pytest.mark.sweep
def test_mixing_cancels(name, weight):
    case, recipe = CASES[name], Recipe(None, None, None, hadamard=True)
    got = case.products(layer(case, recipe, weight))
    assert_close(got, case.modelled(rounder(recipe), *case.arrays()))


def test_a_ragged_dot_is_not_mixed():
    case, recipe = CASES["ragged"], Recipe(E4M3, None, E4M3, hadamard=True)
    assert_close(case.products(layer(case, recipe)), case.modelled(rounder(recipe), *case.arrays()))


@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("name", ["dot", "ragged", "grouped"])
@pytest.mark.sweep
def test_quantized_weights(name, weight):
    case, recipe = CASES[name], Recipe("bfloat16", None, "float8_e5m2")
    *pair, g = case.arrays()
    q = quantize(pair[weight], ROWS, axis=case.axes[weight][1 - weight])
    pair[weight] = np.asarray(dequantize(q))
    want = case.modelled(rounder(recipe, weight), *pair, g)
    pair[weight] = q
    y, *gradients = jitted_products(layer(case, recipe, weight), *pair, g)
    assert_close([y, gradients[1 - weight]], [want[0], want[2 - weight]])
    assert not gradients[weight].scale.any()


@pytest.mark.sweep
def test_padding_sets_no_scale_beside_quantized_weights():
    case, recipe = CASES["ragged"], Recipe(*[ScaledFormat(E4M3, scale="float8_e8m0fnu")] * 3)
    x, w, g = case.arrays()
    q = quantize(w, ROWS, axis=1)
    got = case.products(layer(case, recipe), lambda x, _, g: (x, q, g))
    model = rounder(dataclasses.replace(recipe, weights=None))
    assert_close(got[:2], case.modelled(model, x, np.asarray(dequantize(q)), g)[:2])


def test_each_of_a_batch_of_ragged_dots_has_its_own_padding():
    sizes, x, w = np.int32([[1, 1], [0, 3]]), np.ones((4, 2, 8), "f4"), np.ones((2, 2, 8, 3), "f4")
    x[2:, 0] = x[3:, 1] = np.nan
    numbers = lax.RaggedDotDimensionNumbers((((2,), (2,)), ((1,), (1,))), [0], [0])
    function = lambda w, x: lax.ragged_dot_general(x, w, sizes, numbers)  # noqa: E731
    got = simulate(function, Recipe(ScaledFormat(E4M3, scale="float8_e8m0fnu"), None, None))(w, x)
    np.testing.assert_array_equal(got[..., 0], [[8, 8, 0, 0], [8, 8, 8, 0]])


@pytest.mark.sweep
def test_a_ragged_dot_that_contracts_its_ragged_axis():
    ragged = CASES["ragged"]
    x, w, g = ragged.arrays()
    numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    function = lambda x, g, sizes: lax.ragged_dot_general(x, g, sizes, numbers)  # noqa: E731
    ours = layer(ragged._replace(function=function, shapes=(x.shape, g.shape, w.shape)), BLOCKED)
    q = rounder(BLOCKED)
    assert_close(
        [ours(*ragged.arrays(np.nan)[::2])], [ragged.rhs_gradient(q(x, 0, 1, 0), q(g, 1, 1, 0))]
    )
    with pytest.raises(NotImplementedError, match="RAGGED_CONTRACTING"):
        jax.grad(lambda x: ours(x, g).sum())(x)


@pytest.mark.parametrize(("name", "terms"), [("dot", 24), ("ragged", 24), ("grouped", 4 * 3 * 2)])
def test_terms(name, terms):
    case = CASES[name]
    assert case.operation().terms(*case.shapes[:2]) == terms
    assert len({case.operation(), case.operation()}) == 1


def test_what_is_no_product():
    (outer,) = jax.make_jaxpr(lambda x: lax.dot_general(x, x, (((), ()), ((), ()))))(1.0).eqns
    assert operation_of(outer.primitive.name, outer.params) is None
    assert operation_of("mul", {}) is None
