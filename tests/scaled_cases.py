"""Common scaled formats, and the check of a scaled cast against the model."""

import dataclasses

import jax
import numpy as np
import scaled_model as model
from helpers import (
    assert_same,
)

from jaxcast import (
    Quantized,
    ScaledFormat,
    dequantize,
    fake_quantize,
    quantize,
    reference,
)
from jaxcast._formats.parser import parse_format

f32, E4M3, E8M0 = np.float32, "float8_e4m3fn", "float8_e8m0fnu"
ROWS, AFFINE = ScaledFormat("int8", -1), ScaledFormat("uint4", 8, zero_point=True)
COMMON = [ROWS, AFFINE, ScaledFormat(E4M3), ScaledFormat(E4M3, (4, 8), scale="bfloat16")]


def check(x, format, axis=-1, scale_rounding=None, given=None, **modes):
    parts = given or model.scales(x, format, axis, scale_rounding)
    data = model.elements(x, format, axis, parts, given=bool(given), **modes)
    options = {"axis": axis, "scale_rounding": scale_rounding, **modes}
    options |= dict(zip(["scale", "tensor_scale", "zero_point"], given or [], strict=False))
    q = quantize(x, format, **options)
    jax.tree.map(assert_same, (q.scale, q.tensor_scale, q.zero_point), tuple(parts))
    assert_same(q.data, data, x)
    want = model.values(data, format, axis, parts, x.dtype)
    assert_same(dequantize(q), want, x)
    assert_same(fake_quantize(x, format, **options), want, x)
    return q


def values_on_host(q):
    """What `dequantize` should give, from the model. Building it anew checks the parts' shapes."""
    q = jax.device_get(dataclasses.replace(q))
    format, shape = parse_format(q.format), q.shape

    def each(part, is_per_block):
        if is_per_block and format.block is not None:
            return model.spread(part, format, shape, q.axis)
        return np.reshape(part, part.shape + (1,) * (len(shape) - part.ndim)).astype(float)

    values = q.data.astype(float)
    if format.zero_point:
        values = values - each(q.zero_point, True)
    values = values * each(q.scale, True)  # float64 holds these products exactly
    if format.tensor_scale:
        values = values * each(q.tensor_scale, False)
    return reference.astype(values, q.dtype, overflow="saturate")


def drawn(format, shape, axis=-1, batched=False):
    """A `Quantized` of random parts on the host. Each array of a batch has its own scalars."""
    format, rng = parse_format(format), np.random.default_rng(0)
    scalar = shape[:1] if batched else ()
    counts = scalar if format.block is None else model.windows(format, shape, axis)[0]

    def part(shape, dtype, low, high):
        return reference.astype(rng.uniform(low, high, shape), dtype)

    element = format.element, *model.limits(format.element)
    return Quantized(
        part(shape, *element),
        part(counts, format.scale, 1, 100),
        part(scalar, f32, 1, 100) if format.tensor_scale else None,
        zero_point=part(counts, *element) if format.zero_point else None,
        format=format,
        axis=axis,
        dtype=f32,
    )
