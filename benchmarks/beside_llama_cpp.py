"""SmolLM2-135M beside a native build of llama.cpp, in one process and on as many threads.

`make bench-llama-cpp` builds llama.cpp, as part of llama-cpp-python, and runs this.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import gguf
import jax
import llama_cpp
import numpy as np
from language_model import decoding, llama, model_folder, perplexity, text_windows
from timing import Call, against, race, table
from tqdm import tqdm

import jaxcast

BY_CHANNEL = jaxcast.ScaledFormat("int8", -1, scale="bfloat16")
#: Each of llama.cpp's formats, and ours of about the same size. The output layer has 8 bits in all.
RIVALS: dict[str, dict[str, Any]] = {
    "Q4_0": {"nvfp4": "nvfp4", "int4 in 32s": jaxcast.ScaledFormat("int4", 32, scale="float16")},
    "Q8_0": {"int8 by channel": BY_CHANNEL},
}
PROMPTS = (16, 64, 512)
DECODED = 32
#: The least speeds over llama.cpp's: in decoding, and for each prompt.
TARGETS = (1, 0.9, 0.9, 0.9)
#: As llama.cpp rounds its activations.
IN_BLOCKS = jaxcast.Recipe(jaxcast.ScaledFormat("int8", 32), None, None)
RECIPES = {"float32": None, "int8 in 32s": IN_BLOCKS}

_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def _write_gguf(config: llama.Config, params: llama.Params, path: Path) -> None:
    """The dense model with no tokenizer, since both sides are given tokens."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(config.longest_text)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_block_count(config.depth)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_tensor("token_embd.weight", params["embedding"])
    writer.add_tensor("output_norm.weight", params["norm"])
    for index, layer in enumerate(params["layers"]):
        for part, x in layer.items():
            if part in ("self_attn.q_proj", "self_attn.k_proj"):
                # llama.cpp rotates neighbours, where Hugging Face pairs a head's two halves.
                halves = x.reshape(-1, 2, config.head_width // 2, config.width)
                x = halves.swapaxes(1, 2).reshape(x.shape)
            writer.add_tensor(f"blk.{index}.{_LAYER_NAMES[part]}.weight", x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Theirs:
    """llama.cpp with its default settings, called through its C interface."""

    def __init__(self, dense: Path, format: str, vocabulary: int) -> None:
        path, settings = dense.with_stem(format), llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
        if llama_cpp.llama_model_quantize(bytes(dense), bytes(path), ctypes.byref(settings)):
            raise SystemExit(f"llama.cpp cannot quantize the model to {format}.")
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = max(PROMPTS)
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = vocabulary

    def _forget(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _scores_after(self, tokens: Any, *, each: bool = False) -> np.ndarray:
        count = len(tokens)
        array = (llama_cpp.llama_token * count)(*tokens)  # The batch only points to it.
        batch = llama_cpp.llama_batch_get_one(array, count)
        if each:
            batch.logits = (ctypes.c_int8 * count)(*[1] * count)
        if llama_cpp.llama_decode(self._context, batch):
            raise SystemExit("llama.cpp cannot run the model.")
        scores = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(scores, (count if each else 1, self._vocabulary))

    def decode(self) -> None:
        self._forget()
        token = 1
        for _ in range(DECODED):
            token = int(self._scores_after([token]).argmax())

    def read(self, tokens: np.ndarray) -> int:
        self._forget()
        return int(self._scores_after(tokens.tolist()).argmax())

    def perplexity(self, windows: np.ndarray) -> float:
        losses = []
        for window in windows:
            self._forget()
            scores = jax.nn.log_softmax(self._scores_after(window[:-1].tolist(), each=True))
            losses.append(-np.take_along_axis(np.asarray(scores), window[1:, None], 1).mean())
        return math.exp(np.mean(losses))


def _quantized(params: llama.Params, format: Any) -> llama.Params:
    """To nearest, as llama.cpp does when it is given no sample text."""
    layers = jax.tree.map(
        lambda x: jaxcast.quantize(x, format) if x.ndim == 2 else x, params["layers"]
    )
    embedding = jaxcast.quantize(params["embedding"], BY_CHANNEL)
    return jax.device_put(model_folder.stacked(params | {"layers": layers, "embedding": embedding}))


class Ours:
    def __init__(self, config: llama.Config, params: llama.Params, recipe: Any) -> None:
        def read(params: llama.Params, tokens: jax.Array) -> Any:
            cache = llama.empty_cache(config, len(tokens))
            vectors, cache = llama.read(config, params, tokens, cache)
            return llama.logits(params, vectors[-1]).argmax(), cache

        self._params = jax.device_put(params)
        self._decoder = decoding.Decoder(config, self._params, decoding.PIECE, recipe=recipe)
        self._read = jax.jit(jaxcast.dequantizing(read, recipe=recipe))
        self._loss = jaxcast.dequantizing(functools.partial(llama.loss, config), recipe=recipe)

    def decode(self) -> None:
        token = 1
        for position in range(DECODED):
            token = self._decoder.next_token(token, position)

    def read(self, tokens: np.ndarray) -> int:
        return int(self._read(self._params, tokens)[0])

    def perplexity(self, windows: np.ndarray) -> float:
        return perplexity(self._loss, self._params, windows)


def _speeds(models: dict[Any, Any], text: np.ndarray) -> list[dict[Any, float]]:
    """Tokens a second, in decoding and then for each prompt."""
    jobs: list[tuple[int, dict[Any, Call]]] = [(DECODED, {k: v.decode for k, v in models.items()})]
    for length in PROMPTS:
        calls = {name: functools.partial(it.read, text[:length]) for name, it in models.items()}
        jobs.append((length, calls))
    return [
        {name: count / seconds for name, seconds in race(calls, 7, 2, patience=3).items()}
        for count, calls in tqdm(jobs, "Timing", leave=False)
    ]


@llama_cpp.llama_log_callback
def _say_nothing(*_: Any) -> None:
    pass


def llama_cpp_table() -> str:
    """llama.cpp's tokens a second, and our speed over that."""
    llama_cpp.llama_log_set(_say_nothing, None)
    llama_cpp.llama_backend_init()
    folder = model_folder.find(model_folder.MODEL)
    config, windows = model_folder.read_config(folder), text_windows(folder, 2, max(PROMPTS))
    tensors = model_folder.model_tensors(folder, config, jaxcast.checkpoint.load(folder))
    params, rows = model_folder.unrolled(config, tensors), []
    with tempfile.TemporaryDirectory() as work:
        dense = Path(work, "dense.gguf")
        _write_gguf(config, params, dense)
        for theirs, formats in RIVALS.items():
            rival = f"llama.cpp, {theirs}", "int8 in 32s"
            models: dict[Any, Any] = {rival: Theirs(dense, theirs, config.vocabulary)}
            for weights, format in formats.items():
                small = _quantized(params, format)
                models |= {(weights, name): Ours(config, small, it) for name, it in RECIPES.items()}
            speeds = _speeds(models, windows[0])
            for name, model in models.items():
                cells = [f"{it[rival]:.0f}" for it in speeds]
                if name != rival:
                    ratios = zip((it[name] / it[rival] for it in speeds), TARGETS, strict=True)
                    cells = [against(f"{ratio:.2f}×", ratio >= least) for ratio, least in ratios]
                rows.append([*name, f"{model.perplexity(windows):.2f}", *cells])
    prompts = [f"a prompt of {length}" for length in PROMPTS]
    return table(["weights", "activations", "perplexity", "decoding", *prompts], rows)


if __name__ == "__main__":
    print(llama_cpp_table())
