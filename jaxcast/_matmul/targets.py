"""Running a function that suits itself to the hardware, which only a lowering knows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxcast import _jax
from jaxcast._matmul.operations import Product
from jaxcast._xla import blackwell


class Target(NamedTuple):
    """What a program is compiled for."""

    platform: str  # "cpu", "cuda" or "other"
    is_partitioned: bool = False
    has_block_scaled_cores: bool = False


def for_the_target(function: Callable[..., Array], product: Product, *arguments: Any) -> Array:
    """`function(target, *arguments)`, which gives what `product` does. It has no derivative."""
    leaves, structure = jax.tree.flatten(arguments)

    def of_leaves(target: Target, *leaves: Array) -> Array:
        return function(target, *jax.tree.unflatten(structure, leaves))

    shape = product.shapes[product.wanted]
    return _product_p.bind(*leaves, function=of_leaves, shape=shape, dtype=product.dtype)


def _abstract_eval(first: Any, *_: Any, function: Any, shape: Any, dtype: Any) -> Any:
    sharding = first.sharding.update(spec=jax.P())  # every mesh axis is automatic or manual here
    return first.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _lower(ctx: _jax.Context, *operands: Any, function: Any, **_: Any) -> Any:
    target = Target(
        _jax.platform(ctx), _jax.is_partitioned(ctx), blackwell.has_block_scaled_cores(ctx)
    )
    return _jax.lower_function(functools.partial(function, target), ctx, *operands)


def _batch(
    axis_data: Any, operands: Any, axes: Any, function: Any, shape: Any, dtype: Any
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _product_p.bind(*operands, function=function, shape=shape, dtype=dtype), None

    def mapped(target: Target, *leaves: Array) -> Array:
        return jax.vmap(functools.partial(function, target), tuple(axes))(*leaves)

    shape = (axis_data.size, *shape)
    return _product_p.bind(*operands, function=mapped, shape=shape, dtype=dtype), 0


# The passes know a product of ours by the "dot" in this name.
_product_p: Any = _jax.primitive("jaxcast_dot", _abstract_eval, _lower, batch=_batch)
