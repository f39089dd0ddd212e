"""What the inputs of each matrix look like: sums that are taken while the model runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._cast.astype import astype
from jaxcast._interp.measuring import measured
from jaxcast._interp.rewriter.passes import as_arrays
from jaxcast._jaxprs.nodes import Node
from jaxcast._passes.calibrate.axes import leaf_axes
from jaxcast._passes.calibrate.feedback import STRIDE
from jaxcast._passes.calibrate.followed import Piece
from jaxcast._passes.calibrate.following import Following
from jaxcast._passes.calibrate.inputs import Inputs, inputs_of
from jaxcast._passes.calibrate.survey import Target

#: `Statistics.seen` has this many flags for each term.
_FLAGS = 32
#: Factorizing a layer's statistics takes about this many copies of them.
_COPIES = 3


class Statistics(NamedTuple):
    """Each has a first axis that counts matrices."""

    #: [matrix, band, term, term]: XᵀX of the inputs X, on and above the diagonal. Terms in
    #: different bands count as unrelated.
    gram: Array
    #: The bits of the inputs' largest magnitude.
    amax_bits: Array
    #: A flag for the hash of each row, from which to tell how many distinct rows there were.
    seen: Array


def magnitude_bits(x: Array) -> Array:
    """They sort as the magnitudes do, with NaN last. A maximum of floats might lose a NaN."""
    return lax.bitcast_convert_type(astype(x, np.float32), np.uint32) & np.uint32(2**31 - 1)


def distinct_rows(seen: Array) -> Array:
    """An estimate, from the share of the flags that no row hit. With none left, it is infinite."""
    return -seen.shape[-1] * jnp.log1p(-seen.mean(-1, dtype=np.float32))


class Share(NamedTuple):
    """Some layers of the targets that share their statistics, which one run of the model takes."""

    targets: tuple[Target, ...]
    layers: range
    bands: int

    @property
    def matrices(self) -> range:
        count = self.targets[0].axes.layer.matrix_count
        return range(self.layers.start * count, self.layers.stop * count)

    @property
    def width(self) -> int:
        """Of a band."""
        return math.ceil(self.targets[0].axes.terms / self.bands / STRIDE) * STRIDE

    @property
    def nbytes(self) -> int:
        return len(self.matrices) * (self.bands * self.width * (4 * self.width + _FLAGS) + 4)

    def zeros(self, sharding: Any) -> Statistics:
        count, bands, width = len(self.matrices), self.bands, self.width
        return Statistics(
            jnp.zeros((count, bands, width, width), np.float32, device=sharding),
            jnp.zeros(count, np.uint32, device=sharding),
            jnp.zeros((count, bands * width * _FLAGS), bool, device=sharding),
        )


def passes_within(limit: int, targets: Sequence[Target]) -> list[list[Share]]:
    """Deals the layers out among runs of the model, each with `limit` bytes of statistics."""
    sharing: dict[Any, list[Target]] = {}
    for target in targets:
        sharing.setdefault(target.rows_key, []).append(target)
    passes: list[list[Share]] = [[]]
    room = limit
    for group in sharing.values():
        one = Share(tuple(group), range(1), bands=1)
        while _COPIES * one.nbytes > limit and one.width > STRIDE:
            one = one._replace(bands=one.bands + 1)
        left = range(math.prod(group[0].axes.stack))
        while left:
            if room < one.nbytes and passes[-1]:
                passes.append([])
                room = limit
            count = max(1, room // one.nbytes)
            passes[-1].append(one._replace(layers=left[:count]))
            left, room = left[count:], room - passes[-1][-1].nbytes
    return passes


class Gathering(Following):
    """Its state is the `Statistics` of each share."""

    def __init__(self, leaves: Collection[int], shares: Sequence[Share]) -> None:
        super().__init__(leaves)
        self._shares = shares
        self._places = {share.targets[0].leaf: place for place, share in enumerate(shares)}

    def at_product(self, node: Node, operands: list[Any], side: int | None, state: Any) -> Any:
        if side is None:
            return state
        state, others = list(state), as_arrays(operands[:side] + operands[side + 1 :])
        for piece in operands[side].pieces:
            if (place := self._places.get(piece.leaf)) is None:
                continue
            share = self._shares[place]
            axes = share.targets[0].axes
            if (own := leaf_axes(node, side, piece, axes.shape)) and axes.covers(own):
                add = functools.partial(_with_product, node, side, share)
                state[place] = measured(add, state[place], piece, others)
        return state

    def fork(self, state: Any, axes: tuple[Any, ...]) -> Any:
        return jax.tree.map(lambda x: _jax.varying_over(axes, jnp.zeros_like(x)), state)

    def join(self, state: Any, shards: Any) -> Any:
        def joined(old: Statistics, new: Statistics) -> Statistics:
            amax_bits = jnp.maximum(old.amax_bits, new.amax_bits.max(0))
            return Statistics(old.gram + new.gram.sum(0), amax_bits, old.seen | new.seen.any(0))

        return list(map(joined, state, shards))

    def finish(self, results: list[Any], state: Any) -> Any:
        return state


def _with_product(
    node: Node, side: int, share: Share, old: Statistics, piece: Piece, others: list[Array]
) -> Statistics:
    inputs = inputs_of(node, side, piece, share.targets[0].axes, *others)
    if not inputs.rows.size:
        return old
    terms = share.targets[0].axes.terms
    return _with_inputs(
        old, inputs._replace(matrices=inputs.matrices - share.matrices.start), terms
    )


@functools.partial(jax.jit, static_argnums=2)
def _with_inputs(old: Statistics, inputs: Inputs, terms: int) -> Statistics:
    """Takes each run in tiles, so that the work follows the rows that a matrix really has."""
    runs_in_a_set, length = inputs.sizes.shape[1], inputs.rows.shape[1]
    tile, (count, bands, width, _) = -(-length // runs_in_a_set), old.gram.shape
    starts, sizes = (inputs.sizes.cumsum(1) - inputs.sizes).ravel(), inputs.sizes.ravel()
    is_wanted = (inputs.matrices >= 0) & (inputs.matrices < count)
    tile_counts = jnp.where(is_wanted, -(-sizes // tile), 0)

    def with_tile(run: Array, number: Array, old: Statistics) -> Statistics:
        start = starts[run] + number * tile
        first = jnp.minimum(start, length - tile)
        rows = lax.dynamic_slice_in_dim(inputs.rows[run // runs_in_a_set], first, tile)
        numbers = first + jnp.arange(tile, dtype=first.dtype)
        is_its_own = (numbers >= start) & (numbers < starts[run] + sizes[run])
        columns = jnp.where(is_its_own, rows.T, 0)
        columns = (
            jnp.zeros((terms, tile), np.float32).at[inputs.places[run]].add(columns, mode="drop")
        )
        banded = jnp.pad(columns, [(0, bands * width - terms), (0, 0)]).reshape(bands, width, tile)
        gram = _upper_gram(banded)
        flags = jnp.where(is_its_own, _hashes(columns) % old.seen.shape[1], old.seen.shape[1])
        matrix = inputs.matrices[run]
        return Statistics(
            lax.dynamic_update_index_in_dim(old.gram, old.gram[matrix] + gram, matrix, 0),
            old.amax_bits.at[matrix].max(magnitude_bits(columns).max()),
            old.seen.at[matrix, flags].set(True, mode="drop"),
        )

    def with_run(run: Array, old: Statistics) -> Statistics:
        return lax.fori_loop(0, tile_counts[run], functools.partial(with_tile, run), old)

    return lax.fori_loop(0, len(sizes), with_run, old)


def _upper_gram(x: Array) -> Array:
    """`x @ x.mT`, but for some of what lies below the diagonal. That saves a third of the work."""
    width = x.shape[1]
    height = width // 4 if width >= 512 else width
    strips = []
    for top in range(0, width, height):
        strip = jnp.matmul(x[:, top : top + height], x[:, top:].mT, precision="highest")
        strips.append(jnp.pad(strip, [(0, 0), (0, 0), (top, 0)]))
    return jnp.concatenate(strips, 1)


def _hashes(columns: Array) -> Array:
    """Of each column. The shifts reach the low bits, which are all zero in a narrow float."""
    bits = lax.bitcast_convert_type(columns, np.uint32)
    odd = np.random.default_rng(0).integers(2**32, size=(len(columns), 1), dtype=np.uint32) | 1
    total = ((bits ^ (bits >> 13) ^ (bits >> 23)) * odd).sum(0, dtype=np.uint32)
    return ((total ^ (total >> 16)) >> 1).astype(np.int32)
