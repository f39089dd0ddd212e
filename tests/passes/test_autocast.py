"""`autocast` equals the model edited by hand in bfloat16, and cannot overflow in float16."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autocast_cases import (
    GROUPS,
    PARAMS,
    X,
    as_written,
    assert_close,
    by_hand,
    error,
    in_float32,
    operand_dtypes,
    result_dtypes,
    stack,
)
from helpers import normal
from jax import lax
from jax.extend.core import jaxprs_in_params

import jaxcast
from jaxcast import autocast


def convolve(images, kernel):
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(
        images, kernel, (1,), "SAME", None, (2,), numbers, feature_group_count=2
    )


def model(params, x, edit=as_written):
    dot = edit(jnp.matmul)
    x = lax.scan(lambda x, w: (x + jnp.tanh(dot(x, w)), None), x, params["layers"])[0]
    x = dot(jax.nn.softmax(edit(jnp.matmul, False)(x, x.T) / 16), x)
    x = edit(convolve)(x.reshape(8, 4, 4), params["kernel"]).reshape(8, 16)
    experts = edit(lambda a, b: lax.ragged_dot(a, b, GROUPS), False)
    return jnp.tanh(experts(x, params["experts"])).sum()


@pytest.mark.parametrize(
    "derivative",
    [
        jax.value_and_grad,
        lambda f: lambda p, x: jax.jvp(f, (p, x), (p, x)),
        lambda f: jax.vmap(lambda p, x: jax.grad(f, 1)(p, x * X), (None, 0)),
    ],
    ids=["reverse", "forward", "vmap"],
)
@pytest.mark.sweep
def test_bfloat16_is_the_model_edited_by_hand(derivative):
    def dense(params, x, edit=as_written):  # A ragged dot cannot be vmapped over its rows alone.
        layer = lambda x, w: (jnp.tanh(edit(jnp.matmul)(x, w)), None)  # noqa: E731
        x = lax.scan(layer, x, params["layers"])[0]
        return jnp.tanh(edit(jnp.matmul, False)(x, params["experts"][0])).sum()

    function = model if derivative is jax.value_and_grad else dense
    got, want, plain = (
        jax.jit(derivative(f))(PARAMS, X)
        for f in (autocast(function), functools.partial(function, edit=by_hand), function)
    )
    assert_close(got, want, 1e-6)
    assert error(plain, want) > 1e-4


def one_layer(w, x=X, edit=as_written):
    return jnp.tanh(edit(jnp.matmul, False)(x, w)).sum()


def forward(f):
    return lambda w: jax.jvp(f, (w,), (PARAMS["layers"][1],))[1]


def reverse(f):
    return lambda w: (jax.grad(f)(w) * PARAMS["layers"][1]).sum()


@pytest.mark.parametrize(
    "directions",
    [(forward, forward), (forward, reverse), (reverse, forward), (reverse, forward, reverse)],
    ids=lambda directions: " of ".join(it.__name__ for it in directions),
)
@pytest.mark.sweep
def test_higher_derivatives_are_narrow(directions):
    got, want = autocast(one_layer), functools.partial(one_layer, edit=by_hand)
    for direction in reversed(directions):
        got, want = direction(got), direction(want)
    w = PARAMS["layers"][0]
    assert set(operand_dtypes(got, w)) == {"bfloat16"}
    assert_close(*jax.jit(lambda w: (got(w), want(w)))(w), 1e-4)


@pytest.mark.sweep
def test_a_gradient_penalty():
    w, edited = PARAMS["layers"][0], functools.partial(one_layer, edit=by_hand)
    penalty = lambda f: jax.jit(jax.grad(lambda w: (jax.grad(f, 1)(w, X) ** 2).sum()))(w)  # noqa: E731
    assert_close(penalty(autocast(one_layer)), penalty(edited), 1e-6)
    assert error(penalty(autocast(one_layer, "float16")), penalty(in_float32(one_layer))) < 3e-3


def test_a_gradient_inside():
    """The forward result feeds the backward product, whose own result feeds none."""
    w, gradient = PARAMS["layers"][0], autocast(jax.grad(one_layer))
    assert operand_dtypes(gradient, w) == ["bfloat16"] * 2
    assert result_dtypes(gradient, w) == ["bfloat16", "float32"]
    assert 1e-4 < error(gradient(w), jax.grad(in_float32(one_layer))(w)) < 1e-2


def test_scores_and_logits_are_not_rounded():
    ones, w = np.ones((1, 8), "float32"), np.full((8, 2), 32, "float32")
    w[0, 1] = 32.5
    assert autocast(jnp.matmul)(ones, w).tolist() == [[256, 256.5]]
    identity = np.eye(8, dtype="float32")
    attend = autocast(lambda w, v: jnp.tile(jax.nn.softmax(ones @ w), 4) @ v)
    np.testing.assert_allclose(attend(w, identity)[0, :2], [0.378, 0.622], atol=2e-3)


def test_batched_products_in_any_layout_sum_in_float32():
    """Summed in bfloat16, ones stop at 256."""
    product = autocast(functools.partial(jnp.einsum, "bqhd,bhqk->bhkd"))

    def three_products(a, b):
        result, pullback = jax.vjp(product, a, b)
        return result, *pullback(result / 320)

    a, b = np.ones((2, 320, 2, 288), "float32"), np.ones((2, 2, 320, 272), "float32")
    assert [set(np.unique(x)) for x in jax.jit(three_products)(a, b)] == [{320}, {272}, {288}]


def greedy(w, x):
    step = lambda x, _: (w[(jnp.tanh(x @ w) @ w).argmax(1)], None)  # noqa: E731
    return lax.scan(step, x, length=2)[0]


@pytest.mark.parametrize(
    ("function", "results"),
    [
        (lambda w, x: jax.nn.standardize(x @ w).mean(0) @ w, ["bfloat16", "float32"]),
        (lambda w, x: jax.jit(jax.nn.log_softmax)(x @ w) @ w, ["float32", "float32"]),
        (lambda w, x: jnp.sin(x @ w @ w) @ w, ["float32"] * 3),
        (lambda w, x: lax.scan(lambda x, _: (x @ w, None), x, length=2)[0], ["bfloat16"]),
        (greedy, ["bfloat16", "float32"]),
        (lambda w, x: ((x @ w + w[0]) * jnp.cos(x)).T @ x, ["float32", "float32"]),
        (lambda w, x: (jnp.tanh(x @ w) * (x @ w)) @ w, ["bfloat16", "bfloat16", "float32"]),
    ],
    ids=[
        "layer",
        "exp",
        "arithmetic",
        "next iteration",
        "picks a row",
        "bias and rotation",
        "gate",
    ],
)
def test_which_results_are_rounded(function, results):
    assert result_dtypes(autocast(function), PARAMS["layers"][0], X) == results


@pytest.mark.sweep
def test_float16_needs_no_loss_scale():
    @jax.jit
    def gradient(scale):
        return jax.grad(lambda p: scale * autocast(model, "float16")(p, X))(PARAMS)

    unit = gradient(1.0)
    assert 1e-5 < error(unit, jax.jit(jax.grad(in_float32(model)))(PARAMS, X)) < 5e-3
    for scale in (2.0**-40, 2.0**30):
        assert_close(jax.tree.map(lambda g, s=scale: g / s, gradient(scale)), unit, 0)


@pytest.mark.sweep
def test_float16_takes_activations_past_its_range():
    def feed_forward(w, x):
        return jnp.square((jax.nn.relu(x @ w[0]) * 1e5) @ w[1] / 1e5).mean()

    got, want = (
        jax.jit(jax.value_and_grad(f))(PARAMS["layers"], X)
        for f in (autocast(feed_forward, "float16"), in_float32(feed_forward))
    )
    assert error(got, want) < 2e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_products_that_are_left(dtype):
    def left(w, x):
        return [
            jnp.matmul(x, w, precision="highest"),
            jnp.matmul(x, w, precision="F32_F32_F32"),
            x[:, :1] @ w[:1],
            jaxcast.dot_general(x, w, (((1,), (0,)), ((), ())), recipe="mxfp8"),
        ]

    w = PARAMS["layers"][0]
    with pytest.warns(UserWarning, match="is arithmetic, and not a layer.*asks for its precision"):
        assert_close(autocast(left, dtype)(w, X), jax.jit(left)(w, X), 1e-6)


def centres_and_points():
    centres = 3 + normal(64, 32)
    return centres, centres + normal(64, 32, seed=1) / 10


def distances(c, x):
    return jnp.sqrt(jnp.square(x).sum(1, keepdims=True) - 2 * x @ c.T + jnp.square(c).sum(1))


def local_variance(window, image):
    blur = lambda x: lax.conv_general_dilated(x, window, (1, 1), "VALID", feature_group_count=3)  # noqa: E731
    return blur(image**2) - blur(image) ** 2


ARITHMETIC = {
    "lookup": (lambda table, i: jax.nn.one_hot(i, 1000) @ table, np.arange(1e3), np.int32(777)),
    "distances": (distances, *centres_and_points()),
    "phases": (lambda b, p: jnp.sin(2 * np.pi * p @ b), 10 * normal(2, 16), normal(8, 2)),
    "filter": (local_variance, np.full((3, 1, 11, 11), 1 / 121), 0.7 + normal(1, 3, 12, 12) / 100),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.sweep
def test_arithmetic_beside_a_layer_keeps_its_bits(name, dtype):
    function, *arguments = ARITHMETIC[name]
    both = autocast(lambda *xs: (function(*xs), X @ PARAMS["layers"][0]), dtype)
    assert operand_dtypes(both, *arguments)[-1] == dtype
    np.testing.assert_array_equal(both(*arguments)[0], jax.jit(function)(*arguments))


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("high", "bfloat16"),
        (lax.DotAlgorithmPreset.DEFAULT, "bfloat16"),
        (("default", "highest"), "float32"),
    ],
    ids=str,
)
def test_which_precisions_keep_float32(precision, dtype):
    function = autocast(lambda x: jnp.matmul(x, x.T, precision=precision) @ x)
    assert operand_dtypes(function, X) == [dtype, "bfloat16"]


def test_an_operand_of_the_other_16_bit_dtype_is_not_rounded_again():
    def function(w, x):
        return lax.dot(x.astype("float16"), w, preferred_element_type="float32") @ w

    assert operand_dtypes(autocast(function), PARAMS["layers"][0], X) == [
        ("float16", "float32"),
        "bfloat16",
    ]


def test_a_default_precision_that_leaves_nothing_to_change_warns():
    narrowed, w = autocast(lambda w, x: x @ w), PARAMS["layers"][0]
    with jax.default_matmul_precision("float32"):
        with pytest.warns(UserWarning, match="changes nothing: jax_default_matmul_precision"):
            assert_close(narrowed(w, X), np.asarray(X) @ w, 1e-6)
        with jax.default_matmul_precision("default"):
            assert_close(narrowed(w, X), by_hand(jnp.matmul, False)(X, w), 1e-6)


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (lambda w, y: jax.pure_callback(np.sin, y, y), "cannot see whether there is a product"),
        (lambda w, y: jax.scipy.sparse.linalg.cg(lambda v: w @ v, y.sum(0)), "cannot reach inside"),
    ],
    ids=["callback", "iterative solve"],
)
def test_what_is_out_of_reach_warns(after, words):
    def function(w, x):
        y = x @ w
        with jax.named_scope("after"):
            return after(w, y)

    w = PARAMS["layers"][0]
    with pytest.warns(UserWarning, match=words):
        jax.eval_shape(autocast(function), w, X)
    accepted = autocast(function, where=lambda site: "after" not in site.scope)
    assert operand_dtypes(accepted, w, X).count("bfloat16") == 1


def test_a_linear_solve_is_no_backward_pass():
    function = autocast(lambda w, x: x @ jnp.linalg.solve(w, x.T), "float16")
    assert operand_dtypes(function, PARAMS["layers"][0], X)[-1] == "float16"


def test_a_where_that_picks_nothing_warns():
    with pytest.warns(UserWarning, match="picked none of the 1 sites"):
        assert operand_dtypes(autocast(jnp.matmul, where=lambda _: False), X, X.T) == ["float32"]


def test_one_operand_may_be_narrow_already():
    w = PARAMS["layers"][0].astype("bfloat16")
    got = autocast(functools.partial(jnp.dot, preferred_element_type="float32"))(X, w)
    assert_close(got, by_hand(jnp.dot, False)(X, w), 1e-6)


def test_where_keeps_a_router_in_float32():
    def experts(params, x):
        with jax.named_scope("router"):
            gates = x @ params["gate"]
        return gates, x @ params["up"].T

    params, seen = {"gate": PARAMS["layers"][0], "up": PARAMS["layers"][1]}, []
    gates, up = autocast(experts, where=lambda s: seen.append(s) or s.scope != "router")(params, X)
    assert [site.weight for site in seen] == ["['gate']", "['up']"]
    assert_close(gates, X @ params["gate"], 1e-6)
    assert_close(up, by_hand(jnp.matmul, False)(X, params["up"].T), 1e-6)


def test_where_picks_among_the_layers_and_the_log_says_the_rest(caplog):
    def function(params, x):
        gates = lax.top_k(x @ params["gate"], 1)[0]
        x = jnp.exp(x @ params["up"] @ x.T) @ x
        return gates * (x @ params["head"]), x.astype("float16") @ x.astype("float16").T

    caplog.set_level("INFO", "jaxcast")
    params, seen = dict(zip(("gate", "up", "head"), PARAMS["layers"], strict=True)), []
    jax.eval_shape(
        autocast(function, where=lambda s: seen.append(s) or "head" not in s.weight), params, X
    )
    assert [site.weight for site in seen] == ["['up']", "", "", "['head']"]
    assert [message.split(": ", 2)[2] for message in caplog.messages] == [
        "left, since it reaches sort or top_k",
        "left, since it was not picked",
        "left, since it takes float16 and float16",
        "narrowed to bfloat16",
        "narrowed to bfloat16, with a float32 result since it reaches exp",
        "narrowed to bfloat16, with a float32 result since it feeds no narrowed product",
    ]


def test_where_is_told_which_weight_an_operand_was_computed_from():
    function = autocast(
        lambda p, x: x @ (2 * p["head"]) @ p["body"], where=lambda site: "head" not in site.weight
    )
    params = {"head": PARAMS["layers"][0], "body": PARAMS["layers"][1]}
    assert operand_dtypes(function, params, X) == ["float32", "bfloat16"]


def stored_by_loops(function, *arguments):
    """The dtypes of the stacks that a gradient's forward loop writes."""
    eqns = jax.make_jaxpr(lambda *xs: jax.vjp(function, *xs))(*arguments).eqns
    while eqns and not any(eqn.primitive.name == "scan" for eqn in eqns):
        eqns = [
            inner for eqn in eqns for body in jaxprs_in_params(eqn.params) for inner in body.eqns
        ]
    (loop,) = (eqn for eqn in eqns if eqn.primitive.name == "scan")
    return sorted(var.aval.dtype.name for var in loop.outvars if var.aval.ndim == 3)


