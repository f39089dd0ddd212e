"""`random_bits`: the noise of a stochastic cast, for chosen elements."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcast import _compat
from jaxcast._bits import randomness
from jaxcast._cast.scope import own_code


@own_code
def random_bits(key: Any, index: ArrayLike, /) -> Array:
    """The uint32 bits that a cast with this `key` gives the elements at these row-major indices.

    Pass them as `random_bits=`, and a Pallas block or a `shard_map` shard is rounded as it would
    be within the whole array. This does not use the key up.

    Args:
        key: A PRNG key, typed or raw. In a Pallas kernel, also a Ref to a raw key.
        index: Integers that are not negative. Traced ones of 32 bits are read as unsigned.

    Returns:
        A uint32 array with the shape of `index`.

    >>> x, key = jnp.linspace(0, 1, 8), jax.random.key(0)
    >>> whole = jaxcast.astype(x, "bfloat16", rounding="stochastic", key=key)
    >>> bits = jaxcast.random_bits(key, jnp.arange(4, 8))
    >>> half = jaxcast.astype(x[4:], "bfloat16", rounding="stochastic", random_bits=bits)
    >>> bool((half == whole[4:]).all())
    True
    """
    indices: Any = index if isinstance(index, Array) else np.asarray(index)
    if indices.dtype.kind not in "iu":
        raise TypeError(
            f"index must hold integers of 8 to 64 bits, not {indices.dtype}. For a whole array, "
            "pass jnp.arange(x.size).reshape(x.shape)."
        )
    if isinstance(indices, np.ndarray) and (indices < 0).any():
        raise ValueError("index must not be negative: count from the first element.")
    words: Any = randomness.key_words(key)
    if isinstance(words, jax.Ref):  # every kernel compiler can load a scalar
        words = [words[i] for i in range(words.shape[0])]
    return _bits(words, *randomness.halves(indices))


@functools.partial(jax.jit, inline=_compat.INLINE_WHILE_TRACING)
def _bits(words: Array | list[Array], *index: Array) -> Array:
    seed = randomness.encipher(words) if isinstance(words, list) else randomness.scramble(words)
    return randomness.mix(seed, *index)
