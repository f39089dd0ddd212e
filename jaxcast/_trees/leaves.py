"""Mapping over a pytree's leaves, with a key for each, and errors that name the leaf."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxcast._bits import randomness
from jaxcast._cast.scope import own_code
from jaxcast._scaled.quantized import Quantized


class LeafContext(NamedTuple):
    """What a function that is mapped over a tree knows about its leaf."""

    #: The words with which an error about this leaf starts.
    label: str
    #: The leaf's own key, or None if the call has no key.
    key: Any


@own_code
def leaf_keys(key: Any, count: int) -> list[Any]:
    """Uses a key up, and gives one for each of `count` leaves."""
    randomness.use_up(key)
    return randomness.leaf_seeds(randomness.key_words(key), count)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`map_pairs`, for a function of the leaf alone."""
    return map_pairs(lambda _context, leaf, _partner: function(leaf), tree, tree, "tree")


def map_pairs(
    function: Callable[[LeafContext, Any, Any], Any],
    tree: Any,
    other: Any,
    other_name: str,
    *,
    key: Any = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Maps over each leaf of `tree`, and whatever `other` holds at the same place.

    None and a `Quantized` each count as one leaf. `other_name` is what errors call `other`.
    """

    def is_whole(node: Any) -> bool:
        return node is None or isinstance(node, Quantized) or bool(is_leaf and is_leaf(node))

    structure: Any
    leaves, structure = jax.tree.flatten_with_path(tree, is_whole)
    try:
        partners = structure.flatten_up_to(other)
    except ValueError as error:
        path = _first_difference(leaves, jax.tree.leaves_with_path(other, is_whole))
        at = f", but differs at {jax.tree_util.keystr(path)}" if path else ""
        raise ValueError(f"{other_name} must have the structure of the tree{at}. {error}") from None

    keys = [None] * len(leaves) if key is None else leaf_keys(key, len(leaves))
    results = []
    for (path, leaf), partner, leaf_key in zip(leaves, partners, keys, strict=True):
        label = f"At leaf {jax.tree_util.keystr(path)}: " if path else ""
        try:
            results.append(function(LeafContext(label, leaf_key), leaf, partner))
        except (TypeError, ValueError) as error:
            error.args = (label + str(error).removeprefix(label),)
            raise
    return structure.unflatten(results)


def _first_difference(ours: list[tuple[Any, Any]], theirs: list[tuple[Any, Any]]) -> Any:
    """The first path that two lists of paths and leaves do not share, or None."""
    for (our_path, _), (their_path, _) in itertools.zip_longest(ours, theirs, fillvalue=((), None)):
        if our_path != their_path:
            return our_path or their_path
    return None
