"""`autocast`: mixed precision for a model that was written in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxcast._cast.astype import astype
from jaxcast._formats.unscaled import parse_dtype
from jaxcast._interp.choosing import Chooser, Where, check_function, is_logging, warn
from jaxcast._interp.driver import Driver, Input
from jaxcast._interp.rewriter.passes import REPLACEABLE_SCOPE, Pass
from jaxcast._interp.sites import source_of
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind
from jaxcast._matmul.half import NARROW, in_float16
from jaxcast._matmul.operations import Operation
from jaxcast._passes.arithmetic import arithmetic_in, asks_for_precision
from jaxcast._passes.autocast.bfloat16 import float32_sum, rounded_sum
from jaxcast._passes.autocast.loops import is_kept_by_a_loop, keeping_narrow_values
from jaxcast._passes.autocast.results import float32_results
from jaxcast._passes.autocast.rules import originals_of, products_in, products_of_tangents
from jaxcast._passes.autocast.widening import explain_mixed_dtypes, stored_dtypes, widened
from jaxcast._passes.recipes import FLOAT16_SCOPE, check_is_forward
from jaxcast._passes.weights import Weights, is_own_product, product_of

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_FLOAT32 = np.dtype(np.float32)
_BFLOAT16 = np.dtype(jnp.bfloat16)
_FLOAT16 = np.dtype(np.float16)


def autocast(
    fn: Callable[_Args, _Result], dtype: DTypeLike = "bfloat16", /, *, where: Where | None = None
) -> Callable[_Args, _Result]:
    """Runs the layers of a float32 model in 16 bits, and leaves all else in float32.

    Each layer and each product of attention takes its operands as `dtype`, and sums in float32.
    Scores and logits stay float32. Products that are arithmetic, such as distances, lookups and
    routers, are left as they are. The logger "jaxcast" says at level INFO what became of each.

    In float16, each operand and cotangent is first scaled by a power of two. So nothing overflows,
    and there is no loss scale to keep. Give the forward function, and differentiate the result.

    Args:
        fn: A function whose first argument holds the weights, or a model that holds its own.
            Weights that are stored in 16 bits are widened to float32 as they enter it.
        dtype: bfloat16 or float16.
        where: A function of a `Site`, which picks among the products that are not arithmetic.

    Returns:
        A jitted function with the arguments and results of `fn`.

    >>> loss = lambda w, x: (x @ w).sum()
    >>> w, x = jnp.full((8, 1), 0.3), jnp.full((1, 8), 2.5e5)
    >>> print(loss(w, x), jaxcast.autocast(loss)(w, x), jaxcast.autocast(loss, "float16")(w, x))
    600000.0 601216.0 600059.25
    """
    check_function("autocast", fn, where)
    narrow = _checked_dtype(dtype)
    kind = _InBfloat16 if narrow == _BFLOAT16 else _InFloat16
    return Driver(kind, (where,), enter=widened, explain=explain_mixed_dtypes).around(fn)


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found = parse_dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None or found not in (_BFLOAT16, _FLOAT16):
        raise ValueError(
            f"autocast's dtype is 'bfloat16' or 'float16', not {dtype!r}. For 8 bits or fewer, "
            "write jaxcast.autocast(jaxcast.simulate(fn, recipe)), with a recipe such as 'fp8'."
        )
    return found


class _Autocast(Pass):
    dtype: np.dtype[Any]

    def __init__(self, inputs: list[Input], where: Where | None) -> None:
        self._chooser = Chooser("autocast", "product", where)
        # Only `where` and the log are told which operand is a weight.
        is_asked = where is not None or is_logging()
        self._weights = Weights([it.path for it in inputs]) if is_asked else None
        self._arithmetic: dict[Node, str] = {}
        self._planned: set[Node] = set()
        self._stored_dtypes: dict[int, np.dtype[Any]] = {}

    def looks_in_rules(self, node: Node) -> bool:
        return node.kind is Kind.CUSTOM_VJP

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        products = list(filter(self._is_float32, products_in(body)))
        if outer is None:
            self.check(body, products)
            self._stored_dtypes = stored_dtypes(body)
        if self._weights is not None:
            self._weights.follow(body, outer)
        self._arithmetic |= arithmetic_in(body)
        if outer is not None:
            self._inherit_arithmetic(body, outer)
        planned = [node for node in body.walk() if self._narrows(node)]
        if outer is None:
            self._check_something_changes(products)
        self._planned.update(planned)
        self.plan_results(body, outer, set(planned))
        for node in planned:
            self._chooser.log(node, self.outcome(node), self._weight_of(node))
        return set(planned)

    def check(self, body: Body, products: list[Node]) -> None:
        if not products and not any(map(_is_narrow_already, body.walk())):
            raise ValueError(
                "autocast found no product of float32 arrays. Write the model in float32, with no "
                "dtype on its layers and no cast to 16 bits, and let autocast narrow the products."
            )

    def _is_float32(self, node: Node) -> bool:
        dtypes = {aval.dtype for aval in node.operand_types[:2]}
        return _FLOAT32 in dtypes and dtypes <= {_FLOAT32, self.dtype}

    def _inherit_arithmetic(self, rule: Body, outer: Node) -> None:
        for node, original in originals_of(rule, outer).items():
            if original in self._arithmetic:
                self._arithmetic[node] = self._arithmetic[original]
        originals = products_in(outer)
        if originals and all(node in self._arithmetic for node in originals):
            for node in products_in(rule):
                self._arithmetic.setdefault(node, "it is in the derivative of arithmetic")

    def _narrows(self, node: Node) -> bool:
        if node.may_hide_work and not node.is_own and _may_multiply(node):
            self._chooser.leaves_opaque(node)
        if reason := self._arithmetic.get(node):
            self._chooser.log(node, f"left, since {reason}", self._weight_of(node))
            return False
        if node.is_own or not product_of(node):
            return False
        if not self._is_float32(node):
            dtypes = " and ".join(aval.dtype.name for aval in node.operand_types[:2])
            self._chooser.log(node, f"left, since it takes {dtypes}", self._weight_of(node))
            return False
        return self._chooser.picks(node, self._weight_of(node))

    def _check_something_changes(self, products: list[Node]) -> None:
        default = jax.config.jax_default_matmul_precision
        if not products or not all(node in self._arithmetic for node in products):
            self._chooser.check_something_was_picked()
        elif default is not None and all(map(asks_for_precision, products)):
            warn(
                f"autocast changes nothing: jax_default_matmul_precision is {default!r}, and it "
                "leaves a product that asks for its precision. Call it under "
                "jax.default_matmul_precision('default')."
            )
        else:
            warn(
                "autocast changes nothing: each float32 product is arithmetic, and not a layer. It "
                f"leaves the first, at {source_of(products[0])}, since "
                f"{self._arithmetic[products[0]]}."
            )

    def _weight_of(self, node: Node) -> str:
        if self._weights is None or node.is_backward:
            return ""
        marks = self._weights.factors(node)
        weights = [mark for mark in marks if mark.is_weight] or marks
        return ", ".join(mark.text for mark in weights if mark.is_from_weights)

    def plan_results(self, body: Body, outer: Node | None, planned: set[Node]) -> None:
        """Decides the dtype of each planned product's result."""

    def outcome(self, node: Node) -> str:
        return f"narrowed to {self.dtype}"

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        operation = product_of(node)
        assert operation is not None
        return [astype(self.multiply(node, operation, operands), node.result_types[0].dtype)], state

    def multiply(self, node: Node, operation: Operation, operands: list[Any]) -> Array:
        raise NotImplementedError

    def deliver(self, results: list[Any]) -> list[Any]:
        stored = self._stored_dtypes
        return [astype(x, stored[i]) if i in stored else x for i, x in enumerate(results)]

    def loop_step(self, node: Node, step: Callable[..., Any]) -> Callable[..., Any]:
        return step if self._planned.isdisjoint(node.walk()) else keeping_narrow_values(node, step)


