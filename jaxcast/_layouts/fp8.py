"""fp8 elements with a scale, as DeepSeek, FBGEMM and many others write.

One configuration often covers several kinds of scale, so each weight's scale shows which it has.
"""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import NDArray

from jaxcast._formats.scaled import ScaledFormat
from jaxcast._layouts.layout import (
    E8M0,
    FLOAT_SCALES,
    FP8_TYPES,
    Layout,
    Parts,
    module_of,
    reciprocal,
)
from jaxcast._layouts.settings import (
    COMMON,
    PER_MODULE,
    Config,
    Refused,
    Table,
    applied,
    for_module,
    harmless,
)
from jaxcast._scaled.quantized import Quantized

#: "_scale_inv" multiplies too, despite its name.
SCALES = ("_scale_inv", "_scale", ".scale", "_weight_scale")

#: The blocks that Transformers assumes where a configuration gives none.
_USUAL_BLOCK = (128, 128)
_MX_BLOCK = (1, 32)

SETTINGS: Table = {
    **COMMON,
    **PER_MODULE,
    **applied("weight_block_size"),
    "weight_scale_semantics": Refused(
        "its scales neither multiply nor divide", unless="multiplier|inverse"
    ),
    # The types and the shapes of the tensors show all of these.
    **harmless(
        "fmt scale_fmt expert_dtype store_dtype routed_experts_quant_method moe_quant_algo "
        "moe_quant_format mxfp4_block_size weight_per_tensor weight_scale_method bits "
        "group_size sym data_type"
    ),
    **dict.fromkeys(
        ("format", "checkpoint_format"),
        Refused(
            "its codes are laid out for one kernel",
            unless=r"(mx)?fp8|(float8_)?e\dm\d\w*|float-quantized",
        ),
    ),
    "packing_format": Refused("its codes are packed", unless=r"(auto_round:)?fp8(_static)?"),
    "desc_act": Refused("its groups are reordered"),
}


def layout(config: Config) -> Layout:
    def read_module(parts: Parts) -> Quantized:
        return read(parts, for_module(config, module_of(parts.name)))

    return Layout(("",), SCALES, (), read_module, SETTINGS, expects=lambda weight: True)


def fbgemm_layout(config: Config) -> Layout:
    plain = layout(config)

    def read_module(parts: Parts) -> Quantized:
        # Fused experts are [experts, in, out] with a scale for each output, which down_proj
        # stores as [experts, out, 1].
        ending = parts.first(SCALES)
        shape, scale = parts.peek("").shape, parts.peek(ending)
        if len(shape) == 3 and scale.shape == (shape[0], shape[2], 1):
            parts.stored[ending] = scale.reshape((shape[0], 1, shape[2]))
        return plain.read(parts)

    return plain._replace(read=read_module)


def read(parts: Parts, settings: Config) -> Quantized:
    scale = parts.take_scale(parts.first(SCALES), *FLOAT_SCALES)
    if str(settings.get("weight_scale_semantics")).lower() == "inverse":
        scale = reciprocal(scale)
    if parts.peek("").dtype.name not in FP8_TYPES and scale.dtype == E8M0:
        # These are DeepSeek-V4's experts, two to a byte.
        return parts.quantized("mxfp4", parts.take_fp4(""), scale)
    data = parts.take_unread("", *FP8_TYPES)
    block, axis, scale = _fit(data.shape, scale, settings.get("weight_block_size"))
    return parts.quantized(
        ScaledFormat(data.dtype, block, scale=scale.dtype), data, scale, axis=axis
    )


def _fit(shape: tuple[int, ...], scale: NDArray[Any], declared: Any) -> tuple[Any, int, Any]:
    """The block and the axis that a scale's shape shows, and the scale as `Quantized` has it."""
    if declared is not None and _covers(declared, shape, scale.shape):
        rows, columns = declared
        return (columns if rows == 1 else declared), -1, scale
    if scale.dtype == E8M0 and _covers(_MX_BLOCK, shape, scale.shape):
        return _MX_BLOCK[-1], -1, scale
    if scale.size == 1:
        return None, -1, scale.reshape(())
    experts = shape[:-2]
    if experts and scale.shape in (experts, (*experts, 1, 1)):
        return None, -1, scale.reshape(experts)
    if scale.shape == (*shape[:-1], 1) or (not experts and scale.shape == shape[:-1]):
        return -1, -1, scale.reshape(*shape[:-1], 1)
    if len(shape) > 1 and scale.shape == (*experts, 1, shape[-1]):
        return -1, -2, scale
    if declared is None:
        for block in (_USUAL_BLOCK, _exact_block(shape, scale.shape)):
            if block and _covers(block, shape, scale.shape):
                return _fit(shape, scale, block)
    raise ValueError(
        f"its scales, of shape {scale.shape}, do not fit its shape {shape} with a "
        f"weight_block_size of {declared}."
    )


def _covers(block: Any, shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> bool:
    """Whether there is one scale for each block on the last two axes."""
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(type(size) is int and size > 0 for size in block):
        raise ValueError(f"its weight_block_size must be two positive integers, not {block!r}.")
    counts = (math.ceil(length / size) for length, size in zip(shape[-2:], block, strict=False))
    return len(shape) > 1 and scale_shape == (*shape[:-2], *counts)


def _exact_block(shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Blocks that divide the matrix, if they are powers of two.

    Any other quotient may come from short edge blocks: 192 rows with 2 scales have blocks of 128.
    """
    if len(shape) != len(scale_shape) or not all(scale_shape):
        return None
    sizes = [divmod(n, count) for n, count in zip(shape[-2:], scale_shape[-2:], strict=True)]
    is_exact = len(sizes) == 2 and all(size.bit_count() == 1 and not over for size, over in sizes)
    return tuple(size for size, _ in sizes) if is_exact else None
