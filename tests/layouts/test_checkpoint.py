"""Checkpoints, as far as they can be checked alone. tests/peers holds them to other tools."""

import json
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import NAMES, assert_same, hard, normal

from jaxcast import Quantized, ScaledFormat, dequantize, quantize
from jaxcast._layouts import files
from jaxcast.checkpoint import load, quantization_config, save

safetensors = pytest.importorskip("safetensors")

E4M3, CT = "float8_e4m3fn", "compressed-tensors"
W = normal(6, 64)
SHARED = [
    "mxfp4",
    "mxfp8_e4m3",
    "nvfp4",
    ScaledFormat("int8", -1),
    ScaledFormat("int8", zero_point=True),
    ScaledFormat("int4", 16, scale="bfloat16"),
    ScaledFormat("int4", 32, zero_point=True),
    ScaledFormat("uint4", -1, zero_point=True),
    ScaledFormat(E4M3),
    ScaledFormat(E4M3, (4, 48), scale="float16"),
]


def assert_identical(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert type(a) is np.ndarray and (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == np.asarray(b).tobytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_dtype_and_format_comes_back_bit_for_bit(path):
    tensors = {name: np.resize(hard(name, 1000), (7, 143)).T for name in NAMES}
    tensors |= {str(format): quantize(W[:5, :37], format, axis=-1) for format in SHARED}
    tensors |= {
        "complex": np.complex128([1j, np.nan]),
        "scalar": np.array(-2, "int2"),
        "empty": np.zeros((0, 3), "uint4"),
        "batch": jax.vmap(lambda x: quantize(x, "nvfp4", axis=0))(W),
        "e3m4": quantize(W.astype("bfloat16"), ScaledFormat("float8_e3m4", (2, -1))),
        "mxfp4.scale": W,
        "__metadata__": W[0],
        "": W[1],
        "ünï/cödé": W[2],
    }
    save(path, tensors)
    loaded = load(path)
    assert list(loaded) == list(tensors)
    assert_identical(loaded, tensors)
    assert_identical(load(path.parent), tensors)


def test_mxfp4_takes_its_4_and_a_quarter_bits(path):
    save(path, {"w": quantize(normal(512, 512), "mxfp4")})
    assert 8 * path.stat().st_size / 512**2 == pytest.approx(4.25, abs=0.02)


def test_version_1_of_the_layout():
    """Never regenerate the file."""
    tensors = load(Path(__file__).parents[1] / "data/layout_1.safetensors")
    assert dequantize(tensors["mxfp4"]).tolist() == [0.125, 0.25, -0.75, 1.5]
    assert dequantize(tensors["nvfp4"]).tolist() == [0.125, 0.25, -0.75, 1.5]
    assert dequantize(tensors["affine"]).tolist() == [[-1, 0], [6.5, 2]]
    assert tensors["affine"].format == ScaledFormat("uint4", (2, 2), zero_point=True)
    assert tensors["int2"].tolist() == [-2, -1, 0, 1, 1] and tensors["plain"].tolist() == [1.5]


def model_of(formats):
    return {f"m{i}.weight": quantize(W, format) for i, format in enumerate(formats)} | {
        "bias": W[0]
    }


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
            np.testing.assert_allclose(dequantize(loaded[name], "float32"), dequantize(q), step)


@pytest.fixture
def folder(tmp_path):
    """A sharded model whose weights' parts lie apart, behind symbolic links."""
    tensors, root = model_of(SHARED[2:7]), tmp_path / "model"
    save(tmp_path / "whole", tensors, layout=CT)
    arrays, places = files.read(tmp_path / "whole")[0], {}
    root.mkdir()
    for i in range(2):
        names = list(arrays)[i::2]
        files.write(tmp_path / f"blob{i}", {name: arrays[name] for name in names}, {})
        (root / f"model-{i + 1}-of-2.safetensors").symlink_to(f"../blob{i}")
        places |= dict.fromkeys(names, f"model-{i + 1}-of-2.safetensors")
    (root / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = {"torch_dtype": "float16", "quantization_config": quantization_config(tensors)}
    (root / "config.json").write_text(json.dumps(config))
    return root


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_of_shards(folder, encoding):
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace(": 8,", ": 8.0,"), encoding=encoding)
    loaded = load(str(folder))
    assert_same(dequantize(loaded["m1.weight"]), dequantize(quantize(W, SHARED[3]), "float16"))
    assert loaded.keys() == model_of(SHARED[2:7]).keys()


def replacing(file, old, new):
    def damage(folder):
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))

    return damage


