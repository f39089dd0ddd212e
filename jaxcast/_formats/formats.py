"""Number formats, as data. A new format is one row of `_ROWS`."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from fractions import Fraction
from typing import Any, Literal

import ml_dtypes  # noqa: F401  (teaches NumPy the names below)
import numpy as np

from jaxcast import _compat


@dataclasses.dataclass(frozen=True, repr=False)
class Float:
    """A binary floating-point format: sign, exponent field, mantissa field.

    A *code* is a bit pattern read as an unsigned integer. Without the sign bit, codes
    count up in the order of their values. `specials` says which codes are not numbers:

    ======== ============================================================
    ieee     the top exponent holds infinity and the NaNs
    fn       the top code is NaN
    fnuz     the code of -0 is NaN
    fnu      the top code is NaN; there is no sign, zero or subnormal
    positive the top code is NaN; there is no sign, but there are zero and subnormals
    none     every code is a number
    ======== ============================================================
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz", "fnu", "positive", "none"]

    def __repr__(self) -> str:
        return self.name

    @property
    def signed(self) -> bool:
        return self.specials not in ("fnu", "positive")

    @property
    def has_zero(self) -> bool:
        return self.specials != "fnu"

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and self.specials != "fnuz"

    @property
    def has_inf(self) -> bool:
        return self.specials == "ieee"

    @property
    def has_nan(self) -> bool:
        return self.specials != "none"

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def precision(self) -> int:
        return self.mantissa_bits + 1

    @property
    def magnitude_mask(self) -> int:
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @property
    def sign_bit(self) -> int:
        return self.magnitude_mask + 1 if self.signed else 0

    @property
    def max_code(self) -> int:
        """The code of the largest finite value. The next is infinity or NaN, if any."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1, "fnu": 1, "positive": 1}
        return self.magnitude_mask - reserved.get(self.specials, 0)

    @property
    def nonfinite_code(self) -> int:
        """Infinity; NaN if the format has no infinity; the maximum if it has neither."""
        return self.max_code + 1 if self.has_nan else self.max_code

    @property
    def nan_code(self) -> int:
        """A quiet NaN, or +0 in a format that has none."""
        if self.has_inf:
            return self.nonfinite_code | 1 << (self.mantissa_bits - 1)
        return self.nonfinite_code if self.has_nan else 0

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        first_normal_field = 1 if self.has_zero else 0
        return first_normal_field - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def step_exponent(self) -> int:
        """The exponent of the smallest positive value, which divides every other."""
        return self.min_exponent - self.mantissa_bits

    @functools.cached_property
    def max(self) -> float:
        return self.magnitude(self.max_code)

    @property
    def min(self) -> float:
        return -self.max if self.signed else self.magnitude(0)

    def magnitude(self, code: int) -> float:
        """The value of a code without its sign, as if every code were a number."""
        field, mantissa = divmod(code, 1 << self.mantissa_bits)
        if field == 0 and self.has_zero:
            return math.ldexp(mantissa, self.step_exponent)
        significand = mantissa + (1 << self.mantissa_bits)
        return math.ldexp(significand, field - self.bias - self.mantissa_bits)

    def floor_code(self, magnitude: float) -> int:
        """The code of the largest finite value up to `magnitude`, or the lowest code."""
        if magnitude >= self.max:
            return self.max_code
        exponent = math.frexp(max(magnitude, 2.0**self.min_exponent))[1] - 1
        steps = Fraction(magnitude) // Fraction(2) ** (exponent - self.mantissa_bits)
        return max(((exponent + self.bias - 1) << self.mantissa_bits) + steps, 0)

    def encode(self, value: float) -> int | None:
        """The code that holds `value` exactly, or None."""
        if value != value:
            return self.nan_code if self.has_nan else None
        negative = value < 0 or (
            value == 0 and self.has_negative_zero and math.copysign(1, value) < 0
        )
        sign = self.sign_bit if negative else 0
        if abs(value) == math.inf:
            return self.nonfinite_code | sign if self.has_inf else None
        code = self.floor_code(abs(value))
        held = self.magnitude(code) == abs(value) and (self.signed or not negative)
        return code | sign if held else None


@dataclasses.dataclass(frozen=True, repr=False)
class Integer:
    """A two's-complement or unsigned integer format. Its codes are its values."""

    name: str
    bits: int
    signed: bool

    has_inf = False
    has_nan = False
    nan_code = 0
    step_exponent = 0

    def __repr__(self) -> str:
        return self.name

    @property
    def precision(self) -> int:
        return self.bits - self.signed

    @property
    def max(self) -> int:
        return (1 << self.precision) - 1

    @property
    def min(self) -> int:
        return -self.max - 1 if self.signed else 0

    def encode(self, value: float) -> int | None:
        """`value` as an integer, or None if the format does not hold it."""
        return int(value) if self.min <= value <= self.max and value % 1 == 0 else None


