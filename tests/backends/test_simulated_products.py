"""The CPU's products with narrow weights, in each instruction set, under ASan and UBSan."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
import sanitized
from helpers import normal, pack
from narrow_cases import (
    KERNEL_FORMATS,
    assert_product,
    drawn,
    extreme_cases,
    matrix_numbers,
    rounded_values,
    values,
    weight_for,
    with_part,
)

from jaxcast import Quantized, ScaledFormat, quantize
from jaxcast._formats.formats import format_of
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.product import FactorAxes
from jaxcast._matmul.routes.frozen.kernel_plan import description, plan

pytestmark = [pytest.mark.sweep, pytest.mark.once, pytest.mark.xdist_group("simulated products")]

INTEGER_FORMATS = [
    "nvfp4",
    "mxfp4",
    ScaledFormat("int4", 24, scale="bfloat16", zero_point=True),
    ScaledFormat("uint4", 32, scale="float16"),
    ScaledFormat("int4", -1),
    ScaledFormat("int8", -1),
    ScaledFormat("int8", (8, 16), zero_point=True),
    ScaledFormat("uint8", 512, scale="float16"),
    ScaledFormat("uint8", None, zero_point=True),
]


class Case(NamedTuple):
    x: Any  # float32 rows, or a `Quantized` of int8 ones
    q: Quantized
    summed: int  # the axis of each matrix
    roundings: tuple = ()
    indices: Any = None
    sizes: Any = None
    block: int = 0  # in which the kernel is to round float32 rows to int8


def serialized(case, *settings):
    x, q, summed, roundings, indices, sizes, block = case
    frozen = Frozen(q, indices, tuple(map(np.dtype, roundings)))
    *batch, height, width = range(len(frozen.shape))
    kept, summed = ((height,), (width,)) if summed else ((width,), (height,))
    shape = plan(frozen, FactorAxes(tuple(batch), kept, summed)).sizes
    shape |= {"rows": x.shape[0], "is_ragged": sizes is not None}
    shape |= {"row_block": block, "rounds_rows": block > 0}
    rows = x, None
    if isinstance(x, Quantized):
        rows = x.data, x.scale
        shape["row_block"] = x.shape[1] if x.format.block == -1 else x.format.block
    parts = q.data, q.scale, q.zero_point, q.tensor_scale, *rows, indices, sizes
    arrays = [b"" if part is None else pack(np.asarray(part)) for part in parts]
    header = [*description(q, shape).tolist(), *settings, *map(len, arrays)]
    return np.array(header, np.uint64).tobytes() + b"".join(arrays)


@pytest.fixture(scope="module")
def program(pytestconfig):
    kernels = ["products.cc", "integer_products.cc", "rounded_rows.cc", "sources.cc"]
    return sanitized.program(pytestconfig, "multiply.cc", kernels)


@pytest.fixture(params=sanitized.SETS)
def multiply(request, program):
    """Gives the result of each case. With `in_integers`, the kernel for floats is refused."""

    def run(cases, threads=1, in_integers=False):
        cases = [Case(*case) for case in cases]
        settings = sanitized.SETS.index(request.param), threads, in_integers
        output = np.frombuffer(program([serialized(it, *settings) for it in cases]), np.float32)
        shapes = [(it.x.shape[0], it.q.shape[-1 - it.summed]) for it in cases]
        shapes = [
            shape if shape[0] else it.q.shape for shape, it in zip(shapes, cases, strict=True)
        ]
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        assert output.size == ends[-1]
        return list(map(np.reshape, np.split(output, ends[:-1]), shapes))

    return run


def dense(x):
    return values(x) if isinstance(x, Quantized) else x


def check(multiply, cases, **settings):
    for got, (x, q, summed) in zip(multiply(cases, **settings), cases, strict=True):
        assert_product(got, dense(x), values(q), matrix_numbers(summed))


def int8_rows(count, length, block=-1):
    rows = drawn(ScaledFormat("int8", block), (count, length), seed=1)
    return with_part(rows, "data", rows.data == -128, -127)


SHAPES = [(67, 131), (3, 1), (1, 33), (34, 128), (66, 254), (5, 577), (9, 31), (261, 17)]


def test_every_format_layout_and_count_of_rows(multiply):
    shapes, rows, cases = itertools.cycle(SHAPES), itertools.cycle([1, 8, 1, 2, 13, 1, 7, 5, 3]), []
    for format, summed, axis, _ in itertools.product(KERNEL_FORMATS, (0, 1), (0, 1), range(3)):
        q = weight_for(format, next(shapes), axis)
        cases.append((normal(next(rows), q.shape[summed]), q, summed))
    check(multiply, cases)


def test_many_rows(multiply):
    """These are more than one task takes, and enough for the deepest tiles."""
    for summed, (count, shape) in itertools.product((0, 1), [(259, (9, 8)), (33, (131, 135))]):
        q = drawn("mxfp4", shape, summed)
        rows = normal(count, shape[summed]), int8_rows(count, shape[summed])
        check(multiply, [(x, q, summed) for x in rows], threads=2)


def test_widths_around_each_step(multiply):
    formats = ["nvfp4", ScaledFormat("uint4", 8, zero_point=True), "mxfp8_e4m3"]
    widths = [edge + i for edge in (16, 32, 64, 128, 512) for i in (-1, 0, 1, 2)]
    cases = itertools.product(formats, widths, (0, 1))
    check(multiply, [(normal(1 + n % 3, (3, n)[s]), drawn(f, (3, n)), s) for f, n, s in cases])


def test_strips_that_start_inside_a_block(multiply):
    formats = [ScaledFormat("int4", size, zero_point=True) for size in (7, 24, -1)]
    rows = normal(1, 5), normal(8, 5), int8_rows(2, 5)
    cases = [(x, drawn(format, (5, 1301)), 0) for format in formats for x in rows]
    check(multiply, cases)
    check(multiply, [(normal(24, 5), *case[1:]) for case in cases[::3]], threads=3)


def test_extremes(multiply):
    rng, cases = np.random.default_rng(0), []
    for summed in (0, 1):
        for q, size in extreme_cases(summed).values():
            x = (rng.uniform(1, 2, (2, 72)) * size).astype(np.float32)
            integers = with_part(int8_rows(2, 72), "data", ..., rng.integers(64, 128, (2, 72)))
            integers = with_part(integers, "scale", ..., size / 64)
            cases += [(rows, q, summed) for rows in (x[:1], x, integers)]
    check(multiply, cases)


def test_every_code_decodes_exactly(multiply):
    for format in KERNEL_FORMATS:
        q, rows = drawn(format, (8, 256)), np.eye(8, dtype=np.float32)
        got, first = multiply([(rows, q, 0), (rows[:1], q, 0)])
        np.testing.assert_array_equal(got, values(q).astype(np.float32))
        np.testing.assert_array_equal(first, got[:1])


def test_the_number_of_threads_changes_no_bit(multiply):
    rows = normal(1, 300), normal(2, 300), int8_rows(2, 300)
    cases = [(x, drawn("nvfp4", (300, 300), summed), summed) for summed in (0, 1) for x in rows]
    jax.tree.map(np.testing.assert_array_equal, multiply(cases, 1), multiply(cases, 3))


def test_integers_in_every_format_and_layout(multiply):
    shapes, rows, cases = itertools.cycle(SHAPES), itertools.cycle([1, 7, 2, 13, 4, 3, 5]), []
    for format, summed, block in itertools.product(INTEGER_FORMATS, (0, 1), (-1, 32, 40)):
        q = weight_for(format, next(shapes), summed)
        cases.append((int8_rows(next(rows), q.shape[summed], block), q, summed))
        cases.append((int8_rows(1, q.shape[summed], block), q, summed))
    check(multiply, cases, in_integers=True)


def test_the_largest_integers_sum_exactly(multiply):
    """An instruction that saturates at 16 bits, or mistakes -128, would show."""
    cases, elements = [], ("int8", "uint8", "int4", "float4_e2m1fn")
    for element, summed, rows, input in itertools.product(
        elements, (0, 1), (1, 2), (-128, -127, 127)
    ):
        most, is_float = format_of(np.dtype(element)).max, "float" in element
        least = -most if is_float else format_of(np.dtype(element)).min
        for code, zero_point in [(least, most), (most, least)]:
            format = ScaledFormat(element, -1, zero_point=not is_float)
            q = drawn(format, (2, 256)[:: summed or -1], summed)
            q = with_part(with_part(q, "data", ..., code), "scale", ..., 1)
            q = q if is_float else with_part(q, "zero_point", ..., zero_point)
            x = with_part(with_part(int8_rows(rows, 256), "data", ..., input), "scale", ..., 1)
            cases.append(((x, q, summed), 256 * input * (code if is_float else code - zero_point)))
    results = multiply([case for case, _ in cases])
    assert [set(got.flat) for got in results] == [{want} for _, want in cases]
    # Only -128 with 8-bit weights may be left to floats.
    narrow = [
        (x, q, axis) for (x, q, axis), _ in cases if x.data.min() > -128 or "4" in q.data.dtype.name
    ]
    check(multiply, narrow, in_integers=True)


@pytest.mark.parametrize("block", [5, 32, 77])
def test_rows_are_rounded_as_quantize_rounds_them(multiply, block):
    """The weights are a multiple of the identity, so a result shows one element and its scale."""
    rng, format = np.random.default_rng(0), ScaledFormat("int8", block)
    identity = with_part(drawn(ScaledFormat("int8", -1), (77, 77)), "data", ..., np.eye(77))
    ties = np.resize([127, *(np.arange(-4, 4) + 0.5)], 77)
    cases = []
    for exponent in (-149, -143, -130, -120, -101, -99, -20, 0, 29, 100, 120):
        x = np.vstack([rng.uniform(-255, 255, (4, 77)), ties, np.zeros(77)]) * 2.0**exponent
        x = x.astype(np.float32)
        if exponent == 0:
            x[0, 3], x[1, 40] = np.nan, -np.inf
        q = with_part(identity, "scale", ..., 2.0 ** np.clip(-exponent, -100, 100))
        cases += [Case(x, q, 1, block=block), Case(jax.device_get(quantize(x, format)), q, 1)]
    results = multiply(cases, threads=2)
    for got, want in zip(results[::2], results[1::2], strict=True):
        np.testing.assert_array_equal(got, want)


def test_int8_rows_that_integers_do_not_suit(multiply):
    q, x = drawn(ScaledFormat("int8", 32), (9, 72)), int8_rows(3, 72, 32)
    large, small = (with_part(q, "scale", ..., scale) for scale in (1e20, 1e-20))
    cases = [
        (x, drawn("mxfp8_e4m3", (9, 72)), 1),
        (x, drawn(ScaledFormat("int4", 12), (9, 72)), 1),
        (int8_rows(3, 72, 5), q, 1),
        (with_part(with_part(x, "scale", ..., 1e-39), "data", ..., 100), large, 1),
        (with_part(x, "scale", ..., 1e30), small, 1),
        *((with_part(x, "scale", (1, 2), scale), q, 1) for scale in (np.nan, np.inf, 0)),
    ]
    check(multiply, cases)


ROUNDINGS = [("bfloat16",), ("float16",), ("float32", "bfloat16"), ("float32", "float16")]


def test_rounded_weights(multiply):
    formats = ["nvfp4", "mxfp8_e5m2", ScaledFormat("int4", 5, scale="float16", zero_point=True)]
    weights = [drawn(format, (11, 37)) for format in [*formats, ScaledFormat("int8", 1)]]
    # Three times each of these is a tie in float32, for one of the narrow dtypes, but not exactly.
    for tie in [1 + k * 2.0**-bits for bits in (8, 11) for k in (1, 3, 5, 7, 9, 11)]:
        weights.append(with_part(with_part(weights[3], "data", ..., 3), "scale", ..., tie / 3))
    weights += [with_part(weights[3], "scale", (2, 3), scale) for scale in (1e5, 3e38, np.nan)]
    cases = [
        Case(np.eye(q.shape[summed], dtype=np.float32)[: 1 if i == 4 else 7], q, summed, dtypes)
        for (i, q), summed, dtypes in itertools.product(enumerate(weights), (0, 1), ROUNDINGS)
    ]
    for got, (x, q, summed, dtypes, *_) in zip(multiply(cases), cases, strict=True):
        weight = rounded_values(q, dtypes)
        with np.errstate(invalid="ignore"):
            want = (x[:, :, None] * (weight.T if summed else weight)).sum(1)
        np.testing.assert_array_equal(got, want)


def test_no_rows_give_the_weights(multiply):
    shapes, roundings = itertools.cycle(SHAPES), itertools.cycle([(), (), *ROUNDINGS, ()])
    weights = [weight_for(f, (2, *next(shapes)), axis) for f in KERNEL_FORMATS for axis in (1, 2)]
    weights += [q for q, _ in extreme_cases(1).values()]
    cases = [Case(normal(0, 1), q, 1, next(roundings)) for q in weights]
    for got, case in zip(multiply(cases, threads=2), cases, strict=True):
        np.testing.assert_array_equal(got, rounded_values(case.q, case.roundings or ["float32"]))


@pytest.mark.parametrize("summed", [0, 1])
def test_picked_matrices_and_groups_of_rows(multiply, summed):
    q = drawn("nvfp4", (4, 35, 35), 1 + summed)
    q = dataclasses.replace(q, tensor_scale=np.float32([1, 3, 5, 7]))
    # Each of these gives the indices, the sizes, and the matrix that each row then meets.
    sharings = [
        (None, None, [0, 0, 1, 1, 2, 2, 3, 3]),
        ([3, 0, 3], None, [3, 0, 3]),
        ([-5, 9], None, [0, 0, 3, 3]),
        (None, [1, 0, 7, 1], [0, *[2] * 7, 3, None, None]),
        (None, [-3, 2, 2**31 - 1, 5], [1, 1, 2]),
        (None, [0, 0, 0, 0], [None]),
    ]
    for indices, sizes, matrices in sharings:
        arrays = [None if it is None else np.int32(it) for it in (indices, sizes)]
        rows = normal(len(matrices), 35), int8_rows(len(matrices), 35)
        for got, x in zip(multiply([(x, q, summed, (), *arrays) for x in rows]), rows, strict=True):
            for row, matrix in enumerate(matrices):
                weight = np.zeros((35, 35)) if matrix is None else values(q[matrix])
                assert_product(got[[row]], dense(x)[[row]], weight, matrix_numbers(summed))
