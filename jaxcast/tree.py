"""Casts over pytrees: parameters, optimizer states and whole models.

Only floating-point array leaves are cast. Step counts, masks, PRNG keys, `Quantized` values and
everything that is not an array pass through. A float that cannot be cast gets a warning.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcast._cast.astype import make_request, run
from jaxcast._cast.operands import operand, result_dtype
from jaxcast._formats.formats import FLOAT32, format_of
from jaxcast._formats.modes import check_randomness, resolve
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import ScaledFormat, storable
from jaxcast._scaled import quantize as scaled
from jaxcast._scaled.quantized import Quantized, value_dtype
from jaxcast._trees.leaves import LeafContext, map_leaves, map_pairs
from jaxcast._trees.picking import check_castable, is_float_array, map_picked
from jaxcast._trees.updating import add_to_leaf

__all__ = ["add", "astype", "astype_like", "dequantize", "quantize"]

_Tree = TypeVar("_Tree")

_CAST_OPTIONS = "rounding", "overflow", "nan", "backend", "key"
_QUANTIZE_OPTIONS = "rounding", "scale_rounding", "key", "scale", "zero_point", "tensor_scale"


def astype(
    tree: _Tree,
    dtype: DTypeLike,
    /,
    *,
    mask: Any = None,
    is_leaf: Callable[[Any], bool] | None = None,
    **options: Any,
) -> _Tree:
    """Casts each floating-point array in `tree` to `dtype`.

    Args:
        tree: Any pytree, such as a model or an optimizer's state.
        dtype: The dtype to cast to.
        mask: A prefix of `tree` with bools for leaves, or a function from `tree` to one. Only
            the leaves under True are cast. A mask that picks no float array gets a warning.
        is_leaf: Picks out nodes to pass through whole.
        **options: `rounding`, `overflow`, `nan`, `backend` and `key`, as for `jaxcast.astype`.
            Each leaf draws its own random bits from the one key.

    Returns:
        A tree of the same structure.

    >>> state = {"step": jnp.array(7), "w": jnp.ones(2), "norm": jnp.ones(2)}
    >>> mask = {"step": True, "w": True, "norm": False}
    >>> jax.tree.map(lambda x: x.dtype.name, jaxcast.tree.astype(state, "bfloat16", mask=mask))
    {'norm': 'float32', 'step': 'int32', 'w': 'bfloat16'}
    """
    dtype = result_dtype(dtype)
    key, modes = _key_and_modes(options, _CAST_OPTIONS)
    resolve(format_of(dtype), modes.get("rounding"), modes.get("overflow"))

    def cast_leaf(context: LeafContext, leaf: Any) -> Array:
        return _cast(context, modes, leaf, dtype)

    warning = _if_mask_picks_nothing(mask)
    return map_picked(cast_leaf, tree, mask, if_none_picked=warning, key=key, is_leaf=is_leaf)


def astype_like(tree: _Tree, like: Any, /, **options: Any) -> _Tree:
    """Casts each floating-point array in `tree` to the dtype of the same leaf of `like`.

    Args:
        tree: Any pytree.
        like: A tree of the same structure, of arrays or `jax.ShapeDtypeStruct`s. Where it holds
            None, the leaf of `tree` is left as it is.
        **options: As for `astype`.

    Returns:
        A tree of the same structure.

    >>> like = {"w": jnp.zeros(2, jnp.bfloat16)}
    >>> jaxcast.tree.astype_like({"w": jnp.array([1.0, 1.01])}, like)
    {'w': Array([1, 1.00781], dtype=bfloat16)}
    """
    key, modes = _key_and_modes(options, _CAST_OPTIONS)

    def cast_leaf(context: LeafContext, leaf: Any, model: Any) -> Any:
        if model is None or not check_castable(context, leaf):
            return leaf
        if not hasattr(model, "dtype") or isinstance(model, Quantized):
            raise TypeError(
                f"like holds a {type(model).__name__}. Give an array or a jax.ShapeDtypeStruct "
                "there, or None to leave the leaf as it is."
            )
        return _cast(context, modes, leaf, model.dtype)

    return map_pairs(cast_leaf, tree, like, "like", key=key)


def add(params: _Tree, updates: Any, /, **options: Any) -> _Tree:
    """`optax.apply_updates`, with control over the rounding of each sum.

    Each sum is taken in float32, or float64 if either side is, and then cast to the parameter's
    dtype. With stochastic rounding, updates far smaller than a bfloat16 step still add up.
    Integers are added exactly, under `overflow`. An update that cannot be applied is an error.

    Args:
        params: Any pytree.
        updates: A tree of the same structure. An update of None leaves its parameter as it is.
        **options: As for `astype`.

    Returns:
        The new parameters, each in the dtype that it had.

    >>> params, updates = jnp.ones(100_000, jnp.bfloat16), jnp.full(100_000, 0.001)
    >>> new = jaxcast.tree.add(params, updates, rounding="stochastic", key=jax.random.key(0))
    >>> round(float(new.mean(dtype=jnp.float32)), 3)
    1.001
    """
    key, modes = _key_and_modes(options, _CAST_OPTIONS)

    def add_leaf(context: LeafContext, param: Any, update: Any) -> Any:
        cast = functools.partial(_cast, context, modes)
        return add_to_leaf(cast, param, update, modes.get("overflow"))

    return map_pairs(add_leaf, params, updates, "updates", key=key)


def quantize(
    tree: _Tree, format: str | ScaledFormat, /, *, axis: int, mask: Any = None, **options: Any
) -> _Tree:
    """Turns floating-point arrays into `Quantized` values.

    To run a model on the result, wrap its function in `jaxcast.dequantizing`.

    Args:
        tree: Any pytree, such as a model's parameters.
        format: A `ScaledFormat`, or the name of one.
        axis: The axis that blocks run along. Choose the one that products sum over: -2 for Flax's
            kernels, and -1 for Equinox's and PyTorch's weights.
        mask: As for `astype`. By default, it picks the arrays of two axes or more.
        **options: Those of `jaxcast.quantize`. Each leaf draws its own random bits from `key`.

    Returns:
        The same tree, with a `Quantized` in place of each array that was picked.

    >>> params = {"w": jnp.ones((64, 8)), "bias": jnp.ones(8)}
    >>> small = jaxcast.tree.quantize(params, "mxfp4", axis=-2)
    >>> small["w"].nbytes, small["bias"].nbytes
    (272, 32)
    """
    storable(parse_scaled(format))
    key, modes = _key_and_modes(options, _QUANTIZE_OPTIONS)
    warning = _if_mask_picks_nothing(mask)
    if mask is None:
        mask = _matrices
        warning = "No float array has two axes, so none is quantized. mask=True picks them all."

    def quantize_leaf(context: LeafContext, leaf: Any) -> Quantized:
        return scaled.quantize(leaf, format, axis=axis, key=context.key, **modes)

    return map_picked(quantize_leaf, tree, mask, if_none_picked=warning, key=key)


def dequantize(tree: _Tree, dtype: DTypeLike | None = None, /) -> _Tree:
    """Turns each `Quantized` value back into an array.

    That makes every weight wide at once. To run a model, use `jaxcast.dequantizing` instead.

    Args:
        tree: Any pytree.
        dtype: A float dtype for the arrays. By default, each has the dtype that it was made from.

    Returns:
        The same tree, with an array in place of each `Quantized`. Other leaves are unchanged.

    >>> small = jaxcast.tree.quantize({"w": jnp.ones((1, 2))}, "mxfp4", axis=-1)
    >>> jaxcast.tree.dequantize(small, "bfloat16")
    {'w': Array([[1, 1]], dtype=bfloat16)}
    """
    if dtype is not None:
        value_dtype(result_dtype(dtype))

    def dequantize_leaf(leaf: Any) -> Any:
        return scaled.dequantize(leaf, dtype) if isinstance(leaf, Quantized) else leaf

    return map_leaves(dequantize_leaf, tree)


def _key_and_modes(options: dict[str, Any], known: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """Checks what can be checked even if no leaf is cast, and separates the key from the rest."""
    unknown = [name for name in options if name not in known]
    if unknown:
        raise TypeError(f"Unknown option {unknown[0]!r}. This call takes {', '.join(known)}.")
    modes = dict(options)
    key = modes.pop("key", None)
    resolve(FLOAT32, modes.get("rounding"), None)
    check_randomness(modes.get("rounding"), key=key)
    return key, modes


def _if_mask_picks_nothing(mask: Any) -> str | None:
    """The warning. A bare False is plainly meant, so it gets none."""
    if mask is False:
        return None
    return "mask picks none of the tree's float arrays, so the tree is left as it is."


def _matrices(tree: Any) -> Any:
    """A mask that leaves float vectors and scalars. Leaves that get a warning stay under True."""
    return jax.tree.map(lambda leaf: not (is_float_array(leaf) and np.ndim(leaf) < 2), tree)


def _cast(context: LeafContext, modes: dict[str, Any], x: Any, dtype: Any, **instead: Any) -> Array:
    """Casts a leaf by the call's modes and the leaf's key, unless other modes are given."""
    source = operand(x)
    request = make_request(source, result_dtype(dtype), **(instead or modes))
    if request.overflow == "raise":
        # Under jit this error comes after the call has returned, so it must carry its own label.
        request = dataclasses.replace(request, label=context.label)
    return run(request, source, None if instead else context.key, None)
