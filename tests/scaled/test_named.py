"""The named formats, against a NumPy model written from their specifications."""

import io
import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import (
    assert_same,
    collectives,
    compiled,
    cpu_mesh,
    hard,
    key_bits,
    normal,
    temporary_bytes,
)

from jaxcast import Quantized, dequantize, fake_quantize, quantize, reference
from jaxcast._bits import arithmetic

ELEMENTS = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp4": "float4_e2m1fn",
    "nvfp4": "float4_e2m1fn",
}
NOISY = {"rounding": "stochastic", "scale_rounding": "up"}
f32 = np.float32


def model(x, format, axis=-1, scale_rounding=None, rounding="nearest_even", key=None):
    """The elements, scales, tensor scale and exact dequantized values."""
    size, element = 16 if format == "nvfp4" else 32, ELEMENTS[format]
    largest = float(ml_dtypes.finfo(element).max)
    with np.errstate(all="ignore"):
        x = x.astype(np.float64)
        amax = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], size), axis)
        finite = np.isfinite(amax)

        def spread(a):
            return np.repeat(a, size, axis).take(range(x.shape[axis]), axis)

        if format == "nvfp4":
            tensor = f32(amax[finite].max(initial=0)) / f32(448 * 6) or f32(1)
            ideal = np.where(finite, amax.astype(f32) / f32(6) / tensor, f32(np.nan))
            scale = reference.astype(
                ideal, "float8_e4m3fn", rounding=scale_rounding, overflow="saturate"
            )
            step = spread(scale.astype(f32) * tensor)
            scaled = np.where(step > 0, x.astype(f32) / step, 0)
        else:
            power = np.frexp(amax)[1] - np.frexp(largest)[1]
            power += (scale_rounding == "up") & (amax > np.ldexp(largest, power))
            power = np.where(amax == 0, -127, power).clip(-127, 127)
            tensor, scale = None, np.where(finite, 2.0**power, np.nan).astype("float8_e8m0fnu")
            scaled = np.where(spread(finite), x / spread(2.0**power), 0)
            scaled = np.where(spread(finite) & (scaled == 0), x, scaled)  # float64 underflowed
        bits = None if key is None else key_bits(key, x.shape)
        data = reference.astype(
            scaled, element, rounding=rounding, overflow="saturate", random_bits=bits
        )
        values = data.astype(float) * spread(scale.astype(float)) * float(tensor or 1)
    return data, scale, tensor, values


def check(x, format, **options):
    data, scale, tensor, values = model(x, format, **options)
    q = quantize(x, format, **options)
    assert_same(q.scale, scale)
    assert_same(q.data, data, x)
    assert q.tensor_scale is None if tensor is None else q.tensor_scale == tensor
    want = reference.astype(values, x.dtype, overflow="saturate")
    assert_same(dequantize(q), want, x)
    assert_same(fake_quantize(x, format, **options), want, x)
    return q, values


def awkward_blocks(dtype):
    """Rows of every size that the dtype holds, and rows of its hardest values."""
    info = ml_dtypes.finfo(dtype)
    powers = np.linspace(info.minexp - info.nmant, info.maxexp - 1, 300).round()
    rows = normal(300, 64).clip(-1.99, 1.99) * 2.0 ** powers[:, None]
    rows[0], rows[1, 3], rows[2, 40], rows[3] = 0, np.nan, -np.inf, -float(info.max)
    ordered = hard(dtype)[: hard(dtype).size // 64 * 64].reshape(-1, 64)
    return np.vstack([rows.astype(dtype), ordered, hard(dtype, limit=6400).reshape(-1, 64)])


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.sweep
def test_zero_subnormal_huge_and_nonfinite_blocks(format, dtype):
    x = awkward_blocks(dtype)
    q, values = check(x, format)
    check(x, format, scale_rounding="up", rounding="up")
    other = "float16" if dtype == "float32" else "float32"
    assert_same(dequantize(q, other), reference.astype(values, other, overflow="saturate"))


@pytest.mark.parametrize("format", ["mxfp8_e5m2", "mxfp4"])
@pytest.mark.sweep
def test_float64(format, x64):
    check(awkward_blocks("float64"), format)
    check(awkward_blocks("float64"), format, scale_rounding="up", rounding="to_odd")


@pytest.mark.sweep
def test_nvfp4_dequantizes_exactly_to_float64(x64):
    q, values = check(normal(4, 32), "nvfp4")
    assert_same(dequantize(q, "float64"), values)


@pytest.mark.parametrize("size", [0, 1e-45, 3e-42, 1e-38, 1e-35, 1, 1e20, 8e37])
@pytest.mark.sweep
def test_nvfp4_tensor_scales(size):
    rows = normal(64, 48).clip(-4, 4) * 2.0 ** -(np.arange(64)[:, None] / 3)
    check((rows * size).astype(f32), "nvfp4")


def test_division_on_bits_is_ieee():
    rng = np.random.default_rng(0)
    a = np.append(rng.integers(0, 0x7F800000, 200_000), np.arange(20_000)).astype(np.uint32)
    b = np.append(rng.integers(1, 0x7F800000, 200_000), [0x40C00000] * 20_000).astype(np.uint32)
    with np.errstate(all="ignore"):
        want = np.minimum(a.view(f32) / b.view(f32), np.finfo(f32).max)
    assert_same(np.asarray(jax.jit(arithmetic.divide)(a, b)).view(f32), want)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "nvfp4"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((70, 3), 0), ((2, 33, 5), -2), ((3, 7), 1), ((1,), 0)]
)
@pytest.mark.sweep
def test_any_axis_and_short_blocks(format, shape, axis):
    x = normal(*shape, scale=10)
    check(x, format, axis=axis)
    check(x, format, axis=axis, rounding="stochastic", scale_rounding="up", key=jax.random.key(0))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty(format, shape):
    assert dequantize(quantize(jnp.zeros(shape), format)).shape == shape


