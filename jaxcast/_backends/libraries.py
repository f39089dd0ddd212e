"""The libraries built from csrc/: finding them, checking them, and registering their handlers."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jaxlib

#: The custom calls' targets, which are also their handlers' symbols.
TARGET = "jaxcast_astype"
PRODUCT_TARGET = "jaxcast_narrow_dot"
_HANDLERS = {"cpu": (TARGET, PRODUCT_TARGET), "cuda": (TARGET,)}
_QUERIES = {"cpu": ("jaxcast_instruction_set", "jaxcast_is_fast"), "cuda": ()}
#: The version of the handlers' operands and attributes. See csrc/core/binding.h.
INTERFACE = 3

PLATFORMS = ("cpu", "cuda")


class Library(NamedTuple):
    platform: str
    path: Path | None
    problem: str | None = None  # why it cannot be used
    instruction_set: str | None = None  # that the CPU's kernels take on this processor

    @property
    def advice(self) -> str:
        compiler = "nvcc" if self.platform == "cuda" else "g++ or clang++"
        return (
            f"jaxcast's {self.platform} library {self.problem}. With {compiler} on the PATH, run "
            "`pip install --force-reinstall --no-deps .` in jaxcast's source folder."
        )


def _find(platform: str) -> Path | None:
    """Asks the installed distribution, so a checkout that shadows the package still finds it."""
    name = f"jaxcast/_lib/libjaxcast_{platform}.so"
    paths = (
        Path(str(d.locate_file(name))) for d in importlib.metadata.distributions(name="jaxcast")
    )
    return next((path for path in paths if path.exists()), None)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _problem(library: ctypes.CDLL, platform: str) -> str | None:
    versioned = hasattr(library, "jaxcast_interface")
    if not versioned or ctypes.c_int32.in_dll(library, "jaxcast_interface").value != INTERFACE:
        return "was built for another version of jaxcast"
    built_for = (ctypes.c_char_p.in_dll(library, "jaxcast_jaxlib").value or b"").decode()
    if _release(built_for) > _release(jaxlib.__version__):  # it would stop the backend starting
        return f"was built for jaxlib {built_for} or later, and this is {jaxlib.__version__}"
    if not all(hasattr(library, name) for name in _HANDLERS[platform] + _QUERIES[platform]):
        return "was built for another version of jaxcast"
    return None


@functools.cache
def load(platform: str) -> Library:
    """Registers the platform's handlers, if its library is fit for use. Starts no backend."""
    if (path := _find(platform)) is None:
        return Library(platform, None, "is not installed")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return Library(platform, path, f"cannot be loaded ({error})")
    if problem := _problem(library, platform):
        return Library(platform, path, f"at {path} {problem}")
    for target in _HANDLERS[platform]:
        handler = jax.ffi.pycapsule(getattr(library, target))
        jax.ffi.register_ffi_target(target, handler, platform=platform.replace("cuda", "CUDA"))
    if platform != "cpu":
        return Library(platform, path)
    library.jaxcast_instruction_set.restype = ctypes.c_char_p
    return Library(platform, path, instruction_set=library.jaxcast_instruction_set().decode())


def is_usable(platform: str) -> bool:
    return load(platform).problem is None


@functools.cache
def has_fast_loop(members: tuple[int, ...]) -> bool:
    """Asks the CPU's library about the `Cast` of csrc/core/format.h that has these members."""
    is_fast = ctypes.CDLL(str(load("cpu").path)).jaxcast_is_fast
    is_fast.restype = ctypes.c_bool
    return is_fast((ctypes.c_uint64 * len(members))(*members))


@functools.cache
def warn_if_broken(library: Library) -> None:
    """Once for each library. One that was never built is no fault."""
    if library.path and library.problem:
        warnings.warn(
            f"{library.advice} Until then, results are the same, but some are slower.",
            RuntimeWarning,
            stacklevel=2,
        )


# A deserialized executable is never lowered, so its handler must be there beforehand.
for _platform in PLATFORMS:
    load(_platform)
