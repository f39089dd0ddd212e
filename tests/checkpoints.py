"""Files to load, and a NumPy model of their values, for the tests of checkpoints."""

import functools
import json

import jax
import numpy as np
from helpers import normal

from jaxcast import ScaledFormat, quantize
from jaxcast._formats.parser import parse_scaled
from jaxcast._layouts import files, loading
from jaxcast._layouts.unread import Unread

FP4, E4M3, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"
CT, CONFIG, INDEX = "compressed-tensors", "config.json", "model.safetensors.index.json"
W = normal(6, 64)
#: Formats that both layouts of `save` hold.
SHARED = [
    "mxfp4",
    "mxfp8_e4m3",
    "nvfp4",
    ScaledFormat("int8", -1),
    ScaledFormat("int8", zero_point=True),
    ScaledFormat("int4", 16, scale="bfloat16"),
    ScaledFormat("int4", 32, zero_point=True),
    ScaledFormat("uint4", -1, zero_point=True),
    ScaledFormat(E4M3),
    ScaledFormat(E4M3, (4, 48), scale="float16"),
]


def assert_identical(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert type(a) is np.ndarray and (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == np.asarray(b).tobytes()


@functools.cache
def weight(format):
    return jax.device_get(quantize(W, format))


def model_of(formats):
    return {f"m{i}.weight": weight(format) for i, format in enumerate(formats)} | {"bias": W[0]}


def drawn(*shape, low=0, high=256, dtype="uint8"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def repeated(scale, shape, block):
    """Each element's scale, for blocks of these sizes on the last axes."""
    for axis, size in enumerate(block, -len(block)):
        scale = np.repeat(scale, shape[axis] if size < 0 else size, axis)
    return scale[tuple(map(slice, shape))].astype(float)


def values(q):
    """The exact values of a `Quantized`, in float64."""
    block = parse_scaled(q.format).block

    def spread(part, block):
        part = np.asarray(part)
        if block is None:
            return part.astype(float).reshape(*part.shape, *[1] * (q.ndim - part.ndim))
        return repeated(part, q.shape, (*np.atleast_1d(block), *[1] * (-1 - q.axis)))

    zero = 0 if q.zero_point is None else spread(q.zero_point, block)
    shared = 1 if q.tensor_scale is None else spread(q.tensor_scale, None)
    return (np.asarray(q.data).astype(float) - zero) * spread(q.scale, block) * shared


def read_file(path):
    """A file's tensors as they are stored, and its metadata."""
    header = files.read_header(path)
    return {name: x.read() for name, x in header.tensors.items()}, header.metadata


def assert_parts_can_be_read(path):
    """A process reads only a box of each array. That must be the same box of the whole."""
    rng = np.random.default_rng(0)
    leaves = jax.tree.leaves([read() for read in loading.readers(path).values()])
    unread = [x for x in leaves if isinstance(x, Unread)]
    assert unread
    for x in unread * 10:
        box = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in x.shape)
        assert_identical(x.read_box(box), x.read()[box])


def write_model(folder, tensors, quantization=None, **config):
    """Writes tensors as they are, and a config.json if there is anything to put in it."""
    files.write(folder / "model.safetensors", tensors, {"format": "pt"})
    if quantization is not None:
        config["quantization_config"] = quantization
    if config:
        (folder / CONFIG).write_text(json.dumps(config))
    return folder
