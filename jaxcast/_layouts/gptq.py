"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts.layout import (
    FLOAT_SCALES,
    Layout,
    Parts,
    check_order,
    group_size_in,
    module_of,
)
from jaxcast._layouts.packing import unpack_words
from jaxcast._layouts.settings import (
    COMMON,
    PER_MODULE,
    Config,
    Refused,
    Table,
    applied,
    for_module,
)
from jaxcast._layouts.unread import unpacked
from jaxcast._scaled.quantized import Quantized

#: AWQ has these too.
INTEGER_SETTINGS: Table = {
    **COMMON,
    **PER_MODULE,
    **applied("bits group_size desc_act sym format checkpoint_format"),
    # AutoRound gives the layers that it leaves dense a float type.
    "data_type": Refused(
        "its codes are not plain integers",
        unless=r"(opt_)?(rtn_)?int(_a?sym)?|b?float(16|32)?|fp|bf16",
    ),
}
_SETTINGS = INTEGER_SETTINGS | applied("is_marlin_format")


def layout(config: Config) -> Layout:
    version = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if config.get("is_marlin_format"):
        version = "marlin"
    if version not in ("gptq", "gptq_v2"):
        raise ValueError(
            f"it has GPTQ's checkpoint_format {version!r}, and jaxcast reads 'gptq' and 'gptq_v2'."
        )
    read = functools.partial(_read, config=config | {"checkpoint_format": version})
    return Layout((".qweight",), (".scales",), (".qzeros", ".g_idx"), read, _SETTINGS)


def _read(parts: Parts, config: Config) -> Quantized:
    settings = for_module(config, module_of(parts.name))
    bits, group_size = settings["bits"], group_size_in(settings)
    if type(bits) is not int or bits not in (2, 4, 8):
        raise ValueError(f"a Quantized cannot hold GPTQ with {bits!r} bits, only 2, 4 or 8.")
    scale = np.ascontiguousarray(parts.take(".scales", *FLOAT_SCALES).T)
    format = ScaledFormat(f"uint{bits}", group_size, scale=scale.dtype, zero_point=True)
    words = parts.take_unread(".qweight", "int32").mT
    groups = parts.take(".g_idx") if ".g_idx" in parts.stored else None
    check_order(groups, group_size, is_said_reordered=bool(settings.get("desc_act")))
    data = unpacked(words, f"uint{bits}", bits, None if groups is None else len(groups))
    zero = _zero_points(parts.take(".qzeros", "int32"), len(scale), settings)
    zero = np.ascontiguousarray(zero.T).view(f"uint{bits}")
    return parts.quantized(format, data, scale, zero_point=zero)


def _subtracts_from_words(settings: Config) -> bool:
    """GPTQModel and AutoRound take the ones from a whole word at once."""
    is_auto_round = settings.get("provider") == "auto-round"
    return is_auto_round or "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))


def _zero_points(words: NDArray[np.int32], outputs: int, settings: Config) -> NDArray[np.uint8]:
    """The first version of the format stores each zero point less one."""
    bits, version = settings["bits"], settings["checkpoint_format"]
    largest, middle = 2**bits - 1, 2 ** (bits - 1)
    if version == "gptq_v2":
        zero = unpack_words(words, bits, outputs)
    elif _subtracts_from_words(settings):
        # A zero point of 0 borrows from its neighbour.
        ones = np.uint32(0xFFFFFFFF // largest)
        zero = unpack_words(words.view(np.uint32) + ones, bits, outputs)
    else:
        zero = (unpack_words(words, bits, outputs) + 1) & largest
    # Symmetric zero points are known, so they show a file that has the other version's label.
    mislabelled = middle - 1 if version == "gptq_v2" else middle + 1
    if settings.get("sym") and zero.size and (zero == mislabelled).all():
        raise ValueError(
            f"its zero points are {mislabelled} where symmetric ones are {middle}, so its "
            f"checkpoint_format is not {version!r}. Correct that in its configuration."
        )
    return zero
