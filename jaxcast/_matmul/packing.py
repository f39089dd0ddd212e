"""Narrow arrays as whole integers, for the time between a forward and a backward pass.

A `scan` stacks what it keeps. To write or read one entry of a stack of narrow floats, or of 4-bit
integers, XLA would widen the whole stack, in every iteration.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcast._bits import lanes
from jaxcast._formats.formats import Format, format_of
from jaxcast._matmul.operations import Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Packed:
    """An array's codes. Codes of 4 bits lie two to a byte, along the last axis."""

    codes: Array
    format: Format = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})


def packed(tree: Any) -> Any:
    """A pytree of arrays of 4, 8 or more bits, in a form that `unpacked` reads."""
    return jax.tree.map(_packed, tree)


def unpacked(tree: Any) -> Any:
    """The arrays that were `packed`. Any others stay as they are."""

    def is_packed(x: Any) -> bool:
        return isinstance(x, _Packed)

    return jax.tree.map(lambda x: _unpacked(x) if is_packed(x) else x, tree, is_leaf=is_packed)


def _packed(x: Array) -> _Packed:
    format = format_of(x.dtype)
    codes = lanes.load(x, format, "cpu")  # The CPU's way is the one that every platform compiles.
    if format.bits == 4:
        *rows, length = x.shape or (1,)
        padding = [*[(0, 0)] * len(rows), (0, length % 2)]
        pairs = jnp.pad(jnp.atleast_1d(codes), padding).reshape(*rows, (length + 1) // 2, 2)
        codes = pairs[..., 0] & 15 | pairs[..., 1] << 4
    return _Packed(codes, format, x.shape)


def _unpacked(x: _Packed) -> Array:
    codes = x.codes
    if x.format.bits == 4:
        *rows, count = codes.shape
        # Each code goes to the top of its byte and back, which extends any sign.
        above = 4 - 4 * lax.broadcasted_iota(codes.dtype, (*rows, count, 2), codes.ndim)
        codes = (codes[..., None] << above >> 4).reshape(*rows, 2 * count)
        codes = lax.slice_in_dim(codes, 0, x.shape[-1] if x.shape else 1, axis=-1).reshape(x.shape)
    return lanes.store(codes, x.format)
