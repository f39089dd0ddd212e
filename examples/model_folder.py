"""Reading a Hugging Face model's folder into what llama.py takes."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from pathlib import Path
from typing import Any

import jax
import llama
import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from jaxcast import Quantized

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDE_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
#: The tensors outside the layers, by their keys in llama.py's parameters.
OUTER = {"embedding": EMBEDDING, "norm": NORM, "head": HEAD}

#: Settings that llama.py has one way of doing. Leaving one out of config.json means that way.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "rope_type": "default",
    "partial_rotary_factor": 1,
}
#: The ends of the names of tensors that only a server or an old Transformers uses.
_UNUSED = (".input_scale", ".input_global_scale", ".input_zero_point", ".rotary_emb.inv_freq")


def find(model: str) -> Path:
    """The folder of this name, or else a download of the hub's model."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists() or model.count("/") != 1 or model.startswith((".", "/", "~")):
        raise ValueError("It is neither a folder nor a name on the hub, which is owner/model.")
    patterns = ["model*.safetensors", *SIDE_FILES]
    return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return document


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    text = json.dumps(read_json(path))
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises no narrower class.
        raise ValueError(f"{path} is not a tokenizer: {error}") from None
    # The file keeps whatever was set when it was saved, which would cut or pad a text.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def checked_tokens(config: llama.Config, tokens: list[int]) -> np.ndarray:
    """JAX would clamp a token that the embedding lacks."""
    if max(tokens, default=0) >= config.vocabulary:
        raise ValueError(
            f"tokenizer.json gives the token {max(tokens)}, but the model has only "
            f"{config.vocabulary}. They belong to different models."
        )
    return np.array(tokens, np.int32)


def read_config(folder: Path) -> llama.Config:
    path = folder / "config.json"
    given = {key: value for key, value in read_json(path).items() if value is not None}
    if given.get("model_type") != "llama":
        raise ValueError(
            f"{path} has the model_type {given.get('model_type')!r}, and this example runs only "
            f"'llama', such as {MODEL}."
        )
    # Transformers has kept the rotation's settings in three places over time.
    for key in ("rope_scaling", "rope_parameters"):
        rope = given.get(key, {})
        if not isinstance(rope, dict):
            raise ValueError(f"{key} in {path} must be an object, not {rope!r}.")
        given |= {"rope_type" if name == "type" else name: value for name, value in rope.items()}
    for key, wanted in _FIXED.items():
        if given.get(key, wanted) != wanted:
            raise ValueError(f"{path} has {key} {given[key]!r}. This example runs only {wanted!r}.")

    def number(key: str, default: float | None = None) -> float:
        value = given.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"{key} in {path} must be a positive number, not {value!r}.")
        return value

    def count(key: str, default: int | None = None) -> int:
        if (value := number(key, default)) % 1:
            raise ValueError(f"{key} in {path} must be a whole number, not {value!r}.")
        return int(value)

    width, heads = count("hidden_size"), count("num_attention_heads")
    return llama.Config(
        vocabulary=count("vocab_size"),
        width=width,
        mlp_width=count("intermediate_size"),
        depth=count("num_hidden_layers"),
        heads=heads,
        key_heads=count("num_key_value_heads", heads),
        head_width=count("head_dim", width // heads),
        longest_text=count("max_position_embeddings", 2048),
        rope_base=float(number("rope_theta", 10000)),
        norm_epsilon=number("rms_norm_eps", 1e-6),
    )


def tensor_name(layer: int, part: str) -> str:
    return f"model.layers.{layer}.{part}.weight"


def model_tensors(folder: Path, config: llama.Config, tensors: dict[str, Any]) -> dict[str, Any]:
    """The tensors that the model uses. One that is missing, misshapen or unknown is an error."""
    shapes = {EMBEDDING: (config.vocabulary, config.width), NORM: (config.width,)}
    if HEAD in tensors or read_json(folder / "config.json").get("tie_word_embeddings") is not True:
        shapes[HEAD] = shapes[EMBEDDING]
    for layer in range(config.depth):
        shapes |= {tensor_name(layer, part): it for part, it in llama.layer_shapes(config).items()}
    for name, shape in shapes.items():
        if name not in tensors:
            raise ValueError(f"The checkpoint lacks {name}, which config.json calls for.")
        if tensors[name].shape != shape:
            raise ValueError(
                f"{name} has the shape {tensors[name].shape}, but config.json calls for {shape}."
            )
    if unknown := [name for name in tensors if name not in shapes and not name.endswith(_UNUSED)]:
        raise ValueError(f"The checkpoint has {unknown[0]}, which this example's model lacks.")
    return {name: tensors[name] for name in shapes}


def _as_float32(x: Any) -> Any:
    """A `Quantized` keeps its bits. Its `dtype` is only what the model takes it for."""
    if isinstance(x, Quantized):
        return dataclasses.replace(x, dtype=np.float32)
    return np.asarray(x, np.float32)


def unrolled(config: llama.Config, tensors: dict[str, Any]) -> llama.Params:
    """The model's parameters, with an entry for each layer."""
    params = {key: _as_float32(tensors[name]) for key, name in OUTER.items() if name in tensors}
    params["layers"] = [
        {
            part: _as_float32(tensors[tensor_name(layer, part)])
            for part in llama.layer_shapes(config)
        }
        for layer in range(config.depth)
    ]
    return params


def stacked(params: llama.Params) -> llama.Params:
    """Stacks each run of layers that have the same formats, so that it compiles as one."""
    stacks = [
        jax.tree.map(lambda *parts: np.stack(parts), *run)
        for _, run in itertools.groupby(params["layers"], jax.tree.structure)
    ]
    return params | {"layers": stacks}
