"""A model small enough to quantize in every format, and what Transformers makes of its files."""

import json

import numpy as np
import torch
import transformers

from jaxcast import Quantized, dequantize

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def tiny_llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)).bfloat16()


def in_transformers(folder, **options):
    """The dense weights that Transformers computes with."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, info = load(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
    return {name: x.float().numpy() for name, x in model.state_dict().items()}


def assert_agree(ours, theirs, count):
    quantized = {name: q for name, q in ours.items() if isinstance(q, Quantized)}
    assert len(quantized) == count
    for name, q in quantized.items():
        # They multiply NVFP4's two scales in the model's dtype, and so round twice or more.
        tolerance = 2**-6 if q.format == "nvfp4" else 0
        values = np.asarray(dequantize(q, "bfloat16"), np.float32)
        np.testing.assert_allclose(theirs[name], values, tolerance, err_msg=name)


def add_to_config(folder, scheme):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
