"""SmolLM2-135M on quantized weights: its perplexity, size and speed, and the memory of a LoRA.

The comparison with Transformers needs the packages of `make test-peers`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import against, race, table
from tqdm import tqdm

import jaxcast

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import calibration
import decoding
import generate
import llama
import model_folder
import quantize_model

#: Two chapters of the manual that Python's `help` shows. The example calibrates on another.
TEXT = topics["objects"] + topics["execmodel"]
#: Enough to calibrate on, where it is not the quality that is measured.
SHORT_SAMPLE = calibration.DEFAULT_TEXT[:2000]
CACHE_LENGTH = 128
FOUR_BITS = ("int4", "mxfp4", "nvfp4")


def text_windows(folder: Path, count: int, length: int) -> np.ndarray:
    """Rows of tokens. In each, `length` are predicted and the first is given."""
    tokens = model_folder.read_tokenizer(folder).encode(TEXT).ids
    return np.int32(tokens[: count * (length + 1)]).reshape(count, length + 1)


def perplexity(loss: Any, params: llama.Params, windows: np.ndarray) -> float:
    params = jax.device_put(params)
    return math.exp(np.mean([loss(params, window) for window in windows]))


def _load(folder: Path) -> tuple[llama.Config, dict[str, Any]]:
    config = model_folder.read_config(folder)
    return config, model_folder.model_tensors(folder, config, jaxcast.checkpoint.load(folder))


def _stacked(config: llama.Config, tensors: dict[str, Any]) -> llama.Params:
    return model_folder.stacked(model_folder.unrolled(config, tensors))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"


def formats_table(
    folder: Path, formats: Any = tuple(quantize_model.FORMATS), length: int = 512
) -> str:
    """Targets: faster than float32; in 4 bits, 1.5 times as fast in a quarter of the memory."""
    (config, tensors), windows = _load(folder), text_windows(folder, 2, length)
    dense_loss = jax.jit(functools.partial(llama.loss, config))
    narrow_loss = jaxcast.dequantizing(functools.partial(llama.loss, config))

    dense = model_folder.unrolled(config, tensors)
    exact = perplexity(dense_loss, model_folder.stacked(dense), windows)
    layouts = ["float32 [out, in]", "float32 [in, out]"]
    decoders = dict(
        zip(layouts, decoding.float32_decoders(config, dense, CACHE_LENGTH), strict=True)
    )
    perplexities = {}
    for format in tqdm(formats, "Formats", leave=False):
        params = _stacked(config, generate.quantize_all(config, tensors, format))
        decoders[format] = decoding.Decoder(config, params, CACHE_LENGTH)
        perplexities[format] = (
            perplexity(narrow_loss, params, windows),
            perplexity(dense_loss, jaxcast.tree.dequantize(params), windows),
        )

    seconds = race({name: functools.partial(it.next_token, 1, 1) for name, it in decoders.items()})
    faster = min(layouts, key=seconds.__getitem__)
    wide_size = decoders[faster].nbytes
    rows = [
        [
            faster,
            f"{exact:.2f}",
            "",
            f"{wide_size / 1e6:.0f} MB",
            "",
            f"{1 / seconds[faster]:.0f}",
            "",
        ]
    ]
    for format, (narrow, dequantized) in perplexities.items():
        size, gain = decoders[format].nbytes, seconds[faster] / seconds[format]
        change, is_4_bits = abs(narrow / dequantized - 1), format in FOUR_BITS
        rows.append(
            [
                format,
                f"{narrow:.2f}",
                against(f"{change:.4%}", change < 0.001),
                f"{size / 1e6:.0f} MB",
                against(f"{size / wide_size:.2f}×", size < wide_size / 4 or not is_4_bits),
                f"{1 / seconds[format]:.0f}",
                against(f"{gain:.2f}×", gain >= 1.5 if is_4_bits else gain > 1),
            ]
        )
    header = ["weights", "perplexity", "off the dequantized model's", "memory", "over float32's"]
    return table([*header, "tokens a second", "over float32's"], rows)


def _lora_temporaries(config: llama.Config, params: Any, tokens: int, with_head: bool) -> int:
    """The bytes of temporaries in the gradient of adapters of rank 8 on the queries and values."""

    def adapters(layer: llama.Params) -> Any:
        pairs = {}
        for name in ("self_attn.q_proj", "self_attn.v_proj"):
            *stack, outputs, inputs = layer[name].shape
            pairs[name] = jnp.zeros((*stack, 8, inputs)), jnp.zeros((*stack, outputs, 8))
        return pairs

    def loss(lora: Any, params: llama.Params, tokens: jax.Array) -> jax.Array:
        layers = [it | {"lora": own} for it, own in zip(params["layers"], lora, strict=True)]
        params = params | {"layers": layers}
        if with_head:
            return llama.loss(config, params, tokens)
        return jnp.square(llama.read(config, params, tokens[:-1])[0]).mean()

    gradient = jax.jit(jax.grad(jaxcast.dequantizing(loss)))
    arguments = list(map(adapters, params["layers"])), params, np.zeros(tokens + 1, np.int32)
    return gradient.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def lora_table(folder: Path, format: str = "nvfp4", tokens: int = 16) -> str:
    """Target: at most two layers' weights are wide at once.

    The activations are found by compiling the same gradient for dense, unrolled layers, whose
    weights are arguments and so no temporaries. A dense `scan` would copy them all. What the narrow
    model needs beyond those activations is put down to wide weights.
    """
    config, tensors = _load(folder)
    block = 4 * sum(math.prod(shape) for shape in llama.layer_shapes(config).values())
    head = 4 * config.vocabulary * config.width
    dense = model_folder.unrolled(config, tensors)
    narrow = model_folder.unrolled(config, generate.quantize_all(config, tensors, format))
    stacked = model_folder.stacked(narrow)
    cases = {
        "unrolled": (narrow, False),
        "under `scan`": (stacked, False),
        "under `scan`, with the output layer": (stacked, True),
    }
    activations = {it: _lora_temporaries(config, dense, tokens, it) for it in (False, True)}
    rows = []
    for name, (params, with_head) in tqdm(cases.items(), "Compiling gradients", leave=False):
        size = _lora_temporaries(config, params, tokens, with_head)
        wide = size - activations[with_head]
        limit = block + (max(block, head) if with_head else block)
        figures = _megabytes(size), against(_megabytes(wide), wide <= limit), _megabytes(limit)
        rows.append([name, *figures])
    header = [f"a LoRA's gradient on {format}, {tokens} tokens", "temporaries"]
    return table([*header, "beyond the activations", "the two largest layers in float32"], rows)


def in_transformers(folder: Path) -> Any:
    """Transformers' model of the folder, in float32. Many CPUs are very slow in bfloat16."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model(torch.tensor([[0]]))
    # The model's own `float` refuses in case the weights are packed, but that call unpacked them.
    return torch.nn.Module.float(model)


