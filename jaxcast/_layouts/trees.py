"""Pytrees as named tensors: a leaf's name is its key path, joined by dots."""

from __future__ import annotations

import dataclasses
import warnings
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxcast._formats.errors import outside_level
from jaxcast._formats.formats import is_supported
from jaxcast._layouts.scalars import is_scalar
from jaxcast._scaled.quantized import Quantized

#: An error lists this many names of each kind.
_MOST_LISTED = 10


def is_prng_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _flatten(tree: Any) -> tuple[dict[str, Any], Any]:
    """The leaves by name, and the structure. A `Quantized` is one leaf."""
    leaves, structure = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, Quantized))
    named: dict[str, Any] = {}
    paths: dict[str, Any] = {}
    for path, leaf in leaves:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in named:
            both = " and ".join(map(jax.tree_util.keystr, (paths[name], path)))
            raise ValueError(f"The leaves {both} would both have the name {name!r}. Rename one.")
        named[name], paths[name] = leaf, path
    return named, structure


def _is_tensor(leaf: Any) -> bool:
    """Whether a leaf is an array of any library, or stands for one."""
    return not isinstance(leaf, type) and hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _is_plain_mapping(tree: Any) -> bool:
    return type(tree) is dict or (isinstance(tree, Mapping) and jax.tree_util.all_leaves([tree]))


def to_save(tree: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tree's tensors, and its Python scalars, by name."""
    # JAX would sort a dict, and the file keeps the order that it is given.
    leaves, _ = _flatten(OrderedDict(tree) if _is_plain_mapping(tree) else tree)
    tensors, scalars = {}, {}
    for name, leaf in leaves.items():
        if type(leaf) in (int, float) and name.endswith((".input_scale", ".input_zero_point")):
            tensors[name] = np.array(leaf)
        elif is_scalar(leaf):
            scalars[name] = leaf
        elif _is_tensor(leaf):
            tensors[name] = _checked_tensor(name, leaf)
        else:
            _check_left_out(name, leaf)
    return tensors, scalars


def _checked_tensor(name: str, x: Any) -> Any:
    if isinstance(x, Quantized):
        for part in jax.tree.leaves(x):
            _checked_tensor(name, part)
        # A tree.map may have changed its arrays since they were last checked.
        return dataclasses.replace(x)
    if isinstance(x, np.ndarray) and not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic) and is_supported(x.dtype)
    if is_prng_key(x) or (is_array and not isinstance(x, np.ma.MaskedArray)):
        return x
    raise TypeError(
        f"{name!r} is a {type(x).__name__} of {x.dtype}, not a Quantized or a JAX or NumPy array "
        "of numbers. Convert it first."
    )


def _check_left_out(name: str, leaf: Any) -> None:
    """Functions and types belong to a model's code. Anything else may be data."""
    what = f"{repr(name) if name else 'tensors'} is a {type(leaf).__name__}"
    inside = leaf if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {})
    if not isinstance(leaf, type) and any(map(_is_tensor, jax.tree.leaves([*inside.values()]))):
        raise TypeError(
            f"{what}, which holds arrays but is not a pytree. Pass its arrays in a dict, or "
            "register its class with jax.tree_util."
        )
    if not name:
        raise TypeError(f"{what}. It must map names to arrays, or be a pytree of them.")
    if not (callable(leaf) or isinstance(leaf, np.dtype)):
        warnings.warn(
            f"{what}, which is not saved: load(like=...) will take it from like. To keep it, make "
            "it an array, a number or a string.",
            stacklevel=outside_level(),
        )


class Template:
    """The argument `like`. Its tensors must be in the checkpoint, and its other leaves may be."""

    def __init__(self, like: Any) -> None:
        self._leaves, self._structure = _flatten(dict(like) if _is_plain_mapping(like) else like)

    def check_names(self, names: Collection[str]) -> None:
        wanted = [name for name, leaf in self._leaves.items() if _is_tensor(leaf)]
        refuse(
            only_in_like=[repr(name) for name in wanted if name not in names],
            only_in_the_checkpoint=[repr(name) for name in names if name not in self._leaves],
        )

    def misfit(self, name: str, value: Any) -> str | None:
        """Says so if a value has another shape than its leaf."""
        stored, wanted = (tuple(getattr(x, "shape", ())) for x in (value, self._leaves[name]))
        return None if stored == wanted else f"{name!r} is {stored}, and {wanted} in like"

    def filled(self, values: Mapping[str, Any]) -> Any:
        leaves = []
        for name, leaf in self._leaves.items():
            value = values.get(name, leaf)
            # NNX counts its random draws in uint32. It would raise a NumPy count in place, while
            # JAX may still be reading it for the last draw.
            is_count = isinstance(value, np.ndarray) and value.dtype == np.uint32
            needs_device = is_count and not isinstance(leaf, np.ndarray)
            leaves.append(jax.device_put(value) if needs_device else value)
        return self._structure.unflatten(leaves)


def refuse(**kinds: list[str]) -> None:
    """Raises if there is any mismatch with `like`. Each keyword is a heading of the message."""
    lines = []
    for kind, items in kinds.items():
        if len(items) > _MOST_LISTED:
            items = [*items[:_MOST_LISTED], f"and {len(items) - _MOST_LISTED} more"]
        if items:
            lines.append(f"  {kind.replace('_', ' ')}: {'; '.join(items)}")
    if lines:
        cure = "Pass the model that was saved as like, or leave like out to get a dict by name."
        raise ValueError("\n".join(["The checkpoint does not match like.", *lines, cure]))
