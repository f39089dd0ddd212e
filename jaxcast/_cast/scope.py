"""The mark by which `harden`, `audit` and the other passes know jaxcast's own operations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

OWN_SCOPE = "jaxcast.own"


def own_code(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Traces `function` in a named scope, which its derivatives and batched forms keep too.

    No user's function may run inside it, or the passes would leave that alone as well.
    """

    @functools.wraps(function)
    def marked(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        with jax.named_scope(OWN_SCOPE):
            return function(*args, **kwargs)

    return marked
