"""`in_float64`: 64-bit types for one function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcast import _jax
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import Operand, is_array, is_narrowed, operand
from jaxcast._interp.arguments import Arguments
from jaxcast._interp.choosing import check_function, warn
from jaxcast._interp.driver import Driver
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._interp.sites import source_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import CALLBACKS
from jaxcast._passes.precision.dtypes import float_dtypes, is_wide, widened
from jaxcast._passes.precision.float64_call import call_wide, traced_wide

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_HALVES = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}


def in_float64(fn: Callable[_Args, _Result], /) -> Callable[_Args, _Result]:
    """Runs `fn` as if `jax_enable_x64` were on for that function alone.

    Float and complex arguments are widened exactly, and 64-bit NumPy arrays keep their values.
    Each 64-bit result is cast once to 32 bits, where an integer that does not fit saturates.
    Derivatives of any order are computed in float64 too.

    Args:
        fn: A function or a model.

    Returns:
        A jitted function with the arguments and results of `fn`.

    >>> variance = lambda x: (x * x).mean() - x.mean() ** 2
    >>> x = jnp.array([10000.0, 10001.0])
    >>> print(jaxcast.in_float64(variance)(x), variance(x) == 0.25)
    0.25 False
    """
    check_function("in_float64", fn)
    return _InFloat64(Pass, enter=_entering).around(fn)


def _entering(x: Any, weights: list[Any]) -> Any:
    return widened(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Words:
    """A 64-bit NumPy array as 32-bit words, which `jit` does not narrow."""

    data: Any
    dtype: Any = dataclasses.field(metadata={"static": True})


class _InFloat64(Driver):
    """It rewrites nothing. It traces the function with 64-bit types on, and keeps it so."""

    def _result(self, fn: Any, key: Any, args: Any, kwargs: Any) -> Any:
        with jax.enable_x64(True):
            arguments = Arguments(fn, args, kwargs)
        arguments.arrays = list(map(_unnarrowed, arguments.arrays))
        return self.run(arguments)[0]

    def transformed(self, function: Any, arrays: list[Any], extra: Any) -> tuple[list[Any], Any]:
        values, structure = jax.tree.flatten(arrays)

        def wide_function(*leaves: Any) -> list[Any]:
            given = jax.tree.unflatten(structure, leaves)
            seen = list(map(_as_seen, given))
            results = function(seen)
            for ref, wide in zip(given, seen, strict=True):
                if isinstance(ref, jax.Ref):
                    ref[...] = _stored(wide[...], ref.dtype)
            return list(map(_narrowed, results))

        jaxpr = traced_wide(wide_function, values)
        for node in Body(jaxpr).walk():
            _check_is_wide(node)
        return call_wide(jaxpr, values), None


def _unnarrowed(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic) and is_array(x) and is_narrowed(x.dtype):
        return _Words(*operand(x))
    return x


def _as_seen(x: Any) -> Any:
    """What the function gets. The driver widens the plain arrays."""
    if isinstance(x, _Words):
        return Operand(x.data, x.dtype).value()
    return jax.new_ref(widened(x[...])) if isinstance(x, jax.Ref) else x


def _stored(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else astype(x, dtype)


def _narrowed(x: Any) -> Any:
    half = _HALVES.get(str(jax.typeof(x).dtype))
    if half is None:
        return x
    return astype(jnp.asarray(x), half, overflow="saturate" if "int" in half else None)


def _check_is_wide(node: Node) -> None:
    """Speaks up about code that the flag does not reach."""
    is_callback = node.name in CALLBACKS and (node.may_hide_work or not node.result_types)
    if node.is_own or not (is_callback or node.may_hide_work or node.name == "pallas_call"):
        return
    what = f"the {node.name} at {source_of(node)}"
    dtypes = float_dtypes([*node.operand_types, *node.result_types])
    if is_callback and not _jax.x64_enabled():
        # The callback runs later, and JAX narrows what goes in and out by the flag of that time.
        if any(map(is_wide, float_dtypes(node.result_types))):
            raise TypeError(
                f"in_float64 cannot widen {what}: JAX gives a callback 64-bit arrays only if "
                "jax_enable_x64 is on for the whole process. Move it out of the function, or "
                "declare its result as float32."
            )
        dtypes = [jax.dtypes.canonicalize_dtype(dtype) for dtype in dtypes]
    if narrow := [dtype for dtype in dtypes if not is_wide(dtype)]:
        warn(
            f"in_float64 cannot widen {what}, which still works in {narrow[0]}. Write that step "
            "in JAX, or move it out of the function."
        )
