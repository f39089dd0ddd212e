"""Casts over pytrees: parameters, optimizer states and whole models.

Only floating-point array leaves are cast. Step counts, masks, PRNG keys, `Quantized` values and
everything that is not an array pass through.

`options` are `rounding`, `overflow`, `nan`, `backend` and `key`, as for `jaxcast.astype`. Each
leaf draws its own random bits from the one key.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcast._cast.astype import make_request, run
from jaxcast._cast.operands import operand, result_dtype
from jaxcast._formats.formats import FLOAT32, format_of
from jaxcast._formats.modes import check_randomness, resolve
from jaxcast._scaled import quantize as scaled
from jaxcast._scaled.formats import ScaledFormat, scaled_format
from jaxcast._scaled.quantized import Quantized
from jaxcast._scaled.scales import Scales
from jaxcast._trees import updating
from jaxcast._trees.leaves import LeafContext, flags_of, is_castable, is_true, walk
from jaxcast._trees.updating import Caster

__all__ = ["add", "astype", "astype_like", "dequantize", "quantize"]

_Tree = TypeVar("_Tree")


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
        mask: A prefix of `tree` with bools for leaves, or a function from `tree` to one. Only
            the leaves under True are cast.
        is_leaf: Picks out nodes to pass through whole.

    >>> state = {"step": jnp.array(7), "w": jnp.ones(2), "norm": jnp.ones(2)}
    >>> mask = {"step": True, "w": True, "norm": False}
    >>> jax.tree.map(lambda x: x.dtype.name, jaxcast.tree.astype(state, "bfloat16", mask=mask))
    {'norm': 'float32', 'step': 'int32', 'w': 'bfloat16'}
    """
    dtype = result_dtype(dtype)
    flags = flags_of(True if mask is None else mask, tree)

    def cast_leaf(cast: Caster, leaf: Any, flag: Any) -> Any:
        picked = flag is not False and is_castable(leaf) and is_true(flag)
        return cast(leaf, dtype) if picked else leaf

    return _map(cast_leaf, tree, flags, "mask", options, dtype, is_leaf)


def astype_like(tree: _Tree, like: Any, /, **options: Any) -> _Tree:
    """Casts each floating-point array in `tree` to the dtype of the same leaf of `like`.

    >>> like = {"w": jnp.zeros(2, jnp.bfloat16)}
    >>> jaxcast.tree.astype_like({"w": jnp.array([1.0, 1.01])}, like)
    {'w': Array([1, 1.00781], dtype=bfloat16)}
    """

    def cast_leaf(cast: Caster, leaf: Any, model: Any) -> Any:
        if model is None or not is_castable(leaf):
            return leaf
        if not hasattr(model, "dtype") or isinstance(model, Quantized):
            raise TypeError(
                f"like holds a {type(model).__name__}. Give an array or a jax.ShapeDtypeStruct "
                "there, or None to leave the leaf as it is."
            )
        return cast(leaf, model.dtype)

    return _map(cast_leaf, tree, like, "like", options)


def add(params: _Tree, updates: Any, /, **options: Any) -> _Tree:
    """`optax.apply_updates`, with control over the rounding of each sum.

    Each sum is taken in float32, or float64 if either side is, and then cast to the parameter's
    dtype. With stochastic rounding, updates far smaller than a bfloat16 step still add up. An
    update of None leaves its parameter as it is. Integers are added exactly, under `overflow`.
    An update that cannot be applied is an error.

    >>> params, updates = jnp.ones(100_000, jnp.bfloat16), jnp.full(100_000, 0.001)
    >>> new = jaxcast.tree.add(params, updates, rounding="stochastic", key=jax.random.key(0))
    >>> round(float(new.mean(dtype=jnp.float32)), 3)
    1.001
    """

    def add_leaf(cast: Caster, param: Any, update: Any) -> Any:
        return updating.add(cast, param, update, options.get("overflow"))

    return _map(add_leaf, params, updates, "updates", options)


def quantize(
    tree: _Tree, format: str | ScaledFormat, /, *, axis: int, mask: Any = None, **options: Any
) -> _Tree:
    """Turns floating-point arrays into `Quantized` values, with the `options` of `quantize`.

    Args:
        axis: The axis that blocks run along. Choose the one that products sum over: -2 for Flax's
            kernels, and -1 for Equinox's and PyTorch's weights.
        mask: As for `astype`. By default, it picks the arrays of two axes or more.

    >>> params = {"w": jnp.ones((64, 8)), "bias": jnp.ones(8)}
    >>> small = jaxcast.tree.quantize(params, "mxfp4", axis=-2)
    >>> small["w"].nbytes, small["bias"].nbytes
    (272, 32)
    """
    scaled_format(format, stored=True)
    for name in options.keys() - {"rounding", "scale_rounding", "key", *Scales._fields}:
        raise TypeError(f"Unknown option {name!r}. tree.quantize takes those of quantize.")
    key = options.pop("key", None)
    resolve(FLOAT32, options.get("rounding"), None)
    check_randomness(options.get("rounding"), key=key)

    def quantize_leaf(site: LeafContext, leaf: Any, flag: Any) -> Any:
        if flag is False or not is_castable(leaf) or not is_true(flag):
            return leaf
        if mask is None and leaf.ndim < 2:
            return leaf
        return scaled.quantize(leaf, format, axis=axis, key=site.key, **options)

    return walk(quantize_leaf, tree, flags_of(True if mask is None else mask, tree), "mask", key)


def dequantize(tree: _Tree, dtype: DTypeLike | None = None, /) -> _Tree:
    """Turns each `Quantized` value back into an array, of `dtype` or else of its own.

    >>> small = jaxcast.tree.quantize({"w": jnp.ones((1, 2))}, "mxfp4", axis=-1)
    >>> jaxcast.tree.dequantize(small, "bfloat16")
    {'w': Array([[1, 1]], dtype=bfloat16)}
    """

    def dequantize_leaf(_site: LeafContext, leaf: Any, _: Any) -> Any:
        return scaled.dequantize(leaf, dtype) if isinstance(leaf, Quantized) else leaf

    return walk(dequantize_leaf, tree, tree, "tree", None)


def _map(
    function: Callable[[Caster, Any, Any], Any],
    tree: Any,
    other: Any,
    other_name: str,
    options: dict[str, Any],
    dtype: np.dtype[Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Maps over two trees. `function` is also given a cast that has its leaf's key and path."""
    for name in options.keys() - {"rounding", "overflow", "nan", "backend", "key"}:
        raise TypeError(
            f"Unknown option {name!r}. Tree casts take rounding, overflow, nan, backend and key."
        )
    key = options.pop("key", None)
    # Check the modes even if no leaf is cast. Without a dtype, only the leaves can judge overflow.
    overflow = None if dtype is None else options.get("overflow")
    resolve(FLOAT32 if dtype is None else format_of(dtype), options.get("rounding"), overflow)
    check_randomness(options.get("rounding"), key=key)

    def cast(site: LeafContext, x: Any, dtype: Any, **modes: Any) -> Array:
        source = operand(x)
        request = make_request(source, result_dtype(dtype), **modes or options)
        if request.overflow == "raise":  # under jit, this error comes after we have returned
            request = dataclasses.replace(request, label=site.label)
        return run(request, source, None if modes else site.key, None)

    def visit(site: LeafContext, *leaves: Any) -> Any:
        return function(functools.partial(cast, site), *leaves)

    return walk(visit, tree, other, other_name, key, is_leaf)
