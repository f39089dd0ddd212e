"""NVIDIA's ModelOpt: NVFP4, FP8, MXFP8, and models that mix them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts import fp8
from jaxcast._layouts.layout import E4M3, FP4, Layout, Parts, group_size_in, module_of
from jaxcast._layouts.packing import unpack
from jaxcast._layouts.settings import (
    Config,
    Refused,
    Sections,
    Table,
    applied,
    for_module,
    harmless,
)
from jaxcast._layouts.unread import unpacked
from jaxcast._scaled.quantized import Quantized

_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "MIXED_PRECISION",
)
_TENSOR_SCALES = ("_scale_2", "_weight_scale_2")
_SCALE_LAYOUT, _SWAP = "checkpoint_weight_scale_layout", "swap_weight_nibbles"
_SETTINGS: Table = {
    **fp8.SETTINGS,
    **applied("quant_algo group_size quantization"),
    "quantized_layers": Sections(),
    # These say again what quant_algo does, for other tools.
    **harmless("config_groups quant_type"),
    _SWAP: Refused("that is neither true nor false", unless="true"),
    _SCALE_LAYOUT: Refused("its scales are stored in an unknown order", unless="linear|swizzled"),
    "has_zero_point": Refused("its codes have zero points"),
    "checkpoint_uses_packed_qkv": Refused(
        "its layers are joined, in an order that it does not give"
    ),
    "checkpoint_uses_comfy_quantization": Refused("each layer has settings of ComfyUI's"),
}


def layout(config: Config) -> Layout:
    _check_algorithm(config)
    read = functools.partial(_read, config=config)
    return Layout(("",), fp8.SCALES, _TENSOR_SCALES, read, _SETTINGS, expects=lambda weight: True)


def _check_algorithm(settings: Config) -> None:
    if str(settings["quant_algo"]).upper() not in _ALGORITHMS:
        raise ValueError(
            f"ModelOpt's scheme {settings['quant_algo']} is none of those that jaxcast reads: "
            f"{', '.join(_ALGORITHMS)}."
        )


def _settings(config: Config, module: str) -> Config:
    """A mixed model lists a module under its own name, or under that of a module around it."""
    config, layers = for_module(config, module), config.get("quantized_layers") or {}
    while module and module not in layers:
        module = module.rpartition(".")[0]
    return config | layers.get(module, {})


def _read(parts: Parts, config: Config) -> Quantized:
    settings = _settings(config, module_of(parts.name))
    _check_algorithm(settings)
    # Published models have fp8 layers under the label NVFP4, so the types have to decide.
    scale_ending = parts.first(("_scale", *fp8.SCALES))
    scale = parts.peek(scale_ending)
    if scale.dtype == E4M3:
        return _read_nvfp4(parts, scale_ending, settings)
    if scale.dtype.itemsize == 1 and (settings.get(_SWAP) or _is_swizzled(settings)):
        raise ValueError(f"jaxcast follows {_SWAP} and {_SCALE_LAYOUT} only for NVFP4.")
    if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):
        # Blocks of fp8 have their scales in the shape [rows, 1, columns, 1].
        parts.stored[scale_ending] = scale.reshape(scale.shape[::2])
    if settings["quant_algo"].upper() == "FP8_PB_WO":
        size = group_size_in({"group_size": 128} | settings)
        settings = settings | {"weight_block_size": [size, size]}
    return fp8.read(parts, settings)


def _read_nvfp4(parts: Parts, scale_ending: str, settings: Config) -> Quantized:
    group_size = group_size_in({"group_size": 16} | settings)
    format = ScaledFormat(FP4, group_size, scale=E4M3, tensor_scale=True)
    scale = parts.take(scale_ending)
    tensor_scale = parts.take(parts.first(_TENSOR_SCALES), "float32")
    stored = parts.take_unread("", "uint8", "int8", FP4)
    # Fused experts of the shape [experts, in, out] are packed along their middle axis.
    is_transposed = (
        stored.dtype != FP4 and stored.ndim == 3 and stored.shape[-1:] == scale.shape[-1:]
    )
    words = stored.mT if is_transposed else stored
    if stored.dtype == FP4 and settings.get(_SWAP):
        raise ValueError(f"{_SWAP} is for codes that are stored as bytes, and these are F4.")
    decode = _high_nibble_first if str(settings.get(_SWAP)).lower() == "true" else unpack
    data = stored if stored.dtype == FP4 else unpacked(words, FP4, 4, decode=decode)
    if _is_swizzled(settings):
        scale = _unswizzled(scale, data.shape, group_size)
    if is_transposed:
        return parts.quantized(format, data, scale.mT, tensor_scale).mT
    return parts.quantized(format, data, scale, tensor_scale)


def _high_nibble_first(packed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    packed = packed.view(np.uint8)
    return unpack((packed << bits) | (packed >> bits), bits)


def _is_swizzled(settings: Config) -> bool:
    return str(settings.get(_SCALE_LAYOUT)).lower() == "swizzled"


def _unswizzled(scale: NDArray[Any], shape: tuple[int, ...], group_size: int) -> NDArray[Any]:
    """Scales in rows, from those in the padded tiles of 128 by 4 that NVIDIA's kernels read.

    A tile has row r and column c at the place 16 * (r % 32) + 4 * (r // 32) + c.
    """
    rows, columns = math.prod(shape[:-1]), math.ceil(shape[-1] / group_size)
    down, across = math.ceil(rows / 128), math.ceil(columns / 4)
    if len(shape) != 2 or scale.size != down * across * 512:
        raise ValueError(
            f"its {_SCALE_LAYOUT} is swizzled, but its scales, of shape {scale.shape}, are not "
            f"whole tiles of 128 by 4 for a matrix of shape {shape}."
        )
    tiles = scale.reshape(down, across, 32, 4, 4).transpose(0, 3, 2, 1, 4)
    return tiles.reshape(down * 128, across * 4)[:rows, :columns]
