"""Scaled casts under vmap, grad and sharding, and what they store once compiled."""

import jax
import numpy as np
import pytest
from helpers import (
    assert_same,
    collectives,
    compiled,
    cpu_mesh,
    normal,
    temporary_bytes,
)
from narrow_cases import drawn, values
from ptx import xla
from scaled_cases import COMMON, check, f32

from jaxcast import (
    ScaledFormat,
    dequantize,
    fake_quantize,
    quantize,
    stats,
)

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("format", COMMON, ids=str)
def test_vmap_and_derivatives(format):
    x = normal(3, 6, 20) * f32([1, 100, 1e-40])[:, None, None]
    q = jax.vmap(lambda x: quantize(x, format))(x)
    want = np.stack([dequantize(check(row, format)) for row in x])
    assert_same(dequantize(q), want)
    assert_same(jax.vmap(dequantize)(q), want)
    fake = lambda x: fake_quantize(x, format)  # noqa: E731
    assert_same(jax.vmap(fake, 2, 2)(x.transpose(1, 2, 0)), want.transpose(1, 2, 0))
    assert_same(jax.grad(lambda x: (fake(x) * x[::-1]).sum())(x[0]), (x[0] + want[0])[::-1])
    gradient = jax.grad(lambda q: dequantize(q).sum(), allow_int=True)(quantize(x[0], format))
    total = (gradient.scale.astype(f32) * q.scale[0].astype(f32)).sum()
    np.testing.assert_allclose(total, want[0].sum(), atol=0.1)


def test_given_scales_have_no_derivative_and_can_be_mapped():
    fake = lambda scale: fake_quantize(f32([1, 2.2]), ScaledFormat("int8"), scale=scale)  # noqa: E731
    assert jax.vmap(fake)(f32([0.5, 2])).tolist() == [[1, 2], [0, 2]]
    assert jax.grad(lambda scale: fake(scale).sum())(0.5) == 0


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("format", COMMON, ids=str)
def test_sharded(format, axis_type):
    host, mesh = normal(8, 48), cpu_mesh(axis_type)
    x, want = jax.device_put(host, jax.NamedSharding(mesh, jax.P("a", "b"))), check(host, format)
    q = quantize(x, format)
    jax.tree.map(assert_same, q, want)
    for got in (dequantize(q), fake_quantize(x, format)):
        assert_same(got, dequantize(want))
        assert got.sharding.is_equivalent_to(x.sharding, 2)
    assert stats(x, format).inexact == stats(host, format).inexact
    assert not collectives(compiled(dequantize, q))
    if format.block not in (None, -1):
        assert not collectives(compiled(lambda x: quantize(x, format), x))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    ("format", "shape", "spec"),
    [
        (ScaledFormat("float8_e4m3fn", (128, 128)), (768, 256), jax.P(("a", "b"))),
        ("nvfp4", (64, 480), jax.P(None, ("a", "b"))),
        (ScaledFormat("uint4", 32, zero_point=True), (64, 480), jax.P("a", "b")),
    ],
    ids=str,
)
def test_dequantizing_blocks_that_straddle_shards_moves_nothing(format, shape, spec, axis_type):
    q = drawn(format, shape)
    sharded = q.to_device(jax.NamedSharding(cpu_mesh(axis_type), spec))
    got = dequantize(sharded)
    assert_same(got, values(q).astype(np.float32))
    assert got.sharding.is_equivalent_to(sharded.data.sharding, 2)
    assert not collectives(compiled(dequantize, sharded))
    assert temporary_bytes(dequantize, sharded) < q.data.size


def test_shard_map_with_a_shared_scale():
    host, format = normal(2, 16), ScaledFormat("int8")
    fake = lambda x, scale: fake_quantize(x, format, scale=scale)  # noqa: E731
    mapped = jax.shard_map(
        fake, mesh=cpu_mesh(), in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")
    )
    assert_same(jax.jit(mapped)(host, f32(0.1)), fake(host, f32(0.1)))


@pytest.mark.parametrize("format", [*COMMON, "mxfp8_e4m3", "nvfp4"], ids=str)
def test_stores_only_what_the_scales_need(format):
    x = jax.ShapeDtypeStruct((512, 1024), f32)
    q = jax.eval_shape(lambda x: quantize(x, format), x)
    assert temporary_bytes(dequantize, q) <= 4 * q.scale.size + 4096
    assert temporary_bytes(lambda x: fake_quantize(x, format), x) <= 24 * q.scale.size + 4096


@pytest.mark.parametrize("format", [*COMMON, "mxfp8_e5m2", "nvfp4"], ids=str)
def test_on_an_h100(format, cuda_plugin):
    """The emulator has no reductions, so the scales are given."""
    import h100

    big = jax.eval_shape(lambda x: quantize(x, format), jax.ShapeDtypeStruct((4096, 4096), f32))
    for dtype in ("float32", "bfloat16"):
        q = quantize(normal(8, 64) * f32(10.0 ** np.linspace(-42, 37, 8))[:, None], format)
        arrays, structure = jax.tree.flatten(q)
        back = lambda *xs, s=structure, t=dtype: dequantize(s.unflatten(xs), t)  # noqa: E731
        assert_same(xla.run(back, *arrays), dequantize(q, dtype))
        cost = h100.cost(back, *jax.tree.leaves(big))
        assert cost.temporary_bytes <= 16 * big.scale.size + 4096
