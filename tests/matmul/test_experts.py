"""Products that read some entries of a stack of weights: picked experts, and ragged dots."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh, normal
from jax import lax
from narrow_cases import (
    BY_CHANNEL,
    INT4,
    assert_product,
    drawn,
    float32_products,  # noqa: F401
    values,
)

import jaxcast
from jaxcast import ScaledFormat, dequantizing
from jaxcast._backends import choice, libraries
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.layer import under_recipe
from jaxcast._matmul.operations import Dot
from jaxcast._passes.dequantize.view import View


@pytest.mark.parametrize("format", ["nvfp4", INT4], ids=str)
def test_a_flat_index_of_any_rank_picks_entries_of_several_axes(format):
    q, x = drawn(format, (2, 3, 8, 32)), normal(2, 32)
    layer, numbers = np.array([[5, 0], [2, 3]], np.int32), (((1,), (3,)), ((0,), (0,)))
    params = {"dimension_numbers": numbers, "precision": None, "preferred_element_type": None}
    frozen = Frozen(dataclasses.replace(q, dtype=x.dtype), layer, indexed=2)
    got = under_recipe(Dot(tuple(params.items())), None, [x, frozen], weight=1, key=None)
    assert_product(got, x, values(q).reshape(6, 8, 32)[layer], numbers)


@pytest.fixture(params=["kernel", "no_kernel", "gpu"])
def way(request, monkeypatch, as_on_a_gpu):
    """Each way in which a product may be lowered."""
    if request.param == "gpu":
        as_on_a_gpu()
    elif request.param == "no_kernel":
        monkeypatch.setattr(choice, "has_product_kernel", lambda platform: False)
    elif jax.default_backend() != "cpu" or not libraries.is_usable("cpu"):
        pytest.skip("needs the CPU library")
    jax.clear_caches()


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def with_a_gradient(function):
    """A function's result, and the gradient of `x` for the cotangent `g`."""

    def both(w, x, g, *rest):
        result, pullback = jax.vjp(lambda x: function(w, x, *rest), x)
        return result, pullback(g)[0]

    return both


def assert_each_row(got, x, matrices):
    """Row `i` of `x` meets the matrix `i`, which is [in, out]."""
    assert_product(got, x, matrices, (((1,), (1,)), ((0,), (0,))))


def assert_ragged(got, x, experts, sizes):
    """Rows past the last group give zeros, whatever they hold."""
    groups = np.repeat(range(len(sizes)), sizes)[: len(x)]
    assert_each_row(got[: len(groups)], x[: len(groups)], experts[groups])
    np.testing.assert_array_equal(got[len(groups) :], 0)


def ragged(w, x, sizes):
    return lax.ragged_dot(x, w, sizes)


