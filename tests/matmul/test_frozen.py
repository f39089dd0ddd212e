"""Products with a `Quantized` weight: each route against a NumPy model, and what each stores."""

import functools

import jax
import numpy as np
import pytest
from helpers import compiled, normal, temporary_bytes
from jax import lax
from narrow_cases import (
    BY_CHANNEL,
    INT4,
    KERNEL_FORMATS,
    OUT_IN,
    SQUARES,
    assert_product,
    dot,
    drawn,
    extreme_cases,
    gradient,
    matrix_numbers,
    rounded_values,
    values,
    weight_for,
)

from jaxcast import ScaledFormat, dequantize, dot_general
from jaxcast._backends import choice, libraries
from jaxcast._matmul.routes.frozen import kernel as kernel_route

CALL = f"custom_call @{libraries.PRODUCT_TARGET}("


def takes_kernel(function, *arguments):
    return CALL in jax.jit(function).lower(*arguments).as_text()


@pytest.fixture
def kernel():
    if jax.default_backend() != "cpu" or not libraries.is_usable("cpu"):
        pytest.skip("needs the CPU library")


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setattr(choice, "has_product_kernel", lambda platform: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(params=["kernel", "no_kernel"])
def route(request):
    request.getfixturevalue(request.param)
    return request.param


def check(cases):
    """Runs (rows, weight, dimension numbers) cases in one program."""
    numbers = [case[2] for case in cases]
    run = jax.jit(lambda pairs: [dot(*pair, n) for pair, n in zip(pairs, numbers, strict=True)])
    for got, (x, q, n) in zip(run([case[:2] for case in cases]), cases, strict=True):
        assert_product(got, x, values(q), n)


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("format", KERNEL_FORMATS, ids=str)
def test_the_kernel_on_threads(format):
    cases = []
    for summed, axis, rows in [(0, 0, 1), (0, 1, 13), (1, 1, 8), (1, 0, 1)]:
        q = weight_for(format, (517, 651), axis)
        cases.append((normal(rows, q.shape[summed]), q, matrix_numbers(summed)))
    assert takes_kernel(dot, *cases[2][:2])
    check(cases)


@pytest.mark.usefixtures("no_kernel")
@pytest.mark.parametrize("rows", [1, 3, 9])
def test_stablehlo(rows):
    formats = ["nvfp4", "mxfp8_e5m2", INT4, SQUARES, ScaledFormat("int8")]
    check(
        [
            (normal(rows, 150), weight_for(f, (150, 150), i % 2), matrix_numbers(i % 2))
            for i, f in enumerate(formats)
        ]
    )


def test_elements_that_the_kernel_lacks():
    elements = ["int2", "int16", "float16", "float8_e5m2fnuz"]
    check([(normal(2, 40), drawn(ScaledFormat(name, 16), (5, 40)), OUT_IN) for name in elements])


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("format", ["nvfp4", ScaledFormat("int8", 8, zero_point=True)], ids=str)
@pytest.mark.sweep
def test_unit_rows_give_the_bits_of_dequantize(format):
    q = drawn(format, (70, 8))
    got = jax.jit(lambda x, q: dot(x, q))(np.eye(8, dtype=np.float32), q)
    np.testing.assert_array_equal(got, dequantize(q).T)


FEW_AND_MANY = [("kernel", 2), ("no_kernel", 2), ("no_kernel", 17)]


@pytest.mark.parametrize(
    ("route", "rows"), [("kernel", 1), ("no_kernel", 1), *FEW_AND_MANY], indirect=["route"]
)
@pytest.mark.sweep
def test_extremes(route, rows):
    summed = int(rows > 1)
    run = jax.jit(lambda x, q: dot(x, q, matrix_numbers(summed)))
    for q, size in extreme_cases(summed).values():
        x = (np.random.default_rng(0).uniform(1, 2, (rows, 72)) * size).astype(np.float32)
        assert_product(run(x, q), x, values(q), matrix_numbers(summed))


@pytest.mark.parametrize("platform", ["own", "gpu"])
def test_every_route_makes_the_roundings_that_it_is_given(platform, request):
    if platform == "gpu":
        request.getfixturevalue("as_on_a_gpu")()
    q, dtypes = drawn(BY_CHANNEL, (5, 8)), ("float32", "float16", "bfloat16")
    want = functools.reduce(np.ndarray.astype, dtypes, values(q)).astype("f4")
    rows = [np.eye(count, 8, dtype="f4") for count in (2, 9)]
    results = jax.jit(lambda rows, q: [dot(x, q, roundings=dtypes) for x in rows])(rows, q)
    for got, x in zip(results, rows, strict=True):
        np.testing.assert_array_equal(got, x @ want.T)


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("dtypes", [("bfloat16",), ("float32", "float16")], ids=str)
def test_the_kernel_rounds_weights_to_16_bits(dtypes):
    q, x = drawn("nvfp4", (5, 16)), np.eye(16, dtype="f4")
    product = jax.jit(functools.partial(dot, roundings=dtypes))
    assert takes_kernel(product, x, q)
    np.testing.assert_array_equal(product(x, q), rounded_values(q, dtypes).T)


@pytest.mark.parametrize(("route", "rows"), FEW_AND_MANY, indirect=["route"])
@pytest.mark.sweep
def test_rows_and_results_of_other_dtypes(route, rows):
    q, x = drawn(ScaledFormat("int8", 16), (9, 48)), normal(rows, 48)
    run = jax.jit(lambda x, q: dot(x, q, dtype=x.dtype))
    for dtype, error in [("bfloat16", 2**-8), ("float16", 2**-11)]:
        got = run(x.astype(dtype), q)
        assert got.dtype == dtype
        if rows <= 8 or jax.default_backend() == "cpu":  # or else the weight is rounded too
            assert_product(got, x.astype(dtype), values(q), OUT_IN, result_error=error)
    with jax.enable_x64(True):
        x = x.astype(np.float64) + 1e-9
        np.testing.assert_allclose(run(x, q), x @ values(q).T, rtol=1e-11)


#: The shapes of the rows and the weight, the blocks' axis, the dimension numbers, and whether the
#: kernel can read such a weight in place.
SHAPES = [
    ((64,), (64,), 0, (((0,), (0,)), ((), ())), True),
    ((2, 3, 64), (64, 3, 5), 0, (((2,), (0,)), ((), ())), True),
    ((2, 3, 64), (3, 64, 5), 1, (((1, 2), (0, 1)), ((), ())), True),
    ((64, 2, 3), (5, 3, 64), 2, (((0, 2), (2, 1)), ((), ())), True),
    ((2, 40, 3), (3, 5, 40), 2, (((1,), (2,)), ((2,), (0,))), True),
    ((2, 40), (3, 40, 5), 1, (((1,), (1,)), ((), ())), True),
    ((4, 3, 2, 40), (3, 4, 40, 5), 2, (((3,), (2,)), ((0, 1), (1, 0))), True),
    ((2, 3, 40), (3, 40, 5), 1, (((1, 2), (0, 1)), ((), ())), True),
    ((2, 3, 40), (3, 5, 40), 2, (((1, 2), (0, 2)), ((), ())), True),
    ((9, 3, 8), (3, 5, 8), 2, (((1, 2), (0, 2)), ((), ())), False),
    ((3, 2, 40), (40, 5, 3), 0, (((2,), (0,)), ((0,), (2,))), False),
    ((3,), (5, 40), 1, (((), ()), ((), ())), False),
    ((0, 40), (5, 40), 1, OUT_IN, False),
    ((2, 0), (5, 0), 1, OUT_IN, False),
    ((2, 40), (0, 40), 1, OUT_IN, False),
    ((3, 9, 40), (40, 3, 5), 0, (((2,), (0,)), ((0,), (1,))), False),
]


@pytest.mark.sweep
def test_any_dimension_numbers(route):
    cases = [(normal(*x), drawn(INT4, shape, axis), n) for x, shape, axis, n, _ in SHAPES]
    # What the kernel cannot read takes the same route in both runs, so it is computed in one.
    check([case for case, row in zip(cases, SHAPES, strict=True) if row[-1] or route != "kernel"])
    taken = [takes_kernel(functools.partial(dot, numbers=n), x, q) for x, q, n in cases]
    assert taken == [row[-1] and route == "kernel" for row in SHAPES]


def test_mismatched_shapes_get_jaxs_error():
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        dot(normal(1, 5), drawn("mxfp4", (3, 32)))


def stacked(weights):
    return jax.tree.map(lambda *parts: np.stack(parts), *weights)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("format", ["nvfp4", ScaledFormat("int4", zero_point=True)], ids=str)
@pytest.mark.sweep
def test_vmap_and_stacks(format):
    weights = [drawn(format, (5, 33), seed=seed) for seed in range(3)]
    stack, x, order = stacked(weights), normal(3, 2, 33), np.int32([2, 1, 0])
    if stack.tensor_scale is not None:
        stack.tensor_scale[:] *= np.float32([1, 3, 5])
        weights = [jax.tree.map(lambda part, i=i: part[i], stack) for i in range(3)]

    @jax.jit
    def products(x, stack, first):
        def indexed(x, index):
            return dot(x, stack, index=index)

        return [
            jax.vmap(dot, (1, None))(x.swapaxes(0, 1), first),
            jax.vmap(dot, (None, 0))(x[0], stack),
            jax.vmap(dot)(x, stack),
            lax.map(lambda pair: dot(*pair), (x, stack)),
            lax.map(lambda pair: indexed(*pair), (x, order)),
            jax.vmap(indexed)(x, order),
        ]

    each = range(3)
    picked = [(each, [0] * 3), ([0] * 3, each), *[(each, each)] * 2, *[(each, order)] * 2]
    for results, (rows, layers) in zip(products(x, stack, weights[0]), picked, strict=True):
        for got, row, layer in zip(results, rows, layers, strict=True):
            assert_product(got, x[row], values(weights[layer]), OUT_IN)


@pytest.mark.usefixtures("kernel")
def test_rows_that_vmap_adds_go_to_one_call():
    def rounded(x, q):
        return dot_general(x, q, OUT_IN, recipe="mxfp8")

    for product in (dot, rounded):
        mapped = jax.jit(jax.vmap(product, (0, None)))
        text = mapped.lower(normal(4, 3, 32), drawn("mxfp4", (5, 32))).as_text()
        (call,) = (line for line in text.splitlines() if CALL in line)
        assert ": (tensor<12x32xf32>, " in call


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("format", "summed", "rows"), [("nvfp4", 1, 1), (INT4, 0, 8), (SQUARES, 0, 1)], ids=str
)
def test_few_rows_store_no_weight(format, summed, rows):
    q = weight_for(format, (512, 512), summed)
    product = functools.partial(dot, numbers=matrix_numbers(summed))
    assert temporary_bytes(product, normal(rows, 512), q) < 512 * 512 / 4


