"""`autocast` on models of each library, among the other passes, and on several devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autocast_cases import (
    PARAMS,
    X,
    assert_close,
    by_hand,
    error,
    in_float32,
    operand_dtypes,
    stack,
)
from helpers import cpu_mesh, normal
from jax import lax

import jaxcast
from jaxcast import audit, autocast, harden, simulate

pytestmark = pytest.mark.sweep

KEY = np.uint32([1, 2])
BODIES = {
    "while_loop": lambda w, x: lax.while_loop(lambda x: x[0, 0] < 3, lambda x: x @ w, x),
    "cond": lambda w, x: lax.cond(x[0, 0] < 3, lambda x: x @ w, jnp.sin, x),
    "shard_map": lambda w, x: jax.shard_map(
        jnp.matmul, mesh=cpu_mesh(), in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")
    )(x, w),
    "harden": harden(lambda w, x: (x @ w).astype("float8_e5m2"), overflow="saturate"),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", BODIES)
def test_it_reaches_inside(name, dtype):
    assert operand_dtypes(autocast(BODIES[name], dtype), PARAMS["layers"][0], X) == [dtype]


@pytest.mark.parametrize("outer", ["bfloat16", "float16"])
@pytest.mark.parametrize("inner", ["bfloat16", "float16"])
def test_the_inner_of_two_autocasts_decides(inner, outer):
    layer, w = autocast(lambda w, x: x @ w, inner), PARAMS["layers"][0]
    assert operand_dtypes(autocast(layer, outer), w, X) == [inner]
    assert operand_dtypes(autocast(lambda w, x: layer(w, x) @ w, outer), w, X) == [inner, outer]


def attention(w, x, dense=jnp.matmul, dot=jnp.matmul):
    q = dense(x, w)
    return dot(jax.nn.softmax(dot(q, q.T)), q)


def fp8(x, w):
    return jaxcast.dot_general(x, w, (((1,), (0,)), ((), ())), recipe="fp8")


def test_a_recipe_reaches_the_backward_products_of_float32_logits():
    """A cotangent of 1.1 is 1 in the recipe's format, and is not in bfloat16."""
    recipe, w = jaxcast.Recipe(None, None, "float8_e5m2"), PARAMS["layers"][0]
    logits = simulate(autocast(lambda w, x: x @ w), recipe)
    gradient = jax.grad(lambda w: 1.1 * logits(w, jnp.eye(16)).sum())(w)
    assert (gradient == 1).all()


def test_with_the_other_passes():
    w = PARAMS["layers"][0]
    dot, layers = by_hand(jnp.matmul, False), (fp8, by_hand(fp8), by_hand(jnp.matmul))
    got = [
        autocast(simulate(attention, "fp8")),
        simulate(autocast(attention), "fp8"),
        harden(autocast(attention)),
    ]
    want = jax.jit(lambda w, x: [attention(w, x, dense, dot) for dense in layers])
    assert_close([function(w, X) for function in got], want(w, X), 1e-6)
    in_half = autocast(simulate(attention, "fp8"), "float16")
    assert operand_dtypes(in_half, w, X) == ["float16", "float16"]  # Those of attention.
    with pytest.raises(ValueError, match=r"autocast\(jaxcast.simulate\(fn, recipe\), 'float16'\)"):
        simulate(autocast(attention, "float16"), "fp8")(w, X)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_audit_shows_its_casts(dtype):
    w, narrowed = PARAMS["layers"][0], autocast(lambda w, x: jnp.tanh(x @ w).sum(), dtype)
    report = audit(jax.value_and_grad(narrowed))(w, X)[1]
    assert {entry.to_dtype.name for entry in report} == {dtype}
    assert all(entry.source.startswith(__file__) and not entry.scope for entry in report)
    sizes = {entry.backward: entry.stats.size for entry in report}
    assert sizes == {False: w.size + X.size, True: X.size}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded(axis_type, dtype):
    gradient = jax.jit(jax.grad(lambda w, x: autocast(stack, dtype)(w, x).sum()))
    want = gradient(PARAMS["layers"], X)
    with jax.set_mesh(cpu_mesh(axis_type)):
        got = gradient(jax.device_put(PARAMS["layers"], jax.P()), jax.device_put(X, jax.P("a")))
    assert error(got, want) < 1e-2


def check_unedited(loss, model, grad=jax.grad):
    want = grad(in_float32(loss))(model)
    for dtype, least, most in (("bfloat16", 5e-4, 2e-2), ("float16", 1e-5, 2e-3)):
        assert least < error(grad(autocast(loss, dtype))(model), want) < most


