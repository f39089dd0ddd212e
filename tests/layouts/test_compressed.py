"""The layout compressed-tensors, as we write it and as published models have it."""

import json

import numpy as np
import pytest
from checkpoints import (
    CONFIG,
    CT,
    E4M3,
    SHARED,
    W,
    assert_identical,
    drawn,
    model_of,
    values,
    weight,
    write_model,
)
from helpers import NEWER

from jaxcast import Quantized, ScaledFormat
from jaxcast.checkpoint import load, quantization_config, save

pytestmark = pytest.mark.filterwarnings("ignore:.*vLLM")


@pytest.mark.sweep
def test_compressed_tensors_come_back_with_the_same_values(path):
    tensors = model_of(SHARED)
    save(path, tensors, layout=CT)
    config = quantization_config(tensors)
    assert config["format"] == "mixed-precision" and len(config["config_groups"]) == len(SHARED)
    loaded = load(path)
    assert loaded.keys() == tensors.keys()
    for name, q in tensors.items():
        if isinstance(q, Quantized):
            assert loaded[name].dtype == "bfloat16" and type(loaded[name].data) is np.ndarray
            step = 2**-22 if q.format == "nvfp4" else 0  # the reciprocal of the tensor scale
            np.testing.assert_allclose(values(loaded[name]), values(q), step)


def test_groups_that_only_the_model_could_tell_apart(path):
    tensors = model_of([ScaledFormat("int4", 64), ScaledFormat("int4", -1)])
    save(path, tensors, layout=CT)
    config = quantization_config(tensors)
    for group, target in zip(
        config["config_groups"].values(), ("Linear", "Embedding"), strict=True
    ):
        group["targets"] = [target]
    path.with_name(CONFIG).write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(ValueError, match="several groups"):
        load(path.parent)


CODES, SCALE = np.full((4, 64), 256, E4M3), np.full((4, 1), 2**-12, "float32")
FP8_ROWS = {"num_bits": 8, "type": "float", "strategy": "channel"}


def config_of(*groups, **settings):
    """Each group is its targets and its weights."""
    entries = {f"group_{i}": {"targets": t, "weights": w} for i, (t, w) in enumerate(groups)}
    return {"quant_method": CT, "format": "float-quantized", "config_groups": entries} | settings


@pytest.mark.parametrize(
    "label",
    [
        {"quantization_status": "frozen"},
        {"quantization_status": "initialized"},
        {"format": "dense"},
        {"format": "mixed-precision"},
        {"format": None},
        {"ignore": ["m"]},
        {"quant_method": "sparseml", "sparsity_config": {"format": "dense"}},
    ],
    ids=str,
)
def test_the_tensors_decide_what_is_quantized(tmp_path, label):
    tensors = {"m.weight": CODES, "m.weight_scale": SCALE}
    loaded = load(write_model(tmp_path, tensors, config_of((["Linear"], FP8_ROWS), **label)))
    assert list(loaded) == ["m.weight"] and (values(loaded["m.weight"]) == 0.0625).all()


@pytest.mark.parametrize("status", ["frozen", "compressed"])
def test_a_dense_weight_keeps_its_scales_beside_it(tmp_path, status):
    tensors = {"m.weight": W, "m.weight_scale": SCALE, "m.weight_zero_point": SCALE.astype("int8")}
    config = config_of((["Linear"], FP8_ROWS), quantization_status=status)
    assert_identical(load(write_model(tmp_path, tensors, config)), tensors)


@pytest.mark.parametrize("quantized", ["a.weight", "model.a.weight"])
def test_a_plain_narrow_weight_beside_a_quantized_one(path, quantized):
    plain = {"b.weight": drawn(4, 8, dtype="int8"), "c.weight": CODES}
    save(path, {quantized: weight("mxfp4")} | plain, layout=CT)
    loaded = load(path)
    assert loaded.pop(quantized).format == "mxfp4"
    assert_identical(loaded, plain)


@pytest.mark.parametrize(
    ("target", "ignore", "is_lost"),
    [
        ("Linear", [], True),
        ("m.up", [], True),
        (r"re:m\.u", [], True),
        ("re:up", [], False),
        ("up", [], False),
        ("Linear", ["m.up"], False),
        ("Linear", ["re:.*up$"], False),
        ("Linear", ["re:up"], True),
    ],
)
def test_a_narrow_weight_with_no_scale(tmp_path, target, ignore, is_lost):
    write_model(tmp_path, {"m.up.weight": CODES}, config_of(([target], FP8_ROWS), ignore=ignore))
    if is_lost:
        with pytest.raises(ValueError, match=r"m\.up\.weight_scale is missing"):
            load(tmp_path)
    else:
        assert_identical(load(tmp_path), {"m.up.weight": CODES})


