"""`backend="inline"`: the cast's body, traced in place, and how it gets its derivative."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxcast import _compat, _jax
from jaxcast._cast import lowering
from jaxcast._cast.request import Request
from jaxcast._jax import reduced
from jaxcast._xla import bitcasts


def body(request: Request, *operands: Array) -> Array:
    """The cast in `lax` operations on bits, which have no derivative."""
    size = operands[0].size
    wide = request.words_of is not None or request.target.bits > 32
    wide |= not isinstance(size, int) or size >= 2**32
    # 64-bit types are on only where they are needed, since a TPU has none.
    with jax.enable_x64(wide or _jax.x64_enabled()), bitcasts.plain_in_a_kernel():
        result = lowering.portable(request, *map(reduced.as_plain, operands))
    result = lax.convert_element_type(result, request.dtype)  # This drops any weak type.
    return reduced.like(result, operands[0])


def with_rule(rule: Callable[..., Any]) -> Callable[..., Array]:
    """`body`, with `rule` as its derivative.

    Where a `custom_jvp` may not be staged, only a derivative that is being taken gets the rule.
    """
    differentiable = jax.custom_jvp(body, nondiff_argnums=(0,))
    differentiable.defjvp(rule)

    def cast(request: Request, x: Array, *noise: Array) -> Array:
        is_staged = _jax.is_staged(x) or not _jax.is_traced(x)
        if is_staged and _jax.is_tracing_a_kernel() and not _compat.KERNELS_LOWER_CUSTOM_JVP:
            if request.has_derivative(x.dtype):
                _refuse_derivative(x)
            return body(request, x, *noise)
        return differentiable(request, x, *noise)

    return cast


def _refuse_derivative(x: Array) -> None:
    """Makes a later derivative of this trace an error, where it would silently be zero.

    An empty scope does nothing, and lowers in every kernel. JAX has no rule to differentiate it.
    """
    from jax.experimental import pallas

    pallas.run_scoped(lambda: x)
