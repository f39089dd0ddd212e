"""Building custom derivatives anew, so that they keep their rules.

JAX traces a rule only when it differentiates. So the new rule differentiates the original equation,
which yields the old rule as a jaxpr, and rewrites that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxcast._interp.measuring import is_inexact_type
from jaxcast._interp.rewriter.passes import Carried, as_array, as_arrays
from jaxcast._interp.rewriter.rewriter import Rewriter, Step
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.flow import Dependence
from jaxcast._jaxprs.nodes import Body, Node


def _function(rewriter: Rewriter, node: Node) -> Callable[[list[Any], Any], Step]:
    def function(operands: list[Any], state: Any) -> Step:
        results, state = rewriter.run(node.bodies[0], operands, state)
        return as_arrays(results), rewriter.on_this_mesh(state)

    return function


def _original(node: Node, operands: Sequence[Any], places: Sequence[int]) -> Callable[..., Any]:
    """The equation, as a function of the operands at these places."""

    def original(*varied: Any) -> list[Any]:
        replaced = dict(zip(places, varied, strict=True))
        return node.bind([replaced.get(i, x) for i, x in enumerate(operands)])

    return original


def _run_rule(
    rewriter: Rewriter, node: Node, jaxpr: Any, values: list[Any], slopes: list[Any], state: Any
) -> Step:
    """Runs a rule's jaxpr, whose inputs are some values and then tangents or cotangents."""
    body, leaving = Body(jaxpr, node), []
    if not rewriter.rule.changes_derivatives:
        flow = Dependence()
        flow.through(body, [False] * len(values) + [True] * len(slopes))
        leaving = [inner for inner, marks in flow.operands.items() if any(marks)]
    rewriter.plan(body, node, leaving)
    results, state = rewriter.run(body, [*values, *slopes], state)
    return results, rewriter.on_this_mesh(state)


def custom_jvp(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    def rule(primals: Any, tangents: Any) -> Any:
        (operands, state), (slopes, _) = primals, tangents
        places = [i for i, it in enumerate(slopes) if not isinstance(it, SymbolicZero | Carried)]
        slopes = [slopes[i] for i in places]

        def differentiate(operands: list[Any], slopes: list[Any]) -> Any:
            return jax.jvp(_original(node, operands, places), [operands[i] for i in places], slopes)

        jaxpr = jax.make_jaxpr(differentiate)(node.operand_types, slopes)
        outputs, state = _run_rule(rewriter, node, jaxpr, operands, slopes, state)
        outputs, count = as_arrays(outputs), len(node.result_types)
        return (outputs[:count], state), (outputs[count:], _no_change(state))

    function = jax.custom_jvp(_function(rewriter, node))
    function.defjvp(rule, symbolic_zeros=True)
    return function(operands, state)


def _no_change(tree: Any) -> Any:
    return jax.tree.map(functools.partial(zero_from_primal, symbolic_zeros=True), tree)


def custom_vjp(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    def forward(operands: list[Any], state: Any, places: Iterable[int]) -> Any:
        places = [i for i in places if not isinstance(operands[i], Carried | jax.Ref)]
        rule = _ReverseRule(rewriter, node, places)
        results, residuals, state = rule.forward(operands, state)
        return (results, state), jax.tree_util.Partial(rule.backward, residuals)

    def at_the_perturbed(*wrapped: Any) -> Any:
        places = (i for i, it in enumerate(wrapped[0]) if getattr(it, "perturbed", False))
        operands, state = jax.custom_derivatives.custom_vjp_primal_tree_values(wrapped)
        return forward(operands, state, places)

    def at_every_float(operands: list[Any], state: Any) -> Any:
        arguments = range(jaxprs.closed_over_count(node.eqn), len(operands))
        types = node.operand_types
        return forward(operands, state, (i for i in arguments if is_inexact_type(types[i])))

    def backward(rule: Any, cotangents: Any) -> Any:
        return rule(cotangents[0]), None

    function = jax.custom_vjp(_function(rewriter, node))
    if any(isinstance(operand, jax.Ref) for operand in operands):
        # With symbolic zeros, JAX does not let a Ref be a residual.
        function.defvjp(at_every_float, backward)
    else:
        function.defvjp(at_the_perturbed, backward, symbolic_zeros=True)
    return function(operands, state)


class _ReverseRule:
    """The two halves of a `custom_vjp`, when it is differentiated at these places."""

    def __init__(self, rewriter: Rewriter, node: Node, places: list[int]) -> None:
        self.rewriter, self.node, self.places = rewriter, node, places

    def forward(self, operands: list[Any], state: Any) -> tuple[list[Any], list[Any], Any]:
        def linearize(*operands: Any) -> Any:
            original = _original(self.node, operands, self.places)
            results, pullback = jax.vjp(original, *(operands[i] for i in self.places))
            residuals, self.structure = jax.tree.flatten(pullback)
            self.types = list(map(jax.typeof, residuals))
            # A jaxpr cannot return a Ref, so note which operand it is.
            refs = {id(x): i for i, x in enumerate(operands) if isinstance(x, jax.Ref)}
            self.ref_places = [refs.get(id(x)) for x in residuals]
            return results, [x for x in residuals if id(x) not in refs]

        jaxpr = jax.make_jaxpr(linearize)(*self.node.operand_types)
        outputs, state = _run_rule(self.rewriter, self.node, jaxpr, operands, [], state)
        count = len(self.node.result_types)
        arrays = iter(outputs[count:])
        residuals = [next(arrays) if i is None else operands[i] for i in self.ref_places]
        return as_arrays(outputs[:count]), residuals, state

    def backward(self, residuals: list[Any], cotangents: list[Any]) -> list[Any]:
        def pull_back(residuals: list[Any], cotangents: list[Any]) -> Any:
            return jax.tree.unflatten(self.structure, residuals)(cotangents)

        cotangents = list(map(_as_zeros, cotangents))
        if self.rewriter.rule.changes_derivatives:
            jaxpr = jax.make_jaxpr(pull_back)(self.types, cotangents)
            gradients, _ = _run_rule(self.rewriter, self.node, jaxpr, residuals, cotangents, ())
        else:
            gradients = pull_back(as_arrays(residuals), cotangents)
        by_place = dict(zip(self.places, gradients, strict=True))
        return [as_array(by_place.get(i)) for i in range(len(self.node.operand_types))]


def _as_zeros(cotangent: Any) -> Any:
    return jaxprs.zeros_of(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent


def high_operation(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    """The values of the rewritten body, with whatever derivatives the original has."""
    still = jax.lax.stop_gradient(operands)
    results, state = rewriter.run(node.bodies[0], still, state)
    return _with_slopes_of(node.bind(as_arrays(operands)), as_arrays(results)), state


def unsealed(rewriter: Rewriter, node: Node, operands: list[Any], state: Any) -> Step:
    """Likewise for the main body of a sealed node, such as the solver of a linear solve."""
    assert node.main is not None
    body, places = node.main
    inputs = [operands[i] for i in places]
    if not rewriter.rule.is_differentiable:
        return rewriter.run(body, inputs, state)
    results, state = rewriter.run(body, jax.lax.stop_gradient(inputs), state)
    return _with_slopes_of(node.bind(as_arrays(operands)), as_arrays(results)), state


@jax.custom_jvp
def _with_slopes_of(original: list[Any], values: list[Any]) -> list[Any]:
    return values


_with_slopes_of.defjvp(lambda primals, tangents: (_with_slopes_of(*primals), tangents[0]))
