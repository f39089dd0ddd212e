"""Products with a `Quantized` weight in a program that is split among devices."""

import dataclasses
import functools
import math
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import compiled, cpu_mesh, normal
from jax import P, lax
from jax.experimental import serialize_executable
from narrow_cases import (
    BY_CHANNEL,
    INT4,
    KERNEL_FORMATS,
    OUT_IN,
    SQUARES,
    assert_product,
    dot,
    drawn,
    extreme_cases,
    matrix_numbers,
    rounded_values,
    values,
    weight_for,
)

from jaxcast import Recipe, ScaledFormat, dequantizing, dot_general, fake_quantize
from jaxcast._backends import choice, libraries
from jaxcast._matmul.routes.frozen import kernel_call

ALL = "a", "b"
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


@pytest.fixture
def kernel():
    if jax.default_backend() != "cpu" or not libraries.is_usable("cpu"):
        pytest.skip("needs the CPU library")


@pytest.fixture(params=["kernel", "no_kernel"])
def route(request, monkeypatch):
    if request.param == "no_kernel":
        monkeypatch.setattr(choice, "has_product_kernel", lambda platform: False)
    else:
        request.getfixturevalue("kernel")
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def kernel_calls(executable):
    return re.findall(rf'custom_call_target="{libraries.PRODUCT_TARGET}".*', executable.as_text())


def exchanges(executable):
    """Each operation that passes arrays between devices, and how many elements it gives."""
    pattern = r"= (.*) (all-[a-z-]+?|collective-permute|reduce-scatter)(?:-start)?\("

    def size(types):
        shapes = re.findall(r"\[([\d,]*)\]", types)
        return sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)

    return [(name, size(types)) for types, name in re.findall(pattern, executable.as_text())]


def temporaries(executable):
    return executable.memory_analysis().temp_size_in_bytes


def placed(x, *spec, mesh=None):
    sharding = jax.NamedSharding(mesh or cpu_mesh(), P(*spec))
    return jax.device_put(x, sharding) if isinstance(x, np.ndarray) else x.to_device(sharding)


def run(function, *arguments):
    """The result, and the executable. It must call the kernel."""
    function = jax.jit(function)  # On jax 0.10, an executable refuses 4-bit arrays.
    executable = function.lower(*arguments).compile()
    assert kernel_calls(executable)
    return function(*arguments), executable


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("format", "shape", "summed", "spec", "rows", "axis_type"),
    [
        ("mxfp4", (512, 512), 1, (None, ALL), 1, "Auto"),
        ("nvfp4", (512, 512), 0, ("b", "a"), 17, "Explicit"),
        # In all that follow, blocks straddle shards.
        (SQUARES, (2304, 1024), 1, (ALL, None), 4, "Auto"),
        (INT4, (480, 480), 0, (("b", "a"), None), 2, "Auto"),
        sweep(SQUARES, (2304, 1024), 0, (ALL, None), 4, "Explicit"),
        sweep(SQUARES, (480, 480), 1, ("a", "b"), 9, "Auto"),
        sweep("nvfp4", (480, 480), 1, (None, ALL), 1, "Explicit"),
        sweep(BY_CHANNEL, (1024, 1024), 0, ("a", None), 50, "Explicit"),
    ],
    ids=str,
)
def test_both_products_run_on_each_shard(format, shape, summed, spec, rows, axis_type):
    """Each takes one all-reduce if its summed axis is split, and nothing else moves."""
    mesh, q = cpu_mesh(axis_type), weight_for(format, shape, summed)
    weights, counts = placed(q, *spec, mesh=mesh), [2 ** len(jax.tree.leaves(it)) for it in spec]

    def forward(x, q):
        out = P(None, spec[1 - summed]) if axis_type == "Explicit" else None
        return dot_general(x, q, matrix_numbers(summed), out_sharding=out)

    x = placed(normal(rows, shape[summed]), None, spec[summed], mesh=mesh)
    for axis, function in [
        (summed, forward),
        (1 - summed, lambda g, q: jax.vjp(lambda x: forward(x, q), x)[1](g)[0]),
    ]:
        given = normal(rows, shape[axis])
        with jax.set_mesh(mesh):
            got, executable = run(function, placed(given, None, spec[axis], mesh=mesh), weights)
        assert_product(got, given, values(q), matrix_numbers(axis))
        assert got.sharding.is_equivalent_to(jax.NamedSharding(mesh, P(None, spec[1 - axis])), 2)
        own_result = rows * shape[1 - axis] // counts[1 - axis]
        assert exchanges(executable) == [("all-reduce", own_result)] * (counts[axis] > 1)
        assert temporaries(executable) < math.prod(shape) / math.prod(counts)


