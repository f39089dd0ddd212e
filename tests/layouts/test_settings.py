"""Each setting and each tensor is applied, refused, harmless, or warned of."""

import numpy as np
import pytest
from checkpoints import CT, E4M3, W, assert_identical, weight, write_model

from jaxcast import Quantized
from jaxcast.checkpoint import load, save

ONE = np.ones((), "float32")
FP8 = {"m.weight": np.ones((8, 32), E4M3), "m.weight_scale": ONE}
ZEROS = {"m.qzeros": np.full((1, 1), 0x77777777, "int32"), "m.scales": np.ones((1, 8), "float16")}
GPTQ, AWQ = (ZEROS | {"m.qweight": np.ones(shape, "int32")} for shape in ((4, 8), (32, 1)))
GPT_OSS = {
    "e.down_proj_blocks": np.ones((2, 8, 1, 16), "uint8"),
    "e.down_proj_scales": np.ones((2, 8, 1), "uint8"),
}
INTEGERS = {"bits": 4, "group_size": 32}
NUMBERS = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def compressed(weights=None, **group):
    group |= {"targets": ["Linear"], "weights": NUMBERS | (weights or {})}
    return {"quant_method": CT, "config_groups": {"group_0": group}}


MODELS = {
    "awq": (AWQ, INTEGERS),
    "gptq": (GPTQ, INTEGERS),
    "auto-round": (GPTQ, INTEGERS),
    "fp8": (FP8, {}),
    "fbgemm_fp8": (FP8, {}),
    "mxfp8": (FP8, {}),
    "modelopt": (FP8, {"quant_algo": "FP8"}),
    "mxfp4": (GPT_OSS, {}),
    CT: (FP8, compressed()),
}


def loaded(folder, method, settings=None, tensors=None):
    stored, config = MODELS[method]
    config = {"quant_method": method} | config | (settings or {})
    return load(write_model(folder, stored | (tensors or {}), config))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("awq", {"version": "gemm", "zero_point": True, "modules_to_not_convert": ["visual"]}),
        ("awq", {"backend": "autoawq", "do_fuse": True, "exllama_config": {"version": 2}}),
        ("gptq", {"damp_percent": 0.1, "model_file_base_name": "model", "true_sequential": True}),
        ("gptq", {"dataset": "c4", "batch_size": 1, "use_exllama": True, "model_seqlen": 2048}),
        ("gptq", {"pack_dtype": "int32", "meta": {"uri": "x"}, "method": "gptq", "rotation": None}),
        ("gptq", {"dynamic": {"-:.*gate": {}, "+:.*mlp": {"bits": 8}}, "lm_head": True}),
        ("auto-round", {"amp": True, "lr": 0.005, "scale_dtype": "torch.float16", "seqlen": 2048}),
        ("fp8", {"activation_scheme": "dynamic", "fmt": "e4m3", "scale_fmt": "ue8m0"}),
        ("fp8", {"weight_scale_semantics": "multiplier", "format": "float8_e4m3fn", "bits": 8}),
        ("fbgemm_fp8", {"activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]}),
        ("modelopt", {"producer": {"name": "modelopt"}, "kv_cache_scheme": NUMBERS}),
        ("mxfp4", {"modules_to_not_convert": ["lm_head"]}),
        (CT, {"sparsity_config": {"format": "dense", "global_sparsity": 0.5}, "version": "0.12"}),
        (CT, {"transform_config": {"config_groups": {}}, "global_compression_ratio": 1.5}),
        (CT, compressed({"observer": "mse", "actorder": "weight"}, input_activations=NUMBERS)),
    ],
)
def test_ordinary_settings_load_without_a_warning(tmp_path, method, settings):
    [q] = loaded(tmp_path, method, settings).values()
    assert isinstance(q, Quantized)


@pytest.mark.parametrize("method", MODELS)
def test_an_unknown_setting_warns_if_it_is_on(tmp_path, method):
    for off in (None, False, 0, "", [], {}, {"enabled": False}, "none"):
        loaded(tmp_path, method, {"novel": off})
    for on in (True, 2, "yes", [0], {"enabled": True}):
        with pytest.warns(UserWarning, match="without applying novel=") as caught:
            loaded(tmp_path, method, {"novel": on})
        assert [it.filename for it in caught] == [__file__]


