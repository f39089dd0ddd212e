"""A trained ResNet-18 in plain JAX, and crops of photographs to run it on."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array, lax

import jaxcast

MODEL, SIDE = "timm/resnet18.a1_in1k", 224
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load() -> dict[str, Any]:
    """Its kernels are [height, width, in, out], as in Flax."""
    tensors = jaxcast.checkpoint.load(hf_hub_download(MODEL, "model.safetensors"))
    floats = {name: x for name, x in tensors.items() if x.dtype == np.float32}
    return {name: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x for name, x in floats.items()}


def logits(weights: dict[str, Array], images: Array) -> Array:
    def normed(conv: str, norm: str, x: Array, stride: int = 1) -> Array:
        kernel, numbers = weights[f"{conv}.weight"], ("NHWC", "HWIO", "NHWC")
        padding = [(len(kernel) // 2,) * 2] * 2
        x = lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=numbers)
        x = (x - weights[f"{norm}.running_mean"]) * lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        return x * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    x = jax.nn.relu(normed("conv1", "bn1", images, 2))
    edges = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    for block in (f"layer{stage}.{number}." for stage in (1, 2, 3, 4) for number in (0, 1)):
        shrinks = f"{block}downsample.0.weight" in weights
        y = jax.nn.relu(normed(block + "conv1", block + "bn1", x, 2 if shrinks else 1))
        if shrinks:
            x = normed(block + "downsample.0", block + "downsample.1", x, 2)
        x = jax.nn.relu(x + normed(block + "conv2", block + "bn2", y))
    return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


def crops(photographs: list[np.ndarray], count: int, seed: int) -> np.ndarray:
    """Squares of any size and place, from each photograph in turn. Half are mirrored."""
    rng, images = np.random.default_rng(seed), []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        side = rng.integers(SIDE // 2, min(photograph.shape[:2]))
        top, left = (rng.integers(length - side) for length in photograph.shape[:2])
        places = np.arange(SIDE) * side // SIDE
        images.append(photograph[np.ix_(top + places, left + places[:: rng.choice([1, -1])])])
    return (np.float32(images) / 255 - _MEAN) / _DEVIATION
