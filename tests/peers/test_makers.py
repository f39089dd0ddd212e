"""Each reader of another tool's layout, against the code that writes or runs that layout."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from checkpoints import CONFIG, values
from helpers import assert_same, normal
from safetensors.torch import load_file, save_file
from tiny_models import HEADS, SIZES, add_to_config, assert_agree, in_transformers, tiny_llama

from jaxcast import Quantized, ScaledFormat, checkpoint, dequantize, quantize
from jaxcast._layouts import packing
from jaxcast._layouts.models import LAYOUTS

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*without applying")


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def loaded(folder, tensors, config):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / CONFIG).write_text(json.dumps({"quantization_config": config}))
    return checkpoint.load(folder)


@pytest.mark.parametrize("group", [32, -1])
@pytest.mark.parametrize(
    ("layout", "bits"), [("awq", 4), ("gptq", 4), ("gptq", 8), ("gptq_v2", 4), ("gptq_v2", 8)]
)
def test_awq_and_gptq_as_vllm_packs_them(layout, bits, group, tmp_path):
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import ScalarType

    w = torch.from_numpy(normal(128, 48)).half()
    theirs, codes, scale, zero = quant_utils.quantize_weights(
        w, ScalarType.uint(bits, None), group, zero_points=True
    )
    config = {"quant_method": layout.removesuffix("_v2"), "bits": bits, "group_size": group}
    if layout == "awq":
        packed = [quant_utils.awq_pack(x, bits, *x.shape) for x in (codes, zero)]
    else:
        config["checkpoint_format"] = layout
        zero = zero - 1 if layout == "gptq" else zero
        packed = [
            quant_utils.gptq_pack(codes, bits, *codes.shape),
            quant_utils.pack_cols(zero, bits, *zero.shape),
        ]
    tensors = {"m.qweight": packed[0], "m.qzeros": packed[1], "m.scales": scale}
    q = loaded(tmp_path, tensors, config)["m.weight"]
    assert q.format == ScaledFormat(f"uint{bits}", group, scale="float16", zero_point=True)
    np.testing.assert_array_equal(values(q).astype("float16"), theirs.T.numpy())


@pytest.mark.parametrize(
    ("ending", "block", "scale_dtype", "is_fp4"),
    [
        ("scale", [128, 128], torch.float8_e8m0fnu, False),
        ("scale", [128, 128], torch.float8_e8m0fnu, True),
        ("weight_scale_inv", [1, 32], torch.uint8, False),
        ("weight_scale_inv", None, torch.float32, False),
    ],
    ids=["DeepSeek-V4", "its experts", "MXFP8", "one scale"],
)
def test_fp8_as_transformers_dequantizes_it(ending, block, scale_dtype, is_fp4, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    codes = (torch.randn(256, 384) * 50).to(torch.float8_e4m3fn)
    scale = torch.tensor(0.3)
    if block:
        rows, columns = (1, 32) if is_fp4 else block
        scale = random_bytes(256 // rows, 384 // columns, low=115, high=130).view(scale_dtype)
    if is_fp4:
        codes = random_bytes(256, 192).view(torch.int8)
    theirs = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scale})["weight"]
    config = {"quant_method": "fp8", "weight_block_size": block}
    q = loaded(tmp_path, {"m.weight": codes, f"m.{ending}": scale}, config)["m.weight"]
    np.testing.assert_array_equal(values(q).astype("float32"), theirs.float().numpy())


def test_fused_experts_as_transformers_quantizes_them(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config()
    name, w = "experts.down_proj", torch.from_numpy(normal(2, 128, 256))
    tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({name: [w]})
    theirs = Fp8Dequantize(None).convert(tensors)[name][0]
    q = loaded(tmp_path, tensors, config.to_dict())[name]
    np.testing.assert_array_equal(values(q).astype("float32"), theirs.numpy())


def test_fbgemm_s_rows_as_torchao_quantizes_them(tmp_path):
    """FBGEMM's own kernel needs a GPU. torchao makes the same two tensors."""
    from torchao.quantization import Float8Tensor, PerRow

    theirs = Float8Tensor.from_hp(torch.from_numpy(normal(48, 64)), granularity=PerRow())
    tensors = {"m.weight": theirs.qdata, "m.weight_scale": theirs.scale}
    q = loaded(tmp_path, tensors, transformers.FbgemmFp8Config().to_dict())["m.weight"]
    np.testing.assert_array_equal(values(q).astype("float32"), theirs.dequantize().numpy())


