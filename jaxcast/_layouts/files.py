"""Safetensors files: writing one whole, and reading one tensor at a time."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from jaxcast._layouts.documents import parse_json
from jaxcast._layouts.packing import unpack

Arrays = dict[str, NDArray[Any]]
#: For each name, the function that reads its array or `Quantized` from the files.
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
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: make the folder {path.parent} first.")
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Name a file, such as {path / 'model.safetensors'}."
        )
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = Path(folder, path.name)
        draft.touch()
        # The library makes a file that only its owner can read, so the usual mode is put back.
        mode = (path if path.exists() else draft).stat().st_mode
        try:
            library.serialize_file(specs, draft, metadata)
        except library.SafetensorError as error:
            raise OSError(f"Cannot save {path}: {error}") from None
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


class Stored(NamedTuple):
    """A tensor that is still in its file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    path: Path
    span: range  # of its bytes in the file
    stamp: tuple[int, int]  # of the file, when its header was read

    def read(self) -> NDArray[Any]:
        data = np.empty(len(self.span), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.span.start)
            if file.readinto(data.data) != data.size or _stamp(file.fileno()) != self.stamp:
                raise OSError(f"{self.path} changed while it was being read. Load it again.")
        if self.dtype == _READABLE["F4"]:
            data = unpack(data, 4)[: math.prod(self.shape)]
        return data.view(self.dtype).reshape(self.shape)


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
        start, stop = entry["data_offsets"]
        dtype, span = np.dtype(_READABLE[entry["dtype"]]), range(body + start, body + stop)
        tensors[name] = Stored(dtype, tuple(entry["shape"]), path, span, stamp)
    return Header(path, tensors, metadata)
