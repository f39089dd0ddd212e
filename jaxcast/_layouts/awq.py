"""AWQ, in the version that it calls "gemm"."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts.layout import FLOAT_SCALES, Config, Layout, Parts, group_size_in
from jaxcast._scaled.quantized import Quantized

#: The column that each nibble of a word holds, from the lowest up.
_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)


def layout(config: Config) -> Layout:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if config.get("backend") == "llm-awq":
        version = "llm-awq"
    if version != "gemm":
        raise ValueError(f"it has AWQ's version {version!r}, and jaxcast reads only 'gemm'.")
    # Early releases of AutoAWQ have other names for these two.
    early_names = {"w_bit": "bits", "q_group_size": "group_size"}
    config = {"bits": 4} | {early_names.get(key, key): value for key, value in config.items()}
    if config["bits"] != 4:
        raise ValueError(f"it has {config['bits']!r} bits, and jaxcast reads AWQ's 4 bits only.")
    read = functools.partial(_read, group_size=group_size_in(config))
    return Layout(codes=(".qweight",), scales=(".scales",), others=(".qzeros",), read=read)


def _read(parts: Parts, group_size: int) -> Quantized:
    scale = np.ascontiguousarray(parts.take(".scales", *FLOAT_SCALES).T)
    data, zero = (_columns(parts.take(ending, "int32")) for ending in (".qweight", ".qzeros"))
    format = ScaledFormat("uint4", group_size, scale=scale.dtype, zero_point=True)
    return parts.quantized(format, data, scale, zero_point=zero)


def _columns(words: NDArray[np.int32]) -> NDArray[np.generic]:
    """Unpacks words of the shape [in, out / 8] into elements of the shape [out, in]."""
    if words.ndim != 2:
        raise ValueError(f"its words must form a matrix, not the shape {words.shape}.")
    codes = np.empty((words.shape[1] * 8, words.shape[0]), np.uint8)
    for nibble, column in enumerate(_COLUMNS):
        codes[column::8] = words.view(np.uint8)[:, nibble // 2 :: 4].T >> (nibble % 2 * 4)
    codes &= 15
    return codes.view("uint4")
