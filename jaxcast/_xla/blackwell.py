"""Where XLA can compile `lax.scaled_dot` for block-scaled tensor cores."""

from __future__ import annotations

from typing import Any

from jax.interpreters import mlir

from jaxcast._jax import Context, platform


def has_block_scaled_cores(ctx: Context) -> bool:
    """Whether the program is for one GPU of the B200's generation.

    Older GPUs only emulate a scaled dot. XLA fails to compile one in any program for several
    devices, even inside `shard_map`.
    """
    module: Any = ctx.module_context
    is_whole = isinstance(module.axis_context, mlir.ShardingContext)
    if platform(ctx) != "cuda" or not is_whole or module.axis_context.num_devices != 1:
        return False
    devices = module.backend.devices() if module.backend else []
    return {device.compute_capability.split(".")[0] for device in devices} == {"10"}
