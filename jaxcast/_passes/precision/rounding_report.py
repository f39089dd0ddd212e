"""What `audit_rounding` returns, and how an error is measured."""

from __future__ import annotations

import dataclasses
import html
import linecache
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxcast._diagnostics.tables import Table
from jaxcast._passes.precision.dtypes import is_float_dtype, wide_dtype
from jaxcast._passes.reports import MOST_ROWS, note_of_more, shortened, table_of

_LONGEST_TEXT = 72


def on_the_host(x: Any) -> np.ndarray:
    """Floats become 64-bit, and a PRNG key its words."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    x = np.asarray(x)
    with np.errstate(invalid="ignore"):
        return x.astype(wide_dtype(x.dtype)) if is_float_dtype(x.dtype) else x


def error_of(got: np.ndarray, want: np.ndarray) -> float:
    """The relative RMS error of floats, and otherwise the share of elements that differ."""
    if not got.size or got.dtype == jax.dtypes.float0:
        return 0.0
    if not is_float_dtype(got.dtype):
        return float(np.mean(got != want))
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    with np.errstate(over="ignore"):
        difference, size = _norm(got[finite] - want[finite]), _norm(want[finite])
    return 0.0 if not difference else difference / size if size else math.inf


def _norm(x: np.ndarray) -> float:
    """It scales first, so that no square overflows or underflows."""
    largest = float(np.abs(x).max(initial=0))
    if not 0 < largest < math.inf:
        return largest
    return largest * float(np.linalg.norm(np.abs(x) / largest))


@dataclasses.dataclass(frozen=True)
class Line:
    """One of the user's lines.

    Args:
        source: Your `file:line`.
        error: The error when this line alone rounds its results.
        text: What is written there, or "" if the file cannot be read.
    """

    source: str
    error: float
    text: str


def text_at(source: str) -> str:
    path, _, number = source.rpartition(":")
    if not number.isdigit():
        return ""
    text = " ".join(linecache.getline(path, int(number)).split())
    return "".join(it if it.isprintable() else "?" for it in text)


class Verdict(NamedTuple):
    """What the report's sentences rest on, besides its public figures."""

    #: The dtype and the error of each float leaf.
    errors: list[tuple[Any, float]]
    integers_differ: bool
    #: Whether the reference is finite.
    is_finite: bool
    has_float64: bool
    was_given_a_tolerance: bool


def _ordinary_error(dtype: Any) -> float:
    """Any short program loses up to three bits. A 16-bit dtype has none to spare."""
    return float(jnp.finfo(dtype).eps) * (8 if dtype.itemsize >= 4 else 1)


@dataclasses.dataclass(frozen=True, repr=False)
class RoundingReport(Sequence[Line]):
    """A `Line` for each line that rounds, worst first.

    Args:
        error: The largest relative RMS error among the result's float leaves.
        errors: That of each leaf. For integers and bools, the share of elements that differ.
        keep_wide: The sources which, in float64, bring the error within `tolerance`.
        tolerance: What `keep_wide` was chosen for.
        unseen: The operations that could not be widened. No figure includes their roundings.
    """

    error: float
    errors: Any
    keep_wide: set[str]
    tolerance: float
    unseen: tuple[str, ...]
    _lines: list[Line]
    _verdict: Verdict

    @overload
    def __getitem__(self, index: int) -> Line: ...
    @overload
    def __getitem__(self, index: slice) -> RoundingReport: ...
    def __getitem__(self, index: int | slice) -> Line | RoundingReport:
        if isinstance(index, slice):
            return dataclasses.replace(self, _lines=self._lines[index])
        return self._lines[index]

    def __len__(self) -> int:
        return len(self._lines)

    def _is_ordinary(self) -> bool:
        return all(error <= _ordinary_error(dtype) for dtype, error in self._verdict.errors)

    def _gives_advice(self) -> bool:
        is_wanted = self._verdict.was_given_a_tolerance or not self._is_ordinary()
        return is_wanted and self.error > self.tolerance

    def _headline(self) -> str:
        verdict, error = self._verdict, f"relative error is {self.error:.1e}"
        if not verdict.errors:
            return "The result holds no floats."
        if self.unseen or verdict.has_float64 or not verdict.is_finite:
            return f"As far as it could be measured, the result's {error}."
        if self._is_ordinary():
            return f"The result's {error}, which is ordinary for its dtype."
        digits = int(-math.log10(min(self.error, 1)))
        right = {0: "no digit is", 1: "about 1 digit is"}.get(digits, f"about {digits} digits are")
        return f"The result's {error}: {right} right."

    def _summary(self) -> list[str]:
        verdict, sentences = self._verdict, [self._headline()]
        if verdict.integers_differ:
            sentences.append("Some of its integers or bools differ in float64: see report.errors.")
        if not verdict.is_finite:
            sentences.append("It is not finite in float64 either: jaxcast.audit finds the cause.")
        sentences += [f"The roundings inside {it} were not seen." for it in self.unseen]
        if verdict.has_float64:
            sentences.append(
                "Some operations are float64 already, so their roundings were not seen."
            )
        expected = max([self.error, *(_ordinary_error(dtype) for dtype, _ in verdict.errors)])
        if self and self[0].error > 100 * expected:
            sentences.append(
                "That is luck: the worst line loses far more, unless the compiler simplifies it "
                "or errors cancel. Without jit, or on another device, the result may be worse."
            )
        return sentences

    def _table(self) -> Table:
        shown, marked = self._lines[:MOST_ROWS], self.keep_wide if self._gives_advice() else ()
        texts = {
            "source": [shortened(line.source) for line in shown],
            "line": [_clipped(line.text) for line in shown],
            "keep wide": ["yes" if line.source in marked else "" for line in shown],
        }
        return table_of(texts, {"error": [f"{line.error:.1e}" for line in shown]})

    def _advice(self) -> list[str]:
        if not self._gives_advice():
            return []
        if not self.keep_wide:
            return [
                "Rounding each operation once does not reproduce that error. It comes from inside "
                "a function such as exp, or from the way in which the compiler joins operations."
            ]
        count = "1 line" if len(self.keep_wide) == 1 else f"{len(self.keep_wide)} lines"
        sentences = [f"With {count} in float64, the error was within {self.tolerance:.1e}."]
        others = sorted(self.keep_wide - {line.source for line in self._lines[:MOST_ROWS]})
        if len(others) > MOST_ROWS:
            return [*sentences, "They are in report.keep_wide."]
        return sentences + [
            f"Keep {shortened(it)} wide too: {_clipped(text_at(it))}" for it in others
        ]

    def _notes(self) -> list[str]:
        return list(filter(None, [note_of_more(len(self)), *self._advice()]))

    def __repr__(self) -> str:
        table = [self._table().text()] if self else []
        return "\n".join([*self._summary(), *table, *self._notes()])

    def _repr_html_(self) -> str:
        def paragraphs(sentences: list[str]) -> str:
            return "".join(f"<p>{html.escape(it)}</p>" for it in sentences)

        table = self._table().html() if self else ""
        content = paragraphs(self._summary()) + table + paragraphs(self._notes())
        # Jupyter would read what lies between two dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
