"""Where the blocks of an array lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._bits.reductions import fold
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._xla import scheduling
from jaxcast._xla.partitioning import by_partitioning

Shape = tuple[int, ...]

#: The longest reduction that XLA fuses with its operand by itself.
_FUSED = 32


class Blocks(NamedTuple):
    """A block's size on each of the last axes, with -1 for all of one.

    Axes before those are not blocked, so the same `Blocks` serve a batch of arrays. A per-block
    array has the rank of the elements.
    """

    sizes: tuple[int, ...]

    def _axes(self, shape: Shape) -> list[tuple[int, int]]:
        """The length of each axis, and the block size on it."""
        return list(zip(shape, (*[1] * (len(shape) - len(self.sizes)), *self.sizes), strict=True))

    def counts(self, shape: Shape) -> Shape:
        return tuple(1 if size < 0 else (n + size - 1) // size for n, size in self._axes(shape))

    def block_shape(self, shape: Shape) -> Shape:
        """The shape of a full block, in an array of `shape`."""
        return tuple(n if size < 0 else min(n, size) for n, size in self._axes(shape))

    def spec_of_scales(self, shape: Shape, spec: Any, mesh: Any) -> tuple[Any, ...]:
        """The elements' `spec` on each axis where every shard holds whole blocks; else None."""
        names_by_axis = (*spec, *[None] * (len(shape) - len(spec)))
        result = []
        for (n, size), names in zip(self._axes(shape), names_by_axis, strict=True):
            shards = shard_count(mesh, names)
            result.append(names if shards == 1 or (size > 0 and n % (shards * size) == 0) else None)
        return tuple(result)

    def view(self, x: Array) -> Array:
        """The elements in the same order, with each axis that its blocks divide split in two."""
        parts = ([n // size, size] if _splits(n, size) else [n] for n, size in self._axes(x.shape))
        return x.reshape(_joined(parts))

    def spread(self, per_block: Array, shape: Shape) -> Array:
        """Gives each block's entry to its elements: an array that broadcasts to their `view`."""
        per_block, parts = jnp.broadcast_to(per_block, self.counts(shape)), []
        for axis, (n, size) in enumerate(self._axes(shape)):
            if size > 1 and not _splits(n, size):
                per_block = lax.slice_in_dim(jnp.repeat(per_block, size, axis), 0, n, axis=axis)
            count = per_block.shape[axis]
            parts.append([count, 1] if _splits(n, size) else [count])
        return per_block.reshape(_joined(parts))

    def repeated(self, per_block: Array, shape: Shape) -> Array:
        """As `spread`, but the result broadcasts to the elements' own shape.

        So they need no `view`, which would gather them if a block straddled two shards.
        """
        for axis, (n, size) in enumerate(self._axes(shape)):
            if size > 1 and per_block.shape[axis] not in (1, n):
                before, (count, *after) = per_block.shape[:axis], per_block.shape[axis:]
                runs = lax.expand_dims(per_block, [axis + 1])
                runs = jnp.broadcast_to(runs, (*before, count, size, *after))
                runs = runs.reshape(*before, count * size, *after)
                per_block = lax.slice_in_dim(runs, 0, n, axis=axis)
        return per_block

    def largest(self, *arrays: Array) -> list[Array]:
        """The maximum over each block, of arrays of unsigned integers."""
        shape, zero = arrays[0].shape, arrays[0].dtype.type(0)
        counts, axes = self.counts(shape), self._axes(shape)
        inner = [n if size < 0 else size for n, size in axes]
        padding = [(0, c * m - n, 0) for c, m, n in zip(counts, inner, shape, strict=True)]
        pairs = _joined(zip(counts, inner, strict=True))
        padded = [lax.pad(array, zero, padding).reshape(pairs) for array in arrays]
        reduce = largest_across_shards if -1 in self.sizes else largest
        return reduce(padded, range(1, len(pairs), 2))


def largest(arrays: list[Array], axes: Sequence[int]) -> list[Array]:
    """The maximum over `axes` of each array of unsigned integers, storing none of them whole."""
    shape, zeros = arrays[0].shape, [array.dtype.type(0) for array in arrays]
    if all(isinstance(shape[axis], int) and shape[axis] <= _FUSED for axis in axes):
        return [array.max(tuple(axes), initial=0) for array in arrays]

    def folded(*arrays: Array) -> list[Array]:
        return fold(lambda *xs: xs, lambda a, b: list(map(lax.max, a, b)), zeros, arrays, axes)

    if (long_axis := _long_column_axis(shape, axes)) is None:
        return folded(*arrays)

    def by_bands(*arrays: Array) -> list[Array]:
        """A CPU would fold down one column at a time, which is many times slower."""
        return [_band_maxima(array, long_axis).max(tuple(axes), initial=0) for array in arrays]

    return lax.platform_dependent(*arrays, cpu=by_bands, default=folded)


def largest_across_shards(arrays: list[Array], axes: Sequence[int]) -> list[Array]:
    """`largest`, over axes that may be sharded.

    XLA gathers the shards' results of a fold, where a plain maximum needs only an all-reduce.
    """
    return [
        by_partitioning(whole=folded, split=array.max(tuple(axes), initial=0))
        for array, folded in zip(arrays, largest(arrays, axes), strict=True)
    ]


def _long_column_axis(shape: Shape, axes: Sequence[int]) -> int | None:
    """The first long axis of a reduction that does not run along the elements' order in memory."""
    long = [axis for axis in axes if isinstance(shape[axis], int) and shape[axis] > _FUSED]
    if not long:
        return None
    innermost = max(axis for axis, length in enumerate(shape) if length != 1)
    return None if innermost in axes else long[0]


def _band_maxima(x: Array, axis: int) -> Array:
    """The maximum of each `_FUSED` places along an axis, and of the last ones if some are over."""
    count, over = divmod(x.shape[axis], _FUSED)
    whole = lax.slice_in_dim(x, 0, count * _FUSED, axis=axis)
    bands = whole.reshape(*x.shape[:axis], count, _FUSED, *x.shape[axis + 1 :]).max(axis + 1)
    if over:
        rest = lax.slice_in_dim(x, -over, None, axis=axis).max(axis, keepdims=True)
        bands = jnp.concatenate([bands, rest], axis)
    return scheduling.stored(bands)


def shard_count(mesh: Any, names: Any) -> int:
    """Into how many shards one entry of a `PartitionSpec` splits its axis."""
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))


