"""Safetensors files: writing one whole, and reading one tensor at a time."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from jaxcast._formats.formats import format_of
from jaxcast._layouts import drafts
from jaxcast._layouts.documents import parse_json
from jaxcast._layouts.packing import run_of, unpack
from jaxcast._layouts.unread import Box, Unread

Arrays = dict[str, NDArray[Any]]
#: For each name, the function that gives its array or `Quantized`. Arrays may still be `Unread`.
Readers = dict[str, Callable[[], Any]]
_Item = TypeVar("_Item")

#: The dtypes that safetensors has, by its names for them.
DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
#: The format has one packed type that others write and we only read.
_READABLE = DTYPES | {"F4": "float4_e2m1fn"}
#: NumPy's limit.
_MOST_AXES = 64
#: A part of a tensor is cut from whole rows, of which this much is in memory at a time.
_ELEMENTS_AT_ONCE = 2**20


def readers_of(tensors: Mapping[str, Any]) -> Readers:
    """Readers of tensors that need no putting together."""
    return {name: functools.partial(tensors.get, name) for name in tensors}


def progress(items: Iterable[_Item], label: str, unit: str = "tensor") -> Iterable[_Item]:
    """Shows a bar once the work has taken a second."""
    return tqdm(items, label, unit=unit, delay=1, leave=False)


def _library() -> Any:
    try:
        import safetensors
    except ImportError:
        raise ImportError(
            "Checkpoints need safetensors: pip install 'jaxcast[checkpoint]'"
        ) from None
    return safetensors


def write(path: Path, arrays: Arrays, metadata: dict[str, str]) -> None:
    """Replaces the file only once the new one is whole."""
    library = _library()
    # The library takes bare pointers, so this dictionary keeps the copies alive until it is done.
    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    specs = {
        name: library.TensorSpec(
            dtype=x.dtype.name, shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for name, x in arrays.items()
    }
    with drafts.replacing(path) as draft:
        try:
            library.serialize_file(specs, draft, metadata)
        except library.SafetensorError as error:
            raise OSError(f"Cannot save {path}: {error}") from None


def bits_in_a_file(dtype: np.dtype[Any]) -> int:
    """Elements of under 8 bits are packed. A bool takes a byte."""
    is_packed = dtype.kind != "b" and dtype.itemsize == 1
    return format_of(dtype).bits if is_packed else 8 * dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Stored(Unread):
    """A tensor as it lies in its file."""

    path: Path
    offset: int  # of its first byte
    stamp: tuple[int, int]  # of the file, when its header was read

    def reshape(self, shape: tuple[int, ...]) -> Stored:
        return dataclasses.replace(self, shape=shape)

    def read_box(self, box: Box) -> NDArray[Any]:
        sizes = tuple(it.stop - it.start for it in box)
        if sizes == self.shape:
            return self._elements(0, math.prod(sizes)).reshape(sizes)
        part, row = np.empty(sizes, self.dtype), math.prod(self.shape[1:])
        step = max(1, _ELEMENTS_AT_ONCE // max(1, row))
        for done in range(0, sizes[0], step):
            first, count = box[0].start + done, min(step, sizes[0] - done)
            rows = self._elements(first * row, count * row).reshape(count, *self.shape[1:])
            part[done : done + count] = rows[:, *box[1:]]
        return part

    def _elements(self, first: int, count: int) -> NDArray[Any]:
        """Reads elements that follow each other."""
        bits = bits_in_a_file(self.dtype)
        skipped = first % run_of(bits)[0]
        data = np.empty(((skipped + count) * bits + 7) // 8, np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + (first - skipped) * bits // 8)
            if file.readinto(data.data) != data.size or _stamp(file.fileno()) != self.stamp:
                raise OSError(f"{self.path} changed while it was being read. Load it again.")
        if bits < 8:
            data = unpack(data, bits)[skipped : skipped + count]
        return data.view(self.dtype)


def checked_shape(shape: Any) -> tuple[int, ...]:
    """Checks a shape from a file, before any arithmetic on it."""
    is_list = isinstance(shape, list) and len(shape) <= _MOST_AXES
    if not (is_list and all(type(length) is int and length >= 0 for length in shape)):
        raise ValueError(f"{shape!r:.60} is not a shape.")
    # The file's length bounds the other shapes, but says nothing of an empty array's.
    if math.prod(filter(None, shape)) >= 2**56:
        raise ValueError(f"the shape {shape!r:.60} is too large.")
    return tuple(shape)


class Header(NamedTuple):
    path: Path
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def read_header(path: Path) -> Header:
    """Checks a file's header against its length, and reads none of its body."""
    library = _library()
    with path.open("rb") as file:
        try:
            with library.safe_open(path, "numpy"):
                pass
        except library.SafetensorError as error:
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
            cure = "It is a pointer of Git LFS: run git lfs pull" if is_pointer else "Copy it again"
            raise ValueError(
                f"{path} is truncated, damaged or not a safetensors file ({error}). {cure}."
            ) from None
        # The library reads no fp8 tensor into NumPy, and does not tell where one lies.
        length = int.from_bytes(file.read(8), "little")
        entries = parse_json(file.read(length), f"The header of {path}")
        body, stamp = file.tell(), _stamp(file.fileno())
    metadata = entries.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in sorted(entries.items()):
        if entry["dtype"] not in _READABLE:
            raise ValueError(f"{path}: jaxcast cannot read {name}, of type {entry['dtype']}.")
        try:
            shape = checked_shape(entry["shape"])
        except ValueError as error:
            raise ValueError(f"{path} is damaged at {name}: {error}") from None
        dtype, offset = np.dtype(_READABLE[entry["dtype"]]), body + entry["data_offsets"][0]
        tensors[name] = Stored(dtype, shape, path, offset, stamp)
    return Header(path, tensors, metadata)
