"""Weights of every kind for the products' tests, and a NumPy model of their values."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxcast import Quantized, ScaledFormat, dot_general, reference
from jaxcast._formats.formats import FORMATS
from jaxcast._formats.parser import parse_scaled
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.layer import under_recipe
from jaxcast._matmul.operations import Dot

LARGEST = np.finfo(np.float32).max


def block_sizes(format, axis, shape):
    """A block's size along each axis."""
    if format.block is None:
        return [max(n, 1) for n in shape]
    given = np.atleast_1d(format.block).tolist()
    sizes = [*given, *[1] * (len(shape) - 1 - axis % len(shape))]
    sizes = [1] * (len(shape) - len(sizes)) + sizes
    return [max(n, 1) if size < 0 else size for n, size in zip(shape, sizes, strict=True)]


def drawn(format, shape, axis=-1, seed=0):
    """A `Quantized` of NumPy arrays, with all finite codes and scales of both signs."""
    format, rng = parse_scaled(format), np.random.default_rng(seed)
    codes = np.arange(2 ** FORMATS[format.element].bits)
    codes = codes.astype(f"uint{np.dtype(format.element).itemsize * 8}").view(format.element)
    with np.errstate(invalid="ignore"):
        finite = codes[np.isfinite(codes.astype(np.float64))]
    counts = [
        -(-n // size) for n, size in zip(shape, block_sizes(format, axis, shape), strict=True)
    ]
    counts = () if format.block is None else counts
    signs = rng.choice([1, -1] if FORMATS[format.scale].signed else [1], counts)
    return Quantized(
        rng.choice(finite, shape),
        np.asarray(signs * 2 ** rng.uniform(-8, 2, counts)).astype(format.scale),
        np.float32(0.0137) if format.tensor_scale else None,
        zero_point=np.asarray(rng.choice(finite, counts)) if format.zero_point else None,
        format=format,
        axis=axis,
        dtype="float32",
    )


def values(q, largest=LARGEST):
    """The exact dequantized values, in float64."""
    format = parse_scaled(q.format)

    def spread(part):
        part = np.asarray(part).astype(np.float64)
        for axis, size in enumerate(block_sizes(format, q.axis, q.shape) if part.ndim else ()):
            part = part.repeat(size, axis).take(range(q.shape[axis]), axis)
        return part

    with np.errstate(invalid="ignore"):
        steps = np.asarray(q.data).astype(np.float64)
        steps -= spread(q.zero_point) if format.zero_point else 0
        scale = spread(q.scale) * (np.float64(q.tensor_scale) if format.tensor_scale else 1)
        return np.where(np.isfinite(scale), steps * scale, np.nan).clip(-largest, largest)


def rounded_values(q, dtypes):
    """The values, dequantized to the first of the `dtypes` and cast to the others in turn."""
    result = values(q, FORMATS[dtypes[0]].max)
    for dtype in dtypes:
        result = reference.astype(result, dtype)
    return result.astype(np.float64)


def model_dot(x, weight, numbers):
    (x_summed, summed), (x_batch, batch) = numbers
    weight_axes = list(range(x.ndim, x.ndim + weight.ndim))
    for x_axis, axis in zip((*x_summed, *x_batch), (*summed, *batch), strict=True):
        weight_axes[axis] = x_axis
    rows = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    result_axes = [*x_batch, *rows, *(axis for axis in weight_axes if axis >= x.ndim)]
    return np.einsum(x, range(x.ndim), weight, weight_axes, result_axes)


def assert_product(got, x, weight, numbers, *, result_error=0.0):
    """Each sum is right to a few float32 roundings of its terms, and NaN only where due."""
    got, x = np.asarray(got).astype(np.float64), np.asarray(x).astype(np.float64)
    want, size = model_dot(x, weight, numbers), model_dot(abs(x), abs(weight), numbers)
    assert got.shape == want.shape
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    excess = abs(got - want) - (1e-6 * size + result_error * abs(want))
    assert not (excess > 0).any(), (got[excess > 0][:4], want[excess > 0][:4])


def matrix_numbers(summed):
    return ((1,), (summed,)), ((), ())


INT4 = ScaledFormat("int4", 32, scale="bfloat16", zero_point=True)
BY_CHANNEL = ScaledFormat("int8", -1)
SQUARES = ScaledFormat("float8_e4m3fn", (128, 128))
OUT_IN = matrix_numbers(1)


def dot(x, q, numbers=OUT_IN, dtype="float32", index=None, roundings=(), precision="highest"):
    """`dot_general`, or with an `index` the product with that layer of a stack."""
    params = {"dimension_numbers": numbers, "precision": precision, "preferred_element_type": dtype}
    frozen = Frozen(dataclasses.replace(q, dtype=x.dtype), index, tuple(map(np.dtype, roundings)))
    return under_recipe(Dot(tuple(params.items())), None, [x, frozen], weight=1, key=None)


def gradient(x, q):
    return jax.grad(lambda x: (dot_general(x, q, OUT_IN) ** 2).sum() / 2)(x)


def weight_for(format, shape, summed):
    is_square = isinstance(getattr(format, "block", None), tuple)
    return drawn(format, shape, -1 if is_square else summed)


#: Every decoder, every kind of scale, and blocks that do and do not hold whole runs of elements.
KERNEL_FORMATS = [
    "nvfp4",
    "mxfp4",
    "mxfp8_e4m3",
    "mxfp8_e5m2",
    ScaledFormat("int4", 24, scale="bfloat16", zero_point=True),
    ScaledFormat("uint4", 5, scale="float16", zero_point=True),
    ScaledFormat("int4", -1),
    ScaledFormat("int8", -1),
    ScaledFormat("int8", 1, scale="float8_e4m3fn"),
    ScaledFormat("int8", (3, 12), zero_point=True),
    ScaledFormat("uint8", 32, scale="float16"),
    ScaledFormat("uint8", None, zero_point=True),
    ScaledFormat("float8_e4m3fn", (128, 128)),
    ScaledFormat("float8_e4m3fnuz", None),
    ScaledFormat("float8_e3m4", (16, 16), scale="float8_e4m3fn", tensor_scale=True),
    *(name for name in ("mxfp6_e2m3", "mxfp6_e3m2") if parse_scaled(name).element in FORMATS),
]


def with_part(q, part, place, value):
    array = np.array(getattr(q, part))
    array[place] = value
    parts = {name: getattr(q, name) for name in ("data", "scale", "tensor_scale", "zero_point")}
    return Quantized(**parts | {part: array}, format=q.format, axis=q.axis, dtype=q.dtype)


def extreme_cases(summed):
    """Weights [72, 72] at float32's limits, each with a size for rows that keeps sums finite."""

    def base(format):
        return drawn(format, (72, 72), summed)

    int8, fp8 = base(ScaledFormat("int8", 32)), base(ScaledFormat("float8_e5m2", 32))
    big_integers = with_part(int8, "data", ..., np.int8(100))
    return {
        "subnormal scales": (with_part(big_integers, "scale", ..., 1e-39), 1e20),
        "sums beyond float32 until scaled": (with_part(int8, "scale", ..., 1e-25), 1e37),
        "terms below float32 until scaled": (with_part(fp8, "scale", ..., 1e25), 1e-36),
        "weights that saturate": (with_part(int8, "scale", (1, 1), 1e38), 1e-20),
        "a NaN block": (with_part(base("nvfp4"), "scale", (2, 3), np.nan), 1),
        "a NaN power of two": (with_part(base("mxfp4"), "scale", (2, 1), np.nan), 1),
        "an infinite scale": (with_part(int8, "scale", (2, 1), np.inf), 1),
        "a NaN element": (with_part(base("mxfp8_e4m3"), "data", (70, 5), np.nan), 1),
        "a lone NaN code": (
            with_part(base(ScaledFormat("float8_e4m3fnuz")), "data", (3, 71), np.nan),
            1,
        ),
        "an infinite element": (with_part(fp8, "data", (7, 7), -np.inf), 1e-10),
        "the least power of two": (
            with_part(with_part(base("mxfp4"), "scale", ..., 2.0**-127), "data", ..., 4),
            1e20,
        ),
        "blocks of zeros": (
            with_part(
                with_part(base("mxfp4"), "scale", (0, 0), 2.0**-127), "data", np.s_[:32, :32], 0
            ),
            1,
        ),
        "a tiny tensor scale": (with_part(base("nvfp4"), "tensor_scale", (), 1e-33), 1e20),
        "a huge tensor scale": (with_part(base("nvfp4"), "tensor_scale", (), 1e38), 1e-20),
    }


@pytest.fixture(autouse=True)
def float32_products(request):
    """Import this to keep a GPU's TF32, and fp8's fast sums, from a module's tests.

    It spares those that compile for a GPU, and `autocast`, which leaves a "highest" product alone.
    """
    is_spared = "cuda_plugin" in request.fixturenames or "autocast" in request.node.name
    with jax.default_matmul_precision(None if is_spared else "highest"):
        yield
