"""examples/quantize_model.py, on a tiny model. tests/peers loads its folders in Transformers."""

import json
import sys

import generate
import model_folder
import numpy as np
import pytest
import quantize_model
import tiny_llama

from jaxcast import Quantized, checkpoint, quantize

pytestmark = pytest.mark.sweep


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["quantize_model.py", *map(str, arguments)])
        quantize_model.main()

    return run


def spoil_one_layer(tensors):
    """A huge weight takes each row's scale, and meets an input that is always zero."""
    tensors["model.layers.1.post_attention_layernorm.weight"][0] = 0
    tensors["model.layers.1.mlp.up_proj.weight"][:, 0] = 100


def test_calibrating(run, tmp_path, capsys):
    folder = tiny_llama.write(tmp_path / "model", spoil_one_layer, max_position_embeddings=8)
    text = "two windows, ok?"
    (tmp_path / "text").write_text(text, encoding="utf-8-sig")
    run(folder, "--format", "int8", "--activations", "static", "--keep-wide", 1, "--text", "text")
    output = capsys.readouterr().out
    assert "on 16 tokens" in output and "Keeping model.layers.1.mlp.gate_up_proj wide" in output

    saved, dense = checkpoint.load("model-int8"), checkpoint.load(folder)
    wide = {name for name in dense if "_proj" in name and not isinstance(saved[name], Quantized)}
    assert wide == {f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up")}
    assert sum(name.endswith(".input_scale") for name in saved) == 3 * 7 - 2

    x = np.float64(dense[model_folder.EMBEDDING])[
        model_folder.read_tokenizer(folder).encode(text).ids
    ]
    x /= np.sqrt(np.square(x).mean(-1, keepdims=True) + tiny_llama.CONFIG["rms_norm_eps"])
    amax = np.abs(x * np.float64(dense["model.layers.0.input_layernorm.weight"])).max()
    for part in "qkv":
        scale = saved[f"model.layers.0.self_attn.{part}_proj.input_scale"]
        assert scale == pytest.approx(amax / 127, rel=1e-5)
    config = json.loads((tmp_path / "model-int8/config.json").read_bytes())
    (group,) = config["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] is False


def test_only_some_layers_and_what_follows(run, tmp_path, capsys):
    folder = tiny_llama.write(tmp_path / "model")
    run(
        folder,
        "--format",
        "int8",
        "--layers",
        r"\.0\..*o_proj",
        "--output",
        "small",
        "--no-calibration",
    )
    assert "1 linear layers in int8: 8.25 bits a weight" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="small is not empty"):
        run(folder, "--output", "small")
    with pytest.raises(SystemExit, match="quantized already"):
        run("small")
    with pytest.raises(ValueError, match="leave out --format"):
        generate.generate(tmp_path / "small", "int8", "Hi", 1, raw=True)


def test_mx_scales_without_calibration_take_the_even_rule(run, tmp_path):
    folder, name = tiny_llama.write(tmp_path / "model"), "model.layers.0.self_attn.o_proj.weight"
    run(folder, "--format", "mxfp4", "--layers", name, "--no-calibration")
    expected = quantize(checkpoint.load(folder)[name], "mxfp4", scale_rounding="even")
    np.testing.assert_array_equal(checkpoint.load("model-mxfp4")[name].scale, expected.scale)


def test_a_model_that_it_cannot_run_is_rounded_to_nearest(run, tmp_path, capsys):
    folder = tiny_llama.write(tmp_path / "model", model_type="qwen2")
    run(folder, "--layers", "gate_proj|up_proj")
    assert "Rounding to nearest, since it cannot run" in capsys.readouterr().out
    saved = checkpoint.load("model-nvfp4")
    assert len({float(q.tensor_scale) for q in saved.values() if isinstance(q, Quantized)}) == 3
    with pytest.raises(SystemExit, match="runs only 'llama'"):
        run(folder, "--keep-wide", 1, "--output", "other")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--activations", "dynamic"], "Give --activations static"),
        (["--layers", "absent"], "No matrix is named like"),
        (["--layers", "("], "unterminated"),
        (["--keep-wide", 1, "--text", "absent"], "absent"),
        (["--keep-wide", 1, "--text", "empty"], "text to calibrate on is empty"),
        (["--keep-wide", 1, "--text", "model/model.safetensors"], "not UTF-8"),
        (["--keep-wide", 1, "--no-calibration"], "need calibration"),
        (["--keep-wide", 12], "only 12 layers"),
        ([], "holds NaN or infinity"),
    ],
)
def test_a_bad_request_gets_one_line_and_no_folder(run, tmp_path, arguments, words):
    def spoil(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = np.nan

    (tmp_path / "empty").touch()
    with pytest.raises(SystemExit, match=rf"\ACannot quantize .*{words}.*\Z"):
        run(tiny_llama.write(tmp_path / "model", spoil), *arguments)
    assert not (tmp_path / "model-nvfp4").exists()
