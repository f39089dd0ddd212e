"""Codes never come back in place of values, and dense files load as they are."""

import numpy as np
import pytest
from checkpoints import (
    CONFIG,
    CT,
    E4M3,
    E8M0,
    W,
    assert_identical,
    write_model,
)

from jaxcast.checkpoint import load

F8, I8, U8, I32, U32 = (np.ones((8, 32), t) for t in (E4M3, "int8", "uint8", "int32", "uint32"))
S = np.ones((8, 1), "float32")
CONFIGS = [None, {"quant_method": "mxfp4"}, {"quant_method": "awq", "group_size": 32}]


@pytest.mark.parametrize(
    "tensors",
    [
        {"out.weight": F8, "out.scale": S.astype(E8M0)},
        {"experts.down_proj": F8, "experts.down_proj_scale_inv": S},
        {"m.weight": F8, "m.scale_weight": S},
        {"m.weight": F8, "m.input_scale": S[0]},
        {"m.weight": U8, "m.weight_scale": S.astype(E4M3), "m.weight_scale_2": S[0]},
        {"m.weight": I32, "m.weight_scale": S},
        {"m.weight": I8, "m.deq_scale": S},
        {"m.weight._data": I8, "m.weight._scale": S},
        {"m.weight._data._data": U8, "m.weight._scale": S, "m.weight._shift": S},
        {"m._weight_qdata": I8, "m._weight_scale": S},
        {"m.W_q": U8, "m.scale": S, "m.zero": S},
        {"m.codes": I8.astype("int16"), "m.scales": S},
        {"m.q_weight": I32, "m.q_scale": I32},
        {"m.weight": U8, "m.weight.scales": S},
        {"dense/kernel/qvalue": I8, "dense/kernel/scale": S},
        {"table": U8, "table_scale": S},
        {"table_q": U8[0], "table_scale": S},
        {"m.lookup": I8, "m.scale": S},
        {"m.weight_packed": U8},
    ],
    ids=lambda tensors: "+".join(tensors),
)
def test_codes_that_no_layout_claims(tmp_path, tensors):
    for config in CONFIGS:
        write_model(tmp_path, tensors, config)
        for path in (tmp_path, tmp_path / "model.safetensors"):
            with pytest.raises(ValueError, match=f"{next(iter(tensors))} holds .*codes.*raw=True"):
                load(path)
            assert_identical(load(path, raw=True), tensors)


@pytest.mark.parametrize(
    ("maker", "tensors", "config"),
    [
        ("bitsandbytes", {"m.weight": U8, "m.weight.absmax": S}, {"quant_method": "bitsandbytes"}),
        ("bitsandbytes", {"m.weight": S.astype("bfloat16"), "m.weight.absmax": U8[0]}, None),
        ("bitsandbytes", {"m.weight": I8, "m.SCB": S[:, 0]}, {"load_in_8bit": True}),
        ("MLX", {"m.weight": U32, "m.scales": S, "m.biases": S}, {"bits": 4, "group_size": 64}),
        ("MLX", {"m.weight": U32, "m.scales": U8}, {"quant_method": "mxfp4"}),
        ("Mistral", {"m.weight": F8, "m.qscale_weight": S}, {"quant_method": "fp8"}),
        ("gpt-oss's original", {"m.mlp1_weight.blocks": U8, "m.mlp1_weight.scales": U8}, None),
        ("Quark", {"m.weight": F8, "m.weight_quantizer.scale": S}, None),
        ("'quark'", {"m.weight": F8, "m.weight_scale": S}, {"quant_method": "quark"}),
        ("'exl3'", {"m.trellis": I8.astype("int16"), "m.suh": S}, {"quant_method": "exl3"}),
        ("'bitnet'", {"m.weight": U8}, {"quant_method": "bitnet"}),
        ("JSON object", {"m.weight": F8}, "fp8"),
    ],
)
def test_layouts_that_are_refused_by_name(tmp_path, maker, tensors, config):
    write_model(tmp_path, tensors, config)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match=f"{maker}.*raw=True"):
            load(path)


@pytest.mark.parametrize(
    "tensors",
    [
        {"norm.scale": W[0], "norm.bias": W[1], "dense.kernel": W},
        {"norm.weight": W[0], "norm.scale": W[0], "m.weight": W, "m.weight_scale": S},
        {"norm.scale": W[0].astype(E4M3), "norm.bias": W[0].astype(E4M3), "m.weight": F8},
        {"attn.bias": U8, "attn.scale": S[0], "attn.mask": U8.astype(bool)},
        {"embeddings.position_ids": I32, "embeddings.scale": S[0]},
        {"step": np.array(7, "int32"), "step_scale": S[0], "loss_scale": S[0]},
        {"key_data": U32, "loss_scale": S[0]},
        {"images": U8, "logits": F8, "logit_scale": S[0]},
        {"m.weight": W, "m.weight_quantizer.scale": S, "m.weight_zero_point": I8},
        {"a.weight": I8, "b.weight": W, "b.scale": S},
    ],
    ids=lambda tensors: "+".join(tensors),
)
def test_ordinary_files_load_as_stored(tmp_path, tensors):
    for config in CONFIGS:
        write_model(tmp_path, tensors, config)
        assert_identical(load(tmp_path), tensors)
        assert_identical(load(tmp_path / "model.safetensors"), tensors)


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": CT, "config_groups": None, "format": "dense"},
        {"quant_method": CT, "sparsity_config": {"format": "dense"}},
        {"quant_method": "fp8"},
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "bitsandbytes"},
        {"quant_algo": None, "kv_cache_quant_algo": "FP8"},
        {},
    ],
    ids=str,
)
def test_a_dense_model_with_a_label_left_over(tmp_path, config):
    tensors = {"m.weight": W, "norm.scale": W[0], "act.scales": W, "m.k_scale": S[0]}
    assert_identical(load(write_model(tmp_path, tensors, config)), tensors)


def test_a_dense_file_does_not_depend_on_its_folder(path):
    write_model(path.parent, {"w": W})
    path.with_name(CONFIG).write_text("{")
    assert_identical(load(path), {"w": W})
