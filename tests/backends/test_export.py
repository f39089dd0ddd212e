"""Exported casts, which must give the same bits under any compiler of StableHLO."""

import random
import re

import jax
import numpy as np
import pytest
import scaled_model as model
from helpers import NAMES, assert_same, hard, key_bits, normal, over_targets
from jax import export, lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from scaled_cases import COMMON

from jaxcast import astype, dequantize, fake_quantize, quantize, reference, round_to, stats
from jaxcast._formats.formats import FORMATS
from jaxcast._formats.parser import parse_format
from jaxcast._selfcheck import samples

SR = {"rounding": "stochastic"}
FP8 = "float8_e4m3fn"


def operations(module):
    found = []
    module.operation.walk(lambda op: found.append(op) or ir.WalkResult.ADVANCE)
    return found


def splat(value, like):
    number = ir.IntegerAttr.get(like.type.element_type, value)
    return stablehlo.constant(ir.DenseElementsAttr.get_splat(like.type, number))


def make_hostile(module):
    """Has each choice that StableHLO leaves to a compiler come out wrong, if the module meets it.

    Shifts wrap their distance, and a convert from an integer that does not come back is 0.
    """
    for op in operations(module):
        if op.name.startswith("stablehlo.shift"):
            with ir.InsertionPoint(op):
                distance = op.operands[1]
                last = splat(distance.type.element_type.width - 1, distance)
                op.operands[1] = stablehlo.and_(distance, last)
        elif op.name == "stablehlo.convert":
            source, target = (value.type.element_type for value in (op.operands[0], op.result))
            if isinstance(source, ir.FloatType) and isinstance(target, ir.FloatType):
                assert {source.width, target.width} == {6, 32}, op  # 6-bit floats have no bitcast
            if isinstance(source, ir.IntegerType) and isinstance(target, ir.FloatType):
                assert target.width >= 32, op
                with ir.InsertionPoint(op):
                    x = op.operands[0]
                    back = stablehlo.convert(x.type, stablehlo.convert(op.result.type, x))
                    exact = stablehlo.compare(x, back, stablehlo.ComparisonDirectionAttr.get("EQ"))
                    op.operands[0] = stablehlo.select(exact, x, splat(0, x))


def interpret(function, *arrays):
    """Runs an export in StableHLO's reference interpreter. Arrays pass as their codes."""

    def as_codes(x):
        bits = FORMATS[x.dtype.name].bits
        if bits == 6:
            x, bits = x.astype("float32"), 32
        return (x if bits == 1 else lax.bitcast_convert_type(x, f"uint{bits}")).astype("uint64")

    def from_codes(code, dtype):
        bits = FORMATS[dtype.name].bits
        if bits == 6:
            return from_codes(code, np.dtype("float32")).astype(dtype)
        return (
            code != 0 if bits == 1 else lax.bitcast_convert_type(code.astype(f"uint{bits}"), dtype)
        )

    def on_codes(*codes):
        inputs = [from_codes(code, x.dtype) for code, x in zip(codes, arrays, strict=True)]
        return [as_codes(result) for result in function(*inputs)]

    def carrier(x):
        return np.dtype("float32" if FORMATS[x.dtype.name].bits == 6 else x.dtype)

    codes = [x.astype(carrier(x)).view(f"u{carrier(x).itemsize}").astype("uint64") for x in arrays]
    text = export.export(jax.jit(on_codes, keep_unused=True))(*codes).mlir_module()
    assert "custom_call" not in text
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        make_hostile(module)
        inputs = [ir.DenseElementsAttr.get(code, signless=False) for code in codes]
        results = [np.array(result) for result in stablehlo.eval_module(module, inputs)]
    shapes = jax.eval_shape(function, *arrays)
    return [
        np.resize(code, x.shape).astype(f"u{carrier(x).itemsize}").view(carrier(x)).astype(x.dtype)
        for code, x in zip(results, shapes, strict=True)
    ]


