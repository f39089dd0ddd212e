"""One compiled program for all jaxprs that compute the same.

Each wrapper traces its function afresh, so that it never runs a stale trace. But `audit(step)(x)`
in a loop makes a new wrapper each time, and should not compile each time.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxcast import _compat
from jaxcast._jax import jaxprs

#: Parameters that are new objects in each trace, and that only a derivative would read.
_FOR_DERIVATIVES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"})


def compiled(jaxpr: Any) -> Callable[..., list[Any]]:
    """A jitted function of the jaxpr's inputs. It must not be differentiated."""
    bare, constants = _compat.parts_of(jaxpr)
    program = _Program(_fingerprint_of_code(bare), _compat.without_constants(bare))
    return functools.partial(_jitted(program), list(constants))


@dataclasses.dataclass(frozen=True)
class _Program:
    fingerprint: Hashable
    jaxpr: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=16)
def _jitted(program: _Program) -> Callable[..., list[Any]]:
    def jaxcast_program(constants: list[Any], *inputs: Any) -> list[Any]:
        return jaxprs.evaluate(program.jaxpr, constants, inputs)

    return jax.jit(jaxcast_program)


class _Identity:
    """Equal only to another of the same object, which it keeps from being freed and replaced."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _fingerprint_of_code(jaxpr: Any) -> Hashable:
    """All that a jaxpr says, but for the values of its constants and the names of its variables."""
    inputs = (*jaxpr.constvars, *jaxpr.invars)
    numbers = {var: i for i, var in enumerate(inputs)}

    def reading(var: Any) -> Hashable:
        return (var.aval, _fingerprint(var.val)) if isinstance(var, Literal) else numbers[var]

    lines = []
    for place, eqn in enumerate(jaxpr.eqns):
        params = (item for item in eqn.params.items() if item[0] not in _FOR_DERIVATIVES)
        details = _fingerprint([*params, eqn.ctx])
        lines.append((eqn.primitive, details, tuple(map(reading, eqn.invars))))
        numbers.update({var: (place, i) for i, var in enumerate(eqn.outvars)})
    types = tuple(var.aval for var in inputs)
    return len(jaxpr.constvars), types, tuple(lines), tuple(map(reading, jaxpr.outvars))


def _fingerprint(value: Any) -> tuple[Any, ...] | _Identity:
    if jaxprs.is_jaxpr(value):
        bare, constants = _compat.parts_of(value)
        return _fingerprint_of_code(bare), _fingerprint(constants)
    if isinstance(value, tuple | list):
        return type(value), *map(_fingerprint, value)
    if isinstance(value, float | complex | np.ndarray | np.generic):
        array = np.asarray(value)  # By its bytes, because 0.0 equals -0.0.
        return type(value), array.dtype, array.shape, array.tobytes()
    try:
        return type(value), hash(value), value
    except TypeError:
        return _Identity(value)
