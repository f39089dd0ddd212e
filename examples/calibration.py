"""Gives `jaxcast.quantize_weights` a checkpoint's tensors, as a model that runs on sample text."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import llama
import model_folder
import numpy as np
from jax.tree_util import DictKey, SequenceKey, keystr

import jaxcast

#: About 8,000 tokens of the manual that Python's `help` shows: the start of each of three chapters.
DEFAULT_TEXT = "".join(topics[name][:11_000] for name in ("compound", "specialnames", "types"))
WINDOW = 512


class Layer(NamedTuple):
    weight: jaxcast.Quantized
    #: If it was calibrated, the largest magnitude among its inputs.
    amax: float | None = None
    #: Likewise, the RMS change that quantizing makes to its result, over that result's RMS.
    error: float | None = None


def windows_of(folder: Path, config: llama.Config, text: str) -> list[np.ndarray]:
    if not text.strip():
        raise ValueError("The text to calibrate on is empty.")
    tokens = model_folder.read_tokenizer(folder).encode(text).ids
    tokens, size = model_folder.checked_tokens(config, tokens), min(WINDOW, config.longest_text)
    # A short last window would cost a compilation of its own, so it overlaps the one before.
    starts = (max(0, min(start, len(tokens) - size)) for start in range(0, len(tokens), size))
    return [tokens[start : start + size] for start in starts]


def with_better_scales(q: jaxcast.Quantized, dense: np.ndarray) -> jaxcast.Quantized:
    """For a weight that is not calibrated. Of the rules for MX scales, "even" loses the least."""
    if q.format not in ("mxfp4", "mxfp8_e4m3"):
        return q
    return jax.device_get(jaxcast.quantize(dense, q.format, scale_rounding="even"))


def quantized_layers(
    config: llama.Config,
    tensors: dict[str, Any],
    formats: dict[str, Any],
    windows: list[np.ndarray] | None = None,
) -> dict[str, Layer]:
    """The weights that `formats` names, on the host. With no `windows`, they round to nearest.

    The layers run as one stack, so a matrix must have the same format in each layer that names it.
    """
    params = model_folder.stacked(model_folder.unrolled(config, tensors))
    # A site and the report know a leaf by its path. These are the tensors that each leaf holds.
    names = {keystr([DictKey(key)]): [name] for key, name in model_folder.OUTER.items()}
    for part in llama.layer_shapes(config):
        path = keystr([DictKey("layers"), SequenceKey(0), DictKey(part)])
        names[path] = [model_folder.tensor_name(layer, part) for layer in range(config.depth)]

    def forward(params: llama.Params, tokens: jax.Array) -> jax.Array:
        return llama.logits(params, llama.read(config, params, tokens)[0])

    def format_at(site: jaxcast.Site) -> Any:
        return next((formats[name] for name in names[site.weight] if name in formats), None)

    batches, calibrate = windows or [np.zeros(2, np.int32)], windows is not None
    small, report = jaxcast.quantize_weights(
        forward, params, batches, format_at, calibrate=calibrate
    )

    leaves = jax.tree.leaves_with_path(small, lambda x: isinstance(x, jaxcast.Quantized))
    by_path, found = {keystr(path): leaf for path, leaf in leaves}, {}
    for entry in (entry for entry in report if entry.format):
        q = jax.device_get(by_path[entry.weight])
        for i, name in enumerate(names[entry.weight]):
            weight = q[i] if q.ndim == 3 else q
            if calibrate:
                found[name] = Layer(weight, np.ravel(entry.amax)[i], np.ravel(entry.error)[i])
            else:
                found[name] = Layer(with_better_scales(weight, tensors[name]))
    return {name: layer for name, layer in found.items() if name in formats}
