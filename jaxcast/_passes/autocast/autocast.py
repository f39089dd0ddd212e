"""`autocast`: mixed precision for a model that was written in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxcast._cast.astype import astype
from jaxcast._formats.unscaled import parse_dtype
from jaxcast._interp.choosing import Chooser, Where, check_function, warn
from jaxcast._interp.driver import Driver, Input
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind
from jaxcast._matmul.half import NARROW, in_float16
from jaxcast._matmul.operations import Operation
from jaxcast._passes.simulate.recipes import FLOAT16_SCOPE, check_is_forward
from jaxcast._passes.simulate.weights import Weights, is_own_product, product_of

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_FLOAT32 = np.dtype(np.float32)
_BFLOAT16 = np.dtype(jnp.bfloat16)
_FLOAT16 = np.dtype(np.float16)

#: The scope of the bfloat16 products, by which an `autocast` around this one knows them.
_BFLOAT16_SCOPE = "jaxcast.bfloat16"

#: What a loop keeps for its backward pass. Dots are for the products that `autocast` leaves.
_KEPT_BY_LOOPS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(NARROW), jax.checkpoint_policies.dots_saveable
)


def autocast(
    fn: Callable[_Args, _Result], dtype: DTypeLike = "bfloat16", /, *, where: Where | None = None
) -> Callable[_Args, _Result]:
    """Runs the products of a float32 model in 16 bits, and leaves all else in float32.

    Each dot, convolution and ragged dot takes its operands as `dtype`, and sums in float32. In
    float16, each operand and cotangent is first scaled by a power of two. So nothing overflows,
    and there is no loss scale to keep. Give the forward function, and differentiate the result.

    Args:
        fn: A pure function.
        dtype: bfloat16 or float16.
        where: A function of a `Site`, which picks the products to change.

    Returns:
        A jitted function with the arguments and results of `fn`.

    >>> loss = lambda w, x: (x @ w).sum()
    >>> w, x = jnp.full((2, 1), 0.3), jnp.full((1, 2), 1e6)
    >>> print(loss(w, x), jaxcast.autocast(loss)(w, x), jaxcast.autocast(loss, "float16")(w, x))
    600000.0 602112.0 600059.25
    """
    check_function("autocast", fn, where)
    narrow = _checked_dtype(dtype)
    kind = _InBfloat16 if narrow == _BFLOAT16 else _InFloat16
    return Driver(kind, (where,)).around(fn)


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
        # Only `where` is told which operand is a weight.
        self._weights = None if where is None else Weights([it.path for it in inputs])
        self._planned: set[Node] = set()

    def looks_in_rules(self, node: Node) -> bool:
        return node.kind is Kind.CUSTOM_VJP

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        nodes = [node for node in body.walk() if not node.is_own]
        products = [node for node in nodes if product_of(node) and self._is_float32(node)]
        opaque = [node for node in nodes if node.may_hide_work and _may_multiply(node)]
        if outer is None:
            self.check(body, products)
        if self._weights is not None:
            self._weights.follow(body, outer)
        for node in opaque:
            self._chooser.leaves_opaque(node)
        wanted = (node for node in products if not _is_meant_to_be_exact(node))
        planned = {node for node in wanted if self._chooser.picks(node, self._weight_of(node))}
        if outer is None:
            self._chooser.check_something_was_picked()
            _check_default_precision(products)
        self._planned |= planned
        return planned

    def check(self, body: Body, products: list[Node]) -> None:
        if not products and not any(map(_is_narrow_already, body.walk())):
            raise ValueError(
                "autocast found no product of float32 arrays. Write the model in float32, with "
                "float32 weights and inputs and no dtype on its layers, and let autocast narrow "
                "the products."
            )

    def _is_float32(self, node: Node) -> bool:
        dtypes = {aval.dtype for aval in node.operand_types[:2]}
        return _FLOAT32 in dtypes and dtypes <= {_FLOAT32, self.dtype}

    def _weight_of(self, node: Node) -> str:
        if self._weights is None or node.is_backward:
            return ""
        marks = self._weights.factors(node)
        weights = [mark for mark in marks if mark.is_weight] or marks
        return ", ".join(mark.text for mark in weights if mark.is_from_weights)

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        operation = product_of(node)
        assert operation is not None
        return [astype(self.multiply(node, operation, operands), node.result_types[0].dtype)], state

    def multiply(self, node: Node, operation: Operation, operands: list[Any]) -> Array:
        raise NotImplementedError

    def loop_step(self, node: Node, step: Callable[..., Any]) -> Callable[..., Any]:
        """A loop stores whatever its backward pass needs, which XLA cannot trim by fusing."""
        if _can_recompute(node) and not self._planned.isdisjoint(node.walk()):
            return jax.checkpoint(step, policy=_KEPT_BY_LOOPS, prevent_cse=False)
        return step


class _InBfloat16(_Autocast):
    dtype = _BFLOAT16
    changes_derivatives = True

    def multiply(self, node: Node, operation: Operation, operands: list[Any]) -> Array:
        is_kept = _is_kept_by_a_loop(node)

        def kept(x: Array) -> Array:
            return checkpoint_name(x, NARROW) if is_kept else x

        lhs, rhs = (kept(astype(x, _BFLOAT16)) for x in operands[:2])
        with jax.named_scope(_BFLOAT16_SCOPE):
            # XLA sums in float32, and rounds once. A float32 result would widen the cotangent too.
            return kept(operation.plain(lhs, rhs, *operands[2:], preferred_element_type=_BFLOAT16))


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
    return is_own_product(node) or (True, _BFLOAT16_SCOPE) in node.names


def _check_default_precision(products: list[Node]) -> None:
    """A setting far from the model may make every product ask for its precision."""
    default = jax.config.jax_default_matmul_precision
    if default is not None and products and all(map(_is_meant_to_be_exact, products)):
        warn(
            f"autocast changes nothing: jax_default_matmul_precision is {default!r}, and it leaves "
            "a product that asks for its precision. Call it under "
            "jax.default_matmul_precision('default')."
        )


def _is_meant_to_be_exact(node: Node) -> bool:
    """Whether a product asks for its precision, or only multiplies, with nothing to sum."""
    precision, operation = node.params["precision"], product_of(node)
    assert operation is not None
    if operation.terms(*(aval.shape for aval in node.operand_types[:2])) == 1:
        return True
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision is not lax.DotAlgorithmPreset.DEFAULT
    return lax.Precision.HIGHEST in jax.tree.leaves(precision)


def _may_multiply(node: Node) -> bool:
    dtypes = (getattr(aval, "dtype", None) for aval in node.operand_types)
    return bool(node.result_types) and any(dtype == _FLOAT32 for dtype in dtypes)


def _is_kept_by_a_loop(node: Node) -> bool:
    """Whether to name a product's narrow values, for the policy of the loop around it."""
    around = {outer.kind for outer in node.enclosing()}
    # The rule of a `custom_jvp` may multiply tangents, and a name cannot be transposed.
    return Kind.SCAN in around and around.isdisjoint({Kind.REMAT, Kind.CUSTOM_JVP})


def _can_recompute(loop: Node) -> bool:
    """False if that would repeat an effect, or overrule the user's own `remat`."""
    if jaxprs.has_side_effects(loop.bodies[0].jaxpr):
        return False
    if any(node.kind is Kind.REMAT and not node.is_own for node in loop.walk()):
        return False
    remats = (node for node in loop.enclosing() if node.kind is Kind.REMAT)
    return all(node.params["policy"] is None for node in remats)