def perplexities_of_saved(folder: Path, windows: np.ndarray) -> tuple[float, float]:
    """Ours and Transformers', which each read the folder for themselves."""
    import torch

    config, tensors = _load(folder)
    loss = jaxcast.dequantizing(functools.partial(llama.loss, config))
    ours = perplexity(loss, _stacked(config, tensors), windows)

    model = in_transformers(folder)
    with torch.no_grad():
        losses = [model(row[None], labels=row[None]).loss for row in torch.tensor(windows).long()]
    return ours, math.exp(np.mean(losses))


def transformers_table(folder: Path) -> str:
    """Target: within 1% of Transformers' perplexity, on the folder that `make quantize` writes."""
    windows, rows = text_windows(folder, 2, 512), []
    for format in tqdm(quantize_model.FORMATS, "Formats", leave=False):
        with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(sys.stderr):
            quantize_model.quantize_model(folder, format, Path(output), text=SHORT_SAMPLE)
            ours, theirs = perplexities_of_saved(Path(output), windows)
        change = abs(ours / theirs - 1)
        rows.append(
            [format, f"{ours:.2f}", f"{theirs:.2f}", against(f"{change:.3%}", change < 0.01)]
        )
    return table(["saved as", "our perplexity", "Transformers'", "difference"], rows)


def language_model_tables() -> str:
    folder = model_folder.find(model_folder.MODEL)
    tables = [formats_table(folder), lora_table(folder)]
    if all(map(importlib.util.find_spec, ("transformers", "compressed_tensors"))):
        tables.append(transformers_table(folder))
    else:
        tables.append("Transformers or compressed-tensors is not installed, so they are skipped.")
    return "\n\n".join(tables)


if __name__ == "__main__":
    print(language_model_tables())
