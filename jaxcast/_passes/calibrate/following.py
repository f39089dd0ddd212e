"""Following the leaves through a program, by making each of its moves on their maps too."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._cast.operands import is_real_float
from jaxcast._interp.measuring import measured
from jaxcast._interp.rewriter.passes import Pass, as_array, as_arrays
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import CASTS, IDENTITIES, PAIRWISE
from jaxcast._passes.calibrate.followed import Followed, Piece
from jaxcast._passes.weights import product_of
from jaxcast._scaled.blocks import Shape
from jaxcast._scaled.moves import regrouped


class Following(Pass):
    """Changes nothing. It shows a subclass each product, and each place where a leaf is lost."""

    is_differentiable = False

    def __init__(self, leaves: Collection[int]) -> None:
        self._leaves = leaves

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        return set(filter(_is_product, body.walk()))

    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        inputs = [Followed.of(i, x) if i in self._leaves else x for i, x in enumerate(inputs)]
        return constants, inputs, extra

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        results = node.bind(as_arrays(operands))
        if _is_product(node):
            return results, self.at_product(node, operands, _weight_side(operands), state)
        results = _moved(node, operands, results)
        if not any(isinstance(result, Followed) for result in results):
            self.at_other_use(node, leaves_in(operands))
        return results, state

    def at_product(self, node: Node, operands: list[Any], side: int | None, state: Any) -> Any:
        """The next state. `side` is the place of the weight, if there is exactly one."""
        raise NotImplementedError

    def at_other_use(self, node: Node, leaves: list[int]) -> None:
        """These leaves go into a node that is no product, and are followed no further."""


def leaves_in(operands: Sequence[Any]) -> list[int]:
    return [piece.leaf for x in operands if isinstance(x, Followed) for piece in x.pieces]


def _is_product(node: Node) -> bool:
    return not node.is_own and product_of(node) is not None


def _weight_side(operands: list[Any]) -> int | None:
    sides = [side for side in (0, 1) if isinstance(operands[side], Followed)]
    if len(sides) == 2:  # Beside a weight, what a gather picked is an embedding and no expert.
        sides = [side for side in sides if not any(it.gathered for it in operands[side].pieces)]
    return sides[0] if len(sides) == 1 else None


def _moved(node: Node, operands: list[Any], results: list[Array]) -> list[Any]:
    """The node's results, each `Followed` if it is still a weight."""
    if node.name in PAIRWISE:
        pairs = zip(operands, results, strict=True)
        return [x.became(y, x.pieces) if isinstance(x, Followed) else y for x, y in pairs]
    if node.name in ("concatenate", "stack"):
        is_all_weights = all(isinstance(x, Followed) for x in operands)
        return [Followed(results[0], _joined(node, operands))] if is_all_weights else results
    first, *rest = operands
    move = _MOVES.get(node.name)
    if move is None or not isinstance(first, Followed):
        return results
    moved = [move(node, piece, as_arrays(rest)) for piece in first.pieces]
    if not all(moved):
        return results
    by_result = zip(*moved, strict=True)
    return [first.became(*pair) for pair in zip(results, by_result, strict=True)]


#: Gives a piece of each of a node's results, or none if they are weights no more. It also takes the
#: operands after the first.
_Move = Callable[[Node, Piece, list[Any]], list[Piece]]


