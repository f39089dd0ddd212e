"""`astype`: from arguments to one checked `Request`, and on to the primitive."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcast import _compat, _jax
from jaxcast._bits import randomness
from jaxcast._cast import primitive, two_bits
from jaxcast._cast.operands import Operand, is_narrowed, operand, result_dtype, stand_in, with_noise
from jaxcast._cast.request import Request
from jaxcast._cast.scope import own_code
from jaxcast._formats.formats import Format, format_of
from jaxcast._formats.modes import (
    BACKENDS,
    Backend,
    Overflow,
    Rounding,
    check_complex,
    check_name,
    check_random_bits,
    check_randomness,
    default_overflow,
    nan_constant,
    resolve,
)


def astype(
    x: ArrayLike,
    dtype: DTypeLike | None,
    /,
    *,
    rounding: Rounding | None = None,
    overflow: Overflow | None = None,
    nan: float | None = None,
    key: ArrayLike | None = None,
    random_bits: ArrayLike | None = None,
    backend: Backend = "auto",
    copy: bool = False,
    device: Any = None,
) -> Array:
    """Casts `x` to `dtype`, rounding its exact value once. A drop-in for `jax.numpy.astype`.

    Args:
        x: An array or a number.
        dtype: The dtype of the result.
        rounding: "nearest_even" (the default for floats), "nearest_away", "toward_zero" (the
            default for integers), "up", "down", "to_odd" or "stochastic".
        overflow: What a value out of range becomes: "saturate" (the default from floats to
            integers), "saturate_keep_inf", "wrap" (the default between integers), "nonfinite"
            (the default for floats) or "raise".
        nan: The value that NaN inputs become. `dtype` must hold it exactly.
        key: A PRNG key, for stochastic rounding.
        random_bits: Instead of `key`, a uint32 array that broadcasts to the shape of `x`.
        backend: "auto", "stablehlo", "custom_call", or "inline" for Pallas kernels. All give the
            same bits.
        copy: Whether to copy `x` even if the cast changes nothing.
        device: The device or sharding of the result.

    Returns:
        An array of `dtype` with the shape and sharding of `x`. It is never weakly typed.

    >>> x = jnp.array([-2.5, 0.7, 300.0, jnp.nan])
    >>> jaxcast.astype(x, jnp.int8)
    Array([ -2,   0, 127,   0], dtype=int8)
    >>> jaxcast.astype(x, jnp.int8, rounding="down", overflow="wrap", nan=-1)
    Array([-3,  0, 44, -1], dtype=int8)
    """
    result = None
    if nan is None and random_bits is None and _is_concrete(x) and not _jax.is_traced(key):
        # Checking the arguments takes longer than a small cast, so remember the outcome.
        with contextlib.suppress(TypeError):  # bad or unhashable: the long way says which
            options: Any = dtype, rounding, overflow, backend, key is not None
            if call := _shortcut(x.dtype, *options, _jax.x64_enabled()):
                result = call(x) if key is None else _call_with_key(call, x, key)
    if result is None:
        target = result_dtype(dtype)
        if type(x) is int:
            x = stand_in(x, format_of(target), rounding, overflow)
        if device is not None and format_of(target).bits == 2 and _is_placed_by_xla(x):
            x = _placed(x, False, device)  # Or else XLA may move the result, in 2 bits.
        source = operand(x)
        request = make_request(source, target, rounding, overflow, nan, backend)
        result = run(request, source, key, random_bits)
    if copy or device is not None:
        return _placed(result, copy, device)
    return result


@own_code
def _placed(x: Array, copy: bool, device: Any) -> Array:
    return two_bits.moved(lambda x: jnp.astype(x, x.dtype, copy=copy, device=device), x)


def _is_placed_by_xla(x: Any) -> TypeGuard[Array]:
    return _jax.is_traced(x) and not jax.typeof(x).sharding.mesh.explicit_axes


def _is_concrete(x: Any) -> TypeGuard[Array]:
    return not _jax.is_traced(x) and isinstance(x, Array)


@functools.lru_cache(maxsize=1024, typed=True)
def _shortcut(
    source: Any, dtype: Any, rounding: Any, overflow: Any, backend: Any, has_key: bool, x64: bool
) -> Callable[..., Array] | None:
    """The compiled cast, if it is all that `run` would call. `x64` is part of the cache's key."""
    target = result_dtype(dtype)
    if source == target or is_narrowed(source) or format_of(target).bits == 6:
        return None
    request = make_request(Operand(np.empty(0, source)), target, rounding, overflow, None, backend)
    if overflow == "raise" or has_key != (rounding == "stochastic"):
        return None
    return _compiled(request)


@own_code
def _call_with_key(call: Callable[..., Array], x: Array, key: Any) -> Array:
    randomness.use_up(key)
    return call(x, key)


def make_request(
    x: Operand,
    dtype: np.dtype[Any],
    rounding: Any = None,
    overflow: Any = None,
    nan: Any = None,
    backend: Any = "auto",
    via: Format | None = None,
) -> Request:
    """Checks the modes, and fills in their defaults."""
    target = via or format_of(dtype)
    rounding, overflow = resolve(target, rounding, overflow)
    check_name("backend", backend, BACKENDS)
    if backend == "inline" and overflow == "raise":
        raise ValueError(
            "backend='inline' cannot raise, since a kernel cannot call the host. Choose another "
            "overflow policy, such as overflow='saturate', or another backend."
        )
    constant = nan_constant(nan, target)
    check_complex(x.dtype, dtype, rounding)
    overflow = overflow or default_overflow(format_of(x.dtype), target)
    return Request(dtype, rounding, overflow, constant, backend, via=via, words_of=x.words_of)


@own_code
def run(request: Request, x: Operand, key: Any, random_bits: Any) -> Array:
    check_randomness(request.rounding, key=key, random_bits=random_bits)
    if key is not None:
        randomness.use_up(key)
    if _jax.is_traced(x.data, key, random_bits) or request.overflow == "raise":
        return _bind(request, x.data, key, random_bits)
    if random_bits is not None:
        check_random_bits(random_bits, x.shape)
    if x.dtype == request.dtype and _is_unchanged(request, x.data):
        return x.data
    if 0 in x.shape and format_of(request.dtype).bits == 6:
        return jax.device_put(np.empty(x.shape, request.dtype))  # XLA crashes on computing this.
    if request.backend == "inline" and x.words_of is not None and not x.shape and key is None:
        with jax.ensure_compile_time_eval():  # a kernel can hold a literal, but no 64-bit number
            result = np.asarray(_compiled(request)(x.data, key, random_bits))
        return jnp.asarray(result)
    return _compiled(request)(x.data, key, random_bits)


def _is_unchanged(request: Request, x: Any) -> bool:
    in_place = isinstance(x, Array) and not jax.typeof(x).weak_type
    return in_place and request.via is None and request.cast(x.dtype).is_identity


def _bind(request: Request, data: Any, key: Any, random_bits: Any) -> Array:
    operands, noise = with_noise(Operand(data, request.words_of), key, random_bits)
    return primitive.apply(dataclasses.replace(request, **noise), *operands)


@functools.lru_cache(maxsize=4096)
def _compiled(request: Request) -> Callable[..., Array]:
    """A jitted function dispatches from C++, several times faster than an eager primitive."""

    # The lowering knows an eager call by this name, which is also the primitive's.
    def jaxcast_astype(x: Array, key: Any = None, random_bits: Any = None) -> Array:
        return _bind(request, x, key, random_bits)

    return jax.jit(jaxcast_astype, inline=_compat.INLINE_WHILE_TRACING)
