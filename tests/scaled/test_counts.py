"""What `stats` and `audit` count of a scaled cast."""

import dataclasses

import jax
import numpy as np
import pytest
import scaled_model as model
from helpers import (
    normal,
)
from scaled_cases import COMMON, E4M3, E8M0, f32

from jaxcast import (
    FloatFormat,
    ScaledFormat,
    audit,
    dequantize,
    fake_quantize,
    quantize,
    stats,
)


@pytest.mark.parametrize("format", [*COMMON, ScaledFormat(E4M3, 4, scale=E8M0)], ids=str)
@pytest.mark.sweep
def test_stats_count_the_way_there_and_back(format):
    x = normal(8, 16) ** 5
    scale, _, zero_point = model.scales(x / 4, format)
    given = {"scale": scale, "zero_point": zero_point}
    x[0, 0] = np.nan
    values, (low, high) = model.quotients(x, format, -1, scale, None), model.limits(format.element)
    shift = 0 if zero_point is None else model.spread(zero_point, format, x.shape, -1)
    if "int" in format.element:
        rounded = np.rint(values)
        over = (rounded + shift < low) | (rounded + shift > high)
    else:
        rounded = values.astype(E4M3).astype(float)
        over = np.abs(values) > 464
    back = np.asarray(fake_quantize(x, format, **given))
    lost = (back == 0) & (np.abs(x) > 0) & ~over, (back != x) & (x == x)
    want = (x.size, 1, over.sum(), *(flags.sum() for flags in lost))
    assert dataclasses.astuple(stats(x, format, **given)) == want and over.any()


@pytest.mark.parametrize(
    ("x", "format", "options", "want"),
    [
        ([1000] * 16 + [0.001] * 48, "nvfp4", {}, (64, 0, 0, 48)),
        ([1e-9, 0, -1e-9], ScaledFormat("int8", scale="float16"), {}, (3, 0, 0, 2, 2)),
        ([1e-9, 0], ScaledFormat("uint8", scale="float16", zero_point=True), {}, (2, 0, 0, 1, 1)),
        ([1, np.nan, 0], ScaledFormat("int8"), {"scale": 0}, (3, 1, 0, 1, 1)),
        ([1e-45, 4], ScaledFormat("int8"), {"scale": 4}, (2, 0, 0, 1, 1)),  # the quotient is 0
        ([np.inf, 1], ScaledFormat("float8_e5m2"), {"scale": 1}, (2, 0, 1, 0, 1)),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_stats_count_what_the_division_loses(x, format, options, want):
    assert dataclasses.astuple(stats(f32(x), format, **options))[: len(want)] == want


def test_values_that_come_back_are_exact():
    """Their quotients are not whole, but the way back rounds to bfloat16."""
    format = ScaledFormat("int8")
    x = fake_quantize(normal(64).astype("bfloat16"), format, scale=0.0337)
    assert stats(x, format, scale=0.0337).inexact == 0


def test_stats_with_a_key_for_each_row():
    x, keys = normal(3, 64) ** 5, jax.random.split(jax.random.key(0), 3)
    options = {"rounding": "stochastic", "scale_rounding": "up"}
    got = jax.vmap(lambda x, key: stats(x, "mxfp4", key=key, **options))(x, keys)
    back = jax.vmap(lambda x, key: fake_quantize(x, "mxfp4", key=key, **options))(x, keys)
    assert got.underflow.tolist() == (back == 0).sum(1).tolist()


def test_stats_of_other_formats_add_up():
    x = f32([7.5, 0.01, 1, 2])
    both = stats(x, "mxfp4") + stats(x, "float6_e2m3fn") + stats(x, FloatFormat(2, 1))
    assert dataclasses.astuple(both) == (12, 0, 2, 3, 5)
    assert stats(x, "mxfp4", scale_rounding="up").overflow == 0
    assert stats(np.append(x, np.inf).astype(f32), "mxfp4").nan == 5  # the block is lost whole


def test_audit_sees_the_elements_cast():
    _, (worst, *_) = audit(jax.jit(lambda x: fake_quantize(x, "mxfp4")))(f32([7.5, 0.01]))
    assert (worst.to_dtype, worst.stats.overflow, worst.stats.underflow) == ("float4_e2m1fn", 1, 1)


def test_audit_sees_quantize_but_not_dequantize():
    _, report = audit(lambda x: dequantize(quantize(x, "mxfp4")))(f32([7.5, 0.01]))
    (entry,) = [entry for entry in report if entry.to_dtype == "float4_e2m1fn"]
    assert (entry.stats.size, entry.stats.overflow, entry.stats.underflow) == (2, 1, 1)
