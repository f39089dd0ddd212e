"""The route that a GPU takes for a product with a `Quantized` weight: its values and its memory."""

import jax
import jax.numpy as jnp
import pytest
from helpers import normal
from narrow_cases import (
    BY_CHANNEL,
    INT4,
    OUT_IN,
    SQUARES,
    assert_product,
    dot,
    drawn,
    gradient,
    matrix_numbers,
    values,
    weight_for,
)

from jaxcast import ScaledFormat, dequantizing, quantize


@pytest.mark.parametrize(
    ("format", "shape", "summed", "rows"),
    [
        ("nvfp4", (40, 40), 1, 3),
        (INT4, (40, 40), 0, 2),
        ("mxfp8_e4m3", (40, 40), 0, 1),
        (BY_CHANNEL, (5, 1), 1, 2),
        (INT4, (40, 40), 0, 11),
        pytest.param("mxfp4", (40, 40), 1, 16, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_the_sum_that_a_gpu_takes(format, shape, summed, rows, as_on_a_gpu):
    as_on_a_gpu()
    q, x, numbers = (
        drawn(format, shape, summed),
        normal(rows, shape[summed]),
        matrix_numbers(summed),
    )
    got = jax.jit(lambda x, q: dot(x, q, numbers))(x, q)
    assert_product(got, x, values(q), numbers)


@pytest.mark.usefixtures("cuda_plugin")
@pytest.mark.parametrize(
    ("format", "summed", "rows"),
    [
        ("nvfp4", 1, 1),
        ("nvfp4", 0, 8),
        ("mxfp4", 1, 8),
        ("mxfp8_e4m3", 0, 1),
        (INT4, 0, 4),
        (INT4, 1, 1),
        (SQUARES, 1, 4),
        (BY_CHANNEL, 0, 1),
    ],
    ids=str,
)
def test_h100_decodes_inside_the_sum(format, summed, rows):
    import h100

    q = weight_for(format, (2048, 2048), summed)
    x = jax.ShapeDtypeStruct((rows, 2048), jnp.bfloat16)
    cost = h100.cost(lambda x, q: dot(x, q, matrix_numbers(summed), "bfloat16"), x, q)
    assert cost.temporary_bytes < 2048 * 2048 / 2, cost


@pytest.mark.usefixtures("cuda_plugin")
@pytest.mark.parametrize("format", ["nvfp4", BY_CHANNEL], ids=str)
def test_h100_gradient_of_few_rows_stores_no_weight(format):
    import h100

    x = jax.ShapeDtypeStruct((2, 2048), jnp.bfloat16)
    cost = h100.cost(gradient, x, drawn(format, (2048, 2048)))
    assert cost.temporary_bytes < 2048 * 2048 / 2, cost


@pytest.mark.usefixtures("cuda_plugin")
@pytest.mark.parametrize("element", ["int8", "float8_e4m3fn"])
def test_h100_keeps_elements_narrow_when_scales_can_wait(element):
    import h100

    q = drawn(ScaledFormat(element, -1), (4096, 4096))
    x = jax.ShapeDtypeStruct((64, 4096), jnp.bfloat16)
    cost = h100.cost(lambda x, q: dot(x, q, OUT_IN, "bfloat16", precision=None), x, q)
    assert cost.temporary_bytes < 4096 * 4096, cost


@pytest.mark.usefixtures("cuda_plugin")
@pytest.mark.parametrize(
    ("format", "summed"),
    [
        ("nvfp4", 0),
        ("nvfp4", 1),
        (INT4, 0),
        (SQUARES, 1),
        (BY_CHANNEL, 0),
        (ScaledFormat("float4_e2m1fn", -1), 1),
    ],
    ids=str,
)
def test_h100_stores_no_weight_for_16_rows(format, summed):
    import h100

    axis = -1 if format == SQUARES else summed
    q = jax.eval_shape(lambda: quantize(jnp.ones((4096, 4096)), format, axis=axis))
    x = jax.ShapeDtypeStruct((16, 4096), jnp.bfloat16)
    numbers = matrix_numbers(summed)
    cost = h100.cost(lambda x, q: dot(x, q, numbers, "bfloat16", precision=None), x, q)
    assert cost.temporary_bytes < 4096 * 4096 / 2, cost


@pytest.mark.usefixtures("cuda_plugin")
@pytest.mark.parametrize(
    ("format", "case", "rows", "bytes_per_weight"),
    [
        ("nvfp4", "taken", 16, 0.5),
        ("nvfp4", "ragged", 16, 0.5),
        ("nvfp4", "ragged_gradient", 16, 0.5),
        ("int8 by channel", "ragged_gradient", 16, 0.5),
        ("int4 in groups", "taken", 2, 0.5),
        ("int4 in groups", "ragged", 256, 4),
    ],
)
def test_h100_stores_at_most_one_of_16_experts(format, case, rows, bytes_per_weight):
    import experts

    stored = experts.h100_temporary_bytes(dequantizing(getattr(experts, case)), format, rows)
    assert stored < bytes_per_weight * experts.INPUTS * experts.OUTPUTS


@pytest.mark.usefixtures("cuda_plugin")
def test_h100_copies_no_expert_that_16_rows_share():
    import experts

    stored = experts.h100_temporary_bytes(dequantizing(lambda w, x, i: x @ w[i[0]]), "nvfp4", 16)
    assert stored < experts.INPUTS * experts.OUTPUTS / 2
