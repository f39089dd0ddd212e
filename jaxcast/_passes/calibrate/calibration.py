"""The long work: running the model for each pass's statistics, and rounding the layers by them."""

from __future__ import annotations

import collections
import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from jaxcast._formats.scaled import element_of, scale_of
from jaxcast._interp.measuring import measured
from jaxcast._passes.calibrate import layers
from jaxcast._passes.calibrate.model import Model, taken_apart
from jaxcast._passes.calibrate.statistics import (
    Gathering,
    Share,
    Statistics,
    magnitude_bits,
    passes_within,
)
from jaxcast._passes.calibrate.survey import Target
from jaxcast._scaled.blocks import Shape
from jaxcast._scaled.quantized import Quantized

_Item = TypeVar("_Item")

#: The statistics may always take this many bytes, however small the model is.
LEAST_LIMIT = 256 * 2**20
#: The search may want a larger scale for the largest block. A power of two moves no value.
_HEADROOM = np.float32(2)


class Outcome(NamedTuple):
    quantized: Quantized
    #: If it was calibrated, these have an element for each matrix.
    amax: Any = None
    norms: layers.Norms | None = None


def _with_progress(items: Sequence[_Item], label: str, unit: str) -> Iterable[_Item]:
    """Shows a bar once the work has taken a second, on a terminal or in a notebook."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(items, label, unit=unit, delay=1, leave=False, disable=not is_watched)


def _job(target: Target) -> layers.Job:
    return layers.Job(target.axes.layer, target.format, target.axis)


@functools.partial(jax.jit, static_argnums=1)
def _amax_bits(leaf: Any, stack_rank: int) -> Any:
    return measured(lambda x: magnitude_bits(x).max(tuple(range(stack_rank, x.ndim))), leaf)


def _tensor_scales(model: Model, targets: Sequence[Target]) -> dict[Target, Any]:
    """One for each layer of each target whose format has them. It checks every target's values."""
    amaxes = {}
    for target in targets:
        bits = _amax_bits(model.arrays[target.leaf], len(target.axes.stack))
        amaxes[target] = np.asarray(bits).view(np.float32)
        if not np.isfinite(amaxes[target]).all():
            raise ValueError(f"The weight {target.path} holds NaN or infinity, as float32.")
    scales = {}
    for group in _fused([target for target in targets if target.format.tensor_scale]):
        rank = _common_rank([target.axes.stack for target in group])
        amax = np.max([amaxes[it].reshape(*it.axes.stack[:rank], -1).max(-1) for it in group], 0)
        for target in group:
            scale = amax / np.float32(scale_of(target.format).max * element_of(target.format).max)
            scale = np.where(scale == 0, np.float32(1), scale)
            stack = target.axes.stack
            scales[target] = np.repeat(scale, math.prod(stack[rank:])).reshape(stack)
    return scales


def _fused(targets: Sequence[Target]) -> list[list[Target]]:
    """The sets of targets that multiply the same inputs."""
    groups: list[tuple[frozenset[Any], list[Target]]] = []
    for target in targets:
        inputs, members = target.multiplies, [target]
        for group in [it for it in groups if it[0] & target.multiplies]:
            groups.remove(group)
            inputs, members = inputs | group[0], members + group[1]
        groups.append((inputs, members))
    return [members for _, members in groups]


def _common_rank(shapes: Sequence[Shape]) -> int:
    """How many leading axes they all agree on."""
    ranks = range(min(map(len, shapes)) + 1)
    return max(rank for rank in ranks if len({shape[:rank] for shape in shapes}) == 1)


def to_nearest(model: Model, targets: Sequence[Target]) -> dict[Target, Outcome]:
    tensor_scales, outcomes = _tensor_scales(model, targets), {}
    for target in _with_progress(targets, "Quantizing", "weight"):
        leaf, done = model.arrays[target.leaf], []
        for index in np.ndindex(target.axes.stack):
            scale = tensor_scales[target][index] if target in tensor_scales else None
            q = layers.nearest(_job(target), layers.layer_of(leaf, index), scale)
            done.append(jax.block_until_ready(layers.placed(q, leaf)))
        outcomes[target] = Outcome(layers.assembled(done, target.format, leaf))
    return outcomes


