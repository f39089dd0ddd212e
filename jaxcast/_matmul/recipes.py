"""Recipes: the format that each of a layer's tensors takes. A named one is a row of `NAMED`."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxcast._formats.modes import check_name
from jaxcast._formats.parser import parse_format
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._scaled.request import checked_rule


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How `dot_general` rounds the operands of a layer's three products.

    Args:
        activations, weights, gradients: Any format of `round_to` or `fake_quantize`, or None to
            leave that tensor as it is.
        scale_rounding: The rule for the scales of all three.
        stochastic_gradients: Whether gradients round stochastically, under "up" scales.
        hadamard: Whether to mix both operands of the weights' gradient first, to spread outliers.

    Returns:
        A hashable recipe, for the `recipe` of `dot_general`, `simulate` and the other passes.

    >>> recipe = jaxcast.Recipe(None, "float4_e2m1fn", None)
    >>> x, w = jnp.ones((1, 2)), jnp.array([[0.6], [2.2]])
    >>> jaxcast.dot_general(x, w, (((1,), (0,)), ((), ())), recipe=recipe)
    Array([[2.5]], dtype=float32)
    """

    __module__ = "jaxcast"

    activations: Any
    weights: Any
    gradients: Any
    scale_rounding: Any = dataclasses.field(default=None, kw_only=True)
    stochastic_gradients: bool = dataclasses.field(default=False, kw_only=True)
    hadamard: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("activations", "weights", "gradients"):
            if getattr(self, name) is None:
                continue
            format = parse_format(getattr(self, name))
            object.__setattr__(self, name, format)
            if isinstance(format, ScaledFormat):
                checked_rule(format, self.scale_rounding)
        if not isinstance(self.stochastic_gradients, bool) or not isinstance(self.hadamard, bool):
            raise TypeError("A Recipe's stochastic_gradients and hadamard are True or False.")


def needs_key(recipe: Recipe) -> bool:
    return recipe.stochastic_gradients and recipe.gradients is not None


_E4M3 = "float8_e4m3fn"
NAMED = {
    "int8": Recipe(ScaledFormat("int8", -1), ScaledFormat("int8", -1), None),
    "fp8": Recipe(ScaledFormat(_E4M3), ScaledFormat(_E4M3), ScaledFormat("float8_e5m2")),
    "fp8_blockwise": Recipe(*(ScaledFormat(_E4M3, block) for block in (128, (128, 128), 128))),
    "mxfp8": Recipe("mxfp8_e4m3", "mxfp8_e4m3", "mxfp8_e4m3", scale_rounding="up"),
    "nvfp4": Recipe(
        "nvfp4",
        ScaledFormat("float4_e2m1fn", (16, 16), scale=_E4M3, tensor_scale=True),
        "nvfp4",
        stochastic_gradients=True,
        hadamard=True,
    ),
}


def recipe_of(recipe: Any) -> Recipe:
    """A recipe from its name or itself."""
    if isinstance(recipe, Recipe):
        return recipe
    check_name("recipe", recipe, NAMED)
    return NAMED[recipe]
