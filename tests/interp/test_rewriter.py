"""The passes run whatever `jax.jit` runs, and warn of what they cannot see."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cpu_mesh, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import hijax
from jax.extend.core import Primitive

import jaxcast
from jaxcast import audit, autocast, harden, simulate
from jaxcast._jaxprs.nodes import Body
from jaxcast._jaxprs.primitives import PRODUCTS, plain_cast

BIG, W, KEY = jnp.array([1.0, 1e9]), normal(4, 4), np.uint32([1, 2])
WIDE = normal(8, 8)  # autocast leaves a product of fewer terms.
ROUNDED_WEIGHTS = jaxcast.Recipe(None, "float4_e2m1fn", None)


def to_half(x):
    return x.astype("float16").astype("float32")


def saturating(function):
    return harden(function, overflow="saturate")


def with_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda xs, ts: (custom(*xs), 3 * jax.jvp(function, xs, ts)[1]))
    return custom


def with_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *xs: (function(*xs), xs), lambda xs, g: jax.vjp(function, *xs)[1](3 * g))
    return custom


def scanned(function):
    return lambda *xs: lax.map(lambda _: function(*xs), np.arange(1))[0]


UPGRADES = {
    "jax_remat3": (jax.checkpoint, 1),
    "jax_custom_jvp3": (with_jvp, 3),
    "jax_custom_vjp3": (with_vjp, 3),
}


@pytest.fixture
def flag(request):
    if not hasattr(jax.config, request.param):
        pytest.skip("this JAX has no such flag")
    jax.config.update(request.param, True)
    yield request.param
    jax.config.update(request.param, False)


@pytest.mark.parametrize("flag", UPGRADES, indirect=True)
def test_upgrade_flags(flag):
    wrap, slope = UPGRADES[flag]
    function = lambda x: wrap(to_half)(x).sum()  # noqa: E731
    value, gradient = jax.value_and_grad(saturating(function))(BIG)
    assert (value, gradient.tolist()) == (65505, [slope] * 2)
    assert saturating(jax.value_and_grad(function))(BIG)[0] == 65505
    _, report = audit(function)(BIG)
    assert report[0].stats.overflow == 1
    assert report.first_nonfinite.operation == "convert_element_type"

    layer = lambda w, x: lax.map(lambda x: wrap(jnp.matmul)(x, w), x).sum()  # noqa: E731
    value, gradient = jax.value_and_grad(simulate(layer, ROUNDED_WEIGHTS))(W, jnp.eye(4))
    assert value == jaxcast.round_to(W, "float4_e2m1fn").sum() and (gradient == slope).all()
    if flag == "jax_custom_vjp3" and jax.__version_info__ < (0, 12):
        pytest.skip("under this flag, this JAX cannot yet recompute a rule with symbolic zeros")
    for dtype in ("bfloat16", "float16"):
        value, gradient = jax.value_and_grad(autocast(layer, dtype))(WIDE, jnp.eye(8))
        assert value == pytest.approx(WIDE.astype(dtype).astype("float32").sum(), 1e-6)
        assert (gradient == slope).all()
    q = jaxcast.quantize(W, "mxfp4")
    gradient = jax.grad(jaxcast.dequantizing(layer), 1)(q, jnp.eye(4))
    np.testing.assert_allclose(gradient[0], slope * jaxcast.dequantize(q).sum(1), 1e-6)


@pytest.mark.parametrize("flag", ["jax_scan3"], indirect=True)
def test_scan3_gets_a_warning(flag):
    function = lambda x: lax.scan(lambda c, x: (c, to_half(x)), 0.0, x)[1]  # noqa: E731
    with pytest.warns(match="harden cannot reach inside Scan3"):
        assert saturating(function)(BIG)[1] == np.inf
    with pytest.warns(match="audit does not count the casts of the Scan3"):
        audit(function)(BIG)


def test_a_user_s_high_primitive():
    class Half(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return to_half(x)

        def vjp_fwd(self, _, x):
            return self(x), None

        def vjp_bwd_retval(self, _, g):
            return (7 * g,)

    function = lambda x: Half(jax.typeof(x))(x).sum()  # noqa: E731
    value, gradient = jax.value_and_grad(saturating(function))(BIG)
    assert (value, gradient.tolist()) == (65505, [7, 7])
    assert audit(function)(BIG)[1][0].stats.overflow == 1


def test_opaque_operations_get_a_warning():
    stranger = Primitive("stranger")
    stranger.def_abstract_eval(lambda x: x)
    exported = jax.export.export(jax.jit(to_half))(WIDE).call
    for name, opaque in (("stranger", stranger.bind), ("call_exported", exported)):
        function = lambda w, x, opaque=opaque: opaque(w) + x @ w  # noqa: E731
        for wrapped in (harden(function), simulate(function, "fp8"), autocast(function)):
            with pytest.warns(match=f"leaves the {name} at {__file__}"):
                jax.eval_shape(wrapped, WIDE, WIDE)
    with pytest.warns(match="audit does not count the casts of the call_exported"):
        assert "were not seen" in repr(audit(exported)(WIDE)[1])


def test_a_product_in_a_sealed_body_gets_a_warning():
    function = lambda w, x: x @ w + jax.custom_batching.sequential_vmap(jnp.matmul)(x, w)  # noqa: E731
    for wrapped in (simulate(function, "fp8"), autocast(function)):
        with pytest.warns(match="cannot reach inside custom_vmap_call, so it leaves the product"):
            jax.eval_shape(wrapped, WIDE, WIDE)


def test_an_unknown_dtype_gets_a_warning():
    function = lambda x: lax.convert_element_type(x, jnp.int1)  # noqa: E731
    with pytest.warns(match="does not know the dtype int1"):
        jax.eval_shape(harden(function), BIG)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="this JAX has no 6-bit floats")
def test_six_bit_floats():
    function = lambda x: x.astype("float6_e2m3fn").astype("float32")  # noqa: E731
    assert audit(function)(jnp.float32(8))[1][0].stats.overflow == 1
    assert harden(function)(jnp.float32(8)) == 7.5


def test_a_forward_rule_gives_the_value_under_grad():
    function = jax.custom_vjp(lambda x: x.astype("bfloat16").astype("float32"))
    function.defvjp(lambda x: (to_half(jnp.round(x) * 1e9), x), lambda x, g: (g * x,))
    assert saturating(function)(1.25) == 1.25
    assert jax.value_and_grad(saturating(jax.jit(function)))(1.25) == (65504, 1.25)


def test_a_rule_s_own_value_is_simulated():
    function = jax.custom_jvp(lambda w, x: x @ w)
    function.defjvp(lambda xs, ts: (2 * (xs[1] @ xs[0]), xs[1] @ ts[0]))
    loss = simulate(lambda w, x: function(w, x).sum(), ROUNDED_WEIGHTS)
    value, gradient = jax.value_and_grad(loss)(W, jnp.eye(4))
    assert value == 2 * jaxcast.round_to(W, "float4_e2m1fn").sum() and (gradient == 1).all()


def test_a_custom_vjp_that_takes_a_ref():
    stash = jax.custom_vjp(lambda ref, x: to_half(x))

    def backward(ref, g):
        ref[...] += g
        return None, g

    stash.defvjp(lambda ref, x: (to_half(x), ref), backward)

    def loss(x, ref):
        return 2 * stash(ref, x).sum()

    for step in (jax.grad(saturating(loss)), saturating(jax.grad(loss)), audit(jax.grad(loss))):
        ref = jax.new_ref(jnp.zeros(2))
        step(BIG, ref)
        assert ref[...].tolist() == [2, 2]


def test_audit_changes_a_ref_once():
    closed_over, given = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.zeros(2))

    def function(x, ref):
        closed_over[...] += 1
        ref[...] += to_half(x)
        return ref[...]

    origin = audit(function)(BIG, given)[1].first_nonfinite
    assert (closed_over[...], given[0], origin.operation) == (1, 1, "convert_element_type")


@pytest.mark.parametrize(
    "wrap", [saturating, lambda f: simulate(f, ROUNDED_WEIGHTS), autocast], ids=["h", "s", "a"]
)
def test_a_remat_s_policy_is_kept(wrap):
    def layer(w, x):
        return jnp.sinh(checkpoint_name(jnp.tanh(to_half(x @ w))[:3], "kept")).sum()

    def kept_shapes(policy):
        function = wrap(jax.checkpoint(layer, policy=policy))
        pullback = jax.eval_shape(lambda w, x: jax.vjp(function, w, x)[1], WIDE, WIDE)
        return {x.shape for x in jax.tree.leaves(pullback)}

    assert (3, 8) in kept_shapes(jax.checkpoint_policies.save_only_these_names("kept"))
    assert (3, 8) not in kept_shapes(None)


def test_a_gradient_s_recomputation_stays_apart():
    gradient = harden(jax.grad(jax.checkpoint(lambda x: jnp.sin(to_half(x)).sum())))
    assert "optimization_barrier" in jax.jit(gradient).lower(BIG).as_text()


def test_a_large_closed_over_weight_is_kept_from_the_constant_folder():
    w, x = jnp.full((512, 256), 0.5), jnp.ones((1, 512))
    function = jax.jit(autocast(lambda x: x @ w, "float16"))
    assert "optimization_barrier" in str(function.trace(x).jaxpr)
    assert (function(x) == 256).all()


def test_64_bit_types_that_the_function_turns_on():
    def function(x):
        with jax.enable_x64(True):
            return (x.astype("float64") * 1e200).astype("float32")

    assert saturating(function)(BIG)[0] == np.finfo("float32").max
    assert audit(function)(BIG)[1][0].stats.overflow == 2


@pytest.fixture
def explicit():
    with jax.set_mesh(cpu_mesh("Explicit")):
        yield jax.device_put(W, jax.P()), jax.device_put(normal(8, 4, seed=1), jax.P("a"))


@pytest.mark.sweep
def test_reduced_weights(explicit):
    def loss(w, x):
        w = jax.sharding.reshard(w, jax.P(reduced={"a"})).astype("bfloat16")
        return jnp.square(x.astype("bfloat16") @ w).astype("float32").sum()

    want = jax.jit(jax.grad(loss))(*explicit)
    gradient, report = audit(jax.grad(loss))(*explicit)
    assert {entry.stats.size for entry in report} >= {16, 32}
    for got in (gradient, harden(jax.grad(loss))(*explicit), jax.grad(harden(loss))(*explicit)):
        np.testing.assert_allclose(got, want, 2e-2)
        assert got.sharding == want.sharding
    assert audit(jax.grad(loss))(explicit[0] * 1e38, explicit[1])[1].first_nonfinite is not None


def test_a_cast_of_an_unreduced_sum_gets_a_warning(explicit):
    def function(_, x):
        terms = jnp.einsum("bi,bj->ij", x, x, out_sharding=jax.P(unreduced={"a"}))
        return jax.sharding.reshard(terms.astype("bfloat16"), jax.P())

    for wrap in (harden, audit):
        with pytest.warns(match="each device's term of an unreduced sum"):
            wrap(function)(*explicit)


def test_an_unreduced_result_is_audited(explicit):
    def function(_, x):
        return jnp.einsum("bi,bj->ij", x, x, out_sharding=jax.P(unreduced={"a"}))

    w, x = explicit
    assert audit(function)(w, x)[1].first_nonfinite is None
    assert audit(function)(w, x * 1e30)[1].first_nonfinite is not None


@pytest.mark.sweep
def test_scaled_casts_and_auto_axes_on_an_explicit_mesh(explicit):
    @functools.partial(jax.sharding.auto_axes, out_sharding=jax.P("a"))
    def inner(w, x):
        return lax.fori_loop(0, 2, lambda _, x: to_half(x @ w), x)

    def function(w, x):
        return (jaxcast.fake_quantize(inner(w, x), "nvfp4") @ w).sum()

    result, report = audit(function)(*explicit)
    assert result == jax.jit(function)(*explicit)
    assert sorted(entry.stats.size for entry in report) == [8, 32, 64]  # The first are the scales.
    assert audit(function)(explicit[0] * 1e5, explicit[1])[1].first_nonfinite.source.startswith(
        __file__
    )
    assert len(jaxcast.audit_products(function, "mxfp8")(*explicit)[1]) == 2

    recipe = jaxcast.Recipe(None, None, "float8_e5m2", stochastic_gradients=True)
    got, want = (jax.grad(f)(*explicit) for f in (simulate(function, recipe, key=KEY), function))
    assert 0 < np.linalg.norm(got - want) < 0.3 * np.linalg.norm(want)


def test_shards_that_loop_and_branch_apart():
    def local(x):
        x = lax.while_loop(lambda x: x[0] < 1e2, lambda x: to_half(x * 20.0), x)
        return lax.psum(lax.cond(x[0] > 1e3, lambda: to_half(x * 1e3), lambda: x), "a")

    mapped = jax.shard_map(local, mesh=cpu_mesh(), in_specs=jax.P("a"), out_specs=jax.P())
    x = jnp.float32([1, 90])
    result, report = audit(mapped)(x)
    assert_same(result, jax.jit(mapped)(x))
    assert [entry.stats.overflow for entry in report] == [2]  # Each replica counts.
    assert report.first_nonfinite.source == report[0].source
    assert saturating(mapped)(x) == 65504 + 400


def test_all_that_jaxcast_traces_is_marked_as_its_own():
    optax = pytest.importorskip("optax")
    optimizer = jaxcast.optim.low_precision(optax.identity(), key=KEY, state="bfloat16")
    numbers = ((1,), (0,)), ((), ())

    def calls(x, key):
        q, half = jaxcast.quantize(x, "nvfp4"), jaxcast.astype(x, "bfloat16")
        return [
            jaxcast.astype(x, "bfloat16", rounding="stochastic", key=key, backend="inline"),
            jaxcast.round_to(x, "int4", grad="clip"),
            jaxcast.fake_quantize(x, "mxfp4"),
            jaxcast.round_gradient(x, "float16"),
            jaxcast.dequantize(q),
            jaxcast.dot_general(x, q, numbers),
            jaxcast.dot_general(x, x, numbers, recipe="nvfp4", key=key),
            jaxcast.tree.add(half, x, rounding="stochastic", key=key),
            optimizer.update(x, optimizer.init(half), half)[0],
        ], (jaxcast.stats(x, "int8"), jaxcast.random_bits(key, np.arange(3)))

    def there_and_back(x, key):
        results, pullback, counts = jax.vjp(lambda x: calls(x, key), x, has_aux=True)
        return pullback(results), counts

    nodes = Body(jax.make_jaxpr(there_and_back)(W, KEY)).walk()
    strays = [it for it in nodes if not it.is_own and (plain_cast(it.eqn) or it.name in PRODUCTS)]
    assert [node.eqn for node in strays] == []
