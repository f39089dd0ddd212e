"""Rounding a matrix one row at a time, so that later rows make up for the errors of earlier ones.

The matrix is [term, output]. Its errors E change the product by the trace of Eᵀ H E, where H is the
Gram matrix of the inputs. The first sweep is GPTQ (Frantar et al., 2022). It is written with the
factors of H = U D Uᵀ, which give the same elements without an inverse.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

#: A sweep takes this many rows at a time. The errors of all the others reach them in one product.
STRIDE = 32
#: Sweeps after the first. Each rounds every row again, given the errors of all the others.
REFINEMENTS = 1

# What `trusted` adds to the diagonal, in units of its median: always, for each term per row of
# input, and where the weights are also used in some other way, which wants them near as they were.
_LEAST_DAMPING, _DAMPING_BY_ROWS, _DAMPING_OF_OTHER_USES = 0.003, 0.2, 1.0
#: Likewise, in units of the median pivot.
_DAMPING_OF_PIVOTS = 0.4

_matmul = functools.partial(jnp.matmul, precision="highest")


def trusted(gram: Array, rows: Array, has_other_uses: Array) -> Array:
    """What to expect of inputs yet to come, from the Gram matrix of this many distinct rows.

    Whatever chance could explain is shrunk away, as Ledoit and Wolf do. With very few rows that
    leaves the identity, under which the weights' own errors are least.
    """
    identity = jnp.eye(len(gram), dtype=np.float32)
    gram = gram / jnp.diag(gram).max()
    gram = jnp.where(jnp.isfinite(gram).all(), gram, identity)
    power = jnp.diag(gram)
    is_live, rows = power > 0, jnp.maximum(rows, 1)
    live = is_live.sum(dtype=np.float32)

    def median(x: Array) -> Array:
        return jnp.sort(jnp.where(is_live, x, np.inf))[is_live.sum() // 2]

    def beyond(by_chance: Array, found: Array) -> Array:
        """The share of a sum of squares to keep. What chance gives varies, hence the margins."""
        return jnp.where(by_chance < found, 1 - by_chance / found, 0)

    unit = jnp.where(is_live, lax.rsqrt(power), 0)
    correlations = gram * unit * unit[:, None] * (1 - identity)
    kept = beyond(1.25 * live * (live - 1) / rows, jnp.square(correlations).sum())
    # Never all of them, so that the factorization stays within float32's precision.
    correlations = jnp.minimum(kept, 0.999) * correlations + identity

    typical, mean_square = median(power), jnp.square(power).mean(where=is_live)
    kept = beyond(2 * 2 / (rows + 2) * mean_square, power.var(where=is_live))
    sizes = jnp.sqrt(kept * power + (1 - kept) * typical)
    damping = _LEAST_DAMPING + _DAMPING_BY_ROWS * jnp.minimum(live / rows, 10)
    damping += jnp.where(has_other_uses, _DAMPING_OF_OTHER_USES, 0)
    gram = correlations * sizes * sizes[:, None] + damping * typical * identity

    # New inputs differ most in the directions that these ones left quiet. A pivot is the power of
    # one term that the earlier terms do not explain, so it says how quiet those directions are.
    pivots = jnp.square(jnp.diag(_cholesky(gram)))
    return gram + _DAMPING_OF_PIVOTS * median(pivots) * identity


def _cholesky(gram: Array) -> Array:
    return lax.linalg.cholesky(gram, symmetrize_input=False)


class Factors(NamedTuple):
    #: The terms, by falling power.
    order: Array
    #: In that order, the share of each row's error that each other row should take on: in the first
    #: sweep, and in the later ones.
    first_shares: Array
    later_shares: Array
    #: For each term, what its squared rounding error costs once later rows have made up for it.
    costs: Array


def factors_of(gram: Array) -> Factors:
    order = jnp.argsort(-jnp.diag(gram))
    gram, identity = gram[order][:, order], jnp.eye(len(gram), dtype=np.float32)
    upper = _cholesky(gram[::-1, ::-1])[::-1, ::-1]
    roots = jnp.diag(upper)
    return Factors(
        order,
        first_shares=jnp.tril(upper.T / roots[:, None], -1),
        later_shares=gram / jnp.diag(gram)[:, None] * (1 - identity),
        costs=jnp.square(roots)[jnp.argsort(order)],
    )


def fed_forward(
    rounded: Callable[[Array, Any], Array],
    weights: Array,
    grids: Any,
    factors: Factors,
    refinements: int = REFINEMENTS,
) -> Array:
    """The rounded weights. `rounded` takes one row, and that row of each array in `grids`."""
    weights, grids = jax.tree.map(lambda x: x[factors.order], (weights, grids))

    def with_stride(sweep: Array, start: Array, errors: Array) -> Array:
        def part(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, STRIDE, allow_negative_indices=False)

        shares = jnp.where(sweep == 0, part(factors.first_shares), part(factors.later_shares))
        among = lax.dynamic_slice_in_dim(shares, start, STRIDE, 1, allow_negative_indices=False)
        # What these rows aim at, but for their errors among one another.
        aims = part(weights) + _matmul(shares, errors) - _matmul(among, part(errors))

        def with_row(own_errors: Array, row: Any) -> tuple[Array, None]:
            number, weight, aim, its_shares, grid = row
            error = weight - rounded(aim + _matmul(its_shares, own_errors), grid)
            return lax.dynamic_update_index_in_dim(own_errors, error, number, 0), None

        numbers = np.arange(STRIDE, dtype=np.uint32)
        rows = numbers, part(weights), aims, among, jax.tree.map(part, grids)
        own_errors, _ = lax.scan(with_row, part(errors), rows)
        return lax.dynamic_update_slice_in_dim(errors, own_errors, start, 0)

    strides = len(weights) // STRIDE

    def step(number: Array, errors: Array) -> Array:
        return with_stride(number // strides, number % strides * STRIDE, errors)

    errors = lax.fori_loop(0, (1 + refinements) * strides, step, jnp.zeros_like(weights))
    return (weights - errors)[jnp.argsort(factors.order)]
