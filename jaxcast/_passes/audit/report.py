"""What `audit` returns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jaxcast._diagnostics.cast_stats import CastStats
from jaxcast._diagnostics.tables import Table
from jaxcast._passes.reports import MOST_ROWS, Listing, note_of_more, shortened, table_of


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


class Report(Listing[Entry]):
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
