"""The routes for two rounded arrays. Any scales are applied after the sums."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._formats.formats import format_of, holds
from jaxcast._matmul.factors import Factor
from jaxcast._matmul.operations import RESULT
from jaxcast._matmul.product import FactorAxes, as_matrices
from jaxcast._matmul.routes import scaling
from jaxcast._matmul.routes.task import Task

_E4M3, _E5M2 = scaling.FLOAT8

#: Fewer products of int8 values than this cannot overflow int32.
_INT32_TERMS = 2**17
_DEFAULT_PRECISION = lax.Precision.DEFAULT, "default", "fastest", "bfloat16"


def of_wide_floats(task: Task) -> Array:
    """A CPU has no narrow products."""
    wide = task.product.sum_dtype
    return _summed(_in_range(task), wide, wide, task.product.precision)


def suits_int8(task: Task) -> bool:
    terms = math.prod(task.first.values.shape[axis] for axis in task.axes[0].summed)
    fits = isinstance(terms, int) and terms < _INT32_TERMS
    return task.product.is_dot and _dtype_names(task) == {"int8"} and fits


def of_int8(task: Task) -> Array:
    return _summed(task, None, np.int32, "default")


def suits_float8(task: Task) -> bool:
    return task.product.is_dot and _dtype_names(task) in ({_E4M3}, {_E4M3, _E5M2})


def of_float8(task: Task) -> Array:
    """Fast accumulation sums with fewer bits than float32's, too few for a gradient's long sums."""
    product = task.product
    is_default = all(it in _DEFAULT_PRECISION for it in jax.tree.leaves(product.precision))
    if product.wanted == RESULT and is_default:
        return _summed(task, None, product.sum_dtype, "default")
    # XLA widens inside its own kernel, or gives cuBLAS the fp8 arrays, whichever is faster.
    common = jnp.bfloat16 if task.target.ignores_float8_precision else None
    return _summed(task, common, product.sum_dtype, "highest")


def of_a_common_dtype(task: Task) -> Array:
    """An operand's dtype if it holds every value of both factors, and else that of the sums."""
    task, product = _in_range(task), task.product
    formats = [format_of(factor.values.dtype) for factor in (task.first, task.second)]
    fitting = (it for it in product.dtypes[:2] if all(holds(format_of(it), f) for f in formats))
    return _summed(task, next(fitting, product.sum_dtype), product.sum_dtype, product.precision)


def _dtype_names(task: Task) -> set[str]:
    return {task.first.values.dtype.name, task.second.values.dtype.name}


def _in_range(task: Task) -> Task:
    """Moves a lone scale's exponent into its elements, if the other factor may be huge or tiny.

    The sum is then about as large as the result, so it neither overflows nor underflows before it.
    """
    if task.target.platform == "cuda":  # where XLA would then not fuse the elements into the dot
        return task

    def moved(factor: Factor, other: Factor) -> Factor:
        is_extreme = other.scale is None and other.values.dtype.name in scaling.FLOAT32_RANGE
        if factor.scale is None or not is_extreme:
            return factor
        return Factor(*scaling.with_exponent(factor.values, factor.scale, other.values.dtype))

    return task._replace(
        first=moved(task.first, task.second), second=moved(task.second, task.first)
    )


def _summed(task: Task, common: Any, dtype: Any, precision: Any) -> Array:
    """Sums in `dtype`. The factors are widened to `common` on their way in, unless that is None."""
    target, product = task.target, task.product._replace(precision=precision)
    factors = [task.first, task.second]
    has_scales = any(factor.scale is not None for factor in factors)
    # XLA fuses scales into a product's kernel only if each follows one axis of the result.
    is_flattened = has_scales and target.platform == "cuda" and not target.is_partitioned
    if is_flattened:
        factors = list(map(_as_matrices, factors, task.axes))
        product = product.of_matrices(*(factor.values.shape for factor in factors))

    widen = astype if target.platform == "cpu" else scaling.widened
    values = (it.values if common is None else widen(it.values, common) for it in factors)
    total = astype(product.sum(*values, *task.rest, dtype=dtype), product.sum_dtype)
    pairs = zip(product.factors, factors, strict=True)
    scales = [product.placed(part, it.scale) for part, it in pairs if it.scale is not None]
    if len(scales) == 1:
        total *= astype(scales[0], total.dtype)
    elif scales and target.platform == "cuda" and total.dtype == np.float32:
        total = scaling.times_both_on_a_gpu(total, *scales)
    elif scales:
        total = scaling.times_both(total, *scales)
    total = astype(total, product.dtype)
    return task.product.from_matrices(total) if is_flattened else total


def _as_matrices(factor: Factor, axes: FactorAxes) -> Factor:
    values, scale = factor.values, factor.scale
    if scale is not None and scale.size != 1:
        shape = [1 if axis in axes.summed else n for axis, n in enumerate(values.shape)]
        scale = jnp.broadcast_to(scale, shape)
    return Factor(as_matrices(values, axes), None if scale is None else as_matrices(scale, axes))
