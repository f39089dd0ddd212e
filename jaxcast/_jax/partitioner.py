"""`custom_partitioning` from within a lowering, where JAX does not expect it.

XLA calls back while it compiles, once it has settled how every operand is split.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir

from jaxcast import _jax

#: Takes the devices, and the types of the operands and the result, each with its sharding. Gives a
#: mesh, the function for one device's shards, and the sharding that each of those arrays must have.
Partition = Callable[[Sequence[Any], Sequence[Any]], tuple[Any, Callable[..., Array], list[Any]]]


def can_call_back(ctx: _jax.Context) -> bool:
    """Whether this is a program for several CPU devices, in which `lower_partitioned` works."""
    context = ctx.module_context.axis_context
    # XLA cannot call back from a `shard_map` that leaves some axes automatic.
    if _jax.platform(ctx) != "cpu" or not isinstance(context, mlir.ShardingContext):
        return False
    if not 1 < context.num_devices <= jax.device_count("cpu"):
        return False
    # The callback's address is in the persistent cache's key, so each run would compile afresh.
    config = jax.config.values
    has_cache = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
    if has_cache and not config.get("jax_remove_custom_partitioning_ptr_from_cache_key"):
        return False
    return config.get("jax_use_shardy_partitioner", True)


def lower_partitioned(
    ctx: _jax.Context,
    *values: Any,
    whole: Callable[..., Array],
    partition: Partition,
    factors: Sequence[Sequence[str]],
    identity: str,
) -> Any:
    """Lowers the function `whole`, for XLA to replace with the one that `partition` gives.

    `factors` names the axes of each operand and then of the result, for a sharding rule.
    `identity` must differ whenever the functions do: the persistent cache cannot see them.
    """
    # JAX finds the devices only for a callback that it has seen before lowering. But shardings
    # reach XLA as places in the list of devices, so any list of the right length will do.
    context: Any = ctx.module_context.axis_context
    devices, callbacks = tuple(jax.devices("cpu")[: context.num_devices]), _Callbacks()
    ctx.module_context.add_keepalive(callbacks)
    module = ctx.module_context.replace(
        axis_context=mlir.ShardingContext(len(devices), devices), keepalives=callbacks
    )
    digest = np.frombuffer(hashlib.sha256(identity.encode()).digest(), np.uint8)
    (result,) = ctx.avals_out

    def call_back(_: Any, arguments: Sequence[Any], output: Any) -> Any:
        mesh, function, (*of_operands, of_result) = partition(devices, [*arguments[1:], output])
        shard = result.update(shape=of_result.shard_shape(output.shape))
        of_digest = jax.NamedSharding(mesh, jax.P())
        return mesh, _lowered_later(function, shard), of_result, (of_digest, *of_operands)

    *of_operands, of_result = (ArrayMapping(*names) for names in [["digest"], *factors])
    call = custom_partitioning(_lowered_later(whole, result))
    rule = SdyShardingRule(tuple(of_operands), (of_result,))
    call.def_partition(call_back, decode_shardings=False, sharding_rule=rule)
    inner = ctx.replace(module_context=module)
    results = _jax.lower_function(lambda *operands: call(digest, *operands), inner, *values)
    ctx.set_tokens_out(inner.tokens_out)
    return results


class _Callbacks(list[Any]):
    """What must live until XLA has compiled. An executable keeps it, but is serialized without."""

    def __reduce__(self) -> Any:
        return list, ()


def _lowered_later(function: Callable[..., Array], result: Any) -> Callable[..., Array]:
    """Leaves `function` to `_jax.lower_function`, whatever settings the program is compiled under.

    The new function takes the digest first, and ignores it.
    """
    bind = functools.partial(_later_p.bind, function=function, shape=result.shape)
    return lambda digest, *operands: bind(*operands, dtype=result.dtype)


_later_p: Any = _jax.primitive(
    "jaxcast_lowered_later",
    lambda *_, function, shape, dtype: jax.core.ShapedArray(shape, dtype),
    lambda ctx, *values, function, **_: _jax.lower_function(function, ctx, *values),
    sees_operands=True,
)
