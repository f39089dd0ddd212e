"""The layout jaxcast gives everything back bit for bit."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from checkpoints import (
    E4M3,
    INDEX,
    SHARED,
    W,
    assert_identical,
    drawn,
    read_file,
    weight,
)
from helpers import NAMES, NEWER, assert_same, hard, normal, pack

from jaxcast import ScaledFormat, dequantize, quantize
from jaxcast._layouts import files, packing
from jaxcast.checkpoint import load, save


@pytest.mark.sweep
def test_every_dtype_and_format_comes_back_bit_for_bit(path):
    tensors = {name: np.resize(hard(name, 1000), (7, 143)).T for name in NAMES}
    tensors |= {str(format): quantize(W[:5, :37], format, axis=-1) for format in SHARED}
    tensors |= {
        "complex": np.complex128([1j, np.nan]),
        "scalar": np.array(-2, "int2"),
        "empty": np.zeros((0, 3), "uint4"),
        "batch": jax.vmap(lambda x: quantize(x, "nvfp4", axis=0))(W),
        "e3m4": quantize(W.astype("bfloat16"), ScaledFormat("float8_e3m4", (2, -1))),
        "mxfp4.scale": W,
        "__metadata__": W[0],
        "": W[1],
        "ünï/cödé": W[2],
    }
    save(path, tensors)
    loaded = load(path)
    assert list(loaded) == list(tensors)
    assert_identical(loaded, tensors)
    assert_identical(load(path.parent), tensors)


def test_mxfp4_takes_its_4_and_a_quarter_bits(path):
    save(path, {"w": quantize(normal(512, 512), "mxfp4")})
    assert 8 * path.stat().st_size / 512**2 == pytest.approx(4.25, abs=0.02)


def test_version_1_of_the_layout():
    """Never regenerate the file."""
    tensors = load(Path(__file__).parents[1] / "data/layout_1.safetensors")
    assert dequantize(tensors["mxfp4"]).tolist() == [0.125, 0.25, -0.75, 1.5]
    assert dequantize(tensors["nvfp4"]).tolist() == [0.125, 0.25, -0.75, 1.5]
    assert dequantize(tensors["affine"]).tolist() == [[-1, 0], [6.5, 2]]
    assert tensors["affine"].format == ScaledFormat("uint4", (2, 2), zero_point=True)
    assert tensors["int2"].tolist() == [-2, -1, 0, 1, 1] and tensors["plain"].tolist() == [1.5]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "Upgrade jaxcast"),
        ('"version": 1', '"v": 1', "is damaged"),
        ("[6, 64]", "[6, 62]", "disagrees with 'w'.*not float4_e2m1fn"),
        ('"block": 32', '"block": 16', "disagrees with 'w'.*must have shape"),
        ('"w.scale"', '"w.other"', "'w.other' is missing"),
        ('"dtype": "float32", "shape"', '"dtype": "int32", "shape"', "holds float32"),
        (', "b": {"key": "b", "dtype": "float32", "shape": [64]}', "", "does not describe 'b'"),
        ("{", "", "not valid JSON"),
    ],
)
def test_metadata_that_disagrees(path, old, new, words):
    save(path, {"w": quantize(W, "mxfp4"), "b": W[0]})
    arrays, metadata = read_file(path)
    assert old in metadata["jaxcast"]
    files.write(path, arrays, {"jaxcast": metadata["jaxcast"].replace(old, new)})
    with pytest.raises(ValueError, match=words):
        load(path)


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_codes_are_packed_low_bits_first(bits):
    for length in range(10):
        codes = drawn(3, length, high=2**bits)
        packed = packing.pack(codes, bits)
        for row, got in zip(codes.tolist(), packed, strict=True):
            number = sum(code << (i * bits) for i, code in enumerate(row))
            assert got.tobytes() == number.to_bytes((length * bits + 7) // 8, "little")
        assert_same(packing.unpack(packed, bits)[:, :length], codes)


@pytest.mark.skipif(not NEWER, reason="this JAX stores no 6-bit floats")
@pytest.mark.parametrize("format", ["mxfp6_e2m3", "mxfp6_e3m2"])
def test_mxfp6_takes_three_bytes_for_four_elements(path, format):
    tensors = {"whole": weight(format), "odd": quantize(W[:5, :37], format)}
    save(path, tensors)
    assert_identical(load(path), tensors)
    assert [load(path, raw=True)[f"{name}.data"].size for name in tensors] == [288, 139]


def test_6_bit_floats_in_version_1(path):
    """The codes are 1, 8, 31 and 40."""
    entry = {"key": "x", "dtype": "float6_e2m3fn", "shape": [4]}
    metadata = {"jaxcast": json.dumps({"version": 1, "tensors": {"x": entry}})}
    files.write(path, {"x": np.uint8([0x01, 0xF2, 0xA1])}, metadata)
    if NEWER:
        assert load(path)["x"].tolist() == [0.125, 1, 7.5, -1]
    else:
        with pytest.raises(ValueError, match=r"holds float6_e2m3fn, which needs jax 0\.12\.2"):
            load(path)


def test_raw_gives_the_packed_parts(path):
    q = weight("mxfp4")
    save(path, {"w": q})
    stored = load(path, raw=True)
    assert stored.keys() == {"w.data", "w.scale"} and stored["w.data"].tobytes() == pack(q.data)


def test_a_file_that_lost_its_metadata(path):
    save(path, {"w": weight("mxfp4")})
    files.write(path, read_file(path)[0], {})
    with pytest.raises(ValueError, match=r"w\.data holds codes.*w\.scale beside it"):
        load(path)


def test_shards_of_it(tmp_path):
    tensors = {"a": weight("nvfp4"), "b": W.astype(E4M3), "b_scale": W[0]}
    for name, x in tensors.items():
        save(tmp_path / f"{name}.safetensors", {name: x})
    places = {name: f"{name}.safetensors" for name in tensors}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    assert_identical(load(tmp_path), tensors)
    assert "a.tensor_scale" in load(tmp_path, raw=True)
