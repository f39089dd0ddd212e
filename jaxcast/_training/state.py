"""Which leaves of an optimizer's state can be kept narrow, and how each is stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcast._cast.astype import astype
from jaxcast._cast.scope import own_code
from jaxcast._formats.formats import BFLOAT16, FLOAT32, FLOAT64, format_of
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._scaled.quantize import dequantize, quantize
from jaxcast._scaled.quantized import Quantized
from jaxcast._scaled.scales import fields
from jaxcast._training.blocks import per_element, unsaturated_scales
from jaxcast._trees.picking import is_float_array
from jaxcast._xla.scheduling import hidden_from_folding

#: Where `optax.inject_hyperparams` keeps its numbers. A parameter may have the name of one.
_HYPERPARAMETERS = jax.tree_util.GetAttrKey("hyperparams")


class StoredLeaf(NamedTuple):
    """A leaf of the state, as it is kept between steps."""

    elements: Any
    #: By the names that `Quantized` gives them. It is empty if the elements are the values.
    scales: dict[str, Array]


def has_scales(format: Any) -> bool:
    """Whether state in this format is scaled. Without bfloat16's range, it would underflow."""
    if format is None or isinstance(format, ScaledFormat):
        return format is not None
    return format_of(format).max < BFLOAT16.max


def _scaled_format(format: Any, x: Array) -> ScaledFormat:
    """The format of one leaf that has scales. A dtype gets those of the MX formats."""
    if isinstance(format, ScaledFormat):
        return format
    return ScaledFormat(format, 32 if x.ndim else None, scale="float8_e8m0fnu")


@own_code
def with_unit_scales_if_zero(leaf: StoredLeaf) -> StoredLeaf:
    """The same values. Elements that were saved without scales can be loaded over these."""
    is_zero = _is_zero(leaf.elements).all()
    scales = {name: jnp.where(is_zero, jnp.ones_like(it), it) for name, it in leaf.scales.items()}
    return leaf._replace(scales=scales)


@own_code
def at_least_float32(x: Any) -> Any:
    """Widens a narrow float array, and leaves anything else as it is."""
    is_narrow = is_float_array(x) and x.itemsize < 4
    return astype(x, np.float32) if is_narrow else x


def mirrored_parameters(state: Any, params: Any, format: Any) -> dict[int, int]:
    """The leaves that `format` can hold, and that have the path and shape of a parameter.

    Each key is a position among the state's leaves, and its value one among the parameters.
    """
    parameters = {
        (path, np.shape(leaf)): position
        for position, (path, leaf) in enumerate(jax.tree.leaves_with_path(params))
    }
    block = getattr(format, "block", None)
    least_rank = 0 if block is None else np.size(block)
    found = {}
    for position, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
        if not is_float_array(leaf) or leaf.ndim < least_rank or _HYPERPARAMETERS in path:
            continue
        for start in range(len(path) + 1):
            if (path[start:], leaf.shape) in parameters:
                found[position] = parameters[path[start:], leaf.shape]
                break
    return found


@own_code
def widened(leaf: StoredLeaf, format: Any) -> Any:
    """The values of a narrowed leaf."""
    if not leaf.scales:
        return at_least_float32(leaf.elements)
    format, scales = per_element(_scaled_format(format, leaf.elements), leaf.scales, leaf.elements)
    return dequantize(Quantized(leaf.elements, **scales, format=format, axis=-1, dtype=np.float32))


class Narrowing(NamedTuple):
    """How to store the state after one step. Leaves are known by their positions."""

    #: A float dtype, or a `ScaledFormat`.
    format: Any
    #: The leaves to narrow, each with the parameter that it belongs to.
    parameter_of: Mapping[int, int]
    #: The leaves in which a value that is not zero must not be stored as zero.
    kept_from_zero: Set[int]
    keys: Sequence[Any]

    @own_code
    def stored(self, position: int, x: Any) -> StoredLeaf:
        if position not in self.parameter_of:
            return StoredLeaf(x, {})
        return self.rounded(position, x, self.scales_for(hidden_from_folding(x)))

    @own_code
    def scales_for(self, x: Array) -> dict[str, Array]:
        """Scales under which no element of `x` saturates."""
        if not has_scales(self.format):
            return {}
        return unsaturated_scales(x, _scaled_format(self.format, x))

    @own_code
    def rounded(self, position: int, x: Array, scales: dict[str, Array]) -> StoredLeaf:
        """Rounds a leaf stochastically, under the scales that `scales_for` gave."""
        key, zero_point = self.keys[position], None
        if scales:
            format, spread = per_element(_scaled_format(self.format, x), scales, x)
            elements = quantize(x, format, rounding="stochastic", key=key, **spread).data
            zero_point = spread.get("zero_point")
        else:
            elements = astype(
                x, self.format, rounding="stochastic", overflow="saturate_keep_inf", key=key
            )
        if position not in self.kept_from_zero:
            return StoredLeaf(elements, scales)
        if zero_point is None:
            return StoredLeaf(_kept_from_zero(elements, x), scales)
        offset = astype(zero_point, np.int32)
        steps = _kept_from_zero(astype(elements, np.int32) - offset, x)
        return StoredLeaf(astype(steps + offset, elements.dtype, overflow="saturate"), scales)


def _kept_from_zero(elements: Array, x: Array) -> Array:
    """Gives the smallest magnitude to each element that is zero where `x` is not."""
    lost = _is_zero(elements) & ~_is_zero(x)
    format = format_of(elements.dtype)
    step = 2.0**format.step_exponent
    up, down = np.array(step, elements.dtype), np.array(max(-step, format.min), elements.dtype)
    return jnp.where(lost, jnp.where(jnp.signbit(x), down, up), elements)


def _is_zero(x: Array) -> Array:
    if not is_float_array(x):
        return x == 0
    # The bits show subnormals, which a comparison on the CPU would take for zero.
    return fields(x, FLOAT64 if x.dtype == np.float64 else FLOAT32).is_zero
