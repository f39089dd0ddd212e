"""What `quantize_weights` gains on SmolLM2-135M and ResNet-18, and what it costs.

It takes many minutes, and downloads both models. If llm-compressor is installed, it runs that too.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import resnet
from timing import against, table

import jaxcast

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import llama
import model_folder

WINDOW = 256
#: Of the divergence, over nearest rounding's: on the same kind of text, and on another.
TARGETS = 0.3, 0.55


def _chapters(*names: str) -> str:
    return "".join(topics[name] for name in names)


class LanguageModel:
    """SmolLM2 with its layers in a stack, text to calibrate on, and two kinds that are held out."""

    def __init__(self, depth: int | None = None) -> None:
        self.folder = model_folder.find(model_folder.MODEL)
        config = model_folder.read_config(self.folder)
        self.config = dataclasses.replace(config, depth=depth or config.depth)
        self.params = self.stacked(jaxcast.checkpoint.load(self.folder))
        self.vectors = jax.jit(lambda params, tokens: llama.read(self.config, params, tokens)[0])

        licence = next(it for it in importlib.metadata.files("jax") if "LICENSE" in it.name)
        self.samples = self._windows(_chapters("compound", "specialnames", "types"), 32)
        self.held_out = [
            self._windows(_chapters("objects", "execmodel", "import", "formatstrings"), 8),
            self._windows(licence.read_text(), 8),
        ]

    def stacked(self, tensors: dict[str, Any]) -> llama.Params:
        return jax.device_put(model_folder.stacked(model_folder.unrolled(self.config, tensors)))

    def _windows(self, text: str, count: int) -> np.ndarray:
        """Spread evenly over the text."""
        tokens = np.int32(model_folder.read_tokenizer(self.folder).encode(text).ids)
        windows = tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)
        return windows[np.linspace(0, len(windows) - 1, count).astype(int)]

    def quantized(self, format: str, **options: Any) -> llama.Params:
        """The layers alone, since `vectors` stops before the output layer."""
        small, _ = jaxcast.quantize_weights(
            self.vectors, self.params, self.samples, format, **options
        )
        return jax.block_until_ready(small)

    def by_gptq(self, format: str) -> tuple[llama.Params, float]:
        """By llm-compressor, with its defaults, in float32 as ours is. Also its CPU seconds."""
        import torch
        import transformers
        from compressed_tensors.quantization import preset_name_to_scheme
        from llmcompressor import oneshot
        from llmcompressor.modifiers.gptq import GPTQModifier

        preset, changes = {
            "int4": ("W4A16_ASYM", {"group_size": 32, "scale_dtype": torch.bfloat16}),
            "nvfp4": ("NVFP4A16", {}),
        }[format]
        scheme = preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = scheme.weights.model_copy(update=changes)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        rows = [{"input_ids": row} for row in torch.tensor(self.samples).long()]
        call = functools.partial(
            oneshot,
            model=model,
            processor=transformers.AutoTokenizer.from_pretrained(self.folder),
            recipe=GPTQModifier(config_groups={"layers": scheme}, ignore=["lm_head"]),
            dataset=torch.utils.data.DataLoader(rows),
        )
        with contextlib.redirect_stdout(sys.stderr):
            _, seconds = _timed(call)
        # It leaves each weight's rounded values in the place of the dense ones.
        tensors = model.state_dict()
        weights = {name: x.numpy() for name, x in tensors.items() if name.endswith(".weight")}
        return self.stacked(weights), seconds

    @functools.cached_property
    def _exact(self) -> list[list[jax.Array]]:
        return [[self.vectors(self.params, it) for it in text] for text in self.held_out]

    def divergences(self, params: llama.Params) -> np.ndarray:
        """From the dense model's predictions, for each kind of text."""
        params = jaxcast.tree.dequantize(params)
        return np.mean(
            [
                [
                    _divergence(self.params, exact, self.vectors(params, tokens))
                    for tokens, exact in zip(text, vectors, strict=True)
                ]
                for text, vectors in zip(self.held_out, self._exact, strict=True)
            ],
            axis=1,
        )


@jax.jit
def _divergence(params: llama.Params, exact: jax.Array, rounded: jax.Array) -> jax.Array:
    p, q = (jax.nn.log_softmax(llama.logits(params, it)) for it in (exact, rounded))
    return (jnp.exp(p) * (p - q)).sum(-1).mean()


