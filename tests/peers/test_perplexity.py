"""A saved model means the same to examples/llama.py under `dequantizing` as to Transformers."""

import language_model
import llama
import model_folder
import numpy as np
import pytest
import tiny_llama
import torch
from quantize_model import quantize_model

from jaxcast import checkpoint

TOKENS = np.random.default_rng(0).integers(256, size=40, dtype=np.int32)


def their_logits(folder, tokens):
    with torch.no_grad():
        model = language_model.in_transformers(folder)
        return model(torch.tensor(tokens[None]).long()).logits[0].numpy()


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_dense_model(tmp_path, is_tied):
    folder = tiny_llama.write(tmp_path / "model", tie_word_embeddings=is_tied)
    config = model_folder.read_config(folder)
    params = model_folder.stacked(model_folder.unrolled(config, checkpoint.load(folder)))
    ours = llama.logits(params, llama.read(config, params, TOKENS)[0])
    np.testing.assert_allclose(ours, their_logits(folder, TOKENS), atol=1e-4)


def test_smollm2_calibrated_in_4_bits(tmp_path):
    source = model_folder.find(model_folder.MODEL)
    quantize_model(source, "nvfp4", tmp_path, text=language_model.SHORT_SAMPLE)
    windows = language_model.text_windows(source, 1, 128)
    ours, theirs = language_model.perplexities_of_saved(tmp_path, windows)
    assert ours == pytest.approx(theirs, rel=0.01)
    assert theirs < 100, "both are guessing"


def test_calibrated_scales_suit_transformers(tmp_path):
    """It rounds the inputs by these scales, so one that is far off would ruin the result."""
    source, text = tiny_llama.write(tmp_path / "model"), "Scales come from this very text."
    quantize_model(source, "nvfp4", tmp_path / "weights", text=text)
    quantize_model(source, "nvfp4", tmp_path / "both", activations="static", text=text)
    tokens = np.int32(model_folder.read_tokenizer(source).encode(text).ids)
    weights, both = (their_logits(tmp_path / name, tokens) for name in ("weights", "both"))
    assert 0 < np.linalg.norm(both - weights) / np.linalg.norm(weights) < 0.5
