"""Products with `Quantized` weights on a CPU, beside float32's. Each function returns a table."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax
from timing import Call, against, jitted, race, table

import jaxcast
from jaxcast import ScaledFormat

FORMATS: dict[str, Any] = {
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "int4 in 128s, zero points": ScaledFormat("int4", 128, scale="bfloat16", zero_point=True),
    "int8 by channel": ScaledFormat("int8", -1),
    "fp8 in 128 × 128": ScaledFormat("float8_e4m3fn", (128, 128)),
    "mxfp8": "mxfp8_e4m3",
}
#: The axis of a weight that is summed, by the name of its layout.
LAYOUTS = {"[out, in]": 1, "[in, out]": 0}
#: Six of these hold 277 MB in float32, and 39 MB in 4 bits.
CHAIN = [(2048, 5632), (5632, 2048)] * 3
#: For each count of rows, the most time that a product should take, over float32's.
MANY_ROWS = {9: 0.9, 16: 0.9, 50: 1.0, 512: 1.1}
#: The formats that are also timed with the rows rounded to int8.
IN_INTEGERS = ("nvfp4", "int8 by channel")
#: The inputs and outputs of a layer's matrices in SmolLM2-135M.
SMALL_LAYER = [
    (576, 576),
    (576, 192),
    (576, 192),
    (576, 576),
    (576, 1536),
    (576, 1536),
    (1536, 576),
]


def _numbers(summed: int) -> lax.DotDimensionNumbers:
    return ((1,), (summed,)), ((), ())


def _weight(inputs: int, outputs: int, summed: int) -> np.ndarray:
    shape = (outputs, inputs) if summed else (inputs, outputs)
    return np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(inputs**0.5)


def _quantized(weight: Any, format: Any, summed: int) -> jaxcast.Quantized:
    is_square = isinstance(getattr(format, "block", None), tuple)
    return jaxcast.quantize(weight, format, axis=-1 if is_square else summed)


def _own_copies(weights: list[Any]) -> list[Any]:
    """Weights that shared memory would also share the cache."""
    return [jax.tree.map(lambda part: jax.numpy.array(part, copy=True), w) for w in weights]


def _chain(dot: Callable[..., Any], summed: int) -> Callable[..., Any]:
    return lambda x, weights: functools.reduce(lambda x, w: dot(x, w, _numbers(summed)), weights, x)


def _check(got: Any, want: Any) -> None:
    if not np.allclose(got, want, atol=1e-4 * np.abs(want).max()):
        raise SystemExit("A product differs from that with the dequantized weights.")


def _qwix(dense: list[Any], x: Any, summed: int) -> dict[str, Call]:
    if not importlib.util.find_spec("qwix"):
        return {}
    from qwix._src.core import dot_general, qarray

    calls = {}
    for name, qtype, tile in (("int8", "int8", None), ("int4", "int4", 128)):
        tiled = {} if tile is None else {summed: tile}
        how = qarray.HowToQuantize(
            qtype=np.dtype(qtype), channelwise_axes=[1 - summed], tiled_axes=tiled
        )
        weights = _own_copies([qarray.quantize(w, how) for w in dense[:2]] * 3)
        calls[f"Qwix, {name}"] = jitted(_chain(dot_general.dot_general, summed), x, weights)
    return calls


def _pytorch(dense: list[Any], x: Any) -> dict[str, Call]:
    """PyTorch's own weight-only kernels, which are fast only for bfloat16 rows."""
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    def chain(dot: Callable[..., Any], rows: Any, weights: list[Any]) -> Call:
        return lambda: functools.reduce(lambda rows, w: dot(rows, *w), weights, rows)

    rows, weights = torch.tensor(np.array(x)), [torch.tensor(np.array(w)) for w in dense]
    int8, int4 = [], []
    for w in weights:
        scale = w.abs().amax(1) / 127
        int8.append(((w / scale[:, None]).round().to(torch.int8), scale.bfloat16()))
        groups = w.reshape(len(w), -1, 128)
        scale = groups.abs().amax(2) / 7
        codes = ((groups / scale[..., None]).round() + 8).reshape(w.shape).to(torch.int32)
        scales_and_zeros = torch.stack([scale.T, 0 * scale.T], -1).bfloat16().contiguous()
        int4.append((torch._convert_weight_to_int4pack_for_cpu(codes, 1), 128, scales_and_zeros))
    return {
        "PyTorch, float32": chain(torch.nn.functional.linear, rows, [(w,) for w in weights]),
        "PyTorch, int8": chain(torch._weight_int8pack_mm, rows.bfloat16(), int8),
        "PyTorch, int4": chain(torch._weight_int4pack_mm_for_cpu, rows.bfloat16(), int4),
    }