@pytest.mark.sweep
@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("format", KERNEL_FORMATS, ids=str)
def test_every_format(format):
    q, x = weight_for(format, (72, 200), 1), normal(3, 200)
    got, executable = run(dot, x, placed(q, "a", "b"))
    assert_product(got, x, values(q), OUT_IN)
    assert exchanges(executable) == [("all-reduce", 3 * 36)]


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("x_shape", "numbers", "spec"),
    [
        ((3, 4, 80), (((1, 2), (1, 2)), ((), ())), ("a", "b")),
        sweep((80, 3), (((0,), (2,)), ((), ())), (None, "a", "b")),
        sweep((3, 6, 4), (((2,), (1,)), ((1,), (0,))), ("b", "a")),
        sweep((6, 3, 80), (((0, 2), (0, 2)), ((), ())), ("a", None, "b")),
    ],
    ids=str,
)
def test_any_dimension_numbers(x_shape, numbers, spec):
    """Each of the six matrices has a tensor scale of its own."""
    q, x = drawn("nvfp4", (6, 4, 80)), normal(*x_shape)
    scales = np.float32([1, 2, 3, 4, 5, 6])
    want = values(dataclasses.replace(q, tensor_scale=np.float32(1))) * scales[:, None, None]
    q = placed(dataclasses.replace(q, tensor_scale=scales), *spec)
    got, executable = run(lambda x, q: dot(x, q, numbers), x, q)
    assert_product(got, x, want, numbers)
    assert [name for name, _ in exchanges(executable)] == ["all-reduce"]


@pytest.mark.sweep
@pytest.mark.usefixtures("kernel")
def test_extremes():
    product = jax.jit(dot)
    for q, size in extreme_cases(1).values():
        x = (np.random.default_rng(0).uniform(1, 2, (2, 72)) * size).astype(np.float32)
        assert_product(product(x, placed(q, "a", "b")), x, values(q), OUT_IN)


@pytest.mark.usefixtures("kernel")
def test_scales_that_must_move_keep_the_least_power_of_two():
    q, x = extreme_cases(1)["the least power of two"][0], normal(2, 72) * np.float32(1e20)
    apart = dataclasses.replace(q, data=placed(q.data, None, "b"), scale=placed(q.scale, "a"))
    assert_product(run(dot, x, apart)[0], x, values(q), OUT_IN)


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("of_rows", "of_weights", "own_rows"),
    [(("a",), ("b",), 4), ((ALL,), (None, "a"), 4), sweep((ALL,), (), 2), sweep(("a",), (ALL,), 8)],
    ids=str,
)
def test_rows_stay_split_over_the_devices_that_the_weights_leave(of_rows, of_weights, own_rows):
    q, x = drawn("mxfp4", (256, 256)), normal(8, 256)
    got, executable = run(dot, placed(x, *of_rows), placed(q, *of_weights))
    assert_product(got, x, values(q), OUT_IN)
    assert f"constraints={{f32[{own_rows}," in kernel_calls(executable)[0]
    assert all(size <= x.size for _, size in exchanges(executable))


