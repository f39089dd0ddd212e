"""Narrow state, whatever the size of the gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optim_cases import KEY, run

from jaxcast.optim import low_precision


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_adam_moves_as_in_float32(dtype):
    """Each row of the matrix has gradients of its own size. So has the scalar."""
    sizes = np.float32([1e-12, 1e-6, 1, 1e6])[:, None]
    grads = {"w": np.broadcast_to(sizes, (4, 256)), "gain": np.float32(1e-6)}
    adam, start = optax.adam(1e-3, eps=1e-16), jax.tree.map(jnp.zeros_like, grads)
    optimizer = low_precision(adam, key=KEY, state=dtype)
    (got, state), _ = jax.jit(lambda: run(optimizer, start, 200, gradient=lambda *_: grads))()
    np.testing.assert_allclose(got["w"].mean(1), -0.2, rtol=0.05)
    np.testing.assert_allclose(got["gain"], -0.2, rtol=0.4)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.inner[0].nu)} == {dtype}


@pytest.mark.parametrize(
    ("dtype", "has_scales"),
    [("float32", False), ("bfloat16", False), ("float8_e5m2", True), ("float4_e2m1fn", True)],
)
def test_which_dtypes_are_given_scales(dtype, has_scales):
    optimizer = low_precision(optax.adam(1), key=KEY, state=dtype)
    assert bool(jax.eval_shape(optimizer.init, jnp.ones(64)).scales) == has_scales
