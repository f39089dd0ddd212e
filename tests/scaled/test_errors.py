"""Bad formats, scales and arguments of scaled casts."""

import dataclasses
import functools

import numpy as np
import pytest
from scaled_cases import AFFINE, COMMON, E4M3, E8M0, ROWS, f32

from jaxcast import (
    FloatFormat,
    ScaledFormat,
    quantize,
    stats,
    tree,
)

X = np.ones((4, 40), f32)
NV = functools.partial(dataclasses.replace, quantize(np.ones((3, 16), f32), "nvfp4"))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ScaledFormat("float32"), "cannot be an element"),
        (lambda: ScaledFormat(E8M0), "signed float"),
        (lambda: ScaledFormat(FloatFormat(10, 3)), "float32's range"),
        (lambda: ScaledFormat(bool), "element is an integer or float"),
        (lambda: ScaledFormat("fp4"), "write 'float4_e2m1fn'"),
        (lambda: ScaledFormat("int8", 0), "block must be"),
        (lambda: ScaledFormat("int8", (4, 2.0)), "block must be"),
        (lambda: ScaledFormat("int8", ()), "block must be"),
        (lambda: ScaledFormat("int8", scale="float64"), "Unknown scale"),
        (lambda: ScaledFormat(E4M3, zero_point=True), "needs integer elements"),
        (lambda: ScaledFormat("int8", scale=E8M0, zero_point=True), "other than float8_e8m0fnu"),
        (lambda: ScaledFormat("int8", zero_point=3), "True or False"),
        (lambda: ScaledFormat("int8", tensor_scale=True), "needs scale='float8_e4m3fn'"),
        (lambda: quantize(X, "int8"), r"ScaledFormat\('int8', -1\)"),
        (lambda: quantize(X, ScaledFormat(FloatFormat(3, 3))), "No dtype stores.*fake_quantize"),
        (lambda: quantize(X, FloatFormat(3, 3)), "has no scale"),
        (lambda: quantize(X, "mxfp5"), "Unknown format.*mxfp4"),
        (lambda: quantize(X, "q4_k"), "Unknown format.*nvfp4"),
        (lambda: quantize(X, COMMON[3], axis=0), "need 2 axes"),
        (lambda: quantize(X, ROWS, scale=np.ones(4)), r"\(4,\).*broadcast to \(4, 1\)"),
        (lambda: quantize(X, "nvfp4", tensor_scale=np.ones(4)), r"broadcast to \(\)"),
        (lambda: quantize(X, "nvfp4", scale=1), "needs the format's tensor_scale"),
        (lambda: quantize(X, ROWS, zero_point=0), "has no zero_point"),
        (lambda: quantize(X, ROWS, scale_rounding="even"), "Unknown scale_rounding"),
        (lambda: quantize(X, ScaledFormat("int8", 4, scale=E8M0), scale_rounding="even"), "'up'"),
        (lambda: stats(X, "int8", axis=0), "only scaled formats"),
        (lambda: stats(X, ROWS, random_bits=np.uint32(1)), "not random_bits"),
        (lambda: ScaledFormat("complex64"), "Cannot round to complex64"),
        (lambda: stats(X, ROWS, axes=0), "not axes"),
        (lambda: NV(tensor_scale=np.ones(2, f32)), "must be a scalar"),
        (lambda: NV(tensor_scale=np.ones((3, 16), f32)), "must be a scalar"),
        (lambda: NV(tensor_scale=np.ones(3, f32)).mT, "mT needs two axes"),
        (lambda: NV(zero_point=0), "has no zero_point"),
        (lambda: dataclasses.replace(quantize(X, AFFINE), zero_point=None), "needs a zero_point"),
        (lambda: tree.quantize({"w": X}, "mxfp4", axis=2), r"\['w'\]: .*no axis 2"),
        (lambda: tree.quantize({}, "mxfp4", axis=0, overflow="raise"), "Unknown option"),
    ],
)
def test_errors(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
