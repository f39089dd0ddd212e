"""What the StableHLO backend emits, and what XLA makes of it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, INTEGERS, compiled, hard, normal, temporary_bytes
from jax import lax
from programs import programs

from jaxcast import astype, fake_quantize, stats
from jaxcast._backends.stablehlo import cast_array
from jaxcast._formats.formats import FORMATS
from jaxcast._formats.modes import ROUNDINGS, Cast

COMMON = [
    ("float32", "bfloat16", {}),
    ("float32", "float16", {}),
    ("float32", "int8", {}),
    ("float32", "float8_e4m3fn", {"overflow": "saturate"}),
    ("bfloat16", "float8_e5m2", {"overflow": "saturate"}),
    ("float32", "float8_e4m3fn", {"rounding": "up"}),
    ("int32", "bfloat16", {}),
    ("float8_e4m3fn", "float32", {}),
]


@pytest.mark.parametrize("source", FLOATS)
def test_float_to_integer_is_a_clamp_then_a_convert(source, x64):
    for target in ("int4", "uint8", "int32", "uint64"):
        cast = jax.jit(lambda x, t=target: astype(x, t, backend="stablehlo"))
        text = cast.lower(hard(source, limit=4)).as_text()
        (clamped,) = re.findall(r"(%\d+) = stablehlo\.clamp .*xf(?:32|64)>\n", text)
        assert f"stablehlo.convert {clamped} " in text
        assert "custom_call" not in text


@pytest.mark.parametrize("source", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.sweep
def test_convert_never_sees_a_value_out_of_range(source, rounding, x64, monkeypatch):
    seen, convert = [], lax.convert_element_type

    def watched(x, dtype):
        if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer):
            seen.append((float(np.min(x)), float(np.max(x)), np.iinfo(dtype)))
        return convert(x, dtype)

    monkeypatch.setattr(lax, "convert_element_type", watched)
    x = jnp.asarray(hard(source))
    for target in INTEGERS:
        cast = Cast.of(FORMATS[source], FORMATS[target], rounding, "saturate")
        cast_array(x, cast, jnp.zeros(x.shape, "uint32"), "cpu")
    assert len(seen) == len(INTEGERS)
    assert all(info.min <= low and high <= info.max for low, high, info in seen)


@pytest.mark.parametrize(("source", "target", "options"), COMMON)
def test_one_fusion_and_no_temporary(source, target, options):
    x = jax.ShapeDtypeStruct((2**21,), source)
    alone = lambda x: astype(x, target, **options)  # noqa: E731
    between = lambda x: astype(alone(-x), "float32") * 3 + 1  # noqa: E731
    for function in (alone, between):
        executable = compiled(function, x)
        assert executable.memory_analysis().temp_size_in_bytes == 0
        assert executable.as_text().split("\nENTRY")[1].count(" fusion(") == 1


@pytest.mark.parametrize("target", ["int4", "float4_e2m1fn"])
def test_packed_results_need_no_temporary(target, backend):
    assert temporary_bytes(lambda x: astype(x, target, backend=backend), normal(2**18)) == 0


@pytest.mark.parametrize("name", [name for name in programs(256) if "gradient" not in name])
def test_a_program_needs_no_more_memory_than_with_jnp(name):
    """The gradient is left out: it stores a few percent less with `jnp.astype`."""
    program = programs(256)[name]
    ours, plain = (
        temporary_bytes(program.using(c), *program.arguments) for c in (astype, jnp.astype)
    )
    assert ours <= plain


@pytest.mark.parametrize("call", [astype, stats])
def test_a_large_constant_is_not_folded(call):
    """XLA's constant folder is an interpreter, and a slow one."""
    x = jnp.asarray(normal(2**12))
    assert " fusion(" in compiled(lambda: call(x, "float8_e4m3fn")).as_text()


def test_a_chain_of_fake_quantize_repeats_nothing():
    def length(count):
        def chain(x):
            for _ in range(count):
                x = fake_quantize(x * 1.5, "mxfp4")
            return x

        return compiled(chain, normal(64, 64)).as_text().count(" = ")

    assert length(8) < 2.2 * length(4)
