"""The elementwise stage of a scaled cast, as a primitive that suits its arithmetic to the platform.

Only a lowering knows the platform and the sharding, sees a whole batch, and may use 64-bit types.
There is a stage for each of `quantize`, `dequantize` and `fake_quantize`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._bits.lanes import select
from jaxcast._cast import primitive, two_bits
from jaxcast._cast.astype import astype
from jaxcast._cast.counting import Elements
from jaxcast._cast.operands import optional, varying_alike
from jaxcast._cast.request import Encoding, Measure, Request
from jaxcast._formats.formats import FLOAT32, FORMATS, Format
from jaxcast._formats.modes import Backend, Rounding
from jaxcast._formats.scaled import ScaledFormat, element_of, has_power_scales
from jaxcast._scaled import elements
from jaxcast._scaled.blocks import Blocks
from jaxcast._scaled.scales import Scales, fields
from jaxcast._xla import scheduling

#: Where an element is rounded before its zero point is added.
_UNBOUNDED = FORMATS["int32"]


class Hardware(NamedTuple):
    """What may be left to the processor's float arithmetic."""

    divides: bool = False
    multiplies: bool = False
    bounded: bool = False  # the scales are known to lie far from float32's ends


@dataclasses.dataclass(frozen=True)
class QuantizeStage:
    """From values to elements."""

    format: ScaledFormat
    blocks: Blocks
    rounding: Rounding
    #: Whether the scales come from the user, so that any value may meet them.
    scales_given: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(element_of(self.format).name)

    @property
    def cpu_hardware(self) -> Hardware:
        # A flushed input gives a quotient of zero, which only these modes round as it should be.
        modes = ("nearest_even", "nearest_away", "toward_zero", "stochastic")
        suits = elements.is_moderate(self.format) and not has_power_scales(self.format)
        return Hardware(divides=suits and self.rounding in modes)

    def compute(self, hardware: Hardware, x: Array, scales: Scales, key: Array | None) -> Array:
        quotient = self._quotient(hardware, x, scales)
        if not self.format.zero_point:
            return self._round(quotient, key, self.dtype)
        steps = self._round(quotient, key, quotient.dtype, via=_UNBOUNDED)
        return astype(steps + astype(scales.zero_point, np.float32), self.dtype)

    def steps(self, hardware: Hardware, x: Array, scales: Scales, key: Array | None) -> Array:
        """Each element less its zero point, as a wide float."""
        return self.steps_from(self._quotient(hardware, x, scales), scales, key)

    def steps_from(self, quotient: Array, scales: Scales, key: Array | None) -> Array:
        """`steps`, for values that are already divided by their scales."""
        element = element_of(self.format)
        if not self.format.zero_point:
            return self._round(quotient, key, quotient.dtype, via=element)
        steps = self._round(quotient, key, quotient.dtype, via=_UNBOUNDED)
        offset = astype(scales.zero_point, np.float32)
        return jnp.clip(steps, element.min - offset, element.max - offset)

    def saturates(self, quotient: Array, scales: Scales, key: Array | None) -> Array:
        """Whether each quotient lies outside the elements' range, once it is rounded."""
        element = element_of(self.format)
        if not self.format.zero_point:
            encoding = Encoding(noise=None if key is None else "key")
            cast = Elements(Measure(element, self.rounding, encoding), "other", quotient, key)
            return cast.losses().overflow | jnp.isinf(quotient)
        steps = self._round(quotient, key, quotient.dtype, via=_UNBOUNDED)
        shifted = steps + astype(scales.zero_point, quotient.dtype)
        return (shifted < element.min) | (shifted > element.max)

    def _quotient(self, hardware: Hardware, x: Array, scales: Scales) -> Array:
        x = elements.quotient(
            self.format, x, scales, given=self.scales_given, hardware=hardware.divides
        )
        if self.scales_given and not element_of(self.format).has_nan:
            return select(x != x, 0, x)
        return x

    def _round(self, x: Array, key: Array | None, dtype: Any, via: Format | None = None) -> Array:
        noise = None if key is None else "key"
        backend: Backend = "auto" if via is None else "stablehlo"  # no kernel rounds in place
        request = Request(dtype, self.rounding, "saturate", None, backend, via, noise=noise)
        return primitive.apply(request, x, *optional(key))


@dataclasses.dataclass(frozen=True)
class DequantizeStage:
    """From elements to values of `dtype`."""

    format: ScaledFormat
    blocks: Blocks
    dtype: np.dtype[Any]

    @property
    def cpu_hardware(self) -> Hardware:
        return Hardware(multiplies=elements.can_multiply(self.format, self.dtype))

    def compute(self, hardware: Hardware, data: Array, scales: Scales, key: None) -> Array:
        steps = astype(data, np.float32)
        if self.format.zero_point:
            steps -= astype(scales.zero_point, np.float32)
        return self.values(hardware, steps, scales)

    def values(self, hardware: Hardware, steps: Array, scales: Scales) -> Array:
        """`steps` are the elements less their zero points, as wide floats."""
        options = {"hardware": hardware.multiplies, "bounded": hardware.bounded}
        return elements.product(self.format, self.dtype, steps, scales, **options)


