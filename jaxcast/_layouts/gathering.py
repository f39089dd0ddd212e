"""Bringing tensors to the host for `save`, from the devices of one process or of several."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from jaxcast._layouts.files import progress
from jaxcast._layouts.trees import is_prng_key

#: The other processes get this much of the writer's error.
_MESSAGE_BYTES = 1024


def write_from_host(
    tensors: Mapping[str, Any], write: Callable[[Iterator[tuple[str, Any]]], None]
) -> None:
    """Calls `write` with the names and the tensors, which come to the host one at a time.

    If a tensor is split among processes, all of them must make this call. Process 0 then writes,
    and the others wait for it and share its failure.
    """
    on_host = ((n, jax.tree.map(_on_host, x)) for n, x in progress(tensors.items(), "Saving"))
    if not any(map(_is_split_among_processes, jax.tree.leaves(list(tensors.values())))):
        return write(on_host)
    _check_agreement(tensors)
    failure = None
    if jax.process_index() == 0:
        try:
            write(on_host)
        except Exception as error:
            failure = error
    # Every process has to join every gather, even after a failure, or the others would hang.
    for _ in on_host:
        pass
    text = b"" if failure is None else f"{type(failure).__name__}: {failure}".encode()
    padded = np.frombuffer(text[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES), np.uint8)
    message = _from_each_process(padded)[0].tobytes().decode(errors="ignore").strip()
    if failure is not None:
        raise failure
    if message:
        raise OSError(f"Process 0 could not save the checkpoint. {message}")


def _is_split_among_processes(x: Any) -> bool:
    if not isinstance(x, jax.Array) or x.is_fully_addressable:
        return False
    return not x.is_fully_replicated or _process_count(x) < jax.process_count()


def _process_count(x: Any) -> int:
    return len({device.process_index for device in x.sharding.device_set})


def _check_agreement(tensors: Mapping[str, Any]) -> None:
    """Gathers pair up by their order, so another order would mix tensors of one shape."""
    split = []
    for name, value in tensors.items():
        for x in filter(_is_split_among_processes, jax.tree.leaves(value)):
            if _process_count(x) < jax.process_count():
                raise ValueError(
                    f"{name!r} lies on the devices of only some processes, and save gathers from "
                    "all. Move it to a mesh of all of them first, with jax.device_put."
                )
            split.append((name, x.shape, str(x.dtype)))
    checksums = _from_each_process(np.array([zlib.crc32(ascii(split).encode())], np.uint32))
    if (checksums != checksums[0]).any():
        raise ValueError(
            "The processes passed different tensors to save. Each must pass the same names, shapes "
            "and dtypes, in the same order."
        )


def _from_each_process(x: NDArray[Any]) -> NDArray[Any]:
    with jax.set_mesh(None):  # JAX's helper has a mesh of its own.
        return np.asarray(multihost_utils.process_allgather(x))


def _on_host(x: Any) -> Any:
    fetch: Any = _gathered if _is_split_among_processes(x) else np.asarray
    if is_prng_key(x):
        return jax.random.wrap_key_data(fetch(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    return fetch(x)


def _gathered(x: jax.Array) -> NDArray[Any]:
    """Gathers the bits. A collective may widen a narrow float, which changes a NaN's payload."""
    bits = np.dtype(f"uint{8 * x.dtype.itemsize}") if x.dtype.itemsize <= 2 else x.dtype
    with jax.set_mesh(None):
        shards = [
            jax.device_put(np.asarray(it.data).view(bits), it.device) for it in x.addressable_shards
        ]
        sharding = x.sharding.with_memory_kind(shards[0].sharding.memory_kind)
        split = jax.make_array_from_single_device_arrays(x.shape, sharding, shards)
        return np.asarray(multihost_utils.process_allgather(split, tiled=True)).view(x.dtype)
