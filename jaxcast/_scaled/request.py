"""The arguments of a scaled cast, checked and with their defaults filled in."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast._bits import randomness
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import float_operand
from jaxcast._formats.formats import FLOAT32, Integer
from jaxcast._formats.modes import (
    ROUNDINGS,
    Rounding,
    broadcasts_to,
    check_name,
    check_randomness,
    resolve,
)
from jaxcast._formats.scaled import ScaledFormat, element_of, has_power_scales
from jaxcast._scaled.blocks import Shape, at_rank, axis_from_end, blocks_of, scale_shape
from jaxcast._scaled.quantized import value_dtype
from jaxcast._scaled.scales import Scales, choose
from jaxcast._scaled.stages import QuantizeStage

ScaleRounding = Rounding | Literal["even"]


class ScaledRequest(NamedTuple):
    """The static arguments of a scaled cast."""

    format: ScaledFormat
    axis: int  # counted from the end
    rounding: Rounding
    scale_rounding: ScaleRounding

    def part_shapes(self, shape: Shape) -> Scales:
        """The shape of each part that the format has, for an array of `shape`."""
        per_block = scale_shape(self.format, self.axis, shape)
        return Scales(
            scale=per_block,
            tensor_scale=() if self.format.tensor_scale else None,
            zero_point=per_block if self.format.zero_point else None,
        )

    def stage_and_scales(self, x: Array, given: Scales) -> tuple[QuantizeStage, Scales]:
        """The stage that rounds the elements of `x`, and the scales that it needs."""
        blocks = blocks_of(self.format, self.axis, x.ndim)
        given = Scales._make(
            None if part is None else at_rank(jnp.broadcast_to(part, shape), x.ndim)
            for part, shape in zip(given, self.part_shapes(x.shape), strict=True)
        )
        stage = QuantizeStage(self.format, blocks, self.rounding, given.scale is not None)
        return stage, choose(self.format, blocks, x, self.scale_rounding, given)


def checked_arguments(
    call: str,
    x: Any,
    format: ScaledFormat,
    axis: Any,
    rounding: Any,
    scale_rounding: Any,
    key: Any,
    given: Scales,
) -> tuple[ScaledRequest, Array, Scales, Array | None]:
    """The request, the values, the given scales in their dtypes, and the raw key.

    `call` names the public function in errors.
    """
    source = float_operand(x, call)
    value_dtype(source.dtype)
    rounding, _ = resolve(FLOAT32, rounding, None)
    check_randomness(rounding, key=key)
    axis = axis_from_end(axis, source.shape, format)
    request = ScaledRequest(format, axis, rounding, checked_rule(format, scale_rounding))
    values = source.data if source.words_of is None else astype(x, np.float32)
    raw_key = None if key is None else randomness.key_words(key)
    return (
        request,
        values,
        _checked_parts(given, request.part_shapes(source.shape), format),
        raw_key,
    )


def checked_rule(format: ScaledFormat, rule: Any) -> Any:
    """Checks `scale_rounding`, and fills in its default, which is the first of the choices."""
    rules: list[str] = [name for name in ROUNDINGS if name != "stochastic"]
    if has_power_scales(format):
        rules = (
            ["down", "up"] if isinstance(element_of(format), Integer) else ["down", "up", "even"]
        )
    if rule is None:
        return rules[0]
    check_name("scale_rounding", rule, rules)
    return rule


def _checked_parts(given: Scales, shapes: Scales, format: ScaledFormat) -> Scales:
    parts = []
    for name, part, shape in zip(Scales._fields, given, shapes, strict=True):
        if part is None and shape is not None and given.scale is not None:
            raise ValueError(f"A given scale needs the format's {name} given too.")
        parts.append(None if part is None else _checked_part(name, part, shape, format))
    return Scales(*parts)


def _checked_part(name: str, part: Any, shape: Shape | None, format: ScaledFormat) -> Array:
    if shape is None:
        raise ValueError(f"{format} has no {name}. Leave it out, or set {name}=True there.")
    if name == "zero_point":
        part = astype(part, str(format.element), rounding="nearest_even", overflow="saturate")
    else:
        part = astype(part, format.scale if name == "scale" else np.float32)
    if part.shape == (1,):
        part = part.reshape(())
    if not broadcasts_to(part.shape, shape):
        raise ValueError(
            f"{name} has shape {part.shape}, which does not broadcast to {shape}: one "
            f"entry for each {'array' if shape == () else 'block'}."
        )
    return part
