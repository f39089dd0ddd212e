"""What XLA does with narrow products on each generation of GPU."""

from __future__ import annotations

from typing import Any

from jaxcast._jax import Context, is_whole_program, platform

_HOPPER, _BLACKWELL = "9", "10"


def _generations(ctx: Context) -> set[str]:
    """A program for CUDA may be lowered on a machine whose devices are CPUs, which have none."""
    backend = ctx.module_context.backend
    devices = backend.devices() if backend and platform(ctx) == "cuda" else []
    return {getattr(device, "compute_capability", "").split(".")[0] for device in devices}


def has_block_scaled_cores(ctx: Context) -> bool:
    """Whether the program is for one GPU of the B200's generation.

    Older GPUs only emulate a scaled dot. XLA fails to compile one in any program for several
    devices, even inside `shard_map`.
    """
    context: Any = ctx.module_context.axis_context
    return is_whole_program(ctx) and context.num_devices == 1 and _generations(ctx) == {_BLACKWELL}


def ignores_float8_precision(ctx: Context) -> bool:
    """On an H100, XLA's own kernels sum fp8 with fast accumulation at any `precision`."""
    return _HOPPER in _generations(ctx)
