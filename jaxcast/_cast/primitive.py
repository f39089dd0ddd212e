"""The `astype` primitive and its rules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._cast import checks, inline, lowering
from jaxcast._cast.counting import Elements
from jaxcast._cast.operands import Operand, elements_type
from jaxcast._cast.request import Request
from jaxcast._cast.scope import own_code
from jaxcast._jax import reduced


def _abstract_eval(x: Any, *noise: Any, dtype: Any, words_of: Any = None, **_: Any) -> Any:
    return elements_type(x, words_of).update(dtype=dtype)


def _batch(axis_data: Any, operands: Any, axes: Any, **params: Any) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes) or (len(operands) == 1 and "words_of" not in params):
        return astype_p.bind(*operands, **params), axes[0]
    return astype_p.bind(*_jax.batch_in_front(axis_data, operands, axes), **params), 0


def _astype_impl(*operands: Array, **params: Any) -> Array:
    request = Request(**params)
    x = Operand(operands[0], request.words_of)
    if checks.can_fire(request.overflow, request.cast(x.dtype)):
        # Outside jit there is no need for a callback, and the error keeps its type.
        with jax.enable_x64(True):
            summary = _summarize_misfits(request, *operands)
        checks.report(request, x.dtype, x.shape, summary)
        request = dataclasses.replace(request, overflow="saturate_keep_inf", label=None)
    return _jax.run_compiled(astype_p, *operands, **request.params())


@functools.partial(jax.jit, static_argnums=0)
def _summarize_misfits(request: Request, data: Array, noise: Array | None = None) -> Array:
    def summarize(data: Array, noise: Array | None) -> Array:
        return Elements(request.measure, "other", data, noise).summary(request.takes_nan)

    if jax.typeof(data).sharding.mesh.explicit_axes:
        return jax.sharding.auto_axes(summarize, out_sharding=jax.P())(data, noise)
    return summarize(data, noise)


@own_code
def _cast_derivative(x: Array, dtype: np.dtype[Any], backend: Any, staged: bool = False) -> Array:
    """Tangents and cotangents take the default modes, whatever the call's.

    An inline cast cannot be transposed, so a tangent is `staged` as the primitive even then.
    """
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = lax.real(x)
    if x.dtype == dtype and not jax.typeof(x).weak_type:
        return x
    if _jax.is_unreduced(jax.typeof(x)):
        # This is the cotangent of a reduced value. As in `jnp.astype`, each device casts its term.
        return lax.convert_element_type(x, dtype)
    request = Request(dtype, "nearest_even", "nonfinite", None, backend)
    return astype_p.bind(x, **request.params()) if staged else apply(request, x)


@own_code
def apply(request: Request, *operands: Array) -> Array:
    """Binds the primitive, or under `backend="inline"` traces its body in place."""
    if request.backend != "inline":
        return astype_p.bind(*operands, **request.params())
    _abstract_eval(jax.typeof(operands[0]), **request.params())  # for its checks
    return _inline(request, *map(reduced.as_varying, operands))


def _jvp(request: Request, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Any]:
    is_inline = request.backend == "inline"
    result = apply(request, *primals) if is_inline else astype_p.bind(*primals, **request.params())
    tangent = tangents[0]
    if isinstance(tangent, _jax.Zero) or not request.has_derivative(primals[0].dtype):
        return result, _jax.Zero(jax.typeof(result).to_tangent_aval())
    return result, _cast_derivative(tangent, request.dtype, request.backend, staged=True)


def _inline_jvp(request: Request, primals: Any, tangents: Any) -> tuple[Array, Any]:
    result, tangent = _jvp(request, primals, tangents)
    return result, _jax.instantiate_zeros(tangent)


_inline = inline.with_rule(_inline_jvp)


def _transpose(cotangent: Any, x: Any, *noise: Any, **params: Any) -> list[Any]:
    request, rest = Request(**params), [None] * len(noise)
    if isinstance(cotangent, _jax.Zero) or not request.has_derivative(x.aval.dtype):
        return [None, *rest]
    return [_cast_derivative(cotangent, x.aval.dtype, request.backend), *rest]


#: Its parameters are a `Request`, whose `Encoding` describes its operands.
astype_p = _jax.primitive(
    "jaxcast_astype",
    _abstract_eval,
    lowering.lower_astype,
    sees_operands=True,
    impl=_astype_impl,
    batch=_batch,
    jvp=lambda *args, **params: _jvp(Request(**params), *args),
    transpose=_transpose,
)
