"""The memory that `checkpoint.load` needs, on a model ten times the size of SmolLM2-135M."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from timing import table, values

import jaxcast
from jaxcast import checkpoint

#: Each shard has as many parameters as SmolLM2: its embedding, and 106 million in linear layers.
SHARDS, LAYERS = 10, 120
PLACES = ["the host", "one device", "four devices"]


def write_model(folder: Path) -> int:
    """Returns the size of a shard."""
    weight = jaxcast.quantize(values("bfloat16", 1536 * 576).reshape(1536, -1), "nvfp4")
    weight = jax.device_get(weight)
    embedding = values("bfloat16", 49152 * 576).reshape(-1, 576)
    places, weights = {}, {}
    for shard in range(SHARDS):
        tensors = {f"{shard}.{layer}.weight": weight for layer in range(LAYERS)}
        weights |= tensors
        file = folder / f"{shard}.safetensors"
        tensors[f"{shard}.table"] = embedding
        checkpoint.save(file, tensors, layout="compressed-tensors")
        places[f"{shard}.table"] = file.name
    config = {"quantization_config": checkpoint.quantization_config(weights)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return file.stat().st_size


def memory(field: str) -> int:
    """Linux counts in KiB. VmRSS is what the process holds now, and VmHWM the most that it has."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def measure(folder: str, place: str) -> tuple[int, int, float]:
    """The bytes of the result, the process's peak beyond them, and the seconds.

    A CPU device's memory is the process's too, so what the host holds is that peak.
    """
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    targets = None, jax.devices("cpu")[0], NamedSharding(mesh, PartitionSpec("rows"))
    target = targets[PLACES.index(place)]
    jax.device_put(np.zeros(4), target).block_until_ready()
    before, start = memory("VmRSS"), time.perf_counter()
    loaded = checkpoint.load(folder, sharding=lambda name, shape: target)
    seconds, peak = time.perf_counter() - start, memory("VmHWM")
    size = 0
    for x in jax.tree.leaves(loaded):
        # Devices pack 4-bit elements, where NumPy gives each a byte.
        bits = 8 * x.itemsize if target is None else jax.dtypes.itemsize_bits(x.dtype)
        size += x.size * bits // 8
    return size, peak - before - size, seconds


def loading_table() -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        shard = write_model(Path(folder))
        for place in PLACES:
            # Each load has a new process, so that the peak is its own.
            output = subprocess.check_output([sys.executable, __file__, folder, place])
            size, beyond, seconds = json.loads(output)
            figures = f"{size / 1e6:.0f} MB", f"{beyond / shard:.2f} shards", f"{seconds:.1f} s"
            rows.append([place, *figures])
    title = f"loading {SHARDS} shards of {shard / 1e6:.0f} MB in NVFP4, to"
    return table([title, "result", "peak beyond it", "time"], rows)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
