"""The layout "compressed-tensors", which Transformers and vLLM read."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcast._formats.formats import FORMATS
from jaxcast._layouts.files import DTYPES, Arrays
from jaxcast._layouts.foreign import E4M3, E8M0, FP4, Layout, Parts
from jaxcast._layouts.packing import pack, unpack
from jaxcast._scaled.formats import NAMED, ScaledFormat, name_of, scaled_format
from jaxcast._scaled.quantized import Quantized

METHOD = "compressed-tensors"

#: The layout's name for each of our named formats, with its strategy and its name for the scale.
_NAMED = {
    "mxfp4": ("mxfp4-pack-quantized", "group", "torch.uint8"),
    "mxfp8_e4m3": ("mxfp8-quantized", "group", "torch.uint8"),
    "nvfp4": ("nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn"),
}
_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized")
_FLOAT_SCALES = ("float32", "bfloat16", "float16")


def _scheme(name: str, q: Quantized) -> dict[str, Any]:
    """The config group that describes a weight, without its targets."""

    def refuse(why: str) -> ValueError:
        return ValueError(
            f"The layout {METHOD} cannot hold {name!r}: {why}. The layout jaxcast can."
        )

    format = scaled_format(q.format, stored=True)
    element, block = FORMATS[str(format.element)], format.block
    if not name.endswith(".weight") or q.ndim != 2:
        raise refuse("a quantized tensor must be a matrix named <module>.weight")
    if q.axis != -1:
        raise refuse("blocks must run along the last axis of [out, in]; perhaps you need its .mT")
    if getattr(q.tensor_scale, "ndim", 0) or (block is None and q.scale.ndim):
        raise refuse("it is a batch of arrays, each with a scale of its own")
    weights: dict[str, Any] = {"num_bits": element.bits, "symmetric": not format.zero_point}
    if block is None or block == -1:
        weights["strategy"] = "channel" if block else "tensor"
    elif isinstance(block, tuple) and min(block) > 0:
        weights |= {"strategy": "block", "block_structure": list(block)}
    elif isinstance(block, int) and q.shape[1] % block == 0:
        weights |= {"strategy": "group", "group_size": block}
    else:
        raise refuse(f"blocks of {block} do not divide its shape {q.shape}")

    is_integer = re.fullmatch(r"u?int[48]", element.name) and (element.signed or format.zero_point)
    if q.format in _NAMED:
        kind, weights["strategy"], weights["scale_dtype"] = _NAMED[str(q.format)]
    elif format.scale in _FLOAT_SCALES and (is_integer or element.name == E4M3):
        kind = "pack-quantized" if is_integer else "float-quantized"
    else:
        raise refuse(f"it has no scheme for {name_of(format)}")
    weights |= {"type": "int" if is_integer else "float", "dynamic": False}
    return {"format": kind, "weights": weights}


def config(tensors: Mapping[str, Any]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for name, value in tensors.items():
        if isinstance(value, Quantized):
            scheme = _scheme(name, value)
            group = groups.setdefault(repr(scheme), {"targets": [], **scheme})
            group["targets"].append(name.removesuffix(".weight"))
    kinds = {group["format"] for group in groups.values()} or {"dense"}
    return {
        "quant_method": METHOD,
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
        "ignore": [],
    }


def _to_words(x: NDArray[Any]) -> NDArray[Any]:
    """Integers, counted from their type's minimum, in rows of int32 words."""
    format = FORMATS[x.dtype.name]
    codes = x.view(np.uint8) ^ (format.signed << (format.bits - 1))
    return pack(codes, format.bits, unit=4).view(np.int32)


