"""The call of the CPU's kernel, with its operands in the order of csrc/cpu/handler.cc."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcast._backends import libraries
from jaxcast._cast.operands import optional
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.routes.frozen.kernel_plan import KernelPlan, description


class Rows(NamedTuple):
    """A matrix. If it is int8, or is to be rounded to int8, `block` elements share a scale."""

    values: Array
    scales: Array | None = None
    block: int = 0


def run(
    call: KernelPlan, frozen: Frozen, rows: Rows, shape: Sequence[int], sizes: Sequence[Array] = ()
) -> Array:
    """The float32 product, in this shape. `sizes` has those of a ragged dot's groups, if any."""
    of_rows = {"rows": len(rows.values), "is_ragged": len(sizes), "row_block": rows.block}
    of_rows["rounds_rows"] = rows.block > 0 and rows.scales is None
    q, result = frozen.stack, jax.ShapeDtypeStruct(shape, np.float32)
    return jax.ffi.ffi_call(libraries.PRODUCT_TARGET, result, vmap_method="sequential")(
        rows.values,
        q.data,
        q.scale,
        *optional(q.zero_point),
        *optional(q.tensor_scale),
        *optional(rows.scales),
        *optional(frozen.layer),
        *sizes,
        description=description(q, call.sizes | of_rows),
    )
