"""Runs a function on each shard of its operands, however the compiler has chosen to split them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._jax import partitioner

#: A label for each axis of an array. Axes with one label are split alike, if the shards divide
#: them. An axis whose label is None is never split.
Labels = tuple[Hashable, ...]
#: The mesh axes that split each axis of an array.
_Spec = tuple[tuple[str, ...], ...]


class Split(NamedTuple):
    """How the axes with one label are split."""

    mesh_axes: tuple[str, ...] = ()
    shards: int = 1

    def start(self, shard_length: int) -> Any:
        """Where this device's shard starts."""
        index = lax.axis_index(self.mesh_axes) if self.mesh_axes else np.int32(0)
        return index * np.int32(shard_length)


#: How each label is split.
Splits = dict[Hashable, Split]


@dataclasses.dataclass(frozen=True)
class ShardedSum:
    """Adds up a function's results on the shards, over the split labels that the result lacks.

    The first operand stays where it is, unless its shards are uneven. The others move to match.
    """

    #: Takes the `Splits`, and one device's shard of each operand.
    function: Callable[..., Array]
    #: Those of each operand, and then of the result.
    labels: tuple[Labels, ...]
    result: jax.ShapeDtypeStruct
    #: Text that differs whenever `function` does, and is the same in every process.
    identity: str

    def __call__(self, *operands: Array) -> Array:
        """Only for a lowering in which `partitioner.can_call_back`."""
        return _sum_p.bind(*operands, total=self)


def _lower(ctx: _jax.Context, *values: Any, total: ShardedSum) -> Any:
    types: list[Any] = [*ctx.avals_in, total.result]
    # The compiler carries shardings between axes that have one name, and so one length.
    numbers: dict[Hashable, int] = {}
    factors = [
        [
            f"f{numbers.setdefault(object() if label is None else (label, length), len(numbers))}"
            for label, length in zip(labels, type_.shape, strict=True)
        ]
        for labels, type_ in zip(total.labels, types, strict=True)
    ]
    return partitioner.lower_partitioned(
        ctx,
        *values,
        whole=functools.partial(total.function, _unsplit(total)),
        partition=functools.partial(_partition, total),
        factors=factors,
        identity=repr((total.identity, total.labels)),
    )


def _unsplit(total: ShardedSum) -> Splits:
    return {label: Split() for labels in total.labels for label in labels}


def _chosen(total: ShardedSum, mesh: Any, types: Sequence[Any], found: Sequence[Any]) -> Splits:
    """A label follows the first operand. Failing that, it follows the result or another operand."""
    splits, settled = _unsplit(total), set[Hashable]([None])
    for place in (0, -1, *range(1, len(types) - 1)):
        axes = zip(total.labels[place], types[place].shape, found[place] or (), strict=False)
        for label, length, names in axes:
            free = tuple(name for name in names if name not in _mesh_axes(splits.values()))
            shards = math.prod(mesh.shape[name] for name in free)
            if free and label not in settled and length % shards == 0:
                splits[label] = Split(free, shards)
                settled.add(label)
        settled.update(total.labels[0])  # Even to slice the first operand would copy it.
    return splits


def _mesh_axes(splits: Iterable[Split]) -> set[str]:
    return {name for split in splits for name in split.mesh_axes}


def _partition(total: ShardedSum, devices: Sequence[Any], types: Sequence[Any]) -> Any:
    mesh, found = _mesh_and_specs(devices, types)
    splits = _chosen(total, mesh, types, found)
    kept = _mesh_axes(splits[label] for label in total.labels[-1])
    summed = tuple(sorted(_mesh_axes(splits.values()) - kept))

    def sharding(labels: Labels, type_: Any, own: _Spec | None) -> Any:
        pairs = zip((splits[label] for label in labels), type_.shape, strict=True)
        spec = tuple(() if length % split.shards else split.mesh_axes for split, length in pairs)
        return type_.sharding if spec == own else _sharding(mesh, spec)

    def on_a_device(*shards: Array) -> Array:
        terms = total.function(splits, *shards)
        return lax.psum(terms, summed) if summed else terms

    return mesh, on_a_device, list(map(sharding, total.labels, types, found))


def _sharding(mesh: Any, spec: _Spec) -> jax.NamedSharding:
    return jax.NamedSharding(mesh, jax.P(*(names or None for names in spec)))


def _mesh_and_specs(devices: Sequence[Any], types: Sequence[Any]) -> tuple[Any, list[_Spec | None]]:
    """A mesh that describes as many of the shardings as any can, the earliest above all.

    The program's own mesh may be unknown, or be several, or have axes that a reshape has cut up.
    So every axis of this one has a prime length.
    """

    def described(shape: tuple[int, ...]) -> tuple[Any, list[_Spec | None]]:
        names = tuple(f"jaxcast_{axis}" for axis in range(len(shape)))
        mesh = jax.sharding.Mesh(np.array(devices).reshape(shape), names)
        return mesh, [_spec_on(mesh, type_) for type_ in types]

    candidates = map(described, _orders_of_primes(len(devices)))
    return max(candidates, key=lambda it: [spec is not None for spec in it[1]])


def _orders_of_primes(number: int) -> Iterator[tuple[int, ...]]:
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            yield from ((factor, *rest) for rest in _orders_of_primes(number // factor))


def _spec_on(mesh: Any, type_: Any) -> _Spec | None:
    """Reads off how far a step along each axis of the mesh moves a shard, and checks the answer."""
    probe = (mesh.size,) * type_.ndim  # a shape that every sharding divides
    places = type_.sharding.devices_indices_map(probe)
    steps = np.eye(len(mesh.axis_names), dtype=int)
    neighbours = [places[mesh.devices[tuple(step)]] for step in steps]

    def names(axis: int) -> tuple[str, ...]:
        strides = zip((it[axis].start or 0 for it in neighbours), mesh.axis_names, strict=True)
        return tuple(name for stride, name in sorted(strides, reverse=True) if stride)

    spec = tuple(map(names, range(type_.ndim)))
    if len(set().union(*spec)) < sum(map(len, spec)):
        return None
    return spec if _sharding(mesh, spec).devices_indices_map(probe) == places else None


def _batch(axis_data: Any, operands: Any, axes: Any, *, total: ShardedSum) -> tuple[Array, Any]:
    """The examples are one more label, which may be split too."""
    if all(axis is None for axis in axes):
        return total(*operands), None
    label, in_axes = f"example {total.result.ndim}", tuple(axes)

    def function(splits: Splits, *shards: Array) -> Array:
        return jax.vmap(functools.partial(total.function, splits), in_axes)(*shards)

    labels = tuple(
        own if axis is None else (*own[:axis], label, *own[axis:])
        for own, axis in zip(total.labels, (*in_axes, 0), strict=True)
    )
    result = jax.ShapeDtypeStruct((axis_data.size, *total.result.shape), total.result.dtype)
    return ShardedSum(function, labels, result, total.identity)(*operands), 0


_sum_p: Any = _jax.primitive(
    "jaxcast_sharded_sum",
    lambda *_, total: jax.core.ShapedArray(total.result.shape, total.result.dtype),
    _lower,
    sees_operands=True,
    batch=_batch,
)
