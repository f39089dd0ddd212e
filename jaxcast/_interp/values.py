"""Which values are traced, and how a cache tells the others apart."""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from typing import Any

import jax
import numpy as np

from jaxcast._scaled.quantized import Quantized

#: Types whose values are compared as they are. Most settings of most models have one of them.
SIMPLE_TYPES = frozenset({types.NoneType, bool, int, str, bytes, object})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """Anything that is to come out of a traced function as it is."""

    value: Any


class MayChange(Exception):
    """Names the type of an object that can change without a cache noticing."""


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def is_traceable(x: Any) -> bool:
    """Whether `x` is an array, other than one of integers that JAX would wrap around."""
    if isinstance(x, jax.Array | jax.Ref | Quantized):
        return True
    if isinstance(x, int | float | complex | str) and not isinstance(x, np.generic):
        return False
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu" and x.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        return x.dtype == limits.dtype or bool(limits.min <= x.min() and x.max() <= limits.max)
    # JAX takes a `hijax` value too, and raises on an object that only converts to an array.
    return not hasattr(x, "__jax_array__") and jax.extend.core.valid_jaxtype(x)


def is_number(x: Any) -> bool:
    """Whether `x` is a Python number that an array can hold. A bool is a flag, and no number."""
    return type(x) in (float, complex) or (type(x) is int and is_traceable(np.asarray(x)))


def cache_key(x: Any) -> Any:
    """What tells an untraced value from all others, as it is now. It may raise `MayChange`."""
    kind = type(x)
    if kind in SIMPLE_TYPES:
        return kind, x
    if isinstance(x, float | complex):
        return kind, repr(x)  # 0.0 equals -0.0, and NaN does not equal itself.
    if isinstance(x, tuple | list):
        return kind, *map(cache_key, x)
    if kind is dict:
        return kind, *map(cache_key, x.items())
    if isinstance(x, functools.partial):
        return kind, cache_key((x.func, x.args, x.keywords))
    if isinstance(x, types.MethodType):
        return kind, cache_key((x.__func__, x.__self__))
    has_equality = kind.__eq__ is not object.__eq__  # type: ignore[comparison-overlap]
    if dataclasses.is_dataclass(kind) and has_equality:
        fields = {field.name: getattr(x, field.name, None) for field in dataclasses.fields(kind)}
        # One that has a hash says that it is its fields. Another may have more attributes.
        return kind, cache_key(getattr(x, "__dict__", fields) if kind.__hash__ is None else fields)
    try:
        hash(x)
    except TypeError:
        raise MayChange(kind.__name__) from None
    is_code = hasattr(x, "__name__") or hasattr(x, "__wrapped__")
    if has_equality or is_code or isinstance(x, enum.Enum | jax.Device):
        return kind, x
    raise MayChange(kind.__name__)
