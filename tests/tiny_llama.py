"""A folder with a small random model of the Llama family, whose tokens are bytes."""

import json

import llama
import model_folder
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxcast import checkpoint

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


def write(folder, edit=lambda tensors: None, **settings):
    """`edit` may change the tensors before they are saved, and `settings` go into config.json."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    config, rng = model_folder.read_config(folder), np.random.default_rng(0)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))

    shapes = {model_folder.EMBEDDING: (256, config.width), model_folder.NORM: (config.width,)}
    if settings.get("tie_word_embeddings") is False:
        shapes[model_folder.HEAD] = shapes[model_folder.EMBEDDING]
    for layer in range(config.depth):
        for part, shape in llama.layer_shapes(config).items():
            shapes[model_folder.tensor_name(layer, part)] = shape
    tensors = {
        name: rng.normal(0, 0.15, shape) if len(shape) == 2 else rng.uniform(0.5, 1.5, shape)
        for name, shape in shapes.items()
    }
    edit(tensors)
    tensors = {name: x.astype("bfloat16") for name, x in tensors.items()}
    checkpoint.save(folder / "model.safetensors", tensors, layout="compressed-tensors")

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
