"""The native kernels on the host: compiled under ASan and UBSan, and as nvcc's PTX."""

import itertools
import random
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import sanitized
from helpers import NAMES, NEWER, documented_bits, hard, pack, unpack
from ptx import machine

from jaxcast import reference
from jaxcast._backends import custom_call
from jaxcast._bits import randomness
from jaxcast._formats.formats import FORMATS
from jaxcast._formats.modes import Cast, default_overflow, nan_constant, resolve
from jaxcast._selfcheck import samples

pytestmark = [pytest.mark.sweep, pytest.mark.once, pytest.mark.xdist_group("simulator")]

HERE = Path(__file__).parent
CUDA, CUDA_BACKWARDS, PTX = range(3)
SETS = list(range(3, 3 + len(sanitized.SETS)))
# On Arm these tests are about the CPU's kernels, and need no nvcc.
CUDA_ORDERS = [] if sanitized.IS_ARM else [CUDA, CUDA_BACKWARDS]
ENGINES = [*CUDA_ORDERS, *SETS]
needs_cuda = pytest.mark.skipif(not CUDA_ORDERS, reason="the CUDA kernels are simulated on x86-64")
ONE_OF_EACH_WIDTH = ["int2", "float4_e2m1fn", "float8_e4m3fn", "bfloat16", "float32", "int64"]
SR = {"rounding": "stochastic"}


class Case(NamedTuple):
    x: np.ndarray
    target: str
    mode: dict
    engine: int
    offsets: tuple = (0, 0)
    keys: np.ndarray | None = None  # one for each row
    skipped: int = 0
    bits: np.ndarray | None = None


def cuda_options():
    if not shutil.which("nvcc"):
        pytest.skip("CUDA's headers come with nvcc")
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "none.cu"], capture_output=True, text=True)
    (headers,) = re.findall(r'^#\$ INCLUDES="-I(.*?)"', plan.stderr, re.MULTILINE)
    return ["-DJAXCAST_SIMULATE_CUDA", "-rdynamic", "-isystem", headers]


@pytest.fixture(scope="module")
def simulator(pytestconfig):
    options = cuda_options() if CUDA_ORDERS else []
    program = sanitized.program(
        pytestconfig, "simulate.cc", ["casts.cc", "general_cast.cc", "sources.cc"], *options
    )

    def run(jobs):
        """Its output, and each job's random words and right result."""
        requests, *rest = zip(*map(serialize, jobs), strict=True)
        return program(requests), *rest

    return run


