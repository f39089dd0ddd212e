"""The forward value of a product with a `Quantized` weight.

It is a primitive, because only a lowering knows the platform and the sharding, and sees the rows
that `vmap` has added. The lowering takes one of three routes:

    few rows, on a CPU     the native kernel                       narrow_kernel.py
    few rows, elsewhere    decoding inside a sum                   narrow_stablehlo.py
    many rows              a product with a wide copy of a weight  narrow_stablehlo.py
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcast import _jax
from jaxcast._backends import choice
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import optional, varying_alike
from jaxcast._cast.scope import own_code
from jaxcast._jax import reduced
from jaxcast._matmul import narrow_kernel, narrow_stablehlo
from jaxcast._matmul.narrow_axes import Axes, taken_from_stack
from jaxcast._scaled.quantized import Quantized

#: Up to this many rows, a product costs what it takes to read the weight, so that stays narrow.
FEW_ROWS = 8


@own_code
def narrow_dot(
    x: ArrayLike,
    q: Quantized,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike,
    dtype: DTypeLike,
    *,
    index: ArrayLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`lax.dot_general(x, dequantize(q))` as `dtype`, up to the rounding of sums. No derivative.

    With an `index`, `q` is a stack of weights, and the product is with `q[index]`. The native
    kernel reads that in place, where XLA would copy it.
    """
    x, dtype = jnp.asarray(x), np.dtype(dtype)
    weight = jax.typeof(q.data)
    if index is not None:
        index = jnp.where(index < 0, index + q.shape[0], index).astype(np.int32)  # type: ignore[operator]
        weight = weight.update(shape=weight.shape[1:], sharding=_without_first_axis(weight))
    axes = Axes.checked(dimension_numbers, x.shape, weight.shape)
    parts, structure = jax.tree.flatten(q)

    def bind(*operands: Array) -> Array:
        hashable = tuple(precision) if isinstance(precision, list) else precision
        return narrow_dot_p.bind(
            *varying_alike(*operands),
            structure=structure,
            axes=axes,
            precision=hashable,
            dtype=dtype,
        )

    operands = [x, *map(jnp.asarray, parts), *optional(index)]
    meshes = (jax.typeof(operand).sharding.mesh for operand in operands)
    if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        # Blocks may straddle shards, which explicit sharding cannot describe.
        if out_sharding is None:
            out_sharding = jax.NamedSharding(mesh, _result_spec(axes, jax.typeof(x), weight))
        bind = reduced.auto_axes(bind, mesh.explicit_axes, out_sharding)
    return bind(*operands)


def _without_first_axis(aval: Any) -> Any:
    return aval.sharding.update(spec=jax.P(*tuple(aval.sharding.spec)[1:]))


def _result_spec(axes: Axes, x: Any, weight: Any) -> Any:
    """Each axis is split as in its operand, unless an earlier one uses the same mesh axis."""
    spec: list[Any] = []
    for names in axes.of_result(tuple(x.sharding.spec), tuple(weight.sharding.spec)):
        is_used = set(jax.tree.leaves(names)) & set(jax.tree.leaves(spec))
        spec.append(None if is_used else names)
    return jax.P(*spec)


def _unpacked(structure: Any, operands: Any) -> tuple[Any, Quantized, Any]:
    """The rows, the weight, and the index or None."""
    x, *rest = operands
    parts, index = rest[: structure.num_leaves], rest[structure.num_leaves :]
    return x, jax.tree.unflatten(structure, parts), index[0] if index else None


def _abstract_eval(*operands: Any, structure: Any, axes: Axes, precision: Any, dtype: Any) -> Any:
    x, q, index = _unpacked(structure, operands)
    shape = axes.of_result(x.shape, q.shape if index is None else q.shape[1:])
    sharding = x.sharding.update(spec=jax.P())  # `narrow_dot` has left no explicit axes
    return x.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _batch(
    axis_data: Any, operands: Any, mapped: Any, *, axes: Axes, structure: Any, **params: Any
) -> tuple[Array, int | None]:
    bind = functools.partial(narrow_dot_p.bind, structure=structure, **params)
    if all(axis is None for axis in mapped):
        return bind(*operands, axes=axes), None
    x, *rest = operands
    if mapped[0] is not None:
        x = jnp.moveaxis(x, mapped[0], 0)
    if all(axis is None for axis in mapped[1:]):
        return bind(x, *rest, axes=axes.with_new_rows()), len(axes.x_batch)

    def weight_parts(*rest: Array) -> list[Array]:
        _, q, index = _unpacked(structure, (None, *rest))
        return jax.tree.leaves(taken_from_stack(q, index))

    parts = jax.vmap(weight_parts, tuple(mapped[1:]), axis_size=axis_data.size)(*rest)
    if mapped[0] is None:
        return bind(x, *parts, axes=axes.with_new_outputs()), x.ndim - len(axes.x_summed)
    return bind(x, *parts, axes=axes.with_new_batch()), 0


def _lower(
    ctx: _jax.Context, *operands: Any, structure: Any, axes: Axes, precision: Any, dtype: Any
) -> Any:
    platform, partitioned = _jax.platform(ctx), _jax.is_partitioned(ctx)

    def product(*operands: Array) -> Array:
        x, q, index = _unpacked(structure, operands)
        wide = np.dtype(np.float64 if np.float64 in (x.dtype, dtype) else np.float32)
        rows = math.prod(x.shape[axis] for axis in axes.x_free(x.ndim))
        is_few = isinstance(rows, int) and 0 < rows <= FEW_ROWS
        if is_few and wide == np.float32 and not partitioned:
            call = narrow_kernel.plan(x.shape, q, axes, stacked=index is not None)
            if call and choice.has_product_kernel(platform):
                return astype(narrow_kernel.multiply(call, x, q, index), dtype)
        q = taken_from_stack(q, index)
        if is_few:
            result = narrow_stablehlo.decoding_in_sum(x, q, axes, wide, platform)
        else:
            result = narrow_stablehlo.with_wide_weight(
                x, q, axes, wide, platform, precision, partitioned
            )
        return astype(result, dtype)

    return _jax.lower_function(product, ctx, *operands)


#: Operands: the rows, the leaves of the weight's pytree `structure`, and any index.
narrow_dot_p = _jax.primitive("jaxcast_narrow_dot", _abstract_eval, _lower, batch=_batch)
