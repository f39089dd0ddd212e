"""Inputs that expose wrong casts, and the comparison that the self-check and tests share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxcast import reference
from jaxcast._cast.astype import astype
from jaxcast._formats.formats import BOOL, FORMATS, Float, Format, Integer, format_of
from jaxcast._formats.modes import ROUNDINGS, Cast

_Array = NDArray[Any]


@functools.cache
def hard_inputs(source: Format) -> _Array:
    """Every code of a format of up to 16 bits.

    For a wider one: the ties, range ends, subnormals and special values of every target, each
    with its neighbours and both signs, and seeded random bits.
    """
    dtype, storage = np.dtype(source.name), np.dtype(f"uint{max(source.bits, 8)}")
    if source.bits <= 16:
        return np.arange(1 << source.bits).astype(storage).view(dtype)
    rng = np.random.default_rng(source.bits)
    if isinstance(source, Float):
        with np.errstate(over="ignore"):
            centres = np.array([*_values_and_ties(), np.inf, np.nan]).astype(dtype).view(storage)
        signs = [centres, centres | storage.type(source.sign_bit)]
    else:
        centres = np.array([int(v) for v in _values_and_ties() if 1 <= v <= source.max], storage)
        # A tie in 64 bits has more digits than float64 holds.
        ties = [(1 << top) + (odd << (top - 53)) for top in range(53, 64) for odd in (1, 3)]
        centres = np.append(centres, np.array([0, *ties], np.uint64).astype(storage))
        signs = [centres, -centres]
    near = np.add.outer(np.unique(signs), np.array([-1, 0, 1]).astype(storage)).ravel()
    random = rng.integers(0, 2**source.bits, 4096, storage)
    if isinstance(source, Float):  # random bits are mostly out of range, so add some within it
        scaled = rng.normal(size=4096) * 2.0 ** rng.integers(-26, 34, 4096)
    else:
        scaled = random.view(dtype) >> rng.integers(0, source.bits, 4096).astype(dtype)
    return np.concatenate([near, random, scaled.astype(dtype).view(storage)]).view(dtype)


@functools.cache
def _values_and_ties() -> list[float]:
    """Values of the targets, and the ties between them."""
    points = [whole / 2 for whole in range(36)]
    for target in FORMATS.values():
        if isinstance(target, Integer):
            points += [target.max + offset for offset in (-0.5, 0, 0.5, 1, 1.5, 2)]
            continue
        if target.bits == 64:
            points += [target.magnitude(1), 2.0**target.min_exponent, target.max]
            continue
        codes = range(target.max_code + 1)
        chosen: Any = codes
        if target.bits > 8:  # the ends of the first and last binades, and of the integers'
            fields = [0, 1, 2, *range(target.bias - 1, target.bias + 65), 2 * target.bias]
            starts = [field << target.mantissa_bits for field in [*fields, fields[-1] + 1]]
            chosen = [start + i for start in starts for i in (-2, -1, 0, 1) if start + i in codes]
        for code in chosen:
            low, high = target.magnitude(code), target.magnitude(code + 1)
            points += [low, (low + high) / 2, high]
        points += [target.magnitude(1) / divisor for divisor in (4, 2.0**31, 2.0**32, 2.0**33)]
    return sorted(set(points))


def random_bits(size: int) -> _Array:
    """Seeded bits, of which many are the extremes that decide a carry."""
    rng = np.random.default_rng(size)
    extremes = rng.choice(np.array([0, 1, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1], np.uint32), size)
    return np.where(rng.random(size) < 0.4, extremes, rng.integers(0, 2**32, size, np.uint32))


def every_mode(target: Format) -> Iterator[dict[str, Any]]:
    """Each pair of a rounding and an overflow policy that gives `target` a result."""
    policies = ["saturate"]
    if target != BOOL:
        policies += ["saturate_keep_inf", "nonfinite" if isinstance(target, Float) else "wrap"]
    for rounding, overflow in itertools.product(ROUNDINGS, policies):
        yield {"rounding": rounding, "overflow": overflow}


def distinct_modes(source: Format, target: Format) -> list[dict[str, Any]]:
    """One of each group of modes that the backends receive as the same cast."""
    return list({Cast.of(source, target, **mode): mode for mode in every_mode(target)}.values())


def with_bits(mode: dict[str, Any], bits: Any) -> dict[str, Any]:
    return {**mode, "random_bits": bits} if mode.get("rounding") == "stochastic" else mode


def check(source: Format, target: Format, modes: list[dict[str, Any]], *backends: Any) -> list[str]:
    """Casts the hard inputs in one jitted call, and describes each mode that is wrong."""
    x = hard_inputs(source)
    bits = random_bits(x.size)

    @jax.jit
    def cast(x: Any, bits: Any) -> list[list[Any]]:
        return [
            [astype(x, target.name, **with_bits(mode, bits), backend=it) for it in backends]
            for mode in modes
        ]

    problems = []
    for mode, results in zip(modes, cast(x, bits), strict=True):
        want = reference.astype(x, target.name, **with_bits(mode, bits))
        for backend, got in zip(backends, results, strict=True):
            if problem := mismatch(x, got, want):
                problems.append(f"{dict(mode, backend=backend)}: {problem}")
    return problems


def codes(x: Any) -> _Array:
    """The bits of each real element, with every NaN made the same."""
    x = np.asarray(x)
    format = format_of(x.dtype)
    bits = x.view(f"uint{max(format.bits, 8)}")
    if isinstance(format, Integer):
        return bits & bits.dtype.type((1 << format.bits) - 1) if 1 < format.bits < 8 else bits
    if not (format.has_nan and format.has_negative_zero):
        return bits
    is_nan = bits & bits.dtype.type(format.magnitude_mask) > format.max_code + format.has_inf
    return np.where(is_nan, bits.dtype.type(format.nan_code), bits)


def mismatch(x: Any, got: Any, want: Any) -> str | None:
    """Describes how two results of casting `x` differ, if they do."""
    x, got, want = np.asarray(x), np.asarray(got), np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"got {got.dtype}{list(got.shape)}, want {want.dtype}{list(want.shape)}"
    if got.dtype.kind == "c":
        return mismatch(x.real, got.real, want.real) or mismatch(x.imag, got.imag, want.imag)
    wrong = np.flatnonzero(codes(got) != codes(want))
    if not wrong.size:
        return None

    def show(array: _Array) -> str:
        value = np.broadcast_to(array, got.shape).flat[wrong[0]]
        return f"{value!s} ({int(codes(value.real)):#x})"

    return (
        f"{wrong.size} of {got.size} differ; at {wrong[0]}, {x.dtype} {show(x)} gave "
        f"{got.dtype} {show(got)}, not {show(want)}"
    )
