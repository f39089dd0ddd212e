"""Weights with a scale for each channel, whose elements reach the hardware as they are."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._cast.operands import is_real_float
from jaxcast._formats.parser import parse_scaled
from jaxcast._matmul.factors import Factor, Frozen
from jaxcast._matmul.operations import RESULT
from jaxcast._matmul.routes.frozen.decoding import for_each_element
from jaxcast._matmul.routes.scaling import FLOAT8, FLOAT32_RANGE
from jaxcast._matmul.routes.task import Task
from jaxcast._scaled.elements import is_moderate
from jaxcast._scaled.quantized import Quantized, blocks_in


def _has_one_scale_along(frozen: Frozen, axes: Sequence[int]) -> bool:
    q, format = jax.eval_shape(Frozen.weights, frozen), parse_scaled(frozen.stack.format)
    counts = blocks_in(q).counts(q.shape)
    is_plain = not (frozen.roundings or format.zero_point or format.tensor_scale)
    return is_plain and is_moderate(format) and all(counts[axis] == 1 for axis in axes)


def _scales(q: Quantized, spanned: Sequence[int]) -> Array:
    shape = [1 if axis in spanned else length for axis, length in enumerate(q.shape)]
    return jnp.broadcast_to(for_each_element(astype(q.scale, np.float32), q), shape)


def scales_can_wait(task: Task) -> bool:
    """Whether each sum has one scale."""
    return _has_one_scale_along(task.second, task.axes[1].summed)


def would_be_stored_wide(task: Task) -> bool:
    """Whether a GPU's dot needs a wide copy. It widens only integers and the usual fp8 itself."""
    dtype = task.second.stack.data.dtype
    return not (scales_can_wait(task) and (dtype.name in FLOAT8 or not is_real_float(dtype)))


def suits_narrow_rows(task: Task) -> bool:
    """Whether both factors may reach the hardware narrow."""
    return task.first.scale is not None and scales_can_wait(task)


def scales_after(task: Task) -> Task:
    q = task.second.weights()
    return task._replace(second=Factor(q.data, _scales(q, task.axes[1].summed)))


def suits_a_cotangent(task: Task) -> bool:
    return task.product.wanted != RESULT and _has_one_scale_along(task.second, task.axes[1].kept)


def scales_before(task: Task) -> Task:
    """The backward product sums along the channels, so the cotangent takes their scales first."""
    product, q, weight = task.product, task.second.weights(), task.product.factors[1]
    scale = product.of(product.wanted, weight).placed(weight, _scales(q, task.axes[1].kept))
    scaled = task.first.dense(product.sum_dtype) * astype(scale, product.sum_dtype)
    # Float16 has not the range for a gradient that is yet to be multiplied by the elements.
    if product.dtype.name in FLOAT32_RANGE:
        scaled = astype(scaled, product.dtype)
    return task._replace(first=Factor(scaled), second=Factor(q.data))
