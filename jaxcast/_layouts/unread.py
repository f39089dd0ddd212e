"""Arrays that are still in their files, so that a process can read just its share of one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcast._layouts.packing import run_of, unpack

#: A part of an array. Each axis has a slice with a start and a stop.
Box = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class Unread:
    """Has enough of an array's attributes to be a part of a `Quantized`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> Unread:
        if self.ndim < 2:
            raise ValueError(f"its codes must form a matrix, not the shape {self.shape}.")
        return _Transposed(self.dtype, _swapped(self.shape), self)

    def read(self) -> NDArray[Any]:
        return self.read_box(tuple(slice(0, length) for length in self.shape))

    def read_box(self, box: Box) -> NDArray[Any]:
        raise NotImplementedError


def _swapped(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


@dataclasses.dataclass(frozen=True)
class _Transposed(Unread):
    source: Unread

    def read_box(self, box: Box) -> NDArray[Any]:
        return self.source.read_box(_swapped(box)).mT


Decoder = Callable[[NDArray[Any], int], NDArray[np.uint8]]


@dataclasses.dataclass(frozen=True)
class _Unpacked(Unread):
    words: Unread
    bits: int
    decode: Decoder

    def read_box(self, box: Box) -> NDArray[Any]:
        run_codes, run_words = run_of(self.bits, 8 * self.words.dtype.itemsize)
        start, stop = box[-1].start, box[-1].stop
        first, last = start // run_codes, math.ceil(stop / run_codes)
        columns = slice(first * run_words, min(last * run_words, self.words.shape[-1]))
        codes = self.decode(self.words.read_box((*box[:-1], columns)), self.bits)
        skipped = first * run_codes
        return codes[..., start - skipped : stop - skipped].view(self.dtype)


def unpacked(
    words: Unread, dtype: str, bits: int, length: int | None = None, decode: Decoder = unpack
) -> Unread:
    """The elements that are packed along the last axis of `words`.

    A row has `length` of them, or as many as fit. `decode` unpacks words into a byte a code.
    """
    word_bits = 8 * words.dtype.itemsize
    if length is None and words.shape:
        length = words.shape[-1] * word_bits // bits
    if (
        type(length) is not int
        or length < 0
        or words.shape[-1:] != (-(-length * bits // word_bits),)
    ):
        raise ValueError(
            f"words of shape {words.shape} do not hold rows of {length} {bits}-bit values."
        )
    return _Unpacked(np.dtype(dtype), (*words.shape[:-1], length), words, bits, decode)
