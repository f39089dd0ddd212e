"""`audit`: running a function with a count of what each of its casts loses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxcast import _jax
from jaxcast._interp.arguments import Arguments
from jaxcast._interp.choosing import check_function
from jaxcast._interp.driver import Driver
from jaxcast._passes.audit.ledger import Ledger
from jaxcast._passes.audit.nonfinite import Finder
from jaxcast._passes.audit.report import Report

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def audit(fn: Callable[_Args, _Result]) -> Callable[_Args, tuple[_Result, Report]]:
    """Wraps `fn` to return its result, and a report on each cast in it that can lose something.

    JAX's own casts count, implicit ones too, inside `jit`, loops, branches, custom derivatives
    and gradients. If the result is not finite, `fn` runs a second time to find out why.

    Args:
        fn: A pure function. `audit` must be the outermost transformation.

    Returns:
        A function of the same arguments, which gives `fn`'s result and a `Report`.

    >>> def step(x):
    ...     return (x * 1e4).astype(jnp.float16).sum()
    >>> result, report = jaxcast.audit(step)(jnp.array([1.0, 7.0]))
    >>> worst = report[0]
    >>> print(result, worst.to_dtype, worst.stats.overflow, worst.amax, worst.rescale)
    inf float16 1 70000.0 0.5
    """
    check_function("audit", fn)

    @functools.wraps(fn, updated=())
    def audited(*args: _Args.args, **kwargs: _Args.kwargs) -> tuple[_Result, Report]:
        check_outermost("audit", (args, kwargs))
        arguments = Arguments(fn, args, kwargs)
        result, counted = Driver(Ledger).run(arguments)
        check_outermost("audit", counted)
        origin = None
        if not counted.result_is_finite:
            origin = Driver(Finder).run(arguments, counted.refs_before)[1].origin()
        return result, Report(counted.entries(), origin, counted.unseen.value)

    return audited


def check_outermost(call: str, values: Any) -> None:
    if _jax.is_traced(*jax.tree.leaves(values)):
        raise TypeError(
            f"{call} must be the outermost transformation: give it jax.jit(fn), and do not jit "
            "what it returns. To count inside a jitted step, use jaxcast.stats."
        )
