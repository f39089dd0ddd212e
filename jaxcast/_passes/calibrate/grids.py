"""The values that a block's elements can stand for, and the search for the best scale."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.round_to import round_to
from jaxcast._formats.formats import Integer
from jaxcast._formats.scaled import ScaledFormat, element_of, has_power_scales
from jaxcast._scaled.blocks import Blocks, Shape

_CANDIDATES = 16


class Grid(NamedTuple):
    """Float32 arrays. An element stands for (element − zero point) · step."""

    step: Array
    zero_point: Array | None

    def elements(self, format: ScaledFormat, x: Array) -> Array:
        """Those that stand for the nearest values, as float32."""
        steps = jnp.where(self.step == 0, 0, x / self.step)
        shifted = steps if self.zero_point is None else steps + self.zero_point
        return round_to(shifted, format.element)

    def values(self, elements: Array) -> Array:
        return (elements if self.zero_point is None else elements - self.zero_point) * self.step

    def nearest(self, format: ScaledFormat, x: Array) -> Array:
        return self.values(self.elements(format, x))


class Tiling(NamedTuple):
    """Lays an array out as [place in a block, block], so that sums over a block are plain."""

    blocks: Blocks
    shape: Shape

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        counts, sizes = self.blocks.counts(self.shape), self.blocks.block_shape(self.shape)
        return list(zip(counts, sizes, strict=True))

    @property
    def block_size(self) -> int:
        return math.prod(self.blocks.block_shape(self.shape))

    def tiled(self, x: Array) -> Array:
        """Short blocks are padded with zeros."""
        pairs, rank = self._pairs, 2 * len(self.shape)
        x = jnp.pad(x, [(0, a * b - n) for (a, b), n in zip(pairs, self.shape, strict=True)])
        x = x.reshape(sum(pairs, ())).transpose(*range(1, rank, 2), *range(0, rank, 2))
        return x.reshape(self.block_size, -1)

    def spread(self, per_block: Array) -> Array:
        """Gives each element its block's entry."""
        entries = self.blocks.spread(per_block.reshape(self.blocks.counts(self.shape)), self.shape)
        view = jax.eval_shape(self.blocks.view, jax.ShapeDtypeStruct(self.shape, np.float32))
        return jnp.broadcast_to(entries, view.shape).reshape(self.shape)


def _factors(format: ScaledFormat, block_size: int) -> Any:
    """What to multiply the usual scale by. The first is 1, so a tie leaves the scale as it is."""
    element = element_of(format)
    if has_power_scales(format):
        return np.array([1, 2, 0.5], np.float32)
    # With few steps for many values, it pays to clip. A float's steps repeat in every octave.
    lowest = 0.45 if element.bits <= 2 or (element.bits <= 4 and block_size > 128) else 0.78
    highest = 1.15 if isinstance(element, Integer) else 1.85
    return np.array([1, *np.geomspace(lowest, highest, _CANDIDATES - 1)], np.float32)


def _candidates(format: ScaledFormat, block_size: int) -> Any:
    """Rows of a factor, and what to add to the zero point before it is rounded.

    Rounded down or up, a zero point gives the same grid but clips the other end of the block.
    """
    factors = _factors(format, block_size)
    if not format.zero_point:
        return np.stack([factors, np.zeros_like(factors)], 1)
    rows = [(1, 0), *((factor, shift) for factor in factors[1:] for shift in (-0.5, 0.5))]
    return np.array(rows, np.float32)


def best_scales(
    format: ScaledFormat, x: Array, costs: Array, usual: Grid, tensor_scale: Array | None
) -> Grid:
    """For each block, the scale and zero point with the least sum of cost times squared error.

    `x` and `costs` are tiled. The steps of `usual` and of the result leave out the tensor scale.
    """
    element = element_of(format)
    middle, unit = (element.min + element.max) / 2, jnp.abs(x).max()

    def with_factor(best: tuple[Array, Grid], candidate: Array) -> Any:
        factor, shift = candidate
        scale, zero_point = round_to(usual.step * factor, format.scale), usual.zero_point
        if zero_point is not None:  # The middle of the range stays where it is.
            zero_point = round_to(middle + (zero_point - middle) / factor + shift, format.element)
        grid = Grid(scale if tensor_scale is None else scale * tensor_scale, zero_point)
        # In units of the largest weight, because the squares might leave float32's range.
        each = costs * jnp.square((grid.nearest(format, x) - x) * (1 / unit))
        # A CPU takes this sum fifteen times as fast as a product than as a reduction.
        cost = jnp.matmul(jnp.ones(len(x), np.float32), each, precision="highest")
        new = cost, Grid(scale, zero_point)
        return jax.tree.map(lambda a, b: jnp.where(cost < best[0], a, b), new, best), None

    start = jnp.full_like(usual.step, np.inf), usual
    (_, best), _ = lax.scan(with_factor, start, _candidates(format, len(x)))
    return best