def exported_by_modelopt(folder, recipes):
    """Quantizes a model with ModelOpt, exports it, and returns its weights from before."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = tiny_llama()
    model.config.architectures = ["LlamaForCausalLM"]
    dense = {name: x.float().numpy() for name, x in model.state_dict().items()}
    rules = [{"quantizer_name": "*", "enable": False}]
    for pattern, name in recipes.items():
        for rule in copy.deepcopy(getattr(mtq, name)["quant_cfg"]):
            if rule["quantizer_name"] == "*weight_quantizer":
                rules.append(rule | {"quantizer_name": f"*{pattern}*weight_quantizer"})
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"})
    export_hf_checkpoint(model, export_dir=folder)
    return dense


NVFP4, FP8, MXFP8 = "NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG", "MXFP8_DEFAULT_CFG"


@pytest.mark.parametrize(
    "recipes",
    [
        {"_proj": FP8},
        {"_proj": MXFP8},
        {"_proj": NVFP4},
        {"_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG"},
        {"_proj": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"},
        {"self_attn": FP8, "mlp": NVFP4, "down_proj": MXFP8},
    ],
    ids=lambda recipes: "+".join(recipes.values()),
)
def test_what_modelopt_exports(recipes, tmp_path):
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    dense = exported_by_modelopt(tmp_path, recipes)
    stored = load_file(tmp_path / "model.safetensors")
    ours = checkpoint.load(tmp_path)
    quantized = {name: q for name, q in ours.items() if isinstance(q, Quantized)}
    assert len(quantized) == 7 and ours.keys() == dense.keys()
    # A matrix of just one block is exported with a scalar for its scale.
    has_lone_blocks = "BLOCKWISE" in recipes.get("_proj", "")
    assert len({q.format for q in quantized.values()}) == len(recipes) + has_lone_blocks
    for name, q in quantized.items():
        codes, scale = stored[name], stored[f"{name}_scale"]
        if q.format == "nvfp4":
            theirs = NVFP4QTensor(q.shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
            )
            np.testing.assert_allclose(values(q), theirs, 2**-22)
        elif q.format == "mxfp8_e4m3":
            theirs = MXFP8QTensor(q.shape, torch.float32, codes).dequantize(scale=scale)
            np.testing.assert_array_equal(values(q), theirs)
        # Whatever the scales' shape, each element is within fp8's or fp4's rounding of the weight.
        error = np.linalg.norm(values(q) - dense[name]) / np.linalg.norm(dense[name])
        assert error < (0.11 if q.format == "nvfp4" else 0.03)
    (tmp_path / CONFIG).unlink()
    from_side_file = checkpoint.load(tmp_path)
    assert all(np.array_equal(values(from_side_file[n]), values(q)) for n, q in quantized.items())


def test_deepseek(tmp_path):
    model = tiny_llama()
    model.config.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        tensors[name] = (torch.randn(rows, columns) * 50).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand(rows // 128, columns // 128) / 1000
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    scheme = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    add_to_config(tmp_path, scheme)
    theirs = in_transformers(tmp_path, dtype=torch.float32)
    quantized = {n: q for n, q in checkpoint.load(tmp_path).items() if isinstance(q, Quantized)}
    assert len(quantized) == 7
    for name, q in quantized.items():
        assert_same(dequantize(q, "float32"), theirs[name])


def test_gpt_oss(tmp_path):
    torch.manual_seed(0)
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 32}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**SIZES, **HEADS, **experts))
    model.bfloat16().save_pretrained(tmp_path)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random_bytes(count, outputs, inputs // 32, 16)
        tensors[f"{name}_scales"] = random_bytes(count, outputs, inputs // 32, low=117, high=122)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    add_to_config(tmp_path, {"quant_method": "mxfp4"})
    theirs = in_transformers(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert_agree(checkpoint.load(tmp_path), theirs, 2)


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
def test_modelopt(file, tmp_path):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    w = normal(32, 64)
    packed, scale, tensor_scale = NVFP4QTensor.quantize(torch.from_numpy(w), 16)
    parts = {"": packed._quantized_data, "_scale": scale, "_scale_2": tensor_scale.reshape(1)}
    tensors = {f"m.weight{end}": x for end, x in parts.items()} | {"m.input_scale": torch.ones(())}
    save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quant_algo": "NVFP4", "group_size": 16}
    config = {"quantization_config": {"quant_method": "modelopt", **scheme}}
    (tmp_path / file).write_text(json.dumps({"quantization": scheme} if "hf" in file else config))
    loaded = checkpoint.load(tmp_path)
    assert loaded.keys() == {"m.weight", "m.input_scale"}
    theirs = packed.dequantize(
        torch.float32, scale=scale, double_scale=tensor_scale, block_sizes={-1: 16}
    )
    np.testing.assert_allclose(dequantize(loaded["m.weight"], "float32"), theirs, 2**-22)
    np.testing.assert_array_equal(loaded["m.weight"].data, quantize(w, "nvfp4").data)


def test_every_setting_of_the_makers_is_sorted():
    from compressed_tensors import quantization
    from compressed_tensors.config import SparsityCompressionConfig

    configs = [
        transformers.AutoRoundConfig(),
        transformers.AwqConfig(),
        transformers.FbgemmFp8Config(),
        transformers.FineGrainedFP8Config(),
        transformers.GPTQConfig(4),
        transformers.Mxfp4Config(),
    ]
    for config in configs:
        written = json.loads(config.to_json_string(use_diff=False))
        table = LAYOUTS[written["quant_method"]](written).settings
        assert not written.keys() - table.keys()
    top = LAYOUTS["compressed-tensors"]({}).settings
    group = top["config_groups"].table
    for model, table in [
        (quantization.QuantizationConfig, top),
        (quantization.QuantizationScheme, group),
        (quantization.QuantizationArgs, group["weights"].table),
        (SparsityCompressionConfig, top["sparsity_config"].table),
    ]:
        assert not model.model_fields.keys() - table.keys()


def test_swizzled_scales_as_torchao_tiles_them(tmp_path):
    from torchao.prototype.mx_formats.utils import to_blocked

    scale = random_bytes(200, 6, high=127).view(torch.float8_e4m3fn)
    tensors = {"m.weight": random_bytes(200, 48), "m.weight_scale_2": torch.ones(())}
    config = {"quant_algo": "NVFP4", "checkpoint_weight_scale_layout": "swizzled"}
    q = loaded(tmp_path, tensors | {"m.weight_scale": to_blocked(scale)}, config)["m.weight"]
    np.testing.assert_array_equal(q.scale.astype("float32"), scale.float().numpy())


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_fbgemm_s_experts_as_transformers_lays_them_out(name, tmp_path, monkeypatch):
    """Only the kernel that finds each row's scale, which needs a GPU, is replaced."""
    from transformers.integrations import fbgemm_fp8

    def quantize_rows(x):
        scale = x.abs().amax(-1) / 448
        return (x / scale[:, None]).to(torch.float8_e4m3fn), scale

    monkeypatch.setattr(fbgemm_fp8, "quantize_fp8_per_row", quantize_rows, raising=False)
    experts = object.__new__(fbgemm_fp8.FbgemmFp8Llama4TextExperts)
    w = torch.from_numpy(normal(2, 16, 16)) * 2.0 ** torch.arange(16)
    tensors = fbgemm_fp8.FbgemmFp8Quantize(None).convert(
        {f"experts.{name}": [w]}, SimpleNamespace(get_submodule=lambda name: experts)
    )
    q = loaded(tmp_path, tensors, transformers.FbgemmFp8Config().to_dict())[f"experts.{name}"]
    np.testing.assert_allclose(values(q), w, 2**-4, 2**-3)


def test_6_bit_floats_are_packed_as_compressed_tensors_packs_them():
    from compressed_tensors.compressors.mxfp6.helpers import pack_fp6_to_uint8

    x = np.arange(64, dtype="uint8").reshape(2, 32).view("float6_e2m3fn")
    theirs = pack_fp6_to_uint8(torch.from_numpy(x.astype("float32"))).numpy()
    assert_same(packing.unpack(theirs, 6), x.view("uint8"))
