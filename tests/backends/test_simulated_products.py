"""The CPU's products with narrow weights, in each instruction set, under ASan and UBSan."""

import itertools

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
    values,
)

from jaxcast import ScaledFormat
from jaxcast._backends.custom_call import format_struct
from jaxcast._formats.formats import format_of
from jaxcast._matmul.product import FactorAxes
from jaxcast._matmul.routes.frozen import kernel

pytestmark = [pytest.mark.sweep, pytest.mark.once, pytest.mark.xdist_group("simulated products")]


@pytest.fixture(scope="module")
def program(pytestconfig):
    return sanitized.program(pytestconfig, "multiply.cc", ["products.cc", "sources.cc"])


@pytest.fixture(params=sanitized.SETS)
def multiply(request, program):
    """Gives the results of (rows, weight, summed axis) cases."""

    def serialize(x, q, summed, threads):
        axes = FactorAxes(batch=(), kept=(1 - summed,), summed=(summed,))
        sizes = kernel.plan(q, axes, len(x), stacked=False).sizes
        parts = q.data, q.scale, q.zero_point, q.tensor_scale, x
        arrays = [b"" if part is None else pack(np.asarray(part)) for part in parts]
        header = [n for part in parts[:2] for n in format_struct(format_of(part.dtype)).values()]
        header += [*sizes.values(), sanitized.SETS.index(request.param), threads, *map(len, arrays)]
        return np.array(header, np.uint64).tobytes() + b"".join(arrays)

    def run(cases, threads=1):
        output = np.frombuffer(program([serialize(*case, threads) for case in cases]), np.float32)
        ends = np.cumsum([len(x) * q.shape[1 - summed] for x, q, summed in cases])
        assert output.size == ends[-1]
        results = zip(np.split(output, ends[:-1]), cases, strict=True)
        return [result.reshape(len(case[0]), -1) for result, case in results]

    return run


def check(multiply, cases):
    for got, (x, q, summed) in zip(multiply(cases), cases, strict=True):
        assert_product(got, x, values(q), matrix_numbers(summed))


def test_every_format_layout_and_count_of_rows(multiply):
    shapes = itertools.cycle([(67, 131), (3, 1), (1, 33), (34, 128), (66, 254), (5, 577), (9, 31)])
    rows, cases = itertools.cycle([1, 8, 1, 2, 1, 7, 5, 1, 3]), []
    for format, summed, axis, _ in itertools.product(KERNEL_FORMATS, (0, 1), (0, 1), range(3)):
        is_square = isinstance(getattr(format, "block", None), tuple)
        q = drawn(format, next(shapes), -1 if is_square else axis)
        cases.append((normal(next(rows), q.shape[summed]), q, summed))
    check(multiply, cases)


def test_widths_around_each_step(multiply):
    formats = ["nvfp4", ScaledFormat("uint4", 8, zero_point=True), "mxfp8_e4m3"]
    widths = [edge + i for edge in (16, 32, 64, 128, 512) for i in (-1, 0, 1, 2)]
    cases = itertools.product(formats, widths, (0, 1))
    check(multiply, [(normal(1 + n % 3, (3, n)[s]), drawn(f, (3, n)), s) for f, n, s in cases])


def test_strips_that_start_inside_a_block(multiply):
    formats = [ScaledFormat("int4", size, zero_point=True) for size in (7, 24, -1)]
    check(multiply, [(normal(8, 5), drawn(format, (5, 1301)), 0) for format in formats])


def test_extremes(multiply):
    rng = np.random.default_rng(0)
    cases = [
        ((rng.uniform(1, 2, (rows, 72)) * size).astype(np.float32), q, summed)
        for summed, rows in itertools.product((0, 1), (1, 2))
        for q, size in extreme_cases(summed).values()
    ]
    check(multiply, cases)


def test_every_code_decodes_exactly(multiply):
    for format in KERNEL_FORMATS:
        q = drawn(format, (8, 256))
        (got,) = multiply([(np.eye(8, dtype=np.float32), q, 0)])
        np.testing.assert_array_equal(got, values(q).astype(np.float32))


def test_the_number_of_threads_changes_no_bit(multiply):
    cases = [(normal(2, 400), drawn("nvfp4", (400, 400), summed), summed) for summed in (0, 1)]
    jax.tree.map(np.testing.assert_array_equal, multiply(cases, 1), multiply(cases, 3))