Format = Float | Integer

BOOL = Integer("bool", 1, signed=False)
BFLOAT16 = Float("bfloat16", 8, 7, 127, "ieee")
FLOAT16 = Float("float16", 5, 10, 15, "ieee")
FLOAT32 = Float("float32", 8, 23, 127, "ieee")
FLOAT64 = Float("float64", 11, 52, 1023, "ieee")

_ROWS: list[Format] = [
    BOOL,
    *(Integer(f"int{bits}", bits, signed=True) for bits in (2, 4, 8, 16, 32, 64)),
    *(Integer(f"uint{bits}", bits, signed=False) for bits in (2, 4, 8, 16, 32, 64)),
    Float("float4_e2m1fn", 2, 1, 1, "none"),
    Float("float8_e3m4", 3, 4, 3, "ieee"),
    Float("float8_e4m3", 4, 3, 7, "ieee"),
    Float("float8_e4m3b11fnuz", 4, 3, 11, "fnuz"),
    Float("float8_e4m3fn", 4, 3, 7, "fn"),
    Float("float8_e4m3fnuz", 4, 3, 8, "fnuz"),
    Float("float8_e5m2", 5, 2, 15, "ieee"),
    Float("float8_e5m2fnuz", 5, 2, 16, "fnuz"),
    Float("float8_e8m0fnu", 8, 0, 127, "fnu"),
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
]

_NEWER_ROWS: list[Float] = [
    Float("float6_e2m3fn", 2, 3, 1, "none"),
    Float("float6_e3m2fn", 3, 2, 3, "none"),
    Float("float8_e5m3fnu", 5, 3, 15, "positive"),
]

#: Formats that the installed JAX cannot store. Values can still be rounded onto their grids.
GRIDS: dict[str, Float] = {} if _compat.HAS_NEWER_FLOATS else {row.name: row for row in _NEWER_ROWS}

#: The real formats that an array can hold, by name.
FORMATS: dict[str, Format] = {
    row.name: row for row in (*_ROWS, *_NEWER_ROWS) if row.name not in GRIDS
}

#: Every supported dtype, with its format or the format of its two parts.
_BY_DTYPE: dict[Any, Format] = {
    **{np.dtype(name): row for name, row in FORMATS.items()},
    np.dtype("complex64"): FLOAT32,
    np.dtype("complex128"): FLOAT64,
}


#: What people call the formats, for error messages.
_NICKNAMES: dict[str, list[str]] = {
    **{f"{short}{bits}": [f"float{bits}"] for short in ("f", "fp") for bits in (16, 32, 64)},
    **{name.split("_")[1]: [name] for name in (*FORMATS, *GRIDS) if "_" in name},
    "bf16": ["bfloat16"],
    "e4m3": ["float8_e4m3fn"],  # not float8_e4m3, which no hardware has
    "e8m0": ["float8_e8m0fnu"],
    "e5m3": ["float8_e5m3fnu"],
    "e2m1": ["float4_e2m1fn"],
    "e2m3": ["float6_e2m3fn"],
    "e3m2": ["float6_e3m2fn"],
    **{f"{short}4": ["float4_e2m1fn"] for short in ("fp", "float")},
    **{f"{short}6": ["float6_e2m3fn", "float6_e3m2fn"] for short in ("fp", "float")},
    **{f"{short}8": ["float8_e4m3fn", "float8_e5m2"] for short in ("fp", "float")},
    "mxfp8": ["mxfp8_e4m3", "mxfp8_e5m2"],
    "mxfp6": ["mxfp6_e2m3", "mxfp6_e3m2"],
}


