"""Sorting the leaves of a call into those that are traced, and those that are not."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxcast._cast.operands import is_narrowed
from jaxcast._formats.formats import is_supported
from jaxcast._scaled.quantized import Quantized


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """Anything that is to come out of a traced function as it is."""

    value: Any


class Role(enum.Enum):
    #: Always traced.
    ARRAY = enum.auto()
    #: A Python number. As under `jit` it is traced, but not if the function needs its value.
    NUMBER = enum.auto()
    #: A 64-bit NumPy array that tracing narrows. It is traced on the same terms.
    WIDE_ARRAY = enum.auto()
    #: Never traced.
    STATIC = enum.auto()


def role_of(leaf: Any) -> Role:
    if isinstance(leaf, jax.Array | jax.Ref | Quantized):
        return Role.ARRAY
    if isinstance(leaf, np.ndarray | np.generic):
        if not is_supported(leaf.dtype):
            return Role.ARRAY if _is_jax_value(leaf) else Role.STATIC
        if not is_narrowed(leaf.dtype):
            return Role.ARRAY
        return Role.WIDE_ARRAY if _fits_when_narrowed(leaf) else Role.STATIC
    if type(leaf) in (bool, int, float, complex):
        return Role.NUMBER if _fits_when_narrowed(leaf) else Role.STATIC
    return Role.ARRAY if _is_jax_value(leaf) else Role.STATIC


def _is_jax_value(leaf: Any) -> bool:
    """True of a `hijax` value, for example."""
    return not isinstance(leaf, enum.Enum) and jax.extend.core.valid_jaxtype(leaf)


def _fits_when_narrowed(x: Any) -> bool:
    """False for an integer that JAX would wrap around."""
    if type(x) is int:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        return limits.min <= x <= limits.max
    if np.asarray(x).dtype.kind not in "iu" or not x.size:
        return True
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
    return bool(limits.min <= x.min() and x.max() <= limits.max)


def cache_key(leaf: Any) -> tuple[Any, ...] | None:
    """What tells an untraced leaf from others, or None if it may change without notice."""
    if isinstance(leaf, float | complex | np.floating):
        return type(leaf), repr(leaf)  # 0.0 equals -0.0, and NaN does not equal itself.
    if not isinstance(leaf, Hashable):
        return None
    is_known_by_identity = type(leaf).__eq__ is object.__eq__  # type: ignore[comparison-overlap]
    if is_known_by_identity and not (leaf is None or callable(leaf) or isinstance(leaf, enum.Enum)):
        return None
    try:
        return type(leaf), hash(leaf), leaf
    except TypeError:  # A frozen dataclass may hold an array.
        return None


def contents_of(function: Callable[..., Any]) -> list[Any]:
    """What a callable object holds, or the object of a method: a model's weights, above all."""
    owner = getattr(function, "__self__", function)
    attributes = [] if isinstance(owner, type) else list(getattr(owner, "__dict__", {}).values())
    return jax.tree.leaves([owner, attributes])
