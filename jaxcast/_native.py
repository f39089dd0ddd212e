"""The native kernels of csrc/: finding them, choosing them, and lowering to a custom call."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxcast import _compat, _random
from jaxcast._formats import BOOL, Float, Format
from jaxcast._modes import OVERFLOWS, ROUNDINGS, Backend, Cast

#: The custom call's target, and the handler's symbol in each library.
TARGET = "jaxcast_astype"
PLATFORMS = ("cpu", "cuda")

# In the order of `Kind` in csrc/format.h.
_KINDS = ("bool", "unsigned", "signed", "ieee", "fn", "fnuz", "fnu", "none")


class Route(NamedTuple):
    platform: str
    min_size: int
    applies: Callable[[Cast], bool]


#: Where `backend="auto"` takes the native kernel. A route enters once it has passed the tests on
#: that kind of hardware, and `make bench` shows it at least twice as fast as StableHLO.
ROUTES = (
    # XLA packs 4-bit and 2-bit results one element at a time, which leaves any float arithmetic
    # before it scalar too.
    Route(
        "cpu",
        2**13,
        lambda cast: (
            cast.target.bits in (2, 4)
            and cast.source.bits <= 32
            and (isinstance(cast.source, Float) or isinstance(cast.target, Float))
        ),
    ),
)


def platform_of(device: Any) -> str:
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_cuda else device.platform


@functools.cache
def library_path(platform: str) -> Path | None:
    """Asks the installed distribution, so a checkout that shadows the package still finds it."""
    name = f"jaxcast/_lib/libjaxcast_{platform}.so"
    paths = (
        Path(str(d.locate_file(name))) for d in importlib.metadata.distributions(name="jaxcast")
    )
    return next((path for path in paths if path.exists()), None)


@functools.cache
def register(platform: str) -> None:
    """Registers a handler. Done after the backends start, a bad library cannot stop them."""
    jax.devices()
    handler = getattr(ctypes.CDLL(str(library_path(platform))), TARGET)
    name = {"cpu": "cpu", "cuda": "CUDA"}[platform]
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=name)
    jax.ffi.register_ffi_target_as_batch_partitionable(TARGET)


def route_for(cast: Cast, platform: str) -> Route | None:
    """The route by which `auto` would take this cast to an installed kernel."""
    routes = (route for route in ROUTES if route.platform == platform and route.applies(cast))
    return next(routes, None) if library_path(platform) and not cast.is_identity else None


def is_chosen(backend: Backend, cast: Cast, platform: str, size: Any) -> bool:
    if backend == "auto":
        route = route_for(cast, platform)
        return route is not None and size >= route.min_size
    if backend == "custom_call" and platform not in PLATFORMS:
        raise RuntimeError(
            "backend='custom_call' has kernels for CPU and CUDA only. Use backend='stablehlo'."
        )
    if backend == "custom_call" and not library_path(platform):
        compiler = "nvcc" if platform == "cuda" else "g++ or clang++"
        raise RuntimeError(
            f"backend='custom_call' needs jaxcast's {platform} library, which is not installed. "
            f"With {compiler} on the PATH, run `pip install --force-reinstall --no-deps .` in "
            "jaxcast's source folder. Or use backend='stablehlo', which gives the same bits."
        )
    return backend == "custom_call"


def attributes(cast: Cast) -> dict[str, dict[str, int]]:
    """The structs of csrc/format.h, with their members in order."""

    def describe(format: Format) -> dict[str, int]:
        if isinstance(format, Float):
            kind: str = format.specials
            rest = format.bits, format.mantissa_bits, format.bias, format.max_code
        else:
            kind = "bool" if format == BOOL else "signed" if format.signed else "unsigned"
            rest = 8 if format == BOOL else format.bits, 0, 0, format.max
        names = "kind", "bits", "mantissa_bits", "bias", "max_code"
        return dict(zip(names, (_KINDS.index(kind), *rest), strict=True))

    limits = cast.limits if isinstance(cast.target, Float) else (0, 0, 0)
    modes = {
        "rounding": ROUNDINGS.index(cast.rounding),
        "overflow": OVERFLOWS.index(cast.overflow),
        "nan_code": cast.nan_code % 2**64,
        "positive_limit": limits[0],
        "negative_limit": limits[1],
        "infinite_limit": limits[2],
    }
    return {"source": describe(cast.source), "target": describe(cast.target), "modes": modes}


def cast_array(
    x: Array, cast: Cast, platform: str, bits: Array | None = None, key: Array | None = None
) -> Array:
    """Casts a real array. Given a key's data, the kernel makes each element's bits itself."""
    if x.size == 0:
        return lax.full(x.shape, 0, np.dtype(cast.target.name))
    register(platform)
    if key is not None:
        seeds = _random.stacked_seed(key)
        return _call_p.bind(x, seeds, cast=cast, row_size=math.prod(x.shape[key.ndim - 1 :]))
    # The partitioner splits a custom call along every axis but its last, so add one.
    operands = [array[..., None] for array in (x, bits) if array is not None]
    return _call_p.bind(*operands, cast=cast, row_size=0).reshape(x.shape)


def _uint64(value: int) -> Any:
    return mlir.ir.Attribute.parse(f"{value} : ui64")  # NumPy scalars fail from 2**63 on


def _lower_call(ctx: mlir.LoweringRuleContext, *operands: Any, cast: Cast, row_size: int) -> Any:
    structs = {
        name: {member: _uint64(value) for member, value in struct.items()}
        for name, struct in attributes(cast).items()
    }
    x: Any = ctx.avals_in[0]
    extra = {}
    if _compat.is_partitioned(ctx):
        if not _compat.can_partition(x.shape):
            raise ValueError(
                "backend='custom_call' cannot be sharded when an axis has 2**31 elements or more. "
                "Reshape x, or use backend='stablehlo'."
            )
        extra = _compat.batch_partitioning(x.shape, len(operands))
    rule = jax.ffi.ffi_lowering(TARGET, extra_attributes=extra)
    return rule(ctx, *operands, row_size=_uint64(row_size), **structs)


# `jax.ffi.ffi_call` cannot carry a sharding rule. This primitive only ever appears in a lowering.
_call_p = Primitive("jaxcast_custom_call")
_call_p.def_abstract_eval(lambda x, *_, cast, row_size: x.update(dtype=np.dtype(cast.target.name)))
mlir.register_lowering(_call_p, _lower_call)
