"""Narrow arrays as whole integers."""

import jax
import numpy as np
import pytest
from helpers import assert_same
from product_model import FP4

from jaxcast._matmul.packing import packed, unpacked


@pytest.mark.parametrize("dtype", [FP4, "int4", "uint4", "float8_e8m0fnu", "float8_e5m2"])
def test_packing_keeps_every_code(dtype):
    codes = np.arange(16 if "4" in dtype else 256, dtype="u1")
    arrays = [it.view(dtype) for it in (np.tile(codes, 3).reshape(-1, 3), codes, codes[9:10])]
    arrays[2] = arrays[2].reshape(())
    stored = jax.jit(packed)(arrays)
    assert jax.tree.leaves(stored)[1].nbytes == (8 if "4" in dtype else 256)
    jax.tree.map(assert_same, jax.jit(unpacked)(stored), arrays)
