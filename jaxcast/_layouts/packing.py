"""Elements of fewer than 8 bits: a byte each in NumPy, and packed, low bits first, in files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


def pack(elements: NDArray[Any], bits: int, unit: int = 1) -> NDArray[np.uint8]:
    """Packs one-byte elements along the last axis, and pads each row to whole `unit`s of bytes."""
    codes, (run_codes, run_bytes) = elements.view(np.uint8), run_of(bits)
    length = math.ceil(codes.shape[-1] * bits / 8 / unit) * unit
    packed = np.zeros((*codes.shape[:-1], length), np.uint8)
    for place, byte, shift in _places(bits):
        part = codes[..., place::run_codes] & (2**bits - 1)
        packed[..., byte::run_bytes][..., : part.shape[-1]] |= part << shift
        if shift + bits > 8:
            packed[..., byte + 1 :: run_bytes][..., : part.shape[-1]] |= part >> (8 - shift)
    return packed


def unpack(packed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The codes in the bytes of the last axis, padding included."""
    packed, (run_codes, run_bytes) = np.ascontiguousarray(packed).view(np.uint8), run_of(bits)
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * 8 // bits), np.uint8)
    for place, byte, shift in _places(bits):
        part = codes[..., place::run_codes]
        np.right_shift(packed[..., byte::run_bytes][..., : part.shape[-1]], shift, out=part)
        if shift + bits > 8:
            part |= packed[..., byte + 1 :: run_bytes][..., : part.shape[-1]] << (8 - shift)
    codes &= 2**bits - 1
    return codes


def unpack_words(words: NDArray[Any], bits: int, length: int) -> NDArray[np.uint8]:
    """The `length` codes in each row of 32-bit words."""
    if words.shape[-1:] != (math.ceil(length * bits / 32),):
        raise ValueError(
            f"words of shape {words.shape} do not hold rows of {length} {bits}-bit values."
        )
    return unpack(words, bits)[..., :length]


def run_of(bits: int, word_bits: int = 8) -> tuple[int, int]:
    """The fewest codes that fill whole words, and the number of those words."""
    length = math.lcm(bits, word_bits)
    return length // bits, length // word_bits


def _places(bits: int) -> Iterator[tuple[int, int, int]]:
    """Each place in such a run of codes, with the byte and the bit at which its code starts."""
    for place in range(run_of(bits)[0]):
        yield place, *divmod(place * bits, 8)
