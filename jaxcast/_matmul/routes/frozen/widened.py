"""An ordinary product with a wide copy of the weights. With many rows, the copy costs little."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._matmul.factors import Factor
from jaxcast._matmul.routes.frozen.decoding import decoded
from jaxcast._matmul.routes.task import Task
from jaxcast._scaled.quantize import dequantize
from jaxcast._scaled.quantized import Quantized
from jaxcast._xla import ordering


def multiply(task: Task) -> Array:
    platform, product, q = task.target.platform, task.product, task.second.weights()
    # XLA would otherwise decode every layer's weights before the first product.
    x, scale = ordering.together(task.dense_rows(), q.scale, platform)
    q = dataclasses.replace(q, scale=scale)
    stays_narrow = platform != "cpu" and x.dtype == q.dtype  # a CPU has no narrow dots
    dtypes = *task.second.roundings, x.dtype if stays_narrow else product.sum_dtype
    is_whole_on_a_cpu = platform == "cpu" and not task.target.is_partitioned
    weights = _dequantized(q, dtypes) if is_whole_on_a_cpu else decoded(q, dtypes, platform)
    total = product.sum(astype(x, weights.dtype), weights, dtype=product.sum_dtype)
    return astype(total, product.dtype)


def as_a_factor(task: Task) -> Task:
    """For a convolution or a ragged dot."""
    q = task.second.weights()
    return task._replace(second=Factor(_dequantized(q, (*task.second.roundings, q.dtype))))


def _dequantized(q: Quantized, dtypes: Sequence[Any]) -> Array:
    """As `decoded`, but with the processor's arithmetic where that is exact."""
    return functools.reduce(astype, dtypes[1:], dequantize(q, dtypes[0]))
