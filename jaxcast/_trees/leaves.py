"""Walking a pytree: which leaves to take, their keys, and errors that name them."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcast._bits import randomness
from jaxcast._cast.operands import is_array, is_real_float
from jaxcast._cast.scope import own_code
from jaxcast._formats.errors import outside_level
from jaxcast._scaled.quantized import Quantized


def flags_of(mask: Any, tree: Any) -> Any:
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


def is_castable(leaf: Any) -> bool:
    """Whether a leaf is a float array. Warns of one that belongs to another library."""
    if isinstance(leaf, Quantized):
        return False
    if is_array(leaf):
        return is_real_float(leaf.dtype)
    is_tensor = hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")
    if is_tensor and re.search(r"float\d", str(getattr(leaf, "dtype", ""))):
        kind = f"{type(leaf).__module__}.{type(leaf).__qualname__}"
        if not isinstance(leaf, Array | np.ndarray | np.generic | jax.Ref):
            warnings.warn(
                f"A {kind} of {leaf.dtype} is left uncast: only JAX and NumPy arrays are cast. "
                "Convert it first, with jax.numpy.asarray or jax.numpy.from_dlpack.",
                stacklevel=outside_level(),
            )
    return False


class LeafContext(NamedTuple):
    label: str  # what an error about this leaf starts with
    key: Any


@own_code
def leaf_keys(key: Any, count: int) -> list[Any]:
    """Uses a key up, and gives one for each of `count` leaves."""
    randomness.use_up(key)
    return randomness.leaf_seeds(randomness.key_words(key), count)


def walk(
    function: Callable[[LeafContext, Any, Any], Any],
    tree: Any,
    other: Any,
    other_name: str,
    key: Any,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    def stops(node: Any) -> bool:
        return node is None or isinstance(node, Quantized) or bool(is_leaf and is_leaf(node))

    structure: Any
    leaves, structure = jax.tree.flatten_with_path(tree, stops)
    try:
        others = structure.flatten_up_to(other)
    except ValueError as error:
        theirs = [path for path, _ in jax.tree.leaves_with_path(other, stops)]
        pairs = itertools.zip_longest([path for path, _ in leaves], theirs)
        where = next((a or b for a, b in pairs if a != b), None)
        at = f", but differs at {jax.tree_util.keystr(where)}" if where else ""
        raise ValueError(f"{other_name} must have the structure of the tree{at}. {error}") from None

    keys = [None] * len(leaves) if key is None else leaf_keys(key, len(leaves))
    results = []
    for (path, leaf), partner, leaf_key in zip(leaves, others, keys, strict=True):
        label = f"At leaf {jax.tree_util.keystr(path)}: " if path else ""
        try:
            results.append(function(LeafContext(label, leaf_key), leaf, partner))
        except (TypeError, ValueError) as error:
            error.args = (label + str(error).removeprefix(label),)
            raise
    return structure.unflatten(results)