def nickname_hint(name: Any) -> str | None:
    """What to write in place of a nickname, if this is one."""
    meant = [repr(it) for it in _NICKNAMES.get(str(name).lower(), [])]
    if len(meant) > 1:
        return f"{name!r} may mean {' or '.join(meant)}, so write one of those"
    return f"write {meant[0]} for {name!r}" if meant else None


def is_supported(dtype: Any) -> bool:
    return dtype in _BY_DTYPE


def has_scaled_prefix(name: Any) -> bool:
    """Whether a name, spelt rightly or not, is meant for a scaled format."""
    return isinstance(name, str) and name.lower().startswith(("mxfp", "nvfp"))


def unsupported(dtype: Any) -> TypeError:
    """The error for a dtype, or a name of one, that no cast takes."""
    name, hint = str(dtype), nickname_hint(dtype)
    if name in GRIDS:
        cure = (
            f"that needs jax {_compat.FIRST_WITH_NEWER_FLOATS} or later. On this version, "
            f"jaxcast.round_to(x, '{dtype}') gives its values"
        )
    elif has_scaled_prefix(name):
        cure = f"it is for jaxcast.quantize; {hint}" if hint else "it is for jaxcast.quantize"
    elif name.startswith("key<"):
        cure = "jax.random.key_data(key) gives the integers in a PRNG key"
    else:
        cure = hint or f"use one of {', '.join(map(str, _BY_DTYPE))}"
    return TypeError(f"jaxcast cannot cast to or from {dtype}: {cure}.")


def format_of(dtype: Any) -> Format:
    """The format of a dtype, or of each part of a complex one."""
    if not is_supported(dtype):
        raise unsupported(dtype)
    return _BY_DTYPE[dtype]


def covers(target: Format, source: Format) -> bool:
    """Whether the range of `target` includes every finite value of `source`."""
    return target.min <= source.min and source.max <= target.max


def is_finer(target: Format, source: Format) -> bool:
    """Whether no value of `source` needs rounding on the way to `target`."""
    if isinstance(target, Integer):
        return isinstance(source, Integer)
    return target.precision >= source.precision and target.step_exponent <= source.step_exponent


def holds(target: Format, source: Format) -> bool:
    """Whether every finite value of `source` is a value of `target`."""
    return covers(target, source) and is_finer(target, source)


@dataclasses.dataclass(frozen=True)
class FloatFormat:
    """A custom IEEE-style format for `round_to`, with subnormals, infinities and NaN.

    Args:
        exponent_bits: 2 to 11. The bias is `2**(exponent_bits - 1) - 1`.
        mantissa_bits: 1 to 52, not counting the implicit bit.

    >>> tf32 = jaxcast.FloatFormat(exponent_bits=8, mantissa_bits=10)
    >>> float(jaxcast.round_to(jnp.float32(1.0007), tf32))
    1.0009765625
    """

    exponent_bits: int
    mantissa_bits: int

    def __post_init__(self) -> None:
        for name, least, purpose in (
            ("exponent_bits", 2, "to have normal numbers as well as infinity"),
            ("mantissa_bits", 1, "to tell NaN from infinity"),
        ):
            value, most = getattr(self, name), getattr(FLOAT64, name)
            if isinstance(value, bool) or not isinstance(value, int | np.integer):
                raise TypeError(f"FloatFormat's {name} must be an integer, not {value!r}.")
            if not least <= value <= most:
                raise ValueError(
                    f"FloatFormat's {name} must be from {least} to {most}, not {value}: a "
                    f"format needs {least} {purpose}, and must fit in float64."
                )
            object.__setattr__(self, name, operator.index(value))


def format_named(spelling: FloatFormat | str) -> Format:
    """The row for an unscaled format, as `parse_format` spells it."""
    if isinstance(spelling, str):
        return FORMATS.get(spelling) or GRIDS[spelling]
    exponent_bits, mantissa_bits = spelling.exponent_bits, spelling.mantissa_bits
    name = f"FloatFormat({exponent_bits}, {mantissa_bits})"
    return Float(name, exponent_bits, mantissa_bits, (1 << (exponent_bits - 1)) - 1, "ieee")
