"""Compiles for an H100, or a B200, with no GPU present. Needs JAX's CUDA plugin."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

# An H100 SXM5, in the text form of XLA's GpuTargetConfigProto. Without a runtime version, XLA
# would emulate the fp8 instructions.
_H100 = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "runtime_version": '"13.0.0"',
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_352_320_000_000,
    **{f"block_dim_limit_{a}": n for a, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
}
# A B200 differs in these.
_B200 = _H100 | {
    "cuda_compute_capability": "{ major: 10 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 148,
    "clock_rate_ghz": 1.965,
    "l2_cache_size": 253 * 2**19,
    "device_memory_size": 178 * 2**30,
    "memory_bandwidth": 7_672_320_000_000,
}
_DESCRIPTIONS = {"H100": _H100, "B200": _B200}


class Cost(NamedTuple):
    kernels: int
    temporary_bytes: int


class Compiled(NamedTuple):
    program: jax.stages.Compiled
    dumps: dict[str, str]  # XLA's, by file name

    def dump(self, ending: str) -> list[str]:
        return [text for name, text in self.dumps.items() if name.endswith(ending)]


@functools.cache
def devices(gpu: str = "H100", count: int = 1) -> list[Any]:
    """Devices to compile for, as in a `Mesh`. They cannot run anything."""
    fields = " ".join(f"{name}: {value}" for name, value in _DESCRIPTIONS[gpu].items())
    config = f'platform_name: "CUDA" device_description_str: "{gpu}" gpu_device_info {{ {fields} }}'
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    ).devices


def _compile(
    function: Callable[..., Any], arguments: Any, gpu: str = "H100", **options: Any
) -> Any:
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices(gpu), "device"), jax.P())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    # A new function each time, or JAX's cache would leave nothing to dump.
    lowered = jax.jit(lambda *xs: function(*xs), keep_unused=True).lower(*shapes)
    return lowered.compile({"xla_gpu_autotune_level": 0, **options})


def compiled(function: Callable[..., Any], *arguments: Any, **options: Any) -> Compiled:
    """Compiles for arguments of these shapes and dtypes, under XLA's `options` or `gpu="B200"`."""
    with tempfile.TemporaryDirectory() as folder:
        dumping = {"xla_dump_emitter_re": "ptx", "xla_dump_large_constants": True}
        program = _compile(function, arguments, xla_dump_to=folder, **dumping, **options)
        files = [*Path(folder).glob("*.ptx"), *Path(folder).glob("*.txt")]
        return Compiled(program, {path.name: path.read_text() for path in files})


def cost(function: Callable[..., Any], *arguments: Any, gpu: str = "H100") -> Cost:
    """A kernel in a loop or a branch counts once."""
    program = _compile(function, arguments, gpu)
    kernels = re.findall(r" (?:fusion|custom-call)\(", _outside_fusions(program.as_text()))
    return Cost(len(kernels), program.memory_analysis().temp_size_in_bytes)


def _outside_fusions(hlo: str) -> str:
    fused = set(re.findall(r"calls=(%[\w.-]+)", hlo))
    return "".join(text for text in hlo.split("\n\n") if text.strip().split(" ")[0] not in fused)
