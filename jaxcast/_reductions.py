"""Reductions over whole arrays that neither store nor gather their operands.

XLA's CPU backend stores the operand of a large plain reduction, but fuses a variadic one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import Array, lax


def count(*flags: Array, dtype: Any) -> list[Array]:
    """The sum of each of two or more arrays, in one pass."""
    operands = [flag.astype(dtype) for flag in flags]
    zeros = [np.zeros((), dtype)] * len(flags)

    def add(left: list[Array], right: list[Array]) -> list[Array]:
        return [a + b for a, b in zip(left, right, strict=True)]

    return lax.reduce(operands, zeros, add, range(flags[0].ndim))


def any_of(flags: Array) -> Array:
    """`flags.any()`. The operand is given twice, and both results used, to stay variadic."""

    def either(left: list[Array], right: list[Array]) -> list[Array]:
        return [a | b for a, b in zip(left, right, strict=True)]

    first, second = lax.reduce([flags, flags], [False, False], either, range(flags.ndim))
    return first | second


def first_of(flags: Array, index: Array, *values: Array) -> list[Array]:
    """How many flags are set, the lowest `index` among them, and the `values` there."""
    last = index.dtype.type(np.iinfo(index.dtype).max)
    operands = [flags.astype(index.dtype), lax.select(flags, index, lax.full_like(index, last))]
    initial = [index.dtype.type(0), last, *(value.dtype.type(0) for value in values)]

    def earlier(left: list[Array], right: list[Array]) -> list[Array]:
        pairs = zip(left[1:], right[1:], strict=True)
        return [left[0] + right[0], *(lax.select(left[1] < right[1], a, b) for a, b in pairs)]

    return lax.reduce([*operands, *values], initial, earlier, range(flags.ndim))
