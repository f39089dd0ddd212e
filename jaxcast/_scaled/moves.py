"""Transposing, reshaping and slicing a `Quantized` without dequantizing it.

Each function gives the `Quantized` of the moved values, or None where its blocks would not stay
whole. The result keeps the format if it can. Otherwise it has the same one with another `block`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast import two_bits
from jaxcast._cast.scope import own_code
from jaxcast._formats.parser import parse_scaled
from jaxcast._scaled.blocks import Shape, at_rank, blocks_of, shard_count
from jaxcast._scaled.quantized import Quantized, blocks_in


@own_code
def transposed(q: Quantized, permutation: Sequence[int]) -> Quantized | None:
    """As `lax.transpose`."""
    if not _is_movable(q):
        return None
    tensor_scale = q.tensor_scale
    if tensor_scale is not None and (batch_rank := tensor_scale.ndim):
        # A batch of tensor scales must lie along the leading axes, wherever its own axes go.
        rank = 1 + max(map(list(permutation).index, range(batch_rank)))
        moved = lax.transpose(at_rank(tensor_scale, q.ndim), permutation)
        leading = tuple(q.shape[axis] for axis in permutation[:rank])
        tensor_scale = jnp.broadcast_to(moved.reshape(moved.shape[:rank]), leading)
    block = _block_shape(q)
    return _rebuilt(
        q,
        lax.transpose(q.data, permutation),
        tuple(block[axis] for axis in permutation),
        lambda per_block: lax.transpose(per_block, permutation),
        tensor_scale,
    )


@own_code
def reshaped(q: Quantized, shape: Sequence[int]) -> Quantized | None:
    """As `lax.reshape`. It also adds and drops axes of size 1."""
    shape = tuple(shape)
    if not _is_movable(q) or (block := _reshaped_block(q.shape, _block_shape(q), shape)) is None:
        return None
    tensor_scale = q.tensor_scale
    if tensor_scale is not None and tensor_scale.ndim:
        prefixes = (shape[:rank] for rank in range(len(shape) + 1))
        leading = next(it for it in prefixes if math.prod(it) % tensor_scale.size == 0)
        repeats = math.prod(leading) // tensor_scale.size
        tensor_scale = jnp.repeat(tensor_scale.ravel(), repeats).reshape(leading)
    counts = tuple(-(-length // size) for length, size in zip(shape, block, strict=True))
    data = two_bits.moved(lambda x: lax.reshape(x, shape), q.data)

    def move(per_block: Array) -> Array:
        return lax.reshape(_splittable(per_block, data, counts), counts)

    return _rebuilt(q, data, block, move, tensor_scale)


@own_code
def sliced(
    q: Quantized, starts: Sequence[int], limits: Sequence[int], strides: Sequence[int] | None = None
) -> Quantized | None:
    """As `lax.slice`. On a blocked axis it starts where a block does, or stays within one."""
    strides = strides or (1,) * q.ndim
    if not _is_movable(q):
        return None
    block, of_blocks = [], []
    for size, start, limit, stride in zip(_block_shape(q), starts, limits, strides, strict=True):
        if not (places := range(start, limit, stride)):
            return None
        first, last = places[0] // size, places[-1] // size
        if size > 1 and first != last and (start % size or stride != 1):
            return None
        block.append(min(size, len(places)))
        of_blocks.append((first, last + 1, stride))
    tensor_scale = q.tensor_scale
    if tensor_scale is not None and (rank := tensor_scale.ndim):
        tensor_scale = lax.slice(tensor_scale, starts[:rank], limits[:rank], strides[:rank])
    bounds = [[axis[i] for axis in of_blocks] for i in range(3)]
    data = two_bits.moved(lambda x: lax.slice(x, starts, limits, strides), q.data)
    counts = tuple(len(range(*axis)) for axis in of_blocks)

    def move(per_block: Array) -> Array:
        return lax.slice(_splittable(per_block, data, counts), *bounds)

    return _rebuilt(q, data, tuple(block), move, tensor_scale)


def indexable_rank(q: Quantized) -> int:
    """How many leading axes `q[index]` takes."""
    block = parse_scaled(q.format).block
    return q.ndim if block is None else q.ndim + q.axis + 1 - int(np.size(block))


def unravelled(flat: Array, lengths: Shape) -> list[Array]:
    """An int32 index for each axis. To merge the axes instead would move them, if one is split."""
    index: list[Array] = []
    for length in reversed(lengths[1:]):
        index.insert(0, flat % length)
        flat = flat // length
    return [flat, *index]


def _splittable(per_block: Array, data: Array, counts: Shape) -> Array:
    """On an explicit mesh, replicates scales over the mesh axes that cannot split `counts` of them.

    `data` has been moved already. JAX would refuse the same move of its scales.
    """
    sharding, moved = jax.typeof(per_block).sharding, jax.typeof(data).sharding
    by_axis = zip(counts, moved.spec.partitions, strict=False)
    uneven = jax.tree.leaves([it for count, it in by_axis if count % shard_count(moved.mesh, it)])
    if not uneven or not sharding.mesh.explicit_axes:
        return per_block
    kept = [None if set(jax.tree.leaves(it)) & set(uneven) else it for it in sharding.spec]
    return jax.sharding.reshard(per_block, sharding.update(spec=jax.P(*kept)))


def _is_movable(q: Quantized) -> bool:
    """An empty array has no blocks to follow, and those of a symbolic shape are not known."""
    return all(isinstance(length, int) and length > 0 for length in q.shape)


def _block_shape(q: Quantized) -> Shape:
    return blocks_in(q).block_shape(q.shape)


def _reshaped_block(old: Shape, block: Shape, new: Shape) -> Shape | None:
    """The shape of the same blocks, in an array of shape `new`."""
    result = [1] * len(new)
    for old_axes, new_axes in regrouped(old, new):
        # Axes that are merged or split must hold each block as one run of elements.
        run = math.prod(block[axis] for axis in old_axes)
        if _run_as_block(run, [old[axis] for axis in old_axes]) != [block[i] for i in old_axes]:
            return None
        sizes = _run_as_block(run, [new[axis] for axis in new_axes])
        if sizes is None:
            return None
        for axis, size in zip(new_axes, sizes, strict=True):
            result[axis] = size
    return tuple(result)


def regrouped(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest groups of old and of new axes that hold the same elements, but for size 1."""
    old_axes = iter(axis for axis, length in enumerate(old) if length != 1)
    new_axes = iter(axis for axis, length in enumerate(new) if length != 1)
    for first in old_axes:
        before, after = [first], [next(new_axes)]
        while excess := math.prod(old[i] for i in before) - math.prod(new[i] for i in after):
            if excess > 0:
                after.append(next(new_axes))
            else:
                before.append(next(old_axes))
        yield before, after


