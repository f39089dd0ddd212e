"""The fp8 layouts, DeepSeek-V4, gpt-oss and ModelOpt, under configs like the published ones."""

import json

import numpy as np
import pytest
from checkpoints import (
    CONFIG,
    E4M3,
    E8M0,
    W,
    assert_identical,
    assert_parts_can_be_read,
    drawn,
    repeated,
    values,
    write_model,
)
from helpers import normal

from jaxcast import Quantized, ScaledFormat
from jaxcast.checkpoint import load

DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FP8, FBGEMM = {"quant_method": "fp8", "activation_scheme": "static"}, {"quant_method": "fbgemm_fp8"}
MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
#: The magnitudes of fp4's codes. The fourth bit is the sign.
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp8(*shape):
    return normal(*shape, scale=50).astype(E4M3)


def scales(*shape, dtype="float32"):
    """Powers of two in a stored type, and their values."""
    codes = drawn(*shape, low=115, high=130)
    exact = 2.0 ** (codes.astype(int) - 127)
    return (codes.view(dtype) if dtype in ("uint8", E8M0) else exact.astype(dtype)), exact


def fp4_values(packed):
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    return np.where(codes & 8, -1, 1) * FP4_VALUES[codes & 7]


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | settings


@pytest.mark.parametrize(
    ("config", "ending", "shape", "stored", "dtype", "block"),
    [
        (DEEPSEEK, ".weight_scale_inv", (200, 320), (2, 3), "float32", (128, 128)),
        (DEEPSEEK, ".weight_scale_inv", (64, 64), (1, 1), "bfloat16", (128, 128)),
        (DEEPSEEK, ".scale", (256, 128), (2, 1), E8M0, (128, 128)),
        (DEEPSEEK, ".weight_scale", (8, 64), (1,), "float32", None),
        (DEEPSEEK | {"weight_block_size": [32, 32]}, ".scale", (40, 64), (2, 2), E8M0, (32, 32)),
        (DEEPSEEK | {"weight_block_size": [4, 48]}, ".scale", (8, 64), (2, 2), E8M0, (4, 48)),
        (FP8, ".weight_scale", (8, 64), (), "float32", None),
        (FP8 | {"weight_block_size": None}, ".weight_scale_inv", (8, 64), (), "bfloat16", None),
        (FP8, ".weight_scale", (8, 8), (8,), "float32", -1),
        (FP8, ".weight_scale_inv", (192, 192), (2, 2), "float32", (128, 128)),
        (FP8, ".weight_scale_inv", (128, 128), (2, 2), "float32", (64, 64)),
        (FBGEMM, ".weight_scale", (8, 64), (8, 1), "float32", -1),
        (MXFP8, ".weight_scale_inv", (8, 64), (8, 2), "uint8", 32),
        ({"quant_method": "mxfp8"}, ".weight_scale", (8, 80), (8, 3), "uint8", 32),
        (modelopt("FP8"), ".weight_scale", (8, 64), (), "float32", None),
        ({"quant_algo": "FP8", "config_groups": {}}, ".weight_scale", (8, 8), (), "float32", None),
        (modelopt("NVFP4"), ".weight_scale", (8, 64), (1,), "float32", None),
        (modelopt("MXFP8"), ".weight_scale", (8, 64), (8, 2), "uint8", 32),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), ".weight_scale", (8, 64), (8,), "float32", -1),
        (modelopt("fp8_pb_wo"), ".weight_scale", (256, 384), (2, 1, 3, 1), "float32", (128, 128)),
    ],
)
def test_each_kind_of_scale(tmp_path, config, ending, shape, stored, dtype, block):
    codes, (scale, exact) = fp8(*shape), scales(*stored, dtype=dtype)
    plain = {"m.input_scale": np.ones(1, "float32"), "norm.scale": W[0], "head.weight": W}
    write_model(tmp_path, {"m.weight": codes, f"m{ending}": scale} | plain, config, dtype="float16")
    sizes = (-1, -1) if block is None else (1, block) if isinstance(block, int) else block
    exact = np.reshape(exact, (stored[0] if stored else 1, -1))
    for path in (tmp_path, tmp_path / "model.safetensors"):
        loaded = load(path)
        q = loaded.pop("m.weight")
        np.testing.assert_array_equal(
            values(q), codes.astype(float) * repeated(exact, shape, sizes)
        )
        format = ScaledFormat(E4M3, block, scale=E8M0 if dtype == "uint8" else dtype)
        assert q.format == ("mxfp8_e4m3" if block == 32 else format) and q.dtype == "float16"
        assert_identical(loaded, plain)


