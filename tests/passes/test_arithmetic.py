"""Which products are arithmetic: each pattern as different libraries write it, and in a `scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh, normal
from jax import lax

import jaxcast
from jaxcast._jaxprs.nodes import Body
from jaxcast._passes.arithmetic import arithmetic_in
from jaxcast._passes.weights import product_of

pytestmark = pytest.mark.default_precision

X, W = normal(16, 16), normal(16, 16, seed=1)


def reasons(function, *arguments):
    """For each product in order, why it is left, or None."""
    body = Body(jax.make_jaxpr(function)(*(arguments or (X, W))))
    found = arithmetic_in(body)
    return [found.get(node) for node in body.walk() if product_of(node) or node in found]


def in_a_scan(function):
    return lambda x, w: lax.scan(lambda _, x: (None, function(x, w)), None, x[None])[1]


def ids(x):
    return x.argmax(1)


def squares(x):
    return (x**2).sum(1)


def blur(x, w, layout=("NCW", "OIW", "NCW"), shape=(16, 1, 16), groups=16):
    kernel = jnp.resize(w, shape)
    return lax.conv_general_dilated(x[None], kernel, (1,), "SAME", None, None, layout, groups)


def from_a_gram_matrix(x, w):
    gram = x @ x.T
    return jnp.diag(gram)[:, None] - 2 * gram + jnp.diag(gram)


def by_einsum(x, w):
    norms = [jnp.einsum("nd,nd->n", it, it) for it in (x, w)]
    return norms[0][:, None] + norms[1] - 2 * jnp.einsum("nd,kd->nk", x, w)


def sharded_router(x, w):
    specs = {"in_specs": (jax.P(None, "a"), jax.P("a")), "out_specs": jax.P()}
    logits = jax.shard_map(lambda x, w: lax.psum(x @ w, "a"), mesh=cpu_mesh(), **specs)
    return lax.top_k(logits(jnp.tile(x, 4), jnp.tile(w, (4, 1))), 2)


PATTERNS = {
    "it asks for its precision": [
        lambda x, w: jnp.matmul(x, w, precision="highest"),
        lambda x, w: jnp.einsum("ab,bc", x, w, precision="F32_F32_F32"),
        lambda x, w: lax.dot(x, w, precision=("default", "highest")),
        jax.default_matmul_precision("float32")(lambda x, w: x @ w),
    ],
    "it is jaxcast's own": [
        lambda x, w: jaxcast.dot_general(x, w, (((1,), (0,)), ((), ())), recipe="mxfp8"),
        lambda x, w: jaxcast.simulate(lambda w, x: x @ w, "int8")(w, x),
        jaxcast.autocast(lambda x, w: x @ w, "float16"),
    ],
    "it sums fewer than 8 terms": [
        lambda x, w: x[:, :1] @ w[:1],
        lambda x, w: jnp.einsum("ij,nj->ni", w[:3, :3], x[:, :3]),
        lambda x, w: jnp.convolve(x[0], w[0, :7]),
        lambda x, w: lax.ragged_dot(x[:, :7], w[None, :7], np.int32([16])),
    ],
    "it filters each channel apart": [
        blur,
        lambda x, w: blur(x, w, ("NWC", "WIO", "NWC"), (11, 1, 32)),
        lambda x, w: jax.vmap(lambda a, b: jnp.convolve(a, b, "same"))(x, w),
    ],
    "an operand is a cast bool": [
        lambda x, w: jax.nn.one_hot(ids(x), 16) @ w,
        lambda x, w: jnp.eye(16)[ids(x)] @ w,
        lambda x, w: w @ (ids(x)[:, None] == jnp.arange(16)).astype(int).astype(float).T,
        lambda x, w: jnp.where(x > 0, 1.0, 0.0) @ w,
        lambda x, w: jnp.zeros((16, 16)).at[jnp.arange(16), ids(x)].set(1) @ w,
        lambda x, w: (jax.nn.one_hot(ids(x), 16) * (x > 0)) @ w,
        lambda x, w: jnp.dot(x > 0, w),
    ],
    "it is part of a distance": [
        lambda x, w: jnp.sqrt(squares(x)[:, None] - 2 * x @ w.T + squares(w)),
        lambda x, w: (x @ w - 0.5 * jnp.sum(w * w, 0, keepdims=True)).argmax(1),
        lambda x, w: jnp.linalg.norm(x, axis=1, keepdims=True) ** 2 - 2 * jnp.dot(x, w.T),
        lambda x, w: jnp.exp((x @ w.T) / w[0, 0] - (jnp.abs(x) ** 2.0).mean(1, keepdims=True)),
        lambda x, w: jax.vmap(lambda p: jnp.square(p).sum() - 2 * (w @ p))(x),
        by_einsum,
        from_a_gram_matrix,
    ],
    "it reaches a sine or cosine": [
        lambda x, w: jnp.sin(2 * np.pi * x @ w),
        lambda x, w: jnp.cos(jnp.concatenate([x @ w + w[0]] * 2, -1)),
        lambda x, w: jnp.exp(1j * (x @ w)),
        lambda x, w: jnp.sin(jnp.einsum("i,j->ij", x @ w[0], w[1])),
    ],
    "it reaches a rounding to an integer": [
        lambda x, w: jnp.round(3 * jnp.tanh(x @ w)),
        lambda x, w: (x @ w + 0.5) // 4,
        lambda x, w: (x @ w).astype(int),
        lambda x, w: jaxcast.astype(x @ w, "int8"),
    ],
    "it reaches sort or top_k": [
        lambda x, w: lax.top_k(jax.nn.softmax(x @ w), 2),
        lambda x, w: jnp.argsort(-jax.nn.sigmoid(x @ w) + w[0]),
        lambda x, w: lax.approx_max_k(jax.nn.log_softmax(x @ w), 2),
        sharded_router,
    ],
    "it reaches a factorization or a solve": [
        lambda x, w: jnp.linalg.cholesky(x.T @ x + jnp.eye(16)),
        lambda x, w: jnp.linalg.eigh(jnp.cov(x)),
        lambda x, w: jax.scipy.linalg.solve_triangular(w, x.T @ w),
        lambda x, w: jnp.linalg.slogdet(x @ w),
    ],
}
CASES = [
    pytest.param(reason, function, id=f"{reason} {i}")
    for reason, functions in PATTERNS.items()
    for i, function in enumerate([*functions, in_a_scan(functions[0])])
]


@pytest.mark.parametrize(("reason", "function"), CASES)
def test_arithmetic(reason, function):
    assert set(reasons(function)) == {reason}


def test_both_sides_of_the_normal_equations():
    found = reasons(lambda x, w: jnp.linalg.solve(x.T @ x, x.T @ w))
    assert found[:2] == ["it reaches a factorization or a solve"] * 2


BODIES = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x[0, 0] > 0, f, jnp.zeros_like, x),
    "while": lambda f: lambda x: lax.while_loop(lambda x: x[0, 0] > 0, f, x),
    "scan": lambda f: lambda x: lax.map(f, x[None])[0],
    "custom_jvp": jax.custom_jvp,
}


@pytest.mark.parametrize("name", BODIES)
def test_into_and_out_of_bodies(name):
    def inside(function):
        wrapped = BODIES[name](function)
        if name == "custom_jvp":
            wrapped.defjvps(lambda tangent, *_: tangent)
        return wrapped

    wave = ["it reaches a sine or cosine"]
    assert reasons(lambda x, w: inside(jnp.sin)(x @ w)) == wave
    assert reasons(lambda x, w: jnp.sin(inside(lambda x: x @ W)(x))) == wave
    distance = reasons(lambda x, w: inside(lambda x: x @ W)(x) - squares(x)[:, None])
    assert distance == ["it is part of a distance"]


def test_into_the_next_iteration():
    def function(x, w):
        return lax.scan(lambda carry, _: (x @ w, jnp.sin(carry)), x, length=2)

    assert reasons(function) == ["it reaches a sine or cosine"]


def test_norms_that_were_taken_before_the_loop():
    def function(x, w):
        return lax.map(lambda pair: pair[1] - 2 * w @ pair[0], (x, squares(x)))

    assert reasons(function) == ["it is part of a distance"]


def rms_norm(x):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def relative_attention(x, w):
    q, k = jnp.split(x @ w, 2, axis=1)
    return jax.nn.softmax(q @ k.T + q @ w[:8])


def greedy_decoding(x, w):
    return lax.scan(lambda tokens, _: (ids(x[tokens] @ w).astype(int), None), ids(x), length=2)


LAYERS = {
    "eight terms": lambda x, w: x[:, :8] @ w[:8],
    "ones": lambda x, w: jnp.ones((1, 16)) @ w,
    "a grouped convolution": lambda x, w: blur(x, w, shape=(16, 2, 4), groups=8),
    "a grey image": lambda x, w: blur(x[:1], w, groups=1),
    "dropout": lambda x, w: (x * (x > 0)) @ jnp.where(w > 0, w, 0),
    "features beside a label": lambda x, w: jnp.hstack([x[:, 2:], jax.nn.one_hot(ids(x), 2)]) @ w,
    "a norm beside a residual": lambda x, w: rms_norm(x) + rms_norm(x) @ w + x @ w,
    "a norm of a residual": lambda x, w: jax.nn.standardize(x + x @ w),
    "a cosine similarity": lambda x, w: x @ w / jnp.linalg.norm(x, axis=1, keepdims=True),
    "weight decay": lambda x, w: (x @ w)[:, 0] + 1e-4 * jnp.square(w).sum(),
    "the squares of something else": lambda x, w: x @ x[::-1].T + squares(w),
    "rotary positions": lambda x, w: (x @ w) * jnp.cos(jnp.arange(16.0)),
    "scores of a fused layer": relative_attention,
    "a mask on scores": lambda x, w: jax.nn.softmax(x @ x.T + jnp.where(w > 0, 0, -jnp.inf)),
    "activations": lambda x, w: jax.nn.gelu(jax.nn.silu(jax.nn.softplus(x @ w))),
    "sampling": lambda x, w: jax.random.categorical(jax.random.key(0), x @ w),
    "greedy decoding": greedy_decoding,
    "accuracy": lambda x, w: (x @ w > 0).astype(int).sum(),
    "a sorted statistic": lambda x, w: jnp.sort((x @ w).sum(1)),
    "beside a sine": lambda x, w: jnp.sin(lax.optimization_barrier((x, x @ w))[0]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    assert set(reasons(LAYERS[name])) == {None}


def test_nothing_reaches_through_another_product():
    assert reasons(lambda x, w: jnp.sin(x @ w @ w)) == [None, "it reaches a sine or cosine"]


def test_a_symbolic_length():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n"), "float32")
    assert reasons(lambda x, w: x @ w.T, shape, shape) == [None]
