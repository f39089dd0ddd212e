"""What `quantize_weights` says of each leaf."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcast._diagnostics.tables import Table
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._passes.reports import MOST_ROWS, Listing, note_of_more, shortened, table_of


@dataclasses.dataclass(frozen=True, eq=False)
class WeightEntry:
    """One leaf. If a `scan` runs along it, `amax` and `error` have an axis for each such loop."""

    weight: str
    shape: tuple[int, ...]
    format: str | ScaledFormat | None
    #: Stored for each value, with the scales, and as it was given.
    bits: float
    bits_before: float
    #: Why it was left.
    reason: str = ""
    #: What there is to know of a leaf that was quantized.
    note: str = ""
    amax: Any = None
    error: Any = None


def _harm(entry: WeightEntry) -> tuple[bool, float, float]:
    error = 0 if entry.error is None else np.max(np.nan_to_num(entry.error, nan=np.inf))
    return entry.format is not None, float(error), entry.bits


def _label(format: str | ScaledFormat | None) -> str:
    if not isinstance(format, ScaledFormat):
        return format or ""
    if format.block is None:
        return f"{format.element}, one scale"
    sizes = [size for size in np.ravel(format.block).tolist() if size != 1] or [1]
    if set(sizes) == {-1}:
        return f"{format.element}, by output"
    return f"{format.element}, blocks of {' x '.join(map(str, sizes))}"


def _size(entries: Iterable[WeightEntry], attribute: str) -> str:
    size = sum(np.prod(it.shape, dtype=float) * getattr(it, attribute) / 8 for it in entries)
    units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next((f"{size / n:.1f} {unit}" for unit, n in units if size >= n), f"{size:.0f} bytes")


class WeightReport(Listing[WeightEntry]):
    """Entries, by their largest error, and then the leaves that were left. It prints as a table."""

    def __init__(self, entries: Iterable[WeightEntry]) -> None:
        self._entries = sorted(entries, key=_harm, reverse=True)

    def _table(self) -> Table:
        shown = self._entries[:MOST_ROWS]
        texts = {
            "weight": [shortened(entry.weight) for entry in shown],
            "format": [_label(entry.format) or f"left: {entry.reason}" for entry in shown],
        }
        numbers = {
            "bits": [f"{entry.bits:.2f}" for entry in shown],
            "amax": ["" if it.amax is None else f"{np.max(it.amax):.3g}" for it in shown],
            "error": ["" if it.error is None else f"{np.max(it.error):.2%}" for it in shown],
        }
        return table_of(texts, numbers)

    def _notes(self) -> list[str]:
        notes = [note_of_more(len(self))]
        unshown = collections.Counter(it.reason for it in self._entries[MOST_ROWS:] if it.reason)
        notes += [f"Left among those, {count}: {reason}." for reason, count in unshown.items()]
        noted = [f"{it.weight}: {it.note}." for it in self if it.note]
        notes += noted[:MOST_ROWS]
        if len(noted) > MOST_ROWS:
            notes.append(f"{len(noted) - MOST_ROWS:,} more entries have a note.")
        quantized = [entry for entry in self if entry.format is not None]
        total = f"Quantized {len(quantized)} of {len(self)} leaves"
        if quantized:
            sizes = [np.prod(entry.shape, dtype=float) for entry in quantized]
            total += f", to {np.average([it.bits for it in quantized], weights=sizes):.2f} bits"
        total += f". In all, {_size(self, 'bits_before')} became {_size(self, 'bits')}."
        return [*filter(None, notes), total]
