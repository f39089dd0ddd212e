"""The reference and the format table, against things that we did not write."""

import math

import ml_dtypes
import numpy as np
import pytest
from helpers import (
    E5M3,
    E8M0,
    FLOATS,
    INTEGERS,
    NAMES,
    WITHOUT_NAN,
    assert_same,
    by_fractions,
    hard,
)
from hypothesis import given
from hypothesis import strategies as st

from jaxcast import CastError, reference
from jaxcast._formats.formats import FORMATS, GRIDS
from jaxcast._formats.modes import ROUNDINGS
from jaxcast._selfcheck import samples

pytestmark = pytest.mark.once


def numpy_cast(x, dtype):
    with np.errstate(all="ignore"):
        return x.astype(dtype)


@pytest.mark.parametrize("name", [*FLOATS, *GRIDS])
def test_float_formats_agree_with_ml_dtypes(name):
    format, info = {**FORMATS, **GRIDS}[name], ml_dtypes.finfo(name)
    assert (format.bits, format.max, format.min) == (info.bits, float(info.max), float(info.min))
    assert (format.mantissa_bits, format.min_exponent) == (info.nmant, info.minexp)
    assert 2.0**format.step_exponent == float(info.smallest_subnormal)
    if format.bits <= 8:
        codes = np.arange(2**format.bits, dtype=np.uint8)
        for code, value in zip(codes, numpy_cast(codes.view(name), float).tolist(), strict=True):
            assert math.isnan(value) or format.encode(value) == code


@pytest.mark.parametrize("target", FLOATS)
def test_floats_agree_with_numpy_and_ml_dtypes(target):
    pytest.importorskip("ml_dtypes", minversion="0.7", reason="older versions round twice")
    for source in NAMES:
        x = hard(source)
        wide = x if FORMATS[source].precision > 24 else numpy_cast(x, np.float32)  # exact
        defined = ~np.isnan(wide) | (target not in WITHOUT_NAN)
        assert_same(reference.astype(x[defined], target), numpy_cast(wide[defined], target))


@pytest.mark.parametrize("target", ["bool", *INTEGERS])
def test_integers_agree_with_numpy_where_it_is_defined(target):
    for source in NAMES:
        x = hard(source)
        if source in FLOATS:
            wide = numpy_cast(x, np.float64)
            if target != "bool":
                info = ml_dtypes.iinfo(target)
                defined = (wide >= info.min) & (wide < float(info.max + 1))
                x, wide = x[defined], wide[defined]
        else:
            wide = x.astype(np.int64 if FORMATS[source].signed else np.uint64)
        assert_same(reference.astype(x, target), numpy_cast(wide, target), x)


@pytest.mark.parametrize(
    ("x", "target", "ours", "theirs"),
    [
        (np.float32(np.nan), "float4_e2m1fn", 0.0, -0.0),
        (np.float32(300), "uint8", 255, 44),  # undefined in C; common processors wrap
    ],
)
def test_where_numpy_differs_by_design(x, target, ours, theirs):
    assert_same(reference.astype(x, target), np.array(ours, target))
    assert_same(numpy_cast(np.array(x), target), np.array(theirs, target))


@pytest.mark.parametrize("target", [*INTEGERS, *FLOATS])
def test_every_mode_agrees_with_fractions(target):
    for turn, mode in enumerate(samples.every_mode(FORMATS[target])):
        for source in ("float64", "float32", "int64", "uint64"):
            x = np.random.default_rng(turn).choice(hard(source), 100)
            x = x[np.isfinite(x)]
            bits = samples.random_bits(x.size)
            want = [
                by_fractions(v, target, **mode, noise=r)
                for v, r in zip(x.tolist(), bits, strict=True)
            ]
            got = reference.astype(x, target, **samples.with_bits(mode, bits))
            assert_same(got, np.array(want, target), x)


@given(
    st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**63), 2**63 - 1),
    st.sampled_from([*INTEGERS, *FLOATS]),
    st.sampled_from(ROUNDINGS),
    st.integers(0, 2**32 - 1),
)
def test_any_number_agrees_with_fractions(value, target, rounding, noise):
    mode = samples.with_bits({"rounding": rounding, "overflow": "saturate"}, np.uint32(noise))
    want = by_fractions(value, target, rounding, "saturate", noise)
    assert_same(reference.astype(value, target, **mode), np.array(want, target))


INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("target", "overflow", "want"),
    [
        ("float16", "nonfinite", [INF, -INF, NAN]),
        ("float16", "saturate", [65504, -65504, NAN]),
        ("float16", "saturate_keep_inf", [INF, -INF, NAN]),
        ("float8_e4m3fn", "saturate_keep_inf", [NAN, NAN, NAN]),
        ("float8_e4m3fnuz", "saturate", [240, -240, NAN]),
        ("float4_e2m1fn", "nonfinite", [6, -6, 0]),
        (E8M0, "saturate", [2.0**127, 2.0**-127, NAN]),
        (E8M0, "saturate_keep_inf", [NAN, NAN, NAN]),
        (E5M3, "nonfinite", [NAN, NAN, NAN]),
        (E5M3, "saturate", [114688, 0, NAN]),
        (E5M3, "saturate_keep_inf", [NAN, NAN, NAN]),
        ("float6_e2m3fn", "nonfinite", [7.5, -7.5, 0]),
        ("int8", "saturate_keep_inf", [127, -128, 0]),
        ("int8", "wrap", [0, 0, 0]),
        ("bool", "raise", [True, True, True]),
    ],
)
@pytest.mark.parametrize("rounding", ["nearest_even", "toward_zero"])
def test_special_values(target, overflow, want, rounding):
    got = reference.astype(np.array([INF, -INF, NAN]), target, rounding=rounding, overflow=overflow)
    assert got.dtype == target  # The reference has the newer floats on any JAX.
    assert_same(numpy_cast(got, float), numpy_cast(np.array(want, target), float))


def test_raise():
    with pytest.raises(CastError, match=r"2 values do not fit; the first is 256 at index \(0, 1\)"):
        reference.astype(np.array([[255, 256], [0, -1]]), "uint8", overflow="raise")
    assert reference.astype(np.array(INF), "float16", overflow="raise") == INF
