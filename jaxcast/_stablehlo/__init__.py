"""The portable backend: casts written in `jax.lax`, which lower to plain StableHLO.

`lanes` turns arrays into integers and back. In between, `general` calls `decode`, `round`
and `encode`, unless `paths` finds a faster way. `losses` says what a cast would lose, and
`scaling` is the arithmetic of block formats.
"""

from jaxcast._stablehlo.body import cast_array, is_within, round_array

__all__ = ["cast_array", "is_within", "round_array"]
