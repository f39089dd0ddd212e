"""MX and NVFP4 products on the block-scaled tensor cores of a B200, through `lax.scaled_dot`.

It asks each factor's rounder for elements and scales. XLA drops the unread `values`.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _compat
from jaxcast._cast.astype import astype
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.product import MATRICES, FactorAxes, as_matrices
from jaxcast._matmul.routes.scaling import times_both_on_a_gpu
from jaxcast._matmul.routes.task import Task
from jaxcast._scaled.quantized import blocks_in

_E4M3, _E5M2, _FLOAT4 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
#: For each dtype of scale, the length of block and the elements that the tensor cores take.
_HARDWARE = {"float8_e8m0fnu": (32, (_E4M3, _E5M2, _FLOAT4)), _E4M3: (16, (_FLOAT4,))}


def _hardware_takes(element: Any, scale: str, length: int) -> bool:
    block, elements = _HARDWARE.get(scale, (None, ()))
    is_compiled = element != _FLOAT4 or _compat.SCALED_DOT_TAKES_FLOAT4
    return length == block and element in elements and is_compiled


def is_block_scaled(format: Any) -> bool:
    """Whether the tensor cores take a factor that a recipe rounds to this format."""
    if not isinstance(format, ScaledFormat) or format.block is None:
        return False
    length = format.block[-1] if isinstance(format.block, tuple) else format.block
    return _hardware_takes(format.element, format.scale, length)


def _scale_dtype(factor: Any, axes: FactorAxes) -> str | None:
    """That of a factor that the tensor cores take, or None."""
    if not isinstance(factor, Frozen):
        format = factor.rounder and factor.rounder.format
        return format.scale if is_block_scaled(format) else None
    q = jax.eval_shape(Frozen.weights, factor)
    sizes = (1,) * q.ndim + blocks_in(q).sizes
    blocked = {axis: size for axis, size in enumerate(sizes[-q.ndim :]) if size != 1}
    if factor.roundings or len(axes.summed) != 1 or tuple(blocked) != axes.summed:
        return None
    is_taken = _hardware_takes(q.data.dtype.name, q.scale.dtype.name, *blocked.values())
    is_one_array = q.tensor_scale is None or q.tensor_scale.ndim == 0
    return q.scale.dtype.name if is_taken and is_one_array else None


def suits(task: Task) -> bool:
    product = task.product
    if not (task.target.has_block_scaled_cores and product.is_dot):
        return False
    if not all(isinstance(n, int) and n > 0 for shape in product.shapes for n in shape):
        return False
    first, second = map(_scale_dtype, (task.first, task.second), task.axes)
    return product.sum_dtype == np.float32 and first is not None and first == second


def multiply(task: Task) -> Array:
    data, scales, tensor_scales = zip(
        *map(_parts, (task.first, task.second), task.axes), strict=True
    )
    total = lax.scaled_dot(
        *data,
        lhs_scale=scales[0],
        rhs_scale=scales[1],
        dimension_numbers=MATRICES,
        preferred_element_type=np.float32,
    )
    total = times_both_on_a_gpu(total, *tensor_scales)
    return task.product.from_matrices(astype(total, task.product.dtype))


def _parts(factor: Any, axes: FactorAxes) -> tuple[Array, Array, Array]:
    """The elements as [batch, kept, summed] in whole blocks, their scales, and the tensor scale."""
    if isinstance(factor, Frozen):
        q = factor.weights()
        data, scale, tensor_scale = q.data, as_matrices(q.scale, axes), q.tensor_scale
        length, _ = _HARDWARE[scale.dtype.name]
    else:
        data, each, tensor_scale = factor.rounder.parts(factor.original, axes)
        length, _ = _HARDWARE[each.dtype.name]
        scale = lax.slice_in_dim(as_matrices(each, axes), 0, None, length, axis=2)
    data = as_matrices(data, axes)
    padding = [(0, 0, 0), (0, 0, 0), (0, scale.shape[2] * length - data.shape[2], 0)]
    data = lax.pad(data, data.dtype.type(0), padding)
    return data, scale, jnp.float32(1) if tensor_scale is None else tensor_scale
