"""The one place that chooses between StableHLO and a native kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxcast._backends import custom_call, libraries
from jaxcast._formats.formats import FLOAT32, Float, Integer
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


def _beats_stablehlo(cast: Cast) -> bool:
    """The portable loops are not known to. Nor are any for 6-bit floats, which XLA must unpack."""
    source, target = cast.source, cast.target
    if libraries.load("cpu").instruction_set not in ("AVX2", "AVX-512") or 6 in (
        source.bits,
        target.bits,
    ):
        return False
    # From a whole byte or more, XLA has less to do than a kernel that goes by way of float32.
    if isinstance(source, Integer) and source.bits == 8 and target != FLOAT32:
        return False
    if isinstance(source, Integer) and source.bits == 32 and target.bits < 16:
        return False
    return libraries.has_fast_loop(custom_call.members(cast))


#: Further routes for an eager call, which has nothing to fuse with. These need only be faster.
EAGER_ROUTES = (Route("cpu", 2**13, _beats_stablehlo),)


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
    """Whether products of few rows with narrow weights can take a native kernel."""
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
