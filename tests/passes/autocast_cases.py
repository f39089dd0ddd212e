"""What the tests of `autocast` share."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from jax import lax

from jaxcast import astype
from jaxcast._jaxprs.nodes import Body
from jaxcast._passes.simulate.weights import product_of

X = jnp.asarray(normal(6, 16))
GROUPS = np.int32([2, 0, 4])
PARAMS = {
    "layers": normal(3, 16, 16, seed=1) / 4,
    "kernel": normal(3, 2, 4, seed=2) / 2,
    "experts": normal(3, 16, 5, seed=3) / 4,
}


def as_written(product):
    return product


def by_hand(product):
    def edited(a, b):
        return astype(product(astype(a, "bfloat16"), astype(b, "bfloat16")), "float32")

    return edited


def assert_close(got, want, tolerance):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def error(got, want):
    got, want = (np.hstack([np.ravel(x) for x in jax.tree.leaves(it)]) for it in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def operand_dtypes(function, *arguments):
    """Those of each product that sums over something, in the order of the program."""
    nodes = Body(jax.make_jaxpr(function)(*arguments)).walk(into_own=True)
    return [node.operand_types[1].dtype.name for node in nodes if product_of(node)]


def stack(layers, x, wrap=as_written):
    def layer(x, w):
        return x + jnp.sin(jnp.exp(jnp.tanh(x @ w))), None

    return lax.scan(wrap(layer), x, layers)[0]
