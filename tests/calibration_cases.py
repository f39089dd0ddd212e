"""Inputs and measures for the tests of `quantize_weights`."""

import jax
import numpy as np

import jaxcast

INT4 = jaxcast.ScaledFormat("int4", 32, scale="bfloat16", zero_point=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(*shape, seed=0, mixing=0):
    """Like a layer's inputs: a few strong directions, noise, and channels of unequal sizes."""
    directions = normal(8, shape[-1], seed=1000 + mixing)
    sizes = np.exp(normal(shape[-1], seed=2000 + mixing) / 2)
    return (
        normal(*shape[:-1], 8, seed=seed) @ directions + normal(*shape, seed=seed + 99) / 2
    ) * sizes


def dense(tree):
    return jax.device_get(jaxcast.tree.dequantize(tree))


def change(new, old):
    """The RMS of the difference, over that of `old`."""
    new, old = np.float64(new), np.float64(old)
    return np.linalg.norm(new - old) / np.linalg.norm(old)


def linear(w, x):
    return x @ w


def by_weight(report):
    return {entry.weight: entry for entry in report}


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def assert_stays_narrow(fn, *arguments):
    """Under a recipe, `dequantizing` warns of a weight that it widens before its product."""
    jax.eval_shape(lambda: jaxcast.dequantizing(fn, recipe="int8")(*arguments))
