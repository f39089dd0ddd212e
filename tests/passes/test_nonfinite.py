"""`first_nonfinite` blames only what reached the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh
from jax import lax

import jaxcast

#: The logarithm fails at the first element, and the cast at the second.
X = jnp.array([-1.0, 1e6])


def half(x):
    return x.astype("float16").astype("float32")


def both(x):
    return jnp.log(x) + half(x)


def rows(x):
    return both(x)[:, None] * jnp.ones(3)


def blamed(function, x=X):
    return jaxcast.audit(function)(x)[1].first_nonfinite.operation


@pytest.mark.parametrize(
    "function",
    [
        lambda x: half(jnp.where(x > 0, jnp.log(x), 0) + x),
        lambda x: jnp.where(x > 0, both(x), 0).sum(),
        lambda x: (jnp.log(x), half(x))[1],
        lambda x: both(x)[::-1][:1],
        lambda x: both(x)[np.array([1, 1])],
        lambda x: jnp.where(x > 0, rows(x).sum(1), 0),
        lambda x: (rows(x) @ jnp.ones((3, 5)))[1],
        lambda x: (jnp.ones((5, 3)) @ rows(x).T)[:, 1],
        lambda x: lax.map(both, x)[1],
        lambda x: lax.map(jnp.negative, both(x))[1],
        lambda x: lax.cond(x[1] > 0, both, jnp.zeros_like, x)[1],
        lambda x: lax.fori_loop(0, 2, lambda i, _: both(x[i]), 0.0),
        lambda x: both(x).at[0].set(0),
        lambda x: jaxcast.fake_quantize(half(x), "mxfp4"),
        lambda x: jax.nn.softmax(half(x) + jnp.where(x > 0, 0, -np.inf)),
    ],
)
@pytest.mark.sweep
def test_a_masked_cause_is_passed_over(function):
    assert blamed(function) == "convert_element_type"


@pytest.mark.parametrize(
    "function",
    [both, lambda x: both(x).sum(), lambda x: jnp.cumsum(both(x))[1], lambda x: rows(x).T @ x],
)
@pytest.mark.sweep
def test_the_first_cause_that_is_not_masked(function):
    assert blamed(function) == "log"


def test_an_earlier_iteration_comes_before_an_earlier_line():
    def step(x):
        return jnp.log(x) + half(x)

    assert blamed(lambda x: lax.map(step, x), X[::-1]) == "convert_element_type"
    assert blamed(lambda x: lax.map(step, x)) == "log"


def test_a_mask_that_the_gradient_does_not_share():
    assert blamed(jax.grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum())) == "sqrt"


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_cause_on_another_shard(check_vma):
    specs = {"in_specs": jax.P("a"), "out_specs": jax.P(), "check_vma": check_vma}
    mapped = jax.shard_map(lambda x: lax.psum(half(x), "a"), mesh=cpu_mesh(), **specs)
    assert blamed(mapped) == "convert_element_type"


def test_a_constant_that_is_returned_or_closed_over():
    table = jnp.array([0, np.nan])
    assert blamed(lambda x: x + table) == blamed(lambda x: (x, table)) == "constant"
