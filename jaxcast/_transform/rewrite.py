"""The one jaxpr rewriter: it traces a jaxpr again, and offers each equation to a `Pass`.

Control flow is rebuilt by JAX's public functions, so the result can be transformed like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxcast._compat import jaxprs
from jaxcast._transform.sites import Site


class Value(NamedTuple):
    array: Any
    #: What the pass knows of it while tracing.
    tag: Any = None


class Pass:
    """What to change. A pass may also carry a `state` of arrays through the program, in order."""

    #: Whether to rewrite the rules of custom derivatives, and not only their functions.
    rewrites_rules = False

    def wants(self, eqn: JaxprEqn) -> bool:
        """Whether it might change this equation. Bodies with no such equation are left alone."""
        raise NotImplementedError

    def rewrite(self, site: Site, inputs: list[Value], state: Any) -> tuple[list[Any], Any]:
        """The results of an equation that it `wants`, and the next state."""
        raise NotImplementedError

    def cannot_enter(self, site: Site, inside: list[Site]) -> None:
        """Hears of the equations that it wants, in a body that must stay as it is."""
        raise NotImplementedError

    def skips(self, site: Site) -> bool:
        return False

    def tag(self, eqn: JaxprEqn, inputs: list[Value]) -> Any:
        """The tag of the results of an equation without a body."""
        return None

    def fork(self, state: Any, axes: tuple[Any, ...]) -> Any:
        """The state with which each shard of a `shard_map` over `axes` starts."""
        return state

    def join(self, state: Any, shards: Any) -> Any:
        """The state afterwards, given those of the shards along a leading axis."""
        return state


def bind(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Any]:
    """Runs an equation as it is."""
    primitive = eqn.primitive
    results = primitive.bind(*_arrays(inputs), **primitive.get_bind_params(eqn.params))
    return list(results) if primitive.multiple_results else [results]


def operand_types(eqn: JaxprEqn) -> list[Any]:
    return [var.aval for var in eqn.invars]


def as_array(value: Value, aval: Any) -> jax.Array:
    """A literal is held as a Python number, which has no dtype of its own."""
    return jnp.asarray(value.array, aval.dtype)


def _arrays(values: Sequence[Value]) -> list[Any]:
    return [value.array for value in values]


def _untagged(arrays: Sequence[Any]) -> list[Value]:
    return [Value(array) for array in arrays]


def _retagged(arrays: Sequence[Any], like: Sequence[Value]) -> list[Value]:
    return [Value(array, old.tag) for array, old in zip(arrays, like, strict=True)]


_Step = tuple[list[Value], Any]  # the results, and the state


class Rewriter:
    def __init__(self, rule: Pass) -> None:
        self.rule = rule
        self._wanted: dict[Any, int] = {}

    def count(self, jaxpr: Any) -> int:
        """How many equations the pass wants, at any depth."""
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        if jaxpr not in self._wanted:
            own = sum(map(self.rule.wants, jaxpr.eqns))
            bodies = (body for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params))
            self._wanted[jaxpr] = own + sum(map(self.count, bodies))
        return self._wanted[jaxpr]

    def run(self, jaxpr: Any, outer: Site | None, inputs: Sequence[Value], state: Any) -> _Step:
        """Traces a jaxpr, open or closed, that lies within the equation at `outer`."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.constvars, _untagged(consts), strict=True))
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Value:
            return Value(var.val) if isinstance(var, Literal) else known[var]

        for eqn in jaxpr.eqns:
            site = Site(eqn, outer)
            with site.as_current():
                results, state = self._step(site, list(map(read, eqn.invars)), state)
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars)), state

    def _step(self, site: Site, inputs: list[Value], state: Any) -> _Step:
        eqn, rule = site.eqn, self.rule
        bodies, enter = list(jaxprs_in_params(eqn.params)), _BODIES.get(eqn.primitive.name)
        if bodies and not rule.skips(site):
            is_wanted = any(map(self.count, bodies))
            has_rules = rule.rewrites_rules and enter in (_custom_jvp, _custom_vjp)
            if enter and (is_wanted or has_rules or any(value.tag for value in inputs)):
                return enter(self, site, inputs, state)
            if is_wanted:
                rule.cannot_enter(site, list(self._wanted_within(site)))
        if rule.wants(eqn) and not rule.skips(site):
            results, state = rule.rewrite(site, inputs, state)
        else:
            results = bind(eqn, inputs)
        tag = rule.tag(eqn, inputs)
        return [Value(result, tag) for result in results], state

    def _wanted_within(self, outer: Site) -> Iterator[Site]:
        for body in jaxprs_in_params(outer.eqn.params):
            for site in (Site(eqn, outer) for eqn in body.eqns):
                if self.rule.wants(site.eqn):
                    yield site
                yield from self._wanted_within(site)

    def function(self, jaxpr: Any, site: Site, like: Sequence[Value]) -> Any:
        """A body as a function of the state and arrays. Tracing it leaves its results' `tags`."""

        def body(state: Any, *arrays: Any) -> tuple[list[Any], Any]:
            results, state = self.run(jaxpr, site, _retagged(arrays, like), state)
            body.tags = [result.tag for result in results]  # type: ignore[attr-defined]
            return [jnp.asarray(x) if np.isscalar(x) else x for x in _arrays(results)], state

        return body

    def rule_of(self, site: Site, function: Any, *arguments: Any) -> Any:
        """Calls the rule of a custom derivative, rewritten if the pass asks for that."""
        if not self.rule.rewrites_rules:
            return function(*arguments)
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results, _ = self.run(jaxpr, site, _untagged(jax.tree.leaves(arguments)), ())
        return jax.tree.unflatten(jax.tree.structure(shapes), _arrays(results))


