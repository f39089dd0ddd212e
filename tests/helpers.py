"""Models and assertions that several test files share."""

import math
import re
from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

from jaxcast._formats.formats import FORMATS, Float
from jaxcast._selfcheck import samples

NAMES = list(FORMATS)
FLOATS = [name for name in NAMES if isinstance(FORMATS[name], Float)]
#: The floats that only the newest JAX stores. On an older one, this is empty.
NEWER = [name for name in ("float6_e2m3fn", "float6_e3m2fn", "float8_e5m3fnu") if name in FORMATS]
INTEGERS = [name for name in NAMES if "int" in name]
E8M0, E5M3 = "float8_e8m0fnu", "float8_e5m3fnu"
WITHOUT_NAN = "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"


def over_targets(names, parts=1):
    """Gives a sweep these `targets`, in parts. A case means the same on whichever JAX runs it."""
    older = [name for name in names if name not in NEWER]
    cases = [pytest.param(older[i::parts], id=f"part {i}") for i in range(parts)]
    if newer := [name for name in names if name in NEWER]:
        cases.append(pytest.param(newer, id="newer"))
    return pytest.mark.parametrize("targets", cases)


def assert_same(got, want, x=None):
    """Equal dtypes, shapes and bits, except that all NaNs are alike."""
    problem = samples.mismatch(want if x is None else x, got, want)
    assert problem is None, problem


def hard(name, limit=None):
    x = samples.hard_inputs(FORMATS[name])
    return x if limit is None or x.size <= limit else np.random.default_rng(0).choice(x, limit)


def from_bits(bits, dtype):
    return np.array(bits, f"uint{np.dtype(dtype).itemsize * 8}").view(dtype)


def pack(x):
    """An array's bytes on a device, where elements of 2 and 4 bits are packed, low bits first."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if bits > 4:
        return x.tobytes()
    codes = x.ravel().view(np.uint8)[:, None]
    planes = np.unpackbits(codes, axis=1, count=bits, bitorder="little")
    return np.packbits(planes, bitorder="little").tobytes()


def unpack(data, like):
    bits, size = jax.dtypes.itemsize_bits(like.dtype), math.prod(like.shape)
    if bits <= 4:
        planes = np.unpackbits(data, count=size * bits, bitorder="little").reshape(-1, bits)
        data = np.packbits(planes, axis=1, bitorder="little").ravel()
    return data[: size * np.dtype(like.dtype).itemsize].view(like.dtype).reshape(like.shape)


def normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def documented_bits(key, index):
    """The random bits as docs/semantics.md defines them, on JAX's own Threefry."""
    words = key if key.dtype == np.uint32 else jax.random.key_data(key)
    words = np.append(words, np.zeros(len(words) % 2, np.uint32))
    state = np.zeros(2, np.uint32)
    for pair in words.reshape(-1, 2):
        state = np.asarray(threefry_2x32(np.zeros(2, np.uint32), state ^ pair))
    index, word = np.asarray(index, np.uint64), 2**32
    high, low = index // word, index % word
    a, b = (state[0] + high * 0x7FEB352D) % word, (state[1] + high * 0x846CA68B) % word
    h = (low + a) % word
    h = (h ^ h >> 16) * 0x9E3779B9 % word
    h = (h ^ h >> 15) * 0x7FEB352D % word
    h = (h ^ h >> 15 ^ b) * 0x846CA68B % word
    return (h ^ h >> 16).astype(np.uint32)


def key_bits(key, shape):
    return documented_bits(key, np.arange(math.prod(shape))).reshape(shape)


def round_fraction(value, step, rounding, noise=0):
    """An exact fraction, rounded to a multiple of `step`."""
    whole, part = divmod(abs(value) / step, 1)
    away = {
        "nearest_even": 2 * part > 1 or (2 * part == 1 and whole % 2 == 1),
        "nearest_away": 2 * part >= 1,
        "toward_zero": False,
        "up": part > 0 and value > 0,
        "down": part > 0 and value < 0,
        "to_odd": part > 0 and whole % 2 == 0,
        "stochastic": math.floor(part * 2**32) + int(noise) >= 2**32,
    }[rounding]
    return (whole + away) * step * (-1 if value < 0 else 1)


def step_at(value, mantissa_bits, min_exponent):
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(value)
    return Fraction(2) ** (max(exponent, min_exponent) - mantissa_bits)


def by_fractions(value, target, rounding, overflow, noise):
    """The rule for one finite value, in exact arithmetic."""
    exact = Fraction(value)
    if target in INTEGERS:
        info = ml_dtypes.iinfo(target)
        whole = int(round_fraction(exact, 1, rounding, noise))
        if overflow == "wrap":
            return (whole - int(info.min)) % 2**info.bits + int(info.min)
        return min(max(whole, int(info.min)), int(info.max))
    info = ml_dtypes.finfo(target)
    if target == E8M0 and exact <= 0:
        return math.nan if overflow == "nonfinite" else 2.0**-127
    if target == E5M3 and exact <= 0:
        return math.nan if overflow == "nonfinite" and exact < 0 else 0.0
    size = abs(round_fraction(exact, step_at(exact, info.nmant, info.minexp), rounding, noise))
    if size > Fraction(float(info.max)):
        inward = rounding in ("toward_zero", "to_odd", "down" if exact > 0 else "up")
        size = float(info.max)
        if overflow == "nonfinite" and not inward and target not in WITHOUT_NAN:
            size = math.nan if "fn" in target else math.inf
    return max(float(size), 2.0**-127) if target == E8M0 else math.copysign(size, value)


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile()


def temporary_bytes(function, *args):
    return compiled(function, *args).memory_analysis().temp_size_in_bytes


def collectives(executable):
    pattern = r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return set(re.findall(pattern, executable.as_text()))


def cpu_mesh(axis_type="Auto"):
    types = (getattr(jax.sharding.AxisType, axis_type),) * 2
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=types, devices=jax.devices("cpu"))
