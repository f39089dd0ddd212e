"""The layout "jaxcast", which holds every dtype and format. docs/checkpoints.md specifies it."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcast._formats.formats import format_of
from jaxcast._layouts.files import DTYPES, Arrays, parse_json
from jaxcast._layouts.packing import pack, unpack
from jaxcast._scaled.formats import ScaledFormat, scaled_format
from jaxcast._scaled.quantized import Quantized

#: The key of the file's metadata that describes it.
KEY = "jaxcast"
VERSION = 1

_PARTS = "data", "scale", "tensor_scale", "zero_point"


def _bits(dtype: np.dtype[Any]) -> int:
    return min(format_of(dtype).bits, 8)


def encode(
    tensors: Iterable[tuple[str, Any]], names: Iterable[str]
) -> tuple[Arrays, dict[str, str]]:
    arrays: Arrays = {}
    taken, entries = {"__metadata__", *names}, {}

    def store(key: str, x: NDArray[Any], is_free: bool = False) -> dict[str, Any]:
        while key in taken and not is_free:
            key += "_"
        taken.add(key)
        is_native = x.dtype.name in DTYPES.values()
        arrays[key] = x if is_native else pack(np.ravel(x).view(np.uint8), _bits(x.dtype))
        return {"key": key, "dtype": x.dtype.name, "shape": x.shape}

    for name, value in tensors:
        if not isinstance(value, Quantized):
            entries[name] = store(name, value, is_free=name != "__metadata__")
            continue
        present = [part for part in _PARTS if getattr(value, part) is not None]
        entries[name] = {
            "format": dataclasses.asdict(scaled_format(value.format, stored=True)),
            "axis": value.axis,
            "dtype": value.dtype.name,
            "parts": {part: store(f"{name}.{part}", getattr(value, part)) for part in present},
        }
    return arrays, {KEY: json.dumps({"version": VERSION, "tensors": entries})}


def decode(arrays: Arrays, metadata: str, where: Any) -> dict[str, Any]:
    """Empties `arrays` as it goes."""
    description = parse_json(metadata, f"The metadata of {where}")
    version, entries = description.get("version"), description.get("tensors")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{where} has version {version} of jaxcast's layout, and this release reads up to "
            f"version {VERSION}. Upgrade jaxcast."
        )
    if version != VERSION or not isinstance(entries, dict):
        raise ValueError(f"The metadata of {where} is damaged: it needs a version and its tensors.")
    tensors = {}
    for name, entry in entries.items():
        try:
            tensors[name] = _tensor(arrays, entry)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"The metadata of {where} disagrees with {name!r}: {cause}") from None
    if arrays:
        raise ValueError(f"The metadata of {where} does not describe {next(iter(arrays))!r}.")
    return tensors


def _tensor(arrays: Arrays, entry: dict[str, Any]) -> Any:
    if "format" in entry:
        parts = {part: _tensor(arrays, it) for part, it in entry["parts"].items()}
        format = ScaledFormat(**entry["format"])
        return Quantized(**parts, format=format, axis=entry["axis"], dtype=entry["dtype"])
    x, dtype, shape = arrays.pop(entry["key"]), np.dtype(entry["dtype"]), tuple(entry["shape"])
    size, is_native = math.prod(shape) * dtype.itemsize, dtype.name in DTYPES.values()
    expected = (dtype.name, shape) if is_native else ("uint8", (-(-size * _bits(dtype) // 8),))
    if (x.dtype.name, x.shape) != expected:
        raise ValueError(
            f"{entry['key']!r} holds {x.dtype}{list(x.shape)}, not {dtype}{list(shape)}."
        )
    return x if is_native else unpack(x, _bits(dtype))[:size].view(dtype).reshape(shape)
