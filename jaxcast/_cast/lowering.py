"""What the primitive computes: complex parts, randomness, checks and the choice of backend."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from jax import Array, lax

from jaxcast import _jax
from jaxcast._backends import custom_call, producers, stablehlo
from jaxcast._backends.choice import native_from
from jaxcast._backends.stablehlo.guarded import Producer
from jaxcast._cast import checks
from jaxcast._cast.operands import Operand, parts
from jaxcast._cast.request import Request
from jaxcast._formats.formats import Float, format_of
from jaxcast._formats.modes import Cast
from jaxcast._xla import scheduling
from jaxcast._xla.eager import is_program_of
from jaxcast._xla.partitioning import axes_whose_shards_all_get_here


class _Plan(NamedTuple):
    """How one cast is lowered."""

    request: Request
    platform: str  # whose instructions the body may rely on; "other" for none
    native: bool = False
    partitioned: bool = False
    producer: Producer = "unknown"
    shards: tuple[Any, ...] = ()  # for `raise`: the axes over which every shard makes this cast


def lower_astype(ctx: _jax.Context, *operands: Any, **params: Any) -> Any:
    """Plans a cast, in view of its operand. Casts with the same plan share their lowering."""
    request, platform = Request(**params), _jax.platform(ctx)
    source = Operand(ctx.avals_in[0], request.words_of)
    cast, partitioned = request.cast(source.dtype), _jax.is_partitioned(ctx)
    if _jax.is_exporting(ctx):
        _check_exportable(request, cast)
        plan = _Plan(request, platform)
    else:
        # A kernel knows its elements' indices only if it has the whole array.
        awkward = request.noise in ("key", "seed") or not _jax.can_partition(source.shape)
        eager = not partitioned and _is_whole_program(ctx, request, source)
        least = native_from(
            request.backend, cast, platform, splits_badly=partitioned and awkward, eager=eager
        )
        native = least is not None and math.prod(source.shape) >= least
        plan = _Plan(request, platform, native, partitioned, producers.producer(ctx, operands[0]))
        if checks.can_fire(request.overflow, cast):
            plan = plan._replace(shards=axes_whose_shards_all_get_here())
    return _jax.lower_function(functools.partial(_planned_p.bind, plan=plan), ctx, *operands)


def _is_whole_program(ctx: _jax.Context, request: Request, source: Operand) -> bool:
    """Whether the call is eager, and one call of a kernel would do all of its work."""
    is_real = "c" not in (source.dtype.kind, request.dtype.kind)
    return is_real and request.via is None and is_program_of(ctx, "jaxcast_astype")


def _check_exportable(request: Request, cast: Cast) -> None:
    if checks.can_fire(request.overflow, cast):
        mode, cure = "overflow='raise'", "Saturate, and return jaxcast.stats(x, dtype) too."
    elif request.backend == "custom_call":
        mode, cure = "backend='custom_call'", "Use backend='stablehlo': it gives the same bits."
    else:
        return
    raise ValueError(f"A cast with {mode} cannot be exported. {cure}")


def _cast_real(plan: _Plan, x: Array, noise: Array | None) -> Array:
    request, platform = plan.request, plan.platform
    cast = request.cast(x.dtype)
    if plan.native and x.size == 0:
        return lax.full(x.shape, 0, format_of(request.dtype).name)
    if plan.native and not plan.partitioned and (seed := request.encoding.seed(noise)):
        return custom_call.cast_with_seed(x, cast, seed)
    bits = request.encoding.bits_from(request.encoding.noise_arrays(noise, x.shape))
    if plan.native:
        return custom_call.cast_array(x, cast, bits, plan.partitioned)
    if request.via is None:
        return stablehlo.cast_array(x, cast, bits, platform, plan.producer)
    home = format_of(request.dtype)
    assert isinstance(home, Float)
    return stablehlo.round_array(x, cast, home, request.nan is None, bits, platform)


def portable(request: Request, data: Array, noise: Array | None = None) -> Array:
    """The cast in `lax` operations that mean the same to every compiler."""
    return _body(_Plan(request, "other"), data, noise)


def _body(plan: _Plan, data: Array, noise: Array | None = None) -> Array:
    data = scheduling.unfolded(data, plan.platform, plan.producer == "constant")
    request, source = plan.request, Operand(data, plan.request.words_of)
    x = source.value()
    if checks.can_fire(request.overflow, request.cast(x.dtype)):
        checks.trace_check(request, plan.platform, plan.shards, data, noise)
    first, *second = (_cast_real(plan, part, noise) for part in parts(x))
    if request.dtype.kind == "c":
        return lax.complex(first, second[0] if second else lax.full_like(first, 0))
    return first | second[0] if second else first


def _planned_shape(x: Any, *_: Any, plan: _Plan) -> Any:
    shape = Operand(x, plan.request.words_of).shape
    return x.update(shape=shape, dtype=plan.request.dtype, sharding=None)


def _lower_planned(ctx: _jax.Context, *operands: Any, plan: _Plan) -> Any:
    return _jax.lower_function(functools.partial(_body, plan), ctx, *operands)


# JAX lowers this once for each plan and shape. It only ever appears in a lowering.
_planned_p = _jax.primitive("jaxcast_planned", _planned_shape, _lower_planned)