def chain_table(counts: Iterable[int] = (1, 8), *, peers: bool = True) -> str:
    """Time over float32's, through a chain of weights that is too large for the cache."""
    columns: dict[tuple[str, int], dict[str, float]] = {}
    in_integers = functools.partial(jaxcast.dot_general, recipe="int8")
    for layout, summed in LAYOUTS.items():
        pair = [_weight(*shape, summed) for shape in CHAIN[:2]]
        dense = _own_copies(pair * 3)
        narrow = {
            name: _own_copies([_quantized(w, format, summed) for w in pair] * 3)
            for name, format in FORMATS.items()
        }
        for count in counts:
            x = jax.device_put(_weight(count, CHAIN[0][0], 0))
            calls = {"float32": jitted(_chain(lax.dot_general, summed), x, dense)}
            for name, weights in narrow.items():
                calls[name] = jitted(_chain(jaxcast.dot_general, summed), x, weights)
                wide = [jaxcast.dequantize(q) for q in weights[:2]] * 3
                _check(calls[name]()[:16], _chain(lax.dot_general, summed)(x[:16], wide))
            for name in IN_INTEGERS:
                calls[f"{name}, int8 rows"] = jitted(_chain(in_integers, summed), x, narrow[name])
            if peers:
                calls |= _qwix(dense, x, summed) | (_pytorch(dense, x) if summed else {})
            columns[layout, count] = race(calls, rounds=7, burst=2)

    def cell(times: dict[str, float], name: str, count: int) -> str:
        if name == "float32":
            return f"{times[name] * 1e3:.1f} ms"
        if name not in times:
            return ""
        ratio = times[name] / times["float32"]
        return against(f"{ratio:.2f}×", ratio <= MANY_ROWS.get(count, np.inf))

    rows = [
        [name, *(cell(times, name, count) for (_, count), times in columns.items())]
        for name in next(iter(columns.values()))
    ]
    header = [f"{layout}, {count} row{'s' * (count > 1)}" for layout, count in columns]
    return table(["weights", *header], rows)


def _small_layer(dot: Callable[[Any, Any], Any], x: Any, weights: list[Any]) -> Any:
    query, key, value, out, gate, up, down = weights
    x = x + dot(dot(x, query) * (dot(x, key) * dot(x, value)).mean(), out)
    return jax.numpy.tanh(x + dot(dot(x, gate) * dot(x, up), down))


def small_model_table(layers: int = 30) -> str:
    """Time over float32's for one row through small matrices, where each call's cost matters."""
    columns: dict[str, dict[str, float]] = {}
    for layout, summed in LAYOUTS.items():
        numbers, x = _numbers(summed), jax.device_put(_weight(1, 576, 0))

        def dot(x: Any, weight: Any, numbers: Any = numbers) -> Any:
            return jaxcast.dot_general(x, weight, numbers)

        def unrolled(x: Any, model: list[Any]) -> Any:
            return functools.reduce(functools.partial(_small_layer, dot), model, x)

        def sliced(x: Any, stack: list[Any]) -> Any:
            return lax.scan(lambda x, weights: (_small_layer(dot, x, weights), None), x, stack)[0]

        dense = [_weight(*shape, summed) for shape in SMALL_LAYER]
        layer = {"float32": dense}
        layer |= {name: [_quantized(w, f, summed) for w in dense] for name, f in FORMATS.items()}
        models = {name: list(map(_own_copies, [it] * layers)) for name, it in layer.items()}
        columns[f"{layout}, unrolled"] = race(
            {name: jitted(unrolled, x, model) for name, model in models.items()}, rounds=7
        )
        stacks = {
            name: jax.tree.map(lambda *parts: jax.device_put(np.stack(parts)), *model)
            for name, model in models.items()
        }
        for way, function in (
            ("scanned", sliced),
            ("indexed in place", jaxcast.dequantizing(sliced)),
        ):
            calls = {name: jitted(function, x, stack) for name, stack in stacks.items()}
            columns[f"{layout}, {way}"] = race(calls, rounds=5, burst=2)
    rows = [["float32", *(f"{times['float32'] * 1e3:.1f} ms" for times in columns.values())]]
    rows += [
        [name, *(f"{times[name] / times['float32']:.2f}×" for times in columns.values())]
        for name in FORMATS
    ]
    return table(["weights", *columns], rows)
