"""A `Quantized` that is transposed, reshaped or sliced holds the moved values, or is refused."""

import itertools

import jax
import numpy as np
import pytest
from helpers import assert_same, cpu_mesh
from scaled_cases import AFFINE, COMMON, E4M3, ROWS, drawn, values_on_host

from jaxcast import ScaledFormat
from jaxcast._scaled import moves

SHAPE = 2, 6, 32
WHOLE_AFFINE = ScaledFormat("int8", zero_point=True)
WHOLE_TWICE = ScaledFormat("int8", scale=E4M3, tensor_scale=True)
SHAPES = [(12, 32), (2, 192), (384,), (2, 6, 2, 16), (2, 6, 8, 4), (1, 2, 1, 6, 32, 1), (3, 4, 32)]
SHAPES += [(2, 3, 2, 32), (2, 8, 24), (2, 2, 3, 32)]
SLICES = [np.s_[1:, ::2, :], np.s_[:, 4:, 16:], np.s_[:, :5, :27], np.s_[:, 1:3, 17:23:2]]
SLICES += [np.s_[:, :, 3:], np.s_[:, :, ::2]]


def made(format, axis=-1, batched=False):
    return drawn(format, SHAPE, axis, batched)


def sliced(q, index):
    bounds = [item.indices(length) for item, length in zip(index, q.shape, strict=True)]
    return moves.sliced(q, *zip(*bounds, strict=True))


@pytest.mark.parametrize(
    ("format", "axis", "batched"),
    [
        *((format, -1, False) for format in [*COMMON, "nvfp4"]),
        *((format, -2, False) for format in [ROWS, ScaledFormat("int8", 4)]),
        *((format, -1, True) for format in ["nvfp4", WHOLE_AFFINE, WHOLE_TWICE]),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_every_move_that_is_made_is_right(format, axis, batched):
    q = made(format, axis, batched)
    dense = values_on_host(q)

    @jax.jit
    def moved(q):
        return [
            *(moves.transposed(q, order) for order in itertools.permutations(range(3))),
            *(moves.reshaped(q, shape) for shape in SHAPES),
            *(sliced(q, index) for index in SLICES),
        ]

    wanted = [dense.transpose(order) for order in itertools.permutations(range(3))]
    wanted += [dense.reshape(shape) for shape in SHAPES] + [dense[index] for index in SLICES]
    pairs = [pair for pair in zip(moved(q), wanted, strict=True) if pair[0] is not None]
    assert len(pairs) >= 12
    for got, want in pairs:
        assert_same(values_on_host(got), want)


def layout(move, q, *arguments):
    result = jax.eval_shape(lambda q: move(q, *arguments), q)
    return None if result is None else (result.format, result.axis)


def test_the_format_is_kept_where_it_can_be():
    q = made("nvfp4")
    assert layout(moves.transposed, q, (2, 0, 1)) == ("nvfp4", -3)
    assert layout(moves.reshaped, q, (2, 6, 2, 16)) == ("nvfp4", -1)
    assert layout(moves.reshaped, q, (384, 1)) == ("nvfp4", -2)
    assert layout(sliced, q, np.s_[:, ::2, 16:]) == ("nvfp4", -1)
    assert layout(moves.reshaped, made(ROWS), (2, 192)) == (ScaledFormat("int8", 32), -1)
    assert layout(moves.reshaped, made(ROWS), (12, 4, 8)) == (ScaledFormat("int8", (-1, -1)), -1)
    assert layout(moves.reshaped, made(WHOLE_AFFINE, batched=True), (2, 192)) == (WHOLE_AFFINE, -1)


def test_a_move_that_cuts_blocks_is_refused():
    assert layout(moves.reshaped, made(COMMON[3]), (2, 192)) is None
    assert layout(moves.reshaped, made(ROWS), (2, 8, 24)) is None
    assert layout(sliced, made(AFFINE), np.s_[:, :, 3:]) is None
    assert layout(sliced, made(AFFINE), np.s_[:, :, ::2]) is None
    assert layout(moves.transposed, made("nvfp4", batched=True), (2, 1, 0)) is None


def test_on_an_explicit_mesh_where_a_moved_block_straddles_shards():
    host = drawn("nvfp4", (4, 64))
    dense = values_on_host(host)

    def moved(q):
        return (
            sliced(q, np.s_[:, 16:32]),
            moves.reshaped(q, (4, 2, 32)),
            moves.transposed(q, (1, 0)),
        )

    with jax.set_mesh(cpu_mesh("Explicit")):
        results = jax.jit(moved)(host.to_device(jax.P("a", "b")))
    for got, want in zip(results, [dense[:, 16:32], dense.reshape(4, 2, 32), dense.T], strict=True):
        assert_same(values_on_host(got), want)
    assert results[1].scale.sharding.spec == jax.P("a", "b", None)
