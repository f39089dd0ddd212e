"""`activations=`, and the warnings of what vLLM would do. tests/peers asks vLLM itself."""

import dataclasses
import json
import warnings

import jax
import numpy as np
import pytest
from checkpoints import (
    CT,
    E4M3,
    W,
    read_file,
    values,
    weight,
)
from helpers import assert_same

from jaxcast import ScaledFormat
from jaxcast.checkpoint import load, quantization_config, save

INT8, INT8_ROWS, INT4 = ScaledFormat("int8"), ScaledFormat("int8", -1), ScaledFormat("int4", 32)
FP8, FP8_ROWS, FP8_GROUPS = ScaledFormat(E4M3), ScaledFormat(E4M3, -1), ScaledFormat(E4M3, 2)
FP8_BLOCKS = ScaledFormat(E4M3, (2, 2))
FLOAT8, INTEGER8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8, "type": "int"}
TOKEN, STATIC = {"strategy": "token", "dynamic": True}, {"strategy": "tensor", "dynamic": False}


def saved(path, tensors, activations):
    """The file's tensors as stored, and its one group."""
    save(path, tensors, layout=CT, activations=activations)
    arrays, metadata = read_file(path)
    config = quantization_config(tensors, activations=activations)
    assert json.loads(metadata["quantization_config"]) == config
    np.testing.assert_allclose(values(load(path)["m.weight"]), values(tensors["m.weight"]), 2**-22)
    return arrays, config["config_groups"]["group_0"]


def in_groups(size, dynamic=True, strategy="group", **fields):
    return {"strategy": strategy, "group_size": size, "dynamic": dynamic} | fields


@pytest.mark.parametrize(
    ("format", "activations", "kind", "fields"),
    [
        (INT8_ROWS, INT8_ROWS, "int-quantized", INTEGER8 | TOKEN),
        (INT4, ScaledFormat("int8", (1, -1)), "pack-quantized", INTEGER8 | TOKEN),
        (FP8_ROWS, FP8_ROWS, "float-quantized", FLOAT8 | TOKEN),
        (FP8_BLOCKS, FP8_GROUPS, "float-quantized", FLOAT8 | in_groups(2)),
        (
            "mxfp4",
            "mxfp8_e4m3",
            "mxfp4-pack-quantized",
            FLOAT8 | in_groups(32, scale_dtype="torch.uint8"),
        ),
    ],
)
@pytest.mark.sweep
def test_scales_found_at_run_time(path, format, activations, kind, fields):
    arrays, group = saved(path, {"m.weight": weight(format)}, activations)
    assert (group["format"], group["input_activations"]) == (kind, fields | {"symmetric": True})
    assert all(name.startswith("m.weight") for name in arrays)


@pytest.mark.parametrize(
    "scale", [0.25, np.float64(0.25), np.full((1, 1), 0.25, "bfloat16"), jax.numpy.float32(0.25)]
)
def test_static_scales(path, scale):
    arrays, group = saved(path, {"m.weight": weight(INT8), "m.input_scale": scale}, INT8)
    assert group["input_activations"] == INTEGER8 | STATIC | {"symmetric": True}
    assert_same(arrays["m.input_scale"], np.float32([0.25]))
    assert_same(arrays["m.weight"], weight(INT8).data)

    arrays, group = saved(path, {"m.weight": weight("nvfp4"), "m.input_scale": scale}, "nvfp4")
    assert group["input_activations"] == group["weights"] | {"dynamic": "local"}
    assert_same(arrays["m.input_global_scale"], np.float32([4]))
    assert "m.input_scale" not in arrays


def test_unsigned_integers_move_to_signed_ones(path):
    affine = ScaledFormat("uint8", zero_point=True)
    tensors = {"m.weight": weight(affine), "m.input_scale": 0.5, "m.input_zero_point": 3}
    with pytest.warns(UserWarning, match="vLLM has no scheme .* with zero points"):
        arrays, group = saved(path, tensors, affine)
    assert_same(arrays["m.input_zero_point"], np.int8([-125]))
    assert not group["input_activations"]["symmetric"]
    with pytest.raises(ValueError, match="must be a value of uint8, not 256"):
        quantization_config(tensors | {"m.input_zero_point": 256}, activations=affine)


def test_an_embedding_s_indices_are_not_rounded(path):
    tensors = {"m.weight": weight(INT8_ROWS), "model.embed_tokens.weight": weight(INT8_ROWS)}
    saved(path, tensors | {"m.input_scale": 1.0}, INT8)
    config = json.loads(read_file(path)[1]["quantization_config"])
    embedding = config["config_groups"]["group_1"]
    assert embedding["format"] == "pack-quantized" and "input_activations" not in embedding


@pytest.mark.parametrize(
    ("more", "activations", "words"),
    [
        ({}, FP8, "needs 'm.input_scale'"),
        ({"m.input_global_scale": W[0, 0]}, "nvfp4", "reciprocal of 'm.input_global_scale'"),
        ({"m.input_scale": W[0]}, FP8, "must be one real number"),
        *(({"m.input_scale": x}, FP8, "positive and finite") for x in (0, -1, np.nan, 1e39, 1e-50)),
        ({"m.input_scale": 1e-40}, "nvfp4", "cannot hold the reciprocal of 'm.input_scale'"),
        ({"m.input_scale": 1}, ScaledFormat("int8", zero_point=True), "'m.input_zero_point'"),
        ({}, FP8_BLOCKS, "no scheme for activations"),
        ({}, "mxfp6_e2m3", "no scheme for activations"),
        ({}, ScaledFormat("float8_e5m2", -1), "no scheme for activations"),
        ({}, ScaledFormat(E4M3, 48), "48 activations do not divide the 64 inputs of 'm.weight'"),
        ({}, "int8", "int8 has no scale"),
        ({"m.weight": W}, FP8_ROWS, "there are none"),
    ],
)
def test_mistakes(path, more, activations, words):
    tensors = {"m.weight": weight(FP8)} | more
    with pytest.raises(ValueError, match=words):
        save(path, tensors, layout=CT, activations=activations)
    with pytest.raises(ValueError, match=words):
        quantization_config(tensors, activations=activations)
    assert not path.exists()


