"""Lowering a cast to a custom call of the native kernels in csrc/."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._backends import libraries
from jaxcast._bits import lanes, randomness
from jaxcast._formats.formats import BOOL, Float, Format
from jaxcast._formats.modes import OVERFLOWS, ROUNDINGS, Cast

# In the order of `Kind` in csrc/core/format.h.
_KINDS = ("bool", "unsigned", "signed", "ieee", "fn", "fnuz", "fnu", "none", "positive")


def format_struct(format: Format) -> dict[str, int]:
    """`Format` of csrc/core/format.h, with its members in order."""
    if isinstance(format, Float):
        kind: str = format.specials
        rest = format.bits, format.mantissa_bits, format.bias, format.max_code
    else:
        kind = "bool" if format == BOOL else "signed" if format.signed else "unsigned"
        rest = 8 if format == BOOL else format.bits, 0, 0, format.max
    names = "kind", "bits", "mantissa_bits", "bias", "max_code"
    return dict(zip(names, (_KINDS.index(kind), *rest), strict=True))


def attributes(cast: Cast) -> dict[str, dict[str, int]]:
    """The structs of csrc/core/format.h, with their members in order."""
    limits = cast.limits if isinstance(cast.target, Float) else (0, 0, 0)
    modes = {
        "rounding": ROUNDINGS.index(cast.rounding),
        "overflow": OVERFLOWS.index(cast.overflow),
        "nan_code": cast.nan_code % 2**64,
        "positive_limit": limits[0],
        "negative_limit": limits[1],
        "infinite_limit": limits[2],
    }
    return {
        "source": format_struct(cast.source),
        "target": format_struct(cast.target),
        "modes": modes,
    }


def members(cast: Cast) -> tuple[int, ...]:
    """All of `attributes`, as they lie in memory."""
    return tuple(value for struct in attributes(cast).values() for value in struct.values())


def cast_array(x: Array, cast: Cast, bits: Array | None, partitioned: bool) -> Array:
    """Casts a real array."""
    operands = [array for array in (x, bits) if array is not None]
    if not partitioned:
        return _call(cast, *operands)
    # The partitioner splits a custom call along every axis but its last, so add one. Without the
    # barrier, XLA fuses that reshape with an in-place update, which then overwrites its own input.
    operands = [array[..., None] for array in lax.optimization_barrier(operands)]
    return _call(cast, *operands).reshape(x.shape)


def cast_with_seed(x: Array, cast: Cast, seed: randomness.Seed) -> Array:
    """The kernel makes each element's bits itself. It needs all of `x`."""
    row_size = math.prod(x.shape[seed.first.ndim :])
    return _call(cast, x, seed.stacked(), row_size=row_size)


def _call(cast: Cast, x: Array, *noise: Array, row_size: int = 0) -> Array:
    """How 6-bit floats lie in memory is up to XLA, so the kernels take their codes as bytes."""
    source, target = cast.source, cast.target
    x = lanes.load(x, source) if source.bits == 6 else x
    dtype = np.dtype("uint8" if target.bits == 6 else target.name)
    result = _call_p.bind(x, *noise, cast=cast, row_size=row_size, dtype=dtype)
    return lanes.store(result, target) if target.bits == 6 else result


def _uint64(value: int) -> Any:
    return _jax.ir.Attribute.parse(f"{value} : ui64")  # NumPy scalars fail from 2**63 on


@functools.cache
def _register_partitioner() -> None:
    jax.devices()  # JAX passes this on only to the plugins that have started
    jax.ffi.register_ffi_target_as_batch_partitionable(libraries.TARGET)


def _lower_call(ctx: _jax.Context, *operands: Any, cast: Cast, row_size: int, dtype: Any) -> Any:
    structs = {
        name: {member: _uint64(value) for member, value in struct.items()}
        for name, struct in attributes(cast).items()
    }
    x: Any = ctx.avals_in[0]
    extra = {}
    if _jax.is_partitioned(ctx):
        if not _jax.can_partition(x.shape):
            raise ValueError(
                "backend='custom_call' cannot be sharded when an axis has 2**31 elements or more. "
                "Reshape x, or use backend='stablehlo'."
            )
        _register_partitioner()
        extra = _jax.batch_partitioning(x.shape, len(operands))
    rule = jax.ffi.ffi_lowering(libraries.TARGET, extra_attributes=extra)
    return rule(ctx, *operands, row_size=_uint64(row_size), **structs)


# `jax.ffi.ffi_call` cannot carry a sharding rule. This primitive only ever appears in a lowering.
_call_p = _jax.primitive(
    "jaxcast_custom_call",
    lambda x, *_, cast, row_size, dtype: x.update(dtype=dtype),
    _lower_call,
)
