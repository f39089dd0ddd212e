"""Saving and loading arrays and `Quantized` values, as safetensors.

This needs the extra: `pip install 'jaxcast[checkpoint]'`.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from jaxcast._formats.errors import outside_level
from jaxcast._formats.modes import check_name
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts import compressed, files, gathering, loading, own, placing, scalars, trees
from jaxcast._layouts.compressed import groups, vllm, writing

__all__ = ["load", "quantization_config", "save"]


def save(
    path: str | os.PathLike[str],
    tensors: Any,
    /,
    *,
    layout: Literal["jaxcast", "compressed-tensors"] = "jaxcast",
    activations: str | ScaledFormat | None = None,
) -> None:
    """Writes one safetensors file, whole or not at all, with narrow elements packed.

    If any array is split among processes, every process must make this call, and process 0 writes.

    Args:
        path: The file to write. Its folder must exist.
        tensors: Arrays and `Quantized` values by name, or any pytree of them, such as a model.
            A leaf's name is its key path, joined by dots. PRNG keys, Python numbers and strings
            are saved too. Functions are not: `load` takes those from its `like`.
        layout: "jaxcast" gives back every dtype and format bit for bit. "compressed-tensors" is
            what Transformers and vLLM read: it takes quantized `<module>.weight` matrices as
            [out, in], and their entry for config.json is `quantization_config(tensors)`. With it,
            `save` warns of what vLLM would misread, ignore or refuse.
        activations: For "compressed-tensors", the scaled format in which a server should round the
            inputs of the quantized layers. If it has one scale for the whole array, or a tensor
            scale, `tensors` must hold that multiplier as `<module>.input_scale`.

    Returns:
        None.

    >>> w = jaxcast.quantize(jnp.ones((8, 64)), "mxfp4")
    >>> jaxcast.checkpoint.save("model.safetensors", {"w": w, "step": jnp.array(7)})
    >>> jaxcast.checkpoint.load("model.safetensors")["w"]
    Quantized(mxfp4, shape=(8, 64), axis=-1, dtype=float32, 4.25 bits per value)
    """
    check_name("layout", layout, ("jaxcast", compressed.METHOD))
    if layout == "jaxcast" and activations is not None:
        raise ValueError(f"activations is for servers, so it needs layout={compressed.METHOD!r}.")
    tensors, in_python = trees.to_save(tensors)
    extra = scalars.metadata(in_python)

    def write_own(on_host: Iterator[tuple[str, Any]]) -> None:
        arrays, metadata = own.encode(on_host, tensors)
        files.write(Path(path), arrays, metadata | extra)

    if layout == "jaxcast":
        return gathering.write_from_host(tensors, write_own)
    by_module = groups.groups_of(tensors, activations)
    inputs = writing.static_inputs(tensors, by_module, activations)

    def write_for_servers(on_host: Iterator[tuple[str, Any]]) -> None:
        arrays = writing.encode(on_host, by_module, inputs)
        for message in vllm.warnings_for(tensors, by_module):
            warnings.warn(message, stacklevel=outside_level())
        config = json.dumps(groups.quantization_config(by_module))
        files.write(Path(path), arrays, {"format": "pt", compressed.CONFIG_KEY: config} | extra)

    gathering.write_from_host(tensors, write_for_servers)


def quantization_config(
    tensors: Any, /, *, activations: str | ScaledFormat | None = None
) -> dict[str, Any]:
    """Describes a file of the layout "compressed-tensors" to Transformers and vLLM.

    Args:
        tensors: What you pass to `save`.
        activations: What you pass to `save`.

    Returns:
        The entry "quantization_config" of the model's config.json.

    >>> w = jaxcast.quantize(jnp.ones((8, 64)), "nvfp4")
    >>> jaxcast.checkpoint.quantization_config({"head.weight": w})["format"]
    'nvfp4-pack-quantized'
    """
    tensors, _ = trees.to_save(tensors)
    by_module = groups.groups_of(tensors, activations)
    # A server would run with unset scales if the config announced ones that are not there.
    writing.static_inputs(tensors, by_module, activations)
    return groups.quantization_config(by_module)


def load(
    path: str | os.PathLike[str],
    /,
    *,
    like: Any = None,
    sharding: Callable[[str, tuple[int, ...]], Any] | None = None,
    raw: bool = False,
) -> Any:
    """Reads a checkpoint, and puts each quantized weight together as one `Quantized`.

    It knows both layouts of `save`, AWQ, GPTQ, AutoRound, the fp8 layouts, DeepSeek-V4, gpt-oss and
    ModelOpt. Codes that it cannot put together with their scale are an error. So is a setting or a
    tensor that changes what they mean and that it cannot apply. It warns of those it does not know.

    Args:
        path: A safetensors file, or a model's folder with its shards and config.json.
        like: A pytree with the structure that the result should have: the dense model, say, or
            its `eval_shape`. Names and shapes must match. Dtypes and formats are the checkpoint's.
        sharding: A function of a tensor's name and dense shape, which returns a `Sharding`, a
            device, or None for the host. Each tensor goes there before the next is read. In a
            run of several processes, each reads only the share of its own devices.
        raw: Whether to return every tensor as it is stored, packed codes and scales apart.

    Returns:
        Arrays and `Quantized` values, by name or in the structure of `like`. A quantized weight
        has its dense name and shape. The arrays are NumPy's, inside a `Quantized` too, unless
        `sharding` places them.

    >>> jaxcast.checkpoint.save("ids.safetensors", {"ids": jnp.arange(3, dtype="uint8")})
    >>> jaxcast.checkpoint.load("ids.safetensors")
    {'ids': array([0, 1, 2], dtype=uint8)}
    >>> jaxcast.checkpoint.load("ids.safetensors", sharding=lambda name, shape: jax.devices()[0])
    {'ids': Array([0, 1, 2], dtype=uint8)}
    """
    if sharding is not None and not callable(sharding):
        raise TypeError(
            f"sharding must be a function of a name and a shape, not a {type(sharding).__name__}. "
            "To put every tensor in one place, pass lambda name, shape: that_place."
        )
    if not isinstance(raw, bool):
        raise TypeError(f"raw must be True or False, not {raw!r}.")
    readers = loading.raw_readers(Path(path)) if raw else loading.readers(Path(path))
    shown = files.progress(readers.items(), "Loading")
    if like is None:
        return {name: placing.placed(name, read(), sharding) for name, read in shown}
    template = trees.Template(like)
    template.check_names(readers)
    values, misfits = {}, []
    for name, read in shown:
        value = read()
        if misfit := template.misfit(name, value):
            misfits.append(misfit)
        if not misfits:
            values[name] = placing.placed(name, value, sharding)
    trees.refuse(of_another_shape=misfits)
    return template.filled(values)