@pytest.fixture(scope="module")
def emulate(simulator):
    """Runs each job's kernels as nvcc compiles them for sm_90."""
    command = ["nvcc", "-ptx", "-arch=sm_90", "-std=c++17", "-I", HERE.parents[1] / "csrc"]
    text = subprocess.check_output([*command, HERE / "native/kernels.cu", "-o", "-"], text=True)
    entries = {part.split("(")[0]: f".entry {part}" for part in text.split(".entry ")[1:]}

    def run(jobs):
        output, noises, wants = simulator(jobs)
        for job, line, noise, want in zip(
            jobs, output.decode().splitlines(), noises, wants, strict=True
        ):
            before, after = (bytes([machine.POISON]) * offset for offset in job.offsets)
            contents = before + pack(job.x), after + bytes(len(pack(want))), noise.tobytes()
            buffers = [np.frombuffer(data, np.uint8).copy() for data in contents]
            for name, threads, *arguments in map(str.split, line.split(";")[:-1]):
                arguments = [np.frombuffer(bytes.fromhex(text), np.uint8) for text in arguments]
                machine.launch(
                    entries[name], name, -(-int(threads) // 256), 256, arguments, buffers
                )
                run.launched.add(name)
            problem = samples.mismatch(job.x, unpack(buffers[1][len(after) :], want), want)
            assert problem is None, (problem, job[1:])

    run.launched, run.kernels = set(), entries.keys()
    return run


@pytest.fixture
def simulate(simulator):
    def run(jobs):
        output, _, wants = simulator(jobs)
        output = np.frombuffer(output, np.uint8)
        for job, want in zip(jobs, wants, strict=True):
            size = len(pack(want))
            problem = samples.mismatch(job.x, unpack(output[:size], want), want)
            assert problem is None, (problem, job[1:])
            output = output[size:]
        assert output.size == 0

    return run


def serialize(job):
    """The simulator's input for a job, its random words, and the right result."""
    x, source, target = job.x, FORMATS[job.x.dtype.name], FORMATS[job.target]
    rounding, overflow = resolve(target, job.mode.get("rounding"), job.mode.get("overflow"))
    nan = nan_constant(job.mode.get("nan"), target)
    cast = Cast.of(source, target, rounding, overflow or default_overflow(source, target), nan)
    bits = words = samples.random_bits(x.size if rounding == "stochastic" else 0)
    row_size = 0
    if job.bits is not None:
        bits = words = job.bits
    if job.keys is not None:
        words = np.asarray(randomness.scramble(job.keys).stacked())
        row_size = (job.skipped + x.size) // len(job.keys)
        bits = np.hstack(
            [documented_bits(key, np.arange(job.skipped, row_size)) for key in job.keys]
        )
    header = [*custom_call.members(cast), job.engine, job.skipped, x.size, *job.offsets]
    header += [words.size, row_size]
    want = reference.astype(x, job.target, **samples.with_bits(job.mode, bits))
    return np.array(header, np.uint64).tobytes() + pack(x) + words.tobytes(), words, want


def sample(name, size):
    return np.random.default_rng(size).choice(hard(name), size)


@pytest.mark.parametrize("source", NAMES)
def test_every_pair_and_mode(source, simulate):
    x = hard(source, limit=301)
    turns = itertools.cycle([[order, *SETS] for order in CUDA_ORDERS] or [SETS])
    modes = [(t, m) for t in NAMES for m in samples.distinct_modes(FORMATS[source], FORMATS[t])]
    x = np.resize(x, max(x.size, 19))  # whole groups, and a tail
    simulate([Case(x, t, m, e) for t, m in modes for e in next(turns)])


@needs_cuda
@pytest.mark.parametrize("source", ["float32", "bfloat16"])
def test_fast_paths_and_hardware_conversions(source, simulate):
    targets = [name for name in NAMES if FORMATS[name].bits <= 8] + ["float16", "bfloat16"]
    jobs = []
    for target in targets:
        modes = [m for m in samples.every_mode(FORMATS[target]) if m["rounding"] == "nearest_even"]
        jobs += [Case(hard(source), target, mode, CUDA) for mode in [*modes, {}, {"nan": 1}]]
    simulate(jobs)


@pytest.mark.parametrize("engine", SETS)
@pytest.mark.parametrize("source", ["float32", "bfloat16", "float16", "int32"])
def test_the_fast_loops_on_every_hard_input(source, engine, simulate):
    """NaN and infinity take a branch of their own, so they are both set apart and spread about."""
    x = hard(source, limit=2**13)
    x = np.concatenate(
        [np.sort(x.view(f"uint{8 * x.itemsize}")).view(x.dtype), sample(source, 999)]
    )
    targets = ["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "float8_e3m4"]
    targets += ["float4_e2m1fn", "int2", "uint4", "int8", "uint16", "int32", *NEWER[:2]]
    modes = [(t, m) for t in targets for m in samples.distinct_modes(FORMATS[source], FORMATS[t])]
    simulate([Case(x, t, m, engine) for t, m in [*modes, *((t, {"nan": 1}) for t in targets)]])


def least_bits_that_round_away(x, target):
    """Found by bisection, with the reference. An exact value gets the largest bits."""

    def cast(bits):
        return reference.astype(x, target, overflow="saturate", random_bits=bits, **SR)

    bits = np.zeros(x.size, np.uint32)
    inward = cast(bits)
    for place in reversed(range(32)):
        trial = bits + np.uint32(2**place)
        bits = np.where(cast(trial - np.uint32(1)) == inward, trial, bits)
    return bits


@pytest.mark.parametrize(
    "target", ["float16", "float8_e4m3fn", "float8_e5m2", "float8_e3m4", "float4_e2m1fn"]
)
def test_random_bits_on_each_side_of_a_carry(target, simulate):
    """One lane near a carry changes the path of its whole vector, so easy ones lie between them."""
    rng, count, stride = np.random.default_rng(0), 1500, 33
    exponents = np.log2(float(FORMATS[target].max)) * rng.uniform(-2.5, 1, count) - 1
    near = (rng.choice([-1, 1], count) * 2**exponents).astype(np.float32)
    distances = rng.choice([-1, 1], count) * (2 ** rng.uniform(-1, 21, count)).astype(np.int64)
    x, bits = np.ones(count * stride, np.float32), np.full(count * stride, 2**31, np.uint32)
    x[::stride] = near
    bits[::stride] = (least_bits_that_round_away(near, target) + distances).clip(0, 2**32 - 1)
    simulate([Case(x, target, SR, engine, bits=bits) for engine in SETS])


@pytest.mark.parametrize("engine", ENGINES)
def test_lengths_around_each_vector_tile_and_block(engine, simulate):
    edges = 8, 16, 32, 64, 256, 512, 2048
    lengths = [0, 1, 3, *(edge + i for edge in edges for i in (-1, 0, 1)), 4099]
    pairs = itertools.product(ONE_OF_EACH_WIDTH, repeat=2)
    simulate([Case(sample(s, n), t, {}, engine) for s, t in pairs for n in lengths])


@pytest.mark.parametrize("engine", ENGINES)
def test_misaligned_pointers(engine, simulate):
    offsets = [(1, 0), (0, 1), (2, 2), (4, 0), (0, 4), (8, 8)]
    cases = itertools.product(ONE_OF_EACH_WIDTH, ONE_OF_EACH_WIDTH, offsets, [{}, SR])
    simulate([Case(sample(s, 267), t, mode, engine, offset) for s, t, offset, mode in cases])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_key_for_each_row(engine, simulate):
    keys = np.arange(14, dtype=np.uint32).reshape(7, 2)
    cases = itertools.product(["bfloat16", "int4"], [1, 3, 8, 301])
    simulate([Case(sample("float32", 7 * n), t, SR, engine, keys=keys) for t, n in cases])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("skipped", [2**31 - 1024, 2**32 - 1024, 2**35 - 1024])
def test_indices_past_32_bits(engine, skipped, simulate):
    x, key = sample("bfloat16", 2051), np.uint32([[1, 2]])
    jobs = [Case(x, t, {}, engine, skipped=skipped) for t in ("float8_e4m3fn", "int4")]
    jobs += [Case(x, "float4_e2m1fn", SR, engine, (o, 0), key, skipped) for o in (0, 2)]
    simulate(jobs)


@needs_cuda
@pytest.mark.parametrize("source", NAMES)
def test_ptx_of_every_pair(source, emulate):
    rng, x, jobs = random.Random(source), np.resize(hard(source, limit=2048), 2048), []
    for target in NAMES:
        drawn = rng.choice(samples.distinct_modes(FORMATS[source], FORMATS[target]))
        jobs += [Case(x, target, {}, PTX), Case(x, target, drawn, PTX)]
    emulate(jobs)


@needs_cuda
def test_ptx_of_every_kernel(emulate):
    modes = [{}, {"rounding": "nearest_even", "overflow": "saturate"}, SR]
    targets = [*ONE_OF_EACH_WIDTH, "uint2", "int4", "int8", "float8_e5m2", "float8_e3m4", "float16"]
    cases = itertools.product([*ONE_OF_EACH_WIDTH, "float16"], targets, modes)
    emulate.launched.clear()
    emulate([Case(np.resize(hard(s, 2048), 2048), t, mode, PTX) for s, t, mode in cases])
    x, keys = sample("float32", 3 * 89), np.arange(6, dtype=np.uint32).reshape(3, 2)
    emulate([Case(x, "int4", SR, PTX, offsets, keys) for offsets in [(0, 0), (4, 1)]])
    # No 2-bit float exists to reach the other two.
    assert [name for name in emulate.kernels - emulate.launched if "Adding" not in name] == []
    assert len(emulate.kernels - emulate.launched) == 2