@pytest.mark.parametrize(
    ("method", "settings", "words"),
    [
        ("gptq", {"dynamic": {"+:m": {"novel": 1}}}, r"dynamic\['\+:m'\].novel=1"),
        ("fp8", {"dynamic": True}, "dynamic=True"),
        ("auto-round", {"extra_config": {"m": {"novel": 1}}}, r"extra_config\['m'\].novel"),
        ("modelopt", {"quantized_layers": {"m": {"novel": 1}}}, r"quantized_layers\['m'\].novel"),
        ("modelopt", {"quantization": {"novel": 1}}, "applying novel=1"),
        (CT, compressed(novel=1), r"config_groups\['group_0'\].novel"),
        (CT, compressed({"novel": 1}), r"config_groups\['group_0'\].weights.novel"),
    ],
)
def test_an_unknown_setting_further_down(tmp_path, method, settings, words):
    with pytest.warns(UserWarning, match=words):
        loaded(tmp_path, method, settings)


@pytest.mark.parametrize("method", MODELS)
@pytest.mark.parametrize(
    "setting",
    [
        {"rotation": "hadamard"},
        {"spinquant_config": {"r1": True}},
        {"weight_scale_semantics": "logarithmic"},
        {"checkpoint_weight_scale_layout": "tiled"},
        {"swap_weight_nibbles": "yes"},
        {"weight_scale_encoding": "csf"},
        {"pack_dtype": "int16"},
    ],
    ids=str,
)
def test_what_one_maker_refuses_all_refuse(tmp_path, method, setting):
    with pytest.raises(ValueError, match=f"it has {next(iter(setting))}=.*raw=True"):
        loaded(tmp_path, method, setting)


@pytest.mark.parametrize(
    ("method", "settings", "words"),
    [
        ("auto-round", {"extra_config": {"m": {"rotation_config": {"n": 32}}}}, "rotation_config"),
        ("gptq", {"weight_scale_semantics": "inverse"}, "scales do not multiply"),
        ("fp8", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("modelopt", {"checkpoint_uses_packed_qkv": True}, "checkpoint_uses_packed_qkv"),
        (CT, compressed({"type": "codebook"}), "type='codebook'"),
        (CT, compressed({"sub_block_structure": [1, 8]}), "sub_block_structure"),
    ],
)
def test_other_refusals(tmp_path, method, settings, words):
    with pytest.raises(ValueError, match=words):
        loaded(tmp_path, method, settings)


def test_a_dense_model_minds_only_rotations(tmp_path):
    config = {"quant_method": "gptq", "novel": True, "pack_dtype": "int16"}
    assert_identical(load(write_model(tmp_path, {"m.weight": W}, config)), {"m.weight": W})
    with pytest.warns(UserWarning, match="applying rotation='hadamard'"):
        load(write_model(tmp_path, {"m.weight": W}, config | {"rotation": "hadamard"}))


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("awq", "mlp.act.scales"),
        ("awq", "mlp.gelu_impl.scales"),
        ("awq", "m.channel_scales"),
        ("gptq", "m.hadamard_matrix"),
        ("auto-round", "attn.spinquant_r1_size"),
        ("fp8", "m.weight_zp"),
        ("fp8", "m.weight_zero_point"),
        ("fp8", "m.weight_scale_2"),
        ("modelopt", "m.svdquant_lora_a"),
        ("modelopt", "dense.pre_quant_scale"),
        ("mxfp4", "e.down_proj_zeros"),
        (CT, "m.smooth"),
    ],
)
def test_tensors_that_change_what_codes_mean(tmp_path, method, name):
    with pytest.raises(ValueError, match=f"{name} .*cannot express.*raw=True"):
        loaded(tmp_path, method, tensors={name: W[0]})


@pytest.mark.parametrize("method", MODELS)
def test_other_tensors_beside_a_weight(tmp_path, method):
    start = "e.down_proj_" if method == "mxfp4" else "m."
    names = [start + it for it in ("bias", "input_scale", "input_global_scale", "k_scale")]
    plain = dict.fromkeys([*names, "m_2.novel", "e.novel", "norm.weight"], W[0])
    assert plain.keys() < loaded(tmp_path, method, tensors=plain).keys()
    with pytest.warns(UserWarning, match=f"without applying the tensor {start}novel"):
        loaded(tmp_path, method, tensors={f"{start}novel": W[0]})


def test_our_own_files_may_have_any_tensor_beside_a_weight(path):
    save(path, {"m.weight": weight("mxfp4"), "m.gain": W[0], "m.shift": W[0]}, layout=CT)
    assert load(path).keys() == {"m.weight", "m.gain", "m.shift"}
