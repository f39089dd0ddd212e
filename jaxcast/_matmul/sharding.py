"""Fitting a product into JAX: its result's type, any kind of mesh, `vmap`, and remat's policies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcast._cast.operands import varying_alike
from jaxcast._jax import reduced
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.operations import RESULT, Operation, RaggedDot
from jaxcast._matmul.product import Product


def forward_product(
    operation: Operation, operands: Sequence[Any], **changes: Any
) -> tuple[Product, Any]:
    """The product that gives the result, and the result's sharding. JAX checks the operands."""

    def parts(operands: Sequence[Any]) -> tuple[Array, ...]:
        dense = [_stand_in(x) if isinstance(x, Frozen) else x for x in operands]
        return dense[0], dense[1], operation.plain(*dense, **changes)

    types = jax.eval_shape(parts, operands)
    shapes, dtypes = tuple(x.shape for x in types), tuple(x.dtype for x in types)
    # The default is read now, because the block that sets it may end before the lowering.
    precision = operation.params["precision"] or jax.config.jax_default_matmul_precision
    groups = operation.axis_groups(len(shapes[0]), len(shapes[1]))
    return Product(operation, groups, shapes, dtypes, precision), types[RESULT].sharding


def _stand_in(frozen: Frozen) -> Array:
    """An array with the type of the weights' values."""
    data = frozen.stack.data
    return (data if frozen.layer is None else data[(frozen.layer,) * frozen.indexed]).astype(
        frozen.stack.dtype
    )


def left_to_the_compiler(function: Callable[..., Array], sharding: Any) -> Callable[..., Array]:
    """Runs `function` with explicit mesh axes made automatic, for a result with this sharding.

    Inside `shard_map`, its operands all vary over the same axes, so that JAX sums their gradients.
    """

    def body(*arguments: Any) -> Array:
        leaves, structure = jax.tree.flatten(arguments)
        return function(
            *jax.tree.unflatten(structure, varying_alike(*map(reduced.as_varying, leaves)))
        )

    if sharding is None or not sharding.mesh.explicit_axes:
        return body
    automatic = reduced.auto_axes(body, sharding.mesh.explicit_axes, sharding)
    return lambda *arguments: automatic(*jax.tree.map(reduced.as_plain, arguments))


def varying_like_all(x: Array, *others: Any) -> Array:
    """`x` as `left_to_the_compiler` would pass it on beside these pytrees, but for its mesh."""
    leaves = map(reduced.as_varying, jax.tree.leaves(others))
    return varying_alike(reduced.as_plain(x), *leaves)[0]


def saveable_as_a_dot(product: Product, result: Array) -> Array:
    """The forward product's result, from a `dot_general` with ones that XLA removes.

    A remat policy that would save the plain product saves this one, however the sums were taken.
    """
    if isinstance(product.operation, RaggedDot):  # which no such policy saves
        return examples_first(result)
    # A policy that leaves out dots with batch axes leaves out convolutions too.
    batch = product.groups.batch[RESULT] if product.is_dot else (0,)
    ones = lax.full_like(result, 1, shape=result.shape[: len(batch)])
    numbers = ((), ()), (batch, batch)
    return examples_first(lax.dot_general(result, ones, numbers, precision="highest"))


def examples_first(x: Array) -> Array:
    """`x`, with the axis of any `vmap` in front.

    A custom derivative's function and its rule must put that axis in the same place. Under `jit`,
    JAX takes the place from the function, and does not check it.
    """
    return lax.squeeze(lax.expand_dims(x, (0,)), (0,))


def mapped_like(x: Array, *others: Any) -> Array:
    """`x`, with the axis of any `vmap` over these pytrees.

    Examples whose gradients round differently need a result each, to get a cotangent each.
    """
    for other in jax.tree.leaves(others):
        never = jnp.any(other != other) & False  # which XLA folds
        x = lax.select(never, lax.stop_gradient(x), x)
    return x
