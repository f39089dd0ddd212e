"""Reading compressed-tensors. A weight's types show how it is packed, and its group the rest."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts.layout import (
    E4M3,
    FLOAT_SCALES,
    FP4,
    FP8_TYPES,
    Layout,
    Parts,
    check_order,
    group_size_in,
    module_of,
    reciprocal,
)
from jaxcast._layouts.packing import unpack
from jaxcast._layouts.settings import (
    COMMON,
    Config,
    Refused,
    Section,
    Sections,
    Table,
    applied,
    harmless,
)
from jaxcast._layouts.unread import Unread, unpacked
from jaxcast._scaled.quantized import Quantized

#: The values of "format" whose tensors we know. Others, such as Marlin's, reuse the same names.
_KNOWN_FORMATS = (
    "dense",
    "mixed-precision",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "mxfp8-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp6-pack-quantized",
    "nvfp4-pack-quantized",
)
_WEIGHTS: Table = {
    **applied("num_bits symmetric strategy group_size block_structure actorder"),
    **harmless("dynamic scale_dtype zp_dtype observer observer_kwargs"),
    "type": Refused("its codes are neither integers nor floats", unless="int|float"),
    "sub_block_structure": Refused("its blocks have blocks of their own"),
    "scale_block_structure": Refused("its blocks have blocks of their own"),
}
_GROUP: Table = {
    **applied("targets format"),
    **harmless("input_activations output_activations"),
    "weights": Section(_WEIGHTS),
}
_SPARSITY: Table = {
    "format": Refused("its weights are stored sparse", unless="dense"),
    **harmless("targets ignore global_sparsity sparsity_structure registry_requires_subclass"),
}
_SETTINGS: Table = {
    **COMMON,
    **applied("format ignore"),
    # Pruned experts are simply absent, and the rest are as stored.
    **harmless("version quantization_status global_compression_ratio moe_sparsity_config"),
    "config_groups": Sections(_GROUP),
    "sparsity_config": Section(_SPARSITY),
}


def layout(config: Config) -> Layout:
    groups = _Groups(config)
    others = ("_global_scale", "_zero_point", "_shape", "_g_idx")
    return Layout(("", "_packed"), ("_scale",), others, groups.read, _SETTINGS, groups.expects)


class _Targets:
    """A list of modules: by name, by a pattern after "re:", or by class."""

    def __init__(self, targets: list[str]) -> None:
        if not isinstance(targets, list):
            raise ValueError(f"its targets and its ignore must be lists, not {targets!r}.")
        self.names = set(targets)
        self.patterns = [re.compile(it[3:]) for it in targets if it.startswith("re:")]
        self.has_class = any(it.isidentifier() and it[0].isupper() for it in targets)

    def has_pattern_for(self, module: str) -> bool:
        return any(pattern.match(module) for pattern in self.patterns)


class _Groups:
    """The configuration's groups that quantize weights."""

    def __init__(self, config: Config) -> None:
        self.ignored = _Targets(config.get("ignore") or [])
        self.groups = [
            (_Targets(group["targets"]), group.get("format") or config.get("format"), group)
            for group in (config.get("config_groups") or {}).values()
            if group.get("weights")
        ]

    def targeting(self, module: str) -> list[tuple[_Targets, Any, Config]]:
        """A name comes before a pattern, and that before a class, which only the model knows."""
        by_name = [it for it in self.groups if module in it[0].names]
        by_pattern = by_name or [it for it in self.groups if it[0].has_pattern_for(module)]
        return by_pattern or [it for it in self.groups if it[0].has_class]

    def expects(self, weight: str) -> bool:
        module = module_of(weight)
        is_ignored = module in self.ignored.names or self.ignored.has_pattern_for(module)
        return bool(self.targeting(module)) and not is_ignored

    def read(self, parts: Parts) -> Quantized:
        """Where several groups target a weight, its tensors must fit just one format of theirs."""
        fits, problem = {}, "no group of the quantization_config targets it."
        for _, kind, group in self.targeting(module_of(parts.name)):
            attempt = parts._replace(stored=dict(parts.stored))
            try:
                weight = _read_weight(attempt, kind, group["weights"])
                fits[weight.format] = weight, attempt.stored
            except (TypeError, ValueError) as error:
                problem = str(error)
        if len(fits) != 1:
            raise ValueError(
                "several groups of the quantization_config fit it." if fits else problem
            )
        [(weight, untaken)] = fits.values()
        for ending in parts.stored.keys() - untaken.keys():
            del parts.stored[ending]
        return weight