def _with_tags(body: Any, results: Sequence[Any], state: Any) -> _Step:
    return list(map(Value, results, body.tags)), state


def _call(rewriter: Rewriter, site: Site, inputs: list[Value], state: Any) -> _Step:
    """Inlines a call, but for its shardings."""

    def constrained(values: list[Value], name: str) -> list[Value]:
        shardings = site.eqn.params.get(name) or [None] * len(values)
        return [
            value._replace(array=jaxprs.sharded_as(value.array, sharding))
            for value, sharding in zip(values, shardings, strict=True)
        ]

    body = site.eqn.params.get("jaxpr") or site.eqn.params["call_jaxpr"]
    results, state = rewriter.run(body, site, constrained(inputs, "in_shardings"), state)
    return constrained(results, "out_shardings"), state


def _remat(rewriter: Rewriter, site: Site, inputs: list[Value], state: Any) -> _Step:
    params, arrays = site.eqn.params, _arrays(inputs)
    body, prevents = rewriter.function(params["jaxpr"], site, inputs), bool(params["prevent_cse"])
    if params["differentiated"] and prevents:  # which is how JAX has it computed again
        arrays = lax.optimization_barrier(arrays)
    again = jax.checkpoint(body, prevent_cse=prevents, policy=params["policy"])
    return _with_tags(body, *again(state, *arrays))


def _scan(rewriter: Rewriter, site: Site, inputs: list[Value], state: Any) -> _Step:
    params = site.eqn.params
    fixed, carried = jaxprs.scan_counts(params)
    end, jaxpr = fixed + carried, params["jaxpr"]
    consts, start, xs = inputs[:fixed], _untagged(_arrays(inputs[fixed:end])), inputs[end:]
    body = rewriter.function(jaxpr, site, [*consts, *start, *xs])

    def step(carry: Any, row: Any) -> Any:
        results, state = body(carry[1], *_arrays(consts), *carry[0], *row)
        return (results[:carried], state), results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    (final, state), ys = lax.scan(step, (_arrays(start), state), _arrays(xs), **options)
    return _untagged([*final, *ys]), state


def _while(rewriter: Rewriter, site: Site, inputs: list[Value], state: Any) -> _Step:
    params = site.eqn.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def part(name: str, consts: list[Value], carry: list[Any], state: Any) -> Any:
        body = rewriter.function(params[name], site, [*consts, *_untagged(carry)])
        return body(state, *_arrays(consts), *carry)

    def tested(carry: list[Any], state: Any) -> Any:
        """The test is part of the body, so that it can change the state."""
        (goes_on,), state = part("cond_jaxpr", inputs[:middle], carry, state)
        return goes_on, carry, state

    def step(loop: Any) -> Any:
        goes_on, carry, state = loop
        results, state = part("body_jaxpr", inputs[middle:end], carry, state)
        if goes_on.ndim:  # under vmap, each row stops in its own time
            masks = (lax.broadcast_in_dim(goes_on, x.shape, range(goes_on.ndim)) for x in results)
            results = list(map(lax.select, masks, results, carry))
        return tested(results, state)

    _, final, state = lax.while_loop(
        lambda it: it[0].any(), step, tested(_arrays(inputs[end:]), state)
    )
    return _untagged(final), state


