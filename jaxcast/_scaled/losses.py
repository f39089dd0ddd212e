"""What a scaled cast loses on the way there and back. `stats` and `audit` count it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._bits.lanes import select
from jaxcast._bits.losses import Losses
from jaxcast._bits.reductions import fold
from jaxcast._cast import two_bits
from jaxcast._cast.operands import varying_alike
from jaxcast._formats.formats import FLOAT32, FLOAT64
from jaxcast._scaled import elements
from jaxcast._scaled.scales import fields
from jaxcast._scaled.stages import FakeQuantizeStage, Hardware, QuantizeStage, unpacked


def scaled_losses(stage: QuantizeStage, counter: Any, *operands: Array) -> Array:
    """The four `Losses`, each summed as `counter`, given the operands of `stage_p`."""
    flags = _flags_p.bind(*varying_alike(*operands), stage=stage)
    places = range(len(Losses._fields))

    def measure(byte: Array) -> list[Array]:
        return [(byte >> np.uint8(place) & np.uint8(1)).astype(counter) for place in places]

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return list(map(lax.add, left, right))

    zeros = [counter.type(0) for _ in places]
    return jnp.stack(fold(measure, add, zeros, [flags], range(flags.ndim)))


def _losses(stage: QuantizeStage, *operands: Array) -> Losses:
    """A block whose scale is NaN counts as NaN throughout."""
    x, scales, key = unpacked(stage, *map(two_bits.as_bytes, operands))
    quotient = elements.quotient(
        stage.format, x, scales, given=stage.scales_given, hardware=False, nan=True
    )
    way_back = FakeQuantizeStage(stage, x.dtype).back
    result = way_back.values(Hardware(), stage.steps_from(quotient, scales, key), scales)

    # Codes are compared, since a comparison of floats would not see subnormals on the CPU.
    wide = FLOAT64 if x.dtype == np.float64 else FLOAT32
    before, after = fields(x, wide), fields(result, wide)
    nan = before.is_nan | (quotient != quotient)
    overflow = stage.saturates(quotient, scales, key) & ~nan
    changed = (before.lanes != after.lanes) & ~(before.is_zero & after.is_zero) & ~nan
    return Losses(nan, overflow, changed & after.is_zero & ~overflow, changed | overflow)


def _flags(stage: QuantizeStage, *operands: Array) -> Array:
    losses = enumerate(_losses(stage, *operands))
    bits = (select(loss, 1 << place, 0, np.uint8) for place, loss in losses)
    return functools.reduce(lax.bitwise_or, bits).reshape(operands[0].shape)


def _lower(ctx: _jax.Context, *operands: Any, stage: QuantizeStage) -> Any:
    return _jax.lower_function(functools.partial(_flags, stage), ctx, *operands)


def _batch(axis_data: Any, operands: Any, axes: Any, stage: Any) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _flags_p.bind(*operands, stage=stage), None
    return _flags_p.bind(*_jax.batch_in_front(axis_data, operands, axes), stage=stage), 0


#: Gives a byte for each element, with a bit for each of the `Losses`. It is a primitive because
#: the way back needs 64-bit types, which only a lowering may use.
_flags_p: Any = _jax.primitive(
    "jaxcast_scaled_losses",
    lambda x, *_, stage: x.update(dtype=np.dtype(np.uint8), weak_type=False),
    _lower,
    batch=_batch,
)
