"""The products that a GPU takes: run on the CPU against the plain ones, and compiled for a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_model import (
    E4M3,
    KEY,
    MATRIX,
    MX,
    RECIPES,
    ROWS,
    STACK,
    assert_close,
    coarse,
    jitted_products,
    modelled,
    operands,
    products,
)

from jaxcast import Recipe, ScaledFormat, _compat, dequantize, dot_general, quantize

SEQUENCES = ((2,), (0,)), ((), ())


def dot_types(function, *arrays):
    """The operands' types in each product of the lowered program that sums over something."""
    text = jax.jit(functools.partial(products, function)).lower(*arrays).as_text()
    pattern = r"contracting_dims = \[\d.*: \(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>"
    return sorted(tuple(sorted(pair)) for pair in re.findall(pattern, text))


@pytest.mark.parametrize("is_partitioned", [False, True])
@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("int8", [("f32", "f32"), ("f32", "f32"), ("i8", "i8")]),
        ("fp8", [("f8E4M3FN", "f8E4M3FN"), *[("f8E4M3FN", "f8E5M2")] * 2]),
    ],
)
@pytest.mark.sweep
def test_narrow_products_equal_the_plain_ones(name, types, is_partitioned, as_on_a_gpu):
    as_on_a_gpu(is_partitioned=is_partitioned)
    x, w, g = operands(12, 40, 9)
    numbers = ((1,), (2,)), ((2,), (0,))

    def dot(x, w):
        """With two axes of rows, and each axis out of its place."""
        x = x.reshape(2, 3, 4, 40).transpose(1, 3, 0, 2)
        return dot_general(x, w.mT, numbers, recipe=name).reshape(g.shape)

    assert dot_types(dot, x, w, g) == types
    assert_close(jitted_products(dot, x, w, g), modelled(RECIPES[name], x, w, g))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("formats", "dtypes", "common"),
    [
        ((None, ROWS), ("bfloat16", "float32"), "bf16"),
        ((ROWS, None), ("bfloat16", "float32"), "f32"),  # bfloat16 holds one factor, but not both
        ((None, None), ("float16", "bfloat16"), "f32"),
        ((ROWS, ScaledFormat(E4M3, -1)), ("float16", "float16"), "f16"),
    ],
)
def test_unlike_factors_meet_in_a_dtype_that_holds_both(formats, dtypes, common, as_on_a_gpu):
    as_on_a_gpu()
    recipe, (x, w, g) = Recipe(*formats, None), operands(5, 40, 7)
    x, w = (x / 3).astype(dtypes[0]), (w / 3).astype(dtypes[1])
    dot = jax.jit(lambda x, w: dot_general(x, w, STACK, None, "float32", recipe=recipe))
    assert re.search(rf"dot_general.*x{common}>, tensor<[\dx]*{common}>", dot.lower(x, w).as_text())
    assert_close([dot(x, w)], modelled(recipe, x, w, g)[:1])


def lowered_for_cuda(function, *arrays):
    """As on a machine with no GPU, and perhaps no plugin."""
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("precision", "forward"), [("default", "DEFAULT"), ("highest", "HIGHEST")])
def test_only_a_forward_product_may_have_fast_accumulation(precision, forward):
    dot = lambda x, w: dot_general(x, w, MATRIX, precision, recipe="fp8")  # noqa: E731
    text = lowered_for_cuda(functools.partial(products, dot), *operands(2, 3, 4, ()))
    found = re.findall(r"dot_general.*precision = \[(\w+).*xf8E.*xf8E", text)
    assert found == [forward, "HIGHEST", "HIGHEST"]


def test_a_block_scaled_product_lowers_for_cuda_with_no_gpu():
    dot = lambda x, w: dot_general(x, w, MATRIX, recipe="mxfp8")  # noqa: E731
    assert "dot_general" in lowered_for_cuda(dot, *operands(2, 32, 4, ())[:2])