@pytest.mark.usefixtures("kernel")
def test_bfloat16_is_rounded_once_after_the_all_reduce():
    q = drawn(BY_CHANNEL, (1, 4))
    q = dataclasses.replace(q, data=np.ones((1, 4), np.int8), scale=np.ones((1, 1), np.float32))
    x = np.array([[256, 1, -256, 0]], "bfloat16")
    assert run(lambda x, q: dot(x, q, dtype=x.dtype), x, placed(q, None, "a"))[0] == 1


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("block", "length", "is_ragged", "row_block"),
    [(32, 256, False, 32), (32, 192, False, 0), sweep(-1, 256, False, 64), sweep(-1, 256, True, 0)],
)
def test_int8_rows_are_rounded_as_on_one_device(block, length, is_ragged, row_block):
    """The kernel multiplies integers, unless it would have to round a block that straddles."""
    format = ScaledFormat("int8", block)
    q, x = drawn(ScaledFormat("int8", 32), (1, length, 16), axis=1), normal(3, length)

    def product(x, w):
        return lax.ragged_dot(x, w, np.int32([3])) if is_ragged else x @ w[0]

    product = dequantizing(product, recipe=Recipe(format, None, None))
    with mock.patch.object(kernel_call, "description", wraps=kernel_call.description) as spy:
        got, _ = run(product, x, placed(q, None, ALL))
    rounded = jax.jit(lambda x: fake_quantize(x, format))(x)
    assert_product(got, rounded, values(q)[0], matrix_numbers(0))
    assert {call.args[1]["row_block"] for call in spy.call_args_list} == {row_block}


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("format", "width", "spec", "most_bytes"),
    [
        (INT4, 256, (None, None, ALL), 1 / 8),
        ("nvfp4", 256, ("a", "b"), 1 / 8),
        sweep(SQUARES, 320, (None, ALL), 1 / 8),
        sweep("mxfp8_e4m3", 264, (None, None, ALL), 3),
    ],
    ids=str,
)
def test_a_scan_reads_each_layer_where_it_lies(format, width, spec, most_bytes):
    """The last has shards of 66 columns, so that a layer's shard is copied, for blocks of 2."""
    stack, x = weight_for(format, (16, width, width), 2), normal(1, width)

    def model(stack, x):
        return lax.scan(lambda _, w: (None, x @ w.T), None, stack)[1]

    got, executable = run(dequantizing(model), placed(stack, *spec), x)
    assert_product(got.swapaxes(0, 1), x, values(stack), (((1,), (2,)), ((), ())))
    assert [name for name, _ in exchanges(executable)] == ["all-reduce"] * (spec != (None, ALL))
    assert temporaries(executable) < most_bytes * width * width


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("spec", [("a", None, "b"), sweep((ALL,))], ids=str)
def test_picked_experts(spec):
    """A device stands in an expert of its own for one that it lacks, and that one may hold NaN."""
    q, x, picks = drawn("mxfp8_e4m3", (8, 16, 96)), normal(5, 96), np.int32([7, 0, 2, 7, 5])
    q.data[[1, 3, 4, 6]] = np.nan
    numbers = ((1,), (2,)), ((0,), (0,))
    got, executable = run(lambda x, q, i: dot(x, q, numbers, index=i), x, placed(q, *spec), picks)
    assert_product(got, x, values(q)[picks], numbers)
    assert exchanges(executable) == [("all-reduce", 5 * 16)]


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("of_picks", "of_weights"),
    [((), ("a", "b")), sweep((None, "b"), ("a",)), sweep((), (None, ALL))],
    ids=str,
)
def test_a_gradient_sums_over_each_rows_experts(of_picks, of_weights):
    q, g = drawn("mxfp8_e4m3", (8, 16, 96)), normal(3, 2, 16)
    picks, forward = np.int32([[7, 0], [2, 2], [5, 7]]), (((1,), (3,)), ((0,), (0,)))
    q.data[[1, 3, 4, 6]] = np.nan

    def gradient(g, q, picks):
        return jax.vjp(lambda x: dot(x, q, forward, index=picks), normal(3, 96))[1](g)[0]

    got, executable = run(gradient, g, placed(q, *of_weights), placed(picks, *of_picks))
    assert_product(got, g, values(q)[picks], (((1, 2), (1, 2)), ((0,), (0,))))
    assert exchanges(executable) == [("all-reduce", 3 * 96)]