def _from_words(words: NDArray[Any], bits: int, length: int) -> NDArray[Any]:
    if words.shape[-1:] != (-(-length * bits // 32),):
        raise ValueError(
            f"words of shape {words.shape} do not hold rows of {length} {bits}-bit values."
        )
    return (unpack(words, bits)[..., :length] ^ (1 << (bits - 1))).view(f"int{bits}")


def _encode_weight(name: str, q: Quantized) -> Arrays:
    """By the suffix of each tensor's name."""
    scheme = _scheme(name, q)
    data, scale = np.asarray(q.data), np.atleast_1d(q.scale)
    arrays = {"_scale": scale.view(np.uint8) if scale.dtype == E8M0 else scale}
    if scheme["format"] == "pack-quantized":
        arrays |= {"_packed": _to_words(data), "_shape": np.array(q.shape, np.int64)}
    else:
        arrays |= {"_packed": pack(data, 4)} if data.dtype == FP4 else {"": data}
    if q.tensor_scale is not None:
        with np.errstate(all="ignore"):
            arrays["_global_scale"] = 1 / np.reshape(q.tensor_scale, 1)
        if not np.finfo(np.float32).tiny <= abs(arrays["_global_scale"][0]) < np.inf:
            raise ValueError(
                f"The layout {METHOD} cannot hold the reciprocal of {name!r}'s tensor scale."
            )
    if q.zero_point is not None:
        zero, element = np.atleast_1d(q.zero_point), FORMATS[data.dtype.name]
        if scheme["weights"]["strategy"] in ("group", "channel"):
            arrays["_zero_point"] = _to_words(zero.T).T
        else:
            arrays["_zero_point"] = (
                zero.astype(int) - element.min - 2 ** (element.bits - 1)
            ).astype(np.int8)
    return arrays


def encode(tensors: Iterable[tuple[str, Any]]) -> Arrays:
    arrays: Arrays = {}
    for name, value in tensors:
        is_quantized = isinstance(value, Quantized)
        for suffix, x in (_encode_weight(name, value) if is_quantized else {"": value}).items():
            if x.dtype.name not in DTYPES.values():
                raise ValueError(
                    f"{METHOD} cannot hold {name!r}, of {x.dtype}. The layout jaxcast can."
                )
            if name + suffix in arrays or name == "__metadata__":
                raise ValueError(
                    f"{METHOD} needs the name {name + suffix!r} twice. Rename that tensor."
                )
            arrays[name + suffix] = x
    return arrays


def _names(target: str, module: str) -> bool:
    return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module


def layout(config: dict[str, Any]) -> Layout:
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("its weights are stored sparse.")
    if config.get("transform_config"):
        raise ValueError("its weights are transformed, by rotations that a Quantized cannot hold.")
    groups = [group for group in config["config_groups"].values() if group.get("weights")]

    def read(parts: Parts) -> Quantized:
        module = parts.name.removesuffix(".weight")
        # A name comes before a pattern, and that before a class, which only the model could judge.
        found = [group for group in groups if module in group["targets"]]
        found = found or [g for g in groups if any(_names(it, module) for it in g["targets"])]
        found = found or [g for g in groups if any(it.isidentifier() for it in g["targets"])]
        results, problems = [], ["no group of the quantization_config targets it."]
        own = {key: x for key, x in parts.arrays.items() if key.startswith(parts.name)}
        for group in found:
            attempt = parts._replace(arrays=dict(own))
            try:
                kind = group.get("format") or config["format"]
                results.append((_decode_weight(attempt, kind, group["weights"]), attempt.arrays))
            except (TypeError, ValueError) as error:
                problems.append(str(error))
        if len({q.format for q, _ in results}) != 1:
            raise ValueError(
                "several groups of the quantization_config fit it." if results else problems[-1]
            )
        for key in own.keys() - results[0][1].keys():
            del parts.arrays[key]
        return results[0][0]

    is_dense = config.get("format") == "dense" or config.get("quantization_status") == "frozen"
    return Layout(() if is_dense else ("_scale", "_packed"), read)


def _decode_weight(parts: Parts, kind: str, weights: dict[str, Any]) -> Quantized:
    if parts.has("_g_idx") or weights.get("actorder") in ("group", "dynamic", True):
        raise ValueError("its groups are reordered (actorder), which a Quantized cannot hold.")
    bits, strategy = weights["num_bits"], weights["strategy"]
    if not isinstance(bits, int):
        raise ValueError(f"its num_bits must be a whole number, not {bits!r}.")
    sizes = {"tensor": None, "channel": -1, "block": weights.get("block_structure")}
    block = sizes[strategy] if strategy in sizes else weights["group_size"]
    named = next((name for name, row in _NAMED.items() if row[0] == kind), None)
    if named:
        format = dataclasses.replace(NAMED[named], block=block)
        scale = parts.take("_scale", *{format.scale, "uint8" if format.scale == E8M0 else E4M3})
        arrays = [
            parts.fp4("_packed") if format.element == FP4 else parts.take("", E4M3),
            scale.view(format.scale),
        ]
        if format.tensor_scale:
            with np.errstate(all="ignore"):
                arrays.append(1 / parts.take("_global_scale", "float32"))
        return parts.quantized(format, *arrays)

    if kind == "pack-quantized" and bits in (2, 4, 8):
        words, shape = parts.take("_packed", "int32"), tuple(parts.take("_shape").tolist())
        data = _from_words(words, bits, shape[-1])
        if data.shape != shape:
            raise ValueError(f"its words hold the shape {data.shape}, but weight_shape is {shape}.")
    elif kind in _UNPACKED:
        data = parts.take("", "int8" if weights["type"] == "int" else E4M3)
    else:
        raise ValueError(f"a Quantized cannot hold the format {kind} with {bits} bits.")
    scale, zero = parts.take("_scale", *_FLOAT_SCALES), None
    is_symmetric = weights.get("symmetric", True)
    if not is_symmetric or parts.has("_zero_point"):
        zero = parts.take("_zero_point")
        if zero.dtype == np.int32 and kind == "pack-quantized":
            zero = _from_words(zero.mT, bits, scale.shape[-2]).mT
        if (
            zero.astype(data.dtype).astype(float) != (0 if is_symmetric else zero.astype(float))
        ).any():
            raise ValueError(
                f"its zero points do not suit {data.dtype} with symmetric={is_symmetric}."
            )
        zero = None if is_symmetric else zero.astype(data.dtype)
    format = ScaledFormat(data.dtype, block, scale=scale.dtype, zero_point=not is_symmetric)
    return parts.quantized(format, data, scale, zero_point=zero)
