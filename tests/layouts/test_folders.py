"""A model's folder: its shards, its index and its config.json."""

import json

import pytest
from checkpoints import (
    CONFIG,
    CT,
    INDEX,
    SHARED,
    W,
    assert_identical,
    model_of,
    read_file,
)
from helpers import assert_same

from jaxcast import dequantize, quantize
from jaxcast._layouts import files
from jaxcast.checkpoint import load, quantization_config, save

pytestmark = pytest.mark.filterwarnings("ignore:.*vLLM")


@pytest.fixture
def folder(tmp_path):
    """A sharded model whose weights' parts lie apart, behind symbolic links."""
    tensors, root = model_of(SHARED[2:7]), tmp_path / "model"
    save(tmp_path / "whole", tensors, layout=CT)
    arrays, places = read_file(tmp_path / "whole")[0], {}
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
        files.write(shard, {k: x for k, x in read_file(shard)[0].items() if k != name}, {})

    return damage


def adding(name):
    return lambda f: files.write(f / SHARD, read_file(f / SHARD)[0] | {name: W}, {})


SHARD = "model-2-of-2.safetensors"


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
        (lambda f: (f / CONFIG).write_text("[]"), "config.json must hold a JSON object"),
        (lambda f: (f / SHARD).write_bytes(b""), "2-of-2.* is truncated"),
        (lambda f: (f / SHARD).resolve().unlink(), "2-of-2.safetensors is missing"),
        (replacing(CONFIG, CT, "hqq"), "quant_method is 'hqq'"),
        (replacing(CONFIG, CT, "gptq"), "checkpoint_format 'mixed-precision'"),
        (replacing(CONFIG, CT, "mxfp4"), "weight_packed holds packed codes.*does not describe"),
        (replacing(CONFIG, '"pack-quantized"', '"marlin-24"'), "the format marlin-24"),
        (replacing(CONFIG, '"m0"', '"re:m0("'), "quantization_config is malformed"),
        (replacing(CONFIG, '["m0"]', '"m0"'), "must be lists"),
        (replacing(CONFIG, '"symmetric": false', '"symmetric": "false"'), "true or false"),
        (replacing(CONFIG, "float16", "int8"), "dtype in its config.json .* not 'int8'"),
        (replacing(CONFIG, '"group_size": 32', '"group_size": "32"'), "group_size must .* '32'"),
        (replacing(CONFIG, '"group_size": 16', '"group_size": null'), "group_size must .* None"),
        (replacing(CONFIG, '"dynamic": false', '"actorder": "group"'), "groups are reordered"),
        (replacing(CONFIG, '"ignore": []', '"sparsity_config": {"format": "sparse-24"}'), "sparse"),
        (replacing(CONFIG, '"ignore": []', '"transform_config": {"a": 1}'), "transformed"),
        (replacing(CONFIG, '"group_size": 32', '"group_size": 8'), r"m4.weight.*shape \(6, 8\)"),
        (replacing(CONFIG, '"num_bits": 8', '"num_bits": 4'), "m1.weight.*do not hold rows"),
        (replacing(CONFIG, '"num_bits": 8', '"num_bits": 3'), "with 3 bits"),
        (replacing(CONFIG, '"num_bits": 8', '"num_bits": "8"'), "whole number, not '8'"),
        (replacing(CONFIG, '"symmetric": false', '"symmetric": true'), "zero points do not suit"),
        (replacing(CONFIG, '"strategy"', '"observer"'), "lacks 'strategy'"),
        (replacing(CONFIG, '"m0"', '"m.0"'), "m0.weight"),
        (dropping("m0.weight_global_scale"), "m0.weight_global_scale is missing"),
        (adding("bias"), "bias is in .* another shard too"),
        (adding("m0.weight"), "both dense and quantized"),
        (adding("m1.weight_global_scale"), "m1.weight_global_scale lies beside it"),
        (dropping("m0.weight_packed"), "m0.weight_packed is missing"),
        (dropping("m1.weight_shape"), "m1.weight_shape is missing"),
        (dropping("m4.weight_zero_point"), "m4.weight_zero_point is missing"),
        (dropping("m1.weight_scale"), "m1.weight_scale is missing"),
    ],
)
def test_a_damaged_folder(folder, damage, words):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        load(folder)


def test_raw_needs_no_config(folder):
    (folder / CONFIG).write_text("{")
    assert_identical(load(folder, raw=True), read_file(folder.parent / "whole")[0])


def test_raw_checks_the_index_too(folder):
    replacing(INDEX, '"bias"', '"gain"')(folder)
    with pytest.raises(ValueError, match="lacks gain"):
        load(folder, raw=True)


def test_one_shard_alone_lacks_parts(folder):
    with pytest.raises(ValueError, match=r"m\d\.weight.* is missing"):
        load(folder / SHARD)


@pytest.mark.parametrize(
    "other", ["consolidated.safetensors.index.json", "consolidated.safetensors"]
)
def test_mistral_s_second_copy_is_passed_over(folder, other):
    (folder / other).write_text("not read")
    assert load(folder).keys() == model_of(SHARED[2:7]).keys()


def test_the_hidden_files_of_macos_are_passed_over(tmp_path):
    save(tmp_path / "unet.safetensors", {"w": W})
    (tmp_path / "._unet.safetensors").write_bytes(bytes(4096))
    assert_identical(load(tmp_path), {"w": W})


def test_shards_that_describe_themselves(tmp_path):
    tensors = model_of(["mxfp4", "mxfp8_e4m3"])
    for name, x in tensors.items():
        save(tmp_path / name, {name: x}, layout=CT)
    places = {key: name for name in tensors for key in read_file(tmp_path / name)[0]}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    loaded = load(tmp_path)
    assert [loaded[f"m{i}.weight"].format for i in range(2)] == ["mxfp4", "mxfp8_e4m3"]


@pytest.mark.parametrize(
    "nest",
    [
        lambda c: {"text_config": c | {"dtype": "float16"}, "dtype": None},
        lambda c: {"text_config": {"dtype": "float32"}, "dtype": "torch.float16"} | c,
        lambda c: {"compression_config": c["quantization_config"], "dtype": "float16"},
    ],
)
def test_where_the_config_may_lie(folder, nest):
    config = {"quantization_config": quantization_config(model_of(SHARED[2:7]))}
    (folder / CONFIG).write_text(json.dumps(nest(config)))
    assert load(folder)["m0.weight"].dtype == "float16"
