"""Moving each loaded tensor from the host to where the user wants it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxcast._layouts.scalars import is_scalar
from jaxcast._layouts.trees import is_prng_key
from jaxcast._layouts.unread import Unread
from jaxcast._scaled.quantized import Quantized, blocks_in


def placed(name: str, value: Any, sharding: Callable[[str, tuple[int, ...]], Any] | None) -> Any:
    """Reads what is still unread of a value, or this process's share of it."""
    place = None if sharding is None or is_scalar(value) else sharding(name, value.shape)
    if place is None:
        return _whole(value)
    if not isinstance(place, Sharding | jax.Device):
        raise TypeError(
            f"sharding gave {place!r} for {name}, not a Sharding, a device or None. "
            "A PartitionSpec needs its mesh: return NamedSharding(mesh, spec)."
        )
    if isinstance(place, jax.Device) and place.process_index != jax.process_index():
        place = NamedSharding(Mesh([place], "device"), jax.P())
    try:
        if isinstance(place, Sharding) and not place.is_fully_addressable:
            value = _share(value, place)
        elif isinstance(value, Quantized):
            value = _whole(value).to_device(place)
        else:
            value = jax.device_put(_in_a_dtype_of_jax(_whole(value)), place)
    except ValueError as error:
        raise ValueError(
            f"Cannot put {name}, of shape {value.shape}, on {place}: {error}"
        ) from None
    # A transfer holds on to its source, so without this wait the host could fill up with them.
    return jax.block_until_ready(value)


def _whole(value: Any) -> Any:
    return jax.tree.map(lambda x: x.read() if isinstance(x, Unread) else x, value)


def _share(value: Any, sharding: Sharding) -> Any:
    """`device_put` would need all of the value in every process, and would compare their copies."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > value.ndim:
        raise ValueError("its spec has more entries than it has axes.")
    if is_prng_key(value):
        data = _share_of_array(np.asarray(jax.random.key_data(value)), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    if not (isinstance(value, Quantized) and isinstance(sharding, NamedSharding)):
        return jax.tree.map(lambda x: _share_of_array(x, sharding), value)
    followed = blocks_in(value).spec_of_scales(value.shape, sharding.spec, sharding.mesh)

    def share_of_part(part: Any) -> jax.Array:
        spec = sharding.spec if part is value.data else jax.P(*followed[: part.ndim])
        return _share_of_array(part, sharding.update(spec=spec))

    return jax.tree.map(share_of_part, value)


def _share_of_array(x: Any, sharding: Sharding) -> jax.Array:
    @functools.cache  # Several devices may hold the same part.
    def read(bounds: tuple[tuple[int, int], ...]) -> Any:
        box = tuple(slice(start, stop) for start, stop in bounds)
        # A CPU device may share memory with NumPy, and a view would keep all of `x` alive.
        return _in_a_dtype_of_jax(x.read_box(box) if isinstance(x, Unread) else np.array(x[box]))

    def part(index: Any) -> Any:
        return read(tuple(it.indices(n)[:2] for it, n in zip(index, x.shape, strict=True)))

    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return jax.make_array_from_callback(x.shape, sharding, part, dtype)


def _in_a_dtype_of_jax(x: Any) -> Any:
    """Without x64, `device_put` would narrow a 64-bit array whether its values fit or not."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    if dtype == x.dtype:
        return x
    with np.errstate(all="ignore"):
        narrow = x.astype(dtype)
    if not np.array_equal(narrow, x, equal_nan=True):
        raise ValueError(
            f"JAX would store its {x.dtype} values as {dtype}, which changes them. Turn on "
            "jax_enable_x64, or return None for it to keep it on the host."
        )
    return narrow
