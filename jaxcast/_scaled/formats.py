"""Earlier names for what `_formats.scaled` and `_formats.parser` now hold."""

from __future__ import annotations

from typing import Any

from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import (  # noqa: F401
    NAMED,
    SCALES,
    ScaledFormat,
    element_of,
    has_power_scales,
    name_of,
    scale_of,
    storable,
)


def is_scaled(format: Any) -> bool:
    return isinstance(format, ScaledFormat) or (isinstance(format, str) and format in NAMED)


def scaled_format(format: Any, *, stored: bool) -> ScaledFormat:
    return storable(parse_scaled(format)) if stored else parse_scaled(format)
