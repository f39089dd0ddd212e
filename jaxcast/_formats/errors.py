"""The error of `overflow="raise"`, and where warnings point."""

from __future__ import annotations

import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class CastError(ValueError):
    """A cast with `overflow="raise"` met a value that its target cannot hold.

    An eager call raises it. Under `jit`, JAX raises its own runtime error with the same text.

    Args:
        *args: The message, as for any `ValueError`. It gives both dtypes, the number of values
            that do not fit, and the first of them with its index.

    >>> try:
    ...     jaxcast.astype(jnp.array([1, 300]), jnp.uint8, overflow="raise")
    ... except jaxcast.CastError as error:
    ...     print(str(error).split(". ")[0])
    Cannot cast int32 to uint8: 1 value does not fit; the first is 300 at index (1,)
    """

    __module__ = "jaxcast"


def cast_error(
    source: Any, target: Any, count: int, value: Any, index: Iterable[Any], label: str = ""
) -> CastError:
    values = "1 value does" if count == 1 else f"{count} values do"
    cure = "Rescale the data, or choose another overflow policy, such as overflow='saturate'."
    if value != value:
        cure = "Remove the NaNs, or say what they become, such as nan=0."
    return CastError(
        f"{label}Cannot cast {source} to {target}: {values} not fit; the first is {value!s} at "
        f"index {tuple(map(int, index))}. {cure}"
    )


def outside_level() -> int:
    """The `stacklevel` that has the caller's warning point at the first line outside jaxcast."""
    package = str(Path(__file__).parents[1]) + os.sep
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(1 for _ in itertools.takewhile(lambda file: file.startswith(package), files))
