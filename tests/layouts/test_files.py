"""A file's header is checked before its body is read, and JSON has limits."""

import json
import os
import tracemalloc

import numpy as np
import pytest
from checkpoints import (
    CONFIG,
    INDEX,
    W,
    write_model,
)

from jaxcast._layouts import files
from jaxcast.checkpoint import load, save


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def with_header(path, header, body=b""):
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + body)
    return path


@pytest.mark.parametrize("start", [b"", b"PK\3\4", b"GGUF", (2**29).to_bytes(8, "little") + b"{"])
def test_a_large_file_of_another_kind_is_not_read(path, start):
    path.write_bytes(start)
    os.truncate(path, 2**30)

    def refused():
        with pytest.raises(ValueError, match=r"model\.safetensors is .* not a safetensors file"):
            load(path)

    assert peak_of(refused) < 2**22


def test_a_cut_at_any_byte_is_named(path):
    save(path, {"w": W[0, :2]})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
            load(path)


def test_no_body_is_read_before_every_header_is_checked(tmp_path):
    for name in "ab":
        files.write(tmp_path / name, {name: W}, {})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "a", "b": "b"}}))
    os.truncate(tmp_path / "b", 100)
    with pytest.raises(ValueError, match="b is truncated"):
        load(tmp_path, sharding=lambda name, shape: pytest.fail(f"{name} was read"))


def test_missing_files_and_pointers(path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        load(path)
    with pytest.raises(FileNotFoundError, match=r"someone/model.*snapshot_download"):
        load("someone/model")
    path.symlink_to("lost-blob")
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        load(path.parent)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="git lfs pull"):
        load(path)


def test_a_file_that_is_replaced_during_a_load(path):
    save(path, {"a": W, "b": W})
    with pytest.raises(OSError, match=r"model\.safetensors changed while"):
        load(path, sharding=lambda name, shape: save(path, {"a": W, "b": -W, "c": W}))


def test_the_packed_types_of_safetensors(path):
    header = '{"x": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}}'
    assert load(with_header(path, header, b"\x21\xf7"))["x"].tolist() == [[0.5, 1], [6, -6]]
    header = '{"x": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}'
    with pytest.raises(ValueError, match="cannot read x, of type F6_E2M3"):
        load(with_header(path, header, bytes(3)))


@pytest.mark.parametrize("opening", ["[", '{"a":'])
@pytest.mark.parametrize("place", [CONFIG, INDEX, "jaxcast", "quantization_config"])
def test_json_that_is_nested_too_deeply(tmp_path, place, opening):
    text, path = opening * 200_000, tmp_path / "w.safetensors"
    files.write(path, {"w": W}, {} if place.endswith(".json") else {place: text})
    if place.endswith(".json"):
        path = tmp_path / place
        path.write_text(text)
    with pytest.raises(ValueError, match=f"{path.name} is JSON nested too deeply"):
        load(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"shape": ["x", 400_000_000]},
        {"shape": [[0], 400_000_000]},
        {"shape": [-1, -4]},
        {"shape": [True, 4]},
        {"shape": [10**300] * 20_000},
        {"shape": [0, 2**62, 2**62]},
        {"shape": [2**40]},
        {"shape": "4"},
        {"dtype": "V400000000"},
        {"dtype": "object"},
        {"prng": "threefry2x32"},
    ],
    ids=lambda changes: str(changes)[:30],
)
def test_sizes_in_metadata_are_not_trusted(path, changes):
    entry = {"key": "x", "dtype": "int4", "shape": [4]} | changes
    metadata = {"jaxcast": json.dumps({"version": 1, "tensors": {"x": entry}})}
    files.write(path, {"x": np.zeros(2, "uint8")}, metadata)

    def refused():
        with pytest.raises(ValueError, match="disagrees with 'x'"):
            load(path)

    assert peak_of(refused) < 2**25


def test_an_empty_tensor_with_huge_axes(path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [0, 2**62], "data_offsets": [0, 0]}})
    with pytest.raises(ValueError, match=r"model\.safetensors is .*damaged"):
        load(with_header(path, header))


def test_json_that_is_too_large_is_not_read(tmp_path):
    write_model(tmp_path, {"w": W}, dtype="float32")
    os.truncate(tmp_path / CONFIG, 100_000_001)

    def refused():
        with pytest.raises(ValueError, match=r"config\.json has 100,000,001 .* up to 100,000,000"):
            load(tmp_path)

    assert peak_of(refused) < 2**22
