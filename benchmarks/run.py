"""Runs the benchmark, and prints its tables."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import casts
import compiling_narrow
import experts
import fast_paths
import features
import functions
import jax
import loading
import lone_casts
import mixed_precision
import narrow
import optimizer
import precision
import scaled
import training
import whole

from jaxcast._backends import libraries

DOCS = Path(__file__).parent.parent / "docs"
SIZE, GPU_SIZE = 2**21, 2**28
PARTS = (
    "bandwidth",
    "peers",
    "defaults",
    "lone",
    "routes",
    "paths",
    "narrow",
    "experts",
    "overheads",
    "features",
    "scaled",
    "programs",
    "compiling",
    "loading",
    "recipes",
    "autocast",
    "optimizer",
    "functions",
    "precision",
)


def setup() -> str:
    hardware = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        info = Path("/proc/cpuinfo")
        named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        hardware = f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores"
    found = {
        name: module for name, module in casts.PEERS.items() if importlib.util.find_spec(module)
    }
    modules = ["jax", "numpy", "ml_dtypes", *found.values()]
    versions = ", ".join(f"{module} {importlib.metadata.version(module)}" for module in modules)
    skipped = "".join(
        f" {name} is not installed, so it is skipped." for name in casts.PEERS if name not in found
    )
    return f"{hardware}; Python {platform.python_version()}, {versions}.{skipped}"


def plot(results: dict[casts.Case, dict[str, float]]) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 7), layout="constrained")
    styles = {
        "floor": "k|",
        "auto": "C0o",
        "jnp": "C1s",
        "PyTorch": "C2^",
        "NumPy": "C3D",
        "gfloat": "C4v",
    }
    for name, style in styles.items():
        rows = [(times[name], row) for row, times in enumerate(results.values()) if name in times]
        if rows:
            label = {"auto": "jaxcast"}.get(name, name)
            axes.plot(
                *zip(*rows, strict=True),
                style,
                label=label,
                markersize=11 if name == "floor" else 6,
            )
    axes.set_yticks(range(len(results)), map(str, results))
    axes.set(xscale="log", xlabel="nanoseconds per element (less is better)")
    axes.set_title(f"2²¹ elements on CPU, jax {jax.__version__}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(styles))
    figure.savefig(DOCS / "performance.png", dpi=90)


def sections(parts: list[str], write: bool) -> Iterator[str]:
    yield setup()
    if jax.default_backend() != "cpu":
        yield casts.bandwidth_table(GPU_SIZE)
        return
    if "bandwidth" in parts:
        yield casts.bandwidth_table(SIZE)
    if "peers" in parts:
        results = {case: casts.measure(case, SIZE) for case in casts.CASES}
        yield f"Nanoseconds per element, at 2²¹ elements:\n\n{casts.peers_table(results)}"
        if write:
            plot(results)
    if "defaults" in parts:
        yield casts.default_casts_table(SIZE)
    if "routes" in parts and libraries.is_usable("cpu"):
        yield casts.routes_table(SIZE)
        yield lone_casts.eager_routes_table(SIZE)
    if "lone" in parts and libraries.is_usable("cpu"):
        yield lone_casts.lone_casts_table(SIZE)
    if "paths" in parts:
        yield fast_paths.fast_paths_table(SIZE)
    if "narrow" in parts:
        yield narrow.chain_table()
        yield narrow.chain_table(narrow.MANY_ROWS, peers=False)
        yield narrow.small_model_table()
    if "experts" in parts:
        yield experts.cpu_table()
        if importlib.util.find_spec("jax_cuda13_plugin"):
            yield experts.h100_table()
    if "overheads" in parts:
        yield casts.overheads_table(SIZE)
    if "features" in parts:
        yield features.features_table(SIZE)
    if "scaled" in parts:
        yield scaled.scaled_table(SIZE)
    if "programs" in parts:
        yield whole.programs_table(1024)
    if "compiling" in parts:
        yield whole.compile_table()
        yield compiling_narrow.compiling_table()
    if "recipes" in parts:
        yield training.recipes_table(512, 1024)
    if "autocast" in parts:
        yield mixed_precision.cpu_table()
        if importlib.util.find_spec("jax_cuda13_plugin"):
            yield mixed_precision.h100_table()
            yield mixed_precision.recipes_h100_table()
        if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
            import trained_language_models
            import trained_models

            yield trained_language_models.divergence_table()
            yield trained_models.errors_table()
    if "optimizer" in parts:
        yield optimizer.optimizer_table()
    if "functions" in parts:
        yield functions.functions_table()
    if "precision" in parts:
        yield precision.float64_table()
        yield precision.emulate_table()
        yield precision.audit_table()
    if "loading" in parts and sys.platform == "linux":
        yield loading.loading_table()
    if "quantizing" in parts:
        from quantizing import quantizing_tables

        yield from quantizing_tables()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = *PARTS, "quantizing"  # That one downloads models and is slow, so it must be named.
    parser.add_argument("--only", nargs="+", choices=choices, default=PARTS, help="CPU tables")
    parser.add_argument(
        "--write", action="store_true", help="replace the docs' plot, or on a GPU their table"
    )
    options = parser.parse_args()
    texts = []
    for text in sections(options.only, options.write):
        print(text, end="\n\n", flush=True)
        texts.append(text)
    if options.write and jax.default_backend() != "cpu":
        marker = "<!-- bench: gpu -->"
        page = DOCS / "performance.md"
        before, _, after = page.read_text(encoding="utf-8").split(marker)
        page.write_text("\n\n".join([before + marker, *texts, marker + after]), encoding="utf-8")


if __name__ == "__main__":
    main()
