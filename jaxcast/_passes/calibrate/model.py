"""A model and its parameters, held still while they are run many times."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxcast._interp import models
from jaxcast._interp.arguments import Arguments, Skeleton
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._interp.rewriter.program import rewrite
from jaxcast._interp.values import MayChange, is_quantized
from jaxcast._scaled.quantize import dequantize


class Model:
    """`fn(params, batch)`. Each trace gets a copy of `params`, so nothing that `fn` does lasts.

    That is why this is no `Driver`, which brings state back, and computes the function's results.
    """

    def __init__(self, fn: Callable[..., Any], params: Any) -> None:
        self._fn = fn  # The skeleton holds it only weakly.
        arguments = Arguments(fn, (params,), {})
        self._skeleton = arguments.skeleton
        #: The arrays of `fn` and of `params`. A leaf is known by its place in this list.
        self.arrays: list[Any] = arguments.arrays
        #: The key path of each leaf of `params`, as text.
        self.paths: dict[int, str] = {}
        jax.eval_shape(self._note_paths, self.arrays)

    def _note_paths(self, arrays: list[Any]) -> None:
        arrays = list(map(_as_fn_sees_it, arrays))
        paths = models.weight_paths(None, [self.params_with(arrays)], (0,))
        self.paths = {leaf: paths[id(x)] for leaf, x in enumerate(arrays) if id(x) in paths}

    def params_with(self, arrays: list[Any]) -> Any:
        """A new `params` of these arrays. NNX variables that were shared still are."""
        (_, (params,), _), _, _ = self._skeleton.filled(arrays)
        return params

    def under(
        self, rule: Pass, skeleton: Skeleton, arrays: list[Any], batch: list[Any], state: Any
    ) -> Any:
        """What a pass finds on one batch, which is given as its skeleton and its arrays."""

        def forward(*inputs: Any) -> None:
            (fn, (params,), _), _, _ = self._skeleton.filled(list(inputs[: len(arrays)]))
            (_, (batch,), _), _, _ = skeleton.filled(list(inputs[len(arrays) :]))
            fn(params, batch)

        inputs = list(map(_as_fn_sees_it, (*arrays, *batch)))
        return rewrite(rule, jax.make_jaxpr(forward)(*inputs), inputs, state)[1]


def taken_apart(batch: Any) -> tuple[Hashable, Skeleton, list[Any]]:
    """What tells a batch from those that need another trace, its skeleton, and its arrays."""
    arguments = Arguments(None, (batch,), {})
    try:
        key = arguments.key()
    except MayChange:
        key = object()
    return key, arguments.skeleton, arguments.arrays


def _as_fn_sees_it(x: Any) -> Any:
    if isinstance(x, jax.Ref):
        return jax.new_ref(x[...])
    return dequantize(x) if is_quantized(x) else x
