"""The parameters of a cast, checked and with their defaults filled in."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

from jaxcast._bits import randomness
from jaxcast._formats.formats import Float, Format, format_of
from jaxcast._formats.modes import Backend, Cast, Constant, Overflow, Rounding


class Encoding(NamedTuple):
    """How a primitive's operands stand for an input and its random bits."""

    #: The input's dtype, if it is given as 32-bit words. See `Operand`.
    words_of: np.dtype[Any] | None = None
    #: What the second operand is, if there is one. Under `vmap`, a key or a seed gains leading
    #: axes, which are also those of the input.
    noise: Literal["key", "seed", "random_bits"] | None = None

    def seed(self, noise: Array | None) -> randomness.Seed | None:
        if noise is None or self.noise == "random_bits":
            return None
        words = randomness.columns(noise)
        return randomness.Seed(*words) if self.noise == "seed" else randomness.encipher(words)

    def noise_arrays(self, noise: Array | None, shape: tuple[int, ...]) -> list[Array]:
        """Arrays of this shape that cost nothing to make, and decide each element's random bits."""
        if seed := self.seed(noise):
            return randomness.ingredients(seed, shape)
        return [] if noise is None else [noise]

    def bits_from(self, arrays: Sequence[Array]) -> Array | None:
        if self.noise in ("key", "seed"):
            return randomness.mix(randomness.Seed(*arrays[:2]), *arrays[2:])
        return arrays[0] if arrays else None


class Measure(NamedTuple):
    """What decides the losses of a cast. The result's dtype, policy and backend do not."""

    target: Format
    rounding: Rounding
    encoding: Encoding


@dataclasses.dataclass(frozen=True)
class Request:
    """The parameters of `astype_p`, as they show in a jaxpr."""

    #: The dtype of the result.
    dtype: np.dtype[Any]
    rounding: Rounding
    overflow: Overflow
    nan: Constant | None = None
    backend: Backend = "auto"
    #: A format that the values pass through on their way to `dtype`, as `round_to` asks.
    via: Format | None = None
    #: The fields of `Encoding`.
    words_of: np.dtype[Any] | None = None
    noise: Any = None
    #: What a `CastError` starts with, to name the leaf of a pytree.
    label: str | None = None

    @property
    def target(self) -> Format:
        """The format that the modes apply to."""
        return self.via or format_of(self.dtype)

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.words_of, self.noise)

    @property
    def measure(self) -> Measure:
        return Measure(self.target, self.rounding, self.encoding)

    @property
    def takes_nan(self) -> bool:
        """Whether a NaN input has somewhere to go."""
        return self.target.has_nan or self.nan is not None or self.via is not None

    def has_derivative(self, source: np.dtype[Any]) -> bool:
        """It is zero where either side is an integer or bool."""
        return all(isinstance(format_of(dtype), Float) for dtype in (source, self.dtype))

    def cast(self, source: np.dtype[Any]) -> Cast:
        return Cast.of(format_of(source), self.target, self.rounding, self.overflow, self.nan)

    def params(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}
