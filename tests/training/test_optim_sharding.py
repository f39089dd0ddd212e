"""`low_precision` on meshes, and under `vmap`."""

import math
import re

import jax
import numpy as np
import optax
import pytest
from helpers import assert_same, collectives, compiled, cpu_mesh, normal
from optimizer import step_of

from jaxcast import ScaledFormat, quantize
from jaxcast._training.blocks import unsaturated_scales
from jaxcast.optim import low_precision

pytestmark = pytest.mark.sweep

KEY, MX = np.uint32([1, 2]), "mxfp8_e4m3"
FORMATS = [MX, ScaledFormat("uint8", 32, zero_point=True)]


def adam(format):
    """Its decays are powers of two, so that the moments are the same with or without an FMA."""
    return low_precision(optax.adam(2**-7, b1=0.5, b2=0.5), key=KEY, state=format)


def first_step(optimizer):
    return lambda w: step_of(optimizer)(w, optimizer.init(w), w)


def line_mesh(axis_type):
    types = (getattr(jax.sharding.AxisType, axis_type),)
    return jax.make_mesh((4,), ("d",), axis_types=types, devices=jax.devices("cpu"))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_whole_blocks_need_no_communication(format):
    host, step = normal(32, 64).astype("bfloat16"), first_step(adam(format))
    want = jax.jit(step)(host)
    for axis_type in ("Auto", "Explicit"):
        with jax.set_mesh(cpu_mesh(axis_type)):
            w = jax.device_put(host, jax.P("a", "b"))
            executable = compiled(step, w)
            got = executable(w)
        jax.tree.map(assert_same, got, want)
        assert not collectives(executable)
        assert got[1].inner[0].nu.sharding.is_equivalent_to(w.sharding, 2)


def most_elements_moved(executable):
    lines = re.findall(
        r" = (.*) (?:all-\w+|all-to-all|collective-permute)\S*\(", executable.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(lines))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_blocks_that_straddle_shards_gather_nothing_full_size(format):
    """Each of four shards holds 10.75 blocks of a row."""
    host, optimizer = normal(512, 1376).astype("bfloat16"), adam(format)
    step = step_of(optimizer)
    state = jax.jit(step)(host, jax.jit(optimizer.init)(host), host)[1]
    want = jax.jit(step)(host, state, host)
    for axis_type in ("Auto", "Explicit"):
        with jax.set_mesh(line_mesh(axis_type)):
            arguments = jax.tree.map(
                lambda x: jax.device_put(x, jax.P(None, "d") if x.shape == host.shape else jax.P()),
                jax.device_get((host, state, host)),
            )
            executable = compiled(step, *arguments)
            got = executable(*arguments)
        jax.tree.map(assert_same, got, want)
        assert most_elements_moved(executable) < host.size / 8
        assert got[1].inner[0].nu.sharding.is_equivalent_to(arguments[0].sharding, 2)


def test_the_scales_of_straddling_blocks_are_those_of_quantize():
    x = normal(8, 12, 44)
    x[0, 0], x[1, 0], x[2, 0], x[3, 0] = 0, 1e-42, abs(x[2, 0]), -abs(x[3, 0])
    x[4, 0, 0], x[5, 0, 43], x[6, 0, 9] = np.nan, -np.nan, -np.inf
    formats = [
        ScaledFormat("float4_e2m1fn", 16, scale="float8_e4m3fn", tensor_scale=True),
        ScaledFormat("int8", (8, 16), zero_point=True),
        ScaledFormat("float8_e5m2", (-1, 8), scale="float8_e8m0fnu"),
    ]
    with jax.set_mesh(cpu_mesh("Explicit")):
        sharded = jax.device_put(x, jax.P(None, "a", "b"))
        got = jax.jit(lambda x: [unsaturated_scales(x, format) for format in formats])(sharded)
    want = jax.jit(lambda x: [quantize(x, format, scale_rounding="up") for format in formats])(x)
    for scales, q in zip(got, want, strict=True):
        assert len(scales) == len(jax.tree.leaves(q)) - 1
        for name, part in scales.items():
            assert_same(part, getattr(q, name))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_each_shard_of_a_shard_map_steps_as_a_row_of_a_vmap_does(format):
    """The middle parameter is replicated, and must stay so."""
    optimizer = adam(format)
    rows, shared = normal(4, 2, 32).astype("bfloat16"), normal(32).astype("bfloat16")

    def step(row, shared):
        params, state = first_step(optimizer)([row, shared, -row])
        mu, nu = state.inner[0].mu, state.inner[0].nu
        return (params[::2], mu[::2], nu[::2]), (params[1], mu[1], state.scales["2"], state.key)

    want = jax.jit(jax.vmap(step, (0, None), (0, None)))(rows, shared)
    specs = jax.P("d"), jax.P()
    mapped = jax.shard_map(step, mesh=line_mesh("Auto"), in_specs=specs, out_specs=specs)
    got = jax.jit(mapped)(rows.reshape(8, 32), shared)
    jax.tree.map(lambda a, b: assert_same(np.reshape(a, b.shape), b), jax.device_get(got), want)