def dropping(name):
    def damage(folder):
        index = json.loads((folder / INDEX).read_text())
        shard = folder / index["weight_map"].pop(name)
        (folder / INDEX).write_text(json.dumps(index))
        files.write(shard, {k: x for k, x in files.read(shard)[0].items() if k != name}, {})

    return damage


def adding(name):
    return lambda f: files.write(f / SHARD, files.read(f / SHARD)[0] | {name: W}, {})


INDEX, CONFIG, SHARD = "model.safetensors.index.json", "config.json", "model-2-of-2.safetensors"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / SHARD).unlink(), "2-of-2.safetensors is missing"),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-1]), "2-of-2.* is truncated"),
        (lambda f: (f / SHARD).write_text("version https://git-lfs"), "not a safetensors file"),
        (lambda f: (f / INDEX).unlink(), "no one index"),
        (lambda f: [(f / name).unlink() for name in (INDEX, SHARD)], "no one index"),
        (lambda f: [file.unlink() for file in f.iterdir()], "holds no .safetensors"),
        (lambda f: (f / CONFIG).unlink(), "nothing says how"),
        (replacing(INDEX, SHARD, "../blob1"), "outside the model's folder"),
        (replacing(INDEX, SHARD, "/blob1"), "outside the model's folder"),
        (replacing(INDEX, SHARD, "..\\\\blob1"), "outside the model's folder"),
        (replacing(INDEX, '"bias"', '"gain"'), "lacks gain"),
        (replacing(INDEX, "weight_map", "weights"), "needs a weight_map"),
        (replacing(CONFIG, "}", ""), "config.json is not valid JSON"),
        (replacing(CONFIG, CT, "gptq"), "quant_method is 'gptq'"),
        (replacing(CONFIG, CT, "awq"), "quant_method is 'awq'"),
        (replacing(CONFIG, '"dynamic": false', '"actorder": "group"'), "groups are reordered"),
        (replacing(CONFIG, '"ignore": []', '"sparsity_config": {"format": "sparse-24"}'), "sparse"),
        (replacing(CONFIG, '"ignore": []', '"transform_config": {"a": 1}'), "transformed"),
        (replacing(CONFIG, '"group_size": 32', '"group_size": 8'), r"m4.weight.*shape \(6, 8\)"),
        (replacing(CONFIG, '"num_bits": 8', '"num_bits": 4'), "m1.weight.*do not hold rows"),
        (replacing(CONFIG, '"num_bits": 8', '"num_bits": 3'), "with 3 bits"),
        (replacing(CONFIG, '"num_bits": 8', '"num_bits": "8"'), "whole number, not '8'"),
        (replacing(CONFIG, '"symmetric": false', '"symmetric": true'), "zero points do not suit"),
        (replacing(CONFIG, '"strategy"', '"plan"'), "lacks 'strategy'"),
        (replacing(CONFIG, '"m0"', '"m.0"'), "m0.weight"),
        (dropping("m0.weight_global_scale"), "m0.weight_global_scale is missing"),
        (adding("bias"), "bias is in .* another shard too"),
        (adding("m0.weight"), "both dense and quantized"),
        (dropping("m1.weight_scale"), "m1.weight_scale is missing"),
    ],
)
def test_a_damaged_folder(folder, damage, words):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        load(folder)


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


