"""Giving each operation of a program its own random bits, from one key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._bits import randomness
from jaxcast._cast.scope import own_code
from jaxcast._interp.rewriter.passes import Pass

_NEXT_SHARD, _NEXT_OPERATION = np.array([[0x9E3779B9, 0], [0, 1]], np.uint32)


@own_code
def raw_key(key: Any) -> Array | None:
    """Uses the key up, if there is one."""
    if key is None:
        return None
    randomness.use_up(key)
    return randomness.key_words(key)


class KeyedPass(Pass):
    """A pass whose state is the raw key of the next operation, if the call was given a key."""

    @own_code
    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        return constants, inputs, None if extra is None else randomness.scramble(extra).stacked()

    @own_code
    def next_key(self, arrays: Sequence[Any], state: Any) -> tuple[Any, Any]:
        """The key for an operation on these arrays, and the next state."""
        if state is None:
            return None, state
        # Shards that hold the same operands must round them alike, and others must not.
        key, varying = state, frozenset[Any]().union(*map(_jax.varying_axes, arrays))
        if varying:
            key += lax.axis_index(tuple(sorted(varying, key=str))).astype(np.uint32) * _NEXT_SHARD
        return key, state + _NEXT_OPERATION

    @own_code
    def join(self, state: Any, shards: Any) -> Any:
        return None if state is None else state + (shards - state).max(0)