def _timed(function: Any, *arguments: Any) -> tuple[Any, float]:
    """In CPU seconds, so that threads count against those who use them."""
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def format_table(model: LanguageModel, format: str) -> str:
    """The targets are `TARGETS`, and to be no worse and no slower than llm-compressor."""
    nearest = model.divergences(model.quantized(format, calibrate=False))
    small, seconds = _timed(model.quantized, format)
    ours = model.divergences(small)

    def cells(divergences: np.ndarray) -> list[str]:
        return [f"{a:.4f} ({a / b:.2f}×)" for a, b in zip(divergences, nearest, strict=True)]

    rows = [
        ["nearest", *(f"{it:.4f}" for it in nearest), ""],
        [
            "`quantize_weights`",
            *map(against, cells(ours), ours / nearest <= TARGETS),
            f"{seconds:.0f}",
        ],
    ]
    header = [f"SmolLM2 in {format}", "divergence, manual", "licence", "CPU seconds"]
    if not importlib.util.find_spec("llmcompressor"):
        return table(header, rows) + "\n\nllm-compressor is not installed, so it is skipped."
    small, their_seconds = model.by_gptq(format)
    theirs = model.divergences(small)
    ratios = *(ours / theirs), seconds / their_seconds
    rows.append(["llm-compressor's GPTQ", *cells(theirs), f"{their_seconds:.0f}"])
    rows.append(["ours over theirs", *(against(f"{it:.2f}×", it <= 1) for it in ratios)])
    return table(header, rows)


def resnet_table() -> str:
    """Target: at most half of nearest rounding's error."""
    if not importlib.util.find_spec("sklearn"):
        return "scikit-learn, which has the photographs, is not installed, so ResNet-18 is skipped."
    from matplotlib import cbook, image
    from sklearn.datasets import load_sample_images

    photographs = load_sample_images().images
    portrait = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    samples = resnet.crops(photographs, 32, seed=0).reshape(4, 8, resnet.SIDE, resnet.SIDE, 3)
    held_out = [resnet.crops(photographs, 8, seed=1), resnet.crops([portrait], 8, seed=2)]
    weights, logits = resnet.load(), jax.jit(resnet.logits)

    def results(weights: Any) -> np.ndarray:
        return np.array([logits(weights, images).ravel() for images in held_out])

    exact = results(weights)

    def errors(calibrate: bool) -> tuple[np.ndarray, float]:
        call = functools.partial(jaxcast.quantize_weights, calibrate=calibrate)
        (small, _), seconds = _timed(call, resnet.logits, weights, samples, "int4")
        change = results(jaxcast.tree.dequantize(small)) - exact
        return np.linalg.norm(change, axis=1) / np.linalg.norm(exact, axis=1), seconds

    (nearest, _), (ours, seconds) = errors(False), errors(True)
    figures = (
        against(f"{a:.2%} ({a / b:.2f}×)", a <= b / 2) for a, b in zip(ours, nearest, strict=True)
    )
    rows = [
        ["nearest", *(f"{it:.2%}" for it in nearest), ""],
        ["`quantize_weights`", *figures, f"{seconds:.0f}"],
    ]
    header = ["ResNet-18 in int4", "logits' error, other crops", "another photograph"]
    return table([*header, "CPU seconds"], rows)


def _cost(depth: int) -> tuple[float, int]:
    """CPU seconds, and the peak memory of a process that does nothing else."""
    _, seconds = _timed(LanguageModel(depth).quantized, "int4")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak if sys.platform == "darwin" else peak * 1024


def scaling_table() -> str:
    """Target: at ten times the layers, at most 11 times the time and the memory."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        few, many = pool.map(_cost, (3, 30))
    rows = [[str(n), f"{it[0]:.0f}", f"{it[1] / 1e6:.0f} MB"] for n, it in ((3, few), (30, many))]
    rows.append(["ratio", *(against(f"{it:.1f}×", it <= 11) for it in np.divide(many, few))])
    return table(["SmolLM2's layers", "CPU seconds", "peak memory"], rows)


def quantizing_tables() -> Iterator[str]:
    yield scaling_table()  # A child starts with its parent's peak, so this comes first.
    yield resnet_table()
    model = LanguageModel()
    for format in ("int4", "nvfp4"):
        yield format_table(model, format)


if __name__ == "__main__":
    for text in quantizing_tables():
        print(text, end="\n\n", flush=True)