@pytest.mark.parametrize(
    ("config", "ending", "stored", "block"),
    [
        (DEEPSEEK, "_scale_inv", (3, 2, 2), (128, 128)),
        (FP8, "_scale_inv", (3, 1, 1), (-1, -1)),
        (FP8, "_scale", (3,), (-1, -1)),
        (FP8, "_scale", (3, 160, 1), (1, -1)),
        (FP8, "_scale", (3, 1, 160), (-1, 1)),
        (FBGEMM, "_scale", (3, 1, 160), (-1, 1)),
        (modelopt("FP8"), "_weight_scale", (3, 1, 1), (-1, -1)),
    ],
)
def test_fused_experts(tmp_path, config, ending, stored, block):
    codes, (scale, exact) = fp8(3, 160, 160), scales(*stored)
    tensors = {"experts.down_proj": codes, f"experts.down_proj{ending}": scale}
    [(name, q)] = load(write_model(tmp_path, tensors, config)).items()
    exact = repeated(exact.reshape(*stored, *[1] * (3 - len(stored))), codes.shape, block)
    assert name == "experts.down_proj"
    np.testing.assert_array_equal(values(q), codes.astype(float) * exact)


@pytest.mark.parametrize("inputs", [16, 32])
def test_fbgemm_s_experts_have_a_scale_for_each_output(tmp_path, inputs):
    codes, (scale, exact) = fp8(3, inputs, 16), scales(3, 16, 1)
    tensors = {"e.down_proj": codes, "e.down_proj_scale": scale}
    q = load(write_model(tmp_path, tensors, FBGEMM))["e.down_proj"]
    np.testing.assert_array_equal(values(q), codes.astype(float) * exact.mT)


@pytest.mark.parametrize("stored", [(), (8,), (2, 2)])
def test_scales_that_divide(tmp_path, stored):
    tensors = {"m.weight": np.full((8, 8), 448, E4M3)}
    tensors["m.weight_scale_inv"] = np.full(stored, 3584, "bfloat16")
    inverse = {"weight_scale_semantics": "inverse"}
    for config in (FP8 | inverse, FP8 | {"dynamic": {"+:m": inverse}}, modelopt("FP8", **inverse)):
        q = load(write_model(tmp_path, tensors, config))["m.weight"]
        np.testing.assert_allclose(values(q), 0.125, 2**-24)


def deepseek_v4():
    """Its tensors, and the values of its two weights."""
    codes, packed = fp8(128, 256), drawn(8, 32)
    (scale, exact), (mx_scale, mx_exact) = scales(1, 2, dtype=E8M0), scales(8, 2, dtype=E8M0)
    tensors = {
        "attn.wq.weight": codes,
        "attn.wq.scale": scale,
        "mtp.experts.0.w1.weight": packed.view("int8"),
        "mtp.experts.0.w1.scale": mx_scale,
        "gate.tid2eid": drawn(8, 6, dtype="int32"),
        "gate.weight": W,
        "hc_attn_scale": W[0],
    }
    return tensors, {
        "attn.wq.weight": codes.astype(float) * exact.repeat(128, 1),
        "mtp.experts.0.w1.weight": fp4_values(packed) * mx_exact.repeat(32, 1),
    }


