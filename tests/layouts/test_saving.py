"""A save is whole or not at all, and says why it failed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints import (
    CT,
    E4M3,
    W,
    weight,
)

from jaxcast import ScaledFormat, quantize
from jaxcast._layouts import drafts
from jaxcast.checkpoint import load, quantization_config, save


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"a": {"b": W}, "a.b": W}, "both have the name 'a.b'"),
        ({"a": np.ma.masked_array(W)}, "'a' is a MaskedArray"),
        ({"w": "mxfp4"}, "'w': a quantized tensor must be a matrix"),
        ({"m.weight": "mxfp8_e5m2"}, "no scheme for mxfp8_e5m2"),
        ({"m.weight": ScaledFormat("uint8", -1)}, "no scheme"),
        ({"m.weight": ScaledFormat("int4", 48)}, "do not divide"),
        ({"m.weight": "mxfp4", "m.weight_scale": W}, "'m.weight_scale' twice"),
        ({"ids": np.zeros(2, "int4")}, "cannot hold 'ids', of int4"),
        ({"m.weight": "mxfp4", "m.weight_zero_point": W}, "'m.weight_zero_point' is a part of"),
        ({"b.weight": W.astype("int8"), "b.weight_scale": W}, "b.weight.* is a part of"),
        ({"b.weight": W.astype(E4M3), "b.scale": W}, "b.weight holds codes.*b.scale"),
        ({"b.weight_scale": W}, "'b.weight_scale' is a part of"),
        ({"b.qweight": W.astype("int32")}, "b.qweight holds packed codes"),
    ],
)
def test_a_failed_save_leaves_the_earlier_file(path, tensors, words):
    save(path, {"earlier": W})
    if isinstance(tensors, dict):
        is_format = lambda x: isinstance(x, str | ScaledFormat)  # noqa: E731
        tensors = {name: weight(x) if is_format(x) else x for name, x in tensors.items()}
    with pytest.raises((TypeError, ValueError), match=words):
        save(path, tensors, layout=CT)
    assert list(load(path)) == ["earlier"] and list(path.parent.iterdir()) == [path]


@pytest.mark.sweep
def test_other_mistakes_in_saving(path):
    with pytest.raises(ValueError, match=r"its \.mT"):
        quantization_config({"m.weight": quantize(W.T, "mxfp4", axis=0)})
    with pytest.raises(ValueError, match="reciprocal"):
        save(path, {"m.weight": quantize(W * 1e-37, "nvfp4")}, layout=CT)
    with pytest.raises(ValueError, match="Did you mean layout='compressed-tensors'"):
        save(path, {}, layout="compressed_tensors")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        save(path.parent, {})
    with pytest.raises(FileNotFoundError, match="make the folder"):
        save(path / "deeper", {})


def test_a_full_disk_leaves_the_earlier_file(path, monkeypatch):
    import safetensors

    def serialize_file(specs, file, metadata):
        Path(file).write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    save(path, {"earlier": W})
    path.chmod(0o640)
    save(path, {"earlier": W})
    assert path.stat().st_mode & 0o777 == 0o640
    monkeypatch.setattr(safetensors, "serialize_file", serialize_file)
    with pytest.raises(OSError, match="No space left"):
        save(path, {"later": W})
    assert list(load(path)) == ["earlier"] and list(path.parent.iterdir()) == [path]


KILLED = """
import os, signal, sys, numpy, jaxcast.checkpoint
os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)
jaxcast.checkpoint.save(sys.argv[1], {"w": numpy.ones(4)})
"""


@pytest.mark.sweep
def test_a_killed_save_is_cleared_away(path):
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGTERM
    assert [it.name[:8] for it in path.parent.iterdir()] == [".saving-"]
    save(path, {"w": W})
    assert list(path.parent.iterdir()) == [path]


def test_only_abandoned_drafts_are_cleared(path):
    old, recent = path.with_name(".saving-old"), path.with_name(".saving-recent")
    for folder in (old, recent):
        folder.mkdir()
        (folder / "other.safetensors").touch()
    os.utime(old, (0, 0))
    with drafts.replacing(path) as running:
        save(path, {"w": W})
        assert running.exists()
    assert sorted(path.parent.iterdir()) == [recent, path]


def test_without_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"jaxcast\[checkpoint\]"):
        save(path, {})
