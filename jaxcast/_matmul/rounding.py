"""Rounding a factor of a product, with its blocks along the axes that the product sums over.

Blocks lie as if those axes were flattened into one. But flattening two sharded axes makes XLA
gather the array, so axes are flattened only where a block runs from one into the next.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._cast.round_to import round_to
from jaxcast._formats.formats import FORMATS, format_of, holds
from jaxcast._formats.parser import AnyFormat
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._matmul.operations import Shape
from jaxcast._matmul.packing import packed, unpacked
from jaxcast._matmul.product import FactorAxes, in_order
from jaxcast._scaled.quantize import dequantize, fake_quantize, quantize, with_derivative_of
from jaxcast._scaled.quantized import Quantized, blocks_in

_HADAMARD_SIZE = 16
_SIGNS = np.array([1 if sign == "+" else -1 for sign in "+++-+------+-+--"])
HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4) * _SIGNS / 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounder:
    """One Q of a recipe. A `key` makes it stochastic."""

    format: AnyFormat | None = dataclasses.field(metadata={"static": True})
    scale_rounding: Any = dataclasses.field(metadata={"static": True})
    key: Any = None
    #: From `having_rounded`: the result for one factor, perhaps `packed`. It is given in place of
    #: rounding that factor, whose values are then never read.
    stored: Any = None

    @property
    def options(self) -> dict[str, Any]:
        """Those of `round_to`, or of `quantize` if the format is scaled."""
        options = {} if self.key is None else {"rounding": "stochastic", "key": self.key}
        if isinstance(self.format, ScaledFormat):
            options["scale_rounding"] = self.scale_rounding
        return options

    def values(self, x: Array, axes: FactorAxes) -> Array:
        """The rounded values, in the dtype of `x` and with derivative 1."""
        if self.format is None:
            return x
        if not isinstance(self.format, ScaledFormat):
            if self.stored is None:
                return round_to(x, self.format, **self.options)
            return standing_for(x, astype(unpacked(self.stored), x.dtype))
        view = _BlockView.of(self.format, x.shape, axes)
        if self.stored is not None:
            return standing_for(x, view.leave(dequantize(unpacked(self.stored)), x.shape))
        rounded = fake_quantize(view.enter(x), view.format, axis=view.axis, **self.options)
        return view.leave(rounded, x.shape)

    def quantized(self, x: Array, axes: FactorAxes) -> Quantized:
        """For a scaled format. Its axes may be moved or joined, unless `x` has one of each kind."""
        assert isinstance(self.format, ScaledFormat)
        if self.stored is not None:
            return unpacked(self.stored)
        view = _BlockView.of(self.format, x.shape, axes)
        return quantize(view.enter(x), view.format, axis=view.axis, **self.options)

    def can_store(self, dtype: Any) -> bool:
        """Whether a narrow dtype holds the result for a factor of this dtype, in whole nibbles."""
        is_scaled = isinstance(self.format, ScaledFormat)
        name = self.format.element if isinstance(self.format, ScaledFormat) else self.format
        if name not in FORMATS or (element := FORMATS[name]).bits not in (4, 8, 16):
            return False
        # `round_to` keeps a NaN in every format, and here there is no scale to carry one.
        return is_scaled or (element.has_nan and holds(format_of(dtype), element))

    def having_rounded(self, x: Array, axes: FactorAxes) -> Rounder:
        """A rounder for this factor alone, which holds the result in its narrow format."""
        if not isinstance(self.format, ScaledFormat):
            stored = packed(astype(self.values(x, axes), str(self.format)))
        elif self.scale_can_wait:  # A GPU's product reads these elements as they are.
            stored = self.quantized(x, axes)
        else:
            stored = packed(self.quantized(x, axes))
        return dataclasses.replace(self, stored=stored)

    @property
    def scale_can_wait(self) -> bool:
        """Whether the elements are bytes, and a whole sum shares one scale."""
        format = self.format
        if not isinstance(format, ScaledFormat) or format.zero_point or format.tensor_scale:
            return False
        is_byte = format.element in FORMATS and FORMATS[format.element].bits == 8
        return is_byte and format.block in (None, -1)

    def elements_and_scale(self, x: Array, axes: FactorAxes) -> tuple[Array, Array]:
        """For a scale that can wait. It is float32, and has the rank of `x`."""
        assert isinstance(self.format, ScaledFormat)
        view, q = _BlockView.of(self.format, x.shape, axes), self.quantized(x, axes)
        spanned = range(x.ndim) if self.format.block is None else axes.summed
        shape = tuple(1 if axis in spanned else length for axis, length in enumerate(x.shape))
        return view.leave(q.data, x.shape), view.leave(astype(q.scale, np.float32), shape)

    def parts(self, x: Array, axes: FactorAxes) -> tuple[Array, Array, Array | None]:
        """For a format with blocks: the elements, each one's scale, and any tensor scale."""
        assert isinstance(self.format, ScaledFormat)
        view, q = _BlockView.of(self.format, x.shape, axes), self.quantized(x, axes)
        blocks = blocks_in(q)
        scales = jnp.broadcast_to(blocks.spread(q.scale, q.shape), blocks.view(q.data).shape)
        return view.leave(q.data, x.shape), view.leave(scales, x.shape), q.tensor_scale


