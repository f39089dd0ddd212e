"""Saving and loading arrays and `Quantized` values, as safetensors.

This needs the extra: `pip install 'jaxcast[checkpoint]'`.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from jaxcast._formats.formats import is_supported
from jaxcast._formats.modes import check_name
from jaxcast._layouts import compressed, files, models, own
from jaxcast._scaled.quantized import Quantized

__all__ = ["load", "quantization_config", "save"]

_CONFIG = "quantization_config"


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    /,
    *,
    layout: Literal["jaxcast", "compressed-tensors"] = "jaxcast",
) -> None:
    """Writes one safetensors file, whole or not at all, with 4-bit and 2-bit elements packed.

    Args:
        tensors: Arrays and `Quantized` values, by name.
        layout: "jaxcast" gives back every dtype and format bit for bit. "compressed-tensors" is
            what Transformers and vLLM read: it takes quantized `<module>.weight` matrices as
            [out, in], and their entry for config.json is `quantization_config(tensors)`.

    >>> w = jaxcast.quantize(jnp.ones((8, 64)), "mxfp4")
    >>> jaxcast.checkpoint.save("model.safetensors", {"w": w, "step": jnp.array(7)})
    >>> jaxcast.checkpoint.load("model.safetensors")["w"]
    Quantized(mxfp4, shape=(8, 64), axis=-1, dtype=float32, 4.25 bits per value)
    """
    check_name("layout", layout, ("jaxcast", compressed.METHOD))
    tensors = _checked(tensors)
    on_host = ((name, _on_host(x)) for name, x in files.progress(tensors.items(), "Saving"))
    if layout == "jaxcast":
        arrays, metadata = own.encode(on_host, tensors)
    else:
        metadata = {"format": "pt", _CONFIG: json.dumps(compressed.config(tensors))}
        arrays = compressed.encode(on_host)
    files.write(Path(path), arrays, metadata)


def quantization_config(tensors: Mapping[str, Any], /) -> dict[str, Any]:
    """The entry "quantization_config" of config.json, for the layout "compressed-tensors".

    >>> w = jaxcast.quantize(jnp.ones((8, 64)), "nvfp4")
    >>> jaxcast.checkpoint.quantization_config({"head.weight": w})["format"]
    'nvfp4-pack-quantized'
    """
    return compressed.config(_checked(tensors))


def load(path: str | os.PathLike[str], /) -> dict[str, Any]:
    """Reads a safetensors file, or a model's folder with its shards and config.json.

    It knows both layouts of `save`, DeepSeek's fp8, gpt-oss's MXFP4 and ModelOpt's NVFP4. Each
    quantized weight becomes one `Quantized`, under its dense name and in its dense shape. All else
    comes back as stored. Every array is NumPy's, on the host.

    >>> jaxcast.checkpoint.save("ids.safetensors", {"ids": jnp.arange(3, dtype="uint8")})
    >>> jaxcast.checkpoint.load("ids.safetensors")
    {'ids': array([0, 1, 2], dtype=uint8)}
    """
    path = Path(path)
    scheme, dtype = models.configuration(path) if path.is_dir() else (None, None)
    shards = files.shards(path) if path.is_dir() else {path: []}
    tensors: dict[str, Any] = {}
    is_foreign = False
    for shard, promised in files.progress(shards.items(), "Loading", "file"):
        found: dict[str, Any]
        found, metadata = files.read(shard)
        if own.KEY in metadata:
            found = own.decode(found, metadata[own.KEY], shard)
        elif _CONFIG in metadata:
            scheme = scheme or files.parse_json(metadata[_CONFIG], f"The metadata of {shard}")
        is_foreign |= own.KEY not in metadata
        for name in set(promised) - found.keys():
            raise ValueError(f"{shard} lacks {name}, which the model's index puts there.")
        for name in found.keys() & tensors.keys():
            raise ValueError(f"{name} is in {shard}, and in another shard too.")
        tensors |= found
        del found  # so that each packed tensor is freed once it is unpacked
    if is_foreign and not scheme and (sign := models.telltale(tensors)):
        folder = path if path.is_dir() else path.parent
        scheme, dtype = models.configuration(folder)
        if not scheme:
            raise ValueError(
                f"{sign} in {path} is quantized, but nothing says how. Put the model's "
                f"config.json, with its {_CONFIG}, in {folder}."
            )
    if is_foreign and scheme:
        models.assemble(tensors, scheme, dtype, path)
    return tensors


def _checked(tensors: Any) -> dict[str, Any]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays, not be a {type(tensors).__name__}.")
    checked = {}
    for name, x in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"A tensor's name must be a string, not {name!r}.")
        if isinstance(x, np.ndarray) and not x.dtype.isnative:
            x = x.astype(x.dtype.newbyteorder("="))
        is_array = isinstance(x, jax.Array | np.ndarray | np.generic) and is_supported(x.dtype)
        if not (isinstance(x, Quantized) or (is_array and not isinstance(x, np.ma.MaskedArray))):
            raise TypeError(
                f"{name!r} is a {type(x).__name__}, not a Quantized or an array of numbers. "
                "Flatten a pytree into names first, and save a PRNG key as its key_data."
            )
        # A tree.map may have changed a Quantized's arrays since they were last checked.
        checked[name] = dataclasses.replace(x) if isinstance(x, Quantized) else x
    return checked


def _on_host(x: Any) -> Any:
    return jax.tree.map(np.asarray, x)
