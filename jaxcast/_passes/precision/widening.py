"""One program in float64, in which flags say at run time which of the user's lines round."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal

from jaxcast._cast.astype import astype
from jaxcast._cast.operands import Operand
from jaxcast._cast.round_to import round_to
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._interp.rewriter.program import rewrite
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._passes.precision.dtypes import (
    float_dtypes,
    is_float_dtype,
    on_each_part,
    wide_dtype,
    widened,
)
from jaxcast._passes.precision.emulate import Arithmetic, is_roundable
from jaxcast._passes.precision.survey import Role, Roles, scaling_function


class Flags(NamedTuple):
    """Two arrays, with a bool for each line."""

    rounds_results: Any
    rounds_operands: Any


class Widening(Pass):
    """Its state is the `Flags`. It must be traced and compiled with 64-bit types on.

    Args:
        lines: The place of each node's flags. A node that has none never rounds.
        emulated: The nodes that round to `arithmetic`, as well as to their own dtypes.
    """

    enters_own_calls = True
    is_differentiable = False

    def __init__(
        self,
        survey: Roles,
        lines: Mapping[Node, int] | None = None,
        arithmetic: Arithmetic | None = None,
        emulated: Collection[Node] = (),
    ) -> None:
        self._survey, self._lines = survey, lines or {}
        self._arithmetic, self._emulated = arithmetic, emulated
        #: Each result, by its `id` and its line, which need not round it again as an operand.
        self._rounded = weakref.WeakValueDictionary[tuple[int, int], Any]()

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        return set(self._survey.roles)

    def opens(self, node: Node) -> bool:
        """Even a call that computes nothing must now take float64."""
        return node in self._survey.entered

    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        """`extra` is the flags, and what to use for the constants."""
        flags, constants = extra
        return list(map(widened, constants)), list(map(widened, inputs)), flags

    def carry(self, value: Any, node: Node) -> Any:
        return widened(value)

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        role, line = self._survey.roles[node], self._lines.get(node)
        if role is Role.EFFECT:
            return [], state
        if role is Role.NARROW:
            return node.bind(_in_own_dtypes(node, operands)), state
        operands = list(map(_wide_operand, node.eqn.invars, operands))
        if line is None:
            return self._exact(node, operands), state

        is_on = lax.index_in_dim(state.rounds_results, line, keepdims=False)
        if role is not Role.CAST and role is not Role.CALL:
            operands = self._rounded_operands(node, operands, state, is_on)
        if role is Role.EXACT:
            return self._exact(node, operands), state
        if role is Role.CAST:
            (cast,), (exact,) = node.bind(operands), self._exact(node, operands)
            return [lax.select(is_on, widened(cast), exact)], state
        if role is Role.LIBRARY:
            narrow, wide = (functools.partial(it, node, operands) for it in (_narrow, self._exact))
            results = lax.cond(is_on, narrow, wide)
        else:
            results = self._exact(node, operands)
        if node.name == "addupdate":  # Its result is in the Ref.
            ref, aval = operands[0], node.operand_types[0]
            ref[...] = self._rounded_if(is_on, node, ref[...], aval)
        pairs = zip(results, node.result_types, strict=True)
        results = [self._rounded_if(is_on, node, x, aval) for x, aval in pairs]
        self._rounded.update({(id(x), line): x for x in results if isinstance(x, Array)})
        return results, state

    def _exact(self, node: Node, operands: list[Any]) -> list[Any]:
        role = self._survey.roles[node]
        if role is Role.CALL:
            survey, skipped = self._survey.calls[node]
            return _unrounded(survey, *operands[skipped:])
        if function := scaling_function(node):
            return jax.tree.leaves(function(*operands))
        if role is Role.CAST:
            x = Operand(operands[0], node.params.get("words_of")).value()
            return [astype(x, wide_dtype(node.result_types[0].dtype))]
        return node.bind(operands, **{name: _wide_param(it) for name, it in node.params.items()})

    def _rounded_operands(self, node: Node, operands: list[Any], flags: Flags, is_on: Array) -> Any:
        line, is_emulated = self._lines[node], node in self._emulated
        rounds = functools.cache(lambda: lax.index_in_dim(flags.rounds_operands, line, 0, False))
        results = []
        for x, var in zip(operands, node.eqn.invars, strict=True):
            fits = isinstance(var, Literal) or (id(x), line) in self._rounded
            if is_roundable(x) and (is_emulated or not fits):
                x = self._rounded_if(rounds(), node, x, var.aval)
            if is_emulated and self._arithmetic and self._arithmetic.is_tf32:
                # This is all that TF32 does, so it counts as the line's own rounding.
                x = lax.select(is_on, self._arithmetic.rounded(x), x) if is_roundable(x) else x
            results.append(x)
        return results

    def _rounded_if(self, flag: Array, node: Node, x: Any, aval: Any) -> Any:
        """`x` as the real program would hold it, where its type is `aval`."""
        if not is_roundable(x):
            return x
        x = widened(x)
        rounded = on_each_part(functools.partial(_rounded_to_dtype, aval.dtype), x)
        if node in self._emulated and self._arithmetic and not self._arithmetic.is_tf32:
            rounded = on_each_part(self._arithmetic.rounded, rounded)
            # Fused into one long chain, these roundings can take XLA's CPU compiler for ever.
            return lax.optimization_barrier(lax.select(flag, rounded, x))
        return lax.select(flag, rounded, x)


def _unrounded(survey: Roles, *inputs: Any) -> list[Any]:
    extra = None, survey.body.constants
    return list(map(widened, rewrite(Widening(survey), survey.body, list(inputs), extra)[0]))


def _wide_operand(var: Any, x: Any) -> Any:
    if isinstance(var, Literal) and (dtypes := float_dtypes([var.aval])):
        # NumPy spares the compiler a cast.
        return np.asarray(var.val, dtypes[0]).astype(wide_dtype(dtypes[0]))
    return widened(x)


def _wide_param(value: Any) -> Any:
    if is_float_dtype(value):
        return wide_dtype(value)
    if jaxprs.is_array_type(value) and float_dtypes([value]):
        return value.update(dtype=wide_dtype(value.dtype))
    if isinstance(value, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None
    if jaxprs.is_jaxpr(value):  # how a scatter or a reduction combines two elements
        survey = Roles(Body(value))
        types = [_wide_param(var.aval) for var in survey.body.jaxpr.invars]
        closed = jax.make_jaxpr(functools.partial(_unrounded, survey))(*types)
        return closed if isinstance(value, ClosedJaxpr) else closed.jaxpr
    return value


def _in_own_dtypes(node: Node, operands: Sequence[Any]) -> list[Any]:
    return [
        lax.convert_element_type(x, aval.dtype) if float_dtypes([aval]) else x
        for x, aval in zip(operands, node.operand_types, strict=True)
    ]


def _narrow(node: Node, operands: list[Any]) -> list[Any]:
    """No rounding of a result can stand for those inside a sum, so the real operation runs."""
    results = node.bind(_in_own_dtypes(node, operands))
    return [lax.convert_element_type(x, _wide_param(x.dtype)) for x in results]


def _rounded_to_dtype(dtype: np.dtype[Any], x: Array) -> Array:
    """`reduce_precision` compiles much faster, and flushes subnormals as a processor does."""
    if dtype.name in ("float64", "complex128"):
        return x
    if mantissa_bits := {"float32": 23, "complex64": 23, "bfloat16": 7}.get(dtype.name):
        return lax.reduce_precision(x, 8, mantissa_bits)
    return round_to(x, dtype, overflow="nonfinite")
