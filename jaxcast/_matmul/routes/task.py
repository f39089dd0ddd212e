"""What a route is given: a product, its factors, and the hardware that it is compiled for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxcast import _jax
from jaxcast._jax.partitioner import can_call_back
from jaxcast._matmul.factors import Factor
from jaxcast._matmul.product import FactorAxes, Product
from jaxcast._xla import gpus


class Machine(NamedTuple):
    """What a program is compiled for."""

    platform: str  # "cpu", "cuda" or "other"
    is_partitioned: bool = False
    has_block_scaled_cores: bool = False
    ignores_float8_precision: bool = False
    reaches_shards: bool = False  # whether a route can have a function run on each device's shards

    @staticmethod
    def of(ctx: _jax.Context) -> Machine:
        facts = _jax.is_partitioned, gpus.has_block_scaled_cores, gpus.ignores_float8_precision
        return Machine(_jax.platform(ctx), *(fact(ctx) for fact in (*facts, can_call_back)))


class Task(NamedTuple):
    target: Machine
    product: Product
    first: Factor
    second: Any  # a `Factor`, or `Frozen`
    rest: Sequence[Array]  # the operation's further operands

    @property
    def axes(self) -> tuple[FactorAxes, ...]:
        """Those of the first factor, and of the second."""
        return tuple(map(self.product.axes, self.product.factors))

    @property
    def row_count(self) -> Any:
        """How many rows of the first factor meet each matrix of the second. It may be symbolic."""
        return math.prod(self.first.values.shape[axis] for axis in self.axes[0].kept)

    def dense_rows(self) -> Array:
        """The first factor, with any scale applied."""
        first, product = self.first, self.product
        if first.scale is None:
            return first.values
        is_cpu = self.target.platform == "cpu"
        return first.dense(product.sum_dtype if is_cpu else product.dtypes[product.factors[0]])
