"""`round_gradient`, and the refusal of forward mode that it shares with the products."""

from __future__ import annotations

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcast import _jax
from jaxcast._bits import randomness
from jaxcast._cast.operands import float_operand, varying_alike
from jaxcast._cast.round_to import round_to
from jaxcast._cast.scope import own_code
from jaxcast._formats.modes import check_name
from jaxcast._formats.parser import parse_format
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._matmul.sharding import mapped_like
from jaxcast._scaled.quantize import fake_quantize


def refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "A product under a recipe or in float16 rounds its gradients, as round_gradient does, so "
        "it has no forward-mode derivative. Use jax.grad, jax.vjp or jax.jacrev."
    )


# The identity on tangents, which can be transposed but not run.
_transposable_p: Any = _jax.primitive(
    "jaxcast_reverse_only",
    lambda x: x,
    refuse_forward_mode,
    impl=refuse_forward_mode,
    batch=lambda _, operands, axes: (_transposable_p.bind(*operands), axes[0]),
    transpose=lambda cotangent, _: [cotangent],
)


@jax.custom_jvp
def reverse_only(x: Array) -> Array:
    """`x`, with a clear error for whoever takes a forward-mode derivative through it."""
    return x


reverse_only.defjvp(lambda primals, tangents: (primals[0], _transposable_p.bind(*tangents)))


@own_code
def round_gradient(x: ArrayLike, format: Any, /, **options: Any) -> Array:
    """Returns `x`, and rounds its cotangent.

    Args:
        x: A floating-point array.
        format: Any format of `round_to` or `fake_quantize`.
        options: Those of whichever of the two takes that format. `overflow` is
            "saturate_keep_inf" by default, under which a cotangent that is not finite stays so in
            every format, for a loss scaler to see. A scaled format takes that or "saturate".

    Returns:
        `x`, unchanged. It has reverse-mode derivatives only.

    >>> loss = lambda x: (jaxcast.round_gradient(x, "float4_e2m1fn") * 0.6).sum()
    >>> jax.grad(loss)(jnp.ones(2))
    Array([0.5, 0.5], dtype=float32)
    """
    float_operand(x, "round_gradient")
    format = parse_format(format)
    overflow = options["overflow"] = options.get("overflow") or "saturate_keep_inf"
    rounded: Any = round_to
    if isinstance(format, ScaledFormat):
        check_name("overflow", options.pop("overflow"), ("saturate_keep_inf", "saturate"))
        rounded = fake_quantize
    if options.get("key") is not None:
        randomness.use_up(options["key"])
        options["key"] = randomness.key_words(options["key"])
    # A custom derivative cannot close over a tracer, so traced options become its operands.
    names = [name for name, value in options.items() if _jax.is_traced(value)]
    static = {name: value for name, value in options.items() if name not in names}
    array, *traced = varying_alike(jnp.asarray(x), *(options[name] for name in names))

    @own_code
    def backward(traced: list[Array], cotangent: Array) -> tuple[Array, None]:
        result = rounded(cotangent, format, **static, **dict(zip(names, traced, strict=True)))
        if overflow == "saturate_keep_inf":
            # Integers and fp4 saturate even then, and so do elements under a given scale.
            is_asked_for = jnp.isnan(cotangent) & (options.get("nan") is not None)
            is_hidden = jnp.isfinite(result) & ~jnp.isfinite(cotangent) & ~is_asked_for
            result = jnp.where(is_hidden, cotangent, result)
        return result, None

    jax.eval_shape(backward, traced, array)  # so that a mistake fails here
    identity = jax.custom_vjp(lambda x, _: x)
    identity.defvjp(lambda x, traced: (x, traced), backward)
    return identity(reverse_only(mapped_like(array, traced)), traced)
