"""What jaxcast reads from Python's call stack. A failure here means that JAX moved something."""

import jax
import jax.numpy as jnp
import pytest
from helpers import cpu_mesh
from jax import P, lax
from jax.experimental import pallas as pl

from jaxcast._jax import call_stack

CONSTRUCTS = {
    "plain": (True, lambda f, x: f(x)),
    "jit": (True, lambda f, x: jax.jit(f)(x)),
    "scan": (True, lambda f, x: lax.map(f, x)),
    "remat": (True, lambda f, x: jax.checkpoint(f)(x)),
    "counted loop": (True, lambda f, x: lax.fori_loop(0, 2, lambda _, x: f(x), x)),
    "cond": (False, lambda f, x: lax.cond(x[0] > 0, f, jnp.negative, x)),
    "switch": (False, lambda f, x: lax.switch(x[0].astype(int), [jnp.sin, f, jnp.cos], x)),
    "while": (False, lambda f, x: lax.while_loop(lambda x: x[0] < 0, f, x)),
    "jit in cond": (False, lambda f, x: lax.cond(x[0] > 0, jax.jit(f), jnp.negative, x)),
}


def answers(question, program):
    """What `question` says each time that `program` traces the function that it is given."""
    found = set()

    def ask(x):
        found.add(question())
        return x

    jax.eval_shape(lambda x: program(ask, x), jnp.ones(8))
    return found


def mapped(function):
    return jax.shard_map(function, mesh=cpu_mesh(), in_specs=P("a"), out_specs=P("a"))


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_which_shards_run_a_cast(name):
    (all_run_it, construct), question = CONSTRUCTS[name], call_stack.axes_whose_shards_all_run_this
    inside = answers(question, lambda f, x: mapped(lambda x: construct(f, x))(x))
    assert inside == {("a", "b") if all_run_it else ()}
    assert answers(question, construct) == {()}


def test_a_branch_around_shard_map_is_taken_by_every_shard():
    program = lambda f, x: lax.cond(x[0] > 0, mapped(f), jnp.negative, x)  # noqa: E731
    assert answers(call_stack.axes_whose_shards_all_run_this, program) == {("a", "b")}


def test_whether_a_kernel_is_being_traced():
    def in_kernel(f, x):
        def kernel(x_ref, result_ref):
            result_ref[...] = f(x_ref[...])

        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    def differentiating_kernel(f, x):
        return in_kernel(jax.grad(lambda x: f(x).sum()), x)

    question = call_stack.can_use_custom_jvp
    assert answers(question, lambda f, x: f(x)) == {True}
    assert answers(question, in_kernel) == {jax.__version_info__ >= (0, 12)}
    assert answers(question, differentiating_kernel) == {True}