def test_our_own_layout_has_no_activations(path):
    with pytest.raises(ValueError, match="needs layout='compressed-tensors'"):
        save(path, {"m.weight": weight(FP8)}, activations=FP8_ROWS)


Q, K, V, GATE, UP = (f"l.{name}_proj.weight" for name in ("q", "k", "v", "gate", "up"))
EXPERT, OTHER_EXPERT = "l.experts.0.w1.weight", "l.experts.11.w2.weight"
INPUT_SCALES = {"l.q_proj.input_scale": 1.0, "l.k_proj.input_scale": 2.0}


def model(formats):
    """A string that ends in "*" stands for that format with another tensor scale."""
    doubled = dataclasses.replace(weight("nvfp4"), tensor_scale=2 * weight("nvfp4").tensor_scale)
    special = {"nvfp4*": doubled, "dense": W}
    return {
        name: x if isinstance(x, float) else special[x] if x in special else weight(x)
        for name, x in formats.items()
    }


@pytest.mark.parametrize(
    ("formats", "activations", "words"),
    [
        ({Q: "nvfp4", K: "nvfp4", V: "nvfp4*"}, None, "q_proj, l.k_proj, l.v.*one tensor scale"),
        ({GATE: "nvfp4", UP: "nvfp4*"}, None, "gate_proj, l.up_proj.*one tensor scale"),
        ({EXPERT: "nvfp4", "l.experts.0.w3.weight": "nvfp4*"}, None, "one tensor scale"),
        ({Q: INT8_ROWS, K: INT4}, None, "in one format"),
        ({Q: INT4, K: INT4, V: "dense"}, None, "in one format"),
        ({GATE: "dense", UP: INT4}, None, "in one format"),
        ({EXPERT: INT4, OTHER_EXPERT: "dense"}, None, "l.experts: .*in one format"),
        ({Q: FP8_BLOCKS, GATE: FP8_BLOCKS}, None, r"\(and 1 more\).*without activations"),
        ({EXPERT: FP8_ROWS}, None, "experts of fp8 by row without activations"),
        ({EXPERT: FP8}, FP8_ROWS, "refuses or ignores activations"),
        ({Q: FP8_GROUPS}, None, "no scheme for weights of fp8 in groups"),
        ({Q: INT8}, None, "int8 with one scale without activations"),
        ({Q: ScaledFormat("int8", (2, 2))}, None, "no scheme for weights of int8 in 2-D blocks"),
        ({"embed_tokens.weight": "nvfp4"}, None, "no scheme for embeddings of nvfp4"),
        ({Q: "nvfp4"}, FP8_ROWS, "refuses or ignores activations of fp8 by row"),
        ({Q: INT4}, FP8_ROWS, "groups of 128"),
        ({Q: INT8_ROWS}, FP8_ROWS, "refuses or ignores activations of fp8 by row"),
        ({Q: FP8_ROWS}, ScaledFormat("int8", -1, zero_point=True), "refuses or ignores"),
        ({Q: INT4}, ScaledFormat("int8", -1, zero_point=True), "zero points in activations"),
        ({Q: FP8_BLOCKS}, ScaledFormat(E4M3, 32), "ignores the activations' block size"),
        (dict.fromkeys((Q, K), ScaledFormat(E4M3, (4, 4))), ScaledFormat(E4M3, 4), "their rows"),
        ({Q: "nvfp4", K: "nvfp4"} | INPUT_SCALES, "nvfp4", "one input_scale"),
        ({Q: INT8, K: INT8} | INPUT_SCALES, INT8, "one input_scale"),
        ({Q: FP8, K: FP8} | INPUT_SCALES, None, "Transformers ignores it"),
        ({Q: FP8, K: FP8} | INPUT_SCALES, FP8_ROWS, "Transformers ignores it"),
    ],
)
def test_what_vllm_would_get_wrong(path, formats, activations, words):
    with pytest.warns(UserWarning, match=words) as caught:
        save(path, model(formats), layout=CT, activations=activations)
    assert [(w.filename, "vLLM" in str(w.message)) for w in caught] == [(__file__, True)]
    assert {name for name in load(path) if "input" not in name} == formats.keys() - INPUT_SCALES


@pytest.mark.parametrize(
    ("formats", "activations"),
    [
        ({Q: "nvfp4", K: "nvfp4", GATE: "nvfp4*", "other.v_proj.weight": "nvfp4*"}, None),
        ({Q: INT4, K: ScaledFormat("int4", 32, scale="bfloat16"), GATE: "mxfp4"}, None),
        ({Q: FP8, K: FP8} | INPUT_SCALES, FP8),
        ({V: ScaledFormat(E4M3, (4, 4))}, ScaledFormat(E4M3, 4)),
        ({Q: FP8_BLOCKS, K: FP8_BLOCKS, EXPERT: FP8_BLOCKS}, FP8_GROUPS),
        ({EXPERT: FP8_ROWS, OTHER_EXPERT: FP8_ROWS, "l.shared_experts.w2.weight": FP8}, FP8_ROWS),
    ],
)
def test_what_it_reads_right_gives_no_warning(path, formats, activations):
    with warnings.catch_warnings(record=True, action="always") as caught:
        save(path, model(formats), layout=CT, activations=activations)
    assert not caught
