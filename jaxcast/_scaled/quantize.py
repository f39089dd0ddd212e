"""`quantize`, `dequantize` and `fake_quantize`: arguments, sharding and derivatives."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcast._bits import randomness
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import result_dtype, varying_alike
from jaxcast._cast.scope import own_code
from jaxcast._formats.errors import outside_level
from jaxcast._formats.modes import Rounding
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import ScaledFormat, element_of, scale_of, storable
from jaxcast._jax import reduced
from jaxcast._scaled.blocks import Shape, at_rank, shard_count
from jaxcast._scaled.quantized import Quantized, blocks_in, without_float6_constant
from jaxcast._scaled.request import ScaledRequest, ScaleRounding, checked_arguments
from jaxcast._scaled.scales import Scales
from jaxcast._scaled.stages import DequantizeStage, FakeQuantizeStage, packed, run_stage, unpacked


@own_code
def quantize(
    x: ArrayLike,
    format: str | ScaledFormat,
    /,
    *,
    axis: int = -1,
    rounding: Rounding = "nearest_even",
    scale_rounding: ScaleRounding | None = None,
    key: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    tensor_scale: ArrayLike | None = None,
) -> Quantized:
    """Converts `x` to a scaled format. Its derivative is zero: train with `fake_quantize`.

    Args:
        x: A floating-point array.
        format: A `ScaledFormat`, "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4" or "nvfp4". From jax 0.12.2,
            also "mxfp6_e2m3" or "mxfp6_e3m2".
        axis: The axis that blocks run along, or the last of theirs. Edge blocks may be short.
        rounding: How elements round. They always saturate.
        scale_rounding: For e8m0 scales: "down" (the default, OCP MX v1.0), "up", under which no
            element saturates, or "even". For others, any mode but "stochastic"; by default
            "nearest_even".
        key: A PRNG key, for stochastic rounding.
        scale: Scales to use in place of the computed ones. They broadcast to one for each block.
            The format's other parts must then be given too.
        zero_point: Zero points to use in place of the computed ones. They broadcast likewise.
        tensor_scale: A tensor scale to use in place of the computed one.

    Returns:
        A `Quantized`, which holds the elements and their scales.

    >>> q = jaxcast.quantize(jnp.array([0.1, 0.26, -0.7, 1.5]), "mxfp4")
    >>> q.data, q.scale
    (Array([0.5, 1, -3, 6], dtype=float4_e2m1fn), Array([0.25], dtype=float8_e8m0fnu))
    """
    format, given = storable(parse_scaled(format)), Scales(scale, tensor_scale, zero_point)
    request, x, given, raw_key = checked_arguments(
        "quantize", x, format, axis, rounding, scale_rounding, key, given
    )
    _use_key(key, format, scale_rounding, given)
    if x.size == 0 and element_of(format).bits == 6:
        # XLA crashes on returning no 6-bit floats. With no elements, their type decides nothing.
        stand_in = dataclasses.replace(format, element="float8_e4m3fn")
        data, scales = _quantize(request._replace(format=stand_in), x, given, raw_key)
        data = astype(data, str(format.element))
    else:
        data, scales = _quantize(request, x, given, raw_key)
    return Quantized(data, **scales._asdict(), format=format, axis=request.axis, dtype=x.dtype)


@own_code
def dequantize(q: Quantized, dtype: DTypeLike | None = None, /) -> Array:
    """Multiplies elements by their scales, rounding once to nearest and saturating.

    Args:
        q: The result of `quantize`.
        dtype: A float dtype. By default, that of the array that was quantized.

    Returns:
        An array of `dtype` with the shape of `q`.

    >>> jaxcast.dequantize(jaxcast.quantize(jnp.array([0.1, 0.26, -0.7, 1.5]), "mxfp4"))
    Array([ 0.125,  0.25 , -0.75 ,  1.5  ], dtype=float32)
    """
    if not isinstance(q, Quantized):
        raise TypeError(
            f"dequantize needs a Quantized, not {type(q).__name__}. Rebuild one from saved arrays "
            "with jaxcast.Quantized(data, scale, ...)."
        )
    # Building it anew checks it again, since a tree.map may have changed the arrays.
    q = dataclasses.replace(q, dtype=result_dtype(q.dtype if dtype is None else dtype))
    return _dequantize(without_float6_constant(q))


@own_code
def fake_quantize(
    x: ArrayLike,
    format: str | ScaledFormat,
    /,
    *,
    axis: int = -1,
    rounding: Rounding = "nearest_even",
    scale_rounding: ScaleRounding | None = None,
    key: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    tensor_scale: ArrayLike | None = None,
) -> Array:
    """`dequantize(quantize(x, ...))` with derivative 1 in `x`, and no narrow array in between.

    Args:
        x: A floating-point array.
        format: As for `quantize`. Its elements need no dtype, so they may be a `FloatFormat`, and
            "mxfp6_e2m3" and "mxfp6_e3m2" work on any JAX.
        axis, rounding, scale_rounding, key, scale, zero_point, tensor_scale: As for `quantize`.

    Returns:
        An array with the shape and dtype of `x`.

    >>> x = jnp.array([0.1, 0.26, -0.7, 1.5])
    >>> jax.value_and_grad(lambda x: jaxcast.fake_quantize(x, "mxfp4").sum())(x)
    (Array(1.125, dtype=float32), Array([1., 1., 1., 1.], dtype=float32))
    """
    format, given = parse_scaled(format), Scales(scale, tensor_scale, zero_point)
    request, x, given, raw_key = checked_arguments(
        "fake_quantize", x, format, axis, rounding, scale_rounding, key, given
    )
    _use_key(key, format, scale_rounding, given)
    return _fake_quantize(request, x, given, raw_key)


def _use_key(key: Any, format: ScaledFormat, scale_rounding: Any, given: Scales) -> None:
    """Counts any key as used, and warns if the scales would bias its rounding."""
    if key is None:
        return
    randomness.use_up(key)
    if scale_rounding is None and given.scale is None and scale_of(format).bits == 8:
        warnings.warn(
            "Under an 8-bit scale, a block's largest elements may saturate, which biases "
            "stochastic rounding. scale_rounding='up' is the unbiased rule. Name any rule to "
            "silence this.",
            stacklevel=outside_level(),
        )


def on_auto_axes(function: Callable[..., Any], x: Array, *shapes: Shape | None) -> Any:
    """Leaves explicit mesh axes to the compiler, since blocks may straddle shards.

    The results, of these shapes, are split like `x` on each axis where they can be. None of them
    is typed as reduced.
    """
    mesh = jax.typeof(x).sharding.mesh
    spec = jax.typeof(x).sharding.spec.update(reduced=frozenset())

    def split(shape: Shape) -> jax.NamedSharding:
        kept = [
            names if count % shard_count(mesh, names) == 0 else None
            for count, names in zip(shape, spec, strict=False)
        ]
        return jax.NamedSharding(mesh, jax.P(*kept))

    if mesh.explicit_axes:
        shardings = [None if shape is None else split(shape) for shape in shapes]
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return lambda *operands: function(*jax.tree.map(reduced.as_plain, operands))


@functools.partial(jax.jit, static_argnums=0)
def _quantize(request: ScaledRequest, x: Array, given: Scales, key: Any) -> tuple[Array, Scales]:
    shapes = request.part_shapes(x.shape)

    def body(x: Array, given: Scales, key: Any) -> list[Any]:
        stage, scales = request.stage_and_scales(x, given)
        parts = [
            None if part is None else part.reshape(shape)
            for part, shape in zip(scales, shapes, strict=True)
        ]
        return [run_stage(stage, x, scales, key), *parts]

    data, *scales = on_auto_axes(body, x, x.shape, *shapes)(*lax.stop_gradient((x, given)), key)
    return data, Scales(*scales)


@jax.jit
def _dequantize(q: Quantized) -> Array:
    format, shape = parse_scaled(q.format), q.shape
    stage = DequantizeStage(format, blocks_in(q), q.dtype)

    def in_floats(data: Array, scales: Scales) -> Array:
        widened = (astype(part, np.float32) for part in packed(data, scales))
        values, (scale, tensor_scale, zero_point), _ = unpacked(stage, *widened)
        values = values if zero_point is None else values - zero_point
        factor = scale if tensor_scale is None else scale * tensor_scale
        return astype((values * factor).reshape(shape), stage.dtype)

    def exact(data: Array, scales: Scales) -> Array:
        return run_stage(stage, data, scales)

    def body(data: Array, scales: Scales) -> list[Array]:
        scales = jax.tree.map(lambda part: at_rank(part, len(shape)), scales)
        return [with_derivative_of(in_floats, exact)(data, scales)]

    scales = Scales(q.scale, q.tensor_scale, q.zero_point)
    (result,) = on_auto_axes(body, q.data, shape)(q.data, scales)
    return reduced.like(result, q.data)


@functools.partial(jax.jit, static_argnums=0)
def _fake_quantize(request: ScaledRequest, x: Array, given: Scales, key: Any) -> Array:
    def body(x: Array, given: Scales, key: Any) -> list[Array]:
        stage, scales = request.stage_and_scales(x, given)
        return [run_stage(FakeQuantizeStage(stage, x.dtype), x, scales, key)]

    def exact(x: Array, given: Scales, key: Any) -> Array:
        (result,) = on_auto_axes(body, x, x.shape)(x, given, key)
        return reduced.like(result, x)

    # The result varies wherever a scale or the key does, and so must its tangent.
    x, *_ = varying_alike(*map(reduced.as_varying, packed(x, given, key)))
    return with_derivative_of(lambda x, *_: x, exact)(x, given, key)


def with_derivative_of(model: Callable[..., Any], exact: Callable[..., Any]) -> Any:
    """A function with the values of `exact`, which works on bits, and the derivative of `model`."""
    function = jax.custom_jvp(exact)

    @function.defjvp
    @own_code
    def derivative(primals: Any, tangents: Any) -> tuple[Any, Any]:
        return function(*primals), jax.jvp(model, primals, tangents)[1]

    return function