@pytest.mark.parametrize(
    "format", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"]
)
@pytest.mark.sweep
def test_mx_against_gfloat(format):
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    info = getattr(formats, f"format_info_{format}" + "_e2m1" * (format == "mxfp4"))
    x = (normal(40, 32) * 10.0 ** np.linspace(-30, 30, 40)[:, None]).astype(f32)
    want = [gfloat.quantize_block(info, row.astype(float), gfloat.compute_scale_amax) for row in x]
    assert_same(fake_quantize(x, format), np.array(want, f32), x)


def test_scale_up_is_the_smallest_that_saturates_nothing():
    amax = np.float32([6, np.nextafter(f32(6), f32(7)), 3, 3.1])
    scale = quantize(amax[:, None], "mxfp4", scale_rounding="up").scale
    assert [Fraction(float(s)) for s in np.ravel(scale)] == [1, 2, Fraction(1, 2), 1]


def test_elements_from_another_quantizer_saturate():
    data = np.array([np.inf, -np.inf, np.nan, 1], "float8_e5m2")
    q = Quantized(
        data, np.array([2.0**-100], "float8_e8m0fnu"), format="mxfp8_e5m2", axis=0, dtype=f32
    )
    assert_same(dequantize(q), f32([np.finfo(f32).max, np.finfo(f32).min, np.nan, 2.0**-100]))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.sweep
def test_vmap_scales_each_row_alone(format):
    x = normal(3, 40, 5) * f32([1, 100, 1e-3])[:, None, None]
    keys = jax.random.split(jax.random.key(0), 3)
    one = lambda x, key: quantize(x, format, axis=0, key=key, **NOISY)  # noqa: E731
    q = jax.vmap(one)(x, keys)
    want = [model(r, format, 0, "up", "stochastic", k)[3] for r, k in zip(x, keys, strict=True)]
    assert_same(jax.vmap(dequantize)(q), np.array(want, f32))
    assert_same(dequantize(q), np.array(want, f32))


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp6_e2m3", "nvfp4"])
@pytest.mark.sweep
def test_fake_quantize_has_derivative_one(format):
    x, key = normal(3, 40), jax.random.key(0)
    fake = lambda x: fake_quantize(x, format, key=key, **NOISY)  # noqa: E731
    assert_same(jax.jit(jax.grad(lambda x: (fake(x) ** 2).sum()))(x), 2 * fake(x))
    assert_same(jax.jvp(jax.grad(lambda x: (fake(x) ** 2).sum()), [x], [x])[1], 2 * x)


