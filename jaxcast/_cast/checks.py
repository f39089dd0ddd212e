"""`overflow="raise"`: finding the first value that does not fit, and reporting it."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.counting import Elements
from jaxcast._cast.operands import Operand
from jaxcast._cast.request import Request
from jaxcast._formats.errors import cast_error
from jaxcast._formats.formats import BOOL, covers, format_of
from jaxcast._formats.modes import Cast, Overflow, keeps_specials


def can_fire(overflow: Overflow, cast: Cast) -> bool:
    """Whether a cast needs checking: some value of its source might not fit."""
    source, target = cast.source, cast.target
    if overflow != "raise" or target == BOOL:
        return False
    return not (covers(target, source) and keeps_specials(target, source))


def report(request: Request, source: np.dtype[Any], shape: tuple[int, ...], summary: Any) -> None:
    """Raises `CastError` if the summary counts any element."""
    low, high = np.asarray(summary).astype(np.uint64)
    count, first, *codes = (low | high << np.uint64(32)).tolist()
    if not count:
        return
    value = np.array(codes, np.uint64).astype(f"uint{max(format_of(source).bits, 8)}").view(source)
    target, index = request.via or request.dtype, np.unravel_index(first, shape)
    raise cast_error(source, target, count, value[0], index, request.label or "")


def trace_check(
    request: Request, platform: str, shards: tuple[Any, ...], data: Array, noise: Array | None
) -> None:
    """Adds the check to the program. Good data costs one reduction, and never calls the host.

    Over the `shard_map` axes in `shards`, every device fails or none does. One that went on would
    wait for the others at its next collective.
    """
    x = Operand(data, request.words_of)
    elements = functools.partial(Elements, request.measure, platform, data, noise)
    callback = functools.partial(report, request, x.dtype, x.shape)

    def fail() -> None:
        # This starts from the operands again, so that nothing is stored for it.
        summary = elements().summary(request.takes_nan)
        if shards:
            summaries = lax.all_gather(summary, shards)
            has_misfits = summaries[:, :, 0].any(axis=1)
            summary = summaries[jnp.argmax(has_misfits)]
        jax.debug.callback(callback, summary, partitioned=True)

    fires = elements().any_misfit(request.takes_nan)
    lax.cond(lax.pmax(fires, shards) if shards else fires, fail, lambda: None)
