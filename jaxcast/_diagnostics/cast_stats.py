"""`CastStats`: counts that never wrap, though JAX may have no integer wider than 32 bits.

As a pytree, each count is two leaves. Its *residue* is an integer that is free to wrap. Its
*estimate* is a float32, which only has to say how often the residue has wrapped. Both are linear in
the count, so `psum`, or a sum over the leaves of a batch, gives an exact total too.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast import _compat, _jax
from jaxcast._cast.astype import astype
from jaxcast._cast.scope import own_code
from jaxcast._diagnostics.tables import Table

_NAMES = "size", "nan", "overflow", "underflow", "inexact"
#: The names of the pytree's children, and the count that each holds.
_PARTS = {f"{name}_parts": name for name in _NAMES}
_PERIOD = 2.0**32

_Init = TypeVar("_Init", bound=Callable[..., None])


class _Count(NamedTuple):
    residue: Any
    estimate: Any
    #: The count itself, if that is what the two leaves were made from.
    given: Any = None

    @classmethod
    @own_code
    def of(cls, count: Any) -> _Count:
        integer = jax.dtypes.canonicalize_dtype(int)
        if isinstance(count, Array):
            is_float = jnp.issubdtype(count.dtype, np.floating)
            residue = astype(count, integer, overflow="wrap") if is_float else count
            return cls(residue.astype(integer), count.astype(np.float32), count)
        if _is_number(count):
            wide = np.asarray(count, np.float64)
            wrapped = np.fmod(wide, 2.0**63).astype(np.int64).astype(integer)
            return cls(wrapped, wide.astype(np.float32), count)
        return cls(count, count, count)  # Such as an axis for `vmap`, or a sharding.

    def value(self) -> Any:
        if self.given is not None:
            return self.given
        residue, estimate, _ = self
        if not (_is_number(residue) and _is_number(estimate)):
            return residue
        if not np.issubdtype(np.result_type(getattr(residue, "dtype", residue)), np.integer):
            return estimate  # A `tree.map` has made something else of the count, such as a mean.
        if not (_is_readable(residue) and _is_readable(estimate)):
            return _on_device(residue, estimate)
        count = _unwrapped(np.asarray(residue, np.float64), np.asarray(estimate, np.float64), np)
        return count.astype(np.int64) if np.all(count < 2.0**63) else count


def _unwrapped(residue: Any, estimate: Any, numpy: Any) -> Any:
    """The number with this residue that lies nearest to the estimate. All are floats."""
    return residue + _PERIOD * numpy.round((estimate - residue) / _PERIOD)


@own_code
def _on_device(residue: Any, estimate: Any) -> Array:
    """The count as int64 if JAX has that, and otherwise as float32."""
    count = _unwrapped(jnp.asarray(residue, float), jnp.asarray(estimate, float), jnp)
    return count.astype(np.int64) if _jax.x64_enabled() else count


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.number | np.ndarray | Array)


def _is_readable(x: Any) -> bool:
    """Whether this process can bring a number's value to the host."""
    if isinstance(x, Array):
        return not _jax.is_traced(x) and (x.is_fully_addressable or x.is_fully_replicated)
    return _is_number(x)


def _or_from_parts(init: _Init) -> _Init:
    """Lets JAX call the constructor with a pytree's five children.

    Each is a residue and an estimate, or one plain count in a stored structure of five leaves.
    """

    @functools.wraps(init)
    def either(self: CastStats, *args: Any, **kwargs: Any) -> None:
        if kwargs.keys() != _PARTS.keys():
            return init(self, *args, **kwargs)
        children = (kwargs[name] for name in _PARTS)
        self._fill([_Count(*it) if isinstance(it, tuple) else _Count.of(it) for it in children])

    return cast(_Init, either)


# A stored structure opens only if this is still a dataclass of five children to JAX.
@dataclasses.dataclass(frozen=True, init=False, repr=False)
@functools.partial(jax.tree_util.register_dataclass, data_fields=list(_PARTS), meta_fields=[])
class CastStats:
    """Counts of what a cast loses, as `stats` and `audit` give them.

    It is a pytree, so a jitted function can return one, and a `scan` can carry one. No count ever
    wraps, and each is exact up to 2**53. Each argument is also an attribute. Inside `jit`, with
    `jax_enable_x64` off, reading one from a sum gives the nearest float32.

    Args:
        size: All elements.
        nan: NaN inputs.
        overflow: Other elements on which `overflow="raise"` would fire.
        underflow: Elements that are not zero, but round to zero.
        inexact: Elements, other than NaN, that the target does not hold. This includes
            `overflow` and `underflow`.

    >>> counts = jaxcast.stats(jnp.array([1.0, 1e9]), jnp.float16)
    >>> int(counts.size), int(counts.overflow)
    (2, 1)
    """

    __module__ = "jaxcast"
    __slots__ = ("__weakref__", "_counts")

    size: Array
    nan: Array
    overflow: Array
    underflow: Array
    inexact: Array

    @_or_from_parts
    def __init__(self, size: Any, nan: Any, overflow: Any, underflow: Any, inexact: Any) -> None:
        self._fill([_Count.of(count) for count in (size, nan, overflow, underflow, inexact)])

    def _fill(self, counts: Sequence[_Count]) -> None:
        object.__setattr__(self, "_counts", dict(zip(_NAMES, counts, strict=True)))

    def __getattr__(self, name: str) -> Any:
        """Works out a count only when it is read, since that waits for the device."""
        if name in _PARTS:
            return self._counts[_PARTS[name]][:2]
        if name not in _NAMES:
            raise AttributeError(f"CastStats has no {name!r}. It has {', '.join(_NAMES)}.")
        return self._counts[name].value()

    def __dir__(self) -> list[str]:
        return [*dir(type(self)), *_NAMES]

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """The five counts, for `vars`."""
        return {name: getattr(self, name) for name in _NAMES}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, counts: dict[str, Any]) -> None:
        self._fill([_Count.of(counts[name]) for name in _NAMES])

    @own_code
    def __add__(self, other: CastStats) -> CastStats:
        """Adds up the counts of two casts, such as those of two steps.

        Args:
            other: Another `CastStats`.

        Returns:
            A `CastStats` with the sum of each count.

        >>> counts = jaxcast.stats(jnp.array([1.0, 1e9]), jnp.float16)
        >>> int((counts + counts).overflow)
        2
        """
        if not isinstance(other, CastStats):
            return NotImplemented
        return _sum(self, other)

    def _table(self) -> Table:
        rows, size = [], self.size
        for name, count in vars(self).items():
            if _is_readable(count) and _is_readable(size):
                share = 100.0 * np.asarray(count) / np.maximum(np.asarray(size), 1)
                rows.append([name, _show(count, "{:,}"), _show(share, "{:.3g}%")])
            else:
                rows.append([name, repr(count), ""])
        return Table(["", "count", "share"], rows, text_columns=1)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


@jax.jit(inline=_compat.INLINE_WHILE_TRACING)
def _sum(first: CastStats, second: CastStats) -> CastStats:
    total, parts = jax.tree.map(jnp.add, first, second), {}
    for name in _PARTS:
        residue, estimate = getattr(total, name)
        # Each estimate is made anew from its residue, or else a long run would add up its errors.
        parts[name] = residue, _unwrapped(residue.astype(estimate.dtype), estimate, jnp)
    return CastStats(**parts)


def _show(numbers: Any, style: str) -> str:
    text = np.array2string(np.asarray(numbers), threshold=8, formatter={"all": style.format})
    return " ".join(text.split())
