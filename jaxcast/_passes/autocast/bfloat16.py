"""A product of bfloat16 operands, whose result is rounded or stays a float32 sum."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxcast import _compat
from jaxcast._cast.astype import astype
from jaxcast._interp.rewriter.passes import REPLACEABLE_SCOPE
from jaxcast._matmul.operations import LHS, Convolution, Dot, Operation


def rounded_sum(operation: Operation, operands: Sequence[Array]) -> Array:
    """XLA sums in float32, and rounds once."""
    with jax.named_scope(REPLACEABLE_SCOPE):
        return _sum(operation, operands, jnp.bfloat16)


def float32_sum(operation: Operation, operands: Sequence[Array]) -> Array:
    """Its derivatives are those of `rounded_sum`.

    JAX's own would give a float32 result a float32 cotangent, and so widen both backward products.
    """
    with jax.named_scope(REPLACEABLE_SCOPE):
        return _float32_sum(operation, *operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _float32_sum(operation: Operation, *operands: Array) -> Array:
    return _sum(operation, operands, np.float32)


def _with_tangent(operation: Operation, operands: Any, tangents: Any) -> tuple[Array, Array]:
    terms = [
        rounded_sum(operation, [*operands[:side], tangents[side], *operands[side + 1 :]])
        for side in (0, 1)
        if not isinstance(tangents[side], SymbolicZero)
    ]
    tangent = astype(functools.reduce(operator.add, terms), np.float32)
    return _float32_sum(operation, *operands), tangent


_float32_sum.defjvp(_with_tangent, symbolic_zeros=True)


def _sum(operation: Operation, operands: Sequence[Array], dtype: Any) -> Array:
    plain = functools.partial(operation.plain, preferred_element_type=dtype)
    if not _may_fail_on_a_cpu(operation, operands, dtype):
        return plain(*operands)
    # This algorithm widens the operands as it is lowered, in the backward products too.
    widening = functools.partial(plain, precision=lax.DotAlgorithmPreset.F32_F32_F32)
    result: Array = lax.platform_dependent(*operands, cpu=widening, default=plain)
    return result


def _may_fail_on_a_cpu(operation: Operation, operands: Sequence[Array], dtype: Any) -> bool:
    if isinstance(operation, Convolution):
        return False
    if _compat.CPU_SUMS_IN_BFLOAT16:
        return True  # Even a dot with no batch axis, since `vmap` may give it one.
    batch = operation.axis_groups(operands[0].ndim, operands[1].ndim).batch[LHS]
    is_batched = bool(batch) or not isinstance(operation, Dot)
    return _compat.CPU_REFUSES_BFLOAT16_DOTS and is_batched and dtype == np.float32
