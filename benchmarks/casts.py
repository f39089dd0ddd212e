"""`astype` beside its peers and the floor. Each function returns one Markdown table."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import Call, check, floor, jitted, race, table, values

import jaxcast
from jaxcast._backends import choice, libraries
from jaxcast._formats.formats import FORMATS, holds
from jaxcast._formats.modes import Cast, default_overflow, resolve

E4M3, E5M2, FP4 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
DIRECTED = ("toward_zero", "up", "down", "nearest_away", "to_odd")
PEERS = {"PyTorch": "torch", "gfloat": "gfloat"}
_SHORT = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float64": "f64", FP4: "fp4"}


def short(dtype: str) -> str:
    return _SHORT.get(dtype, dtype.removeprefix("float8_"))


class Case(NamedTuple):
    source: str
    target: str
    rounding: str | None = None
    overflow: str | None = None

    def __str__(self) -> str:
        modes = filter(None, self[2:])
        return ", ".join([f"{short(self.source)} → {short(self.target)}", *modes])


CASES = [
    *(Case(s, t, None, "saturate") for t in (E4M3, E5M2) for s in ("float32", "bfloat16")),
    *(Case("float32", t) for t in (FP4, "int4", "bfloat16", "float16", "int8")),
    *(Case("float32", t, r) for t in ("bfloat16", E4M3) for r in (*DIRECTED, "stochastic")),
]


def noise_recipe(x: jax.Array, key: jax.Array) -> jax.Array:
    """Stochastic rounding to bfloat16 as it is written by hand."""
    noisy = lax.bitcast_convert_type(x, jnp.uint32) + (
        jax.random.bits(key, x.shape, "uint32") >> 16
    )
    return lax.bitcast_convert_type((noisy >> 16).astype(jnp.uint16), jnp.bfloat16)


def _host_peers(case: Case, host: np.ndarray, clip: Callable[[Any], Any]) -> dict[str, Call]:
    """The peers that can do this cast. None of them runs on a GPU here."""
    peers: dict[str, Call] = {}
    if case.rounding is None:
        peers["NumPy"] = lambda: clip(host).astype(case.target)
    if (
        case.rounding is None
        and case.target not in (FP4, "int4")
        and importlib.util.find_spec("torch")
    ):
        import torch

        tensor = torch.from_numpy(host.astype(np.float32)).to(getattr(torch, case.source))
        peers["PyTorch"] = lambda: clip(tensor).to(getattr(torch, case.target))
    names = {
        E4M3: "ocp_e4m3",
        E5M2: "ocp_e5m2",
        FP4: "ocp_e2m1",
        "bfloat16": "bfloat16",
        "float16": "binary16",
    }
    modes = {None: "TiesToEven", "nearest_away": "TiesToAway", "toward_zero": "TowardZero"}
    modes |= {"up": "TowardPositive", "down": "TowardNegative"}
    if case.target in names and case.rounding in modes and importlib.util.find_spec("gfloat"):
        import gfloat.formats

        info = getattr(gfloat.formats, f"format_info_{names[case.target]}")
        mode, wide = gfloat.RoundMode[modes[case.rounding]], host.astype(np.float32)
        saturate = case.overflow == "saturate" or case.target == FP4
        peers["gfloat"] = lambda: gfloat.round_ndarray(info, wide, mode, saturate)
    return peers


def checked_cast(case: Case, host: np.ndarray, x: jax.Array, backend: str = "auto") -> Call:
    """The cast under test, checked against the reference."""
    modes: dict[str, Any] = {"rounding": case.rounding, "overflow": case.overflow}
    key = jax.random.key(0) if case.rounding == "stochastic" else None
    call = jitted(
        lambda x, key: jaxcast.astype(x, case.target, key=key, backend=backend, **modes), x, key
    )
    bits = None if key is None else jaxcast.random_bits(key, np.arange(min(x.size, 2**21)))
    check(host, call(), case.target, random_bits=bits, **modes)
    return call


def measure(
    case: Case, size: int, backends: tuple[str, ...] = ("auto",), *, peers: bool = True
) -> dict[str, float]:
    """Nanoseconds for each element, by contender. `peers` adds the floor and the host's casts."""
    host = values(case.source, size)
    x, limit = jax.device_put(host), FORMATS[case.target].max

    def clip(array: Any) -> Any:
        return array.clip(-limit, limit) if case.overflow == "saturate" else array

    calls = {backend: checked_cast(case, host, x, backend) for backend in backends}
    if case.rounding == "stochastic":
        calls["jnp"] = jitted(noise_recipe, x, jax.random.key(0))
    elif case.rounding is None:
        calls["jnp"] = jitted(lambda x: clip(x).astype(case.target), x)
    if peers:
        calls["floor"] = floor(case.source, case.target, size)
        calls |= _host_peers(case, host, clip)
    with np.errstate(all="ignore"):
        return {name: seconds * 1e9 / size for name, seconds in race(calls).items()}


