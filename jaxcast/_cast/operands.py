"""Turning users' values and dtypes into operands, without changing any value."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._bits import randomness
from jaxcast._formats.formats import (
    BOOL,
    FLOAT32,
    FLOAT64,
    Float,
    Format,
    Integer,
    format_of,
    is_supported,
)
from jaxcast._formats.modes import check_random_bits
from jaxcast._formats.unscaled import parse_dtype

_DType = np.dtype[Any]


def is_narrowed(dtype: _DType) -> bool:
    """Whether JAX would silently narrow this dtype, as it does with `jax_enable_x64` off."""
    return format_of(dtype).bits == 64 and not _jax.x64_enabled()


def result_dtype(dtype: Any) -> _DType:
    dtype = parse_dtype(dtype)
    if is_narrowed(dtype):
        raise ValueError(
            f"JAX cannot hold {dtype} while jax_enable_x64 is off. Call "
            "jax.config.update('jax_enable_x64', True), or cast to "
            f"{jax.dtypes.canonicalize_dtype(dtype)}."
        )
    return dtype


class Operand(NamedTuple):
    """An input. If JAX would narrow it, `data` is its 32-bit words, along an extra last axis."""

    data: Any
    words_of: _DType | None = None

    @property
    def dtype(self) -> _DType:
        return self.data.dtype if self.words_of is None else self.words_of

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape if self.words_of is None else self.data.shape[:-1]

    def value(self) -> Array:
        """The array itself. Call this where 64-bit types are enabled."""
        if self.words_of is None:
            return self.data
        part = np.dtype(format_of(self.words_of).name)
        words = [self.data[..., i].astype(np.uint64) for i in range(self.data.shape[-1])]
        values = [
            lax.bitcast_convert_type(low | high << 32, part)
            for low, high in zip(words[::2], words[1::2], strict=True)
        ]
        return lax.complex(*values) if len(values) == 2 else values[0]


def elements_type(data: Any, words_of: _DType | None) -> Any:
    """The abstract value of an operand, without its axis of words."""
    if _jax.is_unreduced(data):
        raise ValueError(
            "Cannot cast an unreduced array: rounding each device's term is not rounding their "
            "sum. Reduce it first, with jax.sharding.reshard or jax.lax.psum."
        )
    if words_of is not None:
        sharding = data.sharding.update(spec=jax.P(*data.sharding.spec[:-1]))
        data = data.update(shape=data.shape[:-1], sharding=sharding)
    return data.update(weak_type=False)


def parts(x: Array) -> list[Array]:
    """The real and imaginary parts of a complex array, or a real array alone."""
    return [lax.real(x), lax.imag(x)] if x.dtype.kind == "c" else [x]


def operand(x: Any) -> Operand:
    if not isinstance(x, Array) and getattr(x, "__jax_array__", None):
        x = x.__jax_array__()
    if isinstance(x, int) and not -(2**63) <= x < 2**64:
        if abs(x) > sys.float_info.max or float(x) != x:
            raise ValueError(f"No dtype holds this {x.bit_length()}-bit integer. Pass float(x).")
        x = float(x)
    if isinstance(x, int | float | complex | np.generic):
        x = np.asarray(x)
    if not isinstance(x, Array | np.ndarray):
        raise TypeError(
            f"x must be an array or a number, not {type(x).__name__}. Convert a list with "
            "numpy.asarray(x), a Quantized with jaxcast.dequantize, and cast a pytree with "
            "jaxcast.tree.astype."
        )
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("A cast would drop the mask of a masked array. Pass x.filled(value).")
    if isinstance(x, np.ndarray) and not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    if is_narrowed(x.dtype) and not _jax.is_traced(x):
        little = np.asarray(x, x.dtype.newbyteorder("<"), order="C")
        return Operand(little[..., None].view("<u4"), x.dtype)
    return Operand(x)


def float_operand(x: Any, call: str) -> Operand:
    result = operand(x)
    if not is_real_float(result.dtype):
        cure = "Give it x.real and x.imag in turn"
        if result.dtype.kind != "c":
            cure = "Cast it first, as in jaxcast.astype(x, 'float32')"
        raise TypeError(f"{call} needs a real floating-point array, not {result.dtype}. {cure}.")
    return result


def is_array(x: Any) -> bool:
    """Whether `x` is a JAX or NumPy array of numbers."""
    return isinstance(x, Array | np.ndarray | np.generic) and is_supported(x.dtype)


def is_real_float(dtype: Any) -> bool:
    return is_supported(dtype) and dtype.kind != "c" and isinstance(format_of(dtype), Float)


def stand_in(x: int, target: Format, rounding: Any, overflow: Any) -> int | float:
    """For a Python integer beyond 64 bits, a machine number that casts to the same result."""
    if -(2**63) <= x < 2**64:
        return x
    sign = -1 if x < 0 else 1
    if isinstance(target, Integer):
        wraps = overflow in (None, "wrap") and target != BOOL
        return x % 2**64 if wraps else sign * float(min(abs(x), int(sys.float_info.max)))
    if target == FLOAT64:
        return float(x) if rounding in (None, "nearest_even") and abs(x) < 2**1023 else x
    if target == FLOAT32 and rounding == "stochastic":
        return x  # this reads more bits than float64 has
    # Rounded to odd in float64, a value still rounds correctly to anything narrower.
    magnitude = min(abs(x), int(sys.float_info.max))
    drop = magnitude.bit_length() - FLOAT64.precision
    kept, rest = divmod(magnitude, 1 << drop)
    return sign * math.ldexp(kept | (rest != 0 and rounding != "stochastic"), drop)


def optional(value: Any) -> list[Any]:
    """A list to splice into operands: empty for None, or else the value alone."""
    return [] if value is None else [value]


def with_noise(x: Operand, key: Any, random_bits: Any) -> tuple[list[Any], dict[str, Any]]:
    """The operands of a primitive, and the parameter that says what the second one is."""
    if isinstance(key, randomness.Scrambled):
        noise, name = key.words, "seed"
    elif key is not None:
        noise, name = randomness.key_words(key), "key"
    elif random_bits is not None:
        check_random_bits(random_bits, x.shape)
        noise, name = jnp.broadcast_to(random_bits, x.shape), "random_bits"
    else:
        return [x.data], {}
    return varying_alike(x.data, noise), {"noise": name}


def varying_alike(*operands: Any) -> list[Any]:
    """Inside `shard_map`, the operands of one primitive must vary over the same axes."""
    axes = frozenset().union(*map(_jax.varying_axes, operands))
    return [_jax.varying_over(axes, value) for value in operands]
