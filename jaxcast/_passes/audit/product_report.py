"""What `audit_products` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcast._diagnostics.tables import Table
from jaxcast._passes.reports import MOST_ROWS, Listing, note_of_more, shortened, table_of


@dataclasses.dataclass(frozen=True, eq=False)
class ProductEntry:
    """One product. Inside a `scan`, `amax` and `error` are arrays with an axis for each loop."""

    source: str
    scope: str
    weight: str
    amax: Any
    error: Any


def _harm(entry: ProductEntry) -> float:
    return float(np.max(np.nan_to_num(entry.error, nan=np.inf, posinf=np.inf), initial=0))


def _worst_iteration(entry: ProductEntry) -> str:
    if not np.ndim(entry.error) or not np.size(entry.error):
        return ""
    return ", ".join(map(str, np.unravel_index(np.argmax(entry.error), np.shape(entry.error))))


class ProductReport(Listing[ProductEntry]):
    """Entries, by their largest error. It prints as a table."""

    def __init__(self, entries: Iterable[ProductEntry]) -> None:
        self._entries = sorted(entries, key=_harm, reverse=True)

    def _table(self) -> Table:
        shown = self._entries[:MOST_ROWS]
        texts = {
            name: [shortened(getattr(entry, name)) for entry in shown]
            for name in ("source", "scope", "weight")
        }
        numbers = {
            "amax": [f"{np.max(entry.amax, initial=0):.3g}" for entry in shown],
            "error": [f"{np.max(entry.error, initial=0):.2%}" for entry in shown],
            "worst iteration": list(map(_worst_iteration, shown)),
        }
        return table_of(texts, numbers)

    def _notes(self) -> list[str]:
        return list(filter(None, [note_of_more(len(self)) if self else "No product was picked."]))
