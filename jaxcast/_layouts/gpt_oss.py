"""The experts of gpt-oss, in MXFP4."""

from __future__ import annotations

from jaxcast._layouts.layout import Config, Layout, Parts
from jaxcast._scaled.quantized import Quantized


def layout(config: Config) -> Layout:
    return Layout(codes=("_blocks",), scales=("_scales",), others=(), read=_read)


def _read(parts: Parts) -> Quantized:
    blocks, scale = parts.take_fp4("_blocks"), parts.take_scale("_scales")
    if blocks.shape != (*scale.shape, 32):
        raise ValueError(
            f"its blocks, of {blocks.shape} elements, do not fit {scale.shape} scales."
        )
    # The file has [experts, out, in], and the dense parameter is [experts, in, out].
    return parts.quantized("mxfp4", blocks.reshape(*scale.shape[:-1], -1), scale).mT
