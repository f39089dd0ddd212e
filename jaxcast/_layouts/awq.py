"""AWQ, in the version that it calls "gemm"."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts.gptq import INTEGER_SETTINGS
from jaxcast._layouts.layout import (
    FLOAT_SCALES,
    Layout,
    Parts,
    check_order,
    group_size_in,
    module_of,
)
from jaxcast._layouts.settings import Config, applied, for_module, harmless
from jaxcast._layouts.unread import unpacked
from jaxcast._scaled.quantized import Quantized

#: The column that each nibble of a word holds, from the lowest up.
_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)
#: Symmetric weights have their zero points stored too.
_SETTINGS = INTEGER_SETTINGS | applied("version w_bit q_group_size") | harmless("zero_point")


def layout(config: Config) -> Layout:
    versions = [config.get(name) for name in ("version", "format", "checkpoint_format")]
    if config.get("backend") == "llm-awq":
        versions.append("llm-awq")
    for version in filter(None, versions):
        if str(version).lower() != "gemm":
            raise ValueError(f"it has AWQ's version {version!r}, and jaxcast reads only 'gemm'.")
    # Early releases of AutoAWQ have other names for these two.
    early_names = {"w_bit": "bits", "q_group_size": "group_size"}
    config = {"bits": 4} | {early_names.get(key, key): value for key, value in config.items()}
    read = functools.partial(_read, config=config)
    return Layout((".qweight",), (".scales",), (".qzeros", ".g_idx"), read, _SETTINGS)


def _read(parts: Parts, config: Config) -> Quantized:
    settings = for_module(config, module_of(parts.name))
    if settings["bits"] != 4:
        raise ValueError(f"it has {settings['bits']!r} bits, and jaxcast reads AWQ's 4 bits only.")
    group_size = group_size_in(settings)
    groups = parts.take(".g_idx") if ".g_idx" in parts.stored else None
    # AWQ's kernels have no other order than that of a g_idx, whatever desc_act says.
    check_order(groups, group_size, is_said_reordered=False)
    scale = np.ascontiguousarray(parts.take(".scales", *FLOAT_SCALES).T)
    data, zero = (
        unpacked(parts.take_unread(ending, "int32"), "uint4", 4, decode=_decode).mT
        for ending in (".qweight", ".qzeros")
    )
    format = ScaledFormat("uint4", group_size, scale=scale.dtype, zero_point=True)
    return parts.quantized(format, data, scale, zero_point=zero)


def _decode(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """Unpacks [in, out / 8] into [in, out], laid out in memory as the weight [out, in] will be."""
    codes = np.empty((words.shape[1] * 8, words.shape[0]), np.uint8)
    for nibble, column in enumerate(_COLUMNS):
        codes[column::8] = words.view(np.uint8)[:, nibble // 2 :: 4].T >> (nibble % 2 * bits)
    codes &= 15
    return codes.T
