"""The tensors that compressed-tensors stores for each module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcast._formats.formats import FORMATS
from jaxcast._formats.parser import parse_scaled
from jaxcast._layouts import codes
from jaxcast._layouts.compressed import METHOD, reading
from jaxcast._layouts.compressed.groups import Group, quantization_config
from jaxcast._layouts.files import DTYPES, Arrays
from jaxcast._layouts.layout import E8M0, FP4, module_of
from jaxcast._layouts.packing import pack
from jaxcast._scaled.quantized import Quantized


def static_inputs(
    tensors: Mapping[str, Any], groups: Mapping[str, Group], activations: Any
) -> dict[str, Arrays]:
    """What is stored in place of each static scale and zero point of activations in `tensors`."""
    replacements: dict[str, Arrays] = {}
    for module, group in groups.items():
        if not group.inputs or group.inputs["dynamic"] is True:
            continue
        name = f"{module}.input_scale"
        with np.errstate(over="ignore"):
            scale = _one_number(tensors, name).astype(np.float32)
        if not 0 < scale[0] < np.inf:
            raise ValueError(f"{name!r} must be positive and finite in float32, not {scale[0]}.")
        if group.inputs["dynamic"] == "local":
            replacements[name] = {f"{module}.input_global_scale": _reciprocal(scale, repr(name))}
        else:
            replacements[name] = {name: scale}
        if not group.inputs["symmetric"]:
            name = f"{module}.input_zero_point"
            zero = _one_number(tensors, name)
            element = str(parse_scaled(activations).element)
            if zero[0] not in range(int(FORMATS[element].min), int(FORMATS[element].max) + 1):
                raise ValueError(f"{name!r} must be a value of {element}, not {zero[0]}.")
            replacements[name] = {name: _to_signed(zero.astype(element))}
    return replacements


def _one_number(tensors: Mapping[str, Any], name: str) -> NDArray[np.float64]:
    if name not in tensors:
        cure = "Find it from sample inputs, or choose activations with a scale for each row."
        stored = name.replace(".input_scale", ".input_global_scale")
        if stored in tensors:
            cure = f"Put the reciprocal of {stored!r} in its place."
        raise ValueError(f"These activations are static, so tensors needs {name!r}. {cure}")
    x = tensors[name]
    if isinstance(x, Quantized) or np.size(x) != 1 or np.iscomplexobj(x):
        raise ValueError(f"{name!r} must be one real number, for all of the layer's inputs.")
    return np.asarray(x).astype(np.float64).reshape(1)


def _reciprocal(scale: Any, what: str) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):
        reciprocal = 1 / np.reshape(scale, 1)
    if not np.finfo(np.float32).tiny <= abs(reciprocal[0]) < np.inf:
        raise ValueError(f"The layout {METHOD} cannot hold the reciprocal of {what}.")
    return reciprocal


def _to_signed(x: NDArray[Any]) -> NDArray[np.int8]:
    """Unsigned integers move down by half of their range, as do their zero points."""
    format = FORMATS[x.dtype.name]
    if format.signed:
        return x.astype(np.int8, copy=False)
    return (x.astype(np.int16) - 2 ** (format.bits - 1)).astype(np.int8)


def _to_words(x: NDArray[Any]) -> NDArray[Any]:
    """Integers, counted from their type's minimum, in rows of int32 words."""
    format = FORMATS[x.dtype.name]
    sign_bit = 1 << (format.bits - 1) if format.signed else 0
    return pack(x.view(np.uint8) ^ sign_bit, format.bits, unit=4).view(np.int32)


def _parts(name: str, q: Quantized, group: Group) -> Arrays:
    """The tensors of one weight, by the endings of their names."""
    data, scale = np.asarray(q.data), np.atleast_1d(q.scale)
    is_packed = group.kind == "pack-quantized"
    parts = {"_scale": scale.view(np.uint8) if scale.dtype == E8M0 else scale}
    if is_packed:
        parts["_packed"] = _to_words(data)
        parts["_shape"] = np.array(q.shape, np.int64)
    elif data.dtype == FP4:
        parts["_packed"] = pack(data, 4)
    else:
        parts[""] = _to_signed(data) if group.kind == "int-quantized" else data
    if q.tensor_scale is not None:
        parts["_global_scale"] = _reciprocal(q.tensor_scale, f"{name!r}'s tensor scale")
    if q.zero_point is not None:
        zero = np.atleast_1d(q.zero_point)
        if is_packed and group.weights["strategy"] in ("group", "channel"):
            parts["_zero_point"] = _to_words(zero.T).T
        else:
            parts["_zero_point"] = _to_signed(zero)
    return parts


def encode(
    tensors: Iterable[tuple[str, Any]], groups: Mapping[str, Group], inputs: Mapping[str, Arrays]
) -> Arrays:
    """The arrays of the file. `inputs` is the result of `static_inputs`."""
    arrays: Arrays = {}
    parts_by_weight = {}
    for name, value in tensors:
        if isinstance(value, Quantized):
            parts = _parts(name, value, groups[module_of(name)])
            stored = {name + ending: x for ending, x in parts.items()}
            parts_by_weight[name] = set(stored)
        else:
            stored = inputs.get(name, {name: value})
        for key, x in stored.items():
            if x.dtype.name not in DTYPES.values():
                raise ValueError(
                    f"{METHOD} cannot hold {name!r}, of {x.dtype}. The layout jaxcast can."
                )
            if key in arrays or key == "__metadata__":
                raise ValueError(f"{METHOD} needs the name {key!r} twice. Rename that tensor.")
            arrays[key] = x
    _check_readable(arrays, parts_by_weight, groups)
    return arrays


def _check_readable(
    arrays: Arrays, parts_by_weight: dict[str, set[str]], groups: Mapping[str, Group]
) -> None:
    """Names alone mark a weight's parts in this layout, so a plain tensor could pass for one."""
    claimed = set().union(*parts_by_weight.values())
    problem = codes.refused_layout(arrays) or codes.stray_codes(arrays, claimed)
    for weight, parts in reading.layout(quantization_config(groups)).find(arrays).items():
        plain = sorted(set(parts.values()) - claimed)
        if plain:
            problem = f"{plain[0]!r} is a part of a quantized {weight!r}"
    if problem:
        raise ValueError(
            f"The layout {METHOD} cannot hold these plain tensors, as a reader would find that "
            f"{problem.rstrip('.')}. Rename them, make them a Quantized, or use the layout jaxcast."
        )