def peers_table(results: dict[Case, dict[str, float]]) -> str:
    columns = ["auto", "floor", "jnp", "PyTorch", "NumPy", "gfloat"]
    columns = [name for name in columns if any(name in times for times in results.values())]
    rows = [
        [
            str(case),
            *(f"{times[name]:.2f}" if name in times else "" for name in columns),
            f"{times['jnp'] / times['auto']:.2f}×" if "jnp" in times else "",
            f"{times['auto'] / times['floor']:.2f}×",
        ]
        for case, times in results.items()
    ]
    return table(["cast", "jaxcast", *columns[1:], "speed over jnp", "time over floor"], rows)


def bandwidth_table(size: int) -> str:
    """Each backend's bytes per second, as a share of a device copy's."""
    is_built = libraries.is_usable(choice.platform_of(jax.devices()[0]))
    backends = ("stablehlo", "custom_call") if is_built else ("stablehlo",)
    words = jnp.arange(size, dtype=jnp.uint32)
    copy = 8 * size / race({"copy": jitted(jnp.copy, words)})["copy"] / 1e9
    rows = []
    for case in CASES:
        times = measure(case, size, backends, peers=False)
        moved = (FORMATS[case.source].bits + FORMATS[case.target].bits) / 8
        shares = (
            f"{moved / times[n] / copy:.0%}" if n in times else "" for n in (*backends, "jnp")
        )
        rows.append([str(case), *shares])
    return f"A device copy moves {copy:.0f} GB/s.\n\n" + table(["cast", *backends, "jnp"], rows)


def _default_cast_ratio(source: str, target: str, size: int, rounds: int) -> float | None:
    """None if XLA cannot compile `jnp.astype` for this pair."""
    host = _cached_values(source, size)
    x = jax.device_put(host)
    ours = jitted(lambda x: jaxcast.astype(x, target), x)
    check(host[: 2**16], ours()[: 2**16], target)
    theirs = jitted(lambda x: jnp.astype(x, target), x)
    try:
        theirs()
    except jax.errors.JaxRuntimeError:
        return None
    times = race({"ours": ours, "jnp": theirs}, rounds)
    return times["ours"] / times["jnp"]


_cached_values = functools.lru_cache(maxsize=1)(values)


def default_casts_table(size: int) -> str:
    """The time of each default cast over that of `jnp.astype`: the medians, and the worst.

    A widening cast, whose target holds every value of its source, is in two rows.
    """
    common = ["float32", "bfloat16", "float16", "int32", "int8", "uint8", "bool"]
    limits = {"common": 1.15, "other": 2, "widening": 1.1}
    groups: dict[str, dict[Case, float]] = {name: {} for name in limits}
    without_jnp = []
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        for source in FORMATS:
            for target in FORMATS:
                is_common = source in (*common, E4M3, E5M2, FP4) and target in common
                widens = source != target and holds(FORMATS[target], FORMATS[source])
                ratio = _default_cast_ratio(source, target, size, 15 if is_common else 3)
                if ratio and ratio > (1 if widens else 1.4) and not is_common:
                    ratio = _default_cast_ratio(source, target, size, 15)  # It may make a list.
                if ratio is None:
                    without_jnp.append(str(Case(source, target)))
                    continue
                groups["common" if is_common else "other"][Case(source, target)] = ratio
                if widens:
                    groups["widening"][Case(source, target)] = ratio
            jax.clear_caches()
    rows = []
    for name, limit in limits.items():
        ratios = groups[name]
        worst = sorted(ratios, key=ratios.__getitem__, reverse=True)[:10]
        within = sum(ratio <= limit for ratio in ratios.values())
        rows.append(
            [
                name,
                f"{np.median(list(ratios.values())):.2f}×",
                f"{within} of {len(ratios)} within {limit}×",
                "; ".join(f"{case} {ratios[case]:.2f}×" for case in worst),
            ]
        )
    text = table(["default casts", "median time over jnp", "target", "the worst ten"], rows)
    if without_jnp:
        text += f"\n\nXLA cannot compile jnp.astype for {'; '.join(without_jnp)}."
    return text


