"""The quantization_config of compressed-tensors: a group for each format, and the modules in it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxcast._formats.formats import FORMATS
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import ScaledFormat, name_of
from jaxcast._layouts.compressed import METHOD
from jaxcast._layouts.layout import E4M3, FLOAT_SCALES, module_of
from jaxcast._layouts.settings import Config
from jaxcast._scaled.quantized import Quantized


class _Named(NamedTuple):
    """The layout's words for one of our named formats."""

    kind: str
    strategy: str
    scale_dtype: str


_NAMED = {
    "mxfp4": _Named("mxfp4-pack-quantized", "group", "torch.uint8"),
    "mxfp8_e4m3": _Named("mxfp8-quantized", "group", "torch.uint8"),
    "nvfp4": _Named("nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn"),
}
_EMBEDDING = re.compile(r"(^|\.)(embed(_tokens|_in|_positions)?|\w*embeddings?|wte|wpe)$")


class Group(NamedTuple):
    """How a module is quantized, in the layout's words."""

    kind: str  # which the layout calls its "format"
    weights: Config
    inputs: Config | None


def is_embedding(module: str) -> bool:
    """Tensors are not labelled with their module's class, so the usual names have to tell."""
    return bool(_EMBEDDING.search(module))


def groups_of(tensors: Mapping[str, Any], activations: Any) -> dict[str, Group]:
    """The group of each quantized module."""
    inputs = None if activations is None else _inputs(activations)
    groups = {}
    for name, value in tensors.items():
        if isinstance(value, Quantized):
            # The inputs of an embedding are indices, which must not be rounded.
            module = module_of(name)
            groups[module] = _group(name, value, None if is_embedding(module) else inputs)
    if inputs and not any(group.inputs for group in groups.values()):
        raise ValueError(
            "activations applies to the inputs of quantized linear layers, and there are none. "
            "Quantize their weights first."
        )
    return groups


def quantization_config(groups: Mapping[str, Group]) -> Config:
    entries: dict[str, Config] = {}
    for module, group in groups.items():
        entry = {"targets": [], "format": group.kind, "weights": group.weights}
        if group.inputs:
            entry["input_activations"] = dict(group.inputs)
        entries.setdefault(repr(group), entry)["targets"].append(module)
    kinds = {group.kind for group in groups.values()} or {"dense"}
    return {
        "quant_method": METHOD,
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": entry for i, entry in enumerate(entries.values())},
        "ignore": [],
    }


def _numbers(format: ScaledFormat) -> Config | None:
    """The fields that weights and inputs share, or None if the layout has no such numbers."""
    element, name = format.element, name_of(format)
    is_signed_integer = element in ("int4", "int8")
    # The layout has only signed integers. A zero point can make up for the shift to them.
    is_integer = is_signed_integer or (element in ("uint4", "uint8") and format.zero_point)
    is_plain = format.scale in FLOAT_SCALES and (is_integer or element == E4M3)
    if not is_plain and name not in _NAMED:
        return None
    numbers: Config = {
        "num_bits": FORMATS[str(element)].bits,
        "type": "int" if is_integer else "float",
        "symmetric": not format.zero_point,
    }
    if name in _NAMED:
        _, strategy, scale_dtype = _NAMED[str(name)]
        numbers |= {"strategy": strategy, "group_size": format.block, "scale_dtype": scale_dtype}
    return numbers


def _group(name: str, q: Quantized, inputs: Config | None) -> Group:
    def refusal(why: str) -> ValueError:
        return ValueError(
            f"The layout {METHOD} cannot hold {name!r}: {why}. The layout jaxcast can."
        )

    format = parse_scaled(q.format)
    block, numbers = format.block, _numbers(format)
    if not name.endswith(".weight") or q.ndim != 2:
        raise refusal("a quantized tensor must be a matrix named <module>.weight")
    if q.axis != -1:
        raise refusal("blocks must run along the last axis of [out, in]; perhaps you need its .mT")
    if getattr(q.tensor_scale, "ndim", 0) or (block is None and q.scale.ndim):
        raise refusal("it is a batch of arrays, each with a scale of its own")
    if numbers is None:
        raise refusal(f"it has no scheme for {name_of(format)}")
    blocks: Config
    if block is None:
        blocks = {"strategy": "tensor"}
    elif block == -1:
        blocks = {"strategy": "channel"}
    elif isinstance(block, tuple) and len(block) == 2 and min(block) > 0:
        blocks = {"strategy": "block", "block_structure": list(block)}
    elif isinstance(block, int) and q.shape[1] % block == 0:
        blocks = {"strategy": "group", "group_size": block}
    else:
        raise refusal(f"blocks of {block} do not divide its shape {q.shape}")
    if inputs and q.shape[1] % inputs.get("group_size", 1):
        raise ValueError(
            f"Blocks of {inputs['group_size']} activations do not divide the {q.shape[1]} inputs "
            f"of {name!r}. Choose other blocks, or leave that weight dense."
        )
    weights = blocks | numbers | {"dynamic": False}
    return Group(_kind(q.format, weights, inputs), weights, inputs)


def _kind(format: Any, weights: Config, inputs: Config | None) -> str:
    if format in _NAMED:
        return _NAMED[format].kind
    if weights["type"] == "float":
        return "float-quantized"
    return "int-quantized" if inputs and weights["num_bits"] == 8 else "pack-quantized"


def _inputs(activations: Any) -> Config:
    format = parse_scaled(activations)
    block, numbers = format.block, _numbers(format)
    if isinstance(block, tuple) and set(block[:-1]) == {1}:
        block = block[-1]
    if numbers is None or isinstance(block, tuple):
        raise ValueError(
            f"The layout {METHOD} has no scheme for activations in {name_of(format)}. It takes "
            f"{', '.join(_NAMED)}, and int8, int4 or {E4M3} with a float scale for the whole "
            "array, for each row, or for each block of a row."
        )
    if block is None:
        return {"strategy": "tensor", "dynamic": False} | numbers
    if block == -1:
        return {"strategy": "token", "dynamic": True} | numbers
    # "local" finds the blocks' scales at run time, under a tensor scale that is stored.
    dynamic = "local" if format.tensor_scale else True
    return {"strategy": "group", "group_size": block, "dynamic": dynamic} | numbers
