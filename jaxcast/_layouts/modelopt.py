"""NVIDIA's ModelOpt: NVFP4, FP8, MXFP8, and models that mix them."""

from __future__ import annotations

import functools

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts import fp8
from jaxcast._layouts.layout import E4M3, FP4, Config, Layout, Parts, group_size_in, module_of
from jaxcast._layouts.packing import unpack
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
_SMOOTHING = ".pre_quant_scale"


def layout(config: Config) -> Layout:
    _check_algorithm(config)
    others, read = (*_TENSOR_SCALES, _SMOOTHING), functools.partial(_read, config=config)
    return Layout(("",), fp8.SCALES, others, read, expects=lambda weight: True)


def _check_algorithm(settings: Config) -> None:
    if str(settings["quant_algo"]).upper() not in _ALGORITHMS:
        raise ValueError(
            f"ModelOpt's scheme {settings['quant_algo']} is none of those that jaxcast reads: "
            f"{', '.join(_ALGORITHMS)}."
        )


def _settings(config: Config, module: str) -> Config:
    """A mixed model lists a module under its own name, or under that of a module around it."""
    layers = config.get("quantized_layers") or {}
    while module and module not in layers:
        module = module.rpartition(".")[0]
    return config | layers.get(module, {})


def _read(parts: Parts, config: Config) -> Quantized:
    settings = _settings(config, module_of(parts.name))
    _check_algorithm(settings)
    if _SMOOTHING in parts.stored:
        raise ValueError("it has a pre_quant_scale, as AWQ makes, which a Quantized cannot hold.")
    # Published models have fp8 layers under the label NVFP4, so the types have to decide.
    scale_ending = parts.first(("_scale", *fp8.SCALES))
    scale = parts.peek(scale_ending)
    if scale.dtype == E4M3:
        return _read_nvfp4(parts, scale_ending, group_size_in({"group_size": 16} | settings))
    if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):
        # Blocks of fp8 have their scales in the shape [rows, 1, columns, 1].
        parts.stored[scale_ending] = scale._replace(shape=scale.shape[::2])
    if settings["quant_algo"].upper() == "FP8_PB_WO":
        return fp8.read(parts, [group_size_in({"group_size": 128} | settings)] * 2)
    return fp8.read(parts, config.get("weight_block_size"))


def _read_nvfp4(parts: Parts, scale_ending: str, group_size: int) -> Quantized:
    format = ScaledFormat(FP4, group_size, scale=E4M3, tensor_scale=True)
    scale = parts.take(scale_ending)
    tensor_scale = parts.take(parts.first(_TENSOR_SCALES), "float32")
    shape = parts.peek("").shape
    if len(shape) == 3 and shape[-1] == scale.shape[-1]:
        # Fused experts of the shape [experts, in, out] are packed along their middle axis.
        data = unpack(parts.take("", "uint8").mT, 4).view(FP4)
        return parts.quantized(format, data, scale.mT, tensor_scale).mT
    return parts.quantized(format, parts.take_fp4(""), scale, tensor_scale)
