"""`harden`, and through it the rewriter."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cpu_mesh, normal
from jax import lax

import jaxcast
from jaxcast import astype, audit, harden

BIG = jnp.array([1.0, 1e9])


def with_jvp(f, cast):
    function = jax.custom_jvp(f)
    function.defjvp(lambda xs, ts: (function(*xs), ts[0] * through(cast, xs[0] / 3)))
    return function


def with_vjp(f, cast):
    function = jax.custom_vjp(f)
    function.defvjp(lambda x: (function(x), x), lambda x, g: (through(cast, g * x),))
    return function


def counted(f, _):
    """A `while_loop` has no reverse derivative, so it only scales."""
    test, step = lambda it: it[0] < 2, lambda it: (it[0] + 1, f(it[1]))
    return lambda x: x * lax.while_loop(test, step, (0, lax.stop_gradient(x)))[1]


def mapped(f, _):
    def function(x):
        if jax.sharding.get_abstract_mesh().manual_axes:
            return f(x)
        return jax.shard_map(f, mesh=cpu_mesh(), in_specs=jax.P("a"), out_specs=jax.P("a"))(x)

    return function


WRAPPERS = [
    lambda f, _: jax.jit(f),
    lambda f, _: jax.checkpoint(f),
    lambda f, _: lambda x: lax.scan(lambda y, s: (f(y * s), y), x, jnp.float32([1, 0.5]))[0],
    lambda f, _: lambda x: lax.cond(x[0] > 0, f, lambda y: f(-y), x),
    lambda f, _: lambda x: lax.platform_dependent(x, cpu=f, default=jnp.sin),
    lambda f, _: lambda x: jax.vmap(f)(jnp.stack([x, -x]))[1],
    with_jvp,
    with_vjp,
    counted,
    mapped,
]


def through(cast, x):
    """A cast that does not saturate changes the result by half."""
    overflowed = jnp.isinf(cast(lax.stop_gradient(jnp.abs(x) + 1) * 1e9, "float16"))
    return cast(cast(x, "bfloat16"), "float32") * jnp.where(overflowed, 0.75, 1.25)


def program(seed, cast):
    def followed(f):
        return lambda x: through(cast, f(x))

    rng, function = random.Random(seed), followed(jnp.tanh)
    for wrap in (WRAPPERS[seed % len(WRAPPERS)], *rng.sample(WRAPPERS[:-1], 2)):
        function = followed(wrap(function, cast))
    return lambda x: function(x)[3]


@pytest.mark.parametrize("seed", range(len(WRAPPERS)))
@pytest.mark.sweep
def test_drawn_programs(seed):
    x, saturating = (
        jnp.asarray(normal(4, seed=seed)),
        functools.partial(astype, overflow="saturate"),
    )
    plain, edited = (program(seed, cast) for cast in (jnp.astype, saturating))

    def both(function):
        return np.hstack(jax.jit(jax.value_and_grad(function))(x))

    before, want = both(plain), both(edited)
    assert before[0] != want[0]
    with pytest.warns(match="picked none"):
        np.testing.assert_array_equal(both(harden(plain, where=lambda site: False)), before)
    inside = harden(jax.value_and_grad(plain), overflow="saturate")(x)
    for got in (
        both(harden(plain, overflow="saturate")),
        inside,
        audit(jax.value_and_grad(edited))(x)[0],
    ):
        np.testing.assert_allclose(np.hstack(got), want, 1e-6)


def test_second_derivatives_and_vmap():
    def function(cast):
        return lambda x: (with_jvp(jnp.sin, cast)(with_vjp(jnp.cos, cast)(x)) ** 2).sum()

    second = lambda f: jax.vmap(jax.grad(lambda x: jax.grad(f)(x).sum()))(normal(2, 3))  # noqa: E731
    np.testing.assert_allclose(second(harden(function(jnp.astype))), second(function(astype)), 1e-6)


def test_implicit_casts_and_the_policy():
    def function(x, counts, name):
        return name, x.astype("float16"), counts.astype("uint8"), counts * jnp.bfloat16(1)

    name, half, wrapped, product = harden(function, overflow="saturate")(
        BIG, jnp.int32([300, 16842753]), "a"
    )
    assert (name, half.tolist(), wrapped.tolist()) == ("a", [1, 65504], [44, 1])
    assert product.tolist() == [300, 16908288]


def test_a_weak_result_stays_weak():
    function = lambda x, n: x + jnp.sqrt(n)  # noqa: E731
    assert harden(function)(jnp.bfloat16(1), jnp.asarray(4)).dtype == jnp.bfloat16
    assert harden(lambda n: n * 0.5)(jnp.asarray(4)).weak_type


def test_each_row_of_a_vmapped_loop_stops_in_its_own_time():
    def function(x):
        return lax.while_loop(lambda x: x < 9, lambda x: (x * 2).astype("f2").astype("f4"), x)

    assert harden(jax.vmap(function))(jnp.float32([1, 5, 11])).tolist() == [16, 10, 11]


def test_raise_names_the_line():
    line = test_raise_names_the_line.__code__.co_firstlineno + 2
    function = harden(lambda x: jnp.where(x > 0, x, 0).astype("float16"), overflow="raise")
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"At {__file__}:{line}: Cannot cast"):
        function(BIG).block_until_ready()


def test_where_lines_and_scopes_survive():
    def function(x):
        with jax.named_scope("first"):
            a = jax.jit(lambda x: x.astype("float16"))(x)
        return a, jnp.where(x > 0, x.astype("int32"), jnp.float16(0))

    hardened = harden(function, overflow="saturate", where=lambda site: site.scope == "first")
    assert [x[1] for x in hardened(BIG)] == [65504, np.inf]
    places = [
        {(e.source, e.scope) for e in audit(f)(BIG)[1]}
        for f in (function, harden(harden(function)))
    ]
    assert places[0] == places[1] and len(places[0]) == 2


def test_jaxcast_s_own_calls_are_unchanged():
    def function(x):
        return (
            astype(x, "float16"),
            astype(x, "int8", backend="inline"),
            jaxcast.quantize(x, "nvfp4"),
        )

    jax.tree.map(assert_same, harden(function, overflow="raise")(BIG), function(BIG))


def test_a_body_that_cannot_be_entered():
    function = lambda x: lax.reduce(x, 0.0, lambda a, b: a + b.astype("f2").astype("f4"), [0])  # noqa: E731
    with pytest.warns(match="cannot reach inside reduce, so it leaves the cast at"):
        assert harden(function, overflow="saturate")(BIG) == np.inf
    with pytest.warns(match="where= picked none of the 2 sites") as warned:
        harden(function, where=lambda site: False)(BIG)
    assert len(warned) == 1


def test_shardings_and_refs_are_kept():
    sharding = jax.NamedSharding(cpu_mesh(), jax.P("a"))
    result = harden(jax.jit(lambda x: x.astype("int8"), out_shardings=sharding))(BIG)
    assert result.sharding.is_equivalent_to(sharding, 1)

    def with_a_ref(x):
        ref = jax.new_ref(jnp.zeros(2, "float16"))
        lax.fori_loop(0, 2, lambda i, _: ref.__setitem__(i, x[i].astype("float16")), None)
        return ref[...]

    assert harden(with_a_ref, overflow="saturate")(BIG).tolist() == [1, 65504]


def test_errors():
    with pytest.raises(ValueError, match="Unknown overflow 'wrap'"):
        harden(abs, overflow="wrap")
    with pytest.raises(TypeError, match=r"harden\(fn\)\(x\)"):
        harden(BIG)
