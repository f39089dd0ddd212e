"""Finding the quantized weights of a model that another tool wrote, and putting them together."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcast._formats.errors import outside_level
from jaxcast._formats.unscaled import parse_dtype
from jaxcast._layouts import (
    auto_round,
    awq,
    beside,
    codes,
    compressed,
    fp8,
    gpt_oss,
    gptq,
    modelopt,
)
from jaxcast._layouts.compressed import reading
from jaxcast._layouts.files import Readers, Stored, readers_of
from jaxcast._layouts.folders import Description
from jaxcast._layouts.layout import Layout, Parts, part_name
from jaxcast._layouts.settings import ROTATED, Config, Finding, findings
from jaxcast._scaled.quantized import Quantized, value_dtype

#: By the configuration's `quant_method`.
LAYOUTS: dict[str, Callable[[Config], Layout]] = {
    compressed.METHOD: reading.layout,
    "awq": awq.layout,
    "gptq": gptq.layout,
    "fp8": fp8.layout,
    "fbgemm_fp8": fp8.fbgemm_layout,
    "mxfp8": fp8.layout,
    "mxfp4": gpt_oss.layout,
    "modelopt": modelopt.layout,
    auto_round.METHOD: auto_round.layout,
}
#: Names that the same tools wrote in other releases.
_ALIASES = {
    "compressed_tensors": compressed.METHOD,
    "sparseml": compressed.METHOD,
    "intel/auto-round": auto_round.METHOD,
    "auto_round": auto_round.METHOD,
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
#: A configuration can hold anything, and reading a wrong one gives rise to any of these.
_MALFORMED = (
    AttributeError,
    ArithmeticError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    re.error,
)
_RAW = "raw=True gives every tensor as stored."
_MOST_LISTED = 8


def readers(
    tensors: dict[str, Stored], description: Description, where: Path, is_from_save: bool
) -> Readers:
    """A function that gives each weight or plain tensor. This itself reads only their headers."""
    if refusal := codes.refused_layout(tensors):
        raise ValueError(f"Cannot load {where}: {refusal} {_RAW}")
    layout, doubts = _layout(tensors, description.config, where)
    weights = layout.find(tensors) if layout else {}
    claimed = {name for parts in weights.values() for name in parts.values()}
    if stray := codes.stray_codes(tensors, claimed):
        why = "its quantization_config does not describe such a weight."
        if not description.config:
            folder = where if where.is_dir() else where.parent
            why = (
                "nothing says how it is quantized. Put the model's config.json, with its "
                f"quantization_config, in {folder}."
            )
        raise ValueError(f"Cannot load {where}: {stray}, but {why} {_RAW}")
    plain = {name: x for name, x in tensors.items() if name not in claimed}
    # What a user saved beside a weight is the user's own, whatever its name.
    foreign = () if is_from_save else plain
    if refusal := beside.refusal(foreign, weights):
        raise ValueError(f"Cannot load {where}: {refusal} {_RAW}")
    found = readers_of(plain)
    for name, names in weights.items():
        assert layout is not None
        stored = {ending: tensors[part] for ending, part in names.items()}
        if name in found or ("" in stored and "_packed" in stored):
            raise ValueError(f"{name} is stored both dense and quantized in {where}. {_RAW}")
        found[name] = functools.partial(_read, layout, name, stored, description.dtype, where)
    # Most settings are about codes, so a dense model may keep them. But its weights stay rotated.
    unknown = [it.setting for it in doubts if weights or it.refusal is ROTATED]
    unknown += [f"the tensor {name}" for name in beside.unknown(foreign, weights)]
    if unknown:
        _warn_of(unknown, where)
    return dict(sorted(found.items()))


def _warn_of(unknown: list[str], where: Path) -> None:
    more = f", and {len(unknown) - _MOST_LISTED} more" if len(unknown) > _MOST_LISTED else ""
    warnings.warn(
        f"Loading {where} without applying {', '.join(unknown[:_MOST_LISTED])}{more}. jaxcast "
        "cannot tell that the weights are right without that. Compare the model's results with "
        "its maker's before you trust them.",
        stacklevel=outside_level(),
    )


def _layout(
    tensors: dict[str, Stored], config: Any, where: Path
) -> tuple[Layout | None, list[Finding]]:
    """The layout, and the settings that are switched on and that it will not apply."""
    if not config:
        return None, []
    doubts: list[Finding] = []
    try:
        layout = LAYOUTS[_method(config)](config)
        doubts = list(findings(config, layout.settings))
        for setting, refusal in doubts:
            if refusal:
                raise ValueError(f"it has {setting}, so {refusal.why}.")
        return layout, doubts
    except _MALFORMED as error:
        # A model that was made dense again often keeps its label, or what is left of it.
        if not codes.has_matrix_of_codes(tensors):
            return None, doubts
        raise ValueError(
            f"Cannot load the quantized model in {where}: {_cause(error)} {_RAW}"
        ) from None


def _method(config: Any) -> str:
    if not isinstance(config, dict):
        raise ValueError(f"its quantization_config must be a JSON object, not {config!r}.")
    method = config.get("quant_method")
    if isinstance(method, str):
        method = _ALIASES.get(method.lower(), method.lower())
    # ModelOpt may leave the method out, or keep that of the fp8 model that it started from.
    if method in (None, "fp8") and "quant_algo" in config:
        return "modelopt"
    if method not in list(LAYOUTS):
        raise ValueError(f"its quant_method is {method!r}, and jaxcast reads {', '.join(LAYOUTS)}.")
    return str(method)


def _read(
    layout: Layout, name: str, stored: dict[str, Stored], dtype: Any, where: Path
) -> Quantized:
    try:
        parts = Parts(name, _dense_dtype(dtype), dict(stored))
        weight = layout.read(parts)
        if parts.stored:
            extra = part_name(name, next(iter(parts.stored)))
            raise ValueError(f"{extra} lies beside it, but {weight.format} has no such part.")
    except _MALFORMED as error:
        raise ValueError(f"Cannot load {name} from {where}: {_cause(error)} {_RAW}") from None
    return weight


def _dense_dtype(spelling: Any) -> np.dtype[Any]:
    if spelling in (None, "auto"):
        spelling = "bfloat16"
    try:
        return value_dtype(parse_dtype(str(spelling).removeprefix("torch.")))
    except TypeError:
        raise ValueError(
            f"the dtype in its config.json must be a float such as bfloat16, not {spelling!r}."
        ) from None


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"its quantization_config lacks {error}."
    if isinstance(error, AttributeError | re.error):
        return f"its quantization_config is malformed ({error})."
    return f"{str(error).rstrip('.')}."
