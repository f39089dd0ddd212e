"""The 32 random bits that a key gives each element.

These bits are part of the public interface and must never change. docs/semantics.md
states the function, and csrc/core/random.h holds `mix` for the native kernels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax

# Threefry-2x32 (Salmon et al., 2011), as the cipher under the all-zero key.
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_SCHEDULE = (0, 0, 0x1BD11BDA)
_ROUNDS = 20

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 / the golden ratio
_MULTIPLIERS = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)  # from Wellons's lowbias32 search


class Seed(NamedTuple):
    """What a key becomes, before it is mixed with each index."""

    first: Array
    second: Array

    def stacked(self) -> Array:
        return jnp.stack(self, axis=-1)


class Scrambled(NamedTuple):
    """Stands for a key whose seed is already known. `words` is that seed, stacked."""

    words: Array
    key: Array  # raw, for casts that do their own scrambling


def _is_typed(key: Any) -> bool:
    return isinstance(key, Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)


def check_key(key: Any) -> None:
    """Raises unless `key` is one PRNG key, typed or raw."""
    dtype = getattr(key, "dtype", None)
    if _is_typed(key):
        shape = key.shape
    elif dtype == np.uint32 and key.shape[-1:] in ((1,), (2,), (4,)):
        shape = key.shape[:-1]
    else:
        found = type(key).__name__ if dtype is None else f"{dtype}{list(key.shape)}"
        raise TypeError(f"key must be a JAX PRNG key, such as jax.random.key(0), not {found}.")
    if shape:
        raise ValueError(
            f"key must be a single key, not an array of shape {shape} of them. Use jax.vmap to "
            "give each row its own key."
        )


def key_words(key: Any) -> Array:
    if isinstance(key, Scrambled):
        return key.key
    check_key(key)
    return jax.random.key_data(key) if _is_typed(key) else key


def use_up(key: Any) -> None:
    """Checks a key, and has `jax_debug_key_reuse` count it as used."""
    if not isinstance(key, Scrambled):
        check_key(key)
    if _is_typed(key) and _jax.checks_key_reuse():
        jax.random.bits(key, (0,))


def columns(words: Array) -> list[Array]:
    return [
        lax.squeeze(word, [-1]) for word in lax.split(words, [1] * words.shape[-1], words.ndim - 1)
    ]


def scramble(words: Array) -> Seed:
    """The seed of each key along the last axis."""
    return encipher(columns(words))


def encipher(plain: Sequence[Array]) -> Seed:
    """Enciphers a key, two words at a time, each pair xored onto the state so far.

    The key is the plaintext, so distinct two-word keys give distinct seeds, and a uniform key
    gives a uniform seed. JAX's own Threefry lowers to a loop or a kernel, which cannot fuse.
    """
    a = b = lax.full_like(plain[0], 0)
    for first, second in zip(plain[::2], [*plain[1::2], b], strict=False):
        a, b = a ^ first, b ^ second
        for done in range(1, _ROUNDS + 1):
            rotation = _ROTATIONS[(done - 1) % 8]
            a += b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
            if done % 4 == 0:
                injection = done // 4
                a += _KEY_SCHEDULE[injection % 3]
                b += _KEY_SCHEDULE[(injection + 1) % 3] + injection
    return Seed(a, b)


def mix(seed: Seed, low: Array, high: Array | None = None) -> Array:
    """The bits for the index `high * 2**32 + low`.

    With one round fewer, the low bits correlate at some distances. All that follows
    the second seed word is a bijection, which makes the result uniform.
    """
    first, second = seed
    if high is not None:
        first, second = first + high * _MULTIPLIERS[0], second + high * _MULTIPLIERS[1]
    h = low + first
    h = (h ^ (h >> 16)) * _GOLDEN
    h = (h ^ (h >> 15)) * _MULTIPLIERS[0]
    h = (h ^ (h >> 15) ^ second) * _MULTIPLIERS[1]
    return h ^ (h >> 16)


def halves(index: Any) -> list[Any]:
    """The low word of integers, and the high word if they have one."""
    high = [index >> 32] if index.dtype.itemsize == 8 else []
    return [word.astype(np.uint32) for word in (index, *high)]


def row_major_index(shape: tuple[int, ...], batch_rank: int = 0) -> Array:
    """Each element's index within its row of the batch, in as few bits as hold it.

    It is built from iotas, which a partitioner can split along any axis without communication.
    """
    size = math.prod(shape[batch_rank:])
    dtype = np.uint32 if isinstance(size, int) and size < 2**32 else np.uint64
    index = lax.full(shape, 0, dtype)
    for axis in range(batch_rank, len(shape)):
        stride = jnp.asarray(math.prod(shape[axis + 1 :])).astype(dtype)
        index += lax.broadcasted_iota(dtype, shape, axis) * stride
    return index


def ingredients(seed: Seed, shape: tuple[int, ...]) -> list[Array]:
    """The seed and index of each element of an array. Any axes of `seed` give each row its own."""
    batch_axes = tuple(range(seed.first.ndim))
    spread = [lax.broadcast_in_dim(word, shape, batch_axes) for word in seed]
    return [*spread, *halves(row_major_index(shape, len(batch_axes)))]


@functools.partial(jax.jit, static_argnums=1)
def leaf_seeds(words: Array, count: int) -> list[Scrambled]:
    """The seeds for the leaves of a pytree. Unlike those from `split`, no flag changes them.

    They are scrambled as one vector, so that the compiler sees the cipher twice, not once a leaf.
    """
    first, second = scramble(words)
    keys = jnp.stack([jnp.full(count, first), second + lax.iota(np.uint32, count)], axis=-1)
    seeds = lax.optimization_barrier(scramble(lax.optimization_barrier(keys)).stacked()).ravel()
    # A slice would put its offset into the leaf's kernel, which then no other leaf could share.
    rows = np.arange(2 * count, dtype=np.int32).reshape(count, 2)
    parts = seeds, keys.ravel()
    return [Scrambled(*(x.at[row].get(mode="promise_in_bounds") for x in parts)) for row in rows]
