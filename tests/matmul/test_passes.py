"""Each kind of product as a user reaches it, through `autocast` and `simulate`, against NumPy."""

import numpy as np
import pytest
from product_model import CASES, E4M3, assert_close, in_scaled_float16, jitted_products, rounded

from jaxcast import Recipe, autocast, simulate


def transformed(case, transform, *arguments):
    """A function of (x, w). The passes take their weights from the first argument."""
    function = transform(lambda w, x: case.function(x, w, *case.rest), *arguments)
    return lambda x, w: function(w, x)


@pytest.mark.parametrize("name", CASES)
def test_autocast_in_bfloat16(name):
    case = CASES[name]
    got = jitted_products(transformed(case, autocast), *case.arrays())
    want = case.modelled(lambda x, *_: x.astype("bfloat16").astype(float), *case.arrays())
    assert_close(got[:1], want[:1], 1e-6)  # The result feeds no product, so it is not rounded.
    for ours, exact in zip(map(np.asarray, got[1:]), want[1:], strict=True):
        assert ours.dtype == "float32" and (ours == ours.astype("bfloat16")).all()
        # The sum is rounded once, so it moves by half a step of bfloat16 at most.
        np.testing.assert_allclose(ours, exact, rtol=2**-8, atol=1e-6 * np.abs(exact).max())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_autocast_in_float16(name):
    """The activations are past float16's range, and the cotangent is below it."""
    case = CASES[name]

    def extreme(*arrays):
        return [x * np.float32(size) for x, size in zip(arrays, (1e5, 0.3, 1e-12), strict=True)]

    got = case.products(transformed(case, autocast, "float16"), extreme)
    assert_close(got, case.modelled(in_scaled_float16, *extreme(*case.arrays())), 1e-6)
    assert {x.dtype.name for x in got} == {"float32"}


@pytest.mark.parametrize("name", ["ragged, transposed", "transposed, in an odd layout", "grouped"])
def test_simulate(name):
    case, formats = CASES[name], ("bfloat16", E4M3, "float8_e5m2")
    got = case.products(transformed(case, simulate, Recipe(*formats)))
    want = case.modelled(lambda x, part, *_: rounded(x, formats[part], None), *case.arrays())
    assert_close(got, want)
