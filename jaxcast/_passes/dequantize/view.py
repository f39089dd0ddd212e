"""A `Quantized` in place of one of a program's arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._bits import lanes
from jaxcast._cast.astype import astype
from jaxcast._formats.formats import BFLOAT16, Float, format_of, holds
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import element_of, has_power_scales
from jaxcast._interp.rewriter.passes import Carried
from jaxcast._jax import jaxprs
from jaxcast._scaled import moves
from jaxcast._scaled.blocks import at_rank
from jaxcast._scaled.quantize import dequantize
from jaxcast._scaled.quantized import Quantized, blocks_in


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
    #: If this is not None, the view is of these entries of `whole`, as `Frozen.layer` says.
    index: Array | None
    #: For each axis of the view, the axis that it shows, or None for a new one of size 1.
    axes: tuple[int | None, ...] = _static()
    #: The dtypes that it has been cast to, in order.
    casts: tuple[np.dtype[Any], ...] = _static(default=())
    #: Whether it holds rows of an embedding, which a product takes as its activations.
    is_lookup: bool = _static(default=False)
    #: How many leading axes of `whole` the index counts the entries of.
    indexed: int = _static(default=0)
    #: None, or booleans in the shape of the index: the entries that `jnp.take` filled with NaN.
    missing: Array | None = None

    @staticmethod
    def of(q: Quantized) -> View:
        return View(q, None, tuple(range(q.ndim)))

    @property
    def index_shape(self) -> tuple[int, ...]:
        return () if self.index is None else self.index.shape

    @property
    def shown_shape(self) -> tuple[int, ...]:
        """The shape of what the view shows, before its axes are rearranged."""
        return (*self.index_shape, *self.whole.shape[self.indexed :])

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
        q = self.whole
        if self.index is not None:
            q = entries(q, moves.unravelled(self.index, q.shape[: self.indexed]))
        if self.missing is not None:
            q = _with_nan_scales(q, self.missing)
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

    def picked(self, index: Sequence[Array], missing: Array | None = None) -> View | None:
        """`self[index]` with no copy, if the first axes are those of `whole` and have no blocks.

        The arrays are int32 of one shape, within range. So is `missing`, but of booleans.
        """
        count, rank = len(index), index[0].ndim
        indexed = self.indexed + count
        if self.index_shape or self.axes[:count] != tuple(range(count)):
            return None
        if indexed > moves.indexable_rank(self.whole):
            return None
        flat = self.index
        for length, entry in zip(self.shape, index, strict=False):
            flat = entry if flat is None else flat * length + entry
        if self.missing is not None:
            newly = jnp.zeros_like(index[0], bool) if missing is None else missing
            missing = self.missing | newly
        axes = (*range(rank), *_shifted(self.axes[count:], rank - count))
        return dataclasses.replace(self, index=flat, indexed=indexed, missing=missing, axes=axes)

    def at(self, index: Array) -> View | None:
        """One entry of the first axis, with no copy if that is the first axis of `whole` too."""
        if self.index_shape and self.axes[0] == 0:
            row = self.with_index(lambda it: lax.dynamic_index_in_dim(it, index, keepdims=False))
            return dataclasses.replace(row, axes=_shifted(self.axes[1:], -1))
        if in_place := self.picked([index]):
            return in_place
        copy = self.holding(self.copied())
        return copy and copy.picked([index])

    def with_index(self, move: Callable[[Array], Array]) -> View:
        """Moves the index in place of the entries. The caller sees to the `axes`."""
        index, missing = jax.tree.map(move, (self.index, self.missing))
        return dataclasses.replace(self, index=index, missing=missing)

    def with_index_in_order(self) -> View:
        """The same view, whose index has the view's axes in their order, even those of size 1."""
        if self.index is None:
            return self
        rank = self.index.ndim
        places = [i for i, axis in enumerate(self.axes) if axis is None or axis < rank]
        order = [axis for axis in self.axes if axis is not None and axis < rank]
        if order == list(range(rank)) and len(places) == rank:
            return self
        order += [axis for axis in range(rank) if axis not in order]
        shape = [self.shape[i] for i in places]
        shifted = _shifted(self.axes, len(places) - rank)
        axes = tuple(places.index(i) if i in places else it for i, it in enumerate(shifted))
        moved = self.with_index(lambda it: jnp.transpose(it, order).reshape(shape))
        return dataclasses.replace(moved, axes=axes)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        long = [axis for axis, length in zip(self.axes, self.shape, strict=True) if length != 1]
        if [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            supply = iter(long)
            axes = tuple(None if length == 1 else next(supply) for length in shape)
            return dataclasses.replace(self, axes=axes)
        rank = len(shape) - (self.whole.ndim - self.indexed)
        keeps_entries = rank >= 0 and tuple(shape[rank:]) == self.whole.shape[self.indexed :]
        if self.index_shape and keeps_entries and long == sorted(long):  # type: ignore[type-var]
            moved = self.with_index(lambda it: it.reshape(shape[:rank]))
            return dataclasses.replace(moved, axes=tuple(range(len(shape))))
        q = self.copied()
        return self.holding(q and moves.reshaped(q, shape))

    def row(self, index: Array) -> Any:
        return self.at(index) or lax.dynamic_index_in_dim(self.array(), index, keepdims=False)

    def restacked(self, stacks: Sequence[Any], index: Array) -> View | None:
        """A gradient's forward loop hands its weights, perhaps transposed, to the backward one."""
        wholes = (stack.whole for stack in stacks if isinstance(stack, View))
        if self.index is not index or not any(whole is self.whole for whole in wholes):
            return None
        return dataclasses.replace(self, index=None, indexed=0, axes=(0, *_shifted(self.axes, 1)))

    def leaving_body(self) -> Array:
        return self.array()

    def sharded_as(self, sharding: jax.NamedSharding) -> Any:
        """Moves the narrow parts, so that a weight also travels between devices narrow."""
        spec = sharding.spec
        is_plain = not (spec.reduced or spec.unreduced or jax.P.UNCONSTRAINED in tuple(spec))
        # At each end of `auto_axes`, the current mesh is already that of the result.
        with jax.sharding.use_abstract_mesh(self._mesh()):
            q = self.copied() if is_plain else None
            wide = self.array() if q is None else None
        if q is None:
            return jaxprs.sharded_as(wide, sharding)

        def moved(part: Array, spec: Any) -> Array:
            return jaxprs.sharded_as(part, sharding.update(spec=spec))

        return self.holding(jax.tree.map(moved, q, _specs_of_parts(q, spec, sharding.mesh)))

    def _mesh(self) -> Any:
        """The mesh under which its entries were picked."""
        current = jax.sharding.get_abstract_mesh()
        own = current if self.index is None else jax.typeof(self.index).sharding.mesh
        return current if own.empty else own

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


def _with_nan_scales(q: Quantized, where: Array) -> Quantized:
    """Makes some entries NaN. It selects among codes, since XLA may flush a subnormal scale."""
    format, rank = format_of(q.scale.dtype), max(q.scale.ndim, where.ndim)
    assert isinstance(format, Float)
    codes = at_rank(lanes.load(q.scale, format), rank)
    codes = jnp.where(at_rank(where, rank), lanes.constant(codes, format.nan_code), codes)
    return dataclasses.replace(q, scale=lanes.store(codes, format))


def _shifted(axes: Sequence[int | None], by: int) -> tuple[int | None, ...]:
    return tuple(None if axis is None else axis + by for axis in axes)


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