def _in_place(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    return [piece] if is_real_float(node.result_types[0].dtype) else []


def _reshard(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    """It may change the mesh, which is part of each map's type."""
    everywhere = node.result_types[0].sharding.update(spec=jax.P())
    return [piece.moved(lambda x: jax.sharding.reshard(x, everywhere))]


def _transposed(piece: Piece, order: Sequence[int]) -> Piece:
    return piece.moved(lambda x: x.transpose(order), ("transpose", *order))


def _transpose(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    return [_transposed(piece, node.params["permutation"])]


def _reshaped(piece: Piece, old: Shape, new: Shape) -> Piece:
    groups = list(regrouped(old, new))

    def move(x: Any) -> Array:
        before, after = list(x.shape), [1] * len(new)
        for old_axes, new_axes in groups:
            if any(x.shape[axis] > 1 for axis in old_axes):
                before = [old[i] if i in old_axes else n for i, n in enumerate(before)]
                after = [new[i] if i in new_axes else n for i, n in enumerate(after)]
        return jnp.broadcast_to(x, before).reshape(after)

    regroups = any(len(old_axes) + len(new_axes) > 2 for old_axes, new_axes in groups)
    return piece.moved(move, ("reshape", old, new) if regroups else None)


def _reshape(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    old = node.operand_types[0].shape
    if node.name == "reshape" and (order := node.params["dimensions"]) is not None:
        piece, old = _transposed(piece, order), tuple(old[axis] for axis in order)
    return [_reshaped(piece, old, node.result_types[0].shape)]


def _broadcast(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    places = tuple(node.params["broadcast_dimensions"])

    def move(x: Any) -> Array:
        lengths = dict(zip(places, x.shape, strict=True))
        shape = [lengths.get(axis, 1) for axis in range(node.result_types[0].ndim)]
        return lax.broadcast_in_dim(x, shape, places)

    return [piece.moved(move, ("broadcast", *places))]


def _tile(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    def move(x: Any) -> Array:
        return jnp.tile(x, np.where(np.greater(x.shape, 1), node.params["reps"], 1).tolist())

    return [piece.moved(move, node)]


def _rev(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    return [piece.moved(lambda x: lax.rev(x, node.params["dimensions"]), node)]


def _sliced(piece: Piece, cuts: dict[int, tuple[int, ...]]) -> Piece:
    """`cuts` has the start, the limit and any stride on each axis that is not taken whole."""

    def move(x: Any) -> Array:
        for axis, cut in cuts.items():
            x = lax.slice_in_dim(x, *cut, axis=axis) if x.shape[axis] > 1 else x  # type: ignore[misc]
        return x

    return piece.moved(move, ("slice", *cuts.items()))


def _slice(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    params, shape = node.params, node.operand_types[0].shape
    strides = params["strides"] or [1] * len(shape)
    cuts = enumerate(zip(params["start_indices"], params["limit_indices"], strides, strict=True))
    return [_sliced(piece, {axis: cut for axis, cut in cuts if cut != (0, shape[axis], 1)})]


def _split(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    axis, ends = node.params["axis"], itertools.accumulate(map(int, node.params["sizes"]))
    return [_sliced(piece, {axis: cut}) for cut in itertools.pairwise([0, *ends])]


def _unstack(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    axis = node.params["axis"]
    rows = (_sliced(piece, {axis: (i, i + 1)}) for i in range(len(node.result_types)))
    return [row.moved(lambda x: lax.squeeze(x, [axis])) for row in rows]


def _dynamic_slice(node: Node, piece: Piece, starts: list[Any]) -> list[Piece]:
    def move(x: Any) -> Array:
        sizes = list(map(min, node.params["slice_sizes"], x.shape))
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    return [piece.moved(move, node)]


def _gather(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    """Rows that a gather picks are an embedding's. Matrices are still weights, of experts say."""
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    if numbers.operand_batching_dims or sum(size > 1 for size in sizes) < 2:
        return []
    indices = measured(lambda indices: indices, rest[0])

    def move(x: Any) -> Array:
        varies = any(x.shape[axis] > sizes[axis] for axis in numbers.start_index_map)
        needed = indices if varies else indices[(slice(1),) * (indices.ndim - 1)]
        return lax.gather(x, needed, numbers, tuple(map(min, sizes, x.shape)), mode="clip")

    gathered = piece.varying_along([axis for axis in numbers.start_index_map if sizes[axis] == 1])
    return [dataclasses.replace(piece.moved(move, node), gathered=piece.gathered | gathered)]


def _padded(node: Node, piece: Piece, shape: Shape, padding: Sequence[Any]) -> Piece:
    """`padding` is as for `lax.pad`, of an array of `shape`."""

    def pad(x: Any) -> Array:
        varying = [it if n > 1 else (0, 0, 0) for it, n in zip(padding, x.shape, strict=True)]
        return lax.pad(x, np.zeros((), x.dtype), varying)

    by_axis = zip(padding, shape, piece.is_there.shape, strict=True)
    is_there = jnp.broadcast_to(piece.is_there, [n if any(it) else own for it, n, own in by_axis])
    return dataclasses.replace(piece.moved(pad, node), is_there=lax.pad(is_there, False, padding))


def _pad(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    return [_padded(node, piece, node.operand_types[0].shape, node.params["padding_config"])]


def _joined(node: Node, operands: list[Followed]) -> tuple[Piece, ...]:
    """Each leaf is padded with the room that the others take."""
    axis = node.params["axis" if node.name == "stack" else "dimension"]
    whole, pieces, start = node.result_types[0].shape, [], 0
    for x in operands:
        old = as_array(x).shape
        shape = (*old[:axis], 1, *old[axis:]) if node.name == "stack" else old
        padding = [(0, 0, 0)] * len(shape)
        padding[axis] = start, whole[axis] - start - shape[axis], 0
        pieces += [_padded(node, _reshaped(it, old, shape), shape, padding) for it in x.pieces]
        start += shape[axis]
    return tuple(pieces)


def _all_gather(node: Node, piece: Piece, rest: list[Any]) -> list[Piece]:
    """Of a weight that was split along one of its axes, and is made whole again."""
    params = node.params
    axis, names = params["all_gather_dimension"], params["axis_name"]
    if not params["tiled"] or node.operand_types[0].shape[axis] == 1:
        return []

    def move(x: Any) -> Array:
        if x.shape[axis] == 1:
            return x
        return node.bind([_jax.varying_over(jax.tree.leaves(names), x)])[0]

    return [piece.moved(move, node)]


_IN_PLACE = {"sharding_constraint", "layout_constraint", "relayout", "pvary", "reduced_vary_cast"}
_MOVES: dict[str, _Move] = {
    **dict.fromkeys(IDENTITIES | CASTS | _IN_PLACE, _in_place),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), _all_gather),
    "reshard": _reshard,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "tile": _tile,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
}
