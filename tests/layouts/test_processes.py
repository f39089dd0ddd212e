"""Two real processes, of two devices each. This file is also the program that each one runs."""

import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jaxcast
from jaxcast._layouts import files
from jaxcast.checkpoint import load, save

CT = "compressed-tensors"


@pytest.mark.sweep
def test_two_processes(tmp_path):
    rng = np.random.default_rng(0)

    def bits(dtype, high, *shape):
        return rng.integers(0, high, shape, f"uint{8 * np.dtype(dtype).itemsize}").view(dtype)

    w = rng.normal(size=(8, 128)).astype("float32")
    int4 = jaxcast.ScaledFormat("int4", 64, zero_point=True)
    weights = {"nv.weight": jaxcast.quantize(w, "nvfp4"), "int.weight": jaxcast.quantize(w, int4)}
    # Every code is likely to be there, and NaNs with their payloads.
    sizes = {"bfloat16": 2**16, "float8_e5m2": 256, "float32": 2**32, "int2": 4, "bool": 2}
    plain = {name: bits(name, high, 64, 64) for name, high in sizes.items()}
    rest = {"key": jax.random.key(1), "keys": jax.random.split(jax.random.key(2), 4), "step": 7}
    save(tmp_path / "jaxcast", weights | plain | rest)
    save(tmp_path / CT, weights, layout=CT)
    save(tmp_path / "large", {"w": bits("float32", 2**32, 4096, 2048)})

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, __file__, address, tmp_path]
    processes = [subprocess.Popen([*command, str(index)]) for index in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def arrays_in(tensors):
    leaves = [x for x in jax.tree.leaves(tensors) if not isinstance(x, int)]
    is_key = lambda x: jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return [jax.random.key_data(x) if is_key(x) else x for x in leaves]


def as_bytes(x):
    return np.asarray(x).tobytes()


def check_round_trip(folder, layout, mesh, spec):
    def sharding(name, shape):
        return NamedSharding(mesh, jax.P(*spec[: len(shape)]))

    whole, split = load(folder / layout), load(folder / layout, sharding=sharding)
    assert split["nv.weight"].scale.sharding.spec == jax.P(*spec)
    for x, expected in zip(arrays_in(split), arrays_in(whole), strict=True):
        assert not x.is_fully_addressable
        for shard in x.addressable_shards:
            assert as_bytes(shard.data) == as_bytes(np.asarray(expected)[shard.index])
    copy = folder / f"{layout}{spec}"
    save(copy, split, layout=layout)
    assert jax.tree.structure(load(copy)) == jax.tree.structure(whole)
    before, after = (load(path, raw=True) for path in (folder / layout, copy))
    assert jax.tree.map(as_bytes, after) == jax.tree.map(as_bytes, before)


def check_that_each_holds_its_share(folder, mesh):
    size, counts, read = 4096 * 2048 * 4, [], files.Stored._elements
    files.Stored._elements = lambda x, first, count: counts.append(count) or read(x, first, count)
    for spec in (jax.P(("processes", "devices")), jax.P(None, "processes")):
        tracemalloc.start()
        load(folder / "large", sharding=lambda *_, spec=spec: NamedSharding(mesh, spec))
        assert tracemalloc.get_traced_memory()[1] < 0.8 * size
        tracemalloc.stop()
        assert spec[0] is None or 4 * sum(counts) == size // 2


def check_failures(folder, mesh):
    by_rows = NamedSharding(mesh, jax.P("processes"))
    tensors = load(folder / CT, sharding=lambda name, shape: by_rows)
    with pytest.raises(OSError, match="make the folder"):
        save(folder / "absent" / "file", tensors)
    names = sorted(tensors, reverse=jax.process_index() == 1)
    with pytest.raises(ValueError, match="passed different tensors"):
        save(folder / "mixed", {name: tensors[name] for name in names})
    with pytest.raises(ValueError, match=r"Cannot put w, of shape"):
        load(
            folder / "large", sharding=lambda *_: NamedSharding(mesh, jax.P(None, None, "devices"))
        )
    # A replicated array needs no other process, so one may save it alone.
    replicated = load(folder / CT, sharding=lambda name, shape: NamedSharding(mesh, jax.P()))
    if jax.process_index() == 1:
        save(folder / "alone", replicated)
    elsewhere = load(folder / CT, sharding=lambda name, shape: jax.devices()[0])
    assert len(elsewhere["nv.weight"].data.addressable_shards) == (jax.process_index() == 0)


def main(address, folder, index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    names, kinds = ("processes", "devices"), jax.sharding.AxisType
    devices = np.reshape(jax.devices(), (2, 2))
    mesh = jax.sharding.Mesh(devices, names, axis_types=(kinds.Auto,) * 2)
    explicit = jax.sharding.Mesh(devices, names, axis_types=(kinds.Explicit,) * 2)
    check_round_trip(Path(folder), "jaxcast", mesh, ("processes", None))
    with jax.set_mesh(explicit):
        check_round_trip(Path(folder), "jaxcast", explicit, ("devices", "processes"))
    check_round_trip(Path(folder), CT, mesh, (None, names))
    check_failures(Path(folder), mesh)
    check_that_each_holds_its_share(Path(folder), mesh)


if __name__ == "__main__":
    main(*sys.argv[1:])
