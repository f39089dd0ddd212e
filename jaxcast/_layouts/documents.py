"""The JSON that describes a checkpoint."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

#: Safetensors has the same limit on a header.
MAX_BYTES = 100_000_000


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
        value = json.loads(text, parse_float=_number)
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(
            f"{where} is JSON nested too deeply. Check that it is the right file."
        ) from None
    if not isinstance(value, dict):
        raise ValueError(f"{where} must hold a JSON object, not a {type(value).__name__}.")
    return value


def _number(text: str) -> float:
    """JSON does not tell 4.0 from 4."""
    value = float(text)
    return int(value) if value.is_integer() else value
