"""A wide copy of the weights from the CPU's kernel, for a convolution.

XLA would take several times as long to compile each layer's `dequantize` as the layer itself.
"""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxcast._backends import choice
from jaxcast._cast.astype import astype
from jaxcast._matmul.factors import Factor, Frozen
from jaxcast._matmul.operations import Convolution
from jaxcast._matmul.product import FactorAxes
from jaxcast._matmul.routes.frozen.kernel_call import Rows, run
from jaxcast._matmul.routes.frozen.kernel_plan import KernelPlan, plan
from jaxcast._matmul.routes.task import Task
from jaxcast._scaled.quantized import blocks_in


def suits(task: Task) -> bool:
    if not isinstance(task.product.operation, Convolution) or task.target.is_partitioned:
        return False
    if not all(isinstance(n, int) for n in (*task.second.shape, *task.second.stack.shape)):
        return False
    return _plan(task.second) is not None and choice.has_product_kernel("cpu")


def as_a_factor(task: Task) -> Task:
    frozen, call = task.second, _plan(task.second)
    assert call is not None
    values = run(call, frozen, Rows(jnp.zeros((0, 1), np.float32)), frozen.shape)
    return task._replace(second=Factor(astype(values, frozen.stack.dtype)))


def _plan(frozen: Frozen) -> KernelPlan | None:
    """The matrices' rows are as long as the blocks allow."""
    q, rank = frozen.stack, len(frozen.shape)
    dtypes = tuple(dict.fromkeys((*frozen.roundings, q.dtype)))
    if dtypes[-1] != q.dtype or not frozen.entry_shape:
        return None
    rounded = dataclasses.replace(frozen, roundings=() if dtypes == (np.float32,) else dtypes)
    block = blocks_in(q).block_shape(q.shape)
    # A row ends with the last axis. It starts after any axis of which a block holds only a part.
    cut = [
        axis + 1 for axis in range(-len(frozen.entry_shape), -1) if 1 < block[axis] < q.shape[axis]
    ]
    first = rank + max(cut, default=min(1 - len(frozen.entry_shape), -1))
    return plan(rounded, FactorAxes((), tuple(range(first)), tuple(range(first, rank))))
