"""`round_to`: the values of a cast, without leaving the input's dtype."""

from __future__ import annotations

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcast import _jax
from jaxcast._backends.stablehlo import is_within
from jaxcast._cast.astype import make_request, run
from jaxcast._cast.operands import float_operand
from jaxcast._cast.scope import own_code
from jaxcast._formats.formats import Float, FloatFormat, Format, format_named, format_of
from jaxcast._formats.modes import Overflow, Rounding, check_name
from jaxcast._formats.parser import parse_format
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._jax import reduced


@own_code
def round_to(
    x: ArrayLike,
    format: DTypeLike | FloatFormat,
    /,
    *,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "saturate",
    nan: float | None = None,
    key: ArrayLike | None = None,
    random_bits: ArrayLike | None = None,
    grad: Literal["identity", "clip"] = "identity",
    backend: Literal["auto", "inline"] = "auto",
) -> Array:
    """The values that `astype(x, format, ...)` would hold, in the float dtype of `x`.

    A value that this dtype cannot hold is rounded toward zero. NaN stays NaN unless `nan` is
    given.

    Args:
        x: A floating-point array.
        format: An integer or float dtype, or a `FloatFormat`. The 6-bit floats and
            "float8_e5m3fnu" work on any JAX.
        rounding: As for `astype`, but "nearest_even" by default for integer formats too.
        overflow: As for `astype`, but "saturate" by default.
        nan: The value that NaN inputs become. `format` must hold it exactly.
        key: A PRNG key, for stochastic rounding.
        random_bits: Instead of `key`, a uint32 array that broadcasts to the shape of `x`.
        grad: "identity" makes the derivative 1. "clip" makes it 0 outside the format's range.
        backend: "inline" traces plain `lax` operations in place, for Pallas kernels.

    Returns:
        An array with the shape and dtype of `x`.

    >>> x = jnp.array([0.3, -1.7, 100.0])
    >>> jaxcast.round_to(x, jnp.float4_e2m1fn)
    Array([ 0.5, -1.5,  6. ], dtype=float32)
    >>> jax.grad(lambda x: jaxcast.round_to(x, jnp.float4_e2m1fn, grad="clip").sum())(x)
    Array([1., 1., 0.], dtype=float32)
    """
    source, spelling = float_operand(x, "round_to"), parse_format(format, "round_to takes")
    if isinstance(spelling, ScaledFormat):
        raise TypeError(f"round_to takes no scaled format. Give {format!r} to fake_quantize.")
    grid = format_named(spelling)
    check_name("grad", grad, ("identity", "clip"))
    check_name("backend", backend, ("auto", "inline"))
    dtype = jax.dtypes.canonicalize_dtype(source.dtype)
    chosen = "stablehlo" if backend == "auto" else backend  # no kernel rounds in place
    request = make_request(source, dtype, rounding, overflow, nan, chosen, grid)
    if grad == "clip" and _jax.is_traced(source.data):
        source = source._replace(data=_clip_derivative(reduced.as_varying(source.data), grid))
    return run(request, source, key, random_bits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _clip_derivative(x: Array, grid: Format) -> Array:
    return x


@_clip_derivative.defjvp
@own_code
def _clip_jvp(grid: Format, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    source = format_of(x.dtype)
    assert isinstance(source, Float)
    inside = is_within(reduced.as_plain(jax.lax.stop_gradient(x)), source, grid.min, grid.max)
    inside = reduced.like(inside, x)
    return _clip_derivative(x, grid), jnp.where(inside, tangent, jnp.zeros_like(tangent))
