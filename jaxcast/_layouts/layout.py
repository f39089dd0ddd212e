"""What a layout is: the names of a quantized weight's parts, and how to put them together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcast._layouts.codes import Shaped, is_matrix_of_codes, may_be_codes
from jaxcast._layouts.files import Stored
from jaxcast._layouts.settings import Config, Table
from jaxcast._layouts.unread import Unread, unpacked
from jaxcast._scaled.quantized import Quantized

FP4, E4M3, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"
FP8_TYPES = (E4M3, "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
FLOAT_SCALES = ("float32", "bfloat16", "float16")


def part_name(weight: str, ending: str) -> str:
    """The name of a part of a weight. An ending with a dot takes the place of ".weight"."""
    return (weight.removesuffix(".weight") if ending.startswith(".") else weight) + ending


def module_of(weight: str) -> str:
    return weight.removesuffix(".weight")


def group_size_in(settings: Config) -> int:
    size = settings["group_size"]
    if type(size) is not int or not (size > 0 or size == -1):
        raise ValueError(f"its group_size must be a positive integer or -1, not {size!r}.")
    return size


def reciprocal(scale: NDArray[Any]) -> NDArray[np.float32]:
    """A scale that multiplies, from one that divides. This rounds it once."""
    with np.errstate(all="ignore"):
        return np.asarray(1 / scale.astype(np.float32))


def check_order(groups: NDArray[Any] | None, group_size: int, is_said_reordered: bool) -> None:
    """Checks a "g_idx", which gives each column's group. Without one, the label has to decide."""
    if group_size == -1:
        return
    if groups is None:
        is_reordered = is_said_reordered
    else:
        is_reordered = not np.array_equal(groups, np.arange(groups.size) // group_size)
    if is_reordered:
        raise ValueError(
            "its groups are reordered (g_idx, from desc_act or actorder), which a Quantized "
            "cannot hold."
        )


class Parts(NamedTuple):
    """The tensors of one weight, by their endings. Taking one removes it here."""

    name: str
    dtype: np.dtype[Any]  # of the dense weight
    stored: dict[str, Stored]

    def first(self, endings: Iterable[str]) -> str:
        """The first of these endings that is present, or else the first of all."""
        return min(endings, key=lambda ending: ending not in self.stored)

    def peek(self, ending: str) -> Stored:
        if ending not in self.stored:
            raise ValueError(f"{part_name(self.name, ending)} is missing.")
        return self.stored[ending]

    def take(self, ending: str, *dtypes: str) -> NDArray[Any]:
        return self.take_unread(ending, *dtypes).read()

    def take_unread(self, ending: str, *dtypes: str) -> Stored:
        """Codes are taken so, since a process may need only its share of them."""
        found = self.peek(ending).dtype
        if dtypes and found.name not in dtypes:
            name = part_name(self.name, ending)
            raise ValueError(f"{name} is {found}, not {' or '.join(dtypes)}.")
        return self.stored.pop(ending)

    def take_fp4(self, ending: str) -> Unread:
        x = self.take_unread(ending, "uint8", "int8", FP4)
        return x if x.dtype == FP4 else unpacked(x, FP4, 4)

    def take_scale(self, ending: str, *dtypes: str) -> NDArray[Any]:
        """Takes a scale of e8m0, or of one of `dtypes`. Most tools store e8m0 as its codes."""
        scale = self.take(ending, *dtypes, E8M0, "uint8")
        return scale.view(E8M0) if scale.dtype == np.uint8 else scale

    def quantized(self, format: Any, *arrays: Any, axis: int = -1, **options: Any) -> Quantized:
        return Quantized(*arrays, format=format, axis=axis, dtype=self.dtype, **options)


class Layout(NamedTuple):
    """How one model's quantized weights are stored.

    Attributes:
        codes: The endings under which a weight's elements may lie. "" is its dense name.
        scales: The endings under which its scale may lie.
        others: The endings of any other parts.
        read: Makes the weight. It must take every part, or raise.
        settings: Sorts the configuration's settings.
        expects: Whether the configuration says that a weight is quantized. If so, and it is
            narrow but has no scale, then that was lost.
    """

    codes: tuple[str, ...]
    scales: tuple[str, ...]
    others: tuple[str, ...]
    read: Callable[[Parts], Quantized]
    settings: Table
    expects: Callable[[str], bool] = lambda weight: False

    def find(self, tensors: Mapping[str, Shaped]) -> dict[str, dict[str, str]]:
        """The quantized weights by their dense names, each with its parts' names by ending."""
        endings = (*self.codes, *self.scales, *self.others)
        weights = {}
        for name, x in tensors.items():
            for ending in endings:
                if not name.endswith(ending):
                    continue
                weight = name.removesuffix(ending) + (".weight" if ending.startswith(".") else "")
                parts = {it: part_name(weight, it) for it in endings}
                parts = {it: part for it, part in parts.items() if part in tensors}
                if ending in self.codes:
                    is_quantized = self._are_codes(name, x, ending, parts)
                else:
                    is_quantized = weight not in tensors and _is_a_part(weight, x, ending)
                if is_quantized:
                    weights[weight] = parts
        return weights

    def _are_codes(self, name: str, x: Shaped, ending: str, parts: dict[str, str]) -> bool:
        if ending:
            return is_matrix_of_codes(name, x)
        if not may_be_codes(name, x) or x.dtype.itemsize > 1:
            return False
        if any(scale in parts for scale in self.scales):
            return True
        return len(x.shape) > 1 and _is_named_as_weight(name) and self.expects(name)


def _is_named_as_weight(name: str) -> bool:
    """Activations and caches have scales too. Fused experts have no ".weight"."""
    return name.endswith((".weight", "_proj"))


def _is_a_part(weight: str, x: Shaped, ending: str) -> bool:
    """Whether a tensor shows `weight` to be quantized, even if the codes of that are lost."""
    if ending.startswith("."):
        # A norm or an activation may have a parameter of such a name, but only one of floats.
        return len(x.shape) > 1 and (x.dtype.itemsize == 1 or x.dtype == np.int32)
    return _is_named_as_weight(weight)
