"""Scaled casts of a state's leaf that never split its axes into blocks.

`quantize` reshapes an axis into [blocks, elements of a block]. Between an optimizer's elementwise
operations that does two kinds of harm. XLA's GPU compiler ends a kernel at the reshape, and stores
the float32 values there. And where a block straddles two shards, the whole array is gathered. So
here each element is given a copy of its block's scale, which XLA never stores.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._scaled.blocks import scale_shape
from jaxcast._scaled.quantize import on_auto_axes, quantize
from jaxcast._scaled.quantized import Quantized


def _block_of(format: ScaledFormat) -> tuple[int, ...]:
    """The block's size on each of the last axes. A scale for the whole array has none."""
    if format.block is None:
        return ()
    return format.block if isinstance(format.block, tuple) else (format.block,)


def _cut_axes(format: ScaledFormat) -> dict[int, int]:
    """The axes that are cut into blocks of several elements, counted from the end, with sizes."""
    sizes = _block_of(format)
    return {axis: size for axis, size in enumerate(sizes, -len(sizes)) if size > 1}


def per_element(
    format: ScaledFormat, scales: dict[str, Array], x: Array
) -> tuple[ScaledFormat, dict[str, Any]]:
    """A format with blocks of one element, and scales under which it casts `x` as `format` does."""
    sizes = _cut_axes(format)
    if not sizes:
        return format, scales

    def repeated(per_block: Array) -> list[Array]:
        for axis, size in sizes.items():
            per_block = jnp.repeat(per_block, size, axis)
            per_block = lax.slice_in_dim(per_block, 0, x.shape[axis], axis=axis)
        return [per_block]

    single = dataclasses.replace(format, block=tuple(min(size, 1) for size in _block_of(format)))
    spread = on_auto_axes(repeated, x, scale_shape(single, -1, x.shape))
    return single, {
        name: part if name == "tensor_scale" else spread(part)[0] for name, part in scales.items()
    }


def unsaturated_scales(x: Array, format: ScaledFormat) -> dict[str, Array]:
    """The scales of `quantize(x, format, scale_rounding="up")`, by their names."""
    if not _may_straddle_shards(x, format):
        return _scales_of(quantize(x, format, scale_rounding="up"))
    counts = scale_shape(format, -1, x.shape)
    (ends,) = on_auto_axes(lambda x: [_ends_of_blocks(x, format)], x, (*counts, 2))(x)
    # A block's scales depend on its two ends alone.
    scales = _scales_of(quantize(ends, dataclasses.replace(format, block=2), scale_rounding="up"))
    return {name: part if name == "tensor_scale" else part[..., 0] for name, part in scales.items()}


def _scales_of(q: Quantized) -> dict[str, Array]:
    parts = {"scale": q.scale, "tensor_scale": q.tensor_scale, "zero_point": q.zero_point}
    return {name: part for name, part in parts.items() if part is not None}


def _ends_of_blocks(x: Array, format: ScaledFormat) -> Array:
    """Each block's furthest value above zero and below it, along a new last axis.

    XLA splits a reduction over windows among shards by passing on just the blocks that straddle.
    """
    sizes = [1] * (x.ndim - len(_block_of(format))) + list(_block_of(format))
    whole_axes = tuple(axis for axis, size in enumerate(sizes) if size == -1)
    window = [max(size, 1) for size in sizes]
    padding = [(0, -length % size) for length, size in zip(x.shape, window, strict=True)]

    def furthest(dtype: str, zero: float) -> Array:
        # Codes are compared, since a comparison of floats would not see subnormals on the CPU.
        codes = lax.bitcast_convert_type(astype(x, np.float32), dtype)
        start = np.float32(zero).view(dtype)
        codes = lax.reduce_window(codes, start, lax.max, window, window, padding)
        return lax.bitcast_convert_type(codes.max(whole_axes, keepdims=True), np.float32)

    # As signed integers, positive floats have the largest codes. As unsigned ones, negatives do.
    return jnp.stack([furthest("int32", 0.0), furthest("uint32", -0.0)], axis=-1)


def _may_straddle_shards(x: Array, format: ScaledFormat) -> bool:
    """Only an explicit mesh tells how an axis is split. Otherwise any devices may split it."""
    sharding = jax.typeof(x).sharding
    mesh = sharding.mesh
    for axis, size in _cut_axes(format).items():
        devices = jax.device_count()
        if not mesh.empty:
            names = [*jax.tree.leaves(sharding.spec[axis]), *mesh.auto_axes]
            devices = math.prod(mesh.shape[name] for name in names)
        shards = math.gcd(x.shape[axis], devices)
        if shards > 1 and x.shape[axis] % (shards * size):
            return True
    return False
