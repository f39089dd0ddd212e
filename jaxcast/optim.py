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
from jaxcast._cast.operands import is_real_float
from jaxcast._cast.scope import own_code
from jaxcast._formats.formats import format_of, has_scaled_prefix
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import ScaledFormat, storable
from jaxcast._formats.unscaled import parse_dtype
from jaxcast._scaled.quantized import Quantized
from jaxcast._training.narrow_optimizer import NarrowOptimizer, StoredState
from jaxcast._training.state import StoredLeaf
from jaxcast._trees.leaves import LeafContext, leaf_keys, map_leaves, map_pairs
from jaxcast._trees.picking import is_float_array

if TYPE_CHECKING:
    import optax

__all__ = ["low_precision"]


class LowPrecisionState(NamedTuple):
    """Users have stored these, so the class's module, its fields and their layout must stay."""

    #: A raw key, which is new at each step.
    key: Array
    #: The inner optimizer's state. Where a leaf has scales, this holds its elements alone.
    inner: Any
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
    """Wraps an optimizer so that it can train 16-bit weights, and keep its state narrow.

    The optimizer runs in float32. For a parameter of 16 bits, its update is adjusted so that
    `optax.apply_updates` gives the stochastically rounded sum. So put nothing after this in a
    chain. `equinox.apply_updates` would widen the parameter: use `jaxcast.tree.add` in its place.

    Args:
        inner: Any Optax optimizer.
        key: A PRNG key. The state keeps it, so a resumed run continues exactly.
        state: A float dtype or a scaled format, for the leaves of the state that have their
            parameter's path and shape. They are rounded stochastically. A dtype with less range
            than bfloat16 is given a scale for each 32 elements. In a leaf that the optimizer
            divides by, such as Adam's second moment, a value that is not zero is never stored as
            zero. By default, the state stays in float32.
        mask: A function from `inner`'s state to a prefix tree of bools, to narrow fewer leaves.

    Returns:
        An Optax optimizer. Its `update` needs the parameters, and passes any keyword arguments on.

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
    optimizer = NarrowOptimizer(optax.with_extra_args_support(inner), _state_format(state), mask)
    first_key = _raw_key(key)

    def init(params: Any) -> LowPrecisionState:
        map_leaves(_checked_parameter, params)
        return _packed(optimizer.init(params, first_key))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "low_precision needs the parameters: call update(grads, state, params)."
            )
        map_leaves(_checked_parameter, params)
        for_weights, for_state = leaf_keys(state.key, 2)
        updates, stored = optimizer.update(grads, _unpacked(state, for_state.key), params, extra)
        updates = map_pairs(_update_to_rounded_sum, updates, params, "params", key=for_weights)
        return updates, _packed(stored)

    return optax.GradientTransformationExtraArgs(init, update)


def _state_format(state: Any) -> ScaledFormat | np.dtype[Any] | None:
    if state is None:
        return None
    if isinstance(state, ScaledFormat) or has_scaled_prefix(state):
        return storable(parse_scaled(state))
    dtype = parse_dtype(state)
    if not is_real_float(dtype) or not format_of(dtype).signed:
        raise TypeError(
            f"state must be a signed float dtype or a scaled format, not {dtype}. Integers need a "
            "scale, as in jaxcast.ScaledFormat('int8', 128)."
        )
    return dtype


@own_code
def _raw_key(key: Any) -> Array:
    randomness.use_up(key)
    return randomness.key_words(key)


def _packed(stored: StoredState) -> LowPrecisionState:
    inner = stored.structure.unflatten(leaf.elements for leaf in stored.leaves)
    scales = {str(i): leaf.scales for i, leaf in enumerate(stored.leaves) if leaf.scales}
    return LowPrecisionState(stored.key, inner, scales)


def _unpacked(state: LowPrecisionState, key: Array) -> StoredState:
    elements, structure = jax.tree.flatten(state.inner)
    leaves = [StoredLeaf(x, dict(state.scales.get(str(i), {}))) for i, x in enumerate(elements)]
    return StoredState(structure, leaves, key)


def _checked_parameter(param: Any) -> Any:
    is_quantized = isinstance(param, Quantized)
    if is_quantized or (is_float_array(param) and param.itemsize < 2):
        raise TypeError(
            "low_precision needs parameters of 16 bits or more, not "
            f"{param.format if is_quantized else param.dtype}. Keep them in bfloat16, and round "
            "them in the model with jaxcast.dot_general."
        )
    return param


@own_code
def _update_to_rounded_sum(context: LeafContext, update: Any, param: Any) -> Any:
    """The update that takes a 16-bit parameter to the stochastically rounded sum."""
    if not (is_float_array(update) and is_float_array(param)) or param.itemsize != 2:
        return update
    start = astype(param, np.float32)
    total = start + astype(update, np.float32)
    end = astype(total, param.dtype, rounding="stochastic", key=context.key)
    return jnp.where(jnp.isfinite(start), astype(end, np.float32) - start, update)
