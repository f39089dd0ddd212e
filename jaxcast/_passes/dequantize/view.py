"""A `Quantized` in place of one of a program's arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._formats.formats import BFLOAT16, format_of, holds
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import element_of, has_power_scales
from jaxcast._interp.rewriter.passes import Carried
from jaxcast._jax import jaxprs
from jaxcast._scaled import moves
from jaxcast._scaled.quantize import dequantize
from jaxcast._scaled.quantized import Quantized, blocks_in


def indexable_rank(q: Quantized) -> int:
    """How many leading axes `q[index]` takes."""
    block = parse_scaled(q.format).block
    return q.ndim if block is None else q.ndim + q.axis + 1 - int(np.size(block))


def entries(q: Quantized, index: Sequence[Array]) -> Quantized:
    """`q[index]`, for an index that may change from one iteration of a loop to the next."""
    # To index narrow data XLA widens it, and would do that to all of it, before the loop.
    q, index = lax.optimization_barrier((q, index))
    return q[tuple(index)]


def _static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View(Carried):
    """A view of `whole`. XLA copies 4-bit data slowly, so a product reads through the view."""

    whole: Quantized
    #: If this is not None, the view is of `whole[index]`.
    index: Array | None
    #: For each axis of the view, the axis that it shows, or None for a new one of size 1.
    axes: tuple[int | None, ...] = _static()
    #: The dtypes that it has been cast to, in order.
    casts: tuple[np.dtype[Any], ...] = _static(default=())
    #: Whether it holds rows of an embedding, which a product takes as its activations.
    is_lookup: bool = _static(default=False)

    @staticmethod
    def of(q: Quantized) -> View:
        return View(q, None, tuple(range(q.ndim)))

    @property
    def shown_shape(self) -> tuple[int, ...]:
        """The shape of what the view shows, before its axes are rearranged."""
        return self.whole.shape if self.index is None else self.whole.shape[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else self.shown_shape[axis] for axis in self.axes)

    def transposed(self, permutation: Sequence[int]) -> View:
        return dataclasses.replace(self, axes=tuple(self.axes[i] for i in permutation))

    def roundings(self, result_dtype: Any) -> tuple[np.dtype[Any], ...]:
        """The dtypes that a product must round the exact values to, for a result of this dtype."""
        q, dtypes = self.whole, [self.whole.dtype]
        for dtype in self.casts:
            if not holds(format_of(dtype), format_of(dtypes[-1])):
                dtypes.append(dtype)
        # Rounding to the weights' own dtype is no more than the rounding of sums of that dtype.
        is_negligible = len(dtypes) == 1 and holds(format_of(q.dtype), format_of(result_dtype))
        # bfloat16 holds an MX format's values.
        format = parse_scaled(q.format)
        is_short = has_power_scales(format) and element_of(format).precision <= BFLOAT16.precision
        is_exact = is_short and all(holds(format_of(dtype), BFLOAT16) for dtype in dtypes)
        return () if is_negligible or is_exact else tuple(dtypes)

    def holding(self, q: Quantized | None) -> View | None:
        """The same casts, of other data."""
        if q is None:
            return None
        return dataclasses.replace(View.of(q), casts=self.casts, is_lookup=self.is_lookup)

    def _shown(self) -> tuple[Quantized, list[int]]:
        """What the view shows, and the order of its axes. Those that are not shown have size 1."""
        q = self.whole if self.index is None else entries(self.whole, [self.index])
        order = [axis for axis in self.axes if axis is not None]
        return q, order + [axis for axis in range(q.ndim) if axis not in order]

    def copied(self) -> Quantized | None:
        """A `Quantized` of the view's own shape, if its blocks allow one."""
        q, order = self._shown()
        moved = q if order == sorted(order) else moves.transposed(q, order)
        if moved is None or moved.shape == self.shape:
            return moved
        return moves.reshaped(moved, self.shape)

    def array(self) -> Array:
        q, order = self._shown()
        x = jnp.transpose(dequantize(q), order).reshape(self.shape)
        for dtype in self.casts:
            x = astype(x, dtype)
        return x

    def at(self, index: Array) -> View | None:
        """One entry of the first axis, with no copy if that is the first axis of `whole` too."""
        if self.index is None and self.axes[0] == 0 and indexable_rank(self.whole):
            axes = tuple(None if axis is None else axis - 1 for axis in self.axes[1:])
            return dataclasses.replace(self, index=index, axes=axes)
        copy = self.holding(self.copied())
        return copy.at(index) if copy and indexable_rank(copy.whole) else None

    def reshaped(self, shape: Sequence[int]) -> View | None:
        long = [axis for axis, length in zip(self.axes, self.shape, strict=True) if length != 1]
        if [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            supply = iter(long)
            axes = tuple(None if length == 1 else next(supply) for length in shape)
            return dataclasses.replace(self, axes=axes)
        q = self.copied()
        return self.holding(q and moves.reshaped(q, shape))

    def row(self, index: Array) -> Any:
        return self.at(index) or lax.dynamic_index_in_dim(self.array(), index, keepdims=False)

    def restacked(self, stacks: Sequence[Any], index: Array) -> View | None:
        """A gradient's forward loop hands its weights, perhaps transposed, to the backward one."""
        wholes = (stack.whole for stack in stacks if isinstance(stack, View))
        if self.index is not index or not any(whole is self.whole for whole in wholes):
            return None
        axes = (None if axis is None else axis + 1 for axis in self.axes)
        return dataclasses.replace(self, index=None, axes=(0, *axes))

    def leaving_body(self) -> Array:
        return self.array()

    def sharded_as(self, sharding: jax.NamedSharding) -> Any:
        """Moves the narrow parts, so that a weight also travels between devices narrow."""
        q, spec = self.copied(), sharding.spec
        if q is None or spec.reduced or spec.unreduced or jax.P.UNCONSTRAINED in tuple(spec):
            return jaxprs.sharded_as(self.array(), sharding)

        def moved(part: Array, spec: Any) -> Array:
            return jaxprs.sharded_as(part, sharding.update(spec=spec))

        return self.holding(jax.tree.map(moved, q, _specs_of_parts(q, spec, sharding.mesh)))

    def entering_shards(self, spec: Any, mesh: Any) -> tuple[Any, Any]:
        q = self.copied()
        if q is None or _has_straddling_blocks(q, spec, mesh):
            return self.array(), spec
        specs = _specs_of_parts(q, spec, mesh)
        if mesh.explicit_axes:
            shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
            q = jax.sharding.reshard(q, shardings)
        value = self.holding(q)
        assert value is not None
        return value, dataclasses.replace(value, whole=specs)


def _has_straddling_blocks(q: Quantized, spec: Any, mesh: Any) -> bool:
    """Whether an axis with several blocks is split inside one of them."""
    names = (*spec, *[None] * (q.ndim - len(spec)))
    blocks = blocks_in(q)
    of_scales, counts = blocks.spec_of_scales(q.shape, spec, mesh), blocks.counts(q.shape)
    return any(a != b and count > 1 for a, b, count in zip(names, of_scales, counts, strict=True))


def _specs_of_parts(q: Quantized, spec: Any, mesh: Any) -> Quantized:
    """How to split each part, if the elements are split by `spec`."""
    of_scales = blocks_in(q).spec_of_scales(q.shape, spec, mesh)
    leaves, structure = jax.tree.flatten(q)
    return jax.tree.unflatten(structure, [spec, *(jax.P(*of_scales[: x.ndim]) for x in leaves[1:])])
