"""The StableHLO backend as XLA compiles it for an H100. Nothing here runs on a GPU."""

import importlib.util
import re

import pytest

from jaxcast import astype


@pytest.fixture(scope="module")
def h100(pytestconfig):
    if "h100" not in pytestconfig.getoption("--require") and not importlib.util.find_spec(
        "jax_cuda13_plugin"
    ):
        pytest.skip("needs JAX's CUDA plugin")
    import h100

    return h100


def test_each_common_cast_is_one_fusion(h100):
    for source, target, options, _ in h100.CASES:
        # A key is scrambled first, by a fusion on scalars.
        fusions = 1 + (options.get("rounding") == "stochastic")
        assert h100.compile_case(source, target, options).fusions <= fusions, (source, target)


@pytest.mark.parametrize(
    ("narrow", "instruction"),
    [
        ("bfloat16", r"cvt\.rn\.bf16(x2)?\.f32"),
        ("float16", r"cvt\.rn\.f16(x2)?\.f32"),
        ("float8_e4m3fn", r"cvt\.rn\.satfinite\.e4m3x2\.f32"),
        ("float8_e5m2", r"cvt\.rn\.satfinite\.e5m2x2\.f32"),
    ],
)
def test_round_trip_keeps_its_rounding(h100, narrow, instruction):
    for function in (
        lambda x: astype(astype(x, narrow), "float32"),
        lambda x: astype(x, narrow).astype("float32"),
        lambda x: astype(x.astype(narrow), "float32"),
    ):
        compiled = h100.compile_for_h100(function, "float32")
        assert compiled.fusions == 1
        assert re.search(instruction, "".join(compiled.ptx))
