"""Scaled casts, beside the same thing written plainly in jax.numpy, and beside torchao."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Call, jitted, race, table, values

import jaxcast
from jaxcast import ScaledFormat
from jaxcast._formats.scaled import NAMED

E4M3 = "float8_e4m3fn"
FORMATS = {
    "int8, per row": ScaledFormat("int8", -1),
    "uint8, per row, zero point": ScaledFormat("uint8", -1, zero_point=True),
    "int4, 128, bf16 scales": ScaledFormat("int4", 128, scale="bfloat16"),
    "fp8, whole array": ScaledFormat(E4M3),
    "fp8, 128 × 128": ScaledFormat(E4M3, (128, 128)),
    "MXFP8": NAMED["mxfp8_e4m3"],
    "MXFP4": NAMED["mxfp4"],
    "NVFP4": NAMED["nvfp4"],
}


def _blocked(format: ScaledFormat, x: Any) -> Any:
    """A matrix as [rows of blocks, a block's rows, columns of blocks, a block's columns]."""
    block = format.block or (-1, -1)
    sizes = block if isinstance(block, tuple) else (1, block)
    rows, columns = (n if size < 0 else size for n, size in zip(x.shape, sizes, strict=True))
    return x.reshape(len(x) // rows, rows, -1, columns)


def plain_quantize(format: ScaledFormat, x: jax.Array, stored: bool = True) -> tuple[Any, ...]:
    is_integer = "int" in str(format.element)
    info = (jnp.iinfo if is_integer else jnp.finfo)(format.element)
    low, high, blocks = float(info.min), float(info.max), _blocked(format, x)
    amax, tensor, zero = jnp.abs(blocks).max((1, 3), keepdims=True), None, None
    if format.scale == "float8_e8m0fnu":
        scale = jnp.exp2(jnp.clip(jnp.floor(jnp.log2(amax)) - (info.maxexp - 1), -127, 127))
    elif format.tensor_scale:
        tensor = amax.max() / (448 * high)
        scale = jnp.clip(amax / high / tensor, 0, 448)
    elif format.zero_point:
        least = blocks.min((1, 3), keepdims=True, initial=0)
        scale = (blocks.max((1, 3), keepdims=True, initial=0) - least) / (high - low)
        zero = jnp.round(low - least / scale).astype(format.element)
    else:
        scale = amax / high
    if format.scale == "bfloat16":  # XLA would skip this rounding
        scale = jax.lax.reduce_precision(scale, 8, 7)
    scale = scale.astype(format.scale)
    scaled = blocks / (scale.astype(x.dtype) * (1 if tensor is None else tensor))
    if is_integer:
        scaled = jnp.round(scaled) + (0 if zero is None else zero)
    scaled = jnp.clip(scaled, low, high).reshape(x.shape)
    return (
        scaled.astype(format.element) if stored or not is_integer else scaled,
        scale,
        tensor,
        zero,
    )


def plain_dequantize(format: ScaledFormat, data: Any, scale: Any, tensor: Any, zero: Any) -> Any:
    elements = _blocked(format, data.astype(jnp.float32))
    elements = elements if zero is None else elements - zero
    scale = scale.astype(jnp.float32)
    return (elements * (scale if tensor is None else scale * tensor)).reshape(data.shape)


def _torchao(name: str, x: np.ndarray) -> dict[str, Call]:
    if name not in ("MXFP4", "NVFP4") or not importlib.util.find_spec("torchao"):
        return {}
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    tensor = torch.from_numpy(x)
    if name == "MXFP4":
        return {"torchao": lambda: mx_tensor.to_mx(tensor, torch.float4_e2m1fn_x2, 32)}
    amax_to_scale = nvfp4_tensor.per_tensor_amax_to_scale
    return {
        "torchao": lambda: nvfp4_tensor.nvfp4_quantize(
            tensor, 16, amax_to_scale(tensor.abs().max())
        )
    }


def scaled_table(size: int) -> str:
    host = values("float32", size).reshape(-1, 1024)
    x, rows = jax.device_put(host), []
    for name, format in FORMATS.items():
        quantize, dequantize = (
            functools.partial(f, format) for f in (plain_quantize, plain_dequantize)
        )
        q = jaxcast.quantize(x, format)
        races = [
            {
                "ours": jitted(lambda x, f=format: jaxcast.fake_quantize(x, f), x),
                "plain": jitted(lambda x, a=quantize, b=dequantize: b(*a(x, stored=False)), x),
            },
            {
                "ours": jitted(lambda x, f=format: jaxcast.quantize(x, f), x),
                "plain": jitted(quantize, x),
                **_torchao(name, host),
            },
            {
                "ours": jitted(jaxcast.dequantize, q),
                "plain": jitted(dequantize, *jax.jit(quantize)(x)),
            },
        ]
        for calls in races[::2]:  # the plain version is inexact, and may round the other way
            agree = np.isclose(calls["ours"](), calls["plain"](), rtol=1e-5, atol=0).mean()
            if agree < 0.99:
                raise SystemExit(f"{name} agrees with the plain version on only {agree:.2%}.")
        times = [race(calls, 21) for calls in races]
        cells = [f"{t['plain'] / t['ours']:.2f}× ({t['ours'] * 1e9 / size:.2f})" for t in times]
        peer = f"{times[1]['torchao'] / times[1]['ours']:.0f}×" if "torchao" in times[1] else ""
        rows.append([name, *cells, peer])
    header = ["speed over plain (ns an element)", "`fake_quantize`", "`quantize`", "`dequantize`"]
    return table([*header, "`quantize` over torchao"], rows)