def test_a_loop_keeps_only_its_narrow_values():
    layers = PARAMS["layers"]
    assert stored_by_loops(stack, layers, X).count("float32") >= 4
    assert stored_by_loops(autocast(stack), layers, X) == ["bfloat16"] * 3
    in_half = stored_by_loops(autocast(stack, "float16"), layers, X)
    assert in_half == ["float16", "float16", "float32", "float32"]  # The last is the carry.


def test_a_loop_sums_its_scores_again():
    def function(keys, x):
        return lax.scan(lambda x, k: (x * jax.nn.softmax(x @ k), None), x, keys)[0]

    # The two narrow operands, and the carry.
    stored = stored_by_loops(autocast(function), PARAMS["layers"], X)
    assert stored == ["bfloat16", "bfloat16", "float32"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_user_s_remat_is_respected(dtype):
    function = functools.partial(stack, wrap=jax.checkpoint)
    assert stored_by_loops(autocast(function, dtype), PARAMS["layers"], X) == ["float32"]


def test_a_policy_around_a_loop_is_respected():
    policy = jax.checkpoint_policies.everything_saveable
    function = autocast(jax.checkpoint(stack, policy=policy))
    assert stored_by_loops(function, PARAMS["layers"], X).count("float32") >= 3


def test_a_loop_does_not_repeat_a_product_that_stays_float32():
    def two_products(layer):
        return lambda x, w: layer(x + jnp.sin(jnp.matmul(x, w, precision="highest")), w)

    gradient = jax.grad(lambda w: autocast(stack)(w, X, two_products).sum())
    assert sorted(operand_dtypes(gradient, PARAMS["layers"])) == ["bfloat16"] * 3 + ["float32"] * 3


def test_a_loop_with_nothing_to_narrow_stores_what_it_did():
    def function(layers, x):
        return lax.scan(lambda x, w: (jnp.sin(jnp.exp(x * w[0])), None), x, layers)[0] @ layers[0]

    arguments = PARAMS["layers"], X
    assert stored_by_loops(autocast(function), *arguments) == stored_by_loops(function, *arguments)


@pytest.mark.sweep
def test_effects_in_a_loop_happen_once():
    calls = []

    def noisy(layer):
        return lambda x, w: (jax.debug.callback(calls.append, x[0, 0]), layer(x, w))[1]

    jax.grad(lambda w: autocast(stack)(w, X, noisy).sum())(PARAMS["layers"])
    jax.effects_barrier()
    assert len(calls) == 3


def test_custom_rules_are_kept_and_narrowed():
    def layer(edit):
        dot = edit(jnp.matmul, False)
        function = jax.custom_vjp(lambda w, x: dot(x, w))
        function.defvjp(lambda w, x: (dot(x, w), x), lambda x, g: (3 * dot(x.T, g), None))
        return lambda w, x: jnp.tanh(function(w, x)).sum()

    w = PARAMS["layers"][0]
    got, want = (jax.grad(f)(w, X) for f in (autocast(layer(as_written)), layer(by_hand)))
    assert_close(got, want, 1e-6)


def with_vjp():
    function = jax.custom_vjp(lambda x, w: x @ w)
    function.defvjp(lambda *xs: (jnp.matmul(*xs), xs), lambda xs, g: (g @ xs[1].T, xs[0].T @ g))
    return function


def with_jvp():
    function = jax.custom_jvp(lambda x, w: x @ w)
    function.defjvp(lambda xs, ts: (lambda t: (jnp.matmul(*xs), t))(ts[0] @ xs[1] + xs[0] @ ts[1]))
    return function


@pytest.mark.parametrize("custom", [with_vjp, with_jvp])
@pytest.mark.parametrize(
    ("after", "dtype"), [(jnp.sin, "float32"), (jnp.exp, "bfloat16"), (jnp.tanh, "bfloat16")]
)
@pytest.mark.sweep
def test_a_rule_does_as_its_function_does(custom, after, dtype):
    function, w = autocast(lambda w: (after(custom()(X, w)) @ w).sum()), PARAMS["layers"][0]
    assert_close(jax.jit(jax.value_and_grad(function))(w)[0], function(w), 1e-6)
    assert set(operand_dtypes(jax.grad(function), w)) == {dtype, "bfloat16"}
    assert operand_dtypes(jax.grad(function), w).count("bfloat16") == 3 or dtype == "bfloat16"


@pytest.mark.sweep
def test_a_rule_that_multiplies_tangents_in_a_loop():
    def loss(layers, edit=as_written):
        dot = edit(jnp.matmul)
        function = jax.custom_jvp(lambda x, w: dot(x, w))
        function.defjvp(lambda xs, ts: (dot(*xs), 3 * dot(ts[0], xs[1]) + dot(xs[0], ts[1])))
        return lax.scan(lambda x, w: (jnp.tanh(function(x, w)), None), X, layers)[0].sum()

    edited = functools.partial(loss, edit=by_hand)
    got, want = jax.jit(lambda w: [jax.grad(f)(w) for f in (autocast(loss), edited)])(
        PARAMS["layers"]
    )
    assert_close(got, want, 1e-6)


@pytest.mark.parametrize(
    ("function", "dtype", "words"),
    [
        (lambda w, x: x * w[0], "bfloat16", "Write the model in float32"),
        (
            lambda w, x: x.astype("bfloat16") @ w.astype("bfloat16"),
            "float16",
            "no product of float32",
        ),
        (jax.grad(lambda w, x: (x @ w).sum()), "float16", r"jax.grad\(jaxcast.autocast\(loss"),
        (jnp.matmul, "float8_e4m3fn", r"write jaxcast.autocast\(jaxcast.simulate"),
        (jnp.matmul, "bf16", "is 'bfloat16' or 'float16'"),
    ],
)
def test_mistakes(function, dtype, words):
    with pytest.raises(ValueError, match=words):
        autocast(function, dtype)(PARAMS["layers"][0], X)


def test_float16_has_no_forward_mode():
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(autocast(jnp.matmul, "float16"), (X, X.T), (X, X.T))
