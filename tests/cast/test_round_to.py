import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    FLOATS,
    INTEGERS,
    assert_same,
    compiled,
    hard,
    key_bits,
    normal,
    over_targets,
    round_fraction,
    step_at,
)

from jaxcast import FloatFormat, reference, round_to
from jaxcast._formats.formats import FORMATS
from jaxcast._formats.modes import ROUNDINGS
from jaxcast._selfcheck import samples

pytestmark = pytest.mark.usefixtures("x64")


def there_and_back(x, format, **mode):
    there = reference.astype(x, format, **mode)
    back = reference.astype(there, x.dtype, rounding="toward_zero")
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(x.astype(np.float64))
    return back if "nan" in mode else np.where(is_nan, x, back)


def check(x, cases):
    """Runs every (format, mode) in one program."""
    bits = samples.random_bits(x.size)
    run = jax.jit(lambda x, r: [round_to(x, f, **samples.with_bits(m, r)) for f, m in cases])
    for (format, mode), got in zip(cases, run(x, bits), strict=True):
        assert_same(got, there_and_back(x, format, **samples.with_bits(mode, bits)), x)


@pytest.mark.parametrize("format", [*INTEGERS, *FLOATS])
@pytest.mark.sweep
def test_float32_in_every_mode(format):
    modes = samples.distinct_modes(FORMATS["float32"], FORMATS[format])
    check(hard("float32"), [(format, mode) for mode in [*modes, {**modes[0], "nan": 1}]])


@over_targets([*INTEGERS, *FLOATS])
@pytest.mark.parametrize("source", [name for name in FLOATS if name != "float32"])
@pytest.mark.sweep
def test_other_dtypes_on_every_grid(source, targets):
    """The mode changes from grid to grid, so that each dtype meets every mode."""
    cases = []
    for turn, format in enumerate(targets, FLOATS.index(source)):
        modes = list(samples.every_mode(FORMATS[format]))
        cases.append((format, modes[turn % len(modes)]))
        if FORMATS[source].bits > 8:
            cases.append((format, {"rounding": "nearest_even", "overflow": "saturate"}))
    check(hard(source), cases)


