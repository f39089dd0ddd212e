"""A product with few rows, as a call of the CPU's kernel in csrc/cpu/products.cc.

The kernel sees the weight as a stack of matrices, just as it lies in memory. It sums along their
width or their height. So the axes that are summed must be neighbours, and so must the blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._backends import custom_call, libraries
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import optional
from jaxcast._formats.formats import Float, Format, format_of
from jaxcast._matmul.narrow_axes import Axes
from jaxcast._scaled.quantized import Quantized, blocks_in


class Call(NamedTuple):
    """How a product maps onto the kernel. Its axes are the weight's, less any stacking axis."""

    axes: Axes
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


def plan(x_shape: tuple[int, ...], q: Quantized, axes: Axes, *, stacked: bool) -> Call | None:
    """The call for this product, or None if the kernel cannot take it."""
    if not _is_decoded(format_of(q.data.dtype)) or q.data.size == 0:
        return None
    block, skipped = blocks_in(q).block_shape(q.shape), int(stacked)
    summed = [axis + skipped for axis in axes.weight_summed]
    free = [axis + skipped for axis in axes.weight_free(q.ndim - skipped)]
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
        "rows": math.prod(x_shape[axis] for axis in axes.x_free(len(x_shape))),
        "sums_width": sums_width,
        "has_zero_points": q.zero_point is not None,
        "tensor_scale_matrices": 0
        if q.tensor_scale is None
        else math.prod(q.shape[tensor_rank : stack.stop]),
    }
    own_axes = [axis - skipped for axis in range(q.ndim)]
    return Call(
        axes, own_axes[skipped : stack.stop], own_axes[height if sums_width else width], sizes
    )


def multiply(call: Call, x: Array, q: Quantized, index: Array | None) -> Array:
    """The product in float32."""
    axes, sizes = call.axes, call.sizes
    shape = q.shape if index is None else q.shape[1:]

    # Name each axis of the result by the weight's axis, or as a row's.
    row_names = [f"row {axis}" for axis in axes.x_free(x.ndim)]
    x_names: dict[int, Any] = dict(zip(axes.x_free(x.ndim), row_names, strict=True))
    x_names |= zip(
        axes.x_batch + axes.x_summed, axes.weight_batch + axes.weight_summed, strict=True
    )
    lengths = dict(enumerate(shape)) | {name: x.shape[axis] for axis, name in x_names.items()}

    # A free axis that counts matrices needs a copy of the rows for each.
    wanted = [*call.batch_axes, *row_names, *sorted(axes.weight_summed)]
    places = [wanted.index(x_names[axis]) for axis in range(x.ndim)]
    rows = jnp.transpose(astype(x, np.float32), np.argsort(places).tolist())
    rows = lax.broadcast_in_dim(rows, [lengths[name] for name in wanted], sorted(places))

    given = [*call.batch_axes, *row_names, *call.output_axes]
    result_type = jax.ShapeDtypeStruct([lengths[name] for name in given], np.float32)
    rest = [*optional(q.zero_point), *optional(q.tensor_scale)]
    if sizes["batch"] < sizes["matrices"]:
        rest.append(index)
    result = jax.ffi.ffi_call(libraries.PRODUCT_TARGET, result_type)(
        rows,
        q.data,
        q.scale,
        *rest,
        element=_struct(custom_call.format_struct(format_of(q.data.dtype))),
        scale=_struct(custom_call.format_struct(format_of(q.scale.dtype))),
        shape=_struct(sizes),
    )
    order = axes.of_result([x_names[axis] for axis in range(x.ndim)], range(len(shape)))
    return jnp.transpose(result, [given.index(name) for name in order])


def _struct(members: dict[str, int]) -> dict[str, Any]:
    return {name: np.uint64(value) for name, value in members.items()}
