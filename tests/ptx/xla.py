"""Runs a JAX function as XLA compiles it for an H100."""

import collections
import re

import h100
import jax
import numpy as np
from helpers import pack, unpack

from ptx.instructions import U
from ptx.machine import POISON, address, launch

#: Has Triton emit every fusion that it can, as it does those around a dot or a softmax.
TRITON = {"xla_gpu_experimental_enable_triton_heroless_priority_fusion": True}

_KINDS = {"s": "int", "u": "uint", "f": "float", "bf": "bfloat"}


def run(function, *arrays, **options):
    """What an H100 would return for `jax.jit(function)(*arrays)`, under XLA's `options`."""
    # Only the PTX is run, so ptxas need not optimise it.
    compiled = h100.compiled(
        function, *arrays, xla_gpu_disable_gpuasm_optimizations=True, **options
    )
    text, kernels = "\n".join(compiled.dump(".ptx")), _kernels(compiled)
    (hlo,) = compiled.dump("gpu_after_optimizations.txt")
    values, places = {}, _places(compiled)  # the buffers of each instruction
    for line in hlo.split("\nENTRY")[1].split("\n}")[0].splitlines()[1:]:
        parts = re.match(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:, |$)", line)
        name, shapes, operation, operands = parts.groups()
        inputs = []
        for operand, part in re.findall(r"%([^\s,#]+)(?:#(\d+))?", operands):
            inputs += [values[operand][int(part)]] if part else values[operand]
        if operation in ("bitcast", "tuple"):
            values[name] = inputs
        elif operation == "get-tuple-element":
            values[name] = [inputs[int(re.search(r"index=(\d+)", line)[1])]]
        elif operation == "parameter":
            values[name] = [_padded(pack(np.asarray(arrays[int(operands)])))]
        elif operation == "constant":
            values[name] = [_padded(pack(_literal(shapes, line)))]
        elif name in kernels:
            values[name] = places[name]
            buffers = inputs + values[name]
            pointers = [np.array([address(i)], U).view(np.uint8) for i in range(len(buffers))]
            launch(text, *kernels[name], pointers, buffers)
        else:  # XLA makes a memcpy of a copy, or of a slice. Only one from the start is modelled.
            called = re.search(r"calls=(%[\w.-]+)", line)
            body = hlo.split(f"\n{called[1]} ")[1].split("\n}")[0] if called else line
            assert re.search(r" copy\(|slice=\{\[0:", body), line
            (source,), (target,) = inputs, places[name]
            target[:], values[name] = source[: target.size], [target]
        if line.lstrip().startswith("ROOT"):
            results = values[name]
    shapes, structure = jax.tree.flatten(compiled.program.out_info)
    return structure.unflatten(unpack(*pair) for pair in zip(results, shapes, strict=True))


def _kernels(compiled):
    """The kernel, blocks and threads of each fusion. Equal fusions share a kernel."""
    names = "".join(compiled.dump("thunk_metadata.txt"))
    fusions = {int(i): n for n, i in re.findall(r'annotation: "(.*)"\s*thunk_id: (\d+)', names)}
    sizes = r"[\[{](\d+), 1, 1[\]}]"
    pattern = rf"(\d+): k\w*Kernel \[.*?\] (?:kernel=)?(\w+).*?{sizes}.*?{sizes}"
    return {
        fusions[int(thunk)]: (kernel, int(blocks), int(threads))
        for thunk, kernel, blocks, threads in re.findall(
            pattern, "".join(compiled.dump("thunk_sequence.txt"))
        )
    }


def _padded(data):
    """XLA updates packed elements a whole word at a time."""
    return np.frombuffer(data + bytes([POISON]) * (-len(data) % 4), np.uint8).copy()


def _places(compiled):
    """Each instruction's buffers. They are shared as XLA shares them: a kernel may run in place."""
    (text,) = compiled.dump("buffer-assignment.txt")
    buffers, places = {}, collections.defaultdict(dict)
    pattern = r"value: <\d+ ([^\s{]+)(?:\{(\d+)\})? @0> \(size=(\d+),offset=(\d+)"
    for i, allocation in enumerate(text.split("\nallocation ")):
        for name, part, size, offset in re.findall(pattern, allocation):
            fresh = _padded(bytes([POISON]) * int(size))
            places[name][int(part or 0)] = buffers.setdefault((i, size, offset), fresh)
    return {name: [parts[i] for i in sorted(parts)] for name, parts in places.items()}


def _literal(shape, line):
    kind, bits, suffix = re.match(r"([a-z]+)(\d*)(\w*)\[", shape).groups()
    text = re.sub(r"/\*.*?\*/|\(0x\w+\)", "", line).split(" constant(")[1].split(")")[0]
    words = re.findall(r"[^\s{},]+", text)
    if kind == "pred":
        return np.array([word in ("true", "1") for word in words])
    dtype = _KINDS[kind] + bits + (f"_{suffix}" if suffix else "")
    if kind in "su":
        return np.array(list(map(int, words)), _KINDS[kind] + "64").astype(dtype)
    return np.array(list(map(float, words))).astype(dtype)
