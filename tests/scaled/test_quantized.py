"""`Quantized` values, and trees of them."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import (
    assert_same,
    cpu_mesh,
    normal,
)
from scaled_cases import AFFINE, COMMON, ROWS, drawn, values_on_host

from jaxcast import (
    Quantized,
    ScaledFormat,
    dequantize,
    quantize,
    tree,
)


@pytest.mark.sweep
@pytest.mark.parametrize("axis", [-1, -2, -3])
@pytest.mark.parametrize("format", [*COMMON, "nvfp4"], ids=str)
def test_shape_size_and_transpose(format, axis):
    q = quantize(normal(2, 5, 7, 9), format, axis=axis)
    assert (q.shape, q.ndim, q.mT.shape) == ((2, 5, 7, 9), 4, (2, 5, 9, 7))
    assert_same(dequantize(q.mT), dequantize(q).mT)
    assert len(jax.tree.structure(q).children()) == 3 + (format == AFFINE)


def test_nbytes_is_packed():
    assert quantize(normal(3, 64), "mxfp4").nbytes == 3 * 32 + 6
    assert quantize(normal(9), AFFINE).nbytes == 5 + 8 + 1


def test_tensor_scale_of_shape_1():
    q = quantize(normal(3, 16), "nvfp4")
    assert_same(
        dequantize(dataclasses.replace(q, tensor_scale=q.tensor_scale[None])), dequantize(q)
    )


@pytest.mark.sweep
def test_trees():
    params = {"w": normal(40, 3), "v": normal(40, 3), "bias": normal(3), "step": np.int32(4)}
    small = jax.jit(lambda p: tree.quantize(p, "nvfp4", axis=0))(params)
    assert [isinstance(small[name], Quantized) for name in params] == [True, True, False, False]
    back = tree.dequantize(small, "bfloat16")
    assert_same(back["w"], dequantize(quantize(params["w"], "nvfp4", axis=0), "bfloat16"))
    assert back["bias"] is small["bias"]
    mask = {"w": False, "v": False, "bias": True, "step": True}
    picked = tree.quantize(params, ROWS, axis=0, mask=mask)
    assert [name for name in params if isinstance(picked[name], Quantized)] == ["bias"]
    noisy = tree.quantize(params, ROWS, axis=0, rounding="stochastic", key=jax.random.key(0))
    assert (noisy["w"].data != noisy["v"].data).any()


ROWS_TO_PICK = np.array([[2, 0], [-1, 2]])
INDICES = [1, np.int32(-1), slice(None, None, -2), ROWS_TO_PICK, (1, ...), (0, slice(None))]
INDICES += [(slice(1, None), 2), (ROWS_TO_PICK, ROWS_TO_PICK[0]), (2, slice(0, 0))]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("format", [*COMMON, "nvfp4"], ids=str)
def test_indexing(format, batched):
    q = drawn(format, (3, 4, 5, 20), batched=batched)
    dense = values_on_host(q)
    for index in INDICES:
        assert q[index].format == q.format
        assert_same(values_on_host(q[index]), dense[index])
    layer, rows = jax.jit(lambda i, rows: (q[i], q[rows, i]))(2, ROWS_TO_PICK)
    assert_same(values_on_host(layer), dense[2])
    assert_same(values_on_host(rows), dense[ROWS_TO_PICK, 2])


@pytest.mark.parametrize(
    "index", [(0, 1), (..., 0), (slice(None), slice(32)), None, True, np.ones(4, bool), [0], 0.0]
)
def test_any_other_index_names_dequantize(index):
    with pytest.raises(IndexError, match="dequantize"):
        drawn("mxfp4", (4, 64))[index]


def test_a_blocked_first_axis_takes_no_index():
    for q in (drawn(ROWS, (4, 64), axis=0), drawn(COMMON[3], (4, 64))):
        with pytest.raises(IndexError, match="dequantize"):
            q[0]


def test_is_neither_an_array_nor_iterable():
    q = drawn("mxfp4", (4, 64))
    for convert in (np.asarray, np.array, lambda q: np.ones(64) * q):
        with pytest.raises(TypeError, match="dequantize"):
            convert(q)
    with pytest.raises(TypeError, match="not iterable"):
        list(q)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    ("format", "columns", "follows"),
    [
        ("nvfp4", 64, ("a", "b")),
        ("nvfp4", 48, ("a", None)),
        ("nvfp4", 56, ("a", None)),  # Its four scales would divide, but the blocks straddle.
        (ROWS, 64, ("a", None)),
        (AFFINE, 64, ("a", "b")),
        (COMMON[3], 64, (None, "b")),
        (ScaledFormat("int8"), 64, ()),
    ],
    ids=str,
)
def test_to_device(format, columns, follows, axis_type):
    mesh, q = cpu_mesh(axis_type), drawn(format, (4, columns))
    sharding = jax.NamedSharding(mesh, jax.P("a", "b"))
    with jax.set_mesh(mesh):
        by_spec = q.to_device(sharding.spec)
    for moved in (q.to_device(sharding), by_spec):
        assert moved.data.sharding == sharding
        for part in jax.tree.leaves(moved)[1:]:
            assert part.sharding == jax.NamedSharding(mesh, jax.P(*follows[: part.ndim]))
        jax.tree.map(assert_same, moved, q)
    if columns == 56:
        assert_same(dequantize(by_spec), values_on_host(q))
