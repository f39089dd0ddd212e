"""`stats`: counting what a cast loses."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcast import _compat
from jaxcast._cast.astype import make_request
from jaxcast._cast.counting import counts_p
from jaxcast._cast.operands import Operand, float_operand, operand, with_noise
from jaxcast._cast.request import Measure
from jaxcast._cast.scope import own_code
from jaxcast._diagnostics.cast_stats import CastStats
from jaxcast._formats.formats import FloatFormat, format_named
from jaxcast._formats.modes import Rounding, check_randomness
from jaxcast._formats.parser import AnyFormat, parse_format
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._formats.unscaled import parse_dtype
from jaxcast._jax import reduced
from jaxcast._scaled.losses import scaled_losses
from jaxcast._scaled.quantize import on_auto_axes
from jaxcast._scaled.request import ScaledRequest, checked_arguments
from jaxcast._scaled.scales import Scales
from jaxcast._scaled.stages import QuantizeStage, packed


@own_code
def stats(
    x: ArrayLike,
    dtype: DTypeLike | FloatFormat | ScaledFormat | None,
    /,
    *,
    rounding: Rounding | None = None,
    key: ArrayLike | None = None,
    random_bits: ArrayLike | None = None,
    **scale_options: Any,
) -> CastStats:
    """Counts what a cast to `dtype` would lose, in one pass and without casting.

    Args:
        x: An array or a number.
        dtype: A dtype, or any format of `round_to` or `fake_quantize`. For a scaled format,
            `overflow` counts the elements that saturate, and `underflow` and `inexact` count what
            is lost on the way there and back.
        rounding: As for `astype`.
        key: A PRNG key, for stochastic rounding. It is not used up.
        random_bits: Instead of `key`, a uint32 array that broadcasts to the shape of `x`.
        **scale_options: For a scaled format, `quantize`'s `axis`, `scale_rounding`, `scale`,
            `zero_point` and `tensor_scale`.

    Returns:
        A `CastStats`. Its counts have JAX's default integer dtype, so `x` may have up to
        2**31 - 1 elements, or 2**63 - 1 with `jax_enable_x64`.

    >>> jaxcast.stats(jnp.array([1.0, 0.3, 1e-9, 1e9, jnp.nan]), jnp.float16)
               count  share
    size           5   100%
    nan            1    20%
    overflow       1    20%
    underflow      1    20%
    inexact        3    60%
    """
    source = operand(x)
    counter, size = jax.dtypes.canonicalize_dtype(int), math.prod(source.shape)
    if isinstance(size, int) and size > np.iinfo(counter).max:
        raise ValueError(
            f"x has {size:,} elements, but counts of dtype {counter} stop at "
            f"{np.iinfo(counter).max:,}. Turn on jax_enable_x64, or take stats of parts of x."
        )
    target = _dtype_or_format(dtype)
    if isinstance(target, ScaledFormat):
        if random_bits is not None:
            scale_options["random_bits"] = random_bits
        return _scaled_stats(counter, x, target, rounding, key, **scale_options)
    if scale_options:
        raise TypeError(
            f"stats takes no {', '.join(scale_options)} for {dtype}: only scaled formats have more "
            "options."
        )

    if isinstance(target, np.dtype):
        request = make_request(source, target, rounding)
    else:
        source = float_operand(x, "stats of this format")
        request = make_request(source, source.dtype, rounding, via=format_named(target))
    check_randomness(request.rounding, key=key, random_bits=random_bits)
    operands, noise = with_noise(source, key, random_bits)
    return count_losses(dataclasses.replace(request, **noise).measure, counter, *operands)


def _dtype_or_format(target: Any) -> np.dtype[Any] | AnyFormat:
    """What `astype` takes comes first, since bool and complex are no formats to round to."""
    try:
        return parse_dtype(target)
    except TypeError:
        pass
    return parse_format(target, "stats takes bool, a complex dtype, a scaled format,")


def _scaled_stats(
    counter: Any,
    x: Any,
    format: ScaledFormat,
    rounding: Any,
    key: Any,
    /,
    axis: Any = -1,
    scale_rounding: Any = None,
    **parts: Any,
) -> CastStats:
    if unknown := [name for name in parts if name not in Scales._fields]:
        raise TypeError(f"stats of a scaled format takes quantize's options, but not {unknown[0]}.")
    given = Scales(**parts)
    arguments = checked_arguments("stats", x, format, axis, rounding, scale_rounding, key, given)
    return CastStats(*_scaled_counts(counter, *arguments))


def count_losses(measure: Measure, counter: Any, data: Array, *noise: Array) -> CastStats:
    """The stats of the cast that `astype_p` would do with these operands."""
    return CastStats(*_cast_counts(measure, counter, data, *noise))


def count_stage(stage: QuantizeStage, counter: Any, x: Array, *rest: Array) -> CastStats:
    """The stats of the values that `stage_p` would quantize with these operands."""
    return CastStats(*_with_size(x.shape, scaled_losses(stage, counter, x, *rest)))


def _with_size(shape: tuple[int, ...], losses: Array) -> list[Array]:
    return [jnp.asarray(math.prod(shape)).astype(losses.dtype), *losses]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=_compat.INLINE_WHILE_TRACING)
def _cast_counts(measure: Measure, counter: Any, data: Array, *noise: Array) -> list[Array]:
    x, *noise = map(reduced.as_plain, (lax.stop_gradient(data), *noise))  # type: ignore[assignment]
    losses = counts_p.bind(x, *noise, measure=measure, counter=counter, batch_rank=0)
    return _with_size(Operand(x, measure.encoding.words_of).shape, losses)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scaled_counts(
    counter: Any, request: ScaledRequest, x: Array, given: Scales, key: Any
) -> list[Array]:
    def body(x: Array, given: Scales, key: Any) -> list[Array]:
        stage, scales = request.stage_and_scales(x, given)
        return [scaled_losses(stage, counter, *packed(x, scales, key))]

    (losses,) = on_auto_axes(body, x, ())(*lax.stop_gradient((x, given)), key)
    return _with_size(x.shape, losses)
