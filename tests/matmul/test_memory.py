"""What training stores: one gradient for weights that examples share, and narrow activations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh
from jax import P, lax
from product_model import (
    CASES,
    E4M3,
    FP4,
    KEY,
    MATRIX,
    RECIPES,
    ROWS,
    assert_close,
    coarse,
    in_scaled_float16,
    jitted_products,
    modelled,
    operands,
    products,
    rounded,
)

from jaxcast import (
    Recipe,
    ScaledFormat,
    _compat,
    autocast,
    dequantize,
    dot_general,
    quantize,
    round_gradient,
    simulate,
)

#: Examples of such different sizes cannot share a scale.
SIZES = np.float32([1, 2**-30, 2**30])
NOISY = Recipe(None, None, "int8", stochastic_gradients=True)


def swept(*names):
    return [pytest.param(name, marks=pytest.mark.sweep) for name in names]


def layer(way, function=jnp.matmul):
    """A function of (x, w), under float16 `autocast` or under a recipe."""

    def weights_first(w, x):
        return function(x, w)

    if way == "autocast":
        transformed = autocast(weights_first, "float16")
    else:
        transformed = simulate(weights_first, RECIPES.get(way, way), key=KEY)
    return lambda x, w: transformed(w, x)


def of_one_example(way, x, w, g):
    """The three products of matrices, in NumPy."""
    if way != "autocast":
        return [it[0] for it in modelled(RECIPES[way], x[None], w[None], g[None])]
    x, w, g = map(in_scaled_float16, (x, w, g))
    return x @ w, g @ w.T, x.T @ g


def assert_each_example(got, each):
    """Each example's result and gradient, and the sum of their gradients of the weights."""
    for index, want in enumerate(each):
        assert_close([got[0][index], got[1][index]], want[:2])
    assert_close(got[2:], [sum(want[2] for want in each)])


def examples(rows=20):
    x, w, g = operands(rows, 40, 24, (3,))
    return x * SIZES[:, None, None], w[0], g / SIZES[:, None, None]


@pytest.mark.parametrize("way", ["autocast", "fp8", *swept("int8", "mxfp8", "nearest", "odd")])
def test_each_example_has_its_own_scales(way):
    x, w, g = examples()
    if way == "odd":  # whose gradients have no scale
        x, _, g = operands(20, 40, 24, (3,))
    mapped = jax.vmap(layer(way), (1, None))
    got = jitted_products(lambda x, w: mapped(x.swapaxes(0, 1), w), x, w, g)
    assert_each_example(got, [of_one_example(way, x[i], w, g[i]) for i in range(3)])


@pytest.mark.parametrize("way", ["autocast", "fp8", *swept("int8", "mxfp8", "nvfp4")])
def test_shared_weights_get_one_gradient(way):
    """Under two `vmap`s, as when an Equinox layer takes one token of one sequence."""
    mapped = jax.vmap(jax.vmap(layer(way), (0, None)), (0, None))
    gradient = jax.jit(jax.grad(lambda w, x: jnp.sin(mapped(x, w)).sum()))
    text = gradient.lower(coarse(40, 24), coarse(3, 5, 40)).as_text()
    shapes = [list(map(int, it.split("x"))) for it in re.findall(r"tensor<([\dx]+)x\D", text)]
    assert [24, 40] in map(sorted, shapes)
    assert not [shape for shape in shapes if {24, 40} < set(shape) and {3, 5} & set(shape)]


@pytest.mark.parametrize("way", ["autocast", "fp8"])
@pytest.mark.parametrize("name", ["dot", "transposed, in an odd layout", "grouped"])
@pytest.mark.sweep
def test_other_operations_under_vmap(name, way):
    case = CASES[name]
    x, w, g = case.arrays()
    x, g = np.stack([x * it for it in SIZES]), np.stack([np.roll(g, 1) / it for it in SIZES])

    def q(array, part, *_):
        if way == "autocast":
            return in_scaled_float16(array)
        recipe = RECIPES[way]
        return rounded(array, (recipe.activations, recipe.weights, recipe.gradients)[part], recipe)

    got = jitted_products(jax.vmap(layer(way, case.function), (0, None)), x, w, g)
    assert_each_example(got, [case.modelled(q, x[i], w, g[i]) for i in range(3)])


