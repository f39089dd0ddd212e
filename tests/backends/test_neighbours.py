"""A cast among drawn producers and consumers gives what it gives alone."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cpu_mesh, key_bits, normal
from jax import lax

from jaxcast import ScaledFormat, astype, fake_quantize, quantize, reference, round_to, stats

#: Each only moves or picks elements of a square array, or changes them exactly.
NEIGHBOURS = {
    "nothing": lambda x: x,
    "shift down": lambda x: x.at[1:].set(x[:-1]),
    "shift right": lambda x: x.at[:, 1:].set(x[:, :-1]),
    "copy a corner": lambda x: lax.dynamic_update_slice(x, x[:-3, :-3], (2, 1)),
    "scatter": lambda x: x.at[jnp.array([0, 5, 2])].set(x[2:5]),
    "gather": lambda x: x[jnp.arange(len(x)) * 3 % len(x)],
    "transpose": lambda x: x.T,
    "reverse": lambda x: x[::-1],
    "roll": lambda x: jnp.roll(x, 3, 1),
    "fold": lambda x: x.T.reshape(-1)[::-1].reshape(x.shape),
    "broadcast": lambda x: jnp.broadcast_to(x[1], x.shape),
    "double": lambda x: x + x,
    "triangle": jnp.tril,
}
SOURCES = ["float32", "bfloat16", "float16", "int32"]
TARGETS = ["int4", "uint2", "float4_e2m1fn", "int8", "float8_e4m3fn", "bfloat16", "float32"]
KEY = np.uint32([1, 2])


#: Each runs a step on `x`, and perhaps on other arrays too, and gives its result on `x`.
LOOPS = {
    "no loop": lambda step, x: step(x),
    # Without the barrier, jax 0.10.2 gets an update of the slice wrong, cast or no cast.
    "map": lambda step, x: lax.map(
        lambda y: step(lax.optimization_barrier(y)), jnp.stack([x[::-1], x])
    )[1],
    "carry": lambda step, x: lax.scan(lambda y, _: (y[::-1], step(y)), x, length=3)[1][2],
    "branch": lambda step, x: lax.cond(x[0, 0] == x[0, 0], step, lambda y: step(y.T), x),
}


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.sweep
def test_drawn_programs(seed, backends):
    rng = random.Random(seed)
    names = list(NEIGHBOURS)
    first, second, after = (
        NEIGHBOURS[name]
        for name in (rng.choice(names), names[seed % len(names)], rng.choice(names))
    )
    loop, target, side = rng.choice(list(LOOPS.values())), rng.choice(TARGETS), rng.choice([9, 128])
    x = normal(side, side, scale=3, seed=seed).astype(rng.choice(SOURCES))
    mode = {"rounding": rng.choice([None, None, "up", "stochastic"])}
    key = KEY if mode["rounding"] == "stochastic" else None

    def step(x, backend):
        narrow = astype(second(first(x)), target, key=key, backend=backend, **mode)
        return after(astype(narrow, "float32", backend=backend))

    produced = np.asarray(second(first(jnp.asarray(x))))
    bits = None if key is None else key_bits(key, x.shape)
    narrow = reference.astype(produced, target, random_bits=bits, **mode)
    want = after(jnp.asarray(narrow.astype("float32")))
    for backend in ("auto", *backends):
        program = functools.partial(loop, functools.partial(step, backend=backend))
        assert_same(jax.jit(program)(x), want)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("backend", ["auto", "custom_call"], indirect=True)
def test_after_an_in_place_update(devices, backend):
    """XLA overwrites the update's own input if a reshape to [..., 1] follows it."""
    host = normal(128, 128, scale=3)
    x = jax.device_put(host, jax.NamedSharding(cpu_mesh(), jax.P())) if devices > 1 else host
    got = jax.jit(lambda x: astype(x.at[1:].set(x[:-1]), "int4", backend=backend))(x)
    assert_same(got, reference.astype(np.vstack([host[:1], host[:-1]]), "int4"))


@pytest.mark.parametrize("length", [2, 63, 64, 256])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float4_e2m1fn", "float32"),
        ("float32", "float4_e2m1fn"),
        ("float4_e2m1fn", "int4"),
        ("int2", "bfloat16"),
    ],
)
def test_packed_rows_in_a_small_loop(source, target, length):
    """XLA compiles such a loop as one function, by other code than its fusions."""
    x = reference.astype(normal(4, length, scale=3), source)
    got = jax.jit(lambda x: lax.map(lambda row: astype(row, target), x))(x)
    assert_same(got, reference.astype(x, target))


FOLDED_CALLS = {
    "astype": lambda x: astype(x, "float8_e4m3fn"),
    "an integer's astype": lambda x: astype(x.astype("int32"), "bfloat16"),
    "round_to": lambda x: round_to(x, "float8_e5m2", rounding="up"),
    "quantize": lambda x: quantize(x, "nvfp4", axis=0),
    "fake_quantize": lambda x: fake_quantize(x, "mxfp4"),
    "under vmap": jax.vmap(lambda row: quantize(row, ScaledFormat("int8", 4))),
    "stats": lambda x: stats(x, "float8_e4m3fn"),
}


@pytest.mark.parametrize("shape", [(8, 16), (32, 32), (40, 48)])
@pytest.mark.parametrize("name", FOLDED_CALLS)
def test_a_transposed_constant_in_an_inner_function(name, shape):
    """XLA's constant folder misplaces the elements of a plain bitcast there."""
    call, x = FOLDED_CALLS[name], normal(*shape, scale=200)

    def closed_over():
        transposed = (np.eye(len(x), dtype="f4") @ jnp.floor(x)).T
        return jax.jit(call)(transposed), transposed

    with jax.default_matmul_precision("highest"):
        got, _ = jax.jit(closed_over)()
    jax.tree.map(assert_same, got, call(np.floor(x).T))
