"""Every pair of dtypes, in every mode, against the reference."""

import functools

import jax
import numpy as np
import pytest
from helpers import FLOATS, NAMES, NEWER, assert_same, hard, over_targets

import jaxcast
from jaxcast import reference
from jaxcast._backends.stablehlo import cast_array, general
from jaxcast._bits import lanes
from jaxcast._formats.formats import FORMATS, holds
from jaxcast._formats.modes import Cast, default_overflow, resolve
from jaxcast._selfcheck import samples

pytestmark = pytest.mark.usefixtures("x64")


def check(source, cases, *casts):
    """Runs each of `casts` on every (target, mode), all in one program."""
    x = hard(source)
    bits = samples.random_bits(x.size)

    def program(x, bits):
        return [[cast(x, t, **samples.with_bits(m, bits)) for cast in casts] for t, m in cases]

    problems = []
    for (target, mode), results in zip(cases, jax.jit(program)(x, bits), strict=True):
        want = reference.astype(x, target, **samples.with_bits(mode, bits))
        for cast, got in zip(casts, results, strict=True):
            if problem := samples.mismatch(x, got, want):
                problems.append((target, mode, cast, problem))
    assert problems == []


@pytest.fixture
def casts(backends):
    return [functools.partial(jaxcast.astype, backend=backend) for backend in backends]


@over_targets(NAMES, parts=2)
@pytest.mark.parametrize("source", NAMES)
@pytest.mark.sweep
def test_every_mode(source, targets, casts):
    modes = {t: samples.distinct_modes(FORMATS[source], FORMATS[t]) for t in targets}
    check(source, [(target, mode) for target in targets for mode in modes[target]], *casts)
    jax.clear_caches()


@pytest.mark.parametrize("source", NAMES)
@pytest.mark.sweep
@pytest.mark.once
def test_modes_that_compile_alike_mean_the_same(source):
    """`test_every_mode` runs one mode of each group. The reference, which has no groups, agrees."""
    x = hard(source, limit=2000)
    bits = samples.random_bits(x.size)
    for target in FORMATS.values():
        seen = {}
        for mode in samples.every_mode(target):
            result = reference.astype(x, target.name, **samples.with_bits(mode, bits))
            assert_same(
                result, seen.setdefault(Cast.of(FORMATS[source], target, **mode), result), x
            )


def general_path(x, target, random_bits=None, **mode):
    cast = Cast.of(FORMATS[x.dtype.name], FORMATS[target], **mode)
    work = general.LaneCast(lanes.load(x, cast.source), cast, random_bits, "other")
    return lanes.store(general.convert(work), cast.target)


@over_targets(["bool", "int8", "uint64", *FLOATS])
@pytest.mark.parametrize("source", ["float64", "float32", "float8_e4m3fnuz", "int32", "bool"])
@pytest.mark.sweep
def test_general_path_where_fast_paths_hide_it(source, targets):
    cases = []
    for turn, target in enumerate(targets):
        modes = samples.distinct_modes(FORMATS[source], FORMATS[target])
        cases += [(target, mode) for mode in modes[turn % len(modes) :: 7]]
    check(source, cases, general_path)


WITH_OWN_BODIES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("source", WITH_OWN_BODIES)
@pytest.mark.sweep
def test_the_portable_body_under_xla(source):
    """That for CUDA needs a processor that does not flush, and is run in test_gpu_values.py."""

    def portable(x, target, **mode):
        return cast_array(x, Cast.of(FORMATS[source], FORMATS[target], **mode), None, "other")

    cases = [
        (target, mode)
        for target in WITH_OWN_BODIES
        for mode in samples.every_mode(FORMATS[target])
        if target != source and mode["rounding"] == "nearest_even"
    ]
    check(source, cases, portable)


