"""What `audit` returns."""

from __future__ import annotations

import dataclasses
import html
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

from jaxcast._diagnostics.cast_stats import CastStats
from jaxcast._diagnostics.tables import Table

MOST_ROWS = 20
_WIDEST = 44


@dataclasses.dataclass(frozen=True)
class Entry:
    """The casts between two dtypes at one line and scope, in one direction, added up.

    Args:
        source: Your `file:line`.
        from_dtype, to_dtype: The cast.
        stats: What it lost.
        scope: The path of `jax.named_scope`s, which in Flax linen names the layer.
        backward: Whether they belong to a backward pass.
        amax: The largest finite magnitude that they were given.
        rescale: If values overflow or underflow, a power of two to multiply them by first, under
            which none would. None if there is no such number, or no need.

    >>> _, (entry,) = jaxcast.audit(lambda x: x.astype(jnp.int8))(jnp.array([4.0, 300.0]))
    >>> print(entry.from_dtype, entry.to_dtype, entry.stats.overflow, entry.amax, entry.rescale)
    float32 int8 1 300.0 0.25
    """

    __module__ = "jaxcast"

    source: str
    from_dtype: Any
    to_dtype: Any
    stats: CastStats
    # The defaults serve pickles that have no such fields.
    scope: str = ""
    backward: bool = False
    amax: float = math.nan
    rescale: float | None = None


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a result's first NaN or infinity came from: a report's `first_nonfinite`.

    Args:
        source: Your `file:line`.
        scope: The path of `jax.named_scope`s.
        operation: The primitive that made NaN from inputs without NaN, or infinity from finite
            ones. It is "argument" or "constant" if the function was given such a value.

    >>> _, report = jaxcast.audit(jnp.log)(jnp.zeros(1))
    >>> report.first_nonfinite.operation
    'log'
    """

    __module__ = "jaxcast"

    source: str
    scope: str
    operation: str


class Report(Sequence[Entry]):
    """Entries, worst first: by overflow, then by underflow, NaN inputs and inexact values.

    Args:
        entries: The `Entry` values, in any order.
        first_nonfinite: None if the result is finite, and otherwise an `Origin`.
        unseen: The operations whose casts could not be counted.

    >>> both = lambda x: (x.astype("float16"), x.astype("int8"))
    >>> _, report = jaxcast.audit(both)(jnp.float32(300))
    >>> [str(entry.to_dtype) for entry in report]
    ['int8', 'float16']
    """

    __module__ = "jaxcast"

    first_nonfinite: Origin | None = None
    _unseen: Sequence[str] = ()

    def __init__(
        self,
        entries: Iterable[Entry],
        first_nonfinite: Origin | None = None,
        unseen: Sequence[str] = (),
    ) -> None:
        def harm(entry: Entry) -> tuple[Any, ...]:
            stats = entry.stats
            return stats.overflow, stats.underflow, stats.nan, stats.inexact

        self._entries = sorted(entries, key=harm, reverse=True)
        self.first_nonfinite, self._unseen = first_nonfinite, unseen

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Report: ...
    def __getitem__(self, index: int | slice) -> Entry | Report:
        if isinstance(index, slice):
            return Report(self._entries[index], self.first_nonfinite, self._unseen)
        return self._entries[index]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def _table(self) -> Table:
        shown = self._entries[:MOST_ROWS]
        texts = {
            "source": [shortened(entry.source) for entry in shown],
            "scope": [shortened(entry.scope) for entry in shown],
            "pass": ["backward" if entry.backward else "" for entry in shown],
            "cast": [f"{entry.from_dtype} -> {entry.to_dtype}" for entry in shown],
        }
        numbers = {
            name: [f"{getattr(entry.stats, name):,}" for entry in shown]
            for name in ("size", "overflow", "underflow", "nan", "inexact")
        }
        numbers["amax"] = ["" if math.isnan(e.amax) else f"{e.amax:.3g}" for e in shown]
        numbers["rescale"] = [f"2**{math.log2(e.rescale):.0f}" if e.rescale else "" for e in shown]
        return table_of(texts, numbers)

    def _notes(self) -> list[str]:
        notes = [] if self else ["No lossy cast was seen."]
        if more := note_of_more(len(self)):
            notes.append(more)
        notes += [f"The casts inside {body} were not seen." for body in dict.fromkeys(self._unseen)]
        if origin := self.first_nonfinite:
            place = shortened(origin.source) + (f" in {origin.scope}" if origin.scope else "")
            notes.append(
                f"The result is not finite. The first cause: {origin.operation}, at {place}."
            )
        return notes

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