def _run_as_block(run: int, lengths: list[int]) -> list[int] | None:
    """The block that is `run` consecutive elements of an array with these lengths, if one is."""
    sizes: list[int] = []
    for length in reversed(lengths[1:]):
        if run % length and length % run:
            return None
        sizes.insert(0, min(run, length))
        run //= sizes[0]
    return [run, *sizes]  # Only along the first axis may the last block be short.


def _rebuilt(
    q: Quantized, data: Array, block: Shape, move: Callable[[Array], Array], tensor_scale: Any
) -> Quantized | None:
    """`q` with new `data` in blocks of shape `block`. `move` rearranges a per-block array."""
    format, shape, rank = parse_scaled(q.format), data.shape, data.ndim
    parts = {"scale": q.scale, "zero_point": q.zero_point}
    blocked = [axis for axis in range(rank) if block[axis] > 1]
    first = blocked[0] if blocked else rank
    if np.ndim(tensor_scale) > first:
        return None

    def moved(part_rank: int) -> dict[str, Any]:
        arrays = {
            name: two_bits.moved(move, at_rank(it, q.ndim))
            for name, it in parts.items()
            if it is not None
        }
        return {name: it.reshape(it.shape[:part_rank]) for name, it in arrays.items()}

    if format.block is None and not q.scale.ndim:
        return dataclasses.replace(q, data=data, tensor_scale=tensor_scale)
    if block[first:] == shape[first:] and (format.block is None or not rank):
        format = dataclasses.replace(format, block=None)
        return dataclasses.replace(
            q, data=data, format=format, tensor_scale=tensor_scale, **moved(first)
        )

    # The format's own block comes first, then the least one that has this shape.
    sizes = [-1 if 1 < size == length else size for size, length in zip(block, shape, strict=True)]
    last = blocked[-1] if blocked else rank - 1
    least = dataclasses.replace(format, block=tuple(sizes[min(first, last) : last + 1]))
    candidates = [(format, axis) for axis in (q.axis, *range(-1, -rank - 1, -1))]
    for format, axis in (*candidates, (least, last - rank)):
        blocks = blocks_of(format, axis, rank)
        fits = format.block is not None and len(blocks.sizes) <= rank - np.ndim(tensor_scale)
        if fits and blocks.block_shape(shape) == block:
            return dataclasses.replace(
                q, data=data, format=format, axis=axis, tensor_scale=tensor_scale, **moved(rank)
            )
    return None
