"""Sorting a quantization_config's settings, so that none that changes a value is ignored.

Each layout has a table, with a row for each setting that its makers write. A setting is applied,
harmless or refused. One that has no row is reported if it is switched on.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

Config = dict[str, Any]


class Refused(NamedTuple):
    """A setting that changes what the codes mean, in a way that `load` cannot follow."""

    why: str
    #: A pattern for the values that are fine, besides those that switch it off.
    unless: str | None = None


class Section(NamedTuple):
    """An object of further settings."""

    table: Table


class Sections(NamedTuple):
    """An object with a section for each module or group. None stands for the table around it."""

    table: Table | None = None


Table = dict[str, Literal["applied", "harmless"] | Refused | Section | Sections]


def applied(names: str) -> Table:
    """Rows for the settings that a layout's reader follows."""
    return dict.fromkeys(names.split(), "applied")


def harmless(names: str) -> Table:
    """Rows for the settings that change no weight, or only repeat what the tensors show."""
    return dict.fromkeys(names.split(), "harmless")


ROTATED = Refused("its weights are transformed, by rotations that a Quantized cannot hold")
_TILED = Refused("its scales are stored in another order", unless="linear|row_major")

#: The rows of every layout. Tools write each other's layouts, and bring their settings along.
COMMON: Table = {
    **applied("quant_method"),
    # Who wrote it.
    **harmless(
        "method producer provider autoround_version transformers_version model_name_or_path "
        "model_file_base_name _pre_quantization_dtype"
    ),
    # Which modules are quantized.
    **harmless(
        "ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert lm_head "
        "modules_in_block_to_quantize block_name_to_quantize to_quant_block_names "
        "quant_block_list supported_types module_name_preceding_first_block"
    ),
    # How activations and caches are rounded.
    **harmless(
        "activation_scheme activation_scale_ub act_per_tensor act_bits act_data_type act_dynamic "
        "act_group_size act_sym attention_input_activations static_attention_dtype "
        "static_attention_granularity static_kv_dtype static_kv_granularity kv_cache_scheme "
        "kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version "
        "kv_cache_deployment_supported"
    ),
    # Which kernels run it.
    **harmless(
        "backend vllm_backend dequantize run_compressed use_optimized_inference use_exllama "
        "disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len "
        "modules_to_fuse packed_modules_mapping"
    ),
    # How the codes were chosen: by GPTQ, by GPTQModel, and by AutoRound.
    **harmless(
        "dataset tokenizer pad_token_id batch_size model_seqlen cache_block_outputs damp_percent "
        "true_sequential static_groups act_group_aware "
        "meta damp_auto_increment mse hyb_act gptaq foem hessian fallback pack_impl "
        "amp iters lr minmax_lr nsamples n_samples seqlen train_bs gradient_accumulate_steps "
        "low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
        "use_quant_input scale_dtype"
    ),
    **dict.fromkeys(
        ("rotation", "rotation_config", "rotation_configs", "spinquant_config", "krot"), ROTATED
    ),
    "transform_config": ROTATED,
    "adapter": Refused("a low-rank adapter adds to its weights"),
    "lora_rank": Refused("a low-rank branch adds to its weights"),
    "pre_quant_scale": Refused("each layer's inputs must be scaled first"),
    "super_bits": Refused("its scales are themselves quantized"),
    "super_group_size": Refused("its scales are themselves quantized"),
    "pack_dtype": Refused("its codes are packed in other words", unless=r"(torch\.)?int32"),
    "weight_scale_encoding": Refused("its scales are compressed"),
    "weight_scale_semantics": Refused("its scales do not multiply", unless="multiplier"),
    "swap_weight_nibbles": Refused("the two codes of each byte are swapped"),
    **dict.fromkeys(
        ("checkpoint_weight_scale_layout", "weight_scale_layout", "scale_layout"), _TILED
    ),
}

#: GPTQModel's and AutoRound's settings for single modules, which `for_module` applies.
PER_MODULE: Table = {"dynamic": Sections(), "extra_config": Sections()}


def for_module(config: Config, module: str) -> Config:
    """The settings of one module. The first pattern that matches it wins."""
    # GPTQModel's patterns that start with "-:" name the dense modules, and so match nothing here.
    for pattern, changes in _object(config.get("dynamic")).items():
        if re.match(pattern.removeprefix("+:"), module):
            return config | changes
    extra = _object(config.get("extra_config"))
    patterns = (it for it in extra if re.search(r"[*+?^$()[\]{}|\\]", it) and re.search(it, module))
    changes = extra.get(module if module in extra else next(patterns, ""), {})
    return config | {name: value for name, value in changes.items() if value is not None}


def _object(value: Any) -> Config:
    return value if isinstance(value, dict) else {}


class Finding(NamedTuple):
    """A setting that is switched on, and that is refused or has no row."""

    setting: str  # its path and its value, for a message
    refusal: Refused | None


def findings(config: Any, table: Table, path: str = "") -> Iterator[Finding]:
    for name, value in _object(config).items():
        row = table.get(name)
        if isinstance(row, str) or not _is_on(value):
            continue
        if isinstance(row, Section) and isinstance(value, dict):
            yield from findings(value, row.table, f"{path}{name}.")
        elif isinstance(row, Sections) and isinstance(value, dict):
            for key, section in value.items():
                yield from findings(section, row.table or table, f"{path}{name}[{key!r}].")
        elif not isinstance(row, Refused):
            yield Finding(f"{path}{name}={value!r:.60}", None)
        elif not (row.unless and re.fullmatch(row.unless, str(value), re.IGNORECASE)):
            yield Finding(f"{path}{name}={value!r:.60}", row)


def _is_on(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_on, value.values()))
    return bool(value) and str(value).lower() != "none"