@pytest.mark.parametrize("way", ["autocast", "fp8"])
@pytest.mark.parametrize("columns", [8, 48])
@pytest.mark.sweep
def test_an_ensemble_shares_its_input_and_each_model_its_examples(columns, way):
    x, w = coarse(2, 16, 24), coarse(3, 24, columns, seed=1) * SIZES[:, None, None]
    g = coarse(3, 2, 16, columns, seed=2) / SIZES[:, None, None, None]
    ensemble = jax.vmap(jax.vmap(layer(way), (0, None)), (None, 0))
    _, d_x, d_w = jitted_products(ensemble, x, w, g)
    each = [[of_one_example(way, x[j], w[i], g[i, j]) for j in range(2)] for i in range(3)]
    assert_close([d_x], [np.sum([[it[1] for it in model] for model in each], 0)])
    assert_close(d_w, [sum(it[2] for it in model) for model in each])


@pytest.mark.parametrize("way", ["autocast", "fp8"])
@pytest.mark.sweep
def test_extreme_scales_cancel_under_vmap(way):
    sizes = np.float32([[2.0**-125, 2.0**120], [2.0**124, 2.0**-126]])
    x, w, g = (np.abs(it) + 1 for it in operands(4, 8, 8, (2,)))
    x, g = x / x.max() * sizes[:, :1, None] * 2, g / g.max() * sizes[:, 1:, None] * 4
    w = w[0] * np.float32(2**-10)
    got = jitted_products(jax.vmap(layer(way), (0, None)), x, w, g)[2]
    assert_close([got], [sum(of_one_example(way, x[i], w, g[i])[2] for i in range(2))])


@pytest.mark.parametrize("way", ["recipe", "frozen", "round_gradient"])
def test_examples_that_differ_only_in_their_keys(way):
    eye, keys = np.eye(8, dtype="f4"), np.uint32([[1, 2], [3, 4], [5, 6]])
    weights = quantize(eye * 127, ROWS, axis=0) if way == "frozen" else eye

    def function(x, key):
        if way == "round_gradient":
            return round_gradient(x, "int8", rounding="stochastic", key=key)
        return dot_general(x, weights, MATRIX, recipe=NOISY, key=key)

    def pulled(function, keys, g):
        return jax.vjp(lambda x: function(x, keys), eye)[1](g)[0]

    g = coarse(3, 8, 8)
    one = jax.jit(functools.partial(pulled, function))
    got = jax.jit(functools.partial(pulled, jax.vmap(function, (None, 0))))(keys, g)
    assert_close([got], [sum(map(one, keys, g))])


@pytest.mark.sweep
def test_each_example_keeps_its_random_bits():
    x, w, g = examples(16)
    keys = np.uint32([[1, 2], [3, 4], [5, 6]])

    def dot(x, w, key):
        return dot_general(x, w, MATRIX, recipe="nvfp4", key=key)

    one = jax.jit(lambda x, g, key: products(lambda x, w: dot(x, w, key), x, w, g))
    got = jitted_products(lambda x, w: jax.vmap(dot, (0, None, 0))(x, w, keys), x, w, g)
    assert_each_example(got, list(map(one, x, g, keys)))


def test_a_tangent_of_the_key_alone():
    def loss(size):
        size, key = lax.optimization_barrier((size, jnp.asarray(KEY)))
        return (size * dot_general(jnp.eye(2), jnp.eye(2), MATRIX, recipe=NOISY, key=key)).sum()

    assert jax.jit(jax.grad(loss))(1.0) == 2


@pytest.mark.parametrize("way", ["autocast", "fp8", "mxfp8"])
@pytest.mark.sweep
def test_second_derivatives_through_vmap_in_a_scan(way):
    if way == "mxfp8" and not _compat.SCAN_KEEPS_CUSTOM_JVP:
        pytest.skip("this JAX drops the rule of fake_quantize in a scan, and then raises")
    x, stack = coarse(2, 32, 32).clip(-2, 2), coarse(2, 32, 32, seed=1).clip(-2, 2) / 6

    def second(dot):
        def loss(stack):
            step = jax.vmap(lambda x, w: jnp.sin(dot(x, w)), (0, None))
            return lax.scan(lambda x, w: (step(x, w), None), x, stack)[0].sum()

        return jax.jit(jax.grad(lambda stack: (jax.grad(loss)(stack) ** 2).sum()))(stack)

    exact = second(jnp.matmul)
    error = np.linalg.norm(second(layer(way)) - exact) / np.linalg.norm(exact)
    assert error < (0.003 if way == "autocast" else 0.2)