def _read_weight(parts: Parts, kind: Any, weights: Config) -> Quantized:
    if kind is not None and kind not in _KNOWN_FORMATS:
        raise ValueError(f"a Quantized cannot hold the format {kind}.")
    bits = weights["num_bits"]
    if not isinstance(bits, int):
        raise ValueError(f"its num_bits must be a whole number, not {bits!r}.")
    scale = parts.take_scale("_scale", *FLOAT_SCALES, E4M3)
    block = _block(weights, scale)
    groups = parts.take("_g_idx") if "_g_idx" in parts.stored else None
    if groups is not None and (groups == -1).all():
        groups = None  # the library fills it with -1 until it has an order
    is_said_reordered = weights.get("actorder") in ("group", "dynamic", True)
    check_order(groups, -1 if block is None else np.ravel(block)[-1], is_said_reordered)

    data = _elements(parts, bits, weights.get("type", "int"))
    if block is None and scale.size == 1:
        scale = scale.reshape(())
    elif block == -1 and scale.shape == data.shape[:-1]:
        scale = scale[..., None]
    tensor_scale = None
    if scale.dtype == E4M3 and (weights.get("strategy") == "tensor_group" or data.dtype == FP4):
        tensor_scale = reciprocal(parts.take("_global_scale", "float32"))
    zero = _zero_points(parts, data.dtype, scale.shape, weights)
    format = ScaledFormat(
        data.dtype,
        block,
        scale=scale.dtype,
        zero_point=zero is not None,
        tensor_scale=tensor_scale is not None,
    )
    return parts.quantized(format, data, scale, tensor_scale, zero_point=zero)


def _block(weights: Config, scale: NDArray[Any]) -> Any:
    strategy = weights.get("strategy")
    if strategy is None:
        # The library infers the strategy from the group's size, and takes none for "tensor".
        strategy = "tensor" if weights.get("group_size") is None else "group"
        if strategy == "tensor" and scale.size > 1:
            raise KeyError("strategy")
    if strategy in ("group", "tensor_group"):
        return group_size_in(weights)
    if strategy == "block":
        sizes = weights["block_structure"]
        return [int(size) for size in sizes.split("x")] if isinstance(sizes, str) else sizes
    if strategy not in ("tensor", "channel"):
        raise ValueError(f"a Quantized cannot hold the strategy {strategy!r}.")
    return -1 if strategy == "channel" else None


def _elements(parts: Parts, bits: int, kind: str) -> Unread:
    shape = tuple(parts.take("_shape").tolist()) if "_shape" in parts.stored else None
    if "" in parts.stored:
        data: Unread = parts.take_unread("", *(("int8",) if kind == "int" else FP8_TYPES))
    elif kind == "int" and bits in (2, 4, 8):
        words = parts.take_unread("_packed", "int32")
        if not shape:
            raise ValueError(f"{parts.name}_shape is missing.")
        data = unpacked(words, f"int{bits}", bits, shape[-1], _signed)
    elif kind == "float" and bits == 4:
        data = parts.take_fp4("_packed")
    elif kind == "float" and bits == 6:
        data = unpacked(parts.take_unread("_packed", "uint8"), "float6_e2m3fn", 6)
    else:
        parts.peek("_packed")
        raise ValueError(
            f"a Quantized cannot hold packed elements of type {kind} with {bits} bits."
        )
    if shape not in (None, data.shape):
        raise ValueError(f"its elements have the shape {data.shape}, but weight_shape is {shape}.")
    return data


def _signed(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Packed integers count from their type's minimum, so their top bit is inverted."""
    codes = unpack(words, bits)
    codes ^= 1 << (bits - 1)
    return codes


def _zero_points(
    parts: Parts, dtype: np.dtype[Any], shape: tuple[int, ...], weights: Config
) -> NDArray[Any] | None:
    """Older files of symmetric weights hold zero points too, all of them 0."""
    is_symmetric = weights.get("symmetric", True)
    if not isinstance(is_symmetric, bool):
        raise ValueError(f"its symmetric must be true or false, not {is_symmetric!r}.")
    if is_symmetric and "_zero_point" not in parts.stored:
        return None
    stored: Unread = parts.take_unread("_zero_point")
    if stored.dtype == np.int32 and stored.ndim > 1 and len(shape) > 1:
        bits = weights["num_bits"]
        stored = unpacked(stored.mT, f"int{bits}", bits, shape[-2], _signed).mT
    zero = stored.read()
    values = zero.astype(float)
    if (values != (0 if is_symmetric else zero.astype(dtype).astype(float))).any():
        raise ValueError(f"its zero points do not suit {dtype} with symmetric={is_symmetric}.")
    if is_symmetric:
        return None
    return zero.astype(dtype).reshape(shape) if zero.shape == shape[:-1] else zero.astype(dtype)
