"""Rounding and overflow modes: their names, their defaults, and what they imply."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import numbers
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jaxcast._formats.formats import (
    BOOL,
    Float,
    Format,
    Integer,
    covers,
    is_finer,
    is_supported,
    nickname_hint,
)

Rounding = Literal[
    "nearest_even", "nearest_away", "toward_zero", "up", "down", "to_odd", "stochastic"
]
Overflow = Literal["saturate", "saturate_keep_inf", "wrap", "nonfinite", "raise"]
Backend = Literal["auto", "stablehlo", "custom_call", "inline"]

ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)
OVERFLOWS: tuple[Overflow, ...] = get_args(Overflow)
BACKENDS: tuple[Backend, ...] = get_args(Backend)

# What other libraries call the same thing, for error messages.
_OTHER_NAMES: Mapping[str, tuple[str, ...]] = {
    "nearest_even": ("nearest", "round", "rint", "even", "half_even", "rne", "rn"),
    "nearest_away": ("away", "half_away", "half_up", "rna"),
    "toward_zero": ("trunc", "truncate", "zero", "fix", "rtz", "rz"),
    "up": ("ceil", "ceiling", "rtp", "ru"),
    "down": ("floor", "rtn", "rd"),
    "to_odd": ("odd", "jam", "rto"),
    "stochastic": ("random", "sr"),
    "saturate": ("clip", "clamp", "sat", "satfinite"),
    "wrap": ("modulo", "mod", "wraparound"),
    "nonfinite": ("inf", "nan", "ieee"),
    "raise": ("error", "check", "checked"),
    "stablehlo": ("xla", "hlo", "jax"),
    "custom_call": ("cuda", "gpu", "cpu", "native", "ffi"),
    "inline": ("pallas", "triton", "mosaic", "lax"),
}


def check_name(argument: str, name: Any, choices: Collection[str]) -> None:
    """Raises unless `name` is one of `choices`, and suggests the one that was meant."""
    if isinstance(name, str) and name in choices:
        return
    lowered = str(name).lower()
    meant = [choice for choice in choices if lowered in _OTHER_NAMES.get(choice, ())]
    meant += difflib.get_close_matches(lowered, choices)
    hint = f" Did you mean {argument}={meant[0]!r}?" if meant else ""
    if lowered.startswith("mx") and (nickname := nickname_hint(name)):
        hint = f" {nickname}."
    raise ValueError(
        f"Unknown {argument} {name!r}.{hint} The choices are {', '.join(map(repr, choices))}."
    )


@dataclasses.dataclass(frozen=True)
class Constant:
    """A number that a format holds. Unlike floats, NaNs compare equal and zeros differ."""

    code: int
    text: str = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return self.text


def nan_constant(nan: Any, target: Format) -> Constant | None:
    """Checks the `nan` argument, and encodes it in `target`."""
    if nan is None:
        return None
    value = nan
    if getattr(nan, "shape", None) == () and is_supported(nan.dtype):
        with contextlib.suppress(TypeError):  # a tracer has no value yet
            value = nan.item()
    if not isinstance(value, numbers.Real):
        raise ValueError(
            f"nan must be a static real number, such as nan=0, not a {type(nan).__name__}."
        )
    code = target.encode(value)  # type: ignore[arg-type]
    if code is None:
        raise ValueError(
            f"{target} cannot hold nan={value!r} exactly. Choose one of its values, such as "
            f"nan={target.max!r}."
        )
    return Constant(code, repr(value))


def resolve(target: Format, rounding: Any, overflow: Any) -> tuple[Rounding, Overflow | None]:
    """Checks the modes against the target alone, and fills in the default rounding."""
    to_float = isinstance(target, Float)
    if rounding is None:
        rounding = "nearest_even" if to_float else "toward_zero"
    check_name("rounding", rounding, ROUNDINGS)
    if overflow is not None:
        check_name("overflow", overflow, OVERFLOWS)
    if overflow == "wrap" and to_float:
        raise ValueError(
            f"overflow='wrap' needs an integer target, but {target} is a float. Write "
            "overflow='saturate' or overflow='nonfinite'."
        )
    if overflow == "nonfinite" and not to_float and target != BOOL:
        raise ValueError(
            f"overflow='nonfinite' needs a float target, but {target} has no infinity or NaN. "
            "Write overflow='saturate' or overflow='wrap'."
        )
    return rounding, overflow


def default_overflow(source: Format, target: Format) -> Overflow:
    if isinstance(target, Float):
        return "nonfinite"
    return "wrap" if isinstance(source, Integer) else "saturate"


def keeps_specials(target: Format, source: Format) -> bool:
    """Whether `target` has infinity and NaN wherever `source` does."""
    return (target.has_inf or not source.has_inf) and (target.has_nan or not source.has_nan)


def check_randomness(rounding: Any, **sources: Any) -> None:
    """Raises unless stochastic rounding, and no other, has exactly one of `sources`."""
    given = [name for name, value in sources.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"Give either {' or '.join(given)}, not both.")
    if rounding == "stochastic" and not given:
        examples = {"key": "key=jax.random.key(0)", "random_bits": "random_bits (a uint32 array)"}
        options = " or ".join(examples[name] for name in sources)
        raise ValueError(f"rounding='stochastic' needs randomness: pass {options}.")
    if rounding != "stochastic" and given:
        raise ValueError(
            f"{given[0]} is only used by stochastic rounding. Add rounding='stochastic', or "
            f"leave {given[0]} out."
        )


def broadcasts_to(have: tuple[int, ...], want: tuple[int, ...]) -> bool:
    """Unlike NumPy's test, this takes symbolic sizes."""
    sizes = zip(reversed(have), reversed(want), strict=False)
    return len(have) <= len(want) and all(size in (1, full) for size, full in sizes)


