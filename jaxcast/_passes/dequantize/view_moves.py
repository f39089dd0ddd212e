"""The operations through which a `Quantized` stays narrow."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._cast.operands import is_real_float
from jaxcast._cast.request import Request
from jaxcast._cast.scope import own_code
from jaxcast._formats.formats import format_of
from jaxcast._interp.rewriter.passes import as_array, as_arrays
from jaxcast._jaxprs.nodes import Node
from jaxcast._jaxprs.primitives import IDENTITIES
from jaxcast._passes.dequantize.view import View, entries
from jaxcast._scaled import moves
from jaxcast._scaled.blocks import at_rank

#: Gives the results of a node whose first operand is narrow, or None if they cannot stay narrow.
_Move = Callable[[Node, View, list[Any]], Sequence[Any]]


@own_code
def kept_narrow(node: Node, operands: list[Any]) -> list[Any] | None:
    """The node's results, if it can work on its first operand without dequantizing all of it."""
    first, *rest = operands
    move = _MOVES.get(node.name)
    if move is None or not isinstance(first, View) or not math.prod(first.shape):
        return None
    results = list(move(node, first, rest))
    return None if any(result is None for result in results) else results


def _cast(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    """The view notes a cast to 16 bits or more, for whatever reads its values to apply."""
    result = node.result_types[0]
    if node.name == "convert_element_type":
        is_default = not result.weak_type and result.sharding == node.operand_types[0].sharding
    else:
        request = Request(**node.params)
        is_default = request == Request(result.dtype, "nearest_even", "nonfinite")
    if not (is_default and is_real_float(result.dtype) and format_of(result.dtype).bits >= 16):
        return [None]
    return [dataclasses.replace(x, casts=(*x.casts, result.dtype))]


def _vary(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    whole = dataclasses.replace(x.whole, data=node.bind([x.whole.data])[0])
    return [dataclasses.replace(x, whole=whole)]


def _constrain(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    q = x.copied()
    return [x.holding(q and dataclasses.replace(q, data=node.bind([q.data])[0]))]


def _reshard(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    return [x.sharded_as(node.result_types[0].sharding)]


def _transpose(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    return [x.transposed(node.params["permutation"])]


def _reshape(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    """`reshape` and `broadcast_in_dim` may also transpose their operand first."""
    result, params, moved = node.result_types[0], node.params, x
    if node.name == "broadcast_in_dim":
        moved = x.transposed(np.argsort(params["broadcast_dimensions"]).tolist())
    elif node.name == "reshape" and params["dimensions"] is not None:
        moved = x.transposed(params["dimensions"])
    repeats = result.size != math.prod(x.shape)
    # JAX does not transpose an explicit sharding with the values, so that reshards them too.
    may_reshard = params.get("sharding") is not None or moved.axes != x.axes
    reshards = may_reshard and any(result.sharding.spec)
    return [None if repeats or reshards else moved.reshaped(result.shape)]


def _part(x: View, starts: Sequence[int], limits: Sequence[int], strides: Any = None) -> Any:
    sizes = [
        len(range(*it)) for it in zip(starts, limits, strides or [1] * len(starts), strict=True)
    ]
    if sizes[:1] == [1] and tuple(sizes[1:]) == x.shape[1:] and (row := x.at(jnp.int32(starts[0]))):
        return row.reshaped(sizes)
    cut = {x.axes[i]: i for i, size in enumerate(sizes) if size != x.shape[i]}
    if cut and all(sizes) and set(cut) <= set(range(len(x.index_shape))):  # some of the picks
        bounds = list(map(slice, starts, limits, strides or [1] * len(starts)))
        of_index = [bounds[cut[i]] if i in cut else slice(None) for i in range(len(x.index_shape))]
        return x.with_index(lambda it: it[tuple(of_index)])
    q = x.copied()
    return x.holding(q and moves.sliced(q, starts, limits, strides))


def _slice(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    params = node.params
    return [_part(x, params["start_indices"], params["limit_indices"], params["strides"])]


def _split(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    """Also `unstack`, whose parts have no such axis."""
    axis, results = node.params["axis"], []
    sizes = node.params.get("sizes", [1] * x.shape[axis])
    ends = itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
    for (start, limit), aval in zip(ends, node.result_types, strict=True):
        starts, limits = [0] * len(x.shape), list(x.shape)
        starts[axis], limits[axis] = start, limit
        part = _part(x, starts, limits)
        results.append(part and part.reshaped(aval.shape))
    return results


def _count_indexed(sizes: Sequence[int], shape: Sequence[int]) -> int:
    """How many leading axes it takes to cover all those that a slice does not take whole."""
    return max((i + 1 for i in range(len(shape)) if sizes[i] != shape[i]), default=0)


def _indexed(x: View, index: Sequence[Array], shape: Sequence[int]) -> View | None:
    q = x.copied()
    if q is None or len(index) > moves.indexable_rank(q):
        return None
    picked = x.holding(entries(q, index))
    return picked and picked.reshaped(shape)


def _clamped(index: Array, highest: int) -> Array:
    """As XLA treats an index. Its own dtype may not hold `highest`, nor int32 its value."""
    return jnp.clip(astype(index, np.int32, overflow="saturate"), 0, highest)


def _dynamic_slice(node: Node, x: View, starts: list[Any]) -> Sequence[Any]:
    sizes = node.params["slice_sizes"]
    count = _count_indexed(sizes, x.shape)
    starts = [_clamped(starts[i], x.shape[i] - sizes[i]) for i in range(count)]
    if count == 1 and sizes[0] == 1 and (row := x.at(starts[0])):
        return [_as_lookup(row.reshaped(sizes), sizes)]
    if any(tuple(node.operand_types[0].sharding.spec)[:count]):  # JAX cannot index such an axis
        return [None]
    ranges = [start + jnp.arange(size) for start, size in zip(starts, sizes, strict=False)]
    return [_as_lookup(_indexed(x, jnp.ix_(*ranges), sizes), sizes)]


def _is_a_row(slice_sizes: Sequence[int]) -> bool:
    return sum(size != 1 for size in slice_sizes) < 2


def _as_lookup(x: View | None, slice_sizes: Sequence[int]) -> View | None:
    return x and dataclasses.replace(x, is_lookup=_is_a_row(slice_sizes))


def _gather(node: Node, x: View, rest: list[Any]) -> Sequence[Any]:
    """The gathers that `q[index]` can do: one entry of each leading axis, and all of the others."""
    (indices,), result = as_arrays(rest), node.result_types[0]
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    count = _count_indexed(sizes, x.shape)
    is_in_order = numbers.offset_dims == tuple(range(indices.ndim - 1, result.ndim))
    is_by_entry = all(sizes[i] == 1 and i in numbers.start_index_map for i in range(count))
    if numbers.operand_batching_dims or not (count and is_in_order and is_by_entry):
        return [None]
    if _keeps_its_sharding(node, count) and (experts := _experts(node, x, indices)):
        return [experts]
    if not any(any(aval.sharding.spec) for aval in (*node.operand_types, result)):
        return [_gathered(node, x, indices)]

    # Explicit sharding cannot say where each part's entries go, so the compiler decides that.
    def gathered_wide(x: View, indices: Array) -> Array:
        picked = _gathered(node, x, indices)
        if picked is not None:
            return as_array(picked)
        params = {name: it for name, it in node.params.items() if name != "out_sharding"}
        return lax.gather(x.array(), indices, **params)

    axes = result.sharding.mesh.explicit_axes
    automatic = jax.sharding.auto_axes(gathered_wide, axes=axes, out_sharding=result.sharding)
    return [automatic(x, indices)]


def _keeps_its_sharding(node: Node, count: int) -> bool:
    """Whether `q[index]` would give a gather's explicit sharding. It refuses a split index."""
    of_stack, of_indices, of_result = (
        (*aval.sharding.spec.partitions, *[None] * aval.ndim)[: aval.ndim]
        for aval in (*node.operand_types, *node.result_types)
    )
    is_refused = any(of_stack[:count]) or any(of_indices)
    return not is_refused and of_result == (*of_indices[:-1], *of_stack[count:])


def _index_of(node: Node, x: View, indices: Array) -> tuple[list[Array], Array | None]:
    """A gather's index for each leading axis, and where it fills in for one out of range."""
    axes, sizes = node.params["dimension_numbers"].start_index_map, node.params["slice_sizes"]
    index = [
        _clamped(indices[..., axes.index(axis)], x.shape[axis] - 1)
        for axis in range(_count_indexed(sizes, x.shape))
    ]
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return index, None
    highest = np.array([x.shape[axis] - sizes[axis] for axis in axes], np.int32, ndmin=indices.ndim)
    indices = astype(indices, np.int32, overflow="saturate")
    return index, ((indices < 0) | (indices > highest)).any(-1)


def _fill_value(node: Node) -> Any:
    return np.nan if node.params["fill_value"] is None else node.params["fill_value"]


def _experts(node: Node, x: View, indices: Array) -> View | None:
    """Picked matrices stay in their stack, where a product reads them."""
    fills = node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    shape = node.result_types[0].shape
    if _is_a_row(node.params["slice_sizes"]) or 0 in shape:
        return None
    if fills and not np.isnan(_fill_value(node)):
        return None
    picked = x.picked(*_index_of(node, x, indices))
    return picked and picked.reshaped(shape)


def _gathered(node: Node, x: View, indices: Array) -> View | Array | None:
    """A narrow copy of the entries. If some may be filled in, only the copy is widened."""
    result, (index, missing) = node.result_types[0], _index_of(node, x, indices)
    picked = _as_lookup(_indexed(x, index, result.shape), node.params["slice_sizes"])
    if picked is None or missing is None:
        return picked
    fill = jnp.asarray(_fill_value(node), result.dtype)
    return jnp.where(at_rank(missing, result.ndim), fill, picked.array())


_MOVES: dict[str, _Move] = {
    **dict.fromkeys(IDENTITIES, lambda node, x, rest: [x]),
    **dict.fromkeys(("convert_element_type", "jaxcast_astype"), _cast),
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshape),
    **dict.fromkeys(("split", "unstack"), _split),
    "pvary": _vary,
    "sharding_constraint": _constrain,
    "reshard": _reshard,
    "transpose": _transpose,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