class _InBfloat16(_Autocast):
    dtype = _BFLOAT16
    changes_derivatives = True

    def __init__(self, inputs: list[Input], where: Where | None) -> None:
        super().__init__(inputs, where)
        #: For each planned product, why its result stays float32, or None if it is rounded.
        self._stays_float32: dict[Node, str | None] = {}

    def plan_results(self, body: Body, outer: Node | None, planned: set[Node]) -> None:
        found = self._stays_float32
        found |= dict.fromkeys(planned) | float32_results(body, planned)
        if outer is not None:
            found |= dict.fromkeys(products_of_tangents(body, outer))
            pairs = originals_of(body, outer).items()
            found |= {node: found[original] for node, original in pairs if original in found}

    def outcome(self, node: Node) -> str:
        reason = self._stays_float32[node]
        return super().outcome(node) + (f", with a float32 result since {reason}" if reason else "")

    def multiply(self, node: Node, operation: Operation, operands: list[Any]) -> Array:
        is_kept = is_kept_by_a_loop(node)

        def kept(x: Array) -> Array:
            return checkpoint_name(x, NARROW) if is_kept else x

        operands = [*(kept(astype(x, _BFLOAT16)) for x in operands[:2]), *operands[2:]]
        if self._stays_float32[node]:
            return float32_sum(operation, operands)
        return kept(rounded_sum(operation, operands))


class _InFloat16(_Autocast):
    dtype = _FLOAT16

    def check(self, body: Body, products: list[Node]) -> None:
        super().check(body, products)
        check_is_forward("autocast", products, "'float16'")

    def multiply(self, node: Node, operation: Operation, operands: list[Any]) -> Array:
        with jax.named_scope(FLOAT16_SCOPE):
            return in_float16(operation, operands)


def _is_narrow_already(node: Node) -> bool:
    """Whether a recipe, or another `autocast`, made this product."""
    return is_own_product(node) or (True, REPLACEABLE_SCOPE) in node.names


def _may_multiply(node: Node) -> bool:
    dtypes = (getattr(aval, "dtype", None) for aval in node.operand_types)
    return any(dtype == _FLOAT32 for dtype in dtypes)