def test_a_name_comes_before_a_pattern_and_that_before_a_class(tmp_path):
    """Each of these blocks fits the scales, so only the targets can choose."""
    blocks = {"Linear": (4, 32), "re:x.mlp": (4, 40), "re:attn": (4, 48), "x.mlp.down": (4, 56)}
    groups = [
        ([target], FP8_ROWS | {"strategy": "block", "block_structure": block})
        for target, block in blocks.items()
    ]
    targets = {
        "x.mlp.down": "x.mlp.down",
        "x.mlp.down2": "re:x.mlp",
        "attn.q": "re:attn",
        "x.attn.q": "Linear",
    }
    parts = {"weight": CODES, "weight_scale": np.float32([[1, 2]])}
    tensors = {f"{module}.{name}": x for module in targets for name, x in parts.items()}
    loaded = load(write_model(tmp_path, tensors, config_of(*groups)))
    for module, target in targets.items():
        assert loaded[f"{module}.weight"].format.block == blocks[target]


@pytest.mark.parametrize(
    ("weights", "parts", "block"),
    [
        ({"strategy": None}, {"_scale": SCALE[0]}, None),
        ({"strategy": "tensor"}, {"_scale": SCALE[:1]}, None),
        ({"strategy": None, "group_size": -1}, {}, -1),
        ({}, {"_scale": SCALE[:, 0]}, -1),
        ({}, {"_zero_point": np.zeros((4, 1), E4M3)}, -1),
        ({"strategy": "block", "block_structure": "1x128"}, {}, (1, 128)),
        ({"strategy": "group", "group_size": 64, "actorder": "weight"}, {}, 64),
        ({"strategy": "group", "group_size": 64}, {"_g_idx": np.full(64, -1, "int32")}, 64),
        (
            {"strategy": "group", "group_size": 64, "actorder": "group"},
            {"_g_idx": np.zeros(64, "int32")},
            64,
        ),
    ],
)
def test_what_earlier_releases_wrote(tmp_path, weights, parts, block):
    parts = {"": CODES, "_scale": SCALE} | parts
    tensors = {f"m.weight{ending}": x for ending, x in parts.items()}
    loaded = load(write_model(tmp_path, tensors, config_of((["Linear"], FP8_ROWS | weights))))
    assert list(loaded) == ["m.weight"] and loaded["m.weight"].format == ScaledFormat(E4M3, block)
    assert (values(loaded["m.weight"]) == 0.0625).all()


def test_reordered_groups_are_refused_whatever_the_label(tmp_path):
    order = np.arange(64, dtype="int32") % 2
    tensors = {"m.weight": CODES, "m.weight_scale": SCALE.repeat(2, 1), "m.weight_g_idx": order}
    weights = FP8_ROWS | {"strategy": "group", "group_size": 32}
    with pytest.raises(ValueError, match="groups are reordered"):
        load(write_model(tmp_path, tensors, config_of((["Linear"], weights))))


def test_fused_experts_and_the_scales_of_activations(tmp_path):
    others = {"m.input_scale": SCALE[0], "m.k_scale": SCALE[0], "m.input_zero_point": drawn(1)}
    experts = {"m.down_proj": np.stack([CODES] * 2), "m.down_proj_scale": np.stack([SCALE] * 2)}
    loaded = load(write_model(tmp_path, experts | others, config_of((["Linear"], FP8_ROWS))))
    np.testing.assert_array_equal(values(loaded.pop("m.down_proj")), np.full((2, 4, 64), 0.0625))
    assert_identical(loaded, others)


def test_mxfp6(tmp_path):
    """The codes are 1, 8, 31 and 40, eight times over."""
    packed, scale = np.uint8([[0x01, 0xF2, 0xA1] * 8]), np.uint8([[128]])
    weights = {"num_bits": 6, "type": "float", "strategy": "group", "group_size": 32}
    config = config_of((["Linear"], weights), format="mxfp6-pack-quantized")
    write_model(tmp_path, {"m.weight_packed": packed, "m.weight_scale": scale}, config)
    if NEWER:
        assert values(load(tmp_path)["m.weight"]).tolist() == [[0.25, 2, 15, -2] * 8]
    else:
        with pytest.raises(ValueError, match=r"m\.weight.*needs jax 0\.12\.2"):
            load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"m.weight_shape": np.int64([3, 64])}, r"\(4, 64\), but weight_shape is \(3, 64\)"),
        ({"m.weight_zero_point": np.full((4, 1), 8, "int8")}, "zero points do not suit int4"),
    ],
)
def test_parts_that_disagree(tmp_path, changes, words):
    parts = {
        "_packed": drawn(4, 8, dtype="int32"),
        "_scale": SCALE,
        "_shape": np.int64([4, 64]),
        "_zero_point": np.full((4, 1), 7, "int8"),
    }
    tensors = {f"m.weight{ending}": x for ending, x in parts.items()}
    weights = {"num_bits": 4, "type": "int", "strategy": "channel", "symmetric": False}
    config = config_of((["Linear"], weights), format="pack-quantized")
    assert (load(write_model(tmp_path, tensors, config))["m.weight"].zero_point == 7).all()
    with pytest.raises(ValueError, match=words):
        load(write_model(tmp_path, tensors | changes, config))
