"""`dequantizing(fn)` equals `fn` on the dequantized weights, and keeps them narrow."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NAMES, cpu_mesh, normal
from jax import lax
from narrow_cases import float32_products  # noqa: F401

import jaxcast
from jaxcast import ScaledFormat, dequantizing, quantize
from jaxcast._jaxprs.nodes import Body
from jaxcast._passes.dequantize.view import View

X, TOKENS = jnp.asarray(normal(3, 32)), np.int32([[1, 7, 0]])
FORMATS = {
    "nvfp4": "nvfp4",
    "int8": ScaledFormat("int8", -1),
    "fp8": ScaledFormat("float8_e4m3fn"),
    "zero points": ScaledFormat("uint4", 16, scale="float16", zero_point=True),
    "squares": ScaledFormat("float8_e4m3fn", (16, 16)),
}


@functools.cache
def stack(format="nvfp4"):
    return quantize(normal(4, 32, 32, seed=1) / 6, FORMATS[format])


@pytest.fixture
def widened(monkeypatch):
    """The shape of each `Quantized` that the pass dequantizes outside a product."""
    shapes, array = [], View.array
    monkeypatch.setattr(View, "array", lambda self: shapes.append(self.shape) or array(self))
    return shapes


def assert_as_dense(function, *arguments, transform=lambda f: f, tolerance=1e-5):
    got = transform(dequantizing(function))(*arguments)
    want = jax.jit(transform(function))(*jaxcast.tree.dequantize(arguments))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = np.float32(a), np.float32(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.nanmax(np.abs(b)))


def layer(x, w):
    return jnp.tanh(x @ w.T)


def swapping(w, x):
    def step(carry, _):
        x, first, second = carry
        return (layer(x, first), second, first), None

    return lax.scan(step, (x, w[0], w[1]), length=3)[0][0]


@jax.custom_vjp
def with_a_rule(x, w):
    return x @ w


with_a_rule.defvjp(lambda x, w: (x @ w, w), lambda w, g: (2 * g @ w.T, None))

NARROW_ROUTES = {
    "scan": lambda w, x: lax.scan(lambda x, w: (layer(x, w), x), x, w, reverse=True),
    "indexed": lambda w, x: layer(layer(x, w[-1]), w[x.argmax() % 4]),
    "fori_loop": lambda w, x: lax.fori_loop(0, 4, lambda i, x: layer(x, w[i]), x),
    "unstacked": lambda w, x: functools.reduce(layer, w, x),
    "on the left": lambda w, x: jax.vmap(lambda row: w[2] @ row)(x),
    "experts": lambda w, x: jnp.einsum("ti,toi->to", x, w[jnp.array([3, 0, 3])]),
    "heads": lambda w, x: jnp.einsum("ti,hdi->thd", x, w[0].reshape(2, 16, 32)),
    "merged": lambda w, x: x @ w[1:3].reshape(64, 32).T,
    "split": lambda w, x: [x @ part.T for part in jnp.split(w[0], 2)],
    "cond": lambda w, x: layer(x, lax.cond(x[0, 0] > 0, lambda: w[0], lambda: w[1])),
    "carried": swapping,
    "remat and jit": lambda w, x: jax.checkpoint(jax.jit(layer))(x, lax.stop_gradient(w[0])),
    "a custom rule": lambda w, x: with_a_rule(x, w[0]),
    "ragged": lambda w, x: lax.ragged_dot(x, w.mT, np.int32([1, 0, 2, 0])),
}


def all_routes(w, x):
    return {name: route(w, x) for name, route in NARROW_ROUTES.items()}


@pytest.mark.parametrize(
    "format", ["nvfp4", *(pytest.param(name, marks=pytest.mark.sweep) for name in [*FORMATS][1:])]
)
def test_weights_stay_narrow(format, widened):
    assert_as_dense(all_routes, stack(format), X)
    assert widened == []


@pytest.mark.sweep
def test_anything_else_dequantizes_at_that_place(widened):
    def function(w, x):
        either = lax.cond(x[0, 0] > 0, lambda: w[0], lambda: x.T @ x)
        decayed = lax.fori_loop(0, 2, lambda _, w: w / 2, w[1])
        scattered = w[2][:, ::3], w[3, 5, 7], w[0].reshape(128, 8), w[1].astype("float8_e5m2")
        return x @ (either + decayed), scattered, w[2] @ w[3], w[1]

    assert_as_dense(function, stack(), X)
    assert widened and (4, 32, 32) not in widened


def test_a_stack_with_blocks_along_its_layers():
    biases = quantize(normal(4, 32), "mxfp8_e4m3", axis=0)
    assert_as_dense(lambda b, x: lax.scan(lambda x, b: (x + b, None), x, b)[0] + b[1], biases, X)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda table, tokens: table[tokens],
        lambda table, tokens: jnp.take(table, tokens + 121, axis=0),
        lambda table, tokens: jax.vmap(lambda token: table[token])(tokens[0]),
        lambda table, tokens: table[tokens[0, 1]],
    ],
)
@pytest.mark.sweep
def test_an_embedding_that_is_also_the_output_layer(lookup, widened):
    table = quantize(normal(128, 32), "nvfp4")
    assert_as_dense(lambda table, tokens: lookup(table, tokens) @ table.T, table, TOKENS)
    assert max(map(np.prod, widened)) <= 3 * 32


@pytest.mark.parametrize("index", [np.uint8(255), np.int8(-3), np.uint32(2**31 + 5)], ids=str)
@pytest.mark.sweep
def test_an_index_of_any_dtype_is_clamped_as_xla_does(index):
    def lookups(table, index):
        numbers = lax.GatherDimensionNumbers((0,), (0,), (0,))
        rows = [
            lax.gather(table, index[None], numbers, (1, 32), mode=it) for it in ("clip", "fill")
        ]
        return jnp.stack(rows), lax.dynamic_slice(table, (index, 0 * index), (2, 32))

    assert_as_dense(lookups, quantize(normal(300, 32), FORMATS["int8"]), index)


@pytest.mark.parametrize("format", ["nvfp4", "zero points", "fp8"])
@pytest.mark.sweep
def test_a_loop_that_looks_up_rows_does_not_widen_the_table(format):
    table = jax.eval_shape(lambda: quantize(jnp.ones((4096, 256)), FORMATS[format]))

    def function(table, tokens):
        return lax.map(lambda i: jnp.sin(table[i]) + jnp.sin(table[i[None] + 1]), tokens)

    compiled = jax.jit(dequantizing(function)).lower(table, TOKENS[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 10


@pytest.mark.sweep
def test_casts_and_autocast(widened):
    def function(w, x):
        return x.astype("bfloat16") @ w[0].astype("bfloat16").T

    assert_as_dense(function, stack(), X, tolerance=1e-2)
    assert_as_dense(jaxcast.autocast(lambda w, x: layer(x, w[0])), stack(), X, tolerance=2e-2)
    assert widened == []
    assert_as_dense(lambda w: w.astype("bfloat16").astype("float16"), stack(), tolerance=0)


def test_a_cast_still_rounds(widened):
    q = quantize(jnp.full((4, 1), 1.003), FORMATS["int8"], axis=0)
    halved = dataclasses.replace(q, dtype="bfloat16")

    def function(w, halved, x):
        short, sizes = w.astype("bfloat16"), np.int32([len(x)])
        return [
            x @ short.astype("float32"),
            jnp.dot(x.astype("bfloat16"), short, preferred_element_type="float32"),
            lax.ragged_dot(x, short.astype("float32")[None], sizes),
            x @ halved,
            x @ halved.astype("float32"),
            4 * jax.grad(lambda x: (x @ short.astype("float32")).sum())(x)[:, :1],
        ]

    assert (np.float32(dequantizing(function)(q, halved, jnp.ones((1, 4)))) == 4).all()
    assert widened == []


@pytest.mark.parametrize(
    ("format", "own", "casts", "result", "want"),
    [
        ("nvfp4", "float32", ["float32"], "float32", []),
        ("nvfp4", "bfloat16", [], "bfloat16", []),
        ("nvfp4", "bfloat16", ["float32"], "float32", ["bfloat16"]),
        ("nvfp4", "float32", ["bfloat16", "float32"], "bfloat16", ["float32", "bfloat16"]),
        ("mxfp4", "float32", ["bfloat16"], "float32", []),
        ("mxfp4", "float32", ["float16"], "float32", ["float32", "float16"]),
    ],
)
def test_only_roundings_that_matter_keep_a_product_from_the_kernel(
    format, own, casts, result, want
):
    q = jax.eval_shape(lambda: quantize(jnp.ones(32, own), format))
    view = dataclasses.replace(View.of(q), casts=tuple(map(np.dtype, casts)))
    assert [dtype.name for dtype in view.roundings(np.dtype(result))] == want


def test_a_broadcast_or_a_reshape_that_transposes(widened):
    def function(w, x):
        moved = lax.broadcast_in_dim(w[0], (1, 32, 32), (2, 1)), lax.reshape(w[1], (32, 32), (1, 0))
        return [x @ it for it in moved]

    assert_as_dense(function, stack(), X)
    assert widened == []


@pytest.mark.sweep
def test_a_weight_that_is_returned_untouched_stays_quantized():
    split = jax.P(None, "a")
    mapped = functools.partial(jax.shard_map, lambda w: w, mesh=cpu_mesh(), out_specs=split)

    def step(w, x):
        untouched = [
            w,
            jax.jit(lambda w, x: (w, x + 1))(w, x)[0],
            jax.checkpoint(lambda w: w)(w),
            lax.scan(lambda w, x: (w, layer(x, w[0])), w, x)[0],
            lax.scan(lambda x, w: (layer(x, w), w), x, w)[1],
            lax.while_loop(lambda it: it[1] < 3, lambda it: (it[0], it[1] + 1), (w, 0))[0],
            lax.cond(x[0, 0] > 0, lambda: (w, x), lambda: (w, -x))[0],
            mapped(in_specs=split)(w),
        ]
        last = lax.scan(lambda _, row: (row, None), w[0], w)[0]
        touched = w.mT, last, lax.scan(lambda *_: (None, last), None, length=4)[1]
        either = lax.cond(x[0, 0] > 9, lambda: w, lambda: w[::-1])
        return untouched, (*touched, either, mapped(in_specs=jax.P())(w))

    w = stack("int8")
    untouched, touched = dequantizing(step)(w, X)
    for q in untouched:
        jax.tree.map(np.testing.assert_array_equal, q, w)
    jax.tree.map(np.testing.assert_array_equal, touched, jax.jit(step)(jaxcast.dequantize(w), X)[1])


def test_forward_mode(widened):
    def function(w, x):
        return [NARROW_ROUTES[name](w, x) for name in ("scan", "on the left", "ragged")]

    def pushed(function):
        return lambda w, x: jax.jvp(lambda x: function(w, x), [x], [x[::-1]])

    assert_as_dense(function, stack("int8"), X, transform=pushed)
    assert widened == []


def lora(adapters, w, x, remat):
    def step(x, weights):
        w, (a, b) = weights
        return jnp.tanh(x @ w.T + x @ a @ b), None

    return lax.scan(jax.checkpoint(step) if remat else step, x, (w, adapters))[0].sum()


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.sweep
def test_lora_on_a_frozen_model(remat, widened):
    adapters = normal(4, 32, 2, seed=2) / 4, normal(4, 2, 32, seed=3) / 4
    function = functools.partial(lora, remat=remat)
    assert_as_dense(function, adapters, stack(), X, transform=jax.value_and_grad)
    assert_as_dense(jax.grad(function), adapters, stack(), X)
    assert widened == []


def test_a_backward_pass_keeps_no_wide_weight():
    function = dequantizing(lambda w, x: functools.reduce(layer, w, x))
    _, pullback = jax.vjp(lambda x: function(stack(), x), X)
    wide = [x for x in jax.tree.leaves(pullback) if x.dtype == np.float32 and x.size >= 32 * 32]
    assert wide == []
    assert_as_dense(lambda x, w: with_a_rule(x, w[0]).sum(), X, stack(), transform=jax.grad)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded(axis_type, widened):
    mesh = cpu_mesh(axis_type)
    specs = {"in_specs": (jax.P(None, "a"), jax.P()), "out_specs": jax.P(None, "a")}
    mapped = jax.shard_map(lambda w, x: layer(x, w[1]), mesh=mesh, **specs)
    with jax.set_mesh(mesh):
        w = stack().to_device(jax.NamedSharding(mesh, jax.P(None, "a")))
        x = jax.device_put(X, jax.P())
        assert_as_dense(lambda w, x: (mapped(w, x), lax.map(lambda w: layer(x, w), w)), w, x)
    assert widened == []


@pytest.mark.sweep
def test_an_explicitly_sharded_embedding_widens_only_its_rows(widened):
    def function(table, tokens):
        rows = [table.at[tokens].get(out_sharding=spec) for spec in (jax.P("a"), jax.P())]
        return [it @ table.T for it in rows]

    with jax.set_mesh(cpu_mesh("Explicit")):
        table = quantize(normal(128, 32), "nvfp4").to_device(jax.P("b"))
        assert_as_dense(function, table, jax.device_put(np.int32([1, 100]), jax.P("a")))
    assert set(widened) == {(2, 32)}


@pytest.mark.sweep
@pytest.mark.parametrize("spec", [jax.P(None, "b"), jax.P("a", "b")], ids=str)
def test_lookups_in_a_table_on_an_explicit_mesh(spec, widened):
    def function(table, tokens):
        rows = table.at[tokens].get(out_sharding=jax.P(), mode="fill", fill_value=1)
        if spec[0] is None:  # JAX then needs no out_sharding
            return rows, table[tokens], jnp.take(table, tokens, 0), table[3], table[tokens[0, 1]]
        return rows, table.at[tokens[0]].get(out_sharding=jax.P(None, "a"))

    table, squares = (quantize(normal(16, 32), FORMATS[it]) for it in ("zero points", "squares"))
    with jax.set_mesh(cpu_mesh("Explicit")):
        assert_as_dense(function, table.to_device(spec), jax.device_put(TOKENS, jax.P()))
        assert (16, 32) not in widened
        assert_as_dense(function, squares.to_device(spec), jax.device_put(TOKENS, jax.P()))


def test_moves_across_an_explicitly_sharded_axis():
    def function(w, i):
        return lax.broadcast_in_dim(w, (4, 32, 32, 1), (0, 2, 1)), lax.dynamic_slice(
            w, [i] * 3, (4, 8, 32)
        )

    with jax.set_mesh(cpu_mesh("Explicit")):
        for spec in (jax.P("a"), jax.P(None, None, "a")):
            w = stack("fp8").to_device(spec)
            want = jax.make_jaxpr(function)(jaxcast.dequantize(w), 1).out_avals
            assert jax.make_jaxpr(dequantizing(function))(w, 1).out_avals == want


@pytest.mark.sweep
def test_a_weight_is_resharded_narrow(widened):
    def function(x, w):
        return lax.scan(lambda x, w: (layer(x, jax.sharding.reshard(w, jax.P())), None), x, w)[
            0
        ].sum()

    with jax.set_mesh(cpu_mesh("Explicit")):
        x, w = jax.device_put(normal(4, 32), jax.P("a")), stack().to_device(jax.P(None, None, "a"))
        assert_as_dense(function, x, w, transform=jax.value_and_grad)
    assert widened == []


def test_a_block_that_straddles_two_shards_of_a_shard_map():
    specs = {"in_specs": jax.P(None, None, ("a", "b")), "out_specs": jax.P(None, None, ("a", "b"))}
    assert_as_dense(jax.shard_map(jnp.sin, mesh=cpu_mesh(), **specs), stack())


def test_a_recipe_rounds_the_other_operand():
    w, seen = stack(), []
    got = dequantizing(lambda p, x: x @ p["w"][1].T, recipe=lambda s: seen.append(s) or "mxfp8")(
        {"w": w}, X
    )
    want = jaxcast.dot_general(X, w[1], (((1,), (1,)), ((), ())), recipe="mxfp8")
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert not np.allclose(got, X @ jaxcast.dequantize(w[1]).T, atol=1e-3)
    assert {site.weight for site in seen} == {"['w']"}


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda w, x: x @ (2 * w[0]), "does not apply its recipe at"), (lambda w, x: x, "nowhere")],
)
def test_a_recipe_that_cannot_be_applied(function, words):
    with pytest.warns(match=words):
        dequantizing(function, recipe="fp8")(stack(), X)


def test_one_wrapper_takes_any_format_and_dense_weights():
    function = dequantizing(lambda w, x: layer(x, w[0]))
    for w in (stack(), stack("int8"), jaxcast.dequantize(stack())):
        want = layer(X, jaxcast.tree.dequantize(w)[0])
        np.testing.assert_allclose(function(w, X), want, atol=1e-5)


def test_a_function_that_holds_its_weights(widened):
    w = stack()[0]
    want = layer(X, jaxcast.dequantize(w))
    np.testing.assert_allclose(dequantizing(functools.partial(layer, w=w))(X), want, atol=1e-5)
    assert widened == []
    with pytest.raises(AttributeError, match="pass them as an argument"):
        dequantizing(lambda x: layer(x, w))(X)
    with pytest.raises(TypeError, match="each Quantized argument as an array"):
        dequantizing(lambda w: jaxcast.dequantize(w))(w)


@pytest.mark.skipif("float6_e2m3fn" not in NAMES, reason="this JAX has no 6-bit floats")
def test_6_bit_weights_that_a_jit_closes_over():
    w = quantize(normal(2, 4, 32), "mxfp6_e2m3")
    function = dequantizing(lambda w, x: lax.map(lambda w: layer(x, w), w))
    want = function(jaxcast.dequantize(w), X)
    np.testing.assert_allclose(jax.jit(lambda x: function(w, x))(X), want, atol=1e-5)


@pytest.mark.sweep
def test_export_of_host_arrays_stacked_under_vmap():
    w = jax.device_get(jax.vmap(lambda w: quantize(w, "nvfp4"))(normal(4, 32, 32) / 6))

    def function(w, tokens):
        return NARROW_ROUTES["scan"](w, w[0][tokens])[0]

    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), np.int32)
    exported = jax.export.export(jax.jit(dequantizing(function)))(w, tokens)
    want = function(jaxcast.dequantize(w), TOKENS)
    np.testing.assert_allclose(exported.call(w, TOKENS), want, atol=1e-5)


def test_autocast_leaves_its_products():
    function = jaxcast.autocast(dequantizing(lambda w, x: layer(x, w[0]) @ x.T))
    nodes = Body(jax.make_jaxpr(function)(stack(), X)).walk()
    dots = [node for node in nodes if node.name == "dot_general" and not node.is_own]
    # The one other product, which may have a branch for each platform.
    operands = {(aval.dtype.name, aval.shape) for dot in dots for aval in dot.operand_types}
    assert operands == {("bfloat16", (3, 32)), ("bfloat16", (32, 3))}


@pytest.mark.sweep
def test_flax_linen(widened):
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            table = nn.Embed(64, 32)
            return table.attend(nn.Dense(32)(nn.Conv(32, (2,))(table(tokens))))

    params = jax.jit(Model().init)(jax.random.key(0), TOKENS)["params"]
    table = jaxcast.tree.quantize(params.pop("Embed_0"), "mxfp4", axis=-1)
    small = jaxcast.tree.quantize(params, "mxfp4", axis=-2) | {"Embed_0": table}
    assert_as_dense(Model().apply, {"params": small}, TOKENS)
    assert widened == [(1, 3, 32)]


@pytest.mark.sweep
def test_flax_linen_under_scan_in_bfloat16(widened):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.MultiHeadAttention(2, dtype=jnp.bfloat16)(x), None

    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
    model, x = nn.scan(nn.remat(Block), **options)(), X.astype("bfloat16")
    shapes = jax.eval_shape(model.init, jax.random.key(0), x, None)
    params = jax.tree.map(lambda it: normal(*it.shape) / 6, shapes)
    is_kernel = jax.tree.map(lambda it: it.ndim == 4, params)
    small = jaxcast.tree.quantize(params, FORMATS["int8"], axis=1, mask=is_kernel)
    assert_as_dense(lambda params, x: model.apply(params, x, None)[0], small, x, tolerance=3e-2)
    assert widened == []


def test_flax_nnx(nnx, widened):
    small = jaxcast.tree.quantize(nnx.Linear(32, 8, rngs=nnx.Rngs(0)), "mxfp4", axis=-2)
    assert_as_dense(lambda model, x: model(x), small, X)
    want = jaxcast.tree.dequantize(small)(X)
    for function in (small, small.__call__):
        np.testing.assert_allclose(dequantizing(function)(X), want, atol=1e-5)
    assert widened == []


@pytest.mark.sweep
def test_equinox(widened):
    eqx = pytest.importorskip("equinox")
    small = jaxcast.tree.quantize(eqx.nn.MLP(32, 3, 32, 1, key=jax.random.key(0)), "mxfp4", axis=-1)
    got = dequantizing(lambda model, x: jax.vmap(model)(x))(small, X)
    np.testing.assert_allclose(got, jax.vmap(jaxcast.tree.dequantize(small))(X), atol=1e-5)
    np.testing.assert_allclose(dequantizing(small)(X[0]), got[0], atol=1e-5)
    assert widened == []
