"""Products that read some entries of a stack of weights: picked experts, and ragged dots."""

import dataclasses

import numpy as np
import pytest
from helpers import normal
from narrow_cases import INT4, assert_product, drawn, float32_products, values  # noqa: F401

from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.layer import under_recipe
from jaxcast._matmul.operations import Dot


@pytest.mark.parametrize("format", ["nvfp4", INT4], ids=str)
def test_a_flat_index_of_any_rank_picks_entries_of_several_axes(format):
    q, x = drawn(format, (2, 3, 8, 32)), normal(2, 32)
    layer, numbers = np.array([[5, 0], [2, 3]], np.int32), (((1,), (3,)), ((0,), (0,)))
    params = {"dimension_numbers": numbers, "precision": None, "preferred_element_type": None}
    frozen = Frozen(dataclasses.replace(q, dtype=x.dtype), layer, indexed=2)
    got = under_recipe(Dot(tuple(params.items())), None, [x, frozen], weight=1, key=None)
    assert_product(got, x, values(q).reshape(6, 8, 32)[layer], numbers)
