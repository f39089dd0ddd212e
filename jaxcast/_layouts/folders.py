"""A model's folder, as Hugging Face lays it out: its shards, and the files that describe it."""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from jaxcast._layouts.documents import read_json

#: Some tools keep their settings in a file of their own, which config.json may not repeat. Each has
#: its quant_method, and then any other that its models may keep in config.json.
_SIDE_FILES = {
    "hf_quant_config.json": ("modelopt", "fp8"),
    "quantize_config.json": ("gptq",),
    "quant_config.json": ("awq",),
    "quantization_config.json": ("auto-round", "intel/auto-round"),
}
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors$")


class Description(NamedTuple):
    """What a checkpoint says of itself. Either field may be None, or any value of JSON."""

    config: Any  # its quantization_config
    dtype: Any


def describe(folder: Path) -> Description:
    model = _present(read_json(folder / "config.json"))
    if isinstance(model.get("text_config"), dict):
        model = _present(model["text_config"]) | model
    config = model.get("quantization_config") or model.get("compression_config") or {}
    if isinstance(config, dict):
        config = _with_side_file(_flattened(config), folder)
    return Description(config or None, model.get("dtype") or model.get("torch_dtype"))


def _present(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Some releases of ModelOpt put their settings one level down."""
    inner = config.get("quantization")
    return _present(config) | (_present(inner) if isinstance(inner, dict) else {})


def _with_side_file(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    for name, methods in _SIDE_FILES.items():
        if "quant_method" not in config or config["quant_method"] in methods:
            side = _flattened(read_json(folder / name))
            if side:
                return {"quant_method": methods[0]} | side | config
    return config


def shards(folder: Path) -> dict[Path, list[str]]:
    """A model's files, each with the tensors that its index promises there."""
    # These two come first in Transformers too. Mistral's folders hold a second copy beside them.
    if os.path.lexists(folder / "model.safetensors"):
        return {folder / "model.safetensors": []}
    if os.path.lexists(folder / "model.safetensors.index.json"):
        return _indexed(folder / "model.safetensors.index.json")
    # A copy made on macOS has a hidden "._" file beside each real one.
    found = sorted(folder.glob("[!.]*.safetensors.index.json"))
    found = found or sorted(folder.glob("[!.]*.safetensors"))
    if not found:
        raise FileNotFoundError(f"{folder} holds no .safetensors file, and no index of them.")
    if len(found) > 1 or _ONE_OF_SEVERAL.search(found[0].name):
        raise ValueError(
            f"{folder} holds {', '.join(path.name for path in found)}, but no one index of a "
            "model. Add its model.safetensors.index.json, or load one file."
        )
    return _indexed(found[0]) if found[0].suffix == ".json" else {found[0]: []}


def _indexed(index: Path) -> dict[Path, list[str]]:
    places = read_json(index).get("weight_map")
    is_map = isinstance(places, dict) and all(isinstance(file, str) for file in places.values())
    if not (places and is_map):
        raise ValueError(f"{index} needs a weight_map from each tensor's name to its file's.")
    names_by_file: dict[str, list[str]] = {}
    for name, file in places.items():
        names_by_file.setdefault(file, []).append(name)
    promised: dict[Path, list[str]] = {}
    for file, names in sorted(names_by_file.items()):
        # This judges the name alone, since Hugging Face's cache is made of symbolic links.
        if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise ValueError(f"{index} names {file!r}, which lies outside the model's folder.")
        path = index.parent / file
        if not path.is_file():
            raise FileNotFoundError(f"The shard {path} is missing, though {index.name} names it.")
        promised.setdefault(path, []).extend(names)
    return promised