@pytest.mark.parametrize(
    ("route", "rows"), [("no_kernel", 2), ("kernel", 2), ("kernel", 20)], indirect=["route"]
)
def test_the_gradient_stores_no_weight(route, rows):
    q, x = drawn("nvfp4", (384, 512)), normal(rows, 512)
    executable = compiled(gradient, x, q)
    assert executable.memory_analysis().temp_size_in_bytes < 384 * 512 / 4
    want = x @ values(q).T @ values(q)
    np.testing.assert_allclose(executable(x, q), want, atol=1e-5 * abs(want).max())


@pytest.mark.usefixtures("kernel")
def test_the_kernel_reads_a_stack_in_place():
    def layers(x, stack):
        return lax.fori_loop(0, 4, lambda i, x: dot(x, stack, index=i), x)

    stack = stacked([drawn("nvfp4", (256, 256))] * 4)
    assert temporary_bytes(layers, normal(1, 256), stack) < 256 * 256 / 8


@pytest.mark.usefixtures("no_kernel")
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", SQUARES], ids=str)
@pytest.mark.sweep
def test_many_rows_widen_one_weight_at_a_time(format):
    def unrolled(x, weights):
        return functools.reduce(dot, weights, x)

    def looped(x, stack):
        return lax.fori_loop(0, 6, lambda i, x: dot(x, stack, index=i), x)

    x, weights = normal(17, 512), [drawn(format, (512, 512))] * 6
    assert temporary_bytes(unrolled, x, weights) < 1.6 * 4 * 512 * 512
    assert temporary_bytes(looped, x, stacked(weights)) < 1.6 * 4 * 512 * 512