def _splits(length: int, size: int) -> bool:
    return size > 1 and length % size == 0


def _joined(parts: Any) -> Shape:
    return tuple(length for part in parts for length in part)


def axis_from_end(axis: Any, shape: Shape, format: ScaledFormat) -> int:
    """Checks an axis. Counted from the end, it stays right when `vmap` or `scan` adds one."""
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"axis must be one static integer, such as -1, not {axis!r}.")
    if format.block is None:
        return -1
    rank = len(shape)
    if not -rank <= axis < rank:
        cure = f"Choose one from {-rank} to {rank - 1}" if rank else "Reshape it to shape (1,)"
        raise ValueError(f"An array of shape {shape} has no axis {axis} to make blocks on. {cure}.")
    if int(axis) % rank + 1 < np.size(format.block):
        raise ValueError(
            f"Blocks of {format.block} need {np.size(format.block)} axes that end at axis {axis}, "
            f"but the shape is {shape}. Choose a later axis, or a block of fewer sizes."
        )
    return int(axis) % rank - rank


def blocks_of(format: ScaledFormat, axis: int, rank: int) -> Blocks:
    """`axis` is counted from the end, and `rank` leaves out any batch axes."""
    if format.block is None:
        return Blocks((-1,) * rank)
    sizes = format.block if isinstance(format.block, tuple) else (format.block,)
    return Blocks((*sizes, *[1] * (-1 - axis)))


def scale_shape(format: ScaledFormat, axis: int, shape: Shape) -> Shape:
    return () if format.block is None else blocks_of(format, axis, len(shape)).counts(shape)


def at_rank(array: Any, rank: int) -> Array:
    """Gives a scalar, or a batch of them, trailing axes of size 1."""
    return jnp.reshape(array, (*np.shape(array), *[1] * (rank - np.ndim(array))))
