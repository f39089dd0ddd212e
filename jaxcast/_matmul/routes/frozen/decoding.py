"""The values of frozen weights, in elementwise operations that fuse with what reads them.

The elements are never reshaped. That would move them whenever a block straddles two shards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._formats.parser import parse_scaled
from jaxcast._scaled import elements
from jaxcast._scaled.blocks import at_rank
from jaxcast._scaled.quantized import Quantized, blocks_in
from jaxcast._scaled.scales import Scales
from jaxcast._scaled.stages import DequantizeStage, Hardware


def for_each_element(per_block: Array, q: Quantized) -> Array:
    """Repeats each block's entry for its elements. The result broadcasts to their shape."""
    return blocks_in(q).repeated(at_rank(per_block, q.ndim), q.shape)


def decoder(q: Quantized, dtypes: Sequence[Any], platform: str) -> Callable[..., Array]:
    """A function of the leaves of `q`, with its blocks repeated.

    It dequantizes them to the first of the `dtypes`, and casts the values to the others in turn.
    """
    format, structure = parse_scaled(q.format), jax.tree.structure(q)
    stage = DequantizeStage(format, blocks_in(q), dtypes[0])
    # Only a GPU is known not to flush subnormals.
    multiplies = platform == "cuda" and elements.multiplies_once(format, stage.dtype)

    def decode(*leaves: Array) -> Array:
        parts = jax.tree.unflatten(structure, leaves)
        scales = Scales(parts.scale, parts.tensor_scale, parts.zero_point)
        values = stage.compute(Hardware(multiplies=multiplies), parts.data, scales, None)
        return functools.reduce(astype, dtypes[1:], values)

    return decode


def decoded(q: Quantized, dtypes: Sequence[Any], platform: str) -> Array:
    return decoder(q, dtypes, platform)(*(for_each_element(it, q) for it in jax.tree.leaves(q)))