@pytest.mark.sweep
def test_derivatives_of_the_stored_form():
    x = normal(32)
    through = jax.grad(lambda x: (dequantize(quantize(x, "nvfp4")) * x).sum())(x)
    q = quantize(x, "nvfp4")
    assert_same(through, dequantize(q))  # all from the second factor
    gradient = jax.grad(lambda q: dequantize(q).sum())(q)
    np.testing.assert_allclose(gradient.tensor_scale, dequantize(q).sum() / q.tensor_scale, 1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("length", [128, 70])
def test_sharded(axis_type, format, length):
    host = normal(4, length)
    x = jax.device_put(host, jax.NamedSharding(cpu_mesh(axis_type), jax.P("a", "b")))
    want = model(host, format)[3].astype(f32)
    for got in (dequantize(quantize(x, format)), fake_quantize(x, format)):
        assert_same(got, want)
        assert got.sharding.is_equivalent_to(x.sharding, 2) or length == 70
    if length == 128 and format == "mxfp4":
        assert not collectives(compiled(lambda x: quantize(x, format), x))


def test_shard_map():
    host = normal(2, 64)
    fake = lambda x: fake_quantize(x, "nvfp4")  # noqa: E731
    mapped = jax.shard_map(fake, mesh=cpu_mesh(), in_specs=jax.P("a"), out_specs=jax.P("a"))
    want = np.array([model(row, "nvfp4")[3] for row in host], f32)
    assert_same(jax.jit(mapped)(host), want)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4"])
def test_fake_quantize_stores_only_the_scales(format):
    x = normal(512, 1024)
    assert temporary_bytes(lambda x: fake_quantize(x, format), x) <= x.size // 32


def test_saved_bytes_keep_their_meaning():
    """These arrays stand for what users have stored."""
    data, scale = np.uint8([1, 7, 10]).view("float4_e2m1fn"), np.uint8([126])
    mx = Quantized(data, scale.view("float8_e8m0fnu"), format="mxfp4", axis=0, dtype="float32")
    nv = Quantized(
        data, scale.view("float8_e4m3fn"), 0.5, format="nvfp4", axis=-1, dtype="bfloat16"
    )
    assert_same(dequantize(mx), f32([0.25, 3, -0.5]))
    assert_same(dequantize(nv), np.array([112, 1344, -224], "bfloat16"))


def test_rebuilt_from_a_file():
    q, file = quantize(normal(3, 40), "nvfp4", axis=1), io.BytesIO()
    np.savez(file, data=q.data, scale=q.scale, tensor_scale=q.tensor_scale)
    file.seek(0)
    rebuilt = Quantized(**np.load(file), format=q.format, axis=q.axis, dtype=q.dtype)
    for other in (rebuilt, pickle.loads(pickle.dumps(q)), jax.jit(lambda q: q)(q)):
        assert_same(dequantize(other), dequantize(q))


def test_printing():
    q = quantize(jnp.ones((64, 128), "bfloat16"), "nvfp4", axis=0)
    assert (
        repr(q) == "Quantized(nvfp4, shape=(64, 128), axis=-2, dtype=bfloat16, 4.5 bits per value)"
    )
    assert "data=(64, 128)" in repr(jax.tree.map(jnp.shape, q))


X = np.ones(40, f32)
DATA, SCALE = X.astype("float4_e2m1fn"), np.ones(2, "float8_e8m0fnu")
MX = {"format": "mxfp4", "axis": 0, "dtype": "float32"}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: quantize(X, "mxfp8"), ValueError, "Unknown format.*mxfp8_e4m3"),
        (lambda: quantize(X, "mxfp4", axis=1), ValueError, "no axis 1.*from -1 to 0"),
        (lambda: quantize(X, "mxfp4", axis=(0,)), TypeError, "one static integer"),
        (lambda: quantize(1.0, "mxfp4"), ValueError, "Reshape"),
        (lambda: fake_quantize(jnp.arange(4), "mxfp4"), TypeError, "floating-point array"),
        (lambda: quantize(X, "mxfp4", scale_rounding="nearest_even"), ValueError, "'down', 'up'"),
        (lambda: quantize(X, "nvfp4", scale_rounding="stochastic"), ValueError, "scale_rounding"),
        (lambda: quantize(X, "mxfp4", rounding="stochastic"), ValueError, "pass key="),
        (lambda: dequantize(X), TypeError, "needs a Quantized"),
        (lambda: dequantize(quantize(X, "mxfp4"), "int8"), TypeError, "float dtype"),
        (lambda: Quantized(X, SCALE, **MX), TypeError, "data must be an array of float4"),
        (lambda: Quantized(DATA, SCALE[:1], **MX), ValueError, r"must have shape \(2,\)"),
        (lambda: Quantized(DATA, SCALE, f32(1), **MX), ValueError, "no tensor_scale"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_packed_bytes_are_not_read_as_one_element_each():
    packed, scale = np.uint8([0x21, 0x43]), np.ones(1, "float8_e8m0fnu")
    for data in (packed, packed.view("float4_e2m1fn"), packed.view("V1")):
        with pytest.raises((TypeError, ValueError), match="unpack them with") as caught:
            Quantized(data, scale, format="mxfp4", axis=-1, dtype="float32")
        advice = str(caught.value).split("unpack them with ")[1].removesuffix(".")
        q = Quantized(eval(advice), scale, format="mxfp4", axis=-1, dtype="float32")
        assert dequantize(q).tolist() == [0.5, 1, 1.5, 2]
