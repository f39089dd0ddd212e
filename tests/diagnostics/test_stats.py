import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NAMES, collectives, compiled, cpu_mesh, hard, key_bits, normal, temporary_bytes

from jaxcast import CastError, CastStats, reference, stats
from jaxcast._formats.modes import ROUNDINGS
from jaxcast._selfcheck import samples


def counts(result):
    return {name: np.asarray(value).tolist() for name, value in vars(result).items()}


def numbers(x):
    """Python numbers, which compare exactly."""
    with np.errstate(invalid="ignore"):
        wide = x.astype(float) if "float" in x.dtype.name else x
    return np.array(wide.tolist(), object)


def expected(x, target, **mode):
    """Each count, from its definition in terms of the reference."""
    before = numbers(x)
    after = numbers(reference.astype(x, target, overflow="saturate_keep_inf", **mode))
    nan = before != before
    try:
        reference.astype(x, target, overflow="raise", nan=1, **mode)
        overflow = 0
    except CastError as error:
        overflow = int(str(error).split(": ")[1].split()[0])
    # A negative value that saturates to an unsigned 0 has overflowed. It was not rounded to it.
    signed = target.replace("uint", "int")
    rounded = numbers(reference.astype(x, signed, overflow="saturate", **mode))
    underflow = ~nan & (before != 0) & (rounded == 0)
    if target == "float8_e5m3fnu":
        underflow &= before > 0
    inexact = ~nan & (before != after)
    return counts(CastStats(x.size, nan.sum(), overflow, underflow.sum(), inexact.sum()))


@pytest.mark.parametrize("source", NAMES)
@pytest.mark.sweep
def test_against_the_reference(source, x64):
    x = hard(source, limit=4000)
    bits, first = samples.random_bits(x.size), NAMES.index(source)
    targets = NAMES if source == "float32" else NAMES[first % 4 :: 4]
    cases = [
        (t, {"rounding": ROUNDINGS[(first + i) % len(ROUNDINGS)]}) for i, t in enumerate(targets)
    ]
    run = jax.jit(lambda x, r: [stats(x, t, **samples.with_bits(m, r)) for t, m in cases])
    with np.errstate(invalid="ignore"):
        for (target, mode), got in zip(cases, run(x, bits), strict=True):
            assert counts(got) == expected(x, target, **samples.with_bits(mode, bits)), target


@pytest.mark.parametrize(
    ("x", "target", "want"),
    [
        (np.float32([65519, 65520, np.inf, 2.0**-25, -0.0]), "float16", (5, 0, 1, 1, 3)),
        (np.float32([np.inf, np.nan]), "float8_e4m3fn", (2, 1, 1, 0, 1)),
        (np.float32([0, -1, 1e-45, 2]), "float8_e8m0fnu", (4, 0, 2, 0, 3)),
        (np.float32([-0.5, -1, 255.5, 256]), "uint8", (4, 0, 2, 1, 4)),
        (np.float32([0, 1, 0.5, 2, np.nan]), "bool", (5, 1, 0, 0, 2)),
        (np.array([1e300, 1e-300, 0.1]), "float32", (3, 0, 1, 1, 3)),  # without x64
        (np.array([1e300j, complex(1e300, np.nan), 1 + 0.1j, 2j]), "complex64", (4, 1, 1, 0, 2)),
        (np.zeros((0, 3), np.float32), "int8", (0, 0, 0, 0, 0)),
        (300, "uint8", (1, 0, 1, 0, 1)),
    ],
)
def test_by_hand(x, target, want):
    assert dataclasses.astuple(stats(x, target)) == want


def test_vmap_with_keys():
    x, keys = normal(3, 200, scale=0.002), jax.random.split(jax.random.key(0), 3)
    mode = {"rounding": "stochastic"}
    got = jax.vmap(lambda x, key: stats(x, "float8_e4m3fn", key=key, **mode))(x, keys)
    for i in range(3):
        want = expected(x[i], "float8_e4m3fn", random_bits=key_bits(keys[i], (200,)), **mode)
        assert counts(jax.tree.map(lambda count, i=i: count[i], got)) == want


def test_leaves_a_gradient_step():
    x = normal(100, scale=1e5)
    step = jax.jit(jax.grad(lambda x: (x.sum(), stats(x, "float16")), has_aux=True))
    assert counts(step(x)[1]) == expected(x, "float16")


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded(axis_type):
    mesh, host = cpu_mesh(axis_type), normal(64, 64, scale=1e5)
    x = jax.device_put(host, jax.NamedSharding(mesh, jax.P("a", "b")))
    assert counts(stats(x, "float16")) == expected(host, "float16")
    executable = compiled(lambda x: stats(x, "float16"), x)
    assert collectives(executable) and executable.memory_analysis().temp_size_in_bytes < 2048
    total = lambda x: jax.lax.psum(stats(x, "float16").overflow, ("a", "b"))  # noqa: E731
    mapped = jax.shard_map(total, mesh=mesh, in_specs=jax.P("a", "b"), out_specs=jax.P())
    assert jax.jit(mapped)(x) == expected(host, "float16")["overflow"]


def test_no_full_size_temporary():
    x = normal(1024, 1024)
    assert temporary_bytes(lambda x: stats(x, "float8_e4m3fn"), x) < x.size // 16


def test_refuses_sizes_that_the_counts_cannot_hold():
    def trace(size):
        return jax.eval_shape(lambda x: stats(x, "int8"), jax.ShapeDtypeStruct((size,), "float16"))

    assert trace(2**31 - 1).size.dtype == "int32"
    with pytest.raises(ValueError, match=r"stop at 2,147,483,647.*jax_enable_x64"):
        trace(2**31)
    with jax.enable_x64(True):
        assert trace(2**31).size.dtype == "int64"


def test_tables():
    result = stats(jnp.full(2000, 1e9), "float16")
    assert "overflow   2,000   100%" in repr(result)
    assert '<td style="text-align: right">2,000</td>' in result._repr_html_()
    assert "int32" in repr(jax.eval_shape(lambda: result))
