"""What vLLM would misread, ignore or refuse in a file that is valid compressed-tensors.

The rules are those of vLLM 0.35, and tests/peers holds them against it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxcast._layouts.compressed.groups import Group, is_embedding
from jaxcast._layouts.layout import module_of
from jaxcast._layouts.settings import Config

#: vLLM joins each of these sets of layers into one matrix.
_FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
]
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.\w+")

#: The weights that vLLM has a scheme for, each with the activations that it then uses as told.
_LINEAR_SCHEMES = {
    "nvfp4": ("none", "nvfp4"),
    "mxfp8": ("none", "mxfp8"),
    "mxfp4": ("none", "mxfp4", "mxfp8", "fp8 by row", "fp8 in groups"),
    "fp8 with one scale": ("none", "fp8 by row", "fp8 with one scale"),
    "fp8 by row": ("none", "fp8 by row", "fp8 with one scale"),
    "fp8 in 2-D blocks": ("fp8 in groups",),
    "int8 with one scale": ("int8 by row", "int8 with one scale"),
    "int8 by row": ("none", "int8 by row", "int8 with one scale"),
    "int8 in groups": ("none",),
    "int4 by row": ("none", "int8 by row", "int8 in groups", "int4 by row", "int4 in groups"),
    "int4 in groups": (
        *("none", "int8 by row", "int8 in groups"),
        *("int4 by row", "int4 in groups", "fp8 by row"),
    ),
}
_EXPERT_SCHEMES = {
    "nvfp4": _LINEAR_SCHEMES["nvfp4"],
    "mxfp8": _LINEAR_SCHEMES["mxfp8"],
    "mxfp4": _LINEAR_SCHEMES["mxfp4"],
    "fp8 with one scale": ("fp8 with one scale",),
    "fp8 by row": ("fp8 by row",),
    "fp8 in 2-D blocks": ("fp8 in groups",),
    "int8 by row": ("none", "int8 by row"),
    "int8 in groups": ("none",),
    "int4 by row": ("none", "int8 by row"),
    "int4 in groups": ("none", "int8 by row", "fp8 by row"),
}
_EMBEDDING_SCHEMES: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("int8 by row", "int8 in groups", "int4 by row", "int4 in groups"), ("none",)
)
_STRATEGIES = {
    "tensor": "with one scale",
    "channel": "by row",
    "token": "by row",
    "group": "in groups",
    "block": "in 2-D blocks",
}


def warnings_for(tensors: Mapping[str, Any], groups: Mapping[str, Group]) -> list[str]:
    """One message for each kind of problem, with the first place that has it."""
    places: dict[str, list[str]] = {}
    for check in (_schemes, _fused_layers, _experts, _unused_scales):
        for place, problem in check(tensors, groups):
            places.setdefault(problem, []).append(place)
    return [
        f"{first}{f' (and {len(others)} more)' if others else ''}: {problem}"
        for problem, (first, *others) in places.items()
    ]


def _in_words(fields: Config | None) -> str:
    if fields is None:
        return "none"
    element = f"{'int' if fields['type'] == 'int' else 'fp'}{fields['num_bits']}"
    if "scale_dtype" in fields:
        return f"{'nv' if fields['strategy'] == 'tensor_group' else 'mx'}{element}"
    return f"{element} {_STRATEGIES[fields['strategy']]}"


def _schemes(tensors: Mapping[str, Any], groups: Mapping[str, Group]) -> Iterator[tuple[str, str]]:
    for module, group in groups.items():
        if problem := _scheme_problem(module, group):
            yield module, problem


def _scheme_problem(module: str, group: Group) -> str | None:
    layers, schemes = "weights", _LINEAR_SCHEMES
    if _EXPERT.fullmatch(module):
        layers, schemes = "experts", _EXPERT_SCHEMES
    elif is_embedding(module):
        layers, schemes = "embeddings", _EMBEDDING_SCHEMES
    weights, inputs = _in_words(group.weights), _in_words(group.inputs)
    if weights not in schemes:
        return f"vLLM has no scheme for {layers} of {weights}. It has {', '.join(schemes)}."
    if inputs not in schemes[weights]:
        choices = ", or ".join(schemes[weights])
        if group.inputs is None:
            return f"vLLM fails to load {layers} of {weights} without activations. Give {choices}."
        return (
            f"vLLM refuses or ignores activations of {inputs} beside {layers} of {weights}. "
            f"It takes {choices}."
        )
    if group.inputs is None:
        return None
    # Only the kernels for int4 weights take zero points beside activations, and only those for
    # int8 weights take zero points in the activations.
    has_int4_kernel = weights.startswith("int4") and group.inputs["type"] == "int"
    if not group.weights["symmetric"] and not (has_int4_kernel and layers == "weights"):
        return f"vLLM has no scheme for {layers} of {weights} with zero points and activations."
    if not group.inputs["symmetric"] and not weights.startswith("int8"):
        return f"vLLM has no scheme for zero points in activations beside {layers} of {weights}."
    if (
        weights == "int4 in groups"
        and inputs == "fp8 by row"
        and group.weights["group_size"] != 128
    ):
        return "vLLM takes fp8 activations beside int4 weights only if those have groups of 128."
    rows = group.weights.get("block_structure", [None])[0]
    if rows and group.inputs["group_size"] != rows:
        return f"vLLM ignores the activations' block size, and uses {rows} as the weights do."
    return None


def _fused_sets(tensors: Mapping[str, Any], groups: Mapping[str, Group]) -> list[list[str]]:
    """The sets of modules that vLLM joins, of which at least one is quantized."""
    sets = {}
    for module in groups:
        last = module.rpartition(".")[2]
        for names in _FUSED:
            if last in names:
                members = [module.removesuffix(last) + name for name in names]
                sets[members[0]] = [it for it in members if f"{it}.weight" in tensors]
    return list(sets.values())


def _fused_layers(
    tensors: Mapping[str, Any], groups: Mapping[str, Group]
) -> Iterator[tuple[str, str]]:
    def differ(values: Any) -> bool:
        return len({np.asarray(value).astype(np.float32).item() for value in values}) > 1

    for modules in _fused_sets(tensors, groups):
        place, group = ", ".join(modules), groups.get(modules[0])
        if group is None or any(groups.get(module) != group for module in modules):
            yield place, _MIXED_FORMATS
            continue
        weights = [tensors[f"{module}.weight"] for module in modules]
        if _in_words(group.weights) == "nvfp4" and differ(q.tensor_scale for q in weights):
            yield place, _OWN_TENSOR_SCALES
        # For fp8 vLLM keeps the largest input scale, which clips nothing.
        keeps_any_one = _in_words(group.inputs) in ("nvfp4", "int8 with one scale")
        if keeps_any_one and differ(tensors[f"{module}.input_scale"] for module in modules):
            yield place, _OWN_INPUT_SCALES
        rows = group.weights.get("block_structure", [1])[0]
        if any(q.shape[0] % rows for q in weights[:-1]):
            yield place, _SHORT_BLOCKS


def _experts(tensors: Mapping[str, Any], groups: Mapping[str, Group]) -> Iterator[tuple[str, str]]:
    formats_by_layer: dict[str, set[str]] = {}
    for name in tensors:
        expert = _EXPERT.fullmatch(module_of(name))
        if expert and name.endswith(".weight"):
            formats_by_layer.setdefault(expert[1], set()).add(repr(groups.get(expert[0])))
    for layer, formats in formats_by_layer.items():
        if len(formats) > 1:
            yield layer, _MIXED_FORMATS


def _unused_scales(
    tensors: Mapping[str, Any], groups: Mapping[str, Group]
) -> Iterator[tuple[str, str]]:
    for name in tensors:
        module, _, last = name.rpartition(".")
        if last not in ("input_scale", "input_global_scale") or f"{module}.weight" not in tensors:
            continue
        inputs = groups[module].inputs if module in groups else None
        if not inputs or inputs["dynamic"] is True or last != "input_scale":
            yield name, _UNUSED_SCALE


_MIXED_FORMATS = (
    "vLLM fuses these layers and reads them all in one format, so it would fail or get wrong "
    "weights. Give them the same format, or leave them all dense."
)
_OWN_TENSOR_SCALES = (
    "vLLM fuses these layers and keeps one tensor scale, so the others' weights would be wrong. "
    "Quantize them with the same tensor_scale, the largest of theirs."
)
_OWN_INPUT_SCALES = (
    "vLLM fuses these layers and keeps one input_scale, which may clip their inputs. Give them "
    "the same one, the largest of theirs."
)
_SHORT_BLOCKS = (
    "vLLM fuses these layers, and fails unless its blocks divide their rows. Choose a scale for "
    "each row."
)
_UNUSED_SCALE = (
    "the config announces no such static scale, so Transformers ignores it and vLLM refuses it. "
    "Pass the activations that it belongs to, or leave it out."
)
