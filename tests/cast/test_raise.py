"""`overflow="raise"`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NAMES, assert_same, cpu_mesh, hard, normal, temporary_bytes
from jax import export, lax

from jaxcast import CastError, astype, reference, round_to

checked = functools.partial(astype, overflow="raise")
GOOD = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])
BAD = np.float32([[1, 2, 3, 4], [5, 1e6, np.inf, -7e4]])
TEXT = r"Cannot cast float32 to float16: 2 values do not fit; the first is 1e\+06 at index \(1, 1\)"


def fails(function, *args, words=TEXT):
    """JAX reports a runtime error as a ValueError once a function is on its fast path."""
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        jax.block_until_ready(function(*args))


def test_eager_and_jit_say_the_same(backend):
    with pytest.raises(CastError, match=TEXT) as eager:
        checked(BAD, "float16", backend=backend)
    assert isinstance(eager.value, ValueError)
    cast = jax.jit(lambda x: checked(x, "float16", backend=backend))
    assert_same(cast(GOOD), GOOD.astype(np.float16))
    fails(cast, BAD)
    fails(cast, BAD)  # the fast dispatch path too
    assert_same(cast(GOOD), GOOD.astype(np.float16))


@pytest.mark.parametrize("source", NAMES)
@pytest.mark.sweep
def test_agrees_with_the_reference(source, x64):
    x = hard(source, limit=200)
    for target in NAMES[NAMES.index(source) % 9 :: 9]:
        try:
            want = reference.astype(x, target, overflow="raise")
        except CastError as error:
            with pytest.raises(CastError) as caught:
                checked(x, target)
            assert str(caught.value) == str(error)
        else:
            assert_same(checked(x, target), want, x)


@pytest.mark.parametrize(
    ("x", "target", "options", "fires"),
    [
        (127.9, "int8", {}, False),
        (127.9, "int8", {"rounding": "nearest_even"}, True),
        (-0.9, "uint8", {}, False),
        (464.0, "float8_e4m3fn", {}, False),
        (470.0, "float8_e4m3fn", {"rounding": "toward_zero"}, False),
        (480.0, "float8_e4m3fn", {"rounding": "toward_zero"}, True),
        (127.5, "int8", {"rounding": "stochastic", "random_bits": np.uint32(0)}, False),
        (127.5, "int8", {"rounding": "stochastic", "random_bits": np.uint32(2**31)}, True),
        (np.inf, "float16", {}, False),
        (np.inf, "float8_e4m3fn", {}, True),
        (np.nan, "float8_e4m3fn", {}, False),
        (np.nan, "float4_e2m1fn", {}, True),
        (np.nan, "int8", {}, True),
        (np.nan, "int8", {"nan": 3}, False),
        (np.nan, "bool", {}, False),
        (0.0, "float8_e8m0fnu", {}, True),
        (1e-300, "float8_e8m0fnu", {}, False),
        (1e300j, "complex64", {}, True),
    ],
)
def test_what_fires(x, target, options, fires):
    if fires:
        with pytest.raises(CastError, match="1 value does not fit"):
            checked(x, target, **options)
    else:
        want = reference.astype(x, target, overflow="saturate_keep_inf", **options)
        assert_same(checked(x, target, **options), want)


def test_64_bit_value_is_reported_whole_under_jit():
    fails(jax.jit(lambda: checked(np.int64([0, 2**40 + 1]), "int32")), words="1099511627777")


def test_round_to():
    with pytest.raises(CastError, match="float32 to float6_e2m3fn"):
        round_to(BAD, "float6_e2m3fn", overflow="raise")
    assert np.isnan(round_to(np.float32(np.nan), "int8", overflow="raise"))


@pytest.mark.sweep
def test_transformations(backend):
    cast = lambda x: checked(x, "float16", backend=backend)  # noqa: E731
    loss = lambda x: (cast(x).astype("float32") ** 2).sum()  # noqa: E731
    scanned = lambda x: lax.scan(lambda _, row: (None, cast(row)), None, x)[1]  # noqa: E731
    for function, want in [
        (jax.vmap(cast), GOOD.astype(np.float16)),
        (jax.grad(loss), 2 * GOOD),
        (jax.grad(jax.checkpoint(loss)), 2 * GOOD),
        (scanned, GOOD.astype(np.float16)),
    ]:
        assert_same(jax.jit(function)(GOOD), want)
        fails(jax.jit(function), BAD, words="2 values do not fit")
    for function in (jax.vmap(cast), jax.grad(loss)):
        with pytest.raises(CastError, match=TEXT):
            function(BAD)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded(axis_type, backend):
    mesh, spec = cpu_mesh(axis_type), jax.P("a", "b")
    good, bad = jax.device_put((GOOD, BAD), jax.NamedSharding(mesh, spec))
    cast = lambda x: checked(x, "float16", backend=backend)  # noqa: E731
    mapped = jax.jit(jax.shard_map(cast, mesh=mesh, in_specs=spec, out_specs=spec))
    for function in (cast, jax.jit(cast), mapped):
        assert_same(function(good), GOOD.astype(np.float16))
        assert function(good).sharding.is_equivalent_to(good.sharding, 2)
    with pytest.raises(CastError, match=TEXT):
        cast(bad)
    fails(jax.jit(cast), bad)
    fails(mapped, bad, words="1 value does not fit")


def data_parallel(kind, step):
    mesh, spec = cpu_mesh("Explicit" if kind == "explicit" else "Auto"), jax.P("a", "b")
    whole = lambda x: step(x).sum()  # noqa: E731
    if kind.endswith("manual"):
        axes = ("a", "b") if kind == "manual" else ("a",)
        local = lambda x: lax.psum(step(x).sum(), axes)  # noqa: E731
        whole = jax.shard_map(
            local, mesh=mesh, in_specs=jax.P(*axes), out_specs=jax.P(), axis_names=set(axes)
        )
    compiled = jax.jit(whole)
    return lambda x: compiled(jax.device_put(x, jax.NamedSharding(mesh, spec)))


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual", "partly manual"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.grad])
@pytest.mark.sweep
def test_raises_before_a_collective(kind, wrap):
    """If only one device failed, the others would wait for it until the process aborts."""
    loss = lambda x: (checked(x, "float16").astype("float32") ** 2).sum()  # noqa: E731
    step, bad = data_parallel(kind, wrap(loss)), GOOD.copy()
    bad[1, 3] = 7e4
    assert step(GOOD) == jax.jit(wrap(loss))(GOOD).sum()
    fails(step, bad, words="1 value does not fit; the first is 70000")
    assert step(GOOD) == jax.jit(wrap(loss))(GOOD).sum()


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: lambda x: lax.map(f, x)], ids=["jit", "scan"])
def test_raises_in_an_inner_function_before_a_collective(wrap):
    step = data_parallel("auto", wrap(lambda x: checked(x, "float16").astype("float32")))
    assert step(GOOD) == GOOD.sum()
    fails(step, BAD, words="2 values do not fit")


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: lambda x: lax.map(f, x)], ids=["jit", "scan"])
def test_a_function_that_is_shared_with_branches_waits_for_no_shard(wrap):
    """JAX traces and lowers it once, so it cannot suit itself to its first caller."""
    cast = wrap(lambda x: checked(x, "float16").astype("float32"))

    def local(x):
        return lax.cond(lax.axis_index("a") == 1, cast, lambda x: -cast(-x), cast(x))

    spec = jax.P("a", "b")
    mapped = jax.jit(jax.shard_map(local, mesh=cpu_mesh(), in_specs=spec, out_specs=spec))
    assert_same(mapped(GOOD), GOOD)
    fails(mapped, BAD, words="1 value does not fit")


def test_shards_that_skip_the_cast_are_not_waited_for():
    def local(x):
        cast = lambda x: checked(x, "float16").astype("float32")  # noqa: E731
        return lax.cond(lax.axis_index("a") == 1, cast, lambda x: x, x)

    spec = jax.P("a", "b")
    mapped = jax.jit(jax.shard_map(local, mesh=cpu_mesh(), in_specs=spec, out_specs=spec))
    assert_same(mapped(BAD[::-1]), BAD[::-1])
    fails(mapped, BAD, words="1 value does not fit")


def test_check_stores_no_mask():
    x = normal(1024, 1024)
    assert temporary_bytes(lambda x: checked(x, "float16"), x) < x.size // 16


def test_cannot_be_exported():
    with pytest.raises(ValueError, match=r"overflow='raise' cannot be exported.*stats"):
        export.export(jax.jit(lambda x: checked(x, "float16")))(jnp.ones(2))
