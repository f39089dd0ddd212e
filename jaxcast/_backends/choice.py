"""The one place that chooses between StableHLO and a native kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxcast._backends import custom_call, libraries
from jaxcast._formats.formats import BFLOAT16, FLOAT16, FLOAT32, Float, Format
from jaxcast._formats.modes import Backend, Cast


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


def _is_trivial(source: Format, target: Format) -> bool:
    """Whether StableHLO has less to do than the kernel, which goes by way of float32."""
    if source.name in ("int8", "uint8"):
        return target != FLOAT32
    if source.name == "int32":
        return target.bits == 8  # Only here can StableHLO leave out the rounding to odd.
    return source.name == "float8_e5m2" and target in (FLOAT16, BFLOAT16)


def _beats_stablehlo(cast: Cast) -> bool:
    """Whether the CPU's kernel is the faster way to do a cast that stands alone."""
    if libraries.load("cpu").instruction_set not in ("AVX2", "AVX-512"):
        return False  # The portable loops have not been timed on the processors that need them.
    if 6 in (cast.source.bits, cast.target.bits):
        return False  # XLA must first turn these into bytes, or out of them.
    if _is_trivial(cast.source, cast.target):
        return False
    return libraries.has_fast_loop(custom_call.members(cast))


#: Further routes for an eager call, which has nothing to fuse with. These need only be faster.
EAGER_ROUTES = (Route("cpu", 2**15, _beats_stablehlo),)


def platform_of(device: Any) -> str:
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_cuda else device.platform


def native_from(
    backend: Backend, cast: Cast, platform: str, *, splits_badly: bool = False, eager: bool = False
) -> int | None:
    """The fewest elements at which a cast takes the native kernel, or None if it never does.

    A cast `splits_badly` if the compiler may spread it over devices, and a kernel would then need
    its random bits stored, or could not be split. It is `eager` if it is a whole program, on one
    device.
    """
    if backend == "custom_call":
        _require(platform)
        return 0
    candidates = ROUTES + EAGER_ROUTES if eager else ROUTES
    routes = [route for route in candidates if route.platform == platform and route.applies(cast)]
    if backend != "auto" or splits_badly or cast.is_identity or not routes:
        return None
    libraries.warn_if_broken(libraries.load(platform))
    return min(route.min_size for route in routes) if libraries.is_usable(platform) else None


def has_product_kernel(platform: str) -> bool:
    """Whether products with narrow weights can take a native kernel."""
    if platform != "cpu":
        return False
    libraries.warn_if_broken(libraries.load(platform))
    return libraries.is_usable(platform)


def _require(platform: str) -> None:
    if platform not in libraries.PLATFORMS:
        raise RuntimeError(
            "backend='custom_call' has kernels for CPU and CUDA only. Use backend='stablehlo'."
        )
    if not libraries.is_usable(platform):
        raise RuntimeError(
            f"Cannot use backend='custom_call': {libraries.load(platform).advice} Or use "
            "backend='stablehlo', which gives the same bits."
        )
