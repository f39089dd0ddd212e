"""A bool is True, and so 1, whichever byte other than zero holds it."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import assert_same

from jaxcast import astype, reference, stats, tree

BYTES = np.arange(259).astype(np.uint8)
ODD, PLAIN = BYTES.view(bool), BYTES != 0
TARGETS = "float32", "bfloat16", "float8_e8m0fnu", "float4_e2m1fn", "int2", "uint8", "int64"


@pytest.mark.parametrize("as_constant", [False, True], ids=["argument", "constant"])
def test_casts(as_constant, backends, x64):
    def casts(x):
        names = [*backends, "inline"]
        return [[astype(x, target, backend=name) for name in names] for target in TARGETS]

    results = jax.jit(lambda: casts(ODD))() if as_constant else jax.jit(casts)(ODD)
    for target, by_backend in zip(TARGETS, results, strict=True):
        for got in (*by_backend, reference.astype(ODD, target)):
            assert_same(got, PLAIN.astype(np.float32).astype(target))


def test_stats_and_raise():
    assert dataclasses.astuple(stats(ODD, "float8_e8m0fnu")) == (259, 0, 2, 0, 2)  # the zeros
    assert (astype(ODD[1:256], "float8_e8m0fnu", overflow="raise") == 1).all()


def test_sums():
    for total in (tree.add(ODD, ODD), tree.add(np.zeros(259, np.int32), ODD)):
        assert total.tolist() == PLAIN.tolist()
    assert tree.add(np.zeros(259, np.float32), ODD).tolist() == PLAIN.tolist()
