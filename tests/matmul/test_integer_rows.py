"""Under a recipe that rounds the rows to int8, the CPU's kernel is given them as integers."""

import re

import jax
import numpy as np
import pytest
from helpers import normal
from jax import lax
from narrow_cases import INT4, OUT_IN, assert_product, drawn, matrix_numbers, values

from jaxcast import Recipe, ScaledFormat, dequantizing, dot_general, quantize
from jaxcast._backends import libraries

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not libraries.is_usable("cpu"), reason="needs the CPU library"
)
BLOCKS = pytest.mark.parametrize("block", [-1, 32])


def recipe(block):
    return Recipe(ScaledFormat("int8", block), None, None)


def rounded(x, block):
    return values(quantize(x, ScaledFormat("int8", block)))


def run(function, *arguments):
    """The result, and the dtype of the rows in each call of the kernel."""
    lowered = jax.jit(function).lower(*arguments)
    call = rf"custom_call @{libraries.PRODUCT_TARGET}\(.*? : \(tensor<\d+x\d+x(\w+)>"
    return lowered.compile()(*arguments), re.findall(call, lowered.as_text())


@BLOCKS
@pytest.mark.parametrize(
    ("format", "summed"), [("nvfp4", 0), (ScaledFormat("int8", -1), 1)], ids=str
)
def test_a_dot_under_vmap(block, format, summed):
    q, x, numbers = drawn(format, (72, 72), summed), normal(2, 5, 72), matrix_numbers(summed)

    def product(x, q):
        return dot_general(x, q, numbers, recipe=recipe(block))

    got, rows = run(jax.vmap(product, (0, None)), x, q)
    assert rows == ["i8"]
    assert_product(got.reshape(10, 72), rounded(x, block).reshape(10, 72), values(q), numbers)


def test_rows_are_not_rounded_without_a_recipe():
    q, x = drawn(INT4, (8, 64)), normal(3, 64)
    got, rows = run(lambda x, q: dot_general(x, q, OUT_IN), x, q)
    assert rows == ["f32"]
    assert_product(got, x, values(q), OUT_IN)


@BLOCKS
@pytest.mark.sweep
def test_a_ragged_dot(block):
    q, x = drawn(INT4, (3, 64, 9), 1), normal(7, 64)
    product = dequantizing(lax.ragged_dot, recipe=recipe(block))
    got, rows = run(product, x, q, np.int32([2, 0, 4]))
    assert rows == ["i8"]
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
    assert set(rows) == {"i8"}
    assert_product(got, rounded(g, block), values(q), matrix_numbers(0))