@dataclasses.dataclass(frozen=True)
class FakeQuantizeStage:
    """From values to values of `dtype`, with no narrow array in between."""

    there: QuantizeStage
    dtype: np.dtype[Any]

    @property
    def format(self) -> ScaledFormat:
        return self.there.format

    @property
    def blocks(self) -> Blocks:
        return self.there.blocks

    @property
    def back(self) -> DequantizeStage:
        return DequantizeStage(self.format, self.blocks, self.dtype)

    @property
    def cpu_hardware(self) -> Hardware:
        multiplies = self.back.cpu_hardware.multiplies and not has_power_scales(self.format)
        return Hardware(self.there.cpu_hardware.divides, multiplies)

    def compute(self, hardware: Hardware, x: Array, scales: Scales, key: Array | None) -> Array:
        return self.back.values(hardware, self.there.steps(hardware, x, scales, key), scales)


Stage = QuantizeStage | DequantizeStage | FakeQuantizeStage


def packed(x: Array, scales: Scales, key: Array | None = None) -> list[Array]:
    """The operands of the primitive. `key` is raw."""
    return [part for part in (x, *scales, key) if part is not None]


def unpacked(stage: Stage, x: Array, *rest: Array) -> tuple[Array, Scales, Array | None]:
    """From the primitive's operands: the elements' view, the scales to match, and the key."""
    blocks = stage.blocks
    return blocks.view(x), *_scales_and_key(stage, lambda it: blocks.spread(it, x.shape), rest)


def _in_place(stage: Stage, x: Array, *rest: Array) -> tuple[Array, Scales, Array | None]:
    """As `unpacked`, but the elements keep their shape, so that none leaves its shard."""
    return x, *_scales_and_key(stage, lambda it: stage.blocks.repeated(it, x.shape), rest)


def _scales_and_key(
    stage: Stage, spread: Callable[[Array], Array], operands: Sequence[Array]
) -> tuple[Scales, Array | None]:
    format, supply = stage.format, iter(operands)
    scale = spread(next(supply))
    tensor_scale = spread(next(supply)) if format.tensor_scale else None
    zero_point = spread(next(supply)) if format.zero_point else None
    return Scales(scale, tensor_scale, zero_point), next(supply, None)


def run_stage(stage: Stage, x: Array, scales: Scales, key: Array | None = None) -> Array:
    """Binds the primitive, which has no derivatives."""
    return stage_p.bind(*varying_alike(*packed(x, scales, key)), stage=stage)


def _widest_factor(format: ScaledFormat, scale: Array, *rest: Array) -> Array:
    """Of the scale and any tensor scale, the one whose dtype has the wider range."""
    if not format.tensor_scale:
        return scale
    tensor_scale, *_ = rest
    return tensor_scale


def _is_far_from_the_ends(factor: Array) -> Array:
    """Whether no quotient or product that matters can then be subnormal, or overflow."""
    x = fields(factor)
    low, high = FLOAT32.floor_code(2.0**-55), FLOAT32.floor_code(2.0**55)
    return (((x.magnitude >= low) & (x.magnitude <= high)) | x.is_zero | x.is_nan).all()


def _body(stage: Stage, platform: str, partitioned: bool, *operands: Array) -> Array:
    unpack = _in_place if partitioned and isinstance(stage, DequantizeStage) else unpacked

    def compute(hardware: Hardware, *operands: Array) -> Array:
        return stage.compute(hardware, *unpack(stage, *operands))  # type: ignore[arg-type]

    if partitioned:  # A block that straddles shards sends elements and zero points between them.
        operands = tuple(map(two_bits.as_bytes, operands))
    format, hardware = stage.format, stage.cpu_hardware
    if platform == "cpu" and (hardware.divides or hardware.multiplies) and not partitioned:
        # The CPU is exact, but flushes. Looking at every scale would make shards communicate.
        widest_factor = _widest_factor(format, *operands[1:])
        in_hardware = functools.partial(compute, hardware._replace(bounded=True))
        on_bits = functools.partial(compute, Hardware())
        result = lax.cond(_is_far_from_the_ends(widest_factor), in_hardware, on_bits, *operands)
    else:
        # A GPU does not flush, but XLA's division there is inexact.
        multiplies = platform == "cuda" and elements.multiplies_once(format, stage.dtype)
        result = compute(Hardware(multiplies=multiplies), *operands)
        if isinstance(stage, FakeQuantizeStage) and platform == "cpu":
            # Unless the result is stored, each call of a chain computes those before it again.
            result = scheduling.stored(result)
    reshape = functools.partial(lax.reshape, new_sizes=operands[0].shape)
    return two_bits.moved(reshape, result) if partitioned else reshape(result)


def _abstract_eval(x: Any, *_: Any, stage: Stage) -> Any:
    return x.update(dtype=stage.dtype, weak_type=False)


def _lower(ctx: _jax.Context, *operands: Any, stage: Stage) -> Any:
    body = functools.partial(_body, stage, _jax.platform(ctx), _jax.is_partitioned(ctx))
    return _jax.lower_function(body, ctx, *operands)


def _batch(axis_data: Any, operands: Any, axes: Any, stage: Stage) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return stage_p.bind(*operands, stage=stage), None
    return stage_p.bind(*_jax.batch_in_front(axis_data, operands, axes), stage=stage), 0


#: Operands: the values or elements, the `Scales` that the format has, and any raw key.
stage_p = _jax.primitive("jaxcast_scaled", _abstract_eval, _lower, batch=_batch)
