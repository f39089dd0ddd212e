"""A convolution with `Quantized` weights, whose wide copy the CPU's kernel makes."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import normal
from jax import lax
from narrow_cases import INT4, drawn, rounded_values

from jaxcast import ScaledFormat, dequantizing
from jaxcast._backends import libraries

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not libraries.is_usable("cpu"), reason="needs the CPU library"
)


@pytest.mark.parametrize(
    ("layout", "format", "axis", "dtype"),
    [
        ("HWIO", "nvfp4", 2, "float32"),
        ("OIHW", INT4, 1, "bfloat16"),
        pytest.param("HWIO", "mxfp8_e4m3", 2, "float16", marks=pytest.mark.sweep),
        pytest.param("HWIO", "mxfp4", 3, "float32", marks=pytest.mark.sweep),
        pytest.param("OIHW", "nvfp4", 1, "float32", marks=pytest.mark.sweep),
        pytest.param(
            "OIHW", ScaledFormat("int8", (-1, -1, -1)), 3, "float32", marks=pytest.mark.sweep
        ),
        pytest.param(
            "HWIO", ScaledFormat("int8", (-1, -1, -1)), 2, "float32", marks=pytest.mark.sweep
        ),
    ],
    ids=str,
)
def test_unit_images_give_the_weights(layout, format, axis, dtype):
    lengths = {"H": 2, "W": 3, "I": 40, "O": 5}
    q = dataclasses.replace(drawn(format, [lengths[it] for it in layout], axis), dtype=dtype)

    @dequantizing
    def convolve(x, w):
        numbers = "NHWC", layout, "NHWC"
        return lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=numbers)

    x = np.eye(240, dtype=dtype).reshape(240, 2, 3, 40)
    lowered = jax.jit(convolve).lower(x, q)
    assert libraries.PRODUCT_TARGET in lowered.as_text()
    want = rounded_values(q, [dtype]).transpose([layout.index(it) for it in "HWIO"])
    np.testing.assert_array_equal(lowered.compile()(x, q).reshape(want.shape), want)


@pytest.mark.sweep
def test_stacked_layers_under_scan_vmap_and_grad():
    stack, x = drawn("nvfp4", (3, 16, 16, 3), 2), normal(2, 1, 16, 7)

    def total(x, stack):
        def layer(x, w):
            return jax.numpy.tanh(lax.conv(x, w, (1,), "SAME")), None

        return lax.scan(layer, x, stack)[0].sum()

    got = jax.vmap(jax.grad(dequantizing(total)), (0, None))(x, stack)
    want = jax.vmap(jax.grad(total), (0, None))(x, np.float32(rounded_values(stack, ["float32"])))
    np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())