@pytest.mark.sweep
def test_int8_sums_that_int32_cannot_hold(as_on_a_gpu):
    as_on_a_gpu()
    x = jnp.ones((1, 2**17 + 2**13))
    assert_close([dot_general(x, x.T, MATRIX, recipe="int8")], [[[x.size]]], 1e-3)


@pytest.mark.parametrize("name", ["fp8", "int8"])
@pytest.mark.sweep
def test_extreme_scales_cancel(name, as_on_a_gpu):
    as_on_a_gpu()
    dot = jax.jit(functools.partial(dot_general, dimension_numbers=MATRIX, recipe=name))
    for a, b in [(1e37, 1e-30), (1e-30, 1e37), (1e-33, 1e20), (1e18, 1e18), (0, 1e38)]:
        result = dot(jnp.full((2, 64), a, "f4"), jnp.full((64, 3), b, "f4"))
        np.testing.assert_allclose(result, 64 * a * b, rtol=1e-5)


@pytest.mark.parametrize(("recipe", "dtype"), [(None, "float16"), ("int8", "float32")])
@pytest.mark.sweep
def test_quantized_weights_with_a_scale_for_each_output(recipe, dtype, as_on_a_gpu):
    as_on_a_gpu()
    x, w, g = operands(12, 32, 256, ())
    x, g, q = x.astype(dtype), (np.sign(g) * 2**-13).astype(dtype), quantize(w / 64, ROWS, axis=0)
    model = Recipe(recipe and ROWS, None, None)
    want = modelled(model, x[None], np.asarray(dequantize(q))[None], g[None])
    got = jitted_products(lambda x, q: dot_general(x, q, MATRIX, recipe=recipe), x, q, g)
    assert_close(got[:2], [it[0] for it in want[:2]], 1e-3)


@pytest.mark.sweep
def test_quantized_weights_keep_their_zero_points(as_on_a_gpu):
    as_on_a_gpu()
    x, w, g = operands(12, 8, 6, ())
    q = quantize(w + 3, ScaledFormat("uint8", -1, zero_point=True), axis=0)
    dense = np.asarray(dequantize(q))
    got = jitted_products(lambda x, q: dot_general(x, q, MATRIX), x, q, g)
    assert_close(got[:2], [x @ dense, g @ dense.T])


BLOCK_SCALED = {
    "mxfp8": RECIPES["mxfp8"],
    "mxfp4": Recipe("mxfp4", ScaledFormat("float4_e2m1fn", (-1, 32), scale=MX.scale), "mxfp8_e5m2"),
    "nvfp4": RECIPES["nvfp4"],
}


@pytest.mark.parametrize("name", BLOCK_SCALED)
@pytest.mark.sweep
def test_scaled_dots_equal_the_plain_products(name, as_on_a_gpu):
    """With short blocks at the edges, under vmap, and with the same random bits."""
    if name != "mxfp8" and not _compat.SCALED_DOT_TAKES_FLOAT4:
        pytest.skip("this XLA takes no scaled dot of 4-bit floats")
    arrays = coarse(2, 3, 13, 40), coarse(2, 40, 35, seed=1), coarse(2, 3, 13, 35, seed=2)
    dot = jax.vmap(lambda x, w: dot_general(x, w, SEQUENCES, recipe=BLOCK_SCALED[name], key=KEY))
    want = jitted_products(dot, *arrays)
    as_on_a_gpu(has_block_scaled_cores=True)
    lowered = jax.jit(functools.partial(products, dot)).lower(*arrays)
    assert lowered.as_text().count('composite "xla.scaled_dot"') == 3
    assert_close(lowered.compile()(*arrays), want)


def test_a_scaled_dot_takes_quantized_weights_as_they_are(as_on_a_gpu):
    x, w, g = operands(12, 40, 9, ())
    q = quantize(w, MX, axis=0, scale_rounding="up")
    as_on_a_gpu(has_block_scaled_cores=True)
    dot = jax.jit(lambda x, q: dot_general(x, q, MATRIX, recipe="mxfp8"))
    assert "xla.scaled_dot" in dot.lower(x, q).as_text()
    assert_close([dot(x, q)], [modelled(RECIPES["mxfp8"], x[None], w[None], g[None])[0][0]])


