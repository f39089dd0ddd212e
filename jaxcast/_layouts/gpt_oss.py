"""The experts of gpt-oss, in MXFP4."""

from __future__ import annotations

import math

from jaxcast._layouts.layout import FP4, Layout, Parts
from jaxcast._layouts.settings import COMMON, Config
from jaxcast._scaled.quantized import Quantized


def layout(config: Config) -> Layout:
    return Layout(codes=("_blocks",), scales=("_scales",), others=(), read=_read, settings=COMMON)


def _read(parts: Parts) -> Quantized:
    blocks, scale = parts.peek("_blocks"), parts.take_scale("_scales")
    if blocks.shape != (*scale.shape, 32 if blocks.dtype == FP4 else 16):
        raise ValueError(f"its blocks, of shape {blocks.shape}, do not fit {scale.shape} scales.")
    parts.stored["_blocks"] = blocks.reshape((*scale.shape[:-1], math.prod(blocks.shape[-2:])))
    # The file has [experts, out, in], and the dense parameter is [experts, in, out].
    return parts.quantized("mxfp4", parts.take_fp4("_blocks"), scale).mT