def default_cast(case: Case) -> Cast:
    source, target = FORMATS[case.source], FORMATS[case.target]
    return Cast.of(source, target, resolve(target, None, None)[0], default_overflow(source, target))


def routes_table(size: int) -> str:
    """The native kernel's speed over StableHLO's, for default casts that `auto` sends to it."""
    rows = []
    for source, target in itertools.product(
        ["float32", "bfloat16", "float16", "int8"], ["int4", "uint2", FP4]
    ):
        case, cells = Case(source, target), []
        if least := choice.native_from("auto", default_cast(case), "cpu"):
            for count in (least, size):
                host = values(source, count)
                x = jax.device_put(host)
                times = race(
                    {b: checked_cast(case, host, x, b) for b in ("stablehlo", "custom_call")}
                )
                cells.append(f"{times['stablehlo'] / times['custom_call']:.1f}×")
            rows.append([str(case), *cells])
    return table(["route", "speed over StableHLO, smallest size", "at 2²¹"], rows)


def _compile_seconds(cast: Callable[[Any, str], Any], arrays: list[Any]) -> float:
    targets = itertools.cycle(["bfloat16", "float16", "int8", "int32"])
    start = time.perf_counter()
    jax.jit(lambda xs: [cast(x, next(targets)) for x in xs]).lower(arrays).compile()
    return time.perf_counter() - start


def overheads_table(size: int) -> str:
    x, rows = jax.device_put(values("float32", size)), []
    for target in ("bfloat16", "float16", "int8", E4M3):

        def between(cast: Any, target: str = target) -> Callable[[Any], Any]:
            return lambda x: cast(cast(x * 0.5, target), "float32") + 1

        times = race(
            {"ours": jitted(between(jaxcast.astype), x), "jnp": jitted(between(jnp.astype), x)}, 25
        )
        rows.append(
            [
                f"multiply, to {short(target)} and back, add",
                f"{times['ours'] / times['jnp']:.2f}× jnp's time",
            ]
        )

    small = x[:16]
    many = {
        name: lambda cast=cast: [cast(small, jnp.bfloat16) for _ in range(200)][
            -1
        ].block_until_ready()
        for name, cast in (("ours", jaxcast.astype), ("jnp", jnp.astype))
    }
    times = race(many)
    rows.append(["an eager call on 16 elements", f"{times['ours'] / times['jnp']:.2f}× jnp's time"])

    for kind, step in (("one shape", 0), ("100 shapes", 1)):
        ratios = []
        for attempt in range(3):
            arrays = [
                jax.ShapeDtypeStruct((1024 + attempt, 64 + step * i), "float32") for i in range(100)
            ]
            ratios.append(
                _compile_seconds(jaxcast.astype, arrays) / _compile_seconds(jnp.astype, arrays)
            )
        rows.append(
            [f"tracing and compiling 100 casts, {kind}", f"{np.median(ratios):.2f}× jnp's time"]
        )

    temporary = 0
    for case in CASES:
        key = jax.random.key(0) if case.rounding == "stochastic" else None
        cast = functools.partial(jaxcast.astype, rounding=case.rounding, overflow=case.overflow)
        lowered = jax.jit(cast, static_argnums=1).lower(x.astype(case.source), case.target, key=key)
        temporary = max(temporary, lowered.compile().memory_analysis().temp_size_in_bytes)
    rows.append(["temporary memory, the most of any cast above", f"{temporary} bytes"])

    case, growth = CASES[0], []
    for count in (size, 10 * size):
        host = values(case.source, count)
        times = race(
            {
                "ours": checked_cast(case, host, jax.device_put(host)),
                "floor": floor(*case[:2], count),
            }
        )
        growth.append(times["ours"] / times["floor"])
    rows.append(
        [f"ten times the elements, {case}", f"{growth[1] / growth[0]:.2f}× the floor's growth"]
    )
    return table(["case", "measured"], rows)