def nvfp4(module, group=16):
    packed, scale = drawn(8, 32), abs(fp8(8, 64 // group))
    parts = {"": packed, "_scale": scale, "_scale_2": np.array(0.375, "float32")}
    exact = fp4_values(packed) * scale.astype(float).repeat(group, 1) * 0.375
    return {f"{module}.weight{end}": x for end, x in parts.items()}, {f"{module}.weight": exact}


def assert_values(loaded, exact):
    assert {name for name, q in loaded.items() if isinstance(q, Quantized)} == exact.keys()
    for name, x in exact.items():
        np.testing.assert_array_equal(values(loaded[name]), x)


def test_deepseek_v4(tmp_path):
    tensors, exact = deepseek_v4()
    loaded = load(write_model(tmp_path, tensors, DEEPSEEK, expert_dtype="fp4"))
    assert_values(loaded, exact)
    assert loaded["mtp.experts.0.w1.weight"].format == "mxfp4" and len(loaded) == 5


@pytest.mark.parametrize("is_in_side_file", [False, True])
def test_deepseek_v4_with_modelopt_s_experts(tmp_path, is_in_side_file):
    (tensors, exact), (more, more_exact) = deepseek_v4(), nvfp4("ffn.experts.0.w1", group=32)
    layers = {"ffn.experts": {"quant_algo": "NVFP4", "group_size": 32}}
    mixed = {"quant_algo": "MIXED_PRECISION", "group_size": 16, "quantized_layers": layers}
    write_model(tmp_path, tensors | more, DEEPSEEK if is_in_side_file else DEEPSEEK | mixed)
    if is_in_side_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    assert_values(load(tmp_path), exact | more_exact)


@pytest.mark.parametrize(
    ("file", "nest"),
    [
        (CONFIG, lambda c: {"quantization_config": c}),
        (CONFIG, lambda c: {"quantization_config": {"quantization": c, "producer": {}}}),
        ("hf_quant_config.json", lambda c: {"quantization": c, "producer": {"name": "modelopt"}}),
    ],
)
def test_a_mixed_model_of_modelopt(tmp_path, file, nest):
    (tensors, exact), codes, (scale, powers) = nvfp4("a"), fp8(8, 32), scales(8, 1, dtype="uint8")
    tensors |= {"b.weight": codes, "b.weight_scale": np.array(3, "float32")}
    tensors |= {"c.weight": codes, "c.weight_scale": scale, "d.weight": W}
    exact |= {"b.weight": codes.astype(float) * 3, "c.weight": codes.astype(float) * powers}
    algorithms = {"a": "W4A16_NVFP4", "b": "FP8", "c": "MXFP8"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    config = {"quant_algo": "MIXED_PRECISION", "group_size": None, "quantized_layers": layers}
    (write_model(tmp_path, tensors) / file).write_text(json.dumps(nest(config)))
    loaded = load(tmp_path)
    assert_values(loaded, exact)
    formats = [loaded[f"{name}.weight"].format for name in "abc"]
    assert formats == ["nvfp4", ScaledFormat(E4M3), "mxfp8_e4m3"]


def test_modelopt_s_fused_experts_are_packed_along_their_inputs(tmp_path):
    packed, scale = drawn(2, 8, 16), abs(fp8(2, 8, 2))
    parts = {"": packed.mT, "_weight_scale": scale.mT, "_weight_scale_2": np.float32([0.5, 2])}
    tensors = {f"experts.down_proj{ending}": x for ending, x in parts.items()}
    exact = fp4_values(packed) * scale.astype(float).repeat(16, 2) * np.reshape([0.5, 2], (2, 1, 1))
    loaded = load(write_model(tmp_path, tensors, modelopt("NVFP4")))
    assert_values(loaded, {"experts.down_proj": exact.mT})


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_modelopt_s_other_orders(tmp_path, is_swapped, is_swizzled):
    packed, scale = drawn(130, 40), abs(fp8(130, 5))
    exact = fp4_values(packed) * scale.astype(float).repeat(16, 1)
    if is_swizzled:
        row, column = np.indices(scale.shape)
        tile = row // 128 * 2 + column // 4
        tiles = np.zeros((256, 8), E4M3)
        tiles.flat[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scale
        scale = tiles
    packed = packed % 16 * 16 + packed // 16 if is_swapped else packed
    tensors = {"m.weight": packed, "m.weight_scale": scale, "m.weight_scale_2": np.float32(1)}
    config = modelopt("NVFP4", swap_weight_nibbles=is_swapped)
    config["checkpoint_weight_scale_layout"] = "swizzled" if is_swizzled else "linear"
    assert_values(load(write_model(tmp_path, tensors, config)), {"m.weight": exact})


def test_auto_round_s_floats(tmp_path):
    packed, codes, (scale, exact) = drawn(8, 32), fp8(8, 64), scales(8, 2, dtype="uint8")
    small = abs(fp8(8, 4))
    tensors = {"a.weight_packed": packed, "a.weight_scale": scale}
    tensors |= {"b.weight": codes, "b.weight_scale": scale}
    tensors |= {"c.weight_packed": packed, "c.weight_scale": small}
    tensors |= {"c.weight_global_scale": np.float32([4])}
    config = {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}
    config |= {"bits": 4, "data_type": "mx_fp", "extra_config": {"c": {"data_type": "nv_fp"}}}
    wanted = {
        "a.weight": fp4_values(packed) * exact.repeat(32, 1),
        "b.weight": codes.astype(float) * exact.repeat(32, 1),
        "c.weight": fp4_values(packed) * small.astype(float).repeat(16, 1) / 4,
    }
    assert_values(load(write_model(tmp_path, tensors, config)), wanted)
    with pytest.raises(ValueError, match="data_type='mx_int'"):
        load(write_model(tmp_path, tensors, config | {"data_type": "mx_int"}))
    config |= {"packing_format": "auto_round:fp8_static", "data_type": "fp"}
    write_model(tmp_path, {"m.weight": codes, "m.weight_scale": np.float32([3])}, config)
    assert_values(load(tmp_path), {"m.weight": codes.astype(float) * 3})


def test_gpt_oss(tmp_path):
    packed, (scale, exact) = drawn(2, 8, 3, 16), scales(2, 8, 3, dtype="uint8")
    tensors = {"experts.down_proj_blocks": packed, "experts.down_proj_scales": scale}
    loaded = load(write_model(tmp_path, tensors, {"quant_method": "mxfp4"}))
    exact = (fp4_values(packed) * exact[..., None]).reshape(2, 8, 96)
    assert_values(loaded, {"experts.down_proj": exact.mT})
    assert_parts_can_be_read(tmp_path)


CODES, ONE, NVFP4 = fp8(200, 200), np.ones((2, 2), "float32"), nvfp4("m")[0]
AWQ_LAYER = {"m": {"quant_algo": "W4A8_AWQ"}}


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        (DEEPSEEK, {"m.weight": CODES}, "m.weight_scale_inv is missing"),
        (DEEPSEEK, {"m.down_proj": CODES}, "m.down_proj_scale_inv is missing"),
        (DEEPSEEK, {"m.weight_scale_inv": ONE}, "m.weight is missing"),
        (DEEPSEEK, {"m.scale": ONE.astype(E8M0)}, "m.weight is missing"),
        (DEEPSEEK, {"m.weight": CODES, "m.scale": ONE.repeat(2, 0)}, r"\(4, 2\), do not fit"),
        (FP8, {"m.weight": CODES, "m.scale": ONE.repeat(2, 0)}, "do not fit"),
        (FP8 | {"weight_block_size": "128"}, {"m.weight": CODES, "m.scale": ONE}, "two positive"),
        (FP8, {"m.weight": CODES, "m.scale": ONE, "m.weight_scale": ONE}, "m.scale lies beside"),
        (FP8, {"m.weight": CODES.view("int8"), "m.weight_scale": ONE}, "m.weight is int8"),
        (FP8, {"m.weight": CODES.view("int8"), "m.scale": ONE.astype(E8M0)}, "must have shape"),
        (modelopt("W4A16_AWQ"), NVFP4, "scheme W4A16_AWQ"),
        (modelopt("MIXED_PRECISION", quantized_layers=AWQ_LAYER), NVFP4, "m.weight.*W4A8_AWQ"),
        (modelopt("NVFP4"), NVFP4 | {"m.pre_quant_scale": W[0]}, "m.pre_quant_scale scales the"),
        (modelopt("NVFP4"), dict(list(NVFP4.items())[:2]), "m.weight_scale_2 is missing"),
        ({"quant_method": "mxfp4"}, {"m.up_proj_blocks": drawn(2, 16)}, "_scales is missing"),
    ],
)
def test_what_cannot_be_read(tmp_path, config, tensors, words):
    with pytest.raises(ValueError, match=words):
        load(write_model(tmp_path, tensors, config))