def test_a_weight_that_lost_its_scale(path):
    files.write(path, {"m.weight": W.astype(E4M3)}, {})
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    path.with_name(CONFIG).write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"m\.weight_scale_inv is missing"):
        load(path.parent)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "Upgrade jaxcast"),
        ('"version": 1', '"v": 1', "is damaged"),
        ("[6, 64]", "[6, 62]", "disagrees with 'w'.*not float4_e2m1fn"),
        ('"block": 32', '"block": 16', "disagrees with 'w'.*must have shape"),
        ('"w.scale"', '"w.other"', "'w.other' is missing"),
        ('"dtype": "float32", "shape"', '"dtype": "int32", "shape"', "holds float32"),
        (', "b": {"key": "b", "dtype": "float32", "shape": [64]}', "", "does not describe 'b'"),
        ("{", "", "not valid JSON"),
    ],
)
def test_metadata_that_disagrees(path, old, new, words):
    save(path, {"w": quantize(W, "mxfp4"), "b": W[0]})
    arrays, metadata = files.read(path)
    assert old in metadata["jaxcast"]
    files.write(path, arrays, {"jaxcast": metadata["jaxcast"].replace(old, new)})
    with pytest.raises(ValueError, match=words):
        load(path)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ([W], "must map names"),
        ({0: W}, "must be a string"),
        ({"a": {"b": W}}, "'a' is a dict.*Flatten"),
        ({"a": np.ma.masked_array(W)}, "'a' is a MaskedArray"),
        ({"w": "mxfp4"}, "'w': a quantized tensor must be a matrix"),
        ({"m.weight": "mxfp8_e5m2"}, "no scheme for mxfp8_e5m2"),
        ({"m.weight": ScaledFormat("uint8", -1)}, "no scheme"),
        ({"m.weight": ScaledFormat("int4", 48)}, "do not divide"),
        ({"m.weight": "mxfp4", "m.weight_scale": W}, "'m.weight_scale' twice"),
        ({"ids": np.zeros(2, "int4")}, "cannot hold 'ids', of int4"),
    ],
)
def test_a_failed_save_leaves_the_earlier_file(path, tensors, words):
    save(path, {"earlier": W})
    if isinstance(tensors, dict):
        is_format = lambda x: isinstance(x, str | ScaledFormat)  # noqa: E731
        tensors = {name: quantize(W, x) if is_format(x) else x for name, x in tensors.items()}
    with pytest.raises((TypeError, ValueError), match=words):
        save(path, tensors, layout=CT)
    assert list(load(path)) == ["earlier"] and list(path.parent.iterdir()) == [path]


def test_other_mistakes_in_saving(path):
    with pytest.raises(ValueError, match=r"its \.mT"):
        quantization_config({"m.weight": quantize(W.T, "mxfp4", axis=0)})
    with pytest.raises(ValueError, match="reciprocal"):
        save(path, {"m.weight": quantize(W * 1e-37, "nvfp4")}, layout=CT)
    with pytest.raises(ValueError, match="Did you mean layout='compressed-tensors'"):
        save(path, {}, layout="compressed_tensors")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        save(path.parent, {})
    with pytest.raises(FileNotFoundError, match="make the folder"):
        save(path / "deeper", {})


def test_a_full_disk_leaves_the_earlier_file(path, monkeypatch):
    def serialize_file(specs, file, metadata):
        Path(file).write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    save(path, {"earlier": W})
    path.chmod(0o640)
    save(path, {"earlier": W})
    assert path.stat().st_mode & 0o777 == 0o640
    monkeypatch.setattr(safetensors, "serialize_file", serialize_file)
    with pytest.raises(OSError, match="No space left"):
        save(path, {"later": W})
    assert list(load(path)) == ["earlier"] and list(path.parent.iterdir()) == [path]


def test_without_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"jaxcast\[checkpoint\]"):
        save(path, {})


def test_load_holds_little_beyond_its_result(tmp_path):
    q, places = quantize(normal(512, 1024), "nvfp4"), {}
    for i in range(8):
        tensors = {f"m{i}.{j}.weight": q for j in range(8)}
        save(tmp_path / f"{i}.safetensors", tensors, layout=CT)
        places |= {f"{name}_packed": f"{i}.safetensors" for name in tensors}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    config = quantization_config({name.removesuffix("_packed"): q for name in places})
    (tmp_path / CONFIG).write_text(json.dumps({"quantization_config": config}))
    tracemalloc.start()
    loaded = load(tmp_path)
    result, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(loaded) == 64 and peak - result < 2 * (tmp_path / "0.safetensors").stat().st_size