@pytest.mark.parametrize("recipe", ["int8", pytest.param("fp8", marks=pytest.mark.sweep)])
def test_second_derivatives_through_frozen_weights_in_a_scan(recipe):
    x, stack = coarse(3, 32).clip(-2, 2), coarse(2, 32, 32, seed=1).clip(-2, 2) / 6
    q = quantize(stack, "mxfp4", axis=1)

    def second(dot, weights):
        def loss(x):
            return lax.scan(lambda x, w: (jnp.sin(dot(x, w)), None), x, weights)[0].sum()

        return jax.jit(jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum()))(x)

    numbers = ((1,), (0,)), ((), ())
    got = second(lambda x, w: dot_general(x, w, numbers, recipe=recipe), q)
    exact = second(jnp.matmul, dequantize(q))
    assert np.linalg.norm(got - exact) < 0.2 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("way", "axis_type"), [("autocast", "Explicit"), ("fp8", "Auto"), ("nearest", "Explicit")]
)
@pytest.mark.sweep
def test_sharded_examples_gather_nothing(way, axis_type):
    x, w, g = operands(16, 32, 64, (4,))
    specs = P("a"), P(None, "b"), P("a", None, "b")
    with jax.set_mesh(cpu_mesh(axis_type)):
        arrays = list(map(jax.device_put, (x, w[0], g), specs))
        step = jax.jit(functools.partial(products, jax.vmap(layer(way), (0, None))))
        program = step.lower(*arrays).compile()
        got = jax.device_get(program(*arrays))
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    assert_each_example(got, [of_one_example(way, x[i], w[0], g[i]) for i in range(4)])


def stacks_kept(function, x, layers=7):
    """The dtype and size of what a compiled `scan` of such layers keeps of each layer's input."""

    def loss(stack, x):
        return lax.scan(lambda x, w: (function(x, w), None), x, stack)[0].astype("f4").sum()

    stack = jax.ShapeDtypeStruct((layers, x.shape[1], x.shape[1]), x.dtype)
    text = jax.jit(jax.grad(loss)).lower(stack, x).compile().as_text()
    found = set(re.findall(rf"(\w+)\[{layers},([\d,]+)\]", text))
    return {(dtype, np.prod(list(map(int, shape.split(","))))) for dtype, shape in found}


@pytest.mark.parametrize(
    ("name", "each"),
    [("mxfp8", 1), pytest.param("nvfp4", 0.5, marks=pytest.mark.sweep), ("unscaled", 1)],
)
def test_activations_are_kept_as_narrow_codes(name, each):
    """A stack of narrow floats would show here too, widened."""
    x, recipe = coarse(320, 32), RECIPES.get(name, Recipe(E4M3, None, None))
    kept = stacks_kept(lambda x, w: dot_general(x, w, MATRIX, recipe=recipe, key=KEY), x)
    assert {it for it in kept if it[1] > x.size / 4} == {("u8", x.size * each)}


@pytest.mark.sweep
def test_one_row_is_kept_as_it_is():
    """Under NVFP4, the Hadamard transform would make 16 rows of it."""
    x = coarse(1, 48)
    kept = stacks_kept(lambda x, w: dot_general(x, w, MATRIX, recipe="nvfp4", key=KEY), x)
    assert ("f32", 48) in kept and ("u8", 16 * 48 / 2) not in kept


def test_a_policy_that_saves_dots_saves_no_mixed_activations(capsys):
    dot = functools.partial(dot_general, dimension_numbers=MATRIX, recipe="nvfp4", key=KEY)
    policy = jax.checkpoint_policies.dots_saveable
    function = jax.checkpoint(lambda x, w: jnp.sin(dot(x, w)), policy=policy)
    jax.ad_checkpoint.print_saved_residuals(function, coarse(32, 48), coarse(48, 16))
    lines = capsys.readouterr().out.splitlines()
    saved = [line.split()[0] for line in lines if "from the argument" not in line]
    assert [it for it in saved if it.startswith("f")] == ["f32[32,16]"]


@pytest.mark.parametrize(
    "format", [FP4, "int8", "float8_e5m2", *swept(E4M3, "mxfp4", ScaledFormat("int4", 16))], ids=str
)
def test_what_is_kept_hides_no_nan(format):
    x, w, g = operands(32, 8, 4, ())
    x[3, 5] = np.nan
    dot = functools.partial(
        dot_general, dimension_numbers=MATRIX, recipe=Recipe(format, None, None)
    )
    d_w = jax.jit(lambda x: products(dot, x, w, g)[2])(x)
    assert np.isnan(d_w).any(1).tolist() == [row == 5 for row in range(8)]


@pytest.mark.parametrize("name", ["fp8", "mxfp8", "nvfp4"])
@pytest.mark.sweep
def test_a_deeper_model_stores_only_narrow_activations_on_an_h100(name, cuda_plugin):
    import h100

    x, w = (jax.ShapeDtypeStruct((rows, 256), "float32") for rows in (2**14, 256))

    def loss(weights, x):
        for w in weights:
            x = dot_general(x, w, MATRIX, recipe=name, key=KEY)
        return (x**2).sum()

    few, many = (h100.cost(jax.grad(loss), [w] * count, x).temporary_bytes for count in (2, 4))
    assert (many - few) / 2 < 1.5 * x.size
