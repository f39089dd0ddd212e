"""A pytree's Python numbers and strings, which both layouts keep in the file's metadata."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from jaxcast._layouts.documents import parse_json
from jaxcast._layouts.files import Header, Readers

KEY = "jaxcast_scalars"
#: Each is stored as its type and its text, since JSON has no NaN and does not tell 1.0 from 1.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "bool": {"False": False, "True": True}.__getitem__,
    "int": int,
    "float": float,
    "complex": complex,
    "str": str,
}


def is_scalar(x: Any) -> bool:
    return type(x) in (bool, int, float, complex, str)


def metadata(scalars: Mapping[str, Any]) -> dict[str, str]:
    entries = {name: [type(x).__name__, str(x)] for name, x in scalars.items()}
    return {KEY: json.dumps(entries)} if entries else {}


def readers(header: Header) -> Readers:
    where = f"The metadata of {header.path}"
    entries = parse_json(header.metadata.get(KEY, "{}"), where)
    return {name: functools.partial(_parse, name, entry, where) for name, entry in entries.items()}


def _parse(name: str, entry: Any, where: str) -> Any:
    try:
        kind, text = entry
        return _PARSERS[kind](str(text))
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{where} is damaged: {name!r} is not a number or a string.") from None
