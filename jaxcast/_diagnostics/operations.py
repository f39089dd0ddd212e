"""Which of jaxcast's primitives round, and how to count what they lose. `audit` asks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.extend.core import Primitive

from jaxcast._cast.primitive import astype_p
from jaxcast._cast.request import Request
from jaxcast._diagnostics.cast_stats import CastStats
from jaxcast._diagnostics.stats import count_losses, count_stage
from jaxcast._formats.formats import Format
from jaxcast._formats.scaled import element_of
from jaxcast._scaled.stages import FakeQuantizeStage, QuantizeStage, stage_p


@dataclasses.dataclass(frozen=True)
class RoundingOperation:
    """An equation that rounds its first operand."""

    #: The format that it rounds to. For a scaled cast, that of the elements.
    target: Format
    #: Whether it divides by scales first.
    is_scaled: bool
    #: The operand's dtype, if the operand is given as 32-bit words. See `Operand`.
    words_of: np.dtype[Any] | None
    #: Takes the dtype of the counts, and then all of the equation's operands.
    count: Callable[..., CastStats]


def rounding_operation(primitive: Primitive, params: Mapping[str, Any]) -> RoundingOperation | None:
    """Describes an equation of `astype`, `round_to`, `quantize` or `fake_quantize`; else None."""
    if primitive is astype_p:
        request = Request(**params)
        count = functools.partial(count_losses, request.measure)
        return RoundingOperation(request.target, False, request.words_of, count)
    if primitive is not stage_p:
        return None
    stage = params["stage"]
    if isinstance(stage, FakeQuantizeStage):
        stage = stage.there
    if not isinstance(stage, QuantizeStage):
        return None
    count = functools.partial(count_stage, stage)
    return RoundingOperation(element_of(stage.format), True, None, count)
