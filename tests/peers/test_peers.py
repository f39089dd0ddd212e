"""Checkpoints and numbers, against the tools that others use. `make test-peers` runs these."""

import sys

import numpy as np
import pytest
import quantize_model
import torch
import transformers
from checkpoints import values
from compressed_tensors import compressors, quantization
from helpers import assert_same, normal
from tiny_models import add_to_config, assert_agree, in_transformers, tiny_llama

from jaxcast import ScaledFormat, checkpoint, quantize

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*without applying")

E4M3, BF16 = "float8_e4m3fn", {"scale": "bfloat16"}
FORMATS = [
    "mxfp4",
    "mxfp8_e4m3",
    "nvfp4",
    *(
        ScaledFormat(e, block, **BF16)
        for e in ("int8", "int4", E4M3)
        for block in (None, -1, 32, (32, 64))
    ),
    *(ScaledFormat("int4", block, zero_point=True, **BF16) for block in (None, -1, 32, (32, 64))),
    ScaledFormat("uint4", 32, zero_point=True, **BF16),
    ScaledFormat("uint8", -1, zero_point=True, **BF16),
    ScaledFormat("int8", -1, zero_point=True, **BF16),
]


@pytest.mark.parametrize("formats", [*([f] for f in FORMATS), FORMATS[::3]], ids=str)
def test_transformers_loads_what_we_write(formats, tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    tensors = checkpoint.load(tmp_path)
    for i, name in enumerate([name for name in tensors if "_proj" in name]):
        tensors[name] = quantize(tensors[name], formats[i % len(formats)])
    checkpoint.save(tmp_path / "model.safetensors", tensors, layout="compressed-tensors")
    add_to_config(tmp_path, checkpoint.quantization_config(tensors))
    assert_agree(tensors, in_transformers(tmp_path), 7)


FP8, FP8_ROWS = ScaledFormat(E4M3, **BF16), ScaledFormat(E4M3, -1, **BF16)
INT8, INT8_ROWS = ScaledFormat("int8", **BF16), ScaledFormat("int8", -1, **BF16)


@pytest.mark.parametrize(
    ("format", "activations", "preset"),
    [
        (INT8_ROWS, INT8_ROWS, "W8A8"),
        (INT8_ROWS, INT8, None),
        (ScaledFormat("int4", 128, **BF16), INT8_ROWS, "W4A8"),
        (FP8, FP8, "FP8"),
        (FP8_ROWS, FP8_ROWS, "FP8_DYNAMIC"),
        (ScaledFormat(E4M3, (128, 128), **BF16), ScaledFormat(E4M3, 128), "FP8_BLOCK"),
        ("nvfp4", "nvfp4", "NVFP4"),
        ("mxfp4", "mxfp4", "MXFP4"),
        ("mxfp8_e4m3", "mxfp8_e4m3", "MXFP8"),
    ],
    ids=str,
)
def test_transformers_rounds_the_activations_that_we_announce(
    format, activations, preset, tmp_path
):
    tiny_llama().save_pretrained(tmp_path)
    tensors, scale = checkpoint.load(tmp_path), 2**-9 if activations == "nvfp4" else 2**-6
    is_static = activations in (INT8, FP8, "nvfp4")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = quantize(tensors[name], format)
        if is_static:
            tensors[name.replace("weight", "input_scale")] = scale
    options = {"layout": "compressed-tensors", "activations": activations}
    checkpoint.save(tmp_path / "model.safetensors", tensors, **options)
    config = checkpoint.quantization_config(tensors, activations=activations)
    add_to_config(tmp_path, config)
    assert_agree(tensors, in_transformers(tmp_path), 7)
    if preset:
        ours = config["config_groups"]["group_0"]["input_activations"]
        theirs = quantization.preset_name_to_scheme(preset, []).input_activations.model_dump()
        assert ours == {field: theirs[field] for field in ours}

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model(torch.tensor([[1]]))
    x, name = normal(16, 128).astype("bfloat16"), "model.layers.0.self_attn.q_proj"
    got = model.get_submodule(name)(torch.from_numpy(x.astype("float32")).bfloat16())
    got, w = got.detach().float().numpy(), values(tensors[f"{name}.weight"])
    given = {"tensor_scale" if activations == "nvfp4" else "scale": scale} if is_static else {}
    if str(activations).startswith("mx"):
        given["scale_rounding"] = "even"
    rounded = values(quantize(x, activations, **given))
    if activations == INT8_ROWS:
        # Their scale is amax / 127.5 in bfloat16, so their errors are unlike ours, but as large.
        assert 0.7 < np.std(got - x @ w.T) / np.std((rounded - x) @ w.T) < 1.5
    else:
        assert np.std(got - rounded @ w.T) < 0.6 * np.std(got - x @ w.T)


@pytest.mark.parametrize(
    "preset",
    [
        "W8A16",
        "W8A8",
        "W4A16",
        "W4A16_ASYM",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
    ],
)
def test_we_load_what_compressed_tensors_writes(preset, tmp_path):
    model, scheme = tiny_llama(), quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            w, shared = module.weight.data, getattr(module, "weight_global_scale", None)
            rows, columns = (1, *module.weight_scale.shape)[-2:]
            blocks = w.reshape(rows, len(w) // rows, columns, -1)
            if shared is not None:
                shared.data.copy_(quantization.utils.generate_gparam(w.min(), w.max()))
            ends = blocks.amin((1, 3)), blocks.amax((1, 3))
            found = quantization.utils.calculate_qparams(*ends, scheme.weights, shared)
            for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
                if hasattr(module, name):
                    getattr(module, name).data.copy_(value.reshape(module.weight_scale.shape))
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(1)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="40kB")
    compressor.update_config(tmp_path)
    assert_agree(checkpoint.load(tmp_path), in_transformers(tmp_path), 7)


@pytest.mark.parametrize(("rule", "mode"), [("down", "FLOOR"), ("up", "RCEIL"), ("even", "EVEN")])
def test_mx_scales_are_torchao_s(rule, mode):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    w = normal(256, 256) ** 3
    scale, data = to_mx(torch.from_numpy(w), torch.float4_e2m1fn_x2, 32, ScaleCalculationMode[mode])
    q = quantize(w, "mxfp4", scale_rounding=rule)
    assert_same(q.scale.view("uint8"), scale.view(torch.uint8).numpy())
    assert_same(q.data.view("uint8"), data.view(torch.uint8).numpy())


def test_zero_points_are_onnx_s():
    from onnx.reference.ops.op_dynamic_quantize_linear import DynamicQuantizeLinear

    for seed in range(20):
        x = normal(1000, seed=seed) + np.float32(seed / 4 - 2)
        q = quantize(x, ScaledFormat("uint8", zero_point=True))
        for ours, theirs in zip(
            (q.data, q.scale, q.zero_point), DynamicQuantizeLinear.eval(x), strict=True
        ):
            assert_same(ours, theirs)


@pytest.mark.parametrize("format", quantize_model.FORMATS)
def test_the_example(format, tmp_path, monkeypatch, capsys):
    tiny_llama().save_pretrained(tmp_path / "dense", max_shard_size="100kB")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["quantize_model.py", "dense", "--format", format])
    quantize_model.main()
    assert f"7 linear layers in {format}" in capsys.readouterr().out
    ours = checkpoint.load(f"dense-{format}")
    assert_agree(ours, in_transformers(f"dense-{format}"), 7)
    if format == "nvfp4":
        assert len({float(q.tensor_scale) for name, q in ours.items() if "_proj" in name}) <= 4
    with pytest.raises(SystemExit, match="is not empty"):
        quantize_model.main()
