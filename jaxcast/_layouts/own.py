"""The layout "jaxcast", which holds every dtype and format. docs/checkpoints.md specifies it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcast import _compat
from jaxcast._formats.formats import GRIDS, is_supported
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts.documents import parse_json
from jaxcast._layouts.files import (
    DTYPES,
    Arrays,
    Header,
    Readers,
    Stored,
    bits_in_a_file,
    checked_shape,
    readers_of,
)
from jaxcast._layouts.packing import pack
from jaxcast._layouts.trees import is_prng_key
from jaxcast._scaled.quantized import Quantized

#: The key of the file's metadata that describes it.
KEY = "jaxcast"
#: It rises only if an earlier release would misread a file. One that meets a new dtype names it.
VERSION = 1

_PARTS = "data", "scale", "tensor_scale", "zero_point"


def encode(
    tensors: Iterable[tuple[str, Any]], names: Iterable[str]
) -> tuple[Arrays, dict[str, str]]:
    """The arrays and the metadata of the file. `names` has the name of each of `tensors`."""
    arrays: Arrays = {}
    taken, entries = {"__metadata__", *names}, {}

    def unused(key: str) -> str:
        while key in taken:
            key += "_"
        taken.add(key)
        return key

    def store(key: str, x: Any) -> dict[str, Any]:
        if is_prng_key(x):
            data = np.asarray(jax.random.key_data(x))
            return store(key, data) | {"prng": str(jax.random.key_impl(x))}
        is_native = x.dtype.name in DTYPES.values()
        bits = min(bits_in_a_file(x.dtype), 8)
        arrays[key] = x if is_native else pack(np.ravel(x).view(np.uint8), bits)
        return {"key": key, "dtype": x.dtype.name, "shape": x.shape}

    for name, value in tensors:
        if not isinstance(value, Quantized):
            entries[name] = store(unused(name) if name == "__metadata__" else name, value)
            continue
        parts = {part: getattr(value, part) for part in _PARTS if getattr(value, part) is not None}
        entries[name] = {
            "format": dataclasses.asdict(parse_scaled(value.format)),
            "axis": value.axis,
            "dtype": value.dtype.name,
            "parts": {part: store(unused(f"{name}.{part}"), x) for part, x in parts.items()},
        }
    return arrays, {KEY: json.dumps({"version": VERSION, "tensors": entries})}


def readers(header: Header) -> Readers:
    path = header.path
    description = parse_json(header.metadata[KEY], f"The metadata of {path}")
    version, entries = description.get("version"), description.get("tensors")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{path} has version {version} of jaxcast's layout, and this release reads up to "
            f"version {VERSION}. Upgrade jaxcast."
        )
    if version != VERSION or not isinstance(entries, dict):
        raise ValueError(f"The metadata of {path} is damaged: it needs a version and its tensors.")
    unclaimed, found = dict(header.tensors), {}
    for name, entry in entries.items():
        _check_storable(name, entry, path)
        with _blaming_metadata(name, path):
            found[name] = _value(entry, unclaimed)
    if unclaimed:
        raise ValueError(f"The metadata of {path} does not describe {next(iter(unclaimed))!r}.")
    return readers_of(found)


def _check_storable(name: str, entry: dict[str, Any], path: Path) -> None:
    """A file from a newer JAX may hold a dtype that this one lacks, and is not damaged for that."""
    with _blaming_metadata(name, path):
        arrays = entry["parts"].values() if "parts" in entry else [entry]
        lacking = [array["dtype"] for array in arrays if array["dtype"] in GRIDS]
    if lacking:
        raise ValueError(
            f"{name!r} in {path} holds {lacking[0]}, which needs jax "
            f"{_compat.FIRST_WITH_NEWER_FLOATS} or later."
        )


@contextlib.contextmanager
def _blaming_metadata(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ArithmeticError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"The metadata of {path} disagrees with {name!r}: {cause}") from None


def _value(entry: dict[str, Any], unclaimed: dict[str, Stored]) -> Any:
    """Takes the tensors that an entry of the metadata describes out of `unclaimed`."""
    if "prng" in entry:
        data: Any = _array(entry, unclaimed).read()
        return jax.random.wrap_key_data(data, impl=entry["prng"])
    if "format" not in entry:
        return _array(entry, unclaimed)
    parts: dict[str, Any] = {part: _array(it, unclaimed) for part, it in entry["parts"].items()}
    format = ScaledFormat(**entry["format"])
    return Quantized(**parts, format=format, axis=entry["axis"], dtype=entry["dtype"])


def _array(entry: dict[str, Any], unclaimed: dict[str, Stored]) -> Stored:
    stored = unclaimed.pop(entry["key"])
    dtype, shape = np.dtype(entry["dtype"]), checked_shape(entry["shape"])
    if not is_supported(dtype):
        raise ValueError(f"{dtype} is not a type of numbers.")
    expected = dtype.name, shape
    if dtype.name not in DTYPES.values():
        expected = "uint8", ((math.prod(shape) * bits_in_a_file(dtype) + 7) // 8,)
    if (stored.dtype.name, stored.shape) != expected:
        raise ValueError(
            f"{entry['key']!r} holds {stored.dtype}{list(stored.shape)}, not {dtype}{list(shape)}."
        )
    return dataclasses.replace(stored, dtype=dtype, shape=shape)
