"""Building calls, loops, branches and `shard_map`s anew, around their rewritten bodies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxcast import _compat
from jaxcast._interp.rewriter.passes import Carried, as_array, as_arrays
from jaxcast._interp.rewriter.rewriter import Rewriter, Step
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node


def call(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    """Inlines a call, and keeps only its shardings."""
    operands = _constrained(operands, node.params.get("in_shardings"))
    results, state = rewriter.run(node.bodies[0], operands, state)
    return _constrained(results, node.params.get("out_shardings")), state


def _constrained(values: list[Any], shardings: Sequence[Any] | None) -> list[Any]:
    def constrained(value: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.NamedSharding):
            return value
        if isinstance(value, Carried):
            return value.sharded_as(sharding)
        return jaxprs.sharded_as(value, sharding)

    return list(map(constrained, values, shardings or [None] * len(values)))


def remat(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    prevent_cse = jaxprs.prevents_cse(node.eqn)
    if node.params.get("differentiated") and prevent_cse:
        # The barrier stops XLA from merging this with the forward pass.
        operands = _behind_a_barrier(operands)
    body = functools.partial(rewriter.run, node.bodies[0])
    if not rewriter.rule.is_differentiable:
        return body(operands, state)
    again = jax.checkpoint(body, prevent_cse=prevent_cse, policy=node.params["policy"])
    return again(operands, state)


def _behind_a_barrier(values: list[Any]) -> list[Any]:
    arrays = {i: x for i, x in enumerate(values) if not isinstance(x, jax.Ref)}
    arrays = lax.optimization_barrier(arrays)
    return [arrays.get(i, x) for i, x in enumerate(values)]


def composite(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    """The same marker, around the rewritten body."""
    body = functools.partial(rewriter.run, node.bodies[0])
    jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(operands, state)
    results = node.bind(jax.tree.leaves((operands, state)), **{_compat.COMPOSITE_BODY: jaxpr})
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Disagreement(Exception):
    """Stops the tracing of a loop, which is then traced again with more plain arrays."""


class _Agreement:
    """Makes the values at the two ends of a loop agree in structure.

    The rewriter remembers what was found, so a loop inside another disagrees only once.
    """

    def __init__(self, rewriter: Rewriter, node: Node) -> None:
        self._rewriter, self._node = rewriter, node
        self._plain = rewriter.plain_carries.setdefault(node, set())
        self._first: list[Any] | None = None

    def __call__(self, values: Sequence[Any], state: Any) -> Step:
        values = _plain_at(self._plain, values)
        rule, plain = self._rewriter.rule, self._plain
        values = [it if i in plain else rule.carry(it, self._node) for i, it in enumerate(values)]
        if self._first is None:
            self._first = list(map(_form, values))
        if differing := _differing([self._first, list(map(_form, values))]):
            self._plain |= differing
            raise _Disagreement
        return values, self._rewriter.on_this_mesh(state)

    def reached_in(self, trace: Callable[[], Any]) -> Any:
        while True:
            self._first = None
            try:
                return trace()
            except _Disagreement:
                continue


def _plain_at(places: set[int], values: Sequence[Any]) -> list[Any]:
    return [as_array(value) if i in places else value for i, value in enumerate(values)]


def _differing(forms: list[list[Any]]) -> set[int]:
    """The places at which these lists do not all agree."""
    columns = enumerate(zip(*forms, strict=True))
    return {i for i, (first, *rest) in columns if any(it != first for it in rest)}


def _form(value: Any) -> Any:
    if not isinstance(value, Carried):
        return None
    leaves, structure = jax.tree.flatten(value)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def scan(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    params, rule, agreed = node.params, rewriter.rule, _Agreement(rewriter, node)
    fixed_count, carry_count = _compat.scan_counts(params)
    end = fixed_count + carry_count
    fixed, start, stacks = operands[:fixed_count], operands[fixed_count:end], operands[end:]

    # A `Carried` stack stays whole, and finds its own row from the index.
    sliced = [None if isinstance(stack, Carried) else stack for stack in stacks]
    needs_index = rule.counts_iterations or any(stack is None for stack in sliced)
    indices = lax.iota(np.int32, params["length"]) if needs_index else None
    restacked: list[Carried | None] = []

    def step(loop: Step, inputs: Any) -> Any:
        (carry, state), (index, slices) = loop, inputs
        if rule.counts_iterations:
            state = rule.at_iteration(node, index, state)
        pairs = zip(stacks, slices, strict=True)
        rows = [stack.row(index) if row is None else row for stack, row in pairs]
        results, state = rewriter.run(node.bodies[0], [*fixed, *carry, *rows], state)
        outputs = results[carry_count:]
        restacked[:] = [
            it.restacked(stacks, index) if isinstance(it, Carried) else None for it in outputs
        ]
        outputs = [None if whole else it for it, whole in zip(outputs, restacked, strict=True)]
        return agreed(results[:carry_count], state), _leaving(outputs)

    def loop() -> Any:
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        # JAX would reuse its trace of a function that it has seen.
        fresh = rule.loop_step(node, functools.partial(step))
        return lax.scan(fresh, agreed(start, state), (indices, sliced), **options)

    (carry, state), stacked = agreed.reached_in(loop)
    return [*carry, *(whole or it for it, whole in zip(stacked, restacked, strict=True))], state


def _leaving(values: Sequence[Any]) -> list[Any]:
    return [value.leaving_body() if isinstance(value, Carried) else value for value in values]


def while_loop(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    (test, body), rule, agreed = node.bodies, rewriter.rule, _Agreement(rewriter, node)
    middle = node.params["cond_nconsts"]
    end = middle + node.params["body_nconsts"]

    def tested(carry: list[Any], state: Any) -> Any:
        """The test is part of the step, so that it can change the state."""
        (goes_on,), state = rewriter.run(test, [*operands[:middle], *carry], state)
        return as_array(goes_on), agreed(carry, state)

    def step(loop: Any) -> Any:
        goes_on, (carry, state) = loop
        if rule.counts_iterations:
            state = rule.at_iteration(node, None, state)
        results, state = rewriter.run(body, [*operands[middle:end], *carry], state)
        if goes_on.ndim:  # Under vmap, each row stops in its own time.
            keep = functools.partial(_where_going_on, goes_on)
            results = list(map(keep, as_arrays(results), as_arrays(carry)))
        return tested(results, state)

    def loop() -> Any:
        start = tested(operands[end:], state)
        return lax.while_loop(lambda loop: loop[0].any(), functools.partial(step), start)

    return agreed.reached_in(loop)[1]


def _where_going_on(goes_on: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim)), new, old)


def cond(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    index, *inputs = operands

    def arm(body: Body) -> Step:
        results, following = rewriter.run(body, inputs, state)
        return [rewriter.rule.carry(it, node) for it in results], rewriter.on_this_mesh(following)

    # Each arm is rewritten once, before it is known which of its results must be plain arrays.
    traced = [_traced_once(functools.partial(arm, body)) for body in node.bodies]
    plain = _differing([list(map(_form, results)) for _, (results, _) in traced])

    def agreeing(replay: Callable[[], Step]) -> Step:
        results, following = replay()
        return _plain_at(plain, results), following

    arms = [functools.partial(agreeing, replay) for replay, _ in traced]
    if platforms := node.params.get("branches_platforms"):
        pairs = zip(platforms, arms, strict=True)
        by_name = {name: arm for names, arm in pairs for name in names or ["default"]}
        return lax.platform_dependent(**by_name)
    return lax.switch(as_array(index), arms)


def _traced_once(function: Callable[[], Any]) -> tuple[Callable[[], Any], Any]:
    """A function that replays this one's equations, and the shapes of its result."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()

    def replay() -> Any:
        results = jaxprs.evaluate(*_compat.parts_of(jaxpr), [])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return replay, shapes


def shard_map(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    params, rule, mesh = node.params, rewriter.rule, node.params["mesh"]
    axes = tuple(name for name in mesh.axis_names if name in params["newly_manual_axes"])
    inputs, specs = [], []
    for operand, spec in zip(operands, params["in_specs"], strict=True):
        if isinstance(operand, Carried):
            operand, spec = operand.entering_shards(spec, mesh)
        inputs.append(operand)
        specs.append(spec)

    def on_each_shard(state: Any, *inputs: Any) -> Any:
        results, state = rewriter.run(node.bodies[0], inputs, rule.fork(state, axes))
        state = rewriter.on_this_mesh(state)
        return tuple(_leaving(results)), jax.tree.map(lambda x: x[None], state)

    results, shards = jax.shard_map(
        on_each_shard,
        mesh=mesh,
        in_specs=(jax.P(), *specs),
        out_specs=(tuple(params["out_specs"]), jax.P(axes)),
        axis_names=frozenset(axes),
        check_vma=params["check_vma"],
    )(state, *inputs)
    return list(results), rule.join(state, shards)