def group_sizes(rows):
    """For six experts. The first and the fourth never get a row."""
    return np.int32(
        [
            [0, 1, rows - 3, 0, 1, 1],
            [0, 0, 0, 0, 0, rows],
            [0, 2, 0, 0, rows // 2 - 1, 0],  # some rows lie past these
            [0, 0, 0, 0, 0, 0],
            [0, rows - 1, 3, 0, 2, 0],  # and these reach past the rows
        ]
    )


@pytest.mark.parametrize(
    ("format", "summed", "rows"),
    [
        (INT4, 2, 5),
        (BY_CHANNEL, 1, 70),
        swept("nvfp4", 1, 16),
        swept("mxfp4", 2, 17),
        swept(BY_CHANNEL, 2, 5),
        swept(ScaledFormat("float8_e4m3fn", (16, 16)), 2, 37),
    ],
    ids=str,
)
def test_a_ragged_dot_and_its_gradient(format, summed, rows, way):
    """An expert that has no rows is NaN, and so are the rows that have no expert."""
    q = drawn(format, (6, 40, 24) if summed == 1 else (6, 24, 40), summed)
    scale = np.array(q.scale)
    scale[[0, 3]] = np.nan
    q = dataclasses.replace(q, scale=scale)
    as_in_out = (lambda w: w) if summed == 1 else (lambda w: w.mT)
    both = with_a_gradient(dequantizing(lambda w, x, sizes: ragged(as_in_out(w), x, sizes)))
    function, experts = jax.jit(both), as_in_out(values(q))
    for sizes in group_sizes(rows):
        x, g = normal(rows, 40).copy(), normal(rows, 24, seed=1).copy()
        x[sizes.sum() :] = g[sizes.sum() :] = np.nan
        result, d_x = jax.device_get(function(q, x, g, sizes))
        assert_ragged(result, x, experts, sizes)
        assert_ragged(d_x, g, experts.mT, sizes)


@pytest.mark.sweep
@pytest.mark.parametrize("rows", [6, 40])
def test_ragged_dots_in_a_scan_and_under_vmap(rows, way):
    q, sizes = drawn(INT4, (2, 6, 32, 8), 2), group_sizes(rows)[[0, 2]]
    x, g = normal(2, rows, 32), normal(2, rows, 8, seed=1)

    def scanned(w, x, sizes):
        return lax.map(lambda operands: ragged(*operands), (w, x, sizes))

    def run(q, x, g, sizes):
        one = with_a_gradient(dequantizing(ragged))
        return [
            with_a_gradient(dequantizing(scanned))(q, x, g, sizes),
            dequantizing(with_a_gradient(scanned))(q, x, g, sizes),
            jax.vmap(one)(q, x, g, sizes),
        ], jax.vmap(one, (None, 0, 0, 0))(q[1], x, g, sizes)

    each_its_own, shared = jax.device_get(jax.jit(run)(q, x, g, sizes))
    for (result, d_x), layers in [*((it, [0, 1]) for it in each_its_own), (shared, [1, 1])]:
        for i, experts in enumerate(values(q)[layers]):
            assert_ragged(result[i], x[i], experts, sizes[i])
            assert_ragged(d_x[i], g[i], experts.mT, sizes[i])


@pytest.mark.sweep
@pytest.mark.parametrize("rows", [6, 40])
def test_a_ragged_dot_under_a_recipe(rows, way):
    q, sizes = drawn("mxfp4", (6, 32, 32), 1), group_sizes(rows)[2]
    x, g = normal(rows, 32), normal(rows, 32, seed=1)
    recipe = jaxcast.Recipe(activations=BY_CHANNEL, weights=None, gradients=BY_CHANNEL)
    result, d_x = jax.jit(with_a_gradient(dequantizing(ragged, recipe=recipe)))(q, x, g, sizes)
    assert_ragged(np.asarray(result), jaxcast.fake_quantize(x, BY_CHANNEL), values(q), sizes)
    assert_ragged(np.asarray(d_x), jaxcast.fake_quantize(g, BY_CHANNEL), values(q).mT, sizes)


@pytest.mark.sweep
def test_other_kinds_of_ragged_dot(way):
    """With more axes of rows, with sizes for each of a batch, and with blocks that span experts."""
    q, across = drawn(INT4, (3, 32, 8), 1), drawn(ScaledFormat("int8", 2), (3, 32, 8), 0)
    x, sizes = normal(2, 6, 32), np.int32([[1, 0, 4], [2, 3, 1]])
    numbers = lax.RaggedDotDimensionNumbers((((2,), (1,)), ((), ())), [1], [0])

    def run(q, across):
        general = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
        return general(x, q, sizes[0]), general(x, q, sizes), ragged(across, x[0], sizes[0])

    alike, each, spanning = jax.device_get(dequantizing(run)(q, across))
    for i in range(2):
        assert_ragged(alike[i], x[i], values(q), sizes[0])
        assert_ragged(each[i], x[i], values(q), sizes[i])
    assert_ragged(spanning, x[0], values(across), sizes[0])


@pytest.mark.sweep
def test_a_ragged_dot_with_a_symbolic_number_of_rows():
    q, x, sizes = drawn(INT4, (6, 32, 8), 1), normal(20, 32), group_sizes(20)[2]
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 32"), np.float32)
    exported = jax.export.export(jax.jit(dequantizing(ragged)))(q, rows, sizes)
    assert_ragged(np.asarray(exported.call(q, x, sizes)), x, values(q), sizes)


def times(x, matrices):
    return jnp.einsum("ti,tio->to", x, matrices)


#: In each, a row of `x` meets the expert that its id names.
PICKS = {
    "indexed": lambda w, x, ids: times(x, w[ids]),
    "taken": lambda w, x, ids: times(x, jnp.take(w, ids, 0)),
    "vmap": lambda w, x, ids: jax.vmap(lambda x, i: x @ jnp.take(w, i, 0))(x, ids),
    "matmul": lambda w, x, ids: (x[:, None] @ w[ids])[:, 0],
    "transposed": lambda w, x, ids: jnp.einsum("toi,ti->to", w.mT[ids], x),
    "merged": lambda w, x, ids: times(x, w[ids.reshape(2, 2)].reshape(4, *w.shape[1:])),
    "sliced": lambda w, x, ids: times(x, w[jnp.stack([0 * ids, ids], 1)][:, 1]),
    "a loop": lambda w, x, ids: lax.map(lambda it: it[0] @ it[1], (x, jnp.take(w, ids, 0))),
    "halves": lambda w, x, ids: jnp.hstack(
        [times(x, half) for half in jnp.split(jnp.take(w, ids, 0), 2, -1)]
    ),
}
IDS = np.int32([3, 0, -1, 3])


@pytest.mark.parametrize(
    ("format", "names"),
    [
        (INT4, ["indexed", "taken"]),
        *(swept(it, list(PICKS)) for it in ("nvfp4", BY_CHANNEL, ScaledFormat("float8_e4m3fn"))),
    ],
    ids=lambda it: f"{len(it)} picks" if isinstance(it, list) else str(it),
)
def test_picked_experts_and_their_gradient(format, names, way, monkeypatch):
    monkeypatch.setattr(View, "array", lambda view: pytest.fail(f"widens {view.shape}"))
    q, x, g = drawn(format, (5, 32, 8), 1), normal(4, 32), normal(4, 8, seed=1)

    @jax.jit
    def run(*operands):
        return {name: with_a_gradient(dequantizing(PICKS[name]))(*operands) for name in names}

    for result, d_x in run(q, x, g, IDS).values():
        assert_each_row(result, x, values(q)[IDS])
        assert_each_row(d_x, g, values(q)[IDS].mT)

    # An index past the end gives the last expert, but `jnp.take` gives NaN.
    for name, (result, d_x) in run(q, x, g, np.int32([1, 5, 2, 0])).items():
        experts = values(q)[[1, 4, 2, 0]]
        if name in ("taken", "vmap", "a loop", "halves"):
            experts[1] = np.nan
        assert_each_row(result, x, experts)
        assert_each_row(d_x, g, experts.mT)


@pytest.mark.sweep
def test_picked_experts_under_vmaps_and_in_a_scan(way):
    q, x, g = drawn(INT4, (2, 5, 32, 8), 2), normal(2, 4, 32), normal(2, 4, 8, seed=1)
    ids, one = np.stack([IDS, np.int32([1, 2, 4, 0])]), dequantizing(PICKS["taken"])

    def scanned(w, x, ids):
        return lax.map(lambda operands: PICKS["taken"](*operands), (w, x, ids))

    @jax.jit
    def run(q, x, g, ids):
        both, by_row = with_a_gradient(one), jax.vmap(one, (None, 0, 0))
        nested = jax.vmap(lambda w, x, ids: by_row(w, x[:, None], ids[:, None])[:, 0])
        return [
            jax.vmap(both)(q, x, g, ids),
            with_a_gradient(nested)(q, x, g, ids),
            with_a_gradient(dequantizing(scanned))(q, x, g, ids),
            jax.vmap(both, (None, 0, 0, 0))(q[1], x, g, ids),
            jax.vmap(both, (0, 0, 0, None))(q, x, g, ids[1]),
        ]

    own, second = [0, 1], [1, 1]
    mapped = [(own, own)] * 3 + [(second, own), (own, second)]
    for (result, d_x), (layers, picks) in zip(run(q, x, g, ids), mapped, strict=True):
        for i in range(2):
            experts = values(q)[layers[i], ids[picks[i]]]
            assert_each_row(result[i], x[i], experts)
            assert_each_row(d_x[i], g[i], experts.mT)


@pytest.mark.parametrize("recipe", [None, "int8"])
def test_the_gradient_of_a_vmap_keeps_examples_and_batch_axes_apart(recipe):
    q, x = drawn(BY_CHANNEL, (2, 32, 8), 1), normal(2, 2, 32)
    numbers = ((1,), (1,)), ((0,), (0,))
    mapped = jax.jit(jax.vmap(lambda x: jaxcast.dot_general(x, q, numbers, recipe=recipe)))
    rows = x if recipe is None else jaxcast.fake_quantize(x, BY_CHANNEL)
    for got, example in zip(jax.vjp(mapped, x)[0], rows, strict=True):
        assert_each_row(got, example, values(q))


@pytest.mark.sweep
@pytest.mark.parametrize("function", [ragged, PICKS["taken"]], ids=["ragged", "taken"])
def test_a_cpu_stores_few_experts(function, way):
    q = jax.eval_shape(lambda: jaxcast.quantize(jnp.ones((64, 256, 256)), "nvfp4", axis=1))
    x, numbers = normal(2, 256), np.zeros(64 if function is ragged else 2, np.int32)
    compiled = jax.jit(dequantizing(function)).lower(q, x, numbers).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < q.nbytes / 2


@pytest.mark.parametrize("rows", [swept(6), 40])
def test_a_ragged_dot_inside_shard_map(rows, way):
    """Each shard has its own experts, and its own rows."""
    q, sizes = drawn(INT4, (12, 32, 8), 1), group_sizes(rows)[[0, 2]]
    x, spec = normal(2, rows, 32), jax.P("a")
    function = jax.shard_map(ragged, mesh=cpu_mesh(), in_specs=spec, out_specs=spec)
    got = np.asarray(dequantizing(function)(q, x.reshape(-1, 32), sizes.ravel()))
    for i, result in enumerate(got.reshape(2, rows, 8)):
        assert_ragged(result, x[i], values(q)[6 * i :], sizes[i])


@pytest.mark.sweep
@pytest.mark.parametrize("spec", [jax.P("a"), jax.P(None, "a", "b")], ids=str)
def test_a_ragged_dot_gathers_no_expert(spec):
    q, x, sizes = drawn(INT4, (6, 64, 128), 1), normal(5, 64), group_sizes(5)[0]
    with jax.set_mesh(cpu_mesh()):
        function, sharded = jax.jit(dequantizing(ragged)), q.to_device(spec)
        text = function.lower(sharded, x, sizes).compile().as_text()
        assert set(re.findall(r"= (\w+\[[\d,]*\])\S* all-gather", text)) <= {"s32[6]"}
        assert_ragged(np.asarray(function(sharded, x, sizes)), x, values(q), sizes)


@pytest.mark.parametrize("axis_type", [swept("Auto"), "Explicit"])
@pytest.mark.parametrize(
    ("of_experts", "of_ids"),
    [
        (("a", None, None), None),
        ((None, None, None), "a"),
        swept((None, None, "b"), "a"),
        swept((None, None, "b"), None),
    ],
    ids=str,
)
def test_picked_experts_on_a_mesh(axis_type, of_experts, of_ids):
    q, x, g = drawn(INT4, (4, 32, 8), 1), normal(4, 32), normal(4, 8, seed=1)

    def function(w, x, ids):
        spec = jax.P(of_ids, *of_experts[1:]) if axis_type == "Explicit" else None
        return times(x, w.at[ids].get(mode="fill", out_sharding=spec))

    with jax.set_mesh(cpu_mesh(axis_type)):
        specs = jax.P(of_ids), jax.P(of_ids, of_experts[2]), jax.P(of_ids)
        operands = q.to_device(jax.P(*of_experts)), *jax.device_put((x, g, IDS), specs)
        result, d_x = jax.jit(with_a_gradient(dequantizing(function)))(*operands)
    assert_each_row(result, x, values(q)[IDS])
    assert_each_row(d_x, g, values(q)[IDS].mT)


@pytest.mark.sweep
def test_experts_that_are_picked_before_auto_axes():
    q, x = drawn(INT4, (4, 32, 8), 1), normal(4, 32)

    def function(w, x, ids):
        return jax.sharding.auto_axes(times, out_sharding=jax.P())(x, w[ids])

    with jax.set_mesh(cpu_mesh("Explicit")):
        x, ids = jax.device_put((x, IDS), jax.P())
        got = dequantizing(function)(q.to_device(jax.P(None, None, "b")), x, ids)
    assert_each_row(got, x, values(q)[IDS])


@pytest.mark.sweep
def test_a_vmap_over_examples_that_are_split_explicitly():
    q, x = drawn(INT4, (4, 32, 8), 1), normal(4, 32)
    with jax.set_mesh(cpu_mesh("Explicit")):
        function = jax.vmap(dequantizing(lambda w, x, i: x @ jnp.take(w, i, 0)), (None, 0, 0))
        got = function(q.to_device(jax.P()), *jax.device_put((x, IDS), jax.P("a")))
    assert_each_row(got, x, values(q)[IDS])
