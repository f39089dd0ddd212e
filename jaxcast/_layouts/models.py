"""Finding the quantized weights of a model that another tool wrote, and putting them together."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcast._formats.unscaled import parse_dtype
from jaxcast._layouts import awq, codes, compressed, fp8, gpt_oss, gptq, modelopt
from jaxcast._layouts.compressed import reading
from jaxcast._layouts.files import Readers, Stored
from jaxcast._layouts.folders import Description
from jaxcast._layouts.layout import Config, Layout, Parts, part_name
from jaxcast._scaled.quantized import Quantized, value_dtype

#: By the configuration's `quant_method`.
LAYOUTS: dict[str, Callable[[Config], Layout]] = {
    compressed.METHOD: reading.layout,
    "awq": awq.layout,
    "gptq": gptq.layout,
    "fp8": fp8.layout,
    "fbgemm_fp8": fp8.layout,
    "mxfp8": fp8.layout,
    "mxfp4": gpt_oss.layout,
    "modelopt": modelopt.layout,
}
#: Names that the same tools wrote in other releases.
_ALIASES = {
    "compressed_tensors": compressed.METHOD,
    "sparseml": compressed.METHOD,
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
#: A configuration can hold anything, and reading a wrong one gives rise to any of these.
_MALFORMED = AttributeError, ArithmeticError, LookupError, TypeError, ValueError, re.error
_RAW = "raw=True gives every tensor as stored."


def readers(tensors: dict[str, Stored], description: Description, where: Path) -> Readers:
    """A function that reads each weight or plain tensor. This itself reads only their headers."""
    if refusal := codes.refused_layout(tensors):
        raise ValueError(f"Cannot load {where}: {refusal} {_RAW}")
    layout = _layout(tensors, description.config, where)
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
    found: Readers = {name: x.read for name, x in tensors.items() if name not in claimed}
    for name, names in weights.items():
        assert layout is not None
        stored = {ending: tensors[part] for ending, part in names.items()}
        if name in found or ("" in stored and "_packed" in stored):
            raise ValueError(f"{name} is stored both dense and quantized in {where}. {_RAW}")
        found[name] = functools.partial(_read, layout, name, stored, description.dtype, where)
    return dict(sorted(found.items()))


def _layout(tensors: dict[str, Stored], config: Any, where: Path) -> Layout | None:
    if not config:
        return None
    try:
        return LAYOUTS[_method(config)](config)
    except _MALFORMED as error:
        # A model that was made dense again often keeps its label, or what is left of it.
        if not codes.has_matrix_of_codes(tensors):
            return None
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
