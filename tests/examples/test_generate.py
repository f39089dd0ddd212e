"""examples/generate.py and its modules, on a tiny model."""

import ast
import functools
import json
import re
import sys
from pathlib import Path

import generate
import jax
import llama
import model_folder
import numpy as np
import pytest
import tiny_llama
from decoding import PIECE, Decoder, cache_length

import jaxcast

pytestmark = pytest.mark.sweep


@pytest.fixture
def run(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate.py", *map(str, arguments)])
        generate.main()

    return run


def test_the_model_imports_only_jax_and_numpy():
    nodes = list(ast.walk(ast.parse(Path(llama.__file__).read_bytes())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [it.name for node in nodes if isinstance(node, ast.Import) for it in node.names]
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names == {"jax", "numpy"}


def test_decoding_picks_the_dequantized_model_s_likeliest_tokens(tmp_path):
    folder = tiny_llama.write(tmp_path / "model")
    config = model_folder.read_config(folder)
    tensors = generate.quantize_all(config, jaxcast.checkpoint.load(folder), "int8")
    params = model_folder.stacked(model_folder.unrolled(config, tensors))
    prompt = np.random.default_rng(0).integers(256, size=PIECE + 6, dtype=np.int32)
    written = list(Decoder(config, params, cache_length(PIECE + 14)).continuation(prompt, 8))

    @jax.jit
    def likeliest_without_a_cache(params, tokens):
        dense = jaxcast.tree.dequantize(params)
        return llama.logits(dense, llama.read(config, dense, tokens)[0]).argmax(-1)

    assert written == likeliest_without_a_cache(params, np.r_[prompt, written])[-9:-1].tolist()
    assert len(set(written)) > 2


def test_it_prints_text_and_costs(run, tmp_path, capsys):
    run(tiny_llama.write(tmp_path / "model"), "--format", "int8", "--prompt", "é", "--tokens", 3)
    output = capsys.readouterr().out
    assert "> é\n" in output and "[stopped at --tokens 3]" in output
    assert re.search(r"\nfloat32 +[\d.]+ +0\.5 MB\nint8 +[\d.]+ +0\.2 MB\n", output), output


def test_a_chat_template(tmp_path):
    folder = tiny_llama.write(tmp_path / "model")
    tokenizer = model_folder.read_tokenizer(folder)
    tokens = functools.partial(generate.prompt_tokens, folder, tokenizer, "Hi")
    assert tokenizer.decode(tokens(raw=False)) == "Hi"
    template = "{{ bos_token }}{% for it in messages %}{{ it.role }}: {{ it.content }}{% endfor %}"
    settings = {"chat_template": template, "bos_token": {"content": "^"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert tokenizer.decode(tokens(raw=False)) == "^user: Hi"
    assert tokenizer.decode(tokens(raw=True)) == "Hi"
    (folder / "chat_template.jinja").write_text("{% for %}")
    with pytest.raises(ValueError, match="Give --raw"):
        tokens(raw=False)


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ({"model_type": "gpt2"}, [], "runs only 'llama'"),
        ({"rope_scaling": {"type": "yarn"}}, [], "rope_type 'yarn'"),
        ({"hidden_size": "64"}, [], "hidden_size .* positive number"),
        ({"num_hidden_layers": 4}, [], r"lacks model\.layers\.3"),
        ({"num_hidden_layers": 2}, [], r"has model\.layers\.2"),
        ({"intermediate_size": 128}, [], r"has the shape \(96, 64\)"),
        ({"tie_word_embeddings": None}, [], "lacks lm_head"),
        ({"vocab_size": 100}, [], "different models"),
        ({}, ["--prompt", " "], "prompt is empty"),
        ({}, ["--tokens", 200], "Give --tokens 108 or fewer"),
    ],
)
def test_a_model_or_request_that_it_cannot_run(run, tmp_path, settings, arguments, words):
    folder = tiny_llama.write(tmp_path / "model", **settings)
    with pytest.raises(SystemExit, match=rf"\ACannot run .*{words}.*\Z"):
        run(folder, *arguments)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_cut_short_is_named(run, tmp_path, name):
    path = tiny_llama.write(tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SystemExit, match=name):
        run(path.parent)