def calibrated(
    model: Model, leaves: Iterable[int], targets: Sequence[Target], batches: Sequence[Any]
) -> dict[Target, Outcome]:
    """`leaves` are all that the survey followed."""
    tensor_scales = {it: x * _HEADROOM for it, x in _tensor_scales(model, targets).items()}
    passes = passes_within(max(LEAST_LIMIT, _bytes_on_a_device(model)), targets)
    # Otherwise each call would copy them to the device again.
    arrays = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in model.arrays]
    done, outcomes = collections.defaultdict(list), {}
    for number, shares in enumerate(passes, 1):
        label = f", pass {number} of {len(passes)}" if len(passes) > 1 else ""
        watched = _with_progress(batches, "Running the model" + label, "batch")
        statistics = _gathered(model, Gathering(set(leaves), shares), shares, arrays, watched)
        for target, layer in _rounded(model, shares, statistics, tensor_scales, label):
            done[target].append(layer)
            if len(done[target]) == math.prod(target.axes.stack):
                outcomes[target] = _of_whole_leaf(model, target, done.pop(target))
        del statistics  # The next pass needs the room.
    return outcomes


def _bytes_on_a_device(model: Model) -> int:
    """Of `params`. Each device holds all of the statistics, but may hold only some weights."""
    arrays = jax.tree.leaves([model.arrays[leaf] for leaf in model.paths])
    shards = (x.addressable_data(0) if isinstance(x, jax.Array) else x for x in arrays)
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in shards)


def _gathered(
    model: Model, rule: Gathering, shares: list[Share], arrays: list[Any], batches: Iterable[Any]
) -> list[Statistics]:
    statistics, steps = None, {}
    for number, batch in enumerate(batches):
        key, layout, inputs = taken_apart(batch)
        everywhere = _everywhere([arrays, inputs])
        statistics = statistics or [share.zeros(everywhere) for share in shares]
        if key not in steps:
            step = functools.partial(model.under, rule, layout)
            steps[key] = jax.jit(step, donate_argnums=2, out_shardings=everywhere)
        statistics = steps[key](arrays, inputs, statistics)
        amax_bits = jax.device_get([it.amax_bits for it in statistics])
        for share, bits in zip(shares, amax_bits, strict=True):
            if not np.isfinite(bits.view(np.float32)).all():
                raise ValueError(
                    f"The input of {' and '.join(it.path for it in share.targets)} holds NaN or "
                    f"infinity on batch {number}. jaxcast.audit(fn)(params, batch) finds the cause."
                )
    assert statistics is not None
    return statistics


def _everywhere(arrays: Any) -> jax.NamedSharding | None:
    """The sharding that replicates over the mesh of these arrays, if they have one."""
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(arrays))
    meshes = (it.mesh for it in shardings if isinstance(it, jax.NamedSharding))
    return next((jax.NamedSharding(mesh, jax.P()) for mesh in meshes), None)


def _rounded(
    model: Model,
    shares: list[Share],
    statistics: list[Statistics],
    tensor_scales: Mapping[Target, Any],
    label: str,
) -> Iterator[tuple[Target, Outcome]]:
    """Each layer of this pass, in order."""
    work = [(*pair, n) for pair in zip(shares, statistics, strict=True) for n in pair[0].layers]
    for share, its, number in _with_progress(work, "Rounding" + label, "layer"):
        axes, has_other_uses = share.targets[0].axes, share.targets[0].has_other_uses
        count = axes.layer.matrix_count
        first = number * count - share.matrices.start
        gram, factors = layers.factorized(its, first, count, has_other_uses)
        amax = np.asarray(its.amax_bits)[first : first + count].view(np.float32)
        index = tuple(map(int, np.unravel_index(number, axes.stack)))
        for target in share.targets:
            leaf = model.arrays[target.leaf]
            scale = tensor_scales[target][index] if target in tensor_scales else None
            layer = layers.layer_of(leaf, index)
            q, norms = layers.calibrated(_job(target), layer, scale, gram, factors)
            yield target, Outcome(layers.placed(q, leaf), amax, jax.device_get(norms))


def _of_whole_leaf(model: Model, target: Target, done: list[Outcome]) -> Outcome:
    q = layers.assembled([it.quantized for it in done], target.format, model.arrays[target.leaf])
    figures = ((it.amax, it.norms) for it in done)
    return Outcome(q, *jax.tree.map(lambda *parts: np.concatenate(parts), *figures))
