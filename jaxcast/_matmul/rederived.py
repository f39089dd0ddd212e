"""Second derivatives of a product in a `scan`, on a JAX that drops custom rules there.

The product works on bits, so without its rule it would get a wrong derivative, and no error. JAX
does not drop a primitive's rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxcast import _compat, _jax
from jaxcast._cast.scope import own_code


def rederived(result: Array, function: Callable[..., Array], *arguments: Any) -> Array:
    """`result`, which is `function(*arguments)`. Its derivative comes from a new call of that."""
    if _compat.SCAN_KEEPS_CUSTOM_JVP:
        return result
    leaves, structure = jax.tree.flatten(arguments)

    def of_leaves(*leaves: Array) -> Array:
        return function(*jax.tree.unflatten(structure, leaves))

    return _rederived_p.bind(result, *leaves, function=of_leaves)


def _batch(axis_data: Any, operands: Any, axes: Any, *, function: Any) -> tuple[Array, int | None]:
    if any(axis is not None for axis in axes):
        function = jax.vmap(function, tuple(axes[1:]), axes[0], axis_size=axis_data.size)
    return _rederived_p.bind(*operands, function=function), axes[0]


@own_code
def _jvp(operands: Any, tangents: Any, *, function: Any) -> tuple[Array, Array]:
    leaves = operands[1:]
    slopes = {i: it for i, it in enumerate(tangents[1:]) if not isinstance(it, _jax.Zero)}

    def of_those_that_vary(varying: dict[int, Array]) -> Array:
        return function(*(varying.get(i, x) for i, x in enumerate(leaves)))

    _, tangent = jax.jvp(of_those_that_vary, ({i: leaves[i] for i in slopes},), (slopes,))
    return _rederived_p.bind(*operands, function=function), tangent


_rederived_p: Any = _jax.primitive(
    "jaxcast_rederived",
    lambda result, *_, function: result,
    lambda ctx, result, *_, function: [result],
    impl=lambda result, *_, function: result,
    batch=_batch,
    jvp=_jvp,
)
