"""The type of an operation's result, and running a product's pieces on any kind of mesh."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxcast._cast.operands import varying_alike
from jaxcast._jax import reduced
from jaxcast._matmul.frozen import Frozen
from jaxcast._matmul.operations import RESULT, Operation, Product
from jaxcast._scaled.quantize import dequantize


def forward_product(
    operation: Operation, operands: Sequence[Any], **changes: Any
) -> tuple[Product, Any]:
    """The product that gives the result, and the result's sharding. JAX checks the operands."""

    def parts(operands: Sequence[Any]) -> tuple[Array, ...]:
        dense = [dequantize(x.weights) if isinstance(x, Frozen) else x for x in operands]
        return dense[0], dense[1], operation.plain(*dense, **changes)

    types = jax.eval_shape(parts, operands)
    shapes, dtypes = tuple(x.shape for x in types), tuple(x.dtype for x in types)
    return Product(operation, RESULT, shapes, dtypes), types[RESULT].sharding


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
