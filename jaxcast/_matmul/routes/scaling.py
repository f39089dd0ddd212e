"""Applying scales so that a result which its dtype holds is not lost on the way.

Only powers of two are moved about, so ordinary values come out as if the scales were just applied
in turn.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._formats.formats import format_of, holds
from jaxcast._matmul.powers import exponent_of, power_of_two, shifted

#: The dtypes, narrower than the float64 sums, whose values may lie near float32's ends.
FLOAT32_RANGE = ("float32", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")

#: Any element stays a normal float32 or bfloat16 under a factor as large, or small, as 2**90.
_ELEMENT_EXPONENT = 90


def widened(x: Array, dtype: Any) -> Array:
    """`x` in a dtype that holds it. From fp8 this needs no guard, which XLA might not fuse."""
    return x.astype(dtype) if x.dtype.name in FLOAT8 else astype(x, dtype)


def with_exponent(elements: Array, scale: Array, dtype: Any) -> tuple[Array, Array]:
    """The elements times their scale's power of two, exactly, and the rest of the scale.

    The first has this `dtype` if that holds it, and else float32.
    """
    exponent = jnp.clip(exponent_of(scale), -_ELEMENT_EXPONENT, _ELEMENT_EXPONENT)
    if dtype.name not in FLOAT32_RANGE or not holds(format_of(dtype), format_of(elements.dtype)):
        dtype = np.float32
    values = widened(elements, dtype) * power_of_two(exponent).astype(dtype)
    return values, shifted(scale, -exponent)


def times_both(total: Array, first: Array, second: Array) -> Array:
    """Applies two float32 scales to sums of elements' products, which lie within 2**±52."""
    excesses = []
    for scale in (first, second):
        exponent = _excess(scale, 2.0**-32, 2.0**32, np.int32(-63), np.int32(63), np.int32(0))
        total *= astype(shifted(scale, -exponent), total.dtype)
        excesses.append(power_of_two(exponent))
    return total * astype(excesses[0] * excesses[1], total.dtype)


def times_both_on_a_gpu(total: Array, first: Array, second: Array) -> Array:
    """The same, in forms that XLA fuses into a product's kernel. A GPU flushes no subnormal.

    Scales for each row are applied in turn, but for the excess of an extreme one, which comes last.
    """
    if first.size == second.size == 1:
        # Only the larger can make the total overflow, and then the result does too.
        first, second = first.reshape(()), second.reshape(())
        return total * jnp.minimum(first, second) * jnp.maximum(first, second)
    tiny, huge, one = np.float32(2.0**-55), np.float32(2.0**53), np.float32(1)
    excess = _excess(first, 2.0**-94, 2.0**75, tiny, huge, one)
    moderate = first * _excess(first, 2.0**-94, 2.0**75, 1 / tiny, 1 / huge, one)
    # Without the barrier, XLA would try to fuse these lines too, and then fuse nothing.
    moderate, excess = lax.optimization_barrier((moderate, excess))
    return total * moderate * second * excess


def _excess(scale: Array, low: float, high: float, below: Any, above: Any, between: Any) -> Array:
    return jnp.where(abs(scale) < low, below, jnp.where(abs(scale) > high, above, between))
