"""What the tests of `autocast` share."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from jax import lax

from jaxcast import astype
from jaxcast._jaxprs.nodes import Body
from jaxcast._passes.weights import product_of

X = jnp.asarray(normal(8, 16))
GROUPS = np.int32([3, 0, 5])
PARAMS = {
    "layers": normal(3, 16, 16, seed=1) / 4,
    "kernel": normal(4, 2, 4, seed=2) / 2,
    "experts": normal(3, 16, 5, seed=3) / 4,
}


def as_written(product, is_rounded=True):
    return product


def by_hand(product, is_rounded=True):
    """Even where the result is not rounded, the derivatives are those of the rounded one."""

    def edited(a, b):
        a, b = astype(a, "bfloat16"), astype(b, "bfloat16")
        rounded = astype(product(a, b), "float32")
        if is_rounded:
            return rounded
        with jax.default_matmul_precision("highest"):
            exact = product(astype(a, "float32"), astype(b, "float32"))
        return lax.stop_gradient(exact) + (rounded - lax.stop_gradient(rounded))

    return edited


def in_float32(function):
    """A reference, which a GPU must not compute in TF32."""
    return jax.default_matmul_precision("highest")(function)


def assert_close(got, want, tolerance):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def error(got, want):
    got, want = (np.hstack([np.ravel(x) for x in jax.tree.leaves(it)]) for it in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def products(function, *arguments):
    """Some versions of JAX need a second copy of a product for the CPU, which is not listed."""
    nodes = Body(jax.make_jaxpr(function)(*arguments)).walk(into_own=True)
    return [node for node in nodes if product_of(node) and not _is_for_the_cpu(node)]


def _is_for_the_cpu(node):
    is_narrow = node.operand_types[0].dtype == "bfloat16"
    return is_narrow and node.params["precision"] == lax.DotAlgorithmPreset.F32_F32_F32


def operand_dtypes(function, *arguments):
    """Those of each product, in the order of the program. Unequal ones are given as a pair."""
    pairs = (node.operand_types[:2] for node in products(function, *arguments))
    return [a.dtype.name if a.dtype == b.dtype else (a.dtype.name, b.dtype.name) for a, b in pairs]


def result_dtypes(function, *arguments):
    return [node.result_types[0].dtype.name for node in products(function, *arguments)]


def stack(layers, x, wrap=as_written):
    def layer(x, w):
        return x + jnp.arctan(jnp.sinh(jnp.tanh(x @ w))), None

    return lax.scan(wrap(layer), x, layers)[0]
