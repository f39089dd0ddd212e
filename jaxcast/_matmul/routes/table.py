"""The one table that decides which way a product takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxcast._matmul.factors import Factor, Frozen
from jaxcast._matmul.routes import block_scaled, sums
from jaxcast._matmul.routes.frozen import (
    by_channel,
    in_sum,
    kernel,
    on_shards,
    ragged,
    widened,
    widened_by_kernel,
)
from jaxcast._matmul.routes.task import Task


class ProductRoute(NamedTuple):
    #: Gives the product, or else a simpler task, for which the table is read again.
    take: Callable[[Task], Array | Task]
    #: What the second factor must be.
    second: type
    platforms: tuple[str, ...]
    most_rows: int | None = None
    #: What else it needs: of the formats, above all.
    suits: Callable[[Task], bool] = lambda task: True

    def fits(self, task: Task) -> bool:
        if not isinstance(task.second, self.second) or task.target.platform not in self.platforms:
            return False
        rows, most = task.row_count, self.most_rows
        return (most is None or (isinstance(rows, int) and 0 < rows <= most)) and self.suits(task)


_CPU, _CUDA, _NOT_CPU, _ALL = ("cpu",), ("cuda",), ("cuda", "other"), ("cpu", "cuda", "other")
#: Up to this many rows, a product costs what it takes to read the weights, so those stay narrow.
#: On a GPU, that holds for several rows too.
_FEW, _SEVERAL, _ANY = 8, 16, None


def _with_the_table(route: Callable[..., Array]) -> Callable[[Task], Array]:
    """For a route that makes its product of other products."""
    return lambda task: route(task, computed)


#: A product takes the first route that fits it.
ROUTES = (
    ProductRoute(block_scaled.multiply, object, _CUDA, _ANY, block_scaled.suits),
    ProductRoute(kernel.multiply, Frozen, _CPU, _ANY, kernel.suits),
    ProductRoute(_with_the_table(on_shards.multiply), Frozen, _CPU, _ANY, on_shards.suits),
    ProductRoute(widened_by_kernel.as_a_factor, Frozen, _CPU, _ANY, widened_by_kernel.suits),
    ProductRoute(_with_the_table(ragged.by_row), Frozen, _CUDA, _SEVERAL, ragged.suits),
    ProductRoute(_with_the_table(ragged.by_group), Frozen, _ALL, _ANY, ragged.suits),
    ProductRoute(widened.as_a_factor, Frozen, _ALL, _ANY, lambda task: not task.product.is_dot),
    ProductRoute(by_channel.scales_before, Frozen, _NOT_CPU, _ANY, by_channel.suits_a_cotangent),
    ProductRoute(by_channel.scales_after, Frozen, _NOT_CPU, _ANY, by_channel.suits_narrow_rows),
    ProductRoute(in_sum.multiply, Frozen, _ALL, _FEW),
    ProductRoute(in_sum.multiply, Frozen, _CUDA, _SEVERAL, by_channel.would_be_stored_wide),
    ProductRoute(by_channel.scales_after, Frozen, _NOT_CPU, _ANY, by_channel.scales_can_wait),
    ProductRoute(widened.multiply, Frozen, _ALL),
    ProductRoute(sums.of_wide_floats, Factor, _CPU),
    ProductRoute(sums.of_int8, Factor, _NOT_CPU, _ANY, sums.suits_int8),
    ProductRoute(sums.of_float8, Factor, _NOT_CPU, _ANY, sums.suits_float8),
    ProductRoute(sums.of_a_common_dtype, Factor, _NOT_CPU),
)


def computed(task: Task) -> Array:
    """The task's product, in its own dtype."""
    result = next(route for route in ROUTES if route.fits(task)).take(task)
    return computed(result) if isinstance(result, Task) else result
