"""`simulate`: making each product with a weight a `jaxcast.dot_general`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, primitives
from jax.typing import ArrayLike

from jaxcast import _compat
from jaxcast._bits import randomness
from jaxcast._cast.operands import is_real_float
from jaxcast._products.dot import dot_general
from jaxcast._products.recipes import Recipe, needs_key, recipe_of
from jaxcast._transform.rewrite import Pass, Rewriter, Value, bind, operand_types
from jaxcast._transform.sites import Site, warn_unreachable
from jaxcast._transform.staging import Static, check_function, traced, unwrapped, wrapped

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

#: What these make of their first operand is still the same weight.
_KEEP_WEIGHTS = {
    *("convert_element_type", "jaxcast_astype", "copy", "name", "stop_gradient"),
    *("slice", "dynamic_slice", "split", "unstack", "broadcast_in_dim", "squeeze"),
    *("reshape", "transpose"),
    *("sharding_constraint", "reshard", "device_put", "pvary", "all_gather"),
}

_NEXT_SHARD, _NEXT_PRODUCT = np.array([[0x9E3779B9, 0], [0, 1]], np.uint32)


def simulate(
    fn: Callable[_Args, _Result],
    recipe: str | Recipe,
    /,
    *,
    key: ArrayLike | None = None,
    where: Callable[[Site], bool] | None = None,
) -> Callable[_Args, _Result]:
    """Makes each product in `fn` that has exactly one weight a `jaxcast.dot_general`.

    A weight is a leaf of `fn`'s first argument, perhaps cast, sliced, broadcast, reshaped,
    transposed or joined to other weights. Give the forward function, and differentiate the result.

    Args:
        recipe: As for `dot_general`.
        key: For stochastic gradients. Each product and loop iteration has its own bits from it, so
            call `simulate` inside the step, with that step's key.
        where: Picks the products to change, by a site's `source`, `scope` and `weight`, which is
            the weight's key path as text.

    >>> layer = lambda params, x: x @ params["w"]
    >>> jaxcast.simulate(layer, "mxfp8")({"w": jnp.full((1, 1), 0.3)}, jnp.ones((1, 1)))
    Array([[0.3125]], dtype=float32)
    """
    check_function("simulate", fn)
    checked, words = recipe_of(recipe, key), None
    if needs_key(checked):
        randomness.use_up(key)
        words = randomness.key_words(key)

    @jax.jit
    def simulated(arguments: Any, words: Any) -> Any:
        jaxpr, rebuild = traced(fn, arguments)
        first = unwrapped(arguments)[0][:1]
        paths = [
            jax.tree_util.keystr(path[1:]) or "." for path, _ in jax.tree.leaves_with_path(first)
        ]
        tags = [*paths, *[None] * len(arguments[0])]
        inputs = [
            Value(*it)
            for it in zip(arguments[0], tags, strict=False)
            if not isinstance(it[0], Static)
        ]
        rule = _Simulate(checked, where)
        state = () if words is None else randomness.scramble(words).stacked()
        results, _ = Rewriter(rule).run(jaxpr, None, inputs, state)
        if not rule.found:
            raise ValueError(
                "simulate found no product of an activation and a weight. The weights must be "
                "fn's first positional argument, and reach it without arithmetic or a gather."
            )
        return rebuild(results)

    @functools.wraps(fn, updated=())
    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        return unwrapped(simulated(wrapped((args, kwargs)), words))

    return call


@dataclasses.dataclass
class _Simulate(Pass):
    """The state is the next product's raw key, if the recipe needs one."""

    recipe: Recipe
    where: Callable[[Site], bool] | None
    found: bool = False

    def wants(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive is not primitives.dot_general_p:
            return False
        are_floats = all(is_real_float(x.dtype) for x in operand_types(eqn))
        return are_floats and bool(eqn.params["dimension_numbers"][0][0])

    def skips(self, site: Site) -> bool:
        return site.is_internal

    def cannot_enter(self, site: Site, inside: list[Site]) -> None:
        warn_unreachable("simulate", "product", site, list(filter(self.where, inside)))

    def tag(self, eqn: JaxprEqn, inputs: list[Value]) -> str | None:
        if eqn.primitive.name in ("concatenate", "stack") and all(value.tag for value in inputs):
            return ", ".join(dict.fromkeys(value.tag for value in inputs))
        return inputs[0].tag if eqn.primitive.name in _KEEP_WEIGHTS else None

    def join(self, state: Any, shards: Any) -> Any:
        return state if isinstance(state, tuple) else state + (shards - state).max(0)

    def rewrite(self, site: Site, inputs: list[Value], state: Any) -> tuple[list[Any], Any]:
        params, (lhs, rhs) = site.eqn.params, inputs
        if site.backward:
            raise ValueError(
                f"simulate met a product of a backward pass, at {site.source}. Give it the forward "
                "function, and differentiate the result: jax.grad(jaxcast.simulate(loss, recipe))."
            )
        if bool(lhs.tag) == bool(rhs.tag):
            return bind(site.eqn, inputs), state
        self.found, site.weight = True, lhs.tag or rhs.tag
        if self.where and not self.where(site):
            return bind(site.eqn, inputs), state

        numbers, sharding = params["dimension_numbers"], params["out_sharding"]
        (summed, _), (batch, _) = numbers
        order = list(range(site.eqn.outvars[0].aval.ndim))  # type: ignore[attr-defined]
        if lhs.tag:  # the weights go on the right, so their axes come out last
            end = len(order) - (lhs.array.ndim - len(summed) - len(batch))
            order = [*order[: len(batch)], *order[end:], *order[len(batch) : end]]
            lhs, rhs, numbers = rhs, lhs, tuple(pair[::-1] for pair in numbers)
            if sharding is not None:
                spec = [*sharding.spec, *[None] * len(order)]
                sharding = sharding.update(spec=jax.P(*(spec[i] for i in np.argsort(order))))
        key = None if isinstance(state, tuple) else state
        # Shards that hold the same operands must round them alike, and others must not.
        varying = _compat.varying_axes(lhs.array) | _compat.varying_axes(rhs.array)
        if key is not None and varying:
            shard = jax.lax.axis_index(tuple(sorted(varying, key=str))).astype(np.uint32)
            key += shard * _NEXT_SHARD
        options = params["precision"], params["preferred_element_type"]
        result = dot_general(
            lhs.array,
            rhs.array,
            numbers,
            *options,
            recipe=self.recipe,
            key=key,
            out_sharding=sharding,
        )
        return [jnp.transpose(result, order)], state if key is None else state + _NEXT_PRODUCT