def _cond(rewriter: Rewriter, site: Site, inputs: list[Value], state: Any) -> _Step:
    params, (index, *operands) = site.eqn.params, inputs
    branches = [
        functools.partial(rewriter.function(jaxpr, site, operands), state, *_arrays(operands))
        for jaxpr in params["branches"]
    ]
    if platforms := params.get("branches_platforms"):
        pairs = zip(platforms, branches, strict=True)
        by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
        results, state = lax.platform_dependent(**by_name)
    else:
        results, state = lax.switch(index.array, branches)
    return _untagged(results), state


def _shard_map(rewriter: Rewriter, site: Site, inputs: list[Value], state: Any) -> _Step:
    params, rule = site.eqn.params, rewriter.rule
    axes = tuple(name for name in params["mesh"].axis_names if name in params["newly_manual_axes"])
    body = rewriter.function(params["jaxpr"], site, inputs)

    def local(state: Any, *arrays: Any) -> Any:
        results, state = body(rule.fork(state, axes), *arrays)
        return tuple(results), jax.tree.map(lambda x: x[None], state)

    results, shards = jax.shard_map(
        local,
        mesh=params["mesh"],
        in_specs=(jax.P(), *params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), jax.P(axes)),
        axis_names=frozenset(axes),
        check_vma=params["check_vma"],
    )(state, *_arrays(inputs))
    return _with_tags(body, results, rule.join(state, shards))


def _original(eqn: JaxprEqn, arrays: Sequence[Any], picked: Sequence[bool]) -> Any:
    """An equation as a function of the inputs that are picked, and those inputs."""

    def function(*varied: Any) -> list[Any]:
        supply = iter(varied)
        return bind(
            eqn, [Value(next(supply) if p else x) for x, p in zip(arrays, picked, strict=True)]
        )

    return function, [jnp.asarray(x) for x, p in zip(arrays, picked, strict=True) if p]


def _custom_jvp(rewriter: Rewriter, site: Site, inputs: list[Value], state: Any) -> _Step:
    body = rewriter.function(site.eqn.params["call_jaxpr"], site, inputs)
    function = jax.custom_jvp(lambda state, arrays: body(state, *arrays))

    def jvp(primals: Any, tangents: Any) -> Any:
        picked = [not isinstance(tangent, SymbolicZero) for tangent in tangents[1]]
        moving = [tangent for tangent, p in zip(tangents[1], picked, strict=True) if p]

        def differentiate(arrays: Any, slopes: Any) -> Any:
            original, varied = _original(site.eqn, arrays, picked)
            return jax.jvp(original, varied, slopes)

        results, slopes = rewriter.rule_of(site, differentiate, primals[1], moving)
        results, state = (results, ()) if rewriter.rule.rewrites_rules else function(*primals)
        still = jax.tree.map(jax.custom_derivatives.zero_from_primal, state)
        return (results, state), (slopes, still)

    function.defjvp(jvp, symbolic_zeros=True)
    return _with_tags(body, *function(state, _arrays(inputs)))


def _custom_vjp(rewriter: Rewriter, site: Site, inputs: list[Value], state: Any) -> _Step:
    body = rewriter.function(site.eqn.params["call_jaxpr"], site, inputs)
    function = jax.custom_vjp(lambda state, arrays: body(state, *arrays))
    picked = [
        i >= site.eqn.params["num_consts"] and jnp.issubdtype(x.dtype, jnp.inexact)
        for i, x in enumerate(operand_types(site.eqn))
    ]

    def pulled_back(arrays: Any, cotangents: Any) -> Any:
        original, varied = _original(site.eqn, arrays, picked)
        return jax.vjp(original, *varied)[1](cotangents)

    def backward(arrays: Any, cotangents: Any) -> Any:
        supply = iter(rewriter.rule_of(site, pulled_back, arrays, cotangents[0]))
        return None, [next(supply) if p else None for p in picked]

    function.defvjp(lambda state, arrays: (function(state, arrays), arrays), backward)
    return _with_tags(body, *function(state, _arrays(inputs)))


#: How to enter the bodies of each primitive.
_BODIES = {
    "jit": _call,
    "closed_call": _call,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}
