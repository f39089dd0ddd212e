"""`load` with `sharding=`, and the memory that it needs on the host."""

import json
import tracemalloc

import jax
import numpy as np
import pytest
from checkpoints import (
    CONFIG,
    CT,
    E4M3,
    INDEX,
    SHARED,
    W,
    assert_identical,
    assert_parts_can_be_read,
    drawn,
    model_of,
    weight,
)
from helpers import NAMES, assert_same
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcast._layouts import files
from jaxcast.checkpoint import load, save

pytestmark = pytest.mark.filterwarnings("ignore:.*vLLM")


def on_device(name, shape):
    return jax.devices()[-1]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("layout", ["jaxcast", CT])
def test_each_tensor_goes_where_it_is_told(path, layout, kind):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),), devices=devices)
    split, asked = NamedSharding(mesh, P(None, "x")), {}
    tensors = model_of(["nvfp4", "mxfp4", "mxfp4", "mxfp4"]) | {"dense": W}
    places = {"m0.weight": split, "m1.weight": split, "m2.weight": devices[1], "dense": split}

    def sharding(name, shape):
        asked[name] = shape
        return places.get(name)

    save(path, tensors, layout=layout)
    loaded = load(path, sharding=sharding)
    assert asked == {name: x.shape for name, x in tensors.items()}
    assert_identical(jax.device_get(loaded), load(path))
    nv, mx = loaded["m0.weight"], loaded["m1.weight"]
    assert nv.data.sharding == nv.scale.sharding == loaded["dense"].sharding == split
    assert mx.data.sharding == split and mx.scale.is_fully_replicated
    assert loaded["m2.weight"].scale.devices() == {devices[1]}
    assert type(loaded["m3.weight"].data) is type(loaded["bias"]) is np.ndarray
    assert load(path, sharding=on_device, raw=True)["bias"].devices() == {jax.devices()[-1]}


@pytest.mark.parametrize("layout", ["jaxcast", CT])
def test_any_part_of_an_array_can_be_read_alone(path, layout, monkeypatch):
    monkeypatch.setattr(files, "_ELEMENTS_AT_ONCE", 100)
    tensors = model_of(SHARED)
    if layout == "jaxcast":
        names = [name for name in (*NAMES, "complex64") if np.dtype(name).itemsize in (1, 8)]
        tensors |= {name: drawn(5, 3, 7, high=4).astype(name) for name in names}
    save(path, tensors, layout=layout)
    assert_parts_can_be_read(path)


def test_64_bit_values_are_never_changed(path):
    save(path, {"ids": np.int64([1, -5]), "halves": np.float64([0.5, np.nan])})
    assert load(path, sharding=on_device)["ids"].tolist() == [1, -5]
    for x in (np.int64([2**40]), np.float64([0.1]), np.uint64([2**32])):
        save(path, {"x": x})
        with pytest.raises(ValueError, match=r"Cannot put x.*jax_enable_x64"):
            load(path, sharding=on_device)
        with jax.enable_x64(True):
            assert_same(load(path, sharding=on_device)["x"], x)


def test_mistakes(path):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    save(path, {"w": weight("mxfp4")})
    with pytest.raises(TypeError, match="lambda name, shape"):
        load(path, sharding=NamedSharding(mesh, P()))
    with pytest.raises(TypeError, match=r"for w, not a Sharding.*NamedSharding\(mesh, spec\)"):
        load(path, sharding=lambda name, shape: P("x"))
    with pytest.raises(ValueError, match=r"Cannot put w, of shape \(6, 64\)"):
        load(path, sharding=lambda name, shape: NamedSharding(mesh, P("x")))
    with pytest.raises(TypeError, match="raw must be True or False"):
        load(path, raw="false")


def test_the_host_holds_under_a_shard_even_if_each_weight_spans_several(tmp_path):
    """All scales come last, so a reader of whole shards would have to hold every weight."""
    shards = [{f"m{i}.{j}.weight": drawn(512, 512) for j in range(8)} for i in range(8)]
    scale, one = np.ones((512, 64), E4M3), np.ones((), "float32")
    shards.append({f"{name}_scale": scale for shard in shards for name in shard})
    shards.append({f"{name}_2": one for name in shards[-1]})
    for i, tensors in enumerate(shards):
        files.write(tmp_path / str(i), tensors, {})
    places = {name: str(i) for i, tensors in enumerate(shards) for name in tensors}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    (tmp_path / CONFIG).write_text(json.dumps({"quantization_config": {"quant_algo": "NVFP4"}}))
    size = (tmp_path / "0").stat().st_size
    load(tmp_path, sharding=on_device)  # so that what JAX does only once is not counted

    for sharding in (None, on_device):
        tracemalloc.start()
        loaded = load(tmp_path, sharding=sharding)
        result, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(loaded) == 64 and peak - result < size
    # A CPU device may share the memory of a scale with NumPy, but it packs the elements anew.
    assert result - 64 * scale.nbytes < size
