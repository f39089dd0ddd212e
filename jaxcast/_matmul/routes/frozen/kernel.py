"""A product with few rows, as a call of the CPU's kernel in csrc/cpu/products.cc.

The kernel sees the weight as a stack of matrices, just as it lies in memory. It sums along their
width or their height. So the axes that are summed must be neighbours, and so must the blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcast._backends import choice, custom_call, libraries
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import optional
from jaxcast._formats.formats import Float, Format, format_of
from jaxcast._matmul.product import FactorAxes, in_order
from jaxcast._matmul.routes.task import Task
from jaxcast._scaled.quantized import Quantized, blocks_in


class KernelCall(NamedTuple):
    """How a product maps onto the kernel. Its axes are the weight's, less any stacking axis."""

    batch_axes: list[int]  # that count the matrices
    output_axes: list[int]
    sizes: dict[str, int]  # `ProductShape` of csrc/cpu/sets.h


def _is_decoded(element: Format) -> bool:
    """The kernel decodes a byte-sized float as a float16, whose top exponent holds no numbers."""
    if isinstance(element, Float) and element.max_code >> element.mantissa_bits >= 31:
        return False
    return element.bits in (4, 6, 8)


def _merged_block(lengths: Sequence[int], block: Sequence[int]) -> int | None:
    """The block size of these axes as one, or None if a block's elements are not neighbours."""
    length = size = 1
    for outer_length, outer_size in zip(reversed(lengths), reversed(block), strict=True):
        if size == length:
            size *= outer_size
        elif outer_size > 1 or (outer_length > 1 and length % size):
            return None
        length *= outer_length
    return size


def plan(q: Quantized, axes: FactorAxes, rows: int, *, stacked: bool) -> KernelCall | None:
    """The call for weights with these axes, or None if the kernel cannot take it."""
    if not _is_decoded(format_of(q.data.dtype)) or q.data.size == 0:
        return None
    block, skipped = blocks_in(q).block_shape(q.shape), int(stacked)
    summed = [axis + skipped for axis in axes.summed]
    free = [axis + skipped for axis in axes.kept]
    tensor_rank = 0 if q.tensor_scale is None else q.tensor_scale.ndim

    def side(end: int, kind: list[int]) -> slice:
        """As many axes of one kind as make one side of a matrix, and end at `end`."""
        start = end
        while start > tensor_rank and start - 1 in kind:
            if _merged_block(q.shape[start - 1 : end], block[start - 1 : end]) is None:
                break
            start -= 1
        return slice(start, end)

    sums_width = q.ndim - 1 in summed
    width = side(q.ndim, summed if sums_width else free)
    height = side(width.start, free if sums_width else summed)
    stack = slice(0, height.start)
    block_matrices = _merged_block(q.shape[stack], block[stack])
    if block_matrices is None or not summed or min(summed) < stack.stop:
        return None
    sizes: dict[str, Any] = {
        "matrices": math.prod(q.shape[stack]),
        "height": math.prod(q.shape[height]),
        "width": math.prod(q.shape[width]),
        "block_matrices": block_matrices,
        "block_height": _merged_block(q.shape[height], block[height]),
        "block_width": _merged_block(q.shape[width], block[width]),
        "batch": math.prod(q.shape[skipped : stack.stop]),
        "rows": rows,
        "sums_width": sums_width,
        "has_zero_points": q.zero_point is not None,
        "tensor_scale_matrices": 0
        if q.tensor_scale is None
        else math.prod(q.shape[tensor_rank : stack.stop]),
    }
    own_axes = [axis - skipped for axis in range(q.ndim)]
    outputs = own_axes[height if sums_width else width]
    return KernelCall(own_axes[skipped : stack.stop], outputs, sizes)


def _call(task: Task) -> KernelCall | None:
    return plan(
        task.second.stack, task.axes[1], task.row_count, stacked=task.second.layer is not None
    )


def suits(task: Task) -> bool:
    """It decodes to float32, with no other rounding, and the compiler cannot split it."""
    rows, layer = task.row_count, task.second.layer
    if not (task.product.is_dot and isinstance(rows, int) and 0 < rows <= 8):
        return False
    if layer is not None and (layer.ndim > 0 or task.second.indexed > 1):
        return False
    if task.product.sum_dtype != np.float32 or task.second.roundings or task.target.is_partitioned:
        return False
    return _call(task) is not None and choice.has_product_kernel(task.target.platform)


def multiply(task: Task) -> Array:
    product, q, (x_axes, axes), call = task.product, task.second.stack, task.axes, _call(task)
    assert call is not None
    x, sizes = astype(task.dense_rows(), np.float32), call.sizes
    of_x, of_weights = map(product.destinations, product.factors)

    # The kernel takes [matrices, rows, summed]. Name each of those axes by the weights' own, or as
    # a row's. An axis of outputs that counts matrices needs a copy of the rows for each.
    names: dict[int, Any] = {axis: f"row {axis}" for axis in x_axes.kept}
    wanted = [*call.batch_axes, *names.values(), *sorted(axes.summed)]
    names |= zip(x_axes.batch + x_axes.summed, axes.batch + axes.summed, strict=True)
    lengths = dict(enumerate(product.shapes[product.factors[1]]))
    lengths |= {name: x.shape[axis] for axis, name in names.items()}
    places = [wanted.index(names[axis]) for axis in range(x.ndim)]
    rows = lax.broadcast_in_dim(in_order(x, places), [lengths[it] for it in wanted], sorted(places))

    order = [of_weights[axis] for axis in call.batch_axes] + [of_x[axis] for axis in x_axes.kept]
    order += [of_weights[axis] for axis in call.output_axes]
    shape = [product.shapes[product.wanted][axis] for axis in order]
    rest = [*optional(q.zero_point), *optional(q.tensor_scale)]
    if sizes["batch"] < sizes["matrices"]:
        rest.append(astype(task.second.layer, np.int32))
    result = jax.ffi.ffi_call(libraries.PRODUCT_TARGET, jax.ShapeDtypeStruct(shape, np.float32))(
        rows,
        q.data,
        q.scale,
        *rest,
        element=_struct(custom_call.format_struct(format_of(q.data.dtype))),
        scale=_struct(custom_call.format_struct(format_of(q.scale.dtype))),
        shape=_struct(sizes),
    )
    return astype(in_order(result, order), product.dtype)


def _struct(members: dict[str, int]) -> dict[str, Any]:
    return {name: np.uint64(value) for name, value in members.items()}