def assert_ragged(got, x, weights, sizes, summed=0):
    expert = np.repeat(range(len(sizes)), sizes)
    used, numbers = len(expert), (((1,), (1 + summed,)), ((0,), (0,)))
    assert_product(got[:used], x[:used], weights[expert], numbers)
    assert not np.asarray(got)[used:].any()


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("of_rows", "of_weights"), [(("b",), ("a",)), sweep((), (ALL,)), sweep((), (None, "a", "b"))]
)
def test_a_ragged_dot_and_its_gradient(of_rows, of_weights):
    q, x, g = drawn(INT4, (8, 96, 40), axis=1), normal(24, 96), normal(24, 40)
    sizes = np.int32([3, 0, 6, 1, 5, 0, 2, 4])

    def both(q, x, g, sizes):
        y, back = jax.vjp(lambda x: dequantizing(lambda w: lax.ragged_dot(x, w, sizes))(q), x)
        return y, back(g)[0]

    rows = placed(x, *of_rows), placed(g, *of_rows)
    (y, dx), executable = run(both, placed(q, *of_weights), *rows, sizes)
    assert_ragged(np.asarray(y), x, values(q), sizes)
    assert_ragged(np.asarray(dx), g, values(q), sizes, summed=1)
    assert len(kernel_calls(executable)) == 2
    assert {name for name, _ in exchanges(executable)} == {"all-reduce"}


@pytest.mark.usefixtures("kernel")
def test_vmap_of_a_ragged_dot():
    q, x = drawn(INT4, (4, 64, 8), axis=1), normal(2, 6, 64)
    sizes = np.int32([[1, 0, 3, 2], [0, 4, 1, 0]])
    product = jax.vmap(dequantizing(lambda w, x, sizes: lax.ragged_dot(x, w, sizes)), (None, 0, 0))
    got, executable = run(product, placed(q, "b"), placed(x, "a"), placed(sizes, "a"))
    for example in zip(np.asarray(got), x, [values(q)] * 2, sizes, strict=True):
        assert_ragged(*example)
    assert exchanges(executable) == [("all-reduce", 6 * 8)]


@pytest.mark.usefixtures("kernel")
def test_shards_that_do_not_divide_the_weight():
    q, x = drawn("nvfp4", (7, 75)), normal(3, 75)

    def product(x, q):
        split = jax.NamedSharding(cpu_mesh(), P("a", "b"))
        return dot(x, dataclasses.replace(q, data=lax.with_sharding_constraint(q.data, split)))

    assert_product(run(product, x, placed(q))[0], x, values(q), OUT_IN)


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("order", [[3, 1, 0, 2], sweep([2, 1])], ids=str)
def test_devices_in_any_order_and_an_eager_call(order):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[order], "a")
    q, x = drawn("mxfp4", (8, 96)), normal(2, 96)
    with jax.checking_leaks():
        got = dot_general(x, placed(q, None, "a", mesh=mesh), OUT_IN)
    assert_product(got, x, values(q), OUT_IN)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("route", ["no_kernel"], indirect=True)
@pytest.mark.parametrize(
    ("format", "summed", "split", "rows"),
    [("nvfp4", 1, 1, 1), (INT4, 0, 0, 2), (INT4, 0, 1, 1), (SQUARES, 1, 0, 2), (INT4, 1, 1, 9)],
    ids=str,
)
def test_no_weight_moves_between_devices(route, axis_type, format, summed, split, rows):
    """Each shard has 120 of the 480 rows or columns, so every kind of block straddles two."""
    mesh, numbers = cpu_mesh(axis_type), matrix_numbers(summed)
    q, x = weight_for(format, (480, 480), summed), normal(rows, 480)
    spec = jax.P(None, ("a", "b")) if split else jax.P(("a", "b"), None)
    with jax.set_mesh(mesh):
        product, sharded = (
            jax.jit(lambda x, q: dot(x, q, numbers)),
            q.to_device(jax.NamedSharding(mesh, spec)),
        )
        got = product(x, sharded)
        executable = product.lower(x, sharded).compile()
    assert_product(got, x, values(q), numbers)
    assert all(size <= 4 * rows * 480 for _, size in exchanges(executable))
    if rows <= 8:
        assert temporaries(executable) < 480 * 120
    if axis_type == "Explicit":
        assert got.sharding.spec == jax.P(None, None if split == summed else ("a", "b"))


