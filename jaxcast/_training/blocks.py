"""Scaled casts of a state's leaf that never split its axes into blocks.

`quantize` reshapes an axis into [blocks, elements of a block]. Between an optimizer's elementwise
operations that does two kinds of harm. XLA's GPU compiler ends a kernel at the reshape, and stores
the float32 values there. And where a block straddles two shards, the whole array is gathered. So
here each element is given a copy of its block's scale, which XLA never stores.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast import two_bits
from jaxcast._cast.astype import astype
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._scaled.blocks import Blocks, blocks_of, scale_shape
from jaxcast._scaled.quantize import on_auto_axes
from jaxcast._scaled.request import ScaledRequest
from jaxcast._scaled.scales import Scales, choose
from jaxcast._xla.bitcasts import bitcast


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

    def spread(per_block: Array) -> Array:
        return on_auto_axes(repeated, x, scale_shape(single, -1, x.shape))(per_block)[0]

    return single, {
        name: part if name == "tensor_scale" else two_bits.moved(spread, part)
        for name, part in scales.items()
    }


@functools.partial(jax.jit, static_argnums=1)
def unsaturated_scales(x: Array, format: ScaledFormat) -> dict[str, Array]:
    """The scales of `quantize(x, format, scale_rounding="up")`, by their names."""
    shapes = ScaledRequest(format, -1, "stochastic", "up").part_shapes(x.shape)
    may_straddle = _may_straddle_shards(x, format)

    def chosen(x: Array) -> list[Any]:
        if may_straddle:  # A block's scales depend on its two ends alone.
            x, blocks = _ends_of_blocks(x, format), Blocks((2,))
        else:
            blocks = blocks_of(format, -1, x.ndim)
        scales = zip(choose(format, blocks, x, "up", Scales()), shapes, strict=True)
        return [None if part is None else part.reshape(shape) for part, shape in scales]

    parts = on_auto_axes(chosen, x, *shapes)(lax.stop_gradient(x))
    return {name: part for name, part in Scales(*parts)._asdict().items() if part is not None}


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
        codes = bitcast(astype(x, np.float32), dtype)
        start = np.float32(zero).view(dtype)
        codes = lax.reduce_window(codes, start, lax.max, window, window, padding)
        return bitcast(codes.max(whole_axes, keepdims=True), np.float32)

    # As signed integers, positive floats have the largest codes. As unsigned ones, negatives do.
    return jnp.stack([furthest("int32", 0.0), furthest("uint32", -0.0)], axis=-1)


def _may_straddle_shards(x: Array, format: ScaledFormat) -> bool:
    """Only an explicit mesh tells how an axis is split. Otherwise any devices may split it."""
    sharding = jax.typeof(x).sharding
    mesh = sharding.mesh
    for axis, size in _cut_axes(format).items():
        if not isinstance(x.shape[axis], int):
            continue  # A symbolic length, under jax.export, has no windows of a known count.
        devices = jax.device_count()
        if not mesh.empty:
            names = [*jax.tree.leaves(sharding.spec[axis]), *mesh.auto_axes]
            devices = math.prod(mesh.shape[name] for name in names)
        shards = math.gcd(x.shape[axis], devices)
        if shards > 1 and x.shape[axis] % (shards * size):
            return True
    return False
