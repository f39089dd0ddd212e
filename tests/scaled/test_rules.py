"""Drawn scaled formats, against the model of the rules."""

import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scaled_model as model
from helpers import (
    NEWER,
    assert_same,
    cpu_mesh,
    hard,
    normal,
    temporary_bytes,
)
from scaled_cases import AFFINE, COMMON, E4M3, E8M0, ROWS, check, f32

from jaxcast import (
    FloatFormat,
    Quantized,
    ScaledFormat,
    dequantize,
    fake_quantize,
    quantize,
    round_to,
)
from jaxcast._bits import arithmetic
from jaxcast._formats.formats import FORMATS
from jaxcast._formats.modes import ROUNDINGS
from jaxcast._formats.scaled import SCALES

UNSIGNED_FLOATS = E8M0, "float8_e5m3fnu"
ELEMENTS = [n for n, it in FORMATS.items() if 1 < it.bits <= 16 and n not in UNSIGNED_FLOATS]


def draw(seed):
    """A format, its input and options. The input's blocks are ordinary, or of every size."""
    rng = random.Random(seed)
    element, scale = ELEMENTS[seed % len(ELEMENTS)], SCALES[seed // len(ELEMENTS) % len(SCALES)]
    block = rng.choice([None, -1, 1, 4, 4, 5, 40, (2, 4), (3, -1), (2, 1, 3)])
    tensor_scale = scale == E4M3 and rng.random() < 0.6
    zero_point = "int" in element and scale != E8M0 and not tensor_scale and rng.random() < 0.5
    format = ScaledFormat(
        element, block, scale=scale, zero_point=zero_point, tensor_scale=tensor_scale
    )
    dtype, shape = rng.choice(["float32", "float32", "bfloat16", "float16"]), (12, 8, 40)
    rules = ["down", "up", *["even"] * ("float" in element)] if scale == E8M0 else ROUNDINGS[:-1]
    options = {
        "axis": rng.choice(range(np.size(block) - 1, 3)) - rng.choice([0, 3]),
        "rounding": rng.choice(["nearest_even"] * 4 + list(ROUNDINGS)),
        "scale_rounding": rng.choice(rules),
    }
    if options["rounding"] == "stochastic":
        options["key"] = np.uint32([seed, 1])
    ordinary = normal(*shape, seed=seed) * f32(10.0 ** rng.randint(-3, 2))
    ordinary[0], ordinary[1, 1, 1], ordinary[2, 5, 30], ordinary[3, 0, :9] = (
        0,
        np.nan,
        -np.inf,
        1e-44,
    )
    info = jnp.finfo(dtype)
    powers = np.linspace(info.minexp - info.nmant, info.maxexp - 1, 12).round()[:, None, None]
    extreme = normal(*shape, seed=seed).clip(-1.99, 1.99) * 2.0**powers
    finite = np.nan_to_num(ordinary, posinf=0, neginf=0)
    return (
        format,
        [x.astype(dtype) for x in (ordinary, finite, extreme, extreme[[1] * 12])],
        options,
    )


@pytest.mark.parametrize("seed", range(len(ELEMENTS) * len(SCALES)))
@pytest.mark.sweep
def test_drawn_formats(seed):
    format, inputs, options = draw(seed)
    for x in inputs:
        check(x, format, **options)


@pytest.mark.parametrize("seed", range(3, 80, 7))
@pytest.mark.sweep
def test_given_scales_meet_any_value(seed):
    format, (x, *_), options = draw(seed)
    rng, counts = np.random.default_rng(seed), model.windows(format, x.shape, options["axis"])[0]
    x = rng.choice(hard(x.dtype.name), x.shape)
    x.flat[:3] = np.nan, np.inf, -np.inf
    any_scale = np.asarray(rng.choice(hard(format.scale), counts))
    any_scale[np.isinf(any_scale.astype(f32))] = 0
    usual = np.asarray(rng.choice([0.37, 2.0, 1.0 if format.scale == E8M0 else -3.0], counts))
    for scale in (any_scale, usual.astype(format.scale)):
        zero_point = np.asarray(rng.choice(hard(format.element), counts))
        rest = f32(0.3) if format.tensor_scale else None, zero_point if format.zero_point else None
        check(x, format, given=(scale, *rest), **options)


@pytest.mark.sweep
@pytest.mark.parametrize("format", COMMON, ids=str)
def test_common_formats(format):
    for x in (normal(6, 20), normal(6, 20, scale=1e-39), normal(6, 20).astype("bfloat16")):
        check(x, format)


@pytest.mark.sweep
@pytest.mark.parametrize("format", [ROWS, ScaledFormat("uint8", 40, zero_point=True)], ids=str)
def test_long_columns(format):
    """A CPU reduces them in bands. Each row, the last few too, has the peak of one column."""
    x = normal(70, 70) + np.diag(np.resize(f32([50, -50]), 70))
    check(x, format, axis=0)
    columns = lambda x: fake_quantize(x, format, axis=0)  # noqa: E731
    sharded = jax.device_put(x, jax.NamedSharding(cpu_mesh(), jax.P("a", "b")))
    assert_same(columns(sharded), columns(x))
    assert temporary_bytes(columns, jax.ShapeDtypeStruct((640, 512), f32)) < 640 * 512


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("element", ["int8", E4M3, "int16"])
@pytest.mark.sweep
def test_a_product_is_rounded_once(element, dtype):
    """Each scale puts the product within one float32 step of a tie."""
    data = np.resize(hard(element)[np.abs(hard(element).astype(f32)) >= 1], (20_000, 1))
    ties = 1 + (2 * np.arange(20_000) % 128 + 1)[:, None] * float(jnp.finfo(dtype).eps) / 2
    parts, format = ((ties / data.astype(float)).astype(f32), None, None), ScaledFormat(element, 1)
    q = Quantized(data, parts[0], format=format, axis=-1, dtype=dtype)
    want = model.values(data, format, -1, parts, dtype)
    assert_same(dequantize(q), want)
    assert (want != (data.astype(f32) * parts[0]).astype(dtype)).any()


def test_addition_on_bits_is_ieee():
    a, gap = np.random.default_rng(0).integers(0, [[0x7F800000], [2**28]], (2, 200_000))
    a, b = a.astype(np.uint32), np.maximum(a - gap, gap % 2**24).astype(np.uint32)
    with np.errstate(over="ignore"):
        assert_same(np.asarray(jax.jit(arithmetic.add)(a, b)).view(f32), a.view(f32) + b.view(f32))


def test_a_division_is_not_a_multiplication():
    cast = lambda x: quantize(x, ScaledFormat("int8"), scale=0.025590552).data  # noqa: E731
    for function in (cast, jax.jit(cast)):
        assert set(function(np.full(64, 1.625, f32)).tolist()) == {63}


def test_an_infinite_scale():
    q = quantize(f32([3e38, -1, np.inf]), ScaledFormat(E4M3), scale=np.inf)
    assert_same(q.data, np.array([0, -0.0, np.nan], E4M3))
    assert np.isnan(dequantize(q)).all()


@pytest.mark.parametrize("power", [-125, -118, -100, 100, 118])
@pytest.mark.sweep
def test_scales_near_float32_s_ends(power):
    """Here the CPU would flush a quotient's input, a product, or the error of a product."""
    x = hard(E4M3)[:127].astype(f32) * f32(1.03 * 2.0**power)
    for dtype in ("float32", "bfloat16"):
        check(x.astype(dtype), ScaledFormat(E4M3), given=(f32(1.01 * 2.0**power), None, None))


@pytest.mark.parametrize(
    ("rounding", "want"), [("up", [1, 0]), ("down", [0, -1]), ("to_odd", [1, -1])]
)
def test_a_subnormal_under_an_ordinary_scale_is_not_flushed(rounding, want):
    q = quantize(f32([1e-40, -1e-40, 127]), ROWS, rounding=rounding)
    assert q.data.tolist() == [*want, 127]


def test_a_given_zero_point_rounds_to_nearest_and_saturates():
    given = {"scale": 1, "zero_point": f32([[2.7], [99]])}
    assert quantize(np.zeros((2, 8), f32), AFFINE, **given).zero_point.tolist() == [[3], [15]]


def test_only_a_computed_8_bit_scale_warns_of_bias():
    def trace(format, **options):
        options |= {"rounding": "stochastic", "key": np.uint32([1, 2])}
        return jax.eval_shape(lambda x: fake_quantize(x, format, **options), normal(4))

    with pytest.warns(UserWarning, match="scale_rounding='up'"):
        trace("mxfp4")
    with warnings.catch_warnings(action="error"):
        trace("mxfp4", scale=1)
        trace(ROWS)


def test_even_rounds_amax_first():
    scale = quantize(f32([[6.5], [7.5]]), "mxfp4", scale_rounding="even").scale
    assert scale.astype(f32).tolist() == [[1], [2]]


def test_stochastic_rounding_is_unbiased_under_up():
    x, options = np.full((4000, 32), 7.5, f32), {"rounding": "stochastic", "key": np.uint32([1, 2])}
    assert fake_quantize(x, "mxfp4", scale_rounding="up", **options).mean() == pytest.approx(
        7.5, abs=0.01
    )
    with pytest.warns(match="scale_rounding='up' is the unbiased rule") as caught:
        assert (fake_quantize(x, "mxfp4", **options) == 6).all()
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        fake_quantize(x, ROWS, **options)
        fake_quantize(x, "mxfp4", scale=2, **options)


def test_one_tensor_scale_for_fused_layers():
    layers = [normal(4, 32, scale=scale, seed=seed) for seed, scale in enumerate((1, 30, 0.1))]
    whole = quantize(np.vstack(layers), "nvfp4")
    parts = [quantize(x, "nvfp4", tensor_scale=whole.tensor_scale[None]) for x in layers]
    assert_same(np.vstack([q.data for q in parts]), whole.data)
    assert_same(np.vstack([q.scale for q in parts]), whole.scale)


def test_a_name_is_its_format():
    format = ScaledFormat(jnp.float4_e2m1fn, (32,), scale=jnp.float8_e8m0fnu)
    assert quantize(normal(32), format).format == "mxfp4"
    assert eval(repr(AFFINE)) == AFFINE == quantize(normal(32), AFFINE).format


@pytest.mark.parametrize("element", [FloatFormat(3, 3), *([] if NEWER else ["float6_e2m3fn"])])
def test_elements_that_cannot_be_stored(element):
    x, format = normal(100, scale=3), ScaledFormat(element)
    assert_same(fake_quantize(x, format, scale=0.5), round_to(x * 2, element) / 2)
    with pytest.raises(ValueError, match="fake_quantize"):
        quantize(x, format)
