"""Which products are arithmetic and not layers, and so must keep their precision."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcast._jaxprs.graph import EVERY_OPERAND, NO_OPERAND, Graph, Value, makers_of, results_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import CASTS, ELEMENTWISE, moved_operands
from jaxcast._passes.weights import is_own_product, product_of

_FEWEST_TERMS = 8

_SUMS_OF_SHARDS = {"psum", "psum_invariant", "reduce_scatter"}
_ADDITIONS = {"add", "add_any", "sub"}
_PARTS = {"slice", "dynamic_slice", "split", "unstack", "gather"}
_ORDERINGS = {"sort", "top_k", "approx_top_k"}
_FACTORIZATIONS = {"cholesky", "lu", "qr", "geqrf", "geqp3", "svd", "eig", "eigh", "schur"}
_FACTORIZATIONS |= {"cholesky_update", "hessenberg", "tridiagonal"}
_SOLVES = {"triangular_solve", "tridiagonal_solve", "custom_linear_solve"}

#: Gives the nodes to which one reason applies, from a program and its products.
_Finder = Callable[[Graph, list[Node]], Iterable[Node]]


def arithmetic_in(body: Body) -> dict[Node, str]:
    """The products to leave as they are, at any depth. Each has the first reason that applies."""
    nodes = list(body.walk())
    found = dict.fromkeys(filter(is_own_product, nodes), "it is jaxcast's own")
    products = [node for node in nodes if not node.is_own and product_of(node)]
    if products:
        graph = Graph(body)
        for reason, find in _REASONS.items():
            chosen = set(find(graph, products))
            found |= {node: reason for node in products if node in chosen and node not in found}
    return found


def reaching(graph: Graph, is_target: Callable[[Node], bool]) -> set[Node]:
    """The nodes whose results reach a target, through elementwise operations and moves.

    That includes softmax, in which each element has such a path to its own result.
    """
    targets = (node for node in graph.makers if is_target(node))
    operands = (value for node in targets for value in graph.operands_of(node))
    return makers_of(graph.upstream(operands, _elementwise))


# The ways through a node that the searches take.


def _moved(node: Node) -> slice:
    if node.name in CASTS:
        return slice(1)
    return moved_operands(node.eqn) or NO_OPERAND


def _elementwise(node: Node) -> slice:
    is_elementwise = node.name in ELEMENTWISE or node.name in _SUMS_OF_SHARDS
    return EVERY_OPERAND if is_elementwise else _scaled(node)


def _scaled(node: Node) -> slice:
    """Moved, or multiplied by anything."""
    is_outer_product = node.name == "dot_general" and not product_of(node)
    if node.name in ("mul", "neg") or is_outer_product:
        return EVERY_OPERAND
    return slice(1) if node.name == "div" else _moved(node)


def _linear(node: Node) -> slice:
    is_sum = node.name in _ADDITIONS or node.name in _SUMS_OF_SHARDS
    return EVERY_OPERAND if is_sum else _scaled(node)


def same_array(node: Node) -> slice:
    """The same array but for its layout and dtype. Two parts of an array are not the same."""
    places = _moved(node)
    return places if len(node.eqn.invars) == 1 and node.name not in _PARTS else NO_OPERAND


# What a product is.


def asks_for_precision(node: Node) -> bool:
    precision = node.params["precision"]
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision is not lax.DotAlgorithmPreset.DEFAULT
    return lax.Precision.HIGHEST in (precision if isinstance(precision, tuple) else [precision])


def _terms(node: Node) -> Any:
    operation = product_of(node)
    assert operation is not None
    return operation.terms(*(aval.shape for aval in node.operand_types[:2]))


def _has_few_terms(node: Node) -> bool:
    terms = _terms(node)
    return isinstance(terms, int) and terms < _FEWEST_TERMS  # A symbolic length may be any.


def _is_a_filter(node: Node) -> bool:
    if node.name != "conv_general_dilated" or node.params["feature_group_count"] == 1:
        return False
    return bool(node.operand_types[1].shape[node.params["dimension_numbers"].rhs_spec[1]] == 1)


# What it takes.


def _lookups(graph: Graph, products: list[Node]) -> Iterable[Node]:
    for node in products:
        has_a_bool = any(aval.dtype == bool for aval in node.operand_types[:2])
        if has_a_bool or any(_is_a_mask(graph, it) for it in graph.operands.get(node, [])[:2]):
            yield node


def _is_a_mask(graph: Graph, operand: Iterable[Value]) -> bool:
    """Whether it holds only cast bools, or 0s and 1s that a bool or an index chose among."""

    def passage(node: Node) -> slice:
        if _casts_a_bool(node):
            return NO_OPERAND
        return EVERY_OPERAND if node.name == "mul" else _moved(node)

    is_chosen = False
    for value in graph.upstream(operand, passage):
        if value.maker is None:
            if not _is_the_number(graph.constants.get(value), 0, 1):
                return False
        elif _casts_a_bool(value.maker) or value.maker.name in ("select_n", "scatter"):
            is_chosen = True
        elif passage(value.maker) == NO_OPERAND:
            return False
    return is_chosen


def _casts_a_bool(node: Node) -> bool:
    return node.name in CASTS and node.operand_types[0].dtype == bool


def _is_the_number(constant: Any, *numbers: int) -> bool:
    is_known = isinstance(constant, int | float | np.generic | np.ndarray)
    return is_known and np.ndim(constant) == 0 and constant in numbers


# What it is added to.


def _distances(graph: Graph, products: list[Node]) -> Iterable[Node]:
    """The products in ‖x‖² − 2·x·y + ‖y‖², which may be all three of its terms."""
    for total in graph.makers:
        squared, terms = _summed_squares(graph, total)
        if not squared:
            continue
        additions = (it for it in graph.uses_downstream(total, _linear) if it[0].name in _ADDITIONS)
        others = (value for node, place in additions for value in graph.operands[node][1 - place])
        sources = graph.upstream(squared, _scaled) - graph.constants.keys()
        for node in makers_of(graph.upstream(others, _linear)):
            if product_of(node) and _terms(node) == terms:
                operands = graph.upstream(graph.operands_of(node, slice(2)), _scaled)
                if not sources.isdisjoint(operands):
                    yield node
                    yield from makers_of(graph.upstream(results_of(total), _moved))


def _summed_squares(graph: Graph, node: Node) -> tuple[set[Value], Any]:
    """If a node gives sums of squares: what was squared, and how many terms each sum has."""
    if product_of(node) and node.result_types[0].size * _terms(node) == node.operand_types[0].size:
        return _common_operand(graph, node), _terms(node)  # Each row times itself.
    if node.name == "gather":  # The diagonal of a Gram matrix.
        for gram in makers_of(graph.upstream(graph.operands[node][0], same_array)):
            if product_of(gram):
                return _common_operand(graph, gram), _terms(gram)
    if node.name == "reduce_sum":
        factors = makers_of(graph.upstream(graph.operands_of(node), _scaled))
        shape = node.operand_types[0].shape
        squared = {value for factor in factors for value in _squared_by(graph, factor)}
        return squared, math.prod(shape[axis] for axis in node.params["axes"])
    for root in makers_of(graph.upstream(_squared_by(graph, node), _moved)):
        if root.name == "sqrt":  # The square of a norm.
            for total in makers_of(graph.upstream(graph.operands_of(root), _moved)):
                if total.name == "reduce_sum":
                    return _summed_squares(graph, total)
    return set(), 0


def _squared_by(graph: Graph, node: Node) -> set[Value]:
    if node.name == "mul":
        return _common_operand(graph, node)
    if node.name == "pow":
        exponents = graph.upstream(graph.operands[node][1], _moved)
        is_square = any(_is_the_number(graph.constants.get(it), 2) for it in exponents)
    else:
        is_square = node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)
    if not is_square:
        return set()
    return graph.upstream(
        graph.operands[node][0], lambda it: EVERY_OPERAND if it.name == "abs" else NO_OPERAND
    )


def _common_operand(graph: Graph, node: Node) -> set[Value]:
    first, second = (graph.upstream(values, same_array) for values in graph.operands[node][:2])
    return first & second


# What it reaches.


def _is_a_wave(node: Node) -> bool:
    if node.name == "exp":  # Of an imaginary number, it is a cosine and a sine.
        return jnp.issubdtype(node.result_types[0].dtype, np.complexfloating)
    return node.name in ("sin", "cos", "sinpi", "cospi")


def _rounds_to_an_integer(node: Node) -> bool:
    if node.name in CASTS:
        return jnp.issubdtype(node.result_types[0].dtype, np.integer)
    return node.name in ("round", "floor", "ceil")


def _each(is_meant: Callable[[Node], bool]) -> _Finder:
    return lambda graph, products: filter(is_meant, products)


def _reaches(is_target: Callable[[Node], bool]) -> _Finder:
    return lambda graph, products: reaching(graph, is_target)


def _reaches_one_of(names: set[str]) -> _Finder:
    return _reaches(lambda node: node.name in names)


_REASONS: dict[str, _Finder] = {
    "it asks for its precision": _each(asks_for_precision),
    f"it sums fewer than {_FEWEST_TERMS} terms": _each(_has_few_terms),
    "it filters each channel apart": _each(_is_a_filter),
    "an operand is a cast bool": _lookups,
    "it is part of a distance": _distances,
    "it reaches a sine or cosine": _reaches(_is_a_wave),
    "it reaches a rounding to an integer": _reaches(_rounds_to_an_integer),
    "it reaches sort or top_k": _reaches_one_of(_ORDERINGS),
    "it reaches a factorization or a solve": _reaches_one_of(_FACTORIZATIONS | _SOLVES),
}