def test_shard_map(route):
    q, x = drawn("mxfp4", (8, 128)), normal(20, 128)
    specs = jax.P(None, "b"), jax.P("a", "b")

    @functools.partial(jax.shard_map, mesh=cpu_mesh(), in_specs=specs, out_specs=jax.P(None, "a"))
    def product(x, q):
        return lax.psum(dot(x, q), "b")

    executable = compiled(product, x, q)
    assert len(kernel_calls(executable)) == (route == "kernel")
    assert exchanges(executable) == [("all-reduce", 20 * 4)]
    assert_product(jax.jit(product)(x, q), x, values(q), OUT_IN)


def test_a_shard_map_that_leaves_an_axis_automatic():
    q, x = drawn("mxfp4", (8, 128)), normal(2, 128)
    specs = {"in_specs": (P(), P("a")), "out_specs": P(None, "a")}
    product = jax.shard_map(dot, mesh=cpu_mesh(), axis_names={"a"}, **specs)
    assert_product(jax.jit(product)(x, placed(q, "a", "b")), x, values(q), OUT_IN)


def test_export():
    q, x = drawn("mxfp4", (8, 128)), normal(2, 128)
    arguments = placed(x), placed(q, "a", "b")
    exported = jax.export.export(jax.jit(dot))(*arguments)
    assert exported.nr_devices == 4
    assert_product(exported.call(*arguments), x, values(q), OUT_IN)


def in_a_new_process(program, given, devices=4, **settings):
    """Runs statements that have `given`, and set `result`."""
    lines = [
        f"import pickle, sys, jax; jax.config.update('jax_num_cpu_devices', {devices})",
        f"sys.path += {[str(Path(__file__).parent), str(Path(__file__).parents[1])]}",
        "from test_shards import *; given = pickle.load(sys.stdin.buffer)",
        program,
        "pickle.dump(result, sys.stdout.buffer)",
    ]
    command, environment = [sys.executable, "-c", "\n".join(lines)], os.environ | settings
    return pickle.loads(
        subprocess.check_output(command, input=pickle.dumps(given), env=environment)
    )


@pytest.mark.sweep
@pytest.mark.usefixtures("kernel")
def test_a_serialized_executable_runs_in_a_new_process():
    q, x = drawn("mxfp8_e4m3", (8, 128)), normal(2, 128)
    _, executable = run(dot, x, placed(q, "a", "b"))
    program = """
serialized, x, q = given
product = serialize_executable.deserialize_and_load(*serialized)
result = np.asarray(product(x, placed(q, "a", "b")))
"""
    got = in_a_new_process(program, (serialize_executable.serialize(executable), x, q))
    assert_product(got, x, values(q), OUT_IN)


@pytest.mark.sweep
@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("ignores_callbacks", [False, True])
def test_the_persistent_cache(ignores_callbacks, tmp_path):
    """A second process compiles nothing. The two products differ only in what the callback does."""
    program = """
x, q = given
hits, q = [], placed(q, "a", "b")
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("_hits")))
programs = [compiled(lambda x, q: dot(x, q, roundings=it), x, q) for it in ([], ["bfloat16"])]
result = [np.asarray(it(x, q)) for it in programs], sum(hits), bool(kernel_calls(programs[0]))
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": str(ignores_callbacks),
    }
    q, x = drawn(BY_CHANNEL, (8, 128)), normal(2, 128)
    for expected_hits in (0, 2):
        (exact, rounded), hits, takes_kernel = in_a_new_process(program, (x, q), **settings)
        assert_product(exact, x, values(q), OUT_IN)
        assert_product(rounded, x, rounded_values(q, ["bfloat16"]), OUT_IN)
        assert (hits, takes_kernel) == (expected_hits, ignores_callbacks)


@pytest.mark.sweep
@pytest.mark.usefixtures("kernel")
def test_a_mesh_whose_axes_have_other_lengths():
    program = """
x, q = given
result = []
for shape in [(3, 4), (2, 6)]:
    mesh = jax.make_mesh(shape, ALL, (jax.sharding.AxisType.Auto,) * 2)
    got, executable = run(dot, x, placed(q, "b", "a", mesh=mesh))
    result.append((np.asarray(got), exchanges(executable) == [("all-reduce", 48 // shape[1])]))
"""
    q, x = drawn("mxfp4", (24, 240)), normal(2, 240)
    for got, has_one_all_reduce in in_a_new_process(program, (x, q), devices=12):
        assert_product(got, x, values(q), OUT_IN)
        assert has_one_all_reduce
