"""Optax optimizers for 16-bit weights and narrow state.

This needs the extra: `pip install 'jaxcast[optim]'`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcast._bits import randomness
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import is_array, is_real_float, parse_dtype
from jaxcast._formats.formats import format_of
from jaxcast._scaled.formats import is_scaled, scaled_format
from jaxcast._scaled.quantize import dequantize
from jaxcast._scaled.quantized import Quantized, value_dtype
from jaxcast._training.state import mirrors, narrowed
from jaxcast._trees.leaves import LeafContext, flags_of, is_true, walk

if TYPE_CHECKING:
    import optax

__all__ = ["low_precision"]


class LowPrecisionState(NamedTuple):
    key: Array  # raw, and new at each step
    inner: Any  # in a scaled format, its narrowed leaves are the elements alone
    #: Their scales, by each leaf's position. NNX would take a whole `Quantized` apart.
    scales: dict[str, dict[str, Array]]


def low_precision(
    inner: optax.GradientTransformation,
    /,
    *,
    key: ArrayLike,
    state: Any = None,
    mask: Callable[[Any], Any] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs a whole optimizer in float32, for weights and state that are stored narrower.

    For a parameter of 16 bits, the update is such that `optax.apply_updates` gives the
    stochastically rounded sum. So put nothing after this in a chain.

    Args:
        inner: Any Optax optimizer.
        key: A PRNG key. The state keeps it, so a resumed run continues exactly.
        state: A float dtype or a scaled format, for the leaves of the state that have their
            parameter's path and shape. They round stochastically, but never to zero.
        mask: A function from `inner`'s state to a prefix tree of bools, to narrow fewer of them.

    >>> import optax
    >>> optimizer = jaxcast.optim.low_precision(optax.sgd(0.001), key=jax.random.key(0))
    >>> w = jnp.ones(100_000, jnp.bfloat16)
    >>> updates, _ = optimizer.update(jnp.ones_like(w), optimizer.init(w), w)
    >>> round(float(optax.apply_updates(w, updates).mean(dtype=jnp.float32)), 3)
    0.999
    """
    try:
        import optax
    except ImportError:
        raise ImportError("low_precision needs Optax: pip install 'jaxcast[optim]'") from None
    if mask is not None and (state is None or not callable(mask)):
        raise TypeError("mask must be a function of the optimizer's state, and needs state= too.")
    format: Any = state
    if state is not None:
        format = (
            scaled_format(state, stored=True)
            if is_scaled(state)
            else value_dtype(parse_dtype(state))
        )
    randomness.use_up(key)
    words, optimizer = randomness.key_words(key), optax.with_extra_args_support(inner)

    def picks(inner_state: Any, params: Any) -> list[bool]:
        flags = jax.tree.leaves(flags_of(True if mask is None else mask, inner_state))
        pairs = zip(mirrors(inner_state, params, format), flags, strict=True)
        return [format is not None and mirror and is_true(flag) for mirror, flag in pairs]

    def stored(inner_state: Any, params: Any, words: Array) -> LowPrecisionState:
        leaves, structure = jax.tree.flatten(inner_state)
        following, *keys = randomness.leaf_seeds(words, len(leaves) + 1)
        scales: dict[str, Any] = {}
        for i in np.flatnonzero(picks(inner_state, params)):
            leaves[i], parts = narrowed(leaves[i], format, keys[i])
            scales |= {str(i): parts} if parts else {}
        return LowPrecisionState(following.key, jax.tree.unflatten(structure, leaves), scales)

    def restored(state: LowPrecisionState, params: Any) -> Any:
        leaves, structure = jax.tree.flatten(state.inner)
        for place, parts in state.scales.items():
            q = Quantized(leaves[int(place)], **parts, format=format, axis=-1, dtype=np.float32)
            leaves[int(place)] = dequantize(q)
        for i in np.flatnonzero(picks(jax.tree.unflatten(structure, map(_wide, leaves)), params)):
            leaves[i] = _wide(leaves[i])
        return jax.tree.unflatten(structure, leaves)

    def init(params: Any) -> LowPrecisionState:
        return stored(optimizer.init(_checked(params)), params, words)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "low_precision needs the parameters: call update(grads, state, params)."
            )
        inner_state, grads = restored(state, params), jax.tree.map(_wide, grads)
        updates, inner_state = optimizer.update(grads, inner_state, _checked(params), **extra)
        for_weights, for_state = randomness.leaf_seeds(state.key, 2)
        updates = walk(_landing, updates, params, "params", for_weights)
        return updates, stored(inner_state, params, for_state.key)

    return optax.GradientTransformationExtraArgs(init, update)


def _bits(x: Any) -> int | None:
    """The width of a real float array."""
    return format_of(x.dtype).bits if is_array(x) and is_real_float(x.dtype) else None


def _wide(x: Any) -> Any:
    return astype(x, np.float32) if (_bits(x) or 32) < 32 else x


def _checked(params: Any) -> Any:
    def widen(_: LeafContext, x: Any, __: Any) -> Any:
        if isinstance(x, Quantized) or (_bits(x) or 16) < 16:
            found = x.format if isinstance(x, Quantized) else x.dtype
            raise TypeError(
                f"low_precision needs parameters of 16 bits or more, not {found}. Keep them in "
                "bfloat16, and round them in the model with jaxcast.dot_general."
            )
        return _wide(x)

    return walk(widen, params, params, "params", None)


def _landing(site: LeafContext, update: Any, param: Any) -> Any:
    """The update that takes a 16-bit parameter to the stochastically rounded sum."""
    if _bits(param) != 16 or _bits(update) is None:
        return update
    start = astype(param, np.float32)
    end = astype(
        start + astype(update, np.float32), param.dtype, rounding="stochastic", key=site.key
    )
    return jnp.where(jnp.isfinite(start), astype(end, np.float32) - start, update)