@pytest.mark.parametrize(
    ("format", "exponent_bits", "mantissa_bits", "largest"),
    [
        ("float6_e2m3fn", 2, 3, 7.5),
        ("float6_e3m2fn", 3, 2, 28),
        *(
            (FloatFormat(e, m), e, m, (2 - 2.0**-m) * 2.0 ** (2 ** (e - 1) - 1))
            for e, m in [(2, 1), (8, 10), (4, 22), (3, 28), (6, 40), (9, 4), (11, 1), (11, 51)]
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.sweep
def test_custom_formats_against_fractions(format, exponent_bits, mantissa_bits, largest, source):
    x = np.append(hard(source, limit=500), np.arange(-32, 32, 0.0625).astype(source)[::3])
    x = x[np.isfinite(x)]
    bits = samples.random_bits(x.size)
    modes = [{"rounding": rounding} for rounding in ROUNDINGS]
    run = jax.jit(lambda x, r: [round_to(x, format, **samples.with_bits(m, r)) for m in modes])
    for rounding, got in zip(ROUNDINGS, run(x, bits), strict=True):
        want = []
        for value, noise in zip(x.tolist(), bits, strict=True):
            step = step_at(Fraction(value), mantissa_bits, 2 - 2 ** (exponent_bits - 1))
            size = abs(round_fraction(Fraction(value), step, rounding, noise))
            want.append(math.copysign(min(size, Fraction(largest)), value))
        assert_same(got, reference.astype(np.array(want), source, rounding="toward_zero"), x)


@pytest.mark.parametrize("source", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("custom", "dtype"), [((5, 10), "float16"), ((8, 7), "bfloat16"), ((4, 3), "float8_e4m3")]
)
def test_custom_format_overflows_like_its_dtype(source, custom, dtype):
    x = hard(source)
    for overflow in ("saturate", "saturate_keep_inf", "nonfinite"):
        got = round_to(x, FloatFormat(*custom), overflow=overflow)
        assert_same(got, there_and_back(x, dtype, overflow=overflow), x)


def test_wide_grids_and_host_values_need_no_x64():
    with jax.enable_x64(False):
        assert_same(round_to(np.float32([2.5, 1e30]), "int64"), np.float32([2, 2.0**63 - 2.0**39]))
        assert_same(round_to(1 + 2**-11 + 2**-40, "float16"), np.float32(1 + 2**-10))


def test_key_gives_the_bits_of_astype():
    x, key = normal(4, 50), jax.random.key(3)
    mode = {"rounding": "stochastic", "overflow": "saturate"}
    want = there_and_back(x, "float8_e5m2", random_bits=key_bits(key, x.shape), **mode)
    assert_same(round_to(x, "float8_e5m2", key=key, **mode), want)


@pytest.mark.parametrize(
    ("format", "dtype", "x", "inside"),
    [
        ("float4_e2m1fn", "float32", [-6, 6, 6.0001, -7, 0.1, np.nan, np.inf], "1100100"),
        ("int8", "float32", [-128, 127, 127.25, -128.25], "1100"),
        ("uint4", "float32", [-0.0, 0, -1e-45, 15], "1101"),
        ("float16", "bfloat16", [65280, 65536], "10"),
        ("float8_e8m0fnu", "float16", [0, -1, 6e-8, 65504], "0011"),
    ],
)
def test_gradients(format, dtype, x, inside):
    x, weights = np.array(x, dtype), np.arange(1, len(x) + 1).astype(dtype)
    for grad, want in [("identity", weights), ("clip", weights * [int(i) for i in inside])]:
        rounded = jax.jit(lambda x, grad=grad: round_to(x, format, grad=grad))
        value, pull_back = jax.vjp(rounded, x)
        assert_same(value, there_and_back(x, format, rounding="nearest_even", overflow="saturate"))
        assert_same(pull_back(weights)[0], want.astype(dtype))
        assert_same(jax.jvp(jax.vmap(rounded), [x], [weights])[1], want.astype(dtype))


def test_second_derivative():
    cubed = lambda x: round_to(x, "int8", grad="clip") ** 3  # noqa: E731
    assert jax.grad(jax.grad(cubed))(2.2) == 12


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float4_e2m1fn", "int4", "bfloat16"])
def test_one_pass_with_no_narrow_array(format):
    executable = compiled(lambda x: round_to(x, format), normal(2**18))
    assert executable.memory_analysis().temp_size_in_bytes == 0
    assert executable.as_text().split("\nENTRY")[1].count(" fusion(") == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: round_to(jnp.arange(3), "int8"), TypeError, "floating-point array.*astype"),
        (lambda: round_to(1j, "int8"), TypeError, r"x\.real"),
        (lambda: round_to(1.0, "fp9"), TypeError, "Unknown format"),
        (lambda: round_to(1.0, "mxfp4"), TypeError, "fake_quantize"),
        (lambda: round_to(1.0, "complex64"), TypeError, "Cannot round to complex64"),
        (lambda: round_to(1.0, bool), TypeError, "Cannot round to bool"),
        (lambda: round_to(1.0, "int8", grad="ste"), ValueError, "'identity', 'clip'"),
        (lambda: round_to(1.0, "float6_e2m3fn", nan=0.1), ValueError, "cannot hold"),
        (lambda: FloatFormat(1, 3), ValueError, "exponent_bits must be from 2 to 11"),
        (lambda: FloatFormat(12, 3), ValueError, "fit in float64"),
        (lambda: FloatFormat(4, 0), ValueError, "tell NaN from infinity"),
        (lambda: FloatFormat(4, 2.5), TypeError, "must be an integer"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
