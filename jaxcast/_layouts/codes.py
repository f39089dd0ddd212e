"""Telling codes from values by the tensors alone, so that codes never pass for a weight."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np


class Shaped(Protocol):
    """An array, or a tensor in a file."""

    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


class _Sign(NamedTuple):
    """A pair of tensors in one module that shows who wrote it."""

    maker: str
    scale: str  # how the name of one ends
    codes: str  # and the name of the other,
    dtypes: tuple[str, ...]  # which has one of these types


#: The layouts that we refuse by name. bitsandbytes can keep its packed bytes in an array of floats.
_REFUSED = [
    _Sign("bitsandbytes", ".weight.absmax", ".weight", ("uint8", "bfloat16", "float16", "float32")),
    _Sign("bitsandbytes", ".SCB", ".weight", ("int8",)),
    _Sign("Mistral's own tools", ".qscale_weight", ".weight", ("float8_e4m3fn", "uint8")),
    _Sign("MLX", ".scales", ".weight", ("uint32",)),
    _Sign("gpt-oss's original/ folder", ".scales", ".blocks", ("uint8",)),
    _Sign(
        "Quark", ".weight_quantizer.scale", ".weight", ("float8_e4m3fn", "int8", "uint8", "int32")
    ),
]

#: These judge the last part of a name.
_SCALE = re.compile(r"scale|absmax|zero_?point|zeros$", re.IGNORECASE)
_WEIGHT = re.compile(
    r"weight|kernel|embedding|proj|codes|^_?(blocks|q?data|q?value|w_?q?)$", re.IGNORECASE
)
_ALWAYS_CODES = ("qweight", "weight_packed")
#: Codes may add one of these to the name of their weight, where the scale does not.
_CODES_ENDING = re.compile(r"_(packed|blocks|codes|q?data|qvalue|q)$")


def may_be_codes(name: str, x: Shaped) -> bool:
    """Whether a tensor has narrow elements, or integers that could be words of packed ones."""
    is_narrow = x.dtype.itemsize == 1 and x.dtype != bool
    is_words = x.dtype.kind in "iu" and x.dtype.itemsize <= 4
    return (is_narrow or is_words) and len(x.shape) > 0 and not _SCALE.search(_split(name)[1])


def is_matrix_of_codes(name: str, x: Shaped) -> bool:
    return len(x.shape) > 1 and may_be_codes(name, x)


def has_matrix_of_codes(tensors: Mapping[str, Shaped]) -> bool:
    return any(is_matrix_of_codes(name, x) for name, x in tensors.items())


def refused_layout(tensors: Mapping[str, Shaped]) -> str | None:
    """Says who wrote these tensors, if that is a tool whose layout we refuse."""
    for sign in _REFUSED:
        for name in tensors:
            if not name.endswith(sign.scale):
                continue
            codes = tensors.get(name.removesuffix(sign.scale) + sign.codes)
            if codes is not None and codes.dtype.name in sign.dtypes:
                return f"{name} shows the layout of {sign.maker}, which jaxcast does not read."
    return None


def stray_codes(tensors: Mapping[str, Shaped], claimed: set[str]) -> str | None:
    """Names a tensor that is not `claimed`, and that means nothing without a scale."""
    scales_by_module: dict[str, list[str]] = {}
    for name in tensors:
        module, last = _split(name)
        if _SCALE.search(last):
            scales_by_module.setdefault(module, []).append(name)
    for name, x in tensors.items():
        if name in claimed or not may_be_codes(name, x):
            continue
        module, last = _split(name)
        if last in _ALWAYS_CODES:
            return f"{name} holds packed codes"
        beside = [it for it in scales_by_module.get(module, []) if _is_scale_of(it, name, x)]
        # Quanto keeps packed codes one level further down than their scale.
        scales = scales_by_module.get(name.removesuffix("._data._data")) or beside
        if scales:
            return f"{name} holds codes of {x.dtype}, with {scales[0]} beside it"
    return None


def _is_scale_of(scale: str, name: str, x: Shaped) -> bool:
    """Judges a scale in the same module as the narrow tensor `name`."""
    if scale.startswith(_CODES_ENDING.sub("", name) + "_"):
        return True
    # A vector is a norm's or a bias, unless it is of bytes, in which any shape can be packed.
    if len(x.shape) < 2 and x.dtype != np.uint8:
        return False
    # Masks, images and tables of indices have these types, so their names have to decide.
    is_common_type = x.dtype == np.uint8 or x.dtype.itemsize > 1
    is_bare_scale = _split(scale)[1] in ("scale", "scales")
    return bool(_WEIGHT.search(_split(name)[1])) or (is_bare_scale and not is_common_type)


def _split(name: str) -> tuple[str, str]:
    """A tensor's module, and its own name there. PyTorch joins them by "." and Flax by "/"."""
    cut = max(name.rfind("."), name.rfind("/"))
    return name[: max(cut, 0)], name[cut + 1 :]
