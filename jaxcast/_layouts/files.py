"""Safetensors files, and the folders of shards that Hugging Face makes of them."""

from __future__ import annotations

import json
import math
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from jaxcast._layouts.packing import unpack

Arrays = dict[str, NDArray[Any]]
_Item = TypeVar("_Item")

#: The dtypes that safetensors has, by its names for them.
DTYPES = {
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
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
    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}  # alive until written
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
        mode = (path if path.exists() else draft).stat().st_mode  # the library's would be private
        try:
            library.serialize_file(specs, draft, metadata)
        except library.SafetensorError as error:
            raise OSError(f"Cannot save {path}: {error}") from None
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def read(path: Path) -> tuple[Arrays, dict[str, str]]:
    """The tensors of one file, and its metadata."""
    library = _library()
    try:
        # The library's own NumPy loader knows no fp8.
        entries = library.deserialize(path.read_bytes())
        with library.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except library.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). Copy it again."
        ) from None
    arrays = {}
    for name, entry in sorted(entries, key=lambda it: it[0]):
        data, shape = np.frombuffer(entry["data"], np.uint8), entry["shape"]
        if entry["dtype"] == "F4":
            arrays[name] = unpack(data, 4)[: math.prod(shape)].view("float4_e2m1fn").reshape(shape)
        elif entry["dtype"] in DTYPES:
            arrays[name] = data.view(DTYPES[entry["dtype"]]).reshape(shape)
        else:
            raise ValueError(f"{path}: JAX cannot hold {name}, which is of type {entry['dtype']}.")
    return arrays, metadata


def _number(text: str) -> float:
    """JSON does not tell 4.0 from 4."""
    return int(value) if (value := float(text)).is_integer() else value


def parse_json(text: str | bytes, where: Any) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_float=_number)
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{where} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    """An absent file holds nothing."""
    return parse_json(path.read_bytes(), path) if os.path.lexists(path) else {}


def shards(folder: Path) -> dict[Path, list[str]]:
    """A model's files, each with the tensors that its index promises there."""
    if (folder / "model.safetensors").exists():  # which Transformers prefers too
        return {folder / "model.safetensors": []}
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if not found:
        raise FileNotFoundError(f"{folder} holds no .safetensors file, and no index of them.")
    if len(found) > 1 or re.search(r"-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors$", found[0].name):
        raise ValueError(
            f"{folder} holds {', '.join(path.name for path in found)}, but no one index of a "
            "model. Add its model.safetensors.index.json, or load one file."
        )
    return {found[0]: []} if found[0].suffix != ".json" else _indexed(found[0])


def _indexed(index: Path) -> dict[Path, list[str]]:
    places = read_json(index).get("weight_map")
    if not (
        places and isinstance(places, dict) and all(isinstance(f, str) for f in places.values())
    ):
        raise ValueError(f"{index} needs a weight_map from each tensor's name to its file's.")
    promised: dict[Path, list[str]] = {}
    for name, file in places.items():
        # This judges the name alone, since Hugging Face's cache is made of symbolic links.
        if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise ValueError(f"{index} names {file!r}, which lies outside the model's folder.")
        promised.setdefault(index.parent / file, []).append(name)
    for path in promised:
        if not path.is_file():
            raise FileNotFoundError(f"The shard {path} is missing, though {index.name} names it.")
    return promised
