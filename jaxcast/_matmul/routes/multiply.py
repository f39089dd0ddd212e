"""The way into the routes.

It is a primitive, because only a lowering knows the platform and the sharding, and sees the rows
that `vmap` has added.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._cast.astype import astype
from jaxcast._matmul.factors import Factor, Frozen
from jaxcast._matmul.operations import Part
from jaxcast._matmul.product import Product
from jaxcast._matmul.routes import table
from jaxcast._matmul.routes.task import Machine, Task
from jaxcast._scaled.blocks import at_rank
from jaxcast._scaled.quantize import with_derivative_of


def multiply(product: Product, factors: Mapping[Part, Any], rest: Sequence[Array]) -> Array:
    """The product of two factors, of which one may be `Frozen`. `rest` are any further operands."""
    if isinstance(factors[product.factors[0]], Frozen):
        product = product.of(*reversed(product.factors))

    def model(first: Factor, second: Any, rest: Sequence[Array]) -> Array:
        if isinstance(second, Frozen):
            rows = first.dense(product.dtypes[product.factors[0]])
            return times_frozen(product, rows, second, rest)
        operands = (factor.dense(product.sum_dtype) for factor in (first, second))
        return astype(product.sum(*operands, *rest, dtype=product.sum_dtype), product.dtype)

    exact = functools.partial(_bind, product, ())
    return with_derivative_of(model, exact)(*(factors[part] for part in product.factors), rest)


def times_frozen(product: Product, x: Array, frozen: Frozen, rest: Sequence[Array]) -> Array:
    """Linear in `x`, with derivatives in both directions that read the weights as they are."""
    return _bind(product, (), Factor(x), frozen, rest)


class _Vmap(NamedTuple):
    """A `vmap` around the product. It has given a leading axis to some factors, and to the rest."""

    size: int
    maps_first: bool
    maps_second: bool


def _bind(product: Product, vmaps: tuple[_Vmap, ...], *operands: Any) -> Array:
    """`vmaps` has the innermost first. `operands` are the two factors and the rest."""
    leaves, structure = jax.tree.flatten(operands)
    return _product_p.bind(*leaves, product=product, vmaps=vmaps, structure=structure)


def _abstract_eval(first: Any, *_: Any, product: Product, vmaps: Any, structure: Any) -> Any:
    shape = (*(vmap.size for vmap in reversed(vmaps)), *product.shapes[product.wanted])
    sharding = first.sharding.update(spec=jax.P())  # every mesh axis is automatic or manual here
    return first.update(shape=shape, dtype=product.dtype, weak_type=False, sharding=sharding)


def _lower(ctx: _jax.Context, *leaves: Any, product: Product, vmaps: Any, structure: Any) -> Any:
    def of_leaves(*leaves: Array) -> Array:
        return _under_vmaps(Task(Machine.of(ctx), product, *structure.unflatten(leaves)), vmaps)

    return _jax.lower_function(of_leaves, ctx, *leaves)


def _under_vmaps(task: Task, vmaps: Sequence[_Vmap]) -> Array:
    """With frozen weights it is all one larger dot, so that the table counts every row."""
    target, product, *operands = task
    rounds_each_example = target.has_block_scaled_cores and task.first.rounder is not None
    if product.is_dot and isinstance(task.second, Frozen) and not rounds_each_example:
        for size, *maps in vmaps:
            mapped = [part for part, it in zip(product.factors, maps, strict=True) if it]
            product = product.with_leading_axis(size, mapped)
        vmaps = ()

    def function(*operands: Any) -> Array:
        return _computed(Task(target, product, *operands))

    for vmap in vmaps:
        function = jax.vmap(function, _leading_axes(vmap, task.second), axis_size=vmap.size)
    return function(*operands)


def _computed(task: Task) -> Array:
    """The product, with NaN for each sum that meets a missing entry of the weights."""
    product, frozen = task.product, task.second
    if not isinstance(frozen, Frozen) or frozen.missing is None:
        return table.computed(task)
    result = table.computed(task._replace(second=dataclasses.replace(frozen, missing=None)))
    missing = at_rank(frozen.missing, len(frozen.shape)).any(task.axes[1].summed, keepdims=True)
    return jnp.where(product.placed(product.factors[1], missing), np.nan, result)


def _has_an_index(factor: Any) -> bool:
    return isinstance(factor, Frozen) and factor.layer is not None


def _leading_axes(vmap: _Vmap, second: Any) -> tuple[Any, ...]:
    """Which operands have this `vmap`'s axis. Of weights with an index, only the index has it."""
    of_second: Any = 0 if vmap.maps_second else None
    if vmap.maps_second and _has_an_index(second):
        of_second = dataclasses.replace(jax.tree.map(lambda _: 0, second), stack=None)
    return 0 if vmap.maps_first else None, of_second, 0


def _batch(
    axis_data: Any, leaves: Any, axes: Any, *, product: Product, vmaps: Any, structure: Any
) -> tuple[Array, int | None]:
    operands, places = structure.unflatten(leaves), structure.unflatten(axes)
    if all(axis is None for axis in axes):
        return _bind(product, vmaps, *operands), None
    vmap = _Vmap(axis_data.size, *(bool(jax.tree.leaves(it)) for it in places[:2]))
    maps_a_stack = _has_an_index(operands[1]) and bool(jax.tree.leaves(places[1].stack))
    leading = _leading_axes(vmap, None if maps_a_stack else operands[1])
    in_front = jax.vmap(
        lambda *it: structure.unflatten(it), tuple(axes), leading, axis_size=vmap.size
    )
    first, second, rest = in_front(*leaves)
    if maps_a_stack:
        second = _as_one_stack(second)
    return _bind(product, (*vmaps, vmap), first, second, rest), 0


def _as_one_stack(each: Frozen) -> Frozen:
    """For weights whose stack and index both have a leading axis of examples."""
    assert each.layer is not None
    count = math.prod(each.stack.shape[1 : 1 + each.indexed])
    example = lax.broadcasted_iota(np.int32, each.layer.shape, 0)
    return dataclasses.replace(each, layer=example * count + each.layer, indexed=each.indexed + 1)


def _jvp(leaves: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    """Only `times_frozen` comes here, or to `_transpose`."""
    tangent = _product_p.bind(_jax.instantiate_zeros(tangents[0]), *leaves[1:], **params)
    return _product_p.bind(*leaves, **params), tangent


def _transpose(cotangent: Any, *leaves: Any, product: Product, vmaps: Any, structure: Any) -> Any:
    _, frozen, rest = structure.unflatten(leaves)
    # The barrier stops XLA from widening these weights early, or only once for both passes.
    cotangent, frozen = lax.optimization_barrier((_jax.instantiate_zeros(cotangent), frozen))
    backward = product.of(product.wanted, product.factors[1])
    everywhere = tuple(vmap._replace(maps_first=True) for vmap in vmaps)
    gradient = _bind(backward, everywhere, Factor(cotangent), frozen, rest)
    shared = [axis for axis, vmap in enumerate(reversed(vmaps)) if not vmap.maps_first]
    return [gradient.sum(shared) if shared else gradient, *[None] * (len(leaves) - 1)]


_product_p: Any = _jax.primitive(
    "jaxcast_dot", _abstract_eval, _lower, batch=_batch, jvp=_jvp, transpose=_transpose
)
