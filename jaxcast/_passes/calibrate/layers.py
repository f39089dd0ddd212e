"""Quantizing a leaf one layer at a time, and putting its layers together where the leaf was."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast._cast.astype import astype
from jaxcast._formats.formats import Integer
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import ScaledFormat, element_of
from jaxcast._interp.measuring import measured
from jaxcast._passes.calibrate import feedback
from jaxcast._passes.calibrate.axes import LeafAxes
from jaxcast._passes.calibrate.grids import Grid, Tiling, best_scales
from jaxcast._passes.calibrate.statistics import Statistics, distinct_rows
from jaxcast._scaled.quantize import quantize
from jaxcast._scaled.quantized import Quantized, blocks_in


class Job(NamedTuple):
    """What to make of one layer. Layers that have the same are compiled once."""

    axes: LeafAxes
    format: ScaledFormat
    axis: int


class Norms(NamedTuple):
    """Euclidean, for each matrix: of the change in its product's result, and of that result."""

    change: Any
    result: Any


def layer_of(leaf: Any, index: tuple[int, ...]) -> Any:
    """Whole, on each of the leaf's devices."""
    if isinstance(leaf, np.ndarray):
        return leaf[index]
    layer = _entry(leaf, index) if index else leaf
    return _moved(layer, leaf, lambda spec: jax.P())


@jax.jit
def _entry(x: Array, index: tuple[Array, ...]) -> Array:
    return measured(lambda x, index: x[index], x, index)


def _moved(x: Any, leaf: Any, spec_from: Any) -> Any:
    """Puts an array or a `Quantized` on the leaf's mesh, if it has one."""
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return x
    spec = spec_from(sharding.spec)
    place = sharding.update(spec=spec)
    return x.to_device(place) if isinstance(x, Quantized) else jax.device_put(x, place)


def _split_by_outputs(x: Array, axes: LeafAxes) -> Array:
    """Outputs are rounded apart from one another, so each device can take some."""
    mesh = jax.typeof(x).sharding.mesh
    longest = max(axes.outputs, key=axes.shape.__getitem__, default=None)
    if mesh.empty or longest is None or axes.shape[longest] % mesh.size:
        return x
    spec = jax.P(*[None] * longest, mesh.axis_names)
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))


def _with_elements(q: Quantized, format: ScaledFormat) -> Quantized:
    """The same values, in a format that differs only in holding its elements in another dtype."""
    element = str(format.element)
    zero_point = None if q.zero_point is None else astype(q.zero_point, element)
    data = astype(q.data, element)
    return dataclasses.replace(q, data=data, zero_point=zero_point, format=format)


def _in_bytes(format: ScaledFormat) -> ScaledFormat:
    """XLA moves elements of under a byte slowly, and crashes on gathering those of two bits."""
    element = element_of(format)
    if element.bits >= 8:
        return format
    wider = "int8" if isinstance(element, Integer) else "float8_e4m3fn"
    return dataclasses.replace(format, element=wider)


@functools.partial(jax.jit, static_argnums=0)
def nearest(job: Job, layer: Array, tensor_scale: Array | None) -> Quantized:
    def body(layer: Array, tensor_scale: Array | None) -> Quantized:
        q = quantize(layer, job.format, axis=job.axis, tensor_scale=tensor_scale)
        return _with_elements(q, _in_bytes(job.format))

    return measured(body, layer, tensor_scale)


@functools.partial(jax.jit, static_argnums=2)
def factorized(
    statistics: Statistics, first: Array, count: int, has_other_uses: Array
) -> tuple[Array, feedback.Factors]:
    """The Gram matrices of one layer, which start at `first`, and their factors."""

    def of_band(gram: Array, rows: Array) -> feedback.Factors:
        return feedback.factors_of(feedback.trusted(gram, rows, has_other_uses))

    def body(statistics: Statistics, first: Array) -> tuple[Array, feedback.Factors]:
        gram, _, seen = (lax.dynamic_slice_in_dim(x, first, count) for x in statistics)
        gram = jnp.where(jnp.tri(gram.shape[-1], dtype=bool), gram.mT, gram)
        rows = jnp.repeat(distinct_rows(seen), gram.shape[1])
        return gram, _for_each(of_band, gram.reshape(-1, *gram.shape[2:]), rows)

    return measured(body, statistics, first)


