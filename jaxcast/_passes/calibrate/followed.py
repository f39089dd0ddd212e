"""An array of the program, with the place in a leaf that each of its elements came from."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcast._interp.rewriter.passes import Carried
from jaxcast._jax import jaxprs


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Piece:
    """Where one leaf lies in an array.

    Its own arrays, the **maps**, broadcast to that one. A map has length 1 on each axis along which
    it cannot vary. So maps are small, and their shapes alone say which axis is which.
    """

    #: For each axis of the leaf, every element's index along it.
    indices: tuple[Any, ...]
    #: False at padding, and at the other leaves that this one was joined to.
    is_there: Any
    leaf: int = _static(0)
    #: The leaf's axes that a gather indexed, as it picks experts.
    gathered: frozenset[int] = _static(frozenset())
    #: Those that a `scan` runs along.
    scanned: frozenset[int] = _static(frozenset())
    #: Leaves that made the same moves have their elements in the same order.
    moves: tuple[Hashable, ...] = _static(())

    def moved(self, move: Callable[[Any], Any], name: Hashable = None) -> Piece:
        """With `move` applied to each map. One that reorders elements needs a `name`."""
        moves = self.moves if name is None else (*self.moves, name)
        return dataclasses.replace(jax.tree.map(move, self), moves=moves)

    def varying_along(self, axes: Sequence[int]) -> frozenset[int]:
        """The leaf's axes whose index varies along any of these axes of the array."""
        maps = enumerate(self.indices)
        return frozenset(own for own, index in maps if any(index.shape[i] > 1 for i in axes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Followed(Carried):
    value: Any
    pieces: tuple[Piece, ...]

    @staticmethod
    def of(leaf: int, x: Array) -> Followed:
        indices = np.indices(x.shape, np.int32, sparse=True)
        return Followed(x, (Piece(tuple(indices), np.ones((1,) * x.ndim, bool), leaf),))

    def array(self) -> Array:
        return self.value

    def became(self, value: Array, pieces: Sequence[Piece]) -> Any:
        """The result of a move. One row of a matrix is data, such as a position, and no weight."""
        before, after = (sum(length > 1 for length in x.shape) for x in (self.value, value))
        if after < min(before, 2) or not math.prod(value.shape):
            return value
        return Followed(value, tuple(pieces))

    def row(self, index: Array) -> Any:
        def row_of(x: Any) -> Array:
            """JAX clamps the index, which suits a map that does not vary along the stack."""
            return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)

        pieces = [
            dataclasses.replace(it.moved(row_of, "row"), scanned=it.scanned | it.varying_along([0]))
            for it in self.pieces
        ]
        return self.became(row_of(self.value), pieces)

    def leaving_body(self) -> Array:
        return self.value

    def sharded_as(self, sharding: jax.NamedSharding) -> Followed:
        return Followed(jaxprs.sharded_as(self.value, sharding), self.pieces)

    def entering_shards(self, spec: Any, mesh: Any) -> tuple[Any, Any]:
        def spec_of(x: Any) -> jax.P:
            pairs = zip(x.shape, spec.partitions, strict=False)
            return jax.P(*(names if length > 1 else None for length, names in pairs))

        pieces, specs = self.pieces, jax.tree.map(spec_of, self.pieces)
        if mesh.explicit_axes:
            shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
            pieces = jax.sharding.reshard(pieces, shardings)
        return Followed(self.value, pieces), Followed(spec, specs)
