"""Quantizes a language model, prints what it writes, and compares its cost with float32's."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import calibration
import jinja2.sandbox
import llama
import model_folder
import numpy as np
from decoding import Decoder, cache_length, float32_decoders
from quantize_model import FORMATS
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from tqdm import tqdm

import jaxcast
from jaxcast import Quantized, checkpoint

PROMPT = "Why is the sky blue?"
DEFAULT_FORMAT = "nvfp4"


def quantize_all(
    config: llama.Config, tensors: dict[str, Any], format: str, windows: Any = None
) -> dict[str, Any]:
    """The layers' weights in `format`, calibrated on any `windows`. The two tables take int8."""
    tables = model_folder.EMBEDDING, model_folder.HEAD
    formats = {name: FORMATS["int8" if name in tables else format] for name in tensors}
    layers = calibration.quantized_layers(config, tensors, formats, windows)
    small = tensors | {name: layer.weight for name, layer in layers.items()}
    if model_folder.HEAD in tensors:  # Then the embedding is only looked up, and so was left.
        name = model_folder.EMBEDDING
        small[name] = jaxcast.quantize(tensors[name], formats[name])
    return small


def _optional_json(path: Path) -> dict[str, Any]:
    return model_folder.read_json(path) if path.exists() else {}


def as_chat(folder: Path, prompt: str) -> str | None:
    """The prompt as a user's message, or None if the model has no template for chats."""
    settings, path = (
        _optional_json(folder / "tokenizer_config.json"),
        folder / "chat_template.jinja",
    )
    template = path.read_text("utf-8-sig") if path.exists() else settings.get("chat_template")
    if not template:
        return None
    special = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and token is not None
    }
    # The template came with a download, so it must not be able to run Python.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    messages = [{"role": "user", "content": prompt}]
    try:
        return environment.from_string(template).render(
            messages=messages, add_generation_prompt=True, **special
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"Its chat template fails ({error}). Give --raw to do without.") from None


def prompt_tokens(folder: Path, tokenizer: Tokenizer, prompt: str, raw: bool) -> list[int]:
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give some text with --prompt.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("The prompt is not valid text in the terminal's encoding.") from None
    chat = None if raw else as_chat(folder, prompt)
    # A template writes the special tokens itself.
    tokens = tokenizer.encode(chat or prompt, add_special_tokens=chat is None).ids
    if not tokens:
        raise ValueError("The model has no tokens for this prompt. Give another with --prompt.")
    return tokens


def stop_tokens(folder: Path) -> set[int]:
    stops = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        given = _optional_json(path).get("eos_token_id")
        for token in given if isinstance(given, list) else [given]:
            if not isinstance(token, int | float | None):
                raise ValueError(f"eos_token_id in {path} must be a number, not {token!r}.")
            stops.add(token)
    return stops - {None}


def check_length(config: llama.Config, prompt_length: int, count: int) -> None:
    room = config.longest_text - prompt_length
    if count > room:
        cure = f"Give --tokens {room} or fewer" if room > 0 else "Shorten the prompt"
        raise ValueError(
            f"The prompt has {prompt_length:,} tokens, and with {count:,} more that is over the "
            f"model's limit of {config.longest_text:,}. {cure}."
        )


def print_text(decoder: Decoder, tokenizer: Tokenizer, prompt: Any, count: int, stops: Any) -> None:
    # A token may end in the middle of a character, which the stream then holds back.
    stream = DecodeStream(prompt.tolist(), skip_special_tokens=True)
    for token in decoder.continuation(prompt, count):
        if token in stops:
            print("\n")
            return
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print(f"\n[stopped at --tokens {count}]\n")


def print_costs(label: str, narrow: Decoder, dense: Any) -> None:
    bar = tqdm(dense, "Timing float32", total=2, unit="layout", leave=False)
    wide_speed, wide_size = max((decoder.tokens_a_second(), decoder.nbytes) for decoder in bar)
    speed, size = narrow.tokens_a_second(), narrow.nbytes
    print(f"{'':10}{'tokens a second':>18}{'memory':>12}")
    print(f"{'float32':10}{wide_speed:18.1f}{wide_size / 1e6:9.1f} MB")
    print(f"{label:10}{speed:18.1f}{size / 1e6:9.1f} MB")
    print(f"{speed / wide_speed:.2f} times the speed, in {size / wide_size:.0%} of the memory")


def generate(
    folder: Path, format: str | None, prompt: str, count: int, raw: bool, calibrate: bool = False
) -> None:
    config, tokenizer = model_folder.read_config(folder), model_folder.read_tokenizer(folder)
    tokens = model_folder.checked_tokens(config, prompt_tokens(folder, tokenizer, prompt, raw))
    check_length(config, len(tokens), count)
    stops, length = stop_tokens(folder), cache_length(len(tokens) + count)

    tensors = model_folder.model_tensors(folder, config, checkpoint.load(folder))
    if any(isinstance(x, Quantized) for x in tensors.values()):
        if format is not None or calibrate:
            raise ValueError("It is quantized already, so leave out --format and --calibrate.")
        print("Running its weights as they are stored, with float32 activations.", file=sys.stderr)
        label, narrow = "as stored", tensors
    else:
        label = format or DEFAULT_FORMAT
        text = calibration.DEFAULT_TEXT
        windows = calibration.windows_of(folder, config, text) if calibrate else None
        narrow = quantize_all(config, tensors, label, windows)

    print("Compiling...", file=sys.stderr)
    decoder = Decoder(config, model_folder.stacked(model_folder.unrolled(config, narrow)), length)
    print(f"\n> {prompt}\n")
    print_text(decoder, tokenizer, tokens, count, stops)

    dense = {name: _dense(x) for name, x in tqdm(tensors.items(), "Widening", delay=1, leave=False)}
    dense_params = model_folder.unrolled(config, dense)
    print_costs(label, decoder, float32_decoders(config, dense_params, length))


def _dense(x: Any) -> np.ndarray:
    return np.asarray(jaxcast.dequantize(x, "float32")) if isinstance(x, Quantized) else x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=model_folder.MODEL, help="a folder, or a name on the hub")
    add("--format", choices=FORMATS, help=f"for a dense model (default: {DEFAULT_FORMAT})")
    add("--calibrate", action="store_true", help="lose less quality, in a few more minutes")
    add("--prompt", default=PROMPT)
    add("--tokens", type=int, default=80, metavar="N", help="write at most N (default: 80)")
    add("--raw", action="store_true", help="continue the prompt as it is, not as a chat")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        folder = model_folder.find(options.model)
        generate(
            folder, options.format, options.prompt, options.tokens, options.raw, options.calibrate
        )
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot run {options.model}: {error}") from None


if __name__ == "__main__":
    main()