@over_targets(NAMES)
@pytest.mark.parametrize("source", NAMES)
@pytest.mark.sweep
def test_every_pair_in_the_interpreter(source, targets, x64):
    rng, x = random.Random(source), hard(source, limit=400)
    bits, cases = samples.random_bits(x.size), []
    for target in targets:
        drawn = rng.choice(samples.distinct_modes(FORMATS[source], FORMATS[target]))
        cases += [(target, {}), (target, drawn)]

    def casts(x, bits):
        return [astype(x, target, **samples.with_bits(mode, bits)) for target, mode in cases]

    for (target, mode), got in zip(cases, interpret(casts, x, bits), strict=True):
        assert_same(got, reference.astype(x, target, **samples.with_bits(mode, bits)), x)


def test_keys_and_round_to_in_the_interpreter(x64):
    x, key = hard("float32", limit=400), np.uint32([1, 2])
    narrow, noisy = interpret(lambda x, k: [round_to(x, FP8), astype(x, FP8, key=k, **SR)], x, key)
    assert_same(narrow, reference.astype(x, FP8, overflow="saturate").astype("float32"), x)
    assert_same(noisy, reference.astype(x, FP8, random_bits=key_bits(key, x.shape), **SR), x)


def test_the_interpreter_catches_what_leans_on_the_compiler(x64):
    x = np.uint32([2**24 + 1, 33])
    shifted, converted = interpret(lambda x: [x >> x, x.astype("float32")], x)
    assert shifted.tolist() == [2**23, 16] and converted.tolist() == [0, 33]


@pytest.mark.parametrize("enabled", [False, True])
def test_symbolic_shapes(enabled):
    def cast(x, key):
        narrow = astype(astype(x, "int2"), "float4_e2m1fn")
        return narrow, astype(x, FP8, key=key, **SR)

    with jax.enable_x64(enabled):
        shapes = [
            jax.ShapeDtypeStruct(export.symbolic_shape("a, b"), "float32"),
            jax.ShapeDtypeStruct((2,), "uint32"),
        ]
        exported = export.export(jax.jit(cast), platforms=["cpu", "cuda", "tpu"])(*shapes)
        assert not re.search(r"custom_call @jaxcast", exported.mlir_module())
        for x in (normal(3, 5), normal(1, 70_000)):
            key = jax.random.PRNGKey(x.size)
            narrow, noisy = exported.call(x, key)
            assert_same(narrow, reference.astype(reference.astype(x, "int2"), "float4_e2m1fn"))
            assert_same(noisy, reference.astype(x, FP8, random_bits=key_bits(key, x.shape), **SR))


@pytest.mark.parametrize(
    ("format", "shape", "axis"),
    [
        (COMMON[0], "a, b", 0),
        (COMMON[1], "a, 8*b", -1),
        (COMMON[3], "a, b", -1),
        ("mxfp4", "a, b", -1),
        ("nvfp4", "b, 40", 0),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_scaled_casts_with_the_blocked_axis_symbolic(format, shape, axis):
    def casts(x):
        return fake_quantize(x, format, axis=axis), quantize(x, format, axis=axis).scale

    def others(x):
        return dequantize(quantize(x, format, axis=axis)), stats(x, format, axis=axis).inexact

    x, symbolic = normal(21, 40), jax.ShapeDtypeStruct(export.symbolic_shape(shape), "float32")
    exported = export.export(jax.jit(lambda x: (*casts(x), *others(x))))(symbolic)
    fake, scale, back, inexact = exported.call(x)
    parts = model.scales(x, parse_format(format), axis)
    data = model.elements(x, parse_format(format), axis, parts)
    want = model.values(data, parse_format(format), axis, parts, "float32")
    jax.tree.map(assert_same, (fake, scale, back), (want, parts[0], want))
    assert 0.9 * x.size < inexact <= x.size


def test_never_takes_a_custom_call():
    x = normal(2**17)
    exported = export.export(jax.jit(lambda x: astype(x, "int4")))(x)
    assert "stablehlo.custom_call" not in exported.mlir_module()
    with pytest.raises(ValueError, match=r"cannot be exported.*backend='stablehlo'"):
        export.export(jax.jit(lambda x: astype(x, "int4", backend="custom_call")))(x)
