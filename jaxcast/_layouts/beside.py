"""The tensors that are no part of a quantized weight, but may change what it means."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from jaxcast._layouts.layout import module_of

#: Patterns for whole names. These are refused wherever they lie in a quantized model.
_REFUSED_ANYWHERE = {
    r".*\.(act|act_fn|activation|activation_fn|gelu|gelu_impl)\.scales": (
        "divides the inputs of the next layer"
    ),
    r".*\._?pre_quant_scale": "scales the inputs of its layer",
    r".*\.svdquant_lora_[ab]": "is a low-rank branch that adds to its weight",
    r".*\.spinquant_\w+": "rotates the inputs of its layer",
}
#: Patterns for what follows the name of a quantized weight's module.
_REFUSED = {
    r"(weight_)?(zp|zeros?|zero_point|shift|offset)|qzeros|biases": "shifts the codes",
    r"(weight_)?(g_idx|perm|inv_?perm)": "reorders the inputs",
    r"act_scales|channel_scales|smooth(_factor|_scales?)?": "scales the inputs of its layer",
    r"w_bf16_to_fp8_scale|weight_(global_scale|scale_2)": "is a further scale of the codes",
    r"had_K|had_matrix|hadamard_(K|matrix)|rotation(_matrix)?|theta": "rotates the inputs",
    r"comfy_quant": "holds settings of ComfyUI's, which change what the codes mean",
}
#: Biases, and how activations and caches are rounded.
_HARMLESS = re.compile(
    r"\w*bias"
    r"|(input|output|act|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point|amax)(_ub|_inv)?"
    r"|(input|output|weight)_quantizer\._?amax"
)


def refusal(plain: Iterable[str], weights: Collection[str]) -> str | None:
    """Names one of the `plain` tensors without which the quantized `weights` would be wrong."""
    for name in plain if weights else ():
        ending = _ending(name, weights)
        for text, table in ((name, _REFUSED_ANYWHERE), (ending, _REFUSED)):
            for pattern, effect in table.items():
                if text and re.fullmatch(pattern, text):
                    return f"{name} {effect}, which a Quantized cannot express."
    return None


def unknown(plain: Iterable[str], weights: Collection[str]) -> list[str]:
    """Those of the `plain` tensors that belong to a quantized weight's module, to no known end."""
    endings = {name: _ending(name, weights) for name in plain}
    return [name for name, ending in endings.items() if ending and not _HARMLESS.fullmatch(ending)]


def _ending(name: str, weights: Collection[str]) -> str | None:
    """What follows a quantized weight's `<module>.` in a name, or `<weight>_` for experts."""
    for separator in reversed(list(re.finditer(r"[._]", name))):
        start = name[: separator.start()]
        weight = f"{start}.weight" if separator[0] == "." else start
        if weight in weights and module_of(weight) == start:
            return name[separator.end() :]
    return None