def norm(x):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def attend(w, x):
    q, k, v = jnp.split(norm(x) @ w["qkv"], 3, -1)
    angles = jnp.arange(8.0)[:, None] @ 0.5 ** jnp.arange(16.0)[None]
    q, k = (it * jnp.cos(angles) + jnp.roll(it, 8, -1) * jnp.sin(angles) for it in (q, k))
    scores = jnp.where(jnp.tri(8, dtype=bool), q @ k.T, -jnp.inf)
    return x + jax.nn.softmax(scores) @ v @ w["out"]


def transformer(w, x):
    def layer(x, _):
        x = attend(w, x)
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["out"], None

    logits = norm(lax.scan(layer, x, length=2)[0]) @ w["out"].T
    return jax.nn.log_softmax(logits)[:, 0].sum() + jax.random.categorical(KEY, logits).sum()


def residual_network(w, x):
    def convolve(x):
        return jax.nn.standardize(lax.conv(x, w["kernel"], (1, 1), "SAME"), (0, 2, 3))

    x = jax.nn.relu(convolve(x.reshape(2, 16, 2, 2)))
    x = jax.nn.relu(x + convolve(jax.nn.relu(convolve(x))))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return jax.nn.logsumexp(x.mean((2, 3)) @ w["out"])


def experts_model(w, x):
    def layer(x, _):
        x = attend(w, x)
        gates, chosen = lax.top_k(jax.nn.softmax(norm(x) @ w["up"][:, :3]), 1)
        order, sizes = jnp.argsort(chosen[:, 0]), jnp.bincount(chosen[:, 0], length=3)
        hidden = jax.nn.silu(lax.ragged_dot(norm(x)[order], w["experts"], sizes))
        return x + gates * lax.ragged_dot(hidden, w["experts"], sizes)[jnp.argsort(order)], None

    return jax.nn.logsumexp(norm(lax.scan(layer, x, length=2)[0]) @ w["out"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("model", "layers", "left"),
    # The rotary angles are one product with no gradient. A router is a product and its two.
    [(transformer, 7, 1), (residual_network, 4, 0), (experts_model, 7, 4)],
)
def test_every_layer_is_narrowed_in_both_passes(model, layers, left, dtype):
    shapes = {"qkv": (16, 48), "out": (16, 16), "up": (16, 16), "kernel": (16, 16, 3, 3)}
    w = {name: normal(*shape) for name, shape in shapes.items()} | {"experts": PARAMS["layers"]}
    assert operand_dtypes(autocast(model, dtype), w, X).count(dtype) == layers
    both = operand_dtypes(jax.grad(autocast(model, dtype), (0, 1)), w, X)
    assert both.count("float32") == left and both.count(dtype) == len(both) - left >= 3 * layers


def test_flax_linen():
    nn = pytest.importorskip("flax.linen")
    layers = nn.ConvTranspose(16, (3,), 2), nn.LayerNorm(), nn.MultiHeadAttention(2), nn.Dense(3)
    model, x = nn.Sequential(layers), X.reshape(2, 8, 8)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(lambda it: normal(*it.shape, seed=it.size) / 3, shapes)
    check_unedited(
        lambda p: jnp.tanh(model.apply(p, x)).sum(), params, lambda f: jax.jit(jax.grad(f))
    )


def test_flax_nnx(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.gelu, nnx.Linear(8, 2, rngs=rngs))
    check_unedited(lambda model: jnp.tanh(model(X)).sum(), model, nnx.grad)


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Sequential([eqx.nn.MLP(16, 3, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(0)])
    check_unedited(lambda model: jnp.tanh(jax.vmap(model)(X)).sum(), model, eqx.filter_grad)


@pytest.mark.parametrize(("dtype", "narrow"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_an_h100_multiplies_16_bits_in_both_passes(dtype, narrow, cuda_plugin):
    import h100

    gradient = jax.grad(lambda w, x: autocast(stack, dtype)(w, x).sum())
    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(2, 512, 512), (1024, 512)])
    # Without Triton every product is a call to cuBLAS, whose operands show in the program.
    text = h100.compiled(gradient, *shapes, xla_gpu_enable_triton_gemm=False).program.as_text()
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    calls = re.findall(r'custom-call\((%[\w.-]+), (%[\w.-]+).*target="__cublas', text)
    assert [(types[lhs], types[rhs]) for lhs, rhs in calls] == [(narrow, narrow)] * 3