@pytest.mark.parametrize("rows", ["1", "3", "n"])
@pytest.mark.parametrize("format", ["nvfp4", BY_CHANNEL], ids=str)
def test_export(rows, format):
    q, x = drawn(format, (5, 40)), normal(1 if rows == "1" else 3, 40)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 40"), "float32")
    exported = jax.export.export(jax.jit(lambda x, q: dot(x, q)))(shape, q)
    assert CALL not in exported.mlir_module()
    assert_product(exported.call(x, q), x, values(q), OUT_IN)


def test_scales_after_the_sum_lose_nothing():
    q = drawn(BY_CHANNEL, (5, 40))
    exported = jax.export.export(jax.jit(lambda x, q: dot(x, q)))(normal(9, 40), q)
    q.scale[:] = 1e-30
    x = normal(9, 40, scale=1e37)
    assert_product(exported.call(x, q), x, values(q), OUT_IN)


def test_scales_after_a_batched_sum():
    """An export takes the route of a GPU, where the scales wait until after the dot."""
    q, x = drawn(BY_CHANNEL, (5, 40, 3), axis=1), normal(9, 3, 40)
    numbers = ((2,), (1,)), ((1,), (2,))
    exported = jax.export.export(jax.jit(lambda x, q: dot(x, q, numbers)))(x, q)
    assert_product(exported.call(x, q), x, values(q), numbers)


@pytest.mark.usefixtures("kernel")
def test_the_handler_refuses_sizes_that_do_not_fit(monkeypatch):
    def too_wide(*args, plan=kernel_route.plan, **kwargs):
        call = plan(*args, **kwargs)
        call.sizes["width"] += 32
        return call

    monkeypatch.setattr(kernel_route, "plan", too_wide)
    with pytest.raises(jax.errors.JaxRuntimeError, match="rebuild it"):
        jax.jit(lambda x, q: dot(x, q))(normal(1, 32), drawn("mxfp4", (3, 32))).block_until_ready()
