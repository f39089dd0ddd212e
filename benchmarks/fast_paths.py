"""What each fast path earns: the speed of a call that takes it, over its speed without it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from programs import softmax
from timing import race, table, values

import jaxcast
from jaxcast._backends.stablehlo import body, guarded, paths
from jaxcast._formats.formats import FORMATS
from jaxcast._scaled import blocks, elements, stages

E4M3 = "float8_e4m3fn"


class FastPath(NamedTuple):
    name: str
    #: The call that is timed, in words, and as a function of an array of `source`.
    about: str
    source: str
    call: Callable[[Any], Any]
    #: Makes a context in which the path is never taken.
    off: Callable[[], Any]


def _cast(name: str, source: str, target: str, **options: Any) -> FastPath:
    others = {
        kinds: [path for path in candidates if path.__name__ != name]
        for kinds, candidates in paths._PATHS.items()
    }
    about = ", ".join([f"{source} to {target}", *options.values()])
    call = functools.partial(jaxcast.astype, backend="stablehlo", **options)
    off = functools.partial(mock.patch.dict, paths._PATHS, others)
    return FastPath(name, about, source, lambda x: call(x, target), off)


def _giving(owner: Any, name: str, answer: Any) -> Callable[[], Any]:
    return lambda: mock.patch.object(owner, name, lambda *_: answer)


def _fast_paths() -> Iterator[FastPath]:
    yield FastPath(
        "guarded.convert",
        "softmax of bfloat16",
        "bfloat16",
        functools.partial(softmax, jaxcast.astype),
        _giving(guarded, "convert", None),
    )
    yield _cast("in_hardware", "float32", "float16")
    yield _cast("to_float64", "float32", "float64")
    yield _cast("from_float64", "float64", "float32")
    yield _cast("same_exponent", "float16", "float8_e5m2")
    yield _cast("widen_through_float16", E4M3, "float32")
    yield _cast("widen", "float8_e4m3fnuz", "float32")
    yield _cast("widen_by_doubling", E4M3, "float16")
    yield _cast("short_to_float64", "float16", "float64")
    if "float6_e2m3fn" in FORMATS:
        call = lambda x: jaxcast.astype(x, E4M3)  # noqa: E731
        off = _giving(body, "_widens_float6", False)
        yield FastPath("_by_one_convert", f"float6_e2m3fn to {E4M3}", "float6_e2m3fn", call, off)
    yield _cast("round_by_adding", "float32", E4M3)
    yield _cast("narrow_in_16_bits", "bfloat16", E4M3)
    yield _cast("narrow", "float32", E4M3, rounding="up")
    yield _cast("through_float32", "int8", "bfloat16")
    yield _cast("from_bool", "bool", E4M3)
    yield _cast("integer_in_hardware", "int32", "float32")
    yield _cast("integer_to_odd", "int32", "bfloat16")
    yield _cast("to_integer", "float32", "int8")
    for name, grid in [("round_in_place", E4M3), ("round_to_whole", "int8")]:
        call = lambda x, grid=grid: jaxcast.round_to(x, grid)  # noqa: E731
        yield FastPath(name, f"round_to {grid}", "float32", call, _giving(body, name, None))

    def fake(format: Any, axis: int = -1) -> Callable[[Any], Any]:
        return lambda x: jaxcast.fake_quantize(x, format, axis=axis)

    rows = jaxcast.ScaledFormat("int8", -1)
    on_bits = functools.partial(
        mock.patch.object, stages.FakeQuantizeStage, "cpu_hardware", stages.Hardware()
    )
    yield FastPath("cpu_hardware", "fake_quantize, int8 rows", "float32", fake(rows), on_bits)
    general = _giving(elements, "is_moderate", False)
    yield FastPath("is_moderate", "fake_quantize, MXFP8", "float32", fake("mxfp8_e4m3"), general)
    whole = _giving(blocks, "_long_column_axis", None)
    yield FastPath("_band_maxima", "fake_quantize, int8 columns", "float32", fake(rows, 0), whole)


def _row(path: FastPath, size: int) -> list[str]:
    x = jax.device_put(values(path.source, size).reshape(-1, 1024))
    calls, temporaries = {}, []
    for name, context in [("with", contextlib.nullcontext), ("without", path.off)]:
        jax.clear_caches()
        with context():
            compiled = jax.jit(path.call).lower(x).compile()
        calls[name] = lambda compiled=compiled: compiled(x).block_until_ready()
        temporaries.append(compiled.memory_analysis().temp_size_in_bytes)
    fast, plain = (np.asarray(call(), np.float64) for call in calls.values())
    np.testing.assert_array_equal(fast, plain, err_msg=path.name)
    times, saved = race(calls), (temporaries[1] - temporaries[0]) / 2**20
    speed = times["without"] / times["with"]
    return [
        f"`{path.name}`",
        path.about,
        f"{speed:.1f}×",
        f"{saved:.0f}" if abs(saved) >= 1 else "",
    ]


def fast_paths_table(size: int = 2**21) -> str:
    """Each path must also give the values of the code that it stands in for."""
    rows = []
    for path in _fast_paths():
        with jax.enable_x64("float64" in path.about):
            rows.append(_row(path, size))
    return table(["fast path", "call", "speed", "MiB of temporaries saved"], rows)


if __name__ == "__main__":
    print(fast_paths_table())
