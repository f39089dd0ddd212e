"""An ordinary product with a wide copy of the weights. With many rows, the copy costs little."""

from __future__ import annotations

import dataclasses
import functools

from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._matmul.factors import Factor
from jaxcast._matmul.routes.frozen.decoding import decoded
from jaxcast._matmul.routes.job import Job
from jaxcast._scaled.quantize import dequantize
from jaxcast._xla import ordering


def multiply(job: Job) -> Array:
    platform, product, q = job.target.platform, job.product, job.second.weights()
    # XLA would otherwise decode every layer's weights before the first product.
    x, scale = ordering.together(job.dense_rows(), q.scale, platform)
    q = dataclasses.replace(q, scale=scale)
    stays_narrow = platform != "cpu" and x.dtype == q.dtype  # a CPU has no narrow dots
    first, *later = dtypes = *job.second.roundings, x.dtype if stays_narrow else product.sum_dtype
    if platform == "cpu" and not job.target.is_partitioned:
        # `dequantize` uses the processor's arithmetic where it can.
        weights = functools.reduce(astype, later, dequantize(q, first))
    else:
        weights = decoded(q, dtypes, platform)
    total = product.sum(astype(x, weights.dtype), weights, dtype=product.sum_dtype)
    return astype(total, product.dtype)


def as_a_factor(job: Job) -> Job:
    """For a convolution or a ragged dot."""
    q = job.second.weights()
    first, *later = *job.second.roundings, q.dtype
    return job._replace(second=Factor(functools.reduce(astype, later, dequantize(q, first))))
