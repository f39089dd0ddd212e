"""One device's shard of frozen weights, as `Frozen` weights in their own right."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._bits import lanes
from jaxcast._formats.formats import FORMATS, format_of
from jaxcast._formats.parser import parse_scaled
from jaxcast._matmul.factors import Frozen
from jaxcast._scaled.quantized import Quantized, blocks_in
from jaxcast._xla.shards import Labels, Split


def movable(q: Quantized) -> Quantized:
    """With codes for its scales. To move those as floats, XLA would flush the least to zero."""
    return _with_scale(q, lanes.load(q.scale, format_of(q.scale.dtype)))


def _with_scale(q: Quantized, scale: Array) -> Quantized:
    (data, _, *others), structure = jax.tree.flatten(q)
    return jax.tree.unflatten(structure, [data, scale, *others])


def labels_of_parts(q: Quantized, labels: Labels) -> list[Labels]:
    """Those of each leaf. A part follows the elements where each shard holds whole blocks."""
    axes = zip(labels, q.shape, blocks_in(q).block_shape(q.shape), strict=True)
    followed = tuple(None if length % block else label for label, length, block in axes)
    return [labels, *(followed[: part.ndim] for part in jax.tree.leaves(q)[1:])]


def own_weights(shards: Frozen, splits: Sequence[Split]) -> tuple[Frozen, Array | None]:
    """This device's weights, and which entries of `layer` it holds, if others hold some.

    The stack is a shard of one that is `movable`, and `splits` are those of its axes.
    """
    q = shards.stack
    q = _with_scale(q, lanes.store(q.scale, FORMATS[str(parse_scaled(q.format).scale)]))
    frozen, is_here = dataclasses.replace(shards, stack=q), None
    if frozen.layer is not None and any(split.shards > 1 for split in splits[: frozen.indexed]):
        layer, is_here = _own_entries(frozen.layer, q.shape[: frozen.indexed], splits)
        frozen = dataclasses.replace(frozen, layer=layer)

    shape = tuple(length * split.shards for length, split in zip(q.shape, splits, strict=True))
    axes = list(map(_AxisOfShard, splits, q.shape, blocks_in(q).block_shape(shape)))
    if not any(axis.is_straddled for axis in axes):
        return frozen, is_here
    scales = math.prod(-(-axis.length // axis.own_block) for axis in axes)
    if scales > math.prod(frozen.shape):
        # To copy the entries that are picked costs less than to make scales for the whole stack.
        frozen = Frozen(frozen.weights(), roundings=frozen.roundings)
    return dataclasses.replace(frozen, stack=_in_own_blocks(frozen.stack, axes)), is_here


class _AxisOfShard(NamedTuple):
    split: Split
    length: int
    block: int

    @property
    def is_straddled(self) -> bool:
        """Whether blocks lie across shards. Every device then has the scales of them all."""
        has_several_blocks = self.block < self.length * self.split.shards
        return self.split.shards > 1 and has_several_blocks and self.length % self.block != 0

    @property
    def own_block(self) -> int:
        """The largest size whose blocks each lie within one stored block, and within one shard."""
        return math.gcd(self.block, self.length) if self.is_straddled else self.block

    def own_part(self, part: Array, axis: int) -> Array:
        """An entry for each of this shard's own blocks."""
        offsets = np.arange(0, self.length, self.own_block, dtype=np.int32)
        starts = self.split.start(self.length) + offsets
        blocks, format = lax.div(starts, np.int32(self.block)), format_of(part.dtype)
        return lanes.store(jnp.take(lanes.load(part, format), blocks, axis, mode="clip"), format)


def _in_own_blocks(q: Quantized, axes: Sequence[_AxisOfShard]) -> Quantized:
    """Axes are counted from the end, since `q` may be entries of the stack."""
    format, sizes = parse_scaled(q.format), list(blocks_in(q).sizes)
    parts: dict[str, Any] = {"scale": q.scale}
    if format.zero_point:
        parts["zero_point"] = q.zero_point
    for axis in range(-len(sizes), 0):
        if axes[axis].is_straddled:
            sizes[axis] = axes[axis].own_block
            parts = {name: axes[axis].own_part(part, axis) for name, part in parts.items()}
    blocked = len(sizes) + q.axis + 1  # `sizes` ends with a 1 for each axis after `q.axis`.
    format = dataclasses.replace(format, block=tuple(sizes[:blocked]))
    return dataclasses.replace(q, format=format, **parts)


def _own_entries(
    layer: Array, lengths: Sequence[int], splits: Sequence[Split]
) -> tuple[Array, Array]:
    """An index into this shard of a stack, and where it is right. Elsewhere it picks any entry."""
    own, is_here, stride = jnp.zeros_like(layer), jnp.ones_like(layer, bool), 1
    for length, split in reversed(list(zip(lengths, splits, strict=False))):
        layer, place = jnp.divmod(layer, length * split.shards)
        place -= split.start(length)
        is_here &= (place >= 0) & (place < length)
        own += jnp.clip(place, 0, length - 1) * stride
        stride *= length
    return own, is_here