def _for_each(function: Any, *arrays: Any) -> Any:
    """Over the first axis. That nearly always has length 1, which needs no loop."""
    if len(jax.tree.leaves(arrays)[0]) > 1:
        return lax.map(lambda entries: function(*entries), arrays)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], arrays)))


@functools.partial(jax.jit, static_argnums=0)
def calibrated(
    job: Job, layer: Array, tensor_scale: Array | None, gram: Array, factors: feedback.Factors
) -> tuple[Quantized, Norms]:
    """`gram` and `factors` are from `factorized`."""
    return measured(functools.partial(_calibrated, job), layer, tensor_scale, gram, factors)


def _calibrated(
    job: Job, layer: Array, tensor_scale: Array | None, gram: Array, factors: feedback.Factors
) -> tuple[Quantized, Norms]:
    axes, format, axis = job
    count, bands, width, _ = gram.shape
    layer = _split_by_outputs(layer, axes)
    weights = astype(layer, np.float32)

    def banded(x: Array) -> Array:
        """[matrix × band, term, output]"""
        x = jnp.pad(axes.as_matrices(x), [(0, 0), (0, bands * width - axes.terms), (0, 0)])
        return x.reshape(count * bands, width, -1)

    def unbanded(x: Array) -> Array:
        return axes.from_matrices(x.reshape(count, bands * width, -1)[:, : axes.terms])

    usual = quantize(layer, format, axis=axis, tensor_scale=tensor_scale)
    tiling = Tiling(blocks_in(usual), axes.shape)
    costs = unbanded(jnp.broadcast_to(factors.costs[..., None], banded(weights).shape))
    parts = jax.tree.map(
        lambda x: astype(x, np.float32).ravel(), Grid(usual.scale, usual.zero_point)
    )
    parts = best_scales(format, tiling.tiled(weights), tiling.tiled(costs), parts, tensor_scale)

    grid = jax.tree.map(tiling.spread, parts)
    grid = grid if tensor_scale is None else grid._replace(step=grid.step * tensor_scale)
    sweep = functools.partial(feedback.fed_forward, lambda row, its: its.nearest(format, row))
    rounded = _for_each(sweep, banded(weights), jax.tree.map(banded, grid), factors)
    elements = grid.elements(format, unbanded(rounded))

    stored = _in_bytes(format)
    scale, zero_point = jax.tree.map(lambda x: x.reshape(usual.scale.shape), parts)
    q = Quantized(
        astype(elements, str(stored.element)),
        astype(scale, format.scale),
        usual.tensor_scale,
        zero_point=None if zero_point is None else astype(zero_point, str(stored.element)),
        format=stored,
        axis=axis,
        dtype=usual.dtype,
    )
    errors = astype(astype(grid.values(elements), usual.dtype), np.float32) - weights
    return q, Norms(*(_norms_of_products(banded(x), gram) for x in (errors, weights)))


def _norms_of_products(x: Array, gram: Array) -> Array:
    """Of each matrix times its inputs. They are scaled first, to keep within float32's range."""
    x, tiny = x.reshape(*gram.shape[:3], -1), np.finfo(np.float32).tiny
    of_x, of_gram = jnp.abs(x).max(initial=tiny), gram.max(initial=tiny)
    x = x / of_x
    squares = (jnp.matmul(gram / of_gram, x, precision="highest") * x).sum((1, 2, 3))
    return jnp.sqrt(jnp.maximum(squares, 0)) * jnp.sqrt(of_gram) * of_x


def placed(q: Quantized, leaf: Any) -> Quantized:
    """One layer, split among the devices as it is in the leaf."""
    return _moved(q, leaf, lambda spec: jax.P(*spec.partitions[leaf.ndim - q.ndim :]))


def assembled(layers: Sequence[Quantized], format: ScaledFormat, leaf: Any) -> Quantized:
    """The whole leaf, from the results of `nearest` or `calibrated`."""
    stack = leaf.shape[: leaf.ndim - layers[0].ndim]
    q = _stacked(layers, stack) if stack else layers[0]
    q = _moved(q, leaf, lambda spec: spec)
    return q if parse_scaled(q.format) == format else _narrowed(q, format)


@functools.partial(jax.jit, static_argnums=1)
def _stacked(layers: Sequence[Quantized], stack: tuple[int, ...]) -> Quantized:
    return jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*stack, *xs[0].shape), *layers)


_narrowed = jax.jit(_with_elements, static_argnums=1)