def standing_for(original: Array, values: Array) -> Array:
    """`values`, with the derivative of `original`. Nothing reads that, so XLA does not store it."""
    return with_derivative_of(lambda x, _: x, lambda _, y: y)(original, values)


def has_no_direction(format: AnyFormat | None) -> bool:
    """Whether a matrix is rounded alike, whichever of its axes is summed over."""
    if not isinstance(format, ScaledFormat) or format.block is None:
        return True
    return isinstance(format.block, tuple) and format.block[-1] == format.block[-2]


class _BlockView(NamedTuple):
    """A transpose and a reshape, after which `format` and `axis` give the blocks that are meant."""

    order: list[int]
    shape: Shape
    format: ScaledFormat
    axis: int

    @staticmethod
    def of(format: ScaledFormat, shape: Shape, axes: FactorAxes) -> _BlockView:
        if format.block is None:
            return _BlockView(list(range(len(shape))), shape, format, -1)
        sizes = format.block if isinstance(format.block, tuple) else (format.block,)
        if len(sizes) > len(axes):
            raise ValueError(
                "A recipe's blocks have at most three sizes: along the batch, across the sum and "
                f"along the sum. {format} has {len(sizes)}."
            )
        groups = list(zip(axes, (1, 1, *sizes)[-3:], strict=True))
        named = {axis for group in axes for axis in group}
        groups += [((axis,), 1) for axis in range(len(shape)) if axis not in named]
        # This keeps a cotangent's elements in their own order, on which its random bits depend.
        groups = sorted((group for group in groups if group[0]), key=lambda it: min(it[0]))

        lengths, block = [], []
        for group, size in groups:
            own = _flattened([shape[axis] for axis in group], size)
            lengths += own
            block += [-1] * len(own) if size == -1 else [*[1] * (len(own) - 1), size]
        blocked = [axis for axis, size in enumerate(block) if size != 1]
        if not blocked:  # each element is a block, on an axis that even a scalar then has
            lengths, block, blocked = [*lengths, 1], [*block, 1], [len(block)]
        format = dataclasses.replace(format, block=tuple(block[blocked[0] : blocked[-1] + 1]))
        order = [axis for group, _ in groups for axis in group]
        return _BlockView(order, tuple(lengths), format, blocked[-1])

    def enter(self, x: Array) -> Array:
        return jnp.transpose(x, self.order).reshape(self.shape)

    def leave(self, x: Array, shape: Shape) -> Array:
        return in_order(x.reshape([shape[axis] for axis in self.order]), self.order)


def _flattened(lengths: Sequence[int], size: int) -> list[int]:
    """Joins as few of the last axes as it takes for blocks of `size` to lie within the last."""
    start = len(lengths) - 1
    while start > 0 and size > 1 and math.prod(lengths[start:]) % size != 0:
        start -= 1
    return [*lengths[:start], math.prod(lengths[start:])]


def hadamard_mixed(x: Array, summed: Sequence[int], separate_sums: int = 1) -> Array:
    """The Hadamard transform of each 16 places along the summed axes, which cancels in the sum.

    The result is float32. Where zeros must be added, the first of those axes holds all the places,
    and the others have length 1. Each of the `separate_sums` on one axis is padded by itself.
    """
    # XLA merges dots that share an operand, and would keep every layer's cotangent for that one.
    x, matrix = lax.optimization_barrier((x, HADAMARD.T.astype(np.float32)))
    ends = range(x.ndim - len(summed), x.ndim)
    x = jnp.moveaxis(astype(x, np.float32), summed, ends)
    others, lengths = x.shape[: ends.start], x.shape[ends.start :]
    if separate_sums > 1:
        *outer, length = separate_sums, lengths[0] // separate_sums
    else:
        *outer, length = _flattened(lengths, _HADAMARD_SIZE)
    padding = -length % _HADAMARD_SIZE
    rows = x.reshape(*others, *outer, length)
    padded = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, padding)])
    groups = padded.reshape(*others, *outer, (length + padding) // _HADAMARD_SIZE, _HADAMARD_SIZE)
    mixed = jnp.matmul(groups, lax.stop_gradient(matrix), precision="highest")
    if padding != 0:
        lengths = (separate_sums * (length + padding), *[1] * (len(summed) - 1))
    return jnp.moveaxis(mixed.reshape(*others, *lengths), ends, summed)
