"""Intel's AutoRound, which writes the tensors of another layout, as its packing_format says."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts import awq, fp8, gptq
from jaxcast._layouts.layout import E4M3, FP8_TYPES, Layout, Parts, reciprocal
from jaxcast._layouts.settings import COMMON, PER_MODULE, Config, Refused, Table, applied, harmless
from jaxcast._scaled.quantized import Quantized

METHOD = "auto-round"

_SCALED_FLOATS: Table = {
    **COMMON,
    **PER_MODULE,
    **harmless("bits group_size sym"),
    "data_type": Refused(
        "its elements or scales are of a type that jaxcast does not read",
        unless=r"(mx_fp(4|8|4e2m1|8e4m3|8e5m2)?(_rceil)?|nv_fp4?(_with_static_gs)?|float|fp|bf16)",
    ),
}


def _scaled_floats(config: Config) -> Layout:
    """MXFP4, MXFP8 and NVFP4, under the names that compressed-tensors has for their parts."""
    return Layout(("", "_packed"), ("_scale",), ("_global_scale",), _read_floats, _SCALED_FLOATS)


def _read_floats(parts: Parts) -> Quantized:
    scale = parts.take_scale("_scale", E4M3)
    if "" in parts.stored:
        codes = parts.take_unread("", *FP8_TYPES)
        return parts.quantized(ScaledFormat(codes.dtype, 32, scale=scale.dtype), codes, scale)
    data = parts.take_fp4("_packed")
    if scale.dtype != E4M3:
        return parts.quantized("mxfp4", data, scale)
    return parts.quantized("nvfp4", data, scale, reciprocal(parts.take("_global_scale", "float32")))


def _gptq(config: Config, version: str) -> Layout:
    return gptq.layout(config | {"checkpoint_format": version, "provider": METHOD})


#: By patterns for the packing_format, whose last word may name a kernel.
_PACKINGS: dict[str, Callable[[Config], Layout]] = {
    r"(auto_round:)?(auto_)?gptq(:\w+)?|auto": functools.partial(_gptq, version="gptq"),
    r"auto_round(:gptqmodel(:\w+)?|:exllamav2|:tritonv2)?": functools.partial(
        _gptq, version="gptq_v2"
    ),
    r"(auto_round:)?(auto_)?awq(:\w+)?": awq.layout,
    r"(auto_round:)?fp8(_static)?": fp8.layout,
    r"auto_round:(llm_compressor|mx_fp[48]?|nv_fp4?)": _scaled_floats,
}


def layout(config: Config) -> Layout:
    packing = config.get("packing_format")
    if packing is None:
        # Early releases have it as their backend. In later ones, that names only a kernel.
        backend = str(config.get("backend"))
        packing = backend if re.match("auto_round|(auto_)?awq", backend) else "auto"
    for pattern, make in _PACKINGS.items():
        if re.fullmatch(pattern, str(packing)):
            found = make(config)
            return found._replace(settings=found.settings | applied("packing_format"))
    raise ValueError(
        f"it has AutoRound's packing_format {packing!r}, and jaxcast reads those of GPTQ, AWQ, fp8 "
        "and llm_compressor."
    )
