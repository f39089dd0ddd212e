"""The JSON that describes a checkpoint, read within limits on its size and depth."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

#: Safetensors has the same limit on a header.
MAX_BYTES = 100_000_000
MAX_DEPTH = 64


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file. An absent file holds an empty one, but a broken link is an error."""
    if not os.path.lexists(path):
        return {}
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, and jaxcast reads JSON of up to {MAX_BYTES:,}. "
            "Check that it is the right file."
        )
    return parse_json(path.read_bytes(), path)


def parse_json(text: str | bytes, where: Path | str) -> dict[str, Any]:
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        is_too_deep = _depth(text) > MAX_DEPTH
        value = None if is_too_deep else json.loads(text, parse_float=_number)
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if is_too_deep:
        raise ValueError(
            f"{where} is JSON nested more than {MAX_DEPTH} deep, which jaxcast does not read. "
            "Check that it is the right file."
        )
    if not isinstance(value, dict):
        raise ValueError(f"{where} must hold a JSON object, not a {type(value).__name__}.")
    return value


def _depth(text: str) -> int:
    """How deeply brackets nest outside strings. Python's parser would recurse to find that out."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    characters = np.frombuffer(unescaped.encode(), np.uint8)
    outside = characters[~np.logical_xor.accumulate(characters == ord('"'))]
    opens = (outside == ord("[")) | (outside == ord("{"))
    closes = (outside == ord("]")) | (outside == ord("}"))
    steps = (opens.view(np.int8) - closes.view(np.int8))[opens | closes]
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _number(text: str) -> float:
    """JSON does not tell 4.0 from 4."""
    value = float(text)
    return int(value) if value.is_integer() else value
