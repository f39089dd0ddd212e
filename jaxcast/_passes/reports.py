"""What the passes' reports have in common: entries, worst first, that print as a table."""

from __future__ import annotations

import copy
import html
import os
from collections.abc import Sequence
from typing import Any, Self, TypeVar, overload

from jaxcast._diagnostics.tables import Table

_Entry = TypeVar("_Entry")

MOST_ROWS = 20
_WIDEST = 44


class Listing(Sequence[_Entry]):
    """A slice of one keeps all that it knows besides its entries."""

    _entries: list[_Entry]

    def _table(self) -> Table:
        raise NotImplementedError

    def _notes(self) -> list[str]:
        """The sentences that follow the table."""
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> _Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._entries[index]
        part = copy.copy(self)
        part._entries = self._entries[index]
        return part

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return "\n".join([self._table().text(), *self._notes()] if self else self._notes())

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return (self._table().html() if self else "") + notes


def table_of(texts: dict[str, list[str]], numbers: dict[str, list[str]]) -> Table:
    """A table of those columns that are not empty."""
    columns = {name: cells for name, cells in (texts | numbers).items() if any(cells)}
    rows = list(zip(*columns.values(), strict=True))
    return Table(list(columns), rows, text_columns=len(texts.keys() & columns.keys()))


def note_of_more(count: int) -> str:
    more = count - MOST_ROWS
    return f"{more:,} more entries follow: print report[{MOST_ROWS}:]." if more > 0 else ""


def shortened(path: str) -> str:
    """The end says the most, of a file's path as of a scope's."""
    path = path.removeprefix(os.getcwd() + os.sep)
    return path if len(path) <= _WIDEST else f"...{path[3 - _WIDEST :]}"
