"""What we write, in vLLM's config parser and weight loader. They run on a CPU, with no kernels."""

import contextlib
import importlib
import itertools
import pkgutil
import warnings
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from checkpoints import CT, E4M3, repeated, values
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from helpers import normal
from safetensors.torch import load_file
from vllm.distributed import parallel_state
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, schemes
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from jaxcast import ScaledFormat, checkpoint, quantize

pytestmark = pytest.mark.filterwarnings("ignore")

FP8, FP8_ROWS, FP8_GROUPS, FP8_BLOCKS = (ScaledFormat(E4M3, b) for b in (None, -1, 128, (128, 128)))
INT8, INT8_ROWS, INT8_GROUPS = (ScaledFormat("int8", block) for block in (None, -1, 128))
INT4_ROWS, INT4_GROUPS = (ScaledFormat("int4", block) for block in (-1, 128))
AFFINE_INT4, AFFINE_INT8 = (
    ScaledFormat(e, b, zero_point=True) for e, b in [("uint4", 128), ("int8", -1)]
)
WEIGHTS = [
    *("mxfp4", "mxfp8_e4m3", "nvfp4", FP8, FP8_ROWS, FP8_GROUPS, FP8_BLOCKS),
    *(INT8, INT8_ROWS, INT8_GROUPS, ScaledFormat("int8", (128, 128)), AFFINE_INT8),
    *(ScaledFormat("int4"), INT4_ROWS, INT4_GROUPS, ScaledFormat("int4", 32), AFFINE_INT4),
]
ACTIVATIONS = [
    *(None, "mxfp4", "mxfp8_e4m3", "nvfp4", FP8, FP8_ROWS, FP8_GROUPS, ScaledFormat(E4M3, 64)),
    *(INT8, INT8_ROWS, INT8_GROUPS, AFFINE_INT8, INT4_ROWS),
]
ROWS = {"q": 256, "k": 128, "v": 128}
INPUTS = 256


@pytest.fixture(scope="module", autouse=True)
def one_h100_without_kernels():
    settings = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.float32))
    with contextlib.ExitStack() as stack:

        def replace(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        replace(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))
        replace(current_platform, "get_device_capability", lambda: DeviceCapability(9, 0))
        for found in pkgutil.iter_modules(schemes.__path__):
            module = importlib.import_module(f"{schemes.__name__}.{found.name}")
            for name in vars(module):
                if name.endswith("_linear_kernel"):
                    kernel = mock.MagicMock(__name__="Kernel")
                    replace(module, name, mock.Mock(return_value=kernel))
                elif name == "get_current_vllm_config":
                    replace(module, name, lambda: settings)
        yield


def attention(format, **options):
    """q, k and v, cut from one matrix so that they share any scale of the whole."""
    whole = normal(sum(ROWS.values()), INPUTS)
    parts = np.split(whole, np.cumsum(list(ROWS.values()))[:-1])
    if format == "nvfp4":
        options.setdefault("tensor_scale", np.abs(whole).max() / 2688)
    if getattr(format, "block", 1) is None:
        options["scale"] = quantize(whole, format).scale
    return {
        f"a.{name}_proj.weight": jax.device_get(quantize(x, format, **options))
        for name, x in zip(ROWS, parts, strict=True)
    }


