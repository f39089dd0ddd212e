"""A dot or a ragged dot as a call of the CPU's kernel, which csrc/cpu/product.h describes."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._backends import choice
from jaxcast._cast.astype import astype
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._matmul.operations import RHS, RaggedDot
from jaxcast._matmul.product import FactorAxes, in_order
from jaxcast._matmul.rounding import Rounder
from jaxcast._matmul.routes.frozen.kernel_call import Rows, run
from jaxcast._matmul.routes.frozen.kernel_plan import KernelPlan, plan
from jaxcast._matmul.routes.task import Task


def suits(task: Task) -> bool:
    """The kernel sums in float32, and the compiler cannot split it."""
    product = task.product
    if product.sum_dtype != np.float32 or task.target.is_partitioned:
        return False
    if not all(isinstance(n, int) and n > 0 for shape in product.shapes for n in shape):
        return False
    if not (product.is_dot or _is_plain_ragged_dot(task)):
        return False
    call = plan(task.second, task.axes[1])
    return call is not None and _pays(task, call) and choice.has_product_kernel("cpu")


def _is_plain_ragged_dot(task: Task) -> bool:
    """Whether one axis of rows is shared out among the weights' first axis."""
    operation, (x_axes, _) = task.product.operation, task.axes
    if not isinstance(operation, RaggedDot) or task.product.factors[1] != RHS:
        return False
    numbers = operation.params["ragged_dot_dimension_numbers"]
    has_offset = operation.params.get("group_offset") is not None
    has_one_axis = len(x_axes.kept) == 1 and not x_axes.batch and task.rest[0].ndim == 1
    return tuple(numbers.rhs_group_dimensions) == (0,) and has_one_axis and not has_offset


def _pays(task: Task, call: KernelPlan) -> bool:
    if not task.product.is_dot:
        return call.matrix_axes == [0]
    # A sum over matrices is taken afterwards. Its terms must not outgrow the wide weights.
    inputs = call.sizes["width" if call.sizes["sums_width"] else "height"]
    return not _summed_matrix_axes(task, call) or task.row_count <= inputs


def _summed_matrix_axes(task: Task, call: KernelPlan) -> list[int]:
    return [axis for axis in call.matrix_axes if axis in task.axes[1].summed]


def multiply(task: Task) -> Array:
    product, frozen, (x_axes, axes) = task.product, task.second, task.axes
    call = plan(frozen, axes)
    assert call is not None
    matrix_axes = call.matrix_axes if product.is_dot else []
    shape = [frozen.shape[axis] for axis in matrix_axes]
    shape += [task.first.values.shape[axis] for axis in x_axes.kept]
    shape += [frozen.shape[axis] for axis in call.output_axes]
    group_sizes = [astype(sizes, np.int32, overflow="saturate") for sizes in task.rest]
    result = run(call, frozen, _rows(task, call), shape, group_sizes)

    if summed := _summed_matrix_axes(task, call):
        result = result.sum(summed)
    of_x, of_weights = map(product.destinations, product.factors)
    order = [of_weights[axis] for axis in matrix_axes if axis not in summed]
    order += [of_x[axis] for axis in x_axes.kept] + [of_weights[axis] for axis in call.output_axes]
    return astype(in_order(result, order), product.dtype)


def gives_int8_rows(rounder: Rounder) -> bool:
    """Whether it rounds to int8, in blocks along the sum, so that the kernel can sum integers."""
    format = rounder.format
    if not isinstance(format, ScaledFormat) or format.zero_point or format.tensor_scale:
        return False
    return format.element == "int8" and isinstance(format.block, int) and rounder.key is None


def _rows(task: Task, call: KernelPlan) -> Rows:
    first, summed, rounder = task.first, task.axes[1].summed, task.first.rounder
    # A recipe's blocks follow the summed axes in the product's order, and the kernel in memory's.
    is_in_order = list(summed) == sorted(summed) and not _summed_matrix_axes(task, call)
    if rounder is not None and gives_int8_rows(rounder) and is_in_order:
        assert first.original is not None
        return _rounded(rounder, _as_matrix(task, call, first.original))
    if first.scale is not None and first.values.dtype == np.int8:
        rows = _as_matrix(task, call, first.values)
        scales = _as_matrix(task, call, jnp.broadcast_to(first.scale, first.values.shape))[:, :1]
        return Rows(rows, scales, rows.shape[1])
    return Rows(_as_matrix(task, call, astype(task.dense_rows(), np.float32)))


def _rounded(rounder: Rounder, x: Array) -> Rows:
    """The kernel can round under the default scales, and does so in a fraction of XLA's time."""
    format: Any = rounder.format
    block = x.shape[1] if format.block == -1 else min(format.block, x.shape[1])
    if format.scale == "float32" and rounder.scale_rounding in (None, "nearest_even"):
        return Rows(astype(x, np.float32, overflow="saturate_keep_inf"), None, block)
    q = rounder.quantized(x, _MATRIX)
    return Rows(q.data, astype(q.scale, np.float32), block)


_MATRIX = FactorAxes(batch=(), kept=(0,), summed=(1,))


def _as_matrix(task: Task, call: KernelPlan, x: Array) -> Array:
    """The rows of each matrix in turn. Matrices that make different outputs each get a copy."""
    x_axes, axes = task.axes
    # Each axis is named by the weights' own, or as a row's.
    names: dict[int, Any] = {axis: f"row {axis}" for axis in x_axes.kept}
    inputs = [axis for axis in sorted(axes.summed) if axis not in call.matrix_axes]
    wanted = [*(call.matrix_axes if task.product.is_dot else ()), *names.values(), *inputs]
    names |= zip(x_axes.batch + x_axes.summed, axes.batch + axes.summed, strict=True)
    lengths = dict(enumerate(task.second.shape))
    lengths |= {name: x.shape[axis] for axis, name in names.items()}
    places = [wanted.index(names[axis]) for axis in range(x.ndim)]
    rows = lax.broadcast_in_dim(in_order(x, places), [lengths[it] for it in wanted], sorted(places))
    return rows.reshape(-1, math.prod(lengths[axis] for axis in inputs))
