"""`python -m jaxcast`: holds every backend on this machine against the reference."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import itertools
import platform
import sys
from collections.abc import Sequence
from typing import Any

import jax
from tqdm import tqdm

from jaxcast._backends import choice, libraries
from jaxcast._formats.formats import FORMATS, Format
from jaxcast._selfcheck import samples


def _first_devices() -> list[Any]:
    """One device of each platform."""
    devices = jax.devices()[:1]
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
        devices += jax.devices("cpu")[:1]
    return list(dict.fromkeys(devices))


def _print_setup() -> None:
    versions = [f"Python {platform.python_version()}"]
    for name in ("jaxcast", "jax", "jaxlib", "numpy", "ml_dtypes"):
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        versions.append(f"{name} {found.version if found else '(not installed)'}")
    print("Versions:", ", ".join(versions))
    devices = (f"{len(jax.devices(d.platform))} x {d.device_kind}" for d in _first_devices())
    print("Devices:", ", ".join(devices))
    present = [choice.platform_of(device) for device in _first_devices()]
    for name, path, problem, instruction_set in map(libraries.load, libraries.PLATFORMS):
        unchecked = "" if name in present else " (no such device here, so not checked)"
        state = f"not usable: the library {problem}" if problem else f"{path}{unchecked}"
        print(f"Native {name} kernel: {state if path else 'not built'}")
        if instruction_set:
            print(f"  for this processor: {instruction_set}")


def _modes(source: Format, target: Format, turn: int, full: bool) -> list[dict[str, Any]]:
    """Every distinct mode; or the default, and one that changes from pair to pair."""
    modes = samples.distinct_modes(source, target)
    return modes if full else [{}, modes[turn % len(modes)]]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxcast", description=__doc__)
    parser.add_argument(
        "--full", action="store_true", help="check every mode of each pair, not two (minutes)"
    )
    parser.add_argument(
        "--source", action="append", choices=FORMATS, metavar="DTYPE", help="check only from DTYPE"
    )
    options = parser.parse_args(arguments)
    _print_setup()

    pairs = list(
        itertools.product(map(FORMATS.__getitem__, options.source or FORMATS), FORMATS.values())
    )
    failed = False
    for device, backend in itertools.product(_first_devices(), ("stablehlo", "custom_call")):
        name = choice.platform_of(device)
        if backend == "custom_call" and not libraries.is_usable(name):
            continue
        label, casts, mismatches = f"{backend} on {name}", 0, 0
        with jax.enable_x64(True), jax.default_device(device):
            for turn, (source, target) in enumerate(tqdm(pairs, label, unit="pair", leave=False)):
                modes = _modes(source, target, turn, options.full)
                casts += len(modes)
                for problem in samples.check(source, target, modes, backend):
                    tqdm.write(f"MISMATCH, {label}: {problem}")
                    mismatches += 1
        print(f"{label}: {casts - mismatches} of {casts} casts match, over {len(pairs)} pairs")
        failed |= mismatches > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
