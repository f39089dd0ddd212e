"""How the CPU's kernel sees frozen weights: as a stack of matrices, just as they lie in memory.

It sums along their width or their height. So the axes that are summed must be neighbours, and so
must the elements of a block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcast._backends.custom_call import format_struct
from jaxcast._formats.formats import Float, Format, format_of
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.product import FactorAxes
from jaxcast._scaled.quantized import Quantized, blocks_in

#: `WeightRounding` of csrc/cpu/product.h, by the dtypes that the weights are rounded to in turn.
_ROUNDINGS = {
    (): 0,
    ("bfloat16",): 1,
    ("float16",): 2,
    ("float32", "bfloat16"): 3,
    ("float32", "float16"): 4,
}


#: The members of `ProductShape` there, in order.
_SHAPE = (
    *("matrices", "height", "width", "block_matrices", "block_height", "block_width"),
    *("sums_width", "has_zero_points", "tensor_scale_matrices", "batch", "picked_matrices"),
    *("rows", "is_ragged", "row_block", "rounds_rows", "rounding"),
)


def description(q: Quantized, sizes: dict[str, int]) -> np.ndarray[Any, Any]:
    """The `Description` of csrc/cpu/handler.cc: two formats, and a `ProductShape`."""
    element, scale = (format_struct(format_of(part.dtype)) for part in (q.data, q.scale))
    return np.array([*element.values(), *scale.values(), *(sizes[it] for it in _SHAPE)], np.uint64)


class KernelPlan(NamedTuple):
    """Its axes are those of `Frozen.shape`."""

    matrix_axes: list[int]  # that count the matrices
    output_axes: list[int]
    sizes: dict[str, int]  # the weights' part of `ProductShape` in csrc/cpu/product.h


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


def plan(frozen: Frozen, axes: FactorAxes) -> KernelPlan | None:
    """For weights with these axes. None if the kernel cannot take them."""
    q, rounding = frozen.stack, _ROUNDINGS.get(tuple(it.name for it in frozen.roundings))
    if rounding is None or not _is_decoded(format_of(q.data.dtype)) or 0 in frozen.shape:
        return None
    block, indexed = blocks_in(q).block_shape(q.shape), q.ndim - len(frozen.entry_shape)
    shift = indexed - len(frozen.index_shape)  # from an axis of the weights to the stack's
    summed, kept = ([axis + shift for axis in it] for it in (axes.summed, axes.kept))
    tensor_rank = 0 if q.tensor_scale is None else q.tensor_scale.ndim

    def side(end: int, kind: list[int]) -> slice:
        """As many axes of one kind as make one side of a matrix, and end at `end`."""
        start = end
        while start > max(tensor_rank, indexed) and start - 1 in kind:
            if _merged_block(q.shape[start - 1 : end], block[start - 1 : end]) is None:
                break
            start -= 1
        return slice(start, end)

    sums_width = q.ndim - 1 in summed
    width = side(q.ndim, summed if sums_width else kept)
    height = side(width.start, kept if sums_width else summed)
    stack = slice(0, height.start)
    block_matrices = _merged_block(q.shape[stack], block[stack])
    if block_matrices is None or not summed or max(summed) < stack.stop:
        return None
    per_entry = math.prod(q.shape[indexed : stack.stop])
    per_tensor_scale = math.prod(q.shape[tensor_rank : stack.stop])
    sizes: dict[str, Any] = {
        "matrices": math.prod(q.shape[stack]),
        "height": math.prod(q.shape[height]),
        "width": math.prod(q.shape[width]),
        "block_matrices": block_matrices,
        "block_height": _merged_block(q.shape[height], block[height]),
        "block_width": _merged_block(q.shape[width], block[width]),
        "sums_width": sums_width,
        "has_zero_points": q.zero_point is not None,
        "tensor_scale_matrices": 0 if q.tensor_scale is None else per_tensor_scale,
        "batch": math.prod(frozen.index_shape) * per_entry,
        "picked_matrices": 0 if frozen.layer is None else per_entry,
        "rounding": rounding,
    }
    outputs = height if sums_width else width
    output_axes = list(range(outputs.start - shift, outputs.stop - shift))
    return KernelPlan(list(range(stack.stop - shift)), output_axes, sizes)