def save(path, tensors, activations=None):
    """vLLM's reading of the config, and the warnings of `save`."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        checkpoint.save(path, tensors, layout=CT, activations=activations)
    entry = checkpoint.quantization_config(tensors, activations=activations)
    config = compressed_tensors.CompressedTensorsConfig.from_config(entry)
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    return config, [str(warning.message) for warning in caught]


def loaded_layer(path, config):
    layer = QKVParallelLinear(
        INPUTS, 128, 2, 1, bias=False, quant_config=config, prefix="a.qkv_proj"
    )
    parameters, filled = dict(layer.named_parameters()), set()
    for key, x in load_file(path).items():
        _, module, name = key.split(".")
        parameters[name].weight_loader(parameters[name], x, module[0])
        filled.add((name, module[0]))
    assert filled == set(itertools.product(parameters, ROWS)), "a parameter was left unset"
    # Unlike the others, this scheme repacks its weights on the GPU.
    if not isinstance(layer.scheme, schemes.CompressedTensorsW4A8Fp8):
        with mock.patch("vllm._custom_ops.scaled_fp8_quant", scaled_fp8_quant):
            layer.quant_method.process_weights_after_loading(layer)
    return layer


def scaled_fp8_quant(x, scale):
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def weights_in(layer, bits):
    """The values that a kernel would compute from the layer's parameters."""
    shape = torch.Size((sum(ROWS.values()), INPUTS))
    data = layer.weight_packed if hasattr(layer, "weight_packed") else layer.weight
    if data.dtype == torch.int32:
        data = unpack_from_int32(data.data, bits, shape)
    elif data.dtype == torch.uint8:
        data = unpack_fp4_from_uint8(data.data, *shape, dtype=torch.float32)
    data = (data if data.shape == shape else data.T).double().numpy()

    def spread(x):
        x = x.double().numpy()
        if x.shape == (len(ROWS),):
            x = x.repeat(list(ROWS.values()))
        x = x.reshape(len(np.atleast_1d(x)), -1)
        return repeated(x, shape, (shape[0] // x.shape[0], shape[1] // x.shape[1]))

    scale = layer.weight_scale.data
    if hasattr(layer, "weight_zero_point"):
        zero = unpack_from_int32(layer.weight_zero_point.data, bits, scale.shape, packed_dim=0)
        data = data - spread(zero)
    scale = 2.0 ** (spread(scale) - 127) if scale.dtype == torch.uint8 else spread(scale)
    return data * scale * float(getattr(layer, "weight_global_scale", 1))


def activations_in(scheme):
    """The formats that a scheme stands for. For MX, vLLM rounds inputs wherever the GPU can."""
    match type(scheme).__name__.removeprefix("CompressedTensors"):
        case "WNA16" | "W8A16Fp8":
            return [None]
        case "W4A4Fp4":
            return [None if scheme.use_a16 else "nvfp4"]
        case "W4A4Mxfp4":
            return [None, "mxfp4"]
        case "W8A8Mxfp8":
            return [None, "mxfp8_e4m3"]
        case "W4A8Mxfp4":
            return ["mxfp8_e4m3", FP8_ROWS, FP8_GROUPS, ScaledFormat(E4M3, 64)]
        case "W4A8Fp8":
            return [FP8_ROWS]
        case "W8A8Fp8" if scheme.weight_block_size:
            return [ScaledFormat(E4M3, scheme.act_q_group_shape.col)]
        case "W8A8Fp8":
            return [FP8 if scheme.is_static_input_scheme else FP8_ROWS]
        case "W8A8Int8":
            block = None if scheme.is_static_input_scheme else -1
            return [ScaledFormat("int8", block, zero_point=not scheme.input_symmetric)]
        case "WNA8Int" | "WNA4Int":
            inputs = scheme.input_quant
            return [ScaledFormat(f"int{inputs.num_bits}", inputs.group_size or -1)]
    raise NotImplementedError(scheme)


#: vLLM has no one error for a file that it cannot load.
REFUSALS = AssertionError, AttributeError, KeyError, NotImplementedError, ValueError


@pytest.mark.parametrize("format", WEIGHTS, ids=str)
def test_save_warns_exactly_where_vllm_fails_or_ignores_the_activations(format, tmp_path):
    path, weights = tmp_path / "model.safetensors", attention(format)
    exact = np.concatenate([values(q) for q in weights.values()])
    for activations in ACTIVATIONS:
        is_static = activations in ("nvfp4", FP8, INT8)
        scales = {f"a.{name}_proj.input_scale": 0.25 for name in ROWS if is_static}
        config, caught = save(path, weights | scales, activations)
        try:
            layer = loaded_layer(path, config)
        except REFUSALS as error:
            assert caught, (activations, error)
            continue
        assert bool(caught) == (activations not in activations_in(layer.scheme)), activations
        if not caught:
            bits = config.target_scheme_map["a.q_proj"]["weights"].num_bits
            np.testing.assert_allclose(weights_in(layer, bits), exact, 2**-22)
        if not caught and is_static:
            name = "input_global_scale" if activations == "nvfp4" else "input_scale"
            assert float(getattr(layer, name)) == 0.25


def test_tensor_scales_of_their_own(tmp_path):
    weights = attention("nvfp4", tensor_scale=None)
    config, [warning] = save(tmp_path / "file", weights)
    got = weights_in(loaded_layer(tmp_path / "file", config), 4)
    exact = np.concatenate([values(q) for q in weights.values()])
    assert "one tensor scale" in warning and not np.allclose(got, exact, 0.01)


@pytest.mark.parametrize(
    ("format", "name"), [(INT8, "input_scale"), ("nvfp4", "input_global_scale")]
)
def test_input_scales_of_their_own(format, name, tmp_path):
    scales = {f"a.{it}_proj.input_scale": x for it, x in zip(ROWS, (4.0, 2.0, 1.0), strict=True)}
    config, [warning] = save(tmp_path / "file", attention(format) | scales, format)
    kept = getattr(loaded_layer(tmp_path / "file", config), name)
    assert "one input_scale" in warning and float(kept) < 4


@pytest.mark.parametrize("other", [INT4_ROWS, None])
def test_different_formats_in_a_fused_layer(other, tmp_path):
    name = "a.k_proj.weight"
    k = attention(other)[name] if other else normal(ROWS["k"], INPUTS)
    config, [warning] = save(tmp_path / "file", attention(INT8_ROWS) | {name: k})
    assert "in one format" in warning
    with pytest.raises((AssertionError, KeyError)):
        loaded_layer(tmp_path / "file", config)


def test_blocks_that_straddle_fused_layers(tmp_path):
    weights = attention(ScaledFormat(E4M3, (256, 256)))
    config, [warning] = save(tmp_path / "file", weights, ScaledFormat(E4M3, 256))
    assert "divide their rows" in warning
    with pytest.raises(ValueError, match="not divisible"):
        loaded_layer(tmp_path / "file", config)


def test_a_scale_that_the_config_does_not_announce(tmp_path):
    config, [warning] = save(tmp_path / "file", attention(FP8_ROWS) | {"a.q_proj.input_scale": 1})
    assert "no such static scale" in warning
    with pytest.raises(KeyError, match="input_scale"):
        loaded_layer(tmp_path / "file", config)


@pytest.mark.parametrize(
    ("formats", "activations", "error"),
    [
        ([FP8_ROWS] * 3, None, "only format: pack-quantized"),
        ([FP8_BLOCKS] * 3, None, "has no attribute 'num_bits'"),
        ([INT8] * 3, INT8_ROWS, "we require channelwise"),
        ([INT4_GROUPS, INT4_GROUPS, INT8_ROWS], None, "same quantization scheme"),
    ],
)
def test_experts_that_vllm_refuses(formats, activations, error, tmp_path):
    names = {"gate": "w1", "up": "w3", "down": "w2"}
    tensors = {
        f"mlp.experts.0.{name}.weight": quantize(normal(128, INPUTS), format)
        for name, format in zip(names.values(), formats, strict=True)
    }
    config, [warning] = save(tmp_path / "file", tensors, activations)
    layer = mock.Mock(**{f"ckpt_{role}_proj_name": name for role, name in names.items()})
    assert "experts" in warning
    with pytest.raises(REFUSALS, match=error):
        compressed_tensors.CompressedTensorsMoEMethod.get_moe_method(config, layer, "mlp.experts")