@over_targets(NAMES)
@pytest.mark.parametrize("source", ["float64", "float32", "float8_e5m2fnuz"])
@pytest.mark.sweep
def test_nan_argument(source, targets, casts):
    cases = []
    for turn, target in enumerate(targets):
        format = FORMATS[target]
        choices = [format.min, format.max, 1, 0, -0.0, np.nan, np.inf, -np.inf]
        held = [value for value in choices if format.encode(value) is not None]
        modes = list(samples.every_mode(format))
        drawn = {**modes[turn % len(modes)], "nan": held[turn % len(held)]}
        cases += [(target, {"nan": held[0]}), (target, drawn)]
    check(source, cases, *casts)


@pytest.mark.parametrize(
    "source", ["float32", "float64", "float4_e2m1fn", "float8_e8m0fnu", "uint4", *NEWER[:1]]
)
def test_constants_fold_to_the_same_bits(source):
    x = hard(source, limit=100)
    if source in ("float32", "float64"):
        x = np.append(x, np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, 6], source))
    results = jax.jit(lambda: [jaxcast.astype(x, target) for target in NAMES])()
    for target, got in zip(NAMES, results, strict=True):
        assert_same(got, reference.astype(x, target), x)


@pytest.mark.parametrize(
    ("source", "target", "rounding", "overflow"),
    [
        ("float32", "int8", "toward_zero", "saturate"),
        ("int32", "uint8", "toward_zero", "wrap"),
        ("bool", "int2", "toward_zero", "wrap"),
        ("float32", "float16", "nearest_even", "nonfinite"),
        ("int64", "float8_e4m3fn", "nearest_even", "nonfinite"),
    ],
)
def test_defaults(source, target, rounding, overflow):
    assert resolve(FORMATS[target], None, None)[0] == rounding
    assert default_overflow(FORMATS[source], FORMATS[target]) == overflow
    x = hard(source)
    want = reference.astype(x, target, rounding=rounding, overflow=overflow)
    assert_same(jaxcast.astype(x, target), want, x)


@pytest.mark.parametrize("source", ["float64", "float32", "int64", "uint32"])
def test_defaults_are_numpy_s(source, backend):
    x = hard(source)
    whole = x[(x > -1) & (x < 2**31)]  # where a cast to these integers is defined
    cases = [(x, t) for t in ("bool", "float16", "float32", "float64")]
    cases += [(whole, t) for t in ("int32", "uint32", "int64")]
    with np.errstate(all="ignore"):
        for values, target in cases:
            assert_same(jaxcast.astype(values, target, backend=backend), values.astype(target))


def complex_inputs(dtype):
    part = hard(np.finfo(dtype).dtype.name)
    x = part.astype(dtype)
    x.imag = np.roll(part, 7)
    return np.append(x, np.array([0, -0.0, 1e-45j, 1e-45, complex(0, np.nan)], dtype))


@pytest.mark.parametrize("source", ["complex64", "complex128"])
@pytest.mark.parametrize("target", ["complex64", "complex128", "bool"])
def test_from_complex(source, target, backend):
    x = complex_inputs(source)
    for mode in [{}, {"nan": 0}, {"rounding": "up", "overflow": "saturate", "nan": 1}]:
        got = jaxcast.astype(x, target, backend=backend, **mode)
        assert_same(got, reference.astype(x, target, **mode), x)


@pytest.mark.parametrize("target", ["complex64", "complex128"])
@pytest.mark.sweep
def test_to_complex(target, backend):
    inputs = [hard(source, limit=3000) for source in NAMES]
    results = jax.jit(lambda xs: [jaxcast.astype(x, target, backend=backend) for x in xs])(inputs)
    for x, got in zip(inputs, results, strict=True):
        assert_same(np.real(got), reference.astype(x, np.finfo(target).dtype), x)
        assert_same(np.imag(got), np.zeros(x.shape, np.finfo(target).dtype), x)


@pytest.mark.parametrize("source", [name for name in NAMES if 1 < FORMATS[name].bits <= 8])
@pytest.mark.sweep
def test_widening_by_default(source):
    """A computed operand does not always take the path that an argument does."""

    def computed(x, target):
        return jaxcast.astype(x[::-1], target)[::-1]

    targets = [name for name in FLOATS if name != source and holds(FORMATS[name], FORMATS[source])]
    check(source, [(target, {}) for target in targets], jaxcast.astype, computed)
