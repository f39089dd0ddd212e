"""Under a recipe that rounds the rows to int8, the CPU's kernel multiplies integers."""

from unittest import mock

import jax
import numpy as np
import pytest
from helpers import normal
from jax import lax
from narrow_cases import INT4, OUT_IN, assert_product, drawn, matrix_numbers, values

from jaxcast import Recipe, ScaledFormat, dequantizing, dot_general, quantize
from jaxcast._backends import libraries
from jaxcast._matmul.routes.frozen import kernel_call

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not libraries.is_usable("cpu"), reason="needs the CPU library"
)
BLOCKS = pytest.mark.parametrize("block", [-1, 32])


def recipe(block):
    return Recipe(ScaledFormat("int8", block), None, None)


def rounded(x, block):
    return values(quantize(x, ScaledFormat("int8", block)))


def run(function, *arguments):
    """The result, and for each call of the kernel whether its rows are int8."""
    with mock.patch.object(kernel_call, "description", wraps=kernel_call.description) as spy:
        result = jax.jit(function)(*arguments)
    return result, [call.args[1]["row_block"] > 0 for call in spy.call_args_list]


@BLOCKS
@pytest.mark.parametrize(
    ("format", "summed"), [("nvfp4", 0), (ScaledFormat("int8", -1), 1)], ids=str
)
def test_a_dot_under_vmap(block, format, summed):
    q, x, numbers = drawn(format, (72, 72), summed), normal(2, 5, 72), matrix_numbers(summed)

    def product(x, q):
        return dot_general(x, q, numbers, recipe=recipe(block))

    got, rows = run(jax.vmap(product, (0, None)), x, q)
    assert rows == [True]
    assert_product(got.reshape(10, 72), rounded(x, block).reshape(10, 72), values(q), numbers)


@pytest.mark.sweep
@pytest.mark.parametrize(("scale", "rule"), [("bfloat16", None), ("float32", "toward_zero")])
def test_other_scales(scale, rule):
    q, x, format = drawn(INT4, (8, 72)), normal(3, 72), ScaledFormat("int8", 16, scale=scale)
    recipe = Recipe(format, None, None, scale_rounding=rule)
    got, rows = run(lambda x, q: dot_general(x, q, OUT_IN, recipe=recipe), x, q)
    assert rows == [True]
    assert_product(got, values(quantize(x, format, scale_rounding=rule)), values(q), OUT_IN)


def test_rows_are_not_rounded_without_a_recipe():
    q, x = drawn(INT4, (8, 64)), normal(3, 64)
    got, rows = run(lambda x, q: dot_general(x, q, OUT_IN), x, q)
    assert rows == [False]
    assert_product(got, x, values(q), OUT_IN)


@BLOCKS
@pytest.mark.sweep
def test_a_ragged_dot(block):
    q, x = drawn(INT4, (3, 64, 9), 1), normal(7, 64)
    product = dequantizing(lax.ragged_dot, recipe=recipe(block))
    got, rows = run(product, x, q, np.int32([2, 0, 4]))
    assert rows == [True]
    for group, expert in [(slice(0, 2), 0), (slice(2, 6), 2)]:
        assert_product(got[group], rounded(x, block)[group], values(q)[expert], matrix_numbers(0))
    assert not got[6].any()


@pytest.mark.sweep
@pytest.mark.parametrize("summed", [(1, 2), (2, 1)], ids=str)
def test_blocks_follow_the_order_of_the_summed_axes(summed):
    q, x = drawn(ScaledFormat("int8", 8), (5, 6, 16)), normal(3, 6, 16)
    numbers, order = ((summed, summed), ((), ())), (0, *summed)
    got, _ = run(lambda x, q: dot_general(x, q, numbers, recipe=recipe(32)), x, q)
    rows, weights = (it.transpose(order).reshape(-1, 96) for it in (x, values(q)))
    assert_product(got, rounded(rows, 32), weights, OUT_IN)


@BLOCKS
@pytest.mark.sweep
def test_a_row_that_is_not_finite_spoils_only_itself(block):
    q, x = drawn(INT4, (8, 64)), normal(4, 64).copy()
    x[1, 3], x[2, 40], x[3] = np.nan, np.inf, 0
    got, _ = run(lambda x, q: dot_general(x, q, OUT_IN, recipe=recipe(block)), x, q)
    assert np.isnan(got[1]).all()
    assert_product(got, rounded(x, block), values(q), OUT_IN)


@BLOCKS
@pytest.mark.sweep
def test_the_backward_product(block):
    q, x, g = drawn(INT4, (64, 40)), normal(3, 40), normal(3, 64)
    both = Recipe(ScaledFormat("int8", block), None, ScaledFormat("int8", block))

    def backward(x, q, g):
        return jax.vjp(lambda x: dot_general(x, q, OUT_IN, recipe=both), x)[1](g)[0]

    got, rows = run(backward, x, q, g)
    assert set(rows) == {True}
    assert_product(got, rounded(g, block), values(q), matrix_numbers(0))