@pytest.mark.parametrize("weights", ["nvfp4", ScaledFormat(E4M3, 16, scale=MX.scale)], ids=str)
def test_no_scaled_dot_for_blocks_that_the_hardware_cannot_pair(weights, as_on_a_gpu):
    as_on_a_gpu(has_block_scaled_cores=True)
    dot = jax.jit(lambda x, w: dot_general(x, w, MATRIX, recipe=Recipe(MX, weights, None)))
    assert "scaled_dot" not in dot.lower(*operands(4, 32, 4, ())[:2]).as_text()


def layer(recipe, numbers=MATRIX):
    return functools.partial(
        products, lambda x, w: dot_general(x, w, numbers, recipe=recipe, key=KEY)
    )


def bfloat16(*shapes):
    return [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]


@pytest.mark.parametrize(
    ("name", "kind"), [("mxfp8", "mxf8f6f4"), ("mxfp4", "mxf4"), ("nvfp4", "mxf4nvf4")]
)
def test_block_scaled_tensor_cores_on_a_b200(name, kind, cuda_plugin):
    import h100

    if name != "mxfp8" and not _compat.SCALED_DOT_TAKES_FLOAT4:
        pytest.skip("this XLA takes no scaled dot of 4-bit floats")
    recipe = Recipe(name, name, name) if name == "mxfp4" else name
    shapes = bfloat16((2, 128, 512), (512, 384), (2, 128, 384))
    ptx = "".join(h100.compiled(layer(recipe, SEQUENCES), *shapes, gpu="B200").dump(".ptx"))
    kernels = ptx.split(".entry ")[1:]
    assert sum(f"::{kind}.block_scale" in kernel for kernel in kernels) == 3


@pytest.mark.parametrize(("gpu", "count"), [("H100", 1), ("B200", 2)], ids=["h100", "two b200s"])
def test_no_scaled_dot_where_it_is_emulated_or_cannot_compile(gpu, count, cuda_plugin):
    import h100

    sharding = jax.NamedSharding(jax.sharding.Mesh(h100.devices(gpu, count), "rows"), jax.P("rows"))
    x = jax.ShapeDtypeStruct((64, 64), "bfloat16", sharding=sharding)
    lowered = jax.jit(lambda x, w: dot_general(x, w, MATRIX, recipe="mxfp8")).lower(x, x)
    assert "scaled_dot" not in lowered.as_text()


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_scales_fuse_into_the_products_on_an_h100(name, cuda_plugin):
    """A product whose scales did not fuse would store its float32 sums, 16 MiB of them."""
    import h100

    shapes = bfloat16((4, 512, 1024), (1024, 2048), (4, 512, 2048))
    # The older XLA fuses nothing after a product of int8, so it stores one product's sums.
    sums = 16 if name == "int8" and jax.__version_info__ < (0, 12, 1) else 0
    assert h100.cost(layer(name, SEQUENCES), *shapes).temporary_bytes < (8 + sums) * 2**20


def test_the_backward_products_have_no_fast_accumulation_on_an_h100(cuda_plugin):
    """XLA's own kernels use it for any dot of fp8 values, whatever the precision."""
    import h100

    text = h100.compiled(layer("fp8"), *bfloat16(*[(2048, 2048)] * 3)).program.as_text()
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    dots = re.findall(r" dot\((%[\w.-]+), (%[\w.-]+)\).*operand_precision={highest", text)
    assert [[types[name] for name in dot] for dot in dots] == [["bf16", "bf16"]] * 2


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
    both_ways = lambda x, q: layer(None)(x, q, x)[:2]  # noqa: E731
    assert h100.cost(both_ways, x, q).temporary_bytes < w.size // 4
