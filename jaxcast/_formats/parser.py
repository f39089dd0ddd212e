"""The one place that decides what a `format` argument means."""

from __future__ import annotations

from typing import Any

from jaxcast._formats.formats import FloatFormat, has_scaled_prefix
from jaxcast._formats.modes import check_name
from jaxcast._formats.scaled import NAMED, ScaledFormat
from jaxcast._formats.unscaled import unscaled_spelling

#: A format in its one spelling. A string is the name of an integer or float dtype.
AnyFormat = ScaledFormat | FloatFormat | str


def parse_format(format: Any, taker: str = "a format is scaled, or") -> AnyFormat:
    """Checks anything that `round_to` or `fake_quantize` takes, and gives its one spelling.

    `taker` starts the sentence of an error that lists the unscaled choices.
    """
    if isinstance(format, ScaledFormat):
        return format
    if has_scaled_prefix(format):
        check_name("format", format, NAMED)
        return NAMED[format]
    return unscaled_spelling(format, taker)


def parse_scaled(format: Any) -> ScaledFormat:
    """`parse_format`, for a call that needs a scale."""
    try:
        parsed = parse_format(format)
    except TypeError:
        check_name("format", format, NAMED)  # This error lists only the scaled formats.
        raise
    if not isinstance(parsed, ScaledFormat):
        raise ValueError(f"{parsed} has no scale. Give one: jaxcast.ScaledFormat({parsed!r}, -1).")
    return parsed
