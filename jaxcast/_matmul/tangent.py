"""The tangent of a product that rounds its gradients. It can be transposed, but not run.

A `custom_vjp` would do, but under `vmap` it gives a shared operand a gradient for each example, and
sums those afterwards. This primitive records each `vmap`, so that one product can take that sum.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxcast import _jax
from jaxcast._cast.scope import own_code
from jaxcast._matmul.factors import Factor
from jaxcast._matmul.gradients import refuse_forward_mode
from jaxcast._matmul.operations import LHS, RESULT, RHS, AxisGroups, Operation, Part
from jaxcast._matmul.product import Product
from jaxcast._matmul.routes.multiply import multiply

#: The two rounded factors of a product, by their parts.
Factors = Mapping[Part, Any]


class Kept(NamedTuple):
    """What a backward pass needs."""

    operands: Mapping[Part, Any]
    rest: Sequence[Array]
    key: Array | None = None


class Backward(Protocol):
    """The backward pass of `product`, for one example. It must be hashable."""

    @property
    def product(self) -> Product: ...

    def factors(
        self, kept: Kept, cotangent: Array, wanted: Collection[Part]
    ) -> Mapping[Part, Factors]:
        """The two rounded factors of each wanted gradient."""

    def gradient(self, part: Part, factors: Factors, rest: Sequence[Array]) -> Array:
        """The product of those factors."""

    def with_scales_applied(self, factors: Factors) -> Mapping[Part, Array]:
        """Two plain arrays with the same product. One sum over examples needs those."""


def nonzero(tangents: Mapping[Part, Any]) -> dict[Part, Array]:
    return {part: it for part, it in tangents.items() if not isinstance(it, SymbolicZero)}


def tangent_of(
    result: Array, backward: Backward, tangents: Mapping[Part, Array], kept: Kept
) -> Array:
    """The result's tangent, for a `custom_jvp`, from the `nonzero` tangents of the operands."""
    if not tangents:  # Only a key or the groups' sizes had one.
        return jnp.zeros_like(result)
    leaves, structure = jax.tree.flatten((dict(tangents), kept))
    return _tangent_p.bind(*leaves, backward=backward, vmaps=(), structure=structure)


class _TangentVmap(NamedTuple):
    """A `vmap` around the product. The result has its axis first."""

    size: int
    parts: frozenset[Part]  # those whose tangents have the axis, and they have it first
    kept_axes: tuple[int | None, ...]  # for each array that is kept


def _abstract_eval(first: Any, *_: Any, backward: Backward, vmaps: Any, structure: Any) -> Any:
    product = backward.product
    shape = (*(vmap.size for vmap in reversed(vmaps)), *product.shapes[product.wanted])
    sharding = first.sharding.update(spec=jax.P())  # every mesh axis is automatic or manual here
    return first.update(shape=shape, dtype=product.dtype, weak_type=False, sharding=sharding)


def _batch(axis_data: Any, leaves: Any, axes: Any, **params: Any) -> tuple[Array, int | None]:
    """`vmaps` has the innermost first."""
    if all(axis is None for axis in axes):
        return _tangent_p.bind(*leaves, **params), None
    tangents, _ = params["structure"].unflatten(leaves)
    places, _ = params["structure"].unflatten(axes)
    moved = {it: jnp.moveaxis(x, places[it], 0) for it, x in tangents.items() if places[it]}
    parts = frozenset(part for part, axis in places.items() if axis is not None)
    vmap = _TangentVmap(axis_data.size, parts, tuple(axes[len(tangents) :]))
    leaves = *jax.tree.leaves(tangents | moved), *leaves[len(tangents) :]
    return _tangent_p.bind(*leaves, **params | {"vmaps": (*params["vmaps"], vmap)}), 0


@own_code
def _transpose(cotangent: Any, *leaves: Any, backward: Backward, vmaps: Any, structure: Any) -> Any:
    if isinstance(cotangent, _jax.Zero):
        return [None] * len(leaves)
    tangents, kept = structure.unflatten(leaves)
    arrays, kept_structure = jax.tree.flatten(kept)
    wanted = [part for part, it in tangents.items() if _jax.is_undefined_primal(it)]
    axes = [jax.tree.unflatten(kept_structure, vmap.kept_axes) for vmap in vmaps]
    at_once = [part for part in wanted if _is_one_product(backward.product, part, vmaps, axes)]

    def of_one_example(cotangent: Array, *arrays: Array) -> Any:
        kept, results = jax.tree.unflatten(kept_structure, arrays), dict[Part, Any]()
        for part, factors in backward.factors(kept, cotangent, wanted).items():
            if part in at_once:
                results[part] = backward.with_scales_applied(factors), kept.rest
            else:
                results[part] = backward.gradient(part, factors, kept.rest)
        return results

    of_all: Callable[..., Any] = of_one_example
    for vmap in vmaps:
        of_all = jax.vmap(of_all, (0, *vmap.kept_axes), axis_size=vmap.size)
    gradients = of_all(cotangent, *arrays)
    for part in wanted:
        if part in at_once:
            gradients[part] = _summed_product(backward.product, part, vmaps, *gradients[part])
        elif shared := [i for i, vmap in enumerate(reversed(vmaps)) if part not in vmap.parts]:
            gradients[part] = gradients[part].sum(shared)
    return [*map(gradients.get, tangents), *[None] * len(arrays)]


def _is_one_product(product: Product, part: Part, vmaps: Sequence[_TangentVmap], axes: Any) -> bool:
    """Whether one product is to sum an operand's gradient over the examples that share it.

    That takes a copy of the other operand for each example. So it does not pay if examples share
    that one too and it is the larger, as the weights are in an ensemble with a common input.
    """
    if part == RESULT or all(part in vmap.parts for vmap in vmaps):
        return False
    (other,) = set(product.factors) - {part}
    if all(jax.tree.leaves(kept.operands[other]) for kept in axes):
        return True
    own_size, other_size = (math.prod(product.shapes[it]) for it in (part, other))
    return isinstance(own_size - other_size, int) and own_size >= other_size


def _summed_product(
    product: Product,
    part: Part,
    vmaps: Sequence[_TangentVmap],
    arrays: Mapping[Part, Array],
    rest: Any,
) -> Array:
    """An operand's gradient, from factors and a `rest` that have the axis of every `vmap`."""
    product = product.giving(RESULT)
    for vmap in vmaps:
        mapped = tuple(it for it in (LHS, RHS) if it != part or part in vmap.parts)
        product = product.with_leading_axis(vmap.size, mapped)
        inner = product.operation
        product = product._replace(operation=_Mapped(inner.items, inner, mapped, product.groups))
    return multiply(product.giving(part), {it: Factor(x) for it, x in arrays.items()}, rest)


@dataclasses.dataclass(frozen=True)
class _Mapped(Operation):
    """An operation under `vmap`, over the leading axis of these `parts` and of any others."""

    inner: Operation
    parts: tuple[Part, ...]
    groups: AxisGroups

    def plain(self, *operands: Any, **changes: Any) -> Array:
        axes = [0 if part in self.parts else None for part in (LHS, RHS)]
        function = functools.partial(self.inner.plain, **changes)
        return jax.vmap(function, (*axes, *[0] * len(operands[2:])))(*operands)

    def axis_groups(self, lhs_rank: int, rhs_rank: int) -> AxisGroups:
        return self.groups


_tangent_p: Any = _jax.primitive(
    "jaxcast_dot_tangent",
    _abstract_eval,
    refuse_forward_mode,
    impl=refuse_forward_mode,
    batch=_batch,
    transpose=_transpose,
)
