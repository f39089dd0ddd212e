"""Elements of fewer than 8 bits: a byte each in NumPy, and packed, low bits first, in files."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pack(elements: NDArray[Any], bits: int, unit: int = 1) -> NDArray[np.uint8]:
    """Packs one-byte elements along the last axis, and pads each row to whole `unit`s of bytes."""
    per_byte, length = 8 // bits, elements.shape[-1]
    packed = np.zeros((*elements.shape[:-1], -(-length // (per_byte * unit)) * unit), np.uint8)
    for i in range(per_byte):
        part = elements.view(np.uint8)[..., i::per_byte] & ((1 << bits) - 1)
        packed[..., : part.shape[-1]] |= part << (i * bits)
    return packed


def unpack(packed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The codes in the bytes of the last axis, padding included."""
    packed, per_byte = np.ascontiguousarray(packed).view(np.uint8), 8 // bits
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * per_byte), np.uint8)
    for i in range(per_byte):
        codes[..., i::per_byte] = (packed >> (i * bits)) & ((1 << bits) - 1)
    return codes
