"""Which leaves a tree cast takes, and warnings about the floats that it has to leave."""

from __future__ import annotations

import re
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcast._cast.operands import is_array, is_real_float
from jaxcast._formats.errors import outside_level
from jaxcast._scaled.quantized import Quantized
from jaxcast._trees.leaves import LeafContext, map_pairs


def flags_of(mask: Any, tree: Any) -> Any:
    """A tree of the same structure, with the mask's flag at each leaf. None picks every leaf."""
    if mask is None:
        mask = True
    # A model is callable, and so is a mask of its structure. A function is its own only leaf.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(tree)
    try:
        return jax.tree.broadcast(mask, tree)
    except ValueError as error:
        raise ValueError(f"mask must be a prefix of the tree. {error}") from None


def is_true(flag: Any) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise TypeError(f"mask must hold Python bools, not {type(flag).__name__}.")
    return bool(flag)


def map_picked(
    function: Callable[[LeafContext, Any], Any],
    tree: Any,
    mask: Any,
    *,
    if_none_picked: str | None,
    key: Any,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Maps over the float arrays that `mask` picks.

    If the tree has float arrays and none is picked, it warns with the words `if_none_picked`.
    """
    picked = passed_over = 0

    def visit(context: LeafContext, leaf: Any, flag: Any) -> Any:
        nonlocal picked, passed_over
        if flag is False or flag is np.False_:
            passed_over += is_float_array(leaf)
        elif check_castable(context, leaf) and is_true(flag):
            picked += 1
            return function(context, leaf)
        return leaf

    result = map_pairs(visit, tree, flags_of(mask, tree), "mask", key=key, is_leaf=is_leaf)
    if passed_over and not picked and if_none_picked:
        warnings.warn(if_none_picked, stacklevel=outside_level())
    return result


def is_float_array(x: Any) -> bool:
    """Whether `x` is a JAX or NumPy array of real floats that can be cast."""
    if isinstance(x, np.ndarray) and not x.dtype.isnative:
        return is_real_float(x.dtype.newbyteorder("="))
    return is_array(x) and is_real_float(x.dtype)


def check_castable(context: LeafContext, leaf: Any) -> bool:
    """`is_float_array`, with a warning for any other leaf that holds floats."""
    if is_float_array(leaf):
        return True
    if problem := _why_floats_are_left(leaf):
        warnings.warn(context.label + problem, stacklevel=outside_level())
    return False


def _why_floats_are_left(leaf: Any) -> str | None:
    kind = f"{type(leaf).__module__}.{type(leaf).__qualname__}"
    dtype = getattr(leaf, "dtype", "")
    has_float_dtype = re.search(r"float[1-9]", str(dtype)) is not None
    if isinstance(leaf, Quantized | jax.ShapeDtypeStruct):
        return None
    if has_float_dtype and isinstance(leaf, jax.Ref):
        return f"A Ref of {dtype} is left uncast, since its dtype cannot change. Cast ref[...]."
    if has_float_dtype and isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return f"An array of {dtype} is left uncast: this JAX cannot hold it. Convert it in NumPy."
    if has_float_dtype and (hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")):
        return (
            f"A {kind} of {dtype} is left uncast: only JAX and NumPy arrays are cast. "
            "Convert it first, with jax.numpy.asarray or jax.numpy.from_dlpack."
        )
    if jax.tree_util.all_leaves([leaf]) and _has_float_attributes(leaf):
        return (
            f"A {kind} is not a pytree, so the float arrays inside it are left uncast. Register "
            "its class with jax.tree_util, or pass its arrays, as from flax.nnx.state."
        )
    return None


def _has_float_attributes(holder: Any) -> bool:
    """Looks one object deep, through any containers. A class or a module holds no model's data."""
    if isinstance(holder, type | types.ModuleType):
        return False
    values = list(getattr(holder, "__dict__", {}).values())
    try:
        return any(map(is_float_array, jax.tree.leaves(values)))
    except (ValueError, TypeError):  # JAX cannot flatten a dict whose keys have no order.
        return any(map(is_float_array, values))
