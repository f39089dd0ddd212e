"""Flags of XLA and JAX change no result, and their checks see through jaxcast."""

import jax
import numpy as np
import pytest
from helpers import assert_same, hard, normal

import jaxcast
from jaxcast import astype, fake_quantize, reference, round_to, stats, tree

SR = {"rounding": "stochastic"}


def under_fast_math(function, x):
    return jax.jit(function).lower(x).compile({"xla_cpu_enable_fast_math": True})(x)


@pytest.mark.parametrize("source", ["float32", "bfloat16", "float16", "int32"])
def test_casts_under_fast_math(source):
    x = hard(source)
    targets = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float4_e2m1fn", "int8", "int32"]
    modes = [{}, {"rounding": "nearest_even", "overflow": "saturate"}, {"rounding": "up"}]
    cases = [(target, mode) for target in targets for mode in modes]
    results = under_fast_math(lambda x: [astype(x, t, **mode) for t, mode in cases], x)
    for (target, mode), got in zip(cases, results, strict=True):
        assert_same(got, reference.astype(x, target, **mode), x)


@pytest.mark.parametrize(("source", "target"), [("float32", "float64"), ("float64", "float32")])
def test_float64_under_fast_math(source, target, x64):
    x = hard(source)
    assert_same(under_fast_math(lambda x: astype(x, target), x), reference.astype(x, target), x)


@pytest.mark.parametrize("format", ["float16", "float8_e4m3fn", "float4_e2m1fn", "int4"])
def test_round_to_under_fast_math(format):
    x = hard("float32")
    narrow = reference.astype(x, format, rounding="nearest_even", overflow="saturate")
    want = np.where(np.isnan(x), x, reference.astype(narrow, "float32"))
    assert_same(under_fast_math(lambda x: round_to(x, format), x), want, x)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4", "nvfp4"])
def test_fake_quantize_under_fast_math(format):
    x = normal(276, 64) * np.float32(2.0 ** np.arange(-150, 126))[:, None]
    quantize = jax.vmap(lambda row: fake_quantize(row, format))
    assert_same(under_fast_math(quantize, x), quantize(x), x)


KEYED = {
    "astype": lambda x, key: astype(x, "bfloat16", key=key, **SR),
    "raise": lambda x, key: astype(x, "bfloat16", key=key, overflow="raise", **SR),
    "round_to": lambda x, key: round_to(x, "int8", key=key, **SR),
    "quantize": lambda x, key: jaxcast.quantize(x, "mxfp4", key=key, scale_rounding="up", **SR),
    "fake_quantize": lambda x, key: fake_quantize(x, "mxfp4", key=key, scale_rounding="up", **SR),
    "tree.astype": lambda x, key: tree.astype([x, x], "bfloat16", key=key, **SR),
    "tree.add": lambda x, key: tree.add([x, x], [x, x], key=key, **SR),
}


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", KEYED)
@pytest.mark.sweep
def test_a_cast_uses_its_key_up(name, wrap):
    def looks_then_casts(x, key):
        stats(x, "int8", key=key, **SR)
        return KEYED[name](x, key)

    def casts_twice(x, key):
        return KEYED[name](x, key), KEYED[name](x, key)

    with jax.debug_key_reuse(True):
        wrap(looks_then_casts)(normal(4), jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            wrap(casts_twice)(normal(4), jax.random.key(0))


@pytest.mark.parametrize("name", [name for name in KEYED if name != "raise"])
@pytest.mark.sweep
def test_keyed_calls_transfer_nothing(name):
    x, key = jax.device_put(normal(4)), jax.random.key(0)
    with jax.transfer_guard("disallow"):
        got = KEYED[name](x, key)
    jax.tree.map(assert_same, got, jax.jit(KEYED[name])(x, key))


def test_audit_leaks_no_tracer():
    with jax.check_tracer_leaks():
        result, report = jaxcast.audit(lambda x: {"y": x.astype("float16")})(np.float32([1e9]))
    assert np.isinf(result["y"]) and report[0].stats.overflow == 1
