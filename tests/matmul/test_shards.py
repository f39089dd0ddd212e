"""Products with a `Quantized` weight in a program that is split among devices."""

import functools
import math
import re

import jax
import pytest
from helpers import cpu_mesh, normal
from jax import lax
from narrow_cases import (
    INT4,
    OUT_IN,
    SQUARES,
    assert_product,
    dot,
    drawn,
    matrix_numbers,
    values,
    weight_for,
)

from jaxcast._backends import choice, libraries


@pytest.fixture(params=["kernel", "no_kernel"])
def route(request, monkeypatch):
    if request.param == "no_kernel":
        monkeypatch.setattr(choice, "has_product_kernel", lambda platform: False)
    elif jax.default_backend() != "cpu" or not libraries.is_usable("cpu"):
        pytest.skip("needs the CPU library")
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def takes_kernel(function, *arguments):
    return libraries.PRODUCT_TARGET in jax.jit(function).lower(*arguments).as_text()


def largest_exchange(executable):
    """The most elements of any array that passes between devices."""
    lines = re.findall(
        r"= (.*) (?:all-\w+|collective-permute|reduce-scatter)[\w-]*\(", executable.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(lines))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    ("format", "summed", "split", "rows"),
    [("nvfp4", 1, 1, 1), (INT4, 0, 0, 2), (INT4, 0, 1, 1), (SQUARES, 1, 0, 2), (INT4, 1, 1, 9)],
    ids=str,
)
def test_no_weight_moves_between_devices(axis_type, format, summed, split, rows):
    """Each shard has 120 of the 480 rows or columns, so every kind of block straddles two."""
    mesh, numbers = cpu_mesh(axis_type), matrix_numbers(summed)
    q, x = weight_for(format, (480, 480), summed), normal(rows, 480)
    spec = jax.P(None, ("a", "b")) if split else jax.P(("a", "b"), None)
    with jax.set_mesh(mesh):
        product, sharded = (
            jax.jit(lambda x, q: dot(x, q, numbers)),
            q.to_device(jax.NamedSharding(mesh, spec)),
        )
        got = product(x, sharded)
        executable = product.lower(x, sharded).compile()
    assert_product(got, x, values(q), numbers)
    assert largest_exchange(executable) <= 4 * rows * 480
    if rows <= 8:
        assert executable.memory_analysis().temp_size_in_bytes < 480 * 120
    if axis_type == "Explicit":
        assert got.sharding.spec == jax.P(None, None if split == summed else ("a", "b"))


def test_shard_map(route):
    q, x = drawn("mxfp4", (8, 128)), normal(2, 128)
    specs = jax.P(None, "b"), jax.P("a", "b")

    @functools.partial(jax.shard_map, mesh=cpu_mesh(), in_specs=specs, out_specs=jax.P(None, "a"))
    def product(x, q):
        return lax.psum(dot(x, q), "b")

    assert takes_kernel(product, x, q) == (route == "kernel")
    assert_product(jax.jit(product)(x, q), x, values(q), OUT_IN)
