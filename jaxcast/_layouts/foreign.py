"""Reading the layouts of DeepSeek, gpt-oss and ModelOpt, and what all foreign layouts share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcast._layouts.files import Arrays
from jaxcast._layouts.packing import unpack
from jaxcast._scaled.formats import ScaledFormat
from jaxcast._scaled.quantized import Quantized

FP4, E4M3, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"


class Parts(NamedTuple):
    """The tensors whose names start with one weight's. Taking one removes it."""

    arrays: Arrays
    name: str
    dtype: np.dtype[Any]  # of the dense weight

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self.arrays

    def take(self, suffix: str, *dtypes: str) -> NDArray[Any]:
        if not self.has(suffix):
            raise ValueError(f"{self.name + suffix} is missing.")
        x = self.arrays.pop(self.name + suffix)
        if dtypes and x.dtype.name not in dtypes:
            raise ValueError(f"{self.name + suffix} is {x.dtype}, not {' or '.join(dtypes)}.")
        return x

    def fp4(self, suffix: str) -> NDArray[Any]:
        return unpack(self.take(suffix, "uint8"), 4).view(FP4)

    def quantized(self, format: Any, *arrays: Any, zero_point: Any = None) -> Quantized:
        return Quantized(*arrays, format=format, axis=-1, dtype=self.dtype, zero_point=zero_point)


class Layout(NamedTuple):
    #: Any tensor whose name is a weight's, then one of these, shows that weight to be quantized.
    suffixes: tuple[str, ...]
    read: Callable[[Parts], Quantized]


def deepseek(config: dict[str, Any]) -> Layout:
    def read(parts: Parts) -> Quantized:
        scale = parts.take("_scale_inv")  # which multiplies, despite its name
        format = ScaledFormat(E4M3, config.get("weight_block_size"), scale=scale.dtype)
        return parts.quantized(format, parts.take("", E4M3), scale)

    return Layout(("_scale_inv", "_scale"), read)


def gpt_oss(config: dict[str, Any]) -> Layout:
    def read(parts: Parts) -> Quantized:
        blocks, scale = parts.fp4("_blocks"), parts.take("_scales", "uint8", E8M0).view(E8M0)
        if blocks.shape != (*scale.shape, 32):
            raise ValueError(
                f"its blocks, of {blocks.shape} elements, do not fit {scale.shape} scales."
            )
        return parts.quantized("mxfp4", blocks.reshape(*scale.shape[:-1], -1), scale).mT

    return Layout(("_blocks", "_scales"), read)


def modelopt(config: dict[str, Any]) -> Layout:
    if config.get("quant_algo") not in ("NVFP4", "W4A16_NVFP4"):
        raise ValueError(f"ModelOpt's scheme {config.get('quant_algo')} is not NVFP4.")

    def read(parts: Parts) -> Quantized:
        if parts.name.removesuffix("weight") + "pre_quant_scale" in parts.arrays:
            raise ValueError(
                "it has a pre_quant_scale, as AWQ makes, which a Quantized cannot hold."
            )
        format = ScaledFormat(FP4, config.get("group_size") or 16, scale=E4M3, tensor_scale=True)
        return parts.quantized(
            format, parts.fp4(""), parts.take("_scale", E4M3), parts.take("_scale_2")
        )

    return Layout(("_scale", "_scale_2"), read)
