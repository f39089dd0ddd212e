"""The 6-bit floats and float8_e5m3fnu.: the corners that the sweeps do not single out."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEWER, assert_same, hard, normal, temporary_bytes
from scaled_cases import check

import jaxcast
from jaxcast import astype, reference, round_to, stats
from jaxcast._formats.scaled import NAMED

E2M3, E3M2, E5M3 = "float6_e2m3fn", "float6_e3m2fn", "float8_e5m3fnu"
INF, NAN = math.inf, math.nan
AROUND_ZERO = np.float32([-0.0, -1e-45, -1e-7, -3, -INF, 1e-7, 1e9, INF, NAN])

needs_storage = pytest.mark.skipif(not NEWER, reason="this JAX cannot store them")


def test_the_version_decides_whether_they_are_stored():
    assert len(NEWER) == (3 if jax.__version_info__ >= (0, 12, 2) else 0)


@pytest.mark.skipif(bool(NEWER), reason="this JAX stores them")
@pytest.mark.parametrize("name", [E2M3, E3M2, E5M3])
def test_an_older_jax_names_the_version(name):
    x = np.ones(2, "float32")
    calls = [
        lambda: astype(x, name),
        lambda: astype(x.astype(name), "float32"),
        lambda: jaxcast.tree.astype([x], name),
        lambda: jaxcast.explain("float32", name),
        lambda: jaxcast.quantize(x, "mxfp6_e2m3"),
    ]
    for call in calls:
        with pytest.raises((TypeError, ValueError), match=r"needs jax 0\.12\.2"):
            call()


@pytest.mark.parametrize(
    ("overflow", "want"),
    [
        ("nonfinite", [0, NAN, NAN, NAN, NAN, 0, NAN, NAN, NAN]),
        ("saturate", [0, 0, 0, 0, 0, 0, 114688, 114688, NAN]),
        ("saturate_keep_inf", [0, 0, 0, 0, NAN, 0, 114688, NAN, NAN]),
    ],
)
def test_every_negative_is_out_of_e5m3fnu_s_range(overflow, want):
    assert_same(round_to(AROUND_ZERO, E5M3, overflow=overflow), np.float32(want))
    assert_same(
        reference.astype(AROUND_ZERO, E5M3, overflow=overflow).astype("f"), np.float32(want)
    )
    if NEWER:
        assert_same(astype(AROUND_ZERO, E5M3, overflow=overflow), np.array(want, E5M3))


def test_counts_and_raise():
    assert dataclasses.astuple(stats(AROUND_ZERO, E5M3)) == (9, 1, 6, 1, 7)
    assert dataclasses.astuple(stats(np.float32([8, 7.5, 0.01]), E2M3)) == (3, 0, 1, 1, 2)
    with pytest.raises(jaxcast.CastError, match=r"6 values .* the first is -1e-45 at index \(1,\)"):
        round_to(AROUND_ZERO, E5M3, overflow="raise")


@needs_storage
def test_raise_shows_a_6_bit_value():
    with pytest.raises(jaxcast.CastError, match=r"the first is -1\.5 at index \(1,\)"):
        astype(jnp.asarray(np.array([1, -1.5], E2M3)), "uint8", overflow="raise")


@needs_storage
def test_overflow_is_not_zero():
    """XLA's own convert turns 8.0 into 0."""
    assert astype(jnp.array([8.0, -1e9]), E2M3).tolist() == [7.5, -7.5]
    assert "-> 7.5" in jaxcast.explain("float32", E2M3)


@needs_storage
@pytest.mark.parametrize("size", [5, 129, 2000])
def test_a_constant_result_does_not_crash_xla(size):
    wide = normal(size)
    narrow = reference.astype(wide, E3M2)

    def casts():
        back = astype(narrow, "float32", backend="inline")
        return [astype(wide, E3M2), astype(narrow, E3M2), astype(3.1, E3M2), back]

    want = [narrow, narrow, np.array(3, E3M2), narrow.astype("float32")]
    jax.tree.map(assert_same, jax.jit(casts)(), want)


@needs_storage
@pytest.mark.parametrize("backend", ["stablehlo", "inline"])
def test_the_rounding_of_a_plain_convert_before_is_kept(backend):
    x = normal(2000)
    got = jax.jit(lambda x: astype(x.astype(E2M3), "float32", backend=backend))(x)
    assert_same(got, reference.astype(x, E2M3).astype("float32"))


@needs_storage
def test_inline_and_derivatives():
    x = hard("float32", limit=300)
    casts = jax.jit(lambda x: [astype(x, name, rounding="up", backend="inline") for name in NEWER])
    for name, got in zip(NEWER, casts(x), strict=True):
        assert_same(got, reference.astype(x, name, rounding="up"), x)
    total = lambda x: (astype(astype(x, E2M3), "float32") * 1.3).sum()  # noqa: E731
    assert jax.jit(jax.grad(total))(jnp.ones(2)).tolist() == [1.25, 1.25]


@needs_storage
def test_a_round_trip_needs_no_temporary():
    assert temporary_bytes(lambda x: astype(astype(x, E2M3), "float32"), normal(2**14)) == 0


@needs_storage
@pytest.mark.parametrize("name", ["mxfp6_e2m3", "mxfp6_e3m2"])
@pytest.mark.sweep
def test_mxfp6_is_stored(name):
    x = normal(3, 40) ** 3
    q = check(x, NAMED[name])
    assert (q.format, q.nbytes) == (name, 90 + 6)
    narrow = jax.jit(lambda: jaxcast.dequantize(q, E2M3))()
    assert_same(narrow, reference.astype(jaxcast.dequantize(q), E2M3))
    rows = jax.jit(lambda i: jaxcast.dequantize(q[i]))(np.array([2, 0]))
    assert_same(rows, np.asarray(jaxcast.dequantize(q))[[2, 0]])


@needs_storage
def test_an_empty_result_does_not_crash_xla():
    empty = jnp.zeros((0, 40))
    assert_same(astype(empty, E2M3), np.zeros((0, 40), E2M3))
    q = jaxcast.quantize(empty, "mxfp6_e2m3")
    assert (q.format, q.data.dtype, q.scale.shape) == ("mxfp6_e2m3", E2M3, (0, 2))
    assert_same(jaxcast.dequantize(q), empty)
