"""A call whose inside always has 64-bit types, whatever `jax_enable_x64` is around it.

Turning the flag on while a function is traced is not enough, because JAX differentiates, batches
and lowers it later. So the function is the parameter of a primitive, and each rule of that
primitive turns the flag on, transforms the function, and binds the primitive again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from jaxcast import _compat, _jax
from jaxcast._cast.scope import own_code
from jaxcast._interp.sites import source_of
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body
from jaxcast._jaxprs.primitives import FLOAT64_CALL

_WITH_FLOAT64 = "cpu", "cuda", "rocm"


def traced_wide(function: Callable[..., list[Any]], operands: Sequence[Any]) -> Any:
    """The jaxpr of a function of these operands, with 64-bit types on."""
    types = list(map(jax.typeof, operands))
    with jax.enable_x64(True):
        return jax.make_jaxpr(function)(*types)


@own_code
def call_wide(jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs a jaxpr from `traced_wide`. It may have closed over tracers, and may use Refs."""
    bare, constants = _compat.parts_of(jaxpr)
    if not _jax.is_traced(*constants) and not any(map(_is_ref, (*constants, *operands))):
        return _call_p.bind(*operands, jaxpr=jaxpr)

    # A primitive sees only its operands, and one of ours cannot take a Ref. So it gets the Ref's
    # value, and gives back the new one.
    inputs, count = [*constants, *operands], len(constants)
    places = [i for i, x in enumerate(inputs) if i >= count or _jax.is_traced(x) or _is_ref(x)]
    refs = list(filter(_is_ref, inputs))

    def closed(*values: Any) -> list[Any]:
        pairs = zip(places, values, strict=True)
        own = _replaced(
            inputs, places, [jax.new_ref(x) if _is_ref(inputs[i]) else x for i, x in pairs]
        )
        results = jaxprs.evaluate(bare, own[:count], own[count:])
        return [*(ref[...] for ref in filter(_is_ref, own)), *results]

    values = [inputs[i][...] if _is_ref(inputs[i]) else inputs[i] for i in places]
    results = _call_p.bind(*values, jaxpr=traced_wide(closed, values))
    for ref, value in zip(refs, results, strict=False):
        ref[...] = value
    return results[len(refs) :]


def _is_ref(x: Any) -> bool:
    return isinstance(x, jax.Ref)


def _replaced(values: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    by_place = dict(zip(places, new, strict=True))
    return [by_place.get(i, value) for i, value in enumerate(values)]


def _called(function: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    return call_wide(traced_wide(function, operands), operands)


def _abstract_eval(*_: Any, jaxpr: Any) -> tuple[Any, Any]:
    return jaxpr.out_avals, jaxprs.effects_outside(jaxpr)


def _lower(ctx: _jax.Context, *operands: Any, jaxpr: Any) -> Any:
    for platform in ctx.platforms or ctx.module_context.platforms:
        if platform not in _WITH_FLOAT64:
            raise ValueError(
                f"in_float64 cannot run on {platform}, which has no float64. Run it on the CPU, "
                "with jax.default_device(jax.devices('cpu')[0])."
            )
    return _jax.lower_with_64_bit_types(jaxpr, ctx, *operands)


def _batch(axis_data: Any, operands: Any, axes: Any, *, jaxpr: Any) -> tuple[list[Any], list[Any]]:
    result_axes: list[int | None] = []

    def one_row(*values: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        """A result that is the same for every row must stay so, for `out_axes=None`."""
        results = dict(enumerate(jaxpr_as_fun(jaxpr)(*values)))
        result_axes[:] = [0 if _jax.is_batched(x) else None for x in results.values()]
        shared = {i: results.pop(i) for i, axis in enumerate(result_axes) if axis is None}
        return results, shared

    def all_rows(*values: Any) -> list[Any]:
        mapped = jax.vmap(
            one_row, tuple(axes), (0, None), axis_data.name, axis_data.size, axis_data.spmd_name
        )
        batched, shared = mapped(*values)
        return [(batched | shared)[i] for i in range(len(result_axes))]

    return _called(all_rows, operands), result_axes


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any) -> tuple[list[Any], list[Any]]:
    """The tangents come from a second call, which computes the function again.

    What the first call would keep for it is float64, and so cannot cross between the two.
    """
    _check_repeatable(jaxpr)
    varied = [i for i, it in enumerate(tangents) if not isinstance(it, _jax.Zero)]
    changing: list[int] = []

    def slopes(*values: Any) -> list[Any]:
        fixed, given = values[: len(primals)], values[len(primals) :]

        def function(*some: Any) -> list[Any]:
            results = jaxpr_as_fun(jaxpr)(*_replaced(fixed, varied, some))
            changing[:] = _places_with_a_tangent(results)
            return [results[i] for i in changing]

        return jax.jvp(function, tuple(fixed[i] for i in varied), given)[1]

    results = call_wide(jaxpr, primals)
    found = _called(slopes, [*primals, *(tangents[i] for i in varied)])
    zeros = [_jax.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return results, _replaced(zeros, changing, found)


def _places_with_a_tangent(values: list[Any]) -> list[int]:
    """Inside `jax.jvp`. A constant must stay one, or a loop that it bounds has no gradient."""
    places: list[int] = []

    def rule(primals: Any, tangents: Any) -> Any:
        places[:] = [i for i, it in enumerate(tangents) if not isinstance(it, SymbolicZero)]
        return (), ()

    probe = jax.custom_jvp(lambda *_: ())
    probe.defjvp(rule, symbolic_zeros=True)
    probe(*values)
    return [i for i in places if jax.dtypes.issubdtype(values[i].dtype, jax.numpy.inexact)]


def _check_repeatable(jaxpr: Any) -> None:
    for node in Body(jaxpr).walk() if jaxprs.has_side_effects(jaxpr) else ():
        if node.name == "io_callback":
            raise TypeError(
                "The derivative of in_float64 computes the function again, which would repeat the "
                f"io_callback at {source_of(node)}. Move that out of the function."
            )


def _transpose(cotangents: Any, *operands: Any, jaxpr: Any) -> list[Any]:
    is_known = [not _jax.is_undefined_primal(x) for x in operands]
    linear = [i for i, it in enumerate(is_known) if not it]
    known = [i for i, it in enumerate(is_known) if it]
    pulled = [i for i, it in enumerate(cotangents) if not isinstance(it, _jax.Zero)]
    if not pulled:
        return [None] * len(operands)

    def pull_back(*values: Any) -> list[Any]:
        inputs = _replaced(operands, known, values[: len(known)])

        def function(*some: Any) -> list[Any]:
            results = jaxpr_as_fun(jaxpr)(*_replaced(inputs, linear, some))
            return [results[i] for i in pulled]

        transposed = jax.linear_transpose(function, *(jaxpr.in_avals[i] for i in linear))
        return list(transposed(list(values[len(known) :])))

    values = [*itertools.compress(operands, is_known), *(cotangents[i] for i in pulled)]
    return _replaced([None] * len(operands), linear, _called(pull_back, values))


_call_p: Any = _jax.primitive(
    FLOAT64_CALL, _abstract_eval, _lower, batch=_batch, jvp=_jvp, transpose=_transpose
)
_call_p.multiple_results = True
_call_p.def_effectful_abstract_eval(_abstract_eval)
# JAX would expand the `hijax` operations inside without the flag. The lowering does it with.
_call_p.is_high = lambda *_, **__: False
