"""Putting a model's quantized weights together, by the layout that its configuration names."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcast._cast.operands import parse_dtype
from jaxcast._layouts import compressed, foreign
from jaxcast._layouts.files import progress, read_json
from jaxcast._layouts.foreign import Layout, Parts

#: By `quant_method`.
LAYOUTS: dict[str, Callable[[dict[str, Any]], Layout]] = {
    compressed.METHOD: compressed.layout,
    "fp8": foreign.deepseek,
    "mxfp4": foreign.gpt_oss,
    "modelopt": foreign.modelopt,
}
#: What a configuration that is not as its layout says gives rise to.
_MALFORMED = AttributeError, IndexError, KeyError, TypeError, ValueError, re.error


def telltale(tensors: dict[str, Any]) -> str | None:
    """The name of a tensor that means nothing without the scales beside it, if there is one."""
    for name, x in tensors.items():
        stem = name.removesuffix("_packed").removesuffix("_blocks")
        is_scaled = any(stem + end in tensors for end in ("_scale", "_scale_inv", "_scales"))
        is_narrow = isinstance(x, np.ndarray) and (x.itemsize == 1 or x.dtype == np.int32)
        if is_narrow and (
            name.endswith(".qweight")
            or (is_scaled and name.endswith(("weight", "_packed", "_blocks")))
        ):
            return name
    return None


def configuration(folder: Path) -> tuple[Any, Any]:
    """A model's quantization_config and its dtype. Either may be None."""
    config = read_json(folder / "config.json")
    text = config.get("text_config")
    config = (text if isinstance(text, dict) else {}) | {k: v for k, v in config.items() if v}
    scheme = config.get("quantization_config") or config.get("compression_config")
    scheme = scheme or read_json(folder / "hf_quant_config.json").get("quantization")
    return scheme, config.get("dtype") or config.get("torch_dtype")


def _cause(error: Exception) -> str:
    return f"its configuration lacks {error}." if isinstance(error, KeyError) else str(error)


def assemble(tensors: dict[str, Any], scheme: Any, dtype: Any, where: Path) -> None:
    """Replaces the parts of each quantized weight by one `Quantized`."""
    try:
        method = scheme.get("quant_method") or ("modelopt" if "quant_algo" in scheme else None)
        if method not in LAYOUTS:
            raise ValueError(
                f"its quant_method is {method!r}, and jaxcast reads {', '.join(LAYOUTS)}."
            )
        layout, dtype = LAYOUTS[method](scheme), parse_dtype(dtype or "bfloat16")
    except _MALFORMED as error:
        raise ValueError(f"Cannot load the quantized model in {where}: {_cause(error)}") from None
    stems = {
        name.removesuffix(end) for name in tensors for end in layout.suffixes if name.endswith(end)
    }
    # Activations and caches have scales too.
    weights = {stem for stem in stems if stem.endswith(("weight", "_proj"))}
    if layout.suffixes:  # one whose scales were lost must not pass for a plain tensor
        narrow = (name for name, x in tensors.items() if x.dtype.itemsize == 1)
        weights.update(name for name in narrow if name.endswith(".weight"))
    for name in progress(sorted(weights), "Unpacking"):
        try:
            parts = Parts(tensors, name, dtype)
            weight = layout.read(parts)
            if parts.has(""):
                raise ValueError("it is stored both dense and quantized.")
            tensors[name] = weight
        except _MALFORMED as error:
            raise ValueError(f"Cannot load {name} from {where}: {_cause(error)}") from None