def check_random_bits(random_bits: Any, shape: tuple[int, ...]) -> None:
    dtype = getattr(random_bits, "dtype", type(random_bits).__name__)
    if dtype != np.uint32:
        raise TypeError(
            f"random_bits must be a uint32 array, not {dtype}. "
            "jax.random.bits(key, x.shape, 'uint32') makes one."
        )
    if not broadcasts_to(random_bits.shape, shape):
        raise ValueError(
            f"random_bits has shape {random_bits.shape}, which does not broadcast to x's shape "
            f"{shape}. Give one uint32 for each element."
        )


def check_complex(source: np.dtype[Any], target: np.dtype[Any], rounding: Rounding) -> None:
    if source.kind == "c" and target.kind not in "cb":
        raise TypeError(
            f"Casting {source} to {target} would drop the imaginary part. Cast x.real, x.imag "
            "or abs(x) instead."
        )
    if target.kind == "c" and rounding == "stochastic":
        raise ValueError(
            f"rounding='stochastic' cannot target {target}. Cast x.real and x.imag with "
            "separate keys, and join them with jax.lax.complex."
        )


class Limits(NamedTuple):
    """The codes, without sign, that values beyond a float target's range become."""

    positive: int
    negative: int
    infinite: int


@dataclasses.dataclass(frozen=True)
class Cast:
    """One cast between real formats: all that a backend needs to know."""

    source: Format
    target: Format
    rounding: Rounding
    overflow: Overflow
    nan_code: int

    @classmethod
    def of(
        cls,
        source: Format,
        target: Format,
        rounding: Rounding,
        overflow: Overflow,
        nan: Constant | None = None,
    ) -> Cast:
        """Builds a cast in which the modes that cannot matter take one fixed value."""
        if overflow == "raise":
            # The check is separate. What passes it keeps its value, infinity included.
            overflow = "saturate_keep_inf"
        nan_code = 1 if target == BOOL else target.nan_code
        if nan is not None and source.has_nan:
            nan_code = nan.code
        return cls(source, target, rounding, overflow, nan_code)._simplified()

    def _simplified(self) -> Cast:
        source, target, rounding, overflow = self.source, self.target, self.rounding, self.overflow
        to_integer = isinstance(target, Integer)
        if rounding == "down" and not source.signed:
            rounding = "toward_zero"
        if isinstance(target, Float) and target.mantissa_bits == 0:  # every significand is odd
            same: dict[Rounding, Rounding] = {
                "nearest_even": "nearest_away",
                "to_odd": "toward_zero",
            }
            rounding = same.get(rounding, rounding)
        if overflow == "saturate_keep_inf" and (to_integer or not source.has_inf):
            overflow = "saturate"
        if isinstance(target, Float) and not target.has_nan:
            overflow = "saturate"
        elif target == BOOL or (
            covers(target, source) and not (source.has_inf and overflow in ("saturate", "wrap"))
        ):
            overflow = default_overflow(source, target)
        # With nothing to round, a mode still tells `nonfinite` which way a large value goes.
        directed = overflow == "nonfinite" and not covers(target, source)
        if target == BOOL or (is_finer(target, source) and not directed):
            rounding = "toward_zero" if to_integer else "nearest_even"
        return dataclasses.replace(self, rounding=rounding, overflow=overflow)

    @property
    def keeps_nan(self) -> bool:
        return self.target.has_nan and self.nan_code == self.target.nan_code

    @property
    def is_identity(self) -> bool:
        source = self.source
        return (
            source == self.target
            and (self.keeps_nan or not source.has_nan)
            and (self.overflow != "saturate" or not source.has_inf)
        )

    @property
    def limits(self) -> Limits:
        """The overflow policy for a float target, as data."""
        target = self.target
        assert isinstance(target, Float)
        inward, outward = target.max_code, target.nonfinite_code
        infinite = inward if self.overflow == "saturate" else outward
        if self.overflow != "nonfinite" or self.rounding in ("toward_zero", "to_odd"):
            return Limits(inward, inward, infinite)
        positive = inward if self.rounding == "down" else outward
        negative = inward if self.rounding == "up" else outward
        return Limits(positive, negative, infinite)
