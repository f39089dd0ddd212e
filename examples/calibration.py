"""Runs a model on sample text, to find how large each layer's inputs are, and which suffer most."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import llama
import model_folder
import numpy as np
from jax.tree_util import DictKey, SequenceKey, keystr
from tqdm import tqdm

import jaxcast

#: The start of the chapter on compound statements, from the manual that Python's `help` shows.
DEFAULT_TEXT = topics["compound"][:8000]
WINDOW = 512


class Layer(NamedTuple):
    #: The largest magnitude among its inputs.
    amax: float
    #: The RMS change that quantizing makes to its result, over that result's RMS.
    error: float


def calibrate(
    folder: Path, tensors: dict[str, Any], recipe: jaxcast.Recipe, text: str
) -> dict[str, Layer]:
    """What `recipe` does to each linear layer on `text`, by the name of the layer's weight."""
    config = model_folder.read_config(folder)
    used = model_folder.model_tensors(folder, config, tensors)
    params = jax.device_put(model_folder.stacked(model_folder.unrolled(config, used)))
    tokens = model_folder.checked_tokens(
        config, model_folder.read_tokenizer(folder).encode(text).ids
    )
    if not text.strip():
        raise ValueError("The text to calibrate on is empty.")

    # The report names a weight by its path in `params`, and has a number for each stacked layer.
    names = {keystr([DictKey("head")]): [model_folder.HEAD]}
    for part in llama.layer_shapes(config):
        path = keystr([DictKey("layers"), SequenceKey(0), DictKey(part)])
        names[path] = [model_folder.tensor_name(layer, part) for layer in range(config.depth)]

    def forward(params: llama.Params, tokens: jax.Array) -> jax.Array:
        vectors, _ = llama.read(config, params, tokens)
        return llama.logits(params, vectors) if "head" in params else vectors

    audited, size = jaxcast.audit_products(forward, recipe), min(WINDOW, config.longest_text)
    windows = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    found: dict[str, list[Layer]] = {}
    for window in tqdm(windows, "Calibrating", unit="window", leave=False):
        for entry in audited(params, window)[1]:
            layers = map(Layer, np.ravel(entry.amax), np.ravel(entry.error))
            for name, layer in zip(names[entry.weight], layers, strict=True):
                found.setdefault(name, []).append(layer)
    print(f"Calibrated on {len(tokens):,} tokens")

    def over_all_windows(name: str) -> Layer:
        amaxes, errors = np.array(found[name]).T
        if not np.isfinite(errors).all():
            raise ValueError(f"The layer of {name} gives NaN or infinity on this text.")
        mean_square = np.average(np.square(errors), weights=list(map(len, windows)))
        return Layer(float(amaxes.max()), float(np.sqrt(mean_square)))

    return {name: over_all_windows(name) for name in found}
