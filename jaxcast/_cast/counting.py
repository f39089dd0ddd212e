"""What a cast would lose, over a whole array: the counts, and the first value that does not fit."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._backends.producers import producer
from jaxcast._bits import lanes, randomness
from jaxcast._bits.losses import Losses, either, find
from jaxcast._bits.reductions import fold
from jaxcast._cast.operands import Operand, elements_type, parts
from jaxcast._cast.request import Measure
from jaxcast._formats.formats import Format, format_of
from jaxcast._xla import scheduling


class _ElementCast(NamedTuple):
    """The cast of one element, which is given as the lanes of its `parts` and then its noise."""

    measure: Measure
    source: Format
    parts: int

    def losses(self, element: Sequence[Array]) -> list[Losses]:
        target, rounding, encoding = self.measure
        bits = encoding.bits_from(element[self.parts :])
        return [find(part, self.source, target, rounding, bits) for part in element[: self.parts]]

    def misfits(self, takes_nan: bool, element: Sequence[Array]) -> Array:
        """Whether `overflow="raise"` fires."""
        bad = (it.overflow if takes_nan else it.overflow | it.nan for it in self.losses(element))
        return functools.reduce(lax.bitwise_or, bad)


class Elements:
    """The elements of a cast as `arrays`, each of the input's shape, and their losses in sum."""

    def __init__(
        self, measure: Measure, platform: str, data: Array, noise: Array | None = None
    ) -> None:
        x = Operand(data, measure.encoding.words_of).value()
        codes = [lanes.load(part, format_of(x.dtype), platform) for part in parts(x)]
        self.arrays = [*codes, *measure.encoding.noise_arrays(noise, x.shape)]
        self.axes = range(x.ndim)
        self.cast = _ElementCast(measure, format_of(x.dtype), len(codes))

    def losses(self) -> Losses:
        """Those of each element."""
        return functools.reduce(either, self.cast.losses(self.arrays))

    def counts(self, dtype: np.dtype[Any], batch_rank: int) -> Array:
        """The four `Losses`, each summed, along a new last axis."""
        cast = self.cast  # JAX caches the reducer, which must not keep the arrays alive.

        def measure(*element: Array) -> list[Array]:
            found = functools.reduce(either, cast.losses(element))
            return [lanes.select(flag, 1, 0, dtype) for flag in found]

        def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
            return list(map(lax.add, left, right))

        return jnp.stack(
            fold(measure, add, [dtype.type(0)] * 4, self.arrays, self.axes[batch_rank:]), axis=-1
        )

    def any_misfit(self, takes_nan: bool) -> Array:
        cast = self.cast

        def measure(*element: Array) -> list[Array]:
            return [cast.misfits(takes_nan, element)]

        return fold(measure, lambda a, b: [a[0] | b[0]], [np.False_], self.arrays, self.axes)[0]

    def summary(self, takes_nan: bool) -> Array:
        """The count of misfits, the first one's index, and the lanes of its parts.

        Each is given as two 32-bit words, since JAX narrows wider ones on their way to Python.
        """
        cast = self.cast
        index = randomness.row_major_index(self.arrays[0].shape)
        zero, last = index.dtype.type(0), index.dtype.type(np.iinfo(index.dtype).max)

        def measure(at: Array, *element: Array) -> list[Array]:
            bad, values = cast.misfits(takes_nan, element), element[: cast.parts]
            return [lanes.select(bad, 1, 0, at.dtype), lanes.select(bad, at, last), *values]

        def earlier(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
            pairs = zip(left[1:], right[1:], strict=True)
            return [left[0] + right[0], *(lax.select(left[1] < right[1], a, b) for a, b in pairs)]

        neutral = [zero, last, *(part.dtype.type(0) for part in self.arrays[: cast.parts])]
        numbers = fold(measure, earlier, neutral, [index, *self.arrays], self.axes)
        wide = jnp.stack([lanes.unsigned(number).astype(np.uint64) for number in numbers])
        return jnp.stack([wide, wide >> 32]).astype(np.uint32)


def _abstract_eval(x: Any, *_: Any, measure: Measure, counter: Any, batch_rank: int) -> Any:
    x = elements_type(x, measure.encoding.words_of)
    sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[:batch_rank], None))
    return x.update(shape=(*x.shape[:batch_rank], 4), dtype=counter, sharding=sharding)


def _batch(axis_data: Any, operands: Any, axes: Any, **params: Any) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return counts_p.bind(*operands, **params), None
    params["batch_rank"] += 1
    return counts_p.bind(*_jax.batch_in_front(axis_data, operands, axes), **params), 0


def _lower(
    ctx: _jax.Context, *operands: Any, measure: Measure, counter: Any, batch_rank: int
) -> Any:
    platform, is_constant = _jax.platform(ctx), producer(ctx, operands[0]) == "constant"

    def body(data: Array, *noise: Array) -> Array:
        data = scheduling.unfolded(data, platform, is_constant)
        return Elements(measure, platform, data, *noise).counts(counter, batch_rank)

    return _jax.lower_function(body, ctx, *operands)


#: Gives the four counts of `Losses`, of dtype `counter`, over all but `batch_rank` leading axes.
counts_p = _jax.primitive(
    "jaxcast_counts", _abstract_eval, _lower, sees_operands=True, batch=_batch
)
