"""One table of awkward calls, under every pass, against the plain function.

Each case takes a wrapper, and gives back what it saw.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pass_cases import INNER_PASSES, each_call, each_inner_pass, each_pass

import jaxcast

eqx = pytest.importorskip("equinox")

# Small integers, so that no pass rounds a product of them.
W = np.float32(np.arange(64).reshape(8, 8) % 3 - 1)
X = np.float32(np.arange(16).reshape(2, 8) % 5 - 2)


class Config:
    gain = 2.0


@dataclasses.dataclass(unsafe_hash=True)
class HashedConfig:
    gain: float = 2.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: jax.Array
    config: object = dataclasses.field(metadata={"static": True})

    def __call__(self, x):
        return x @ self.w * self.config.gain

    def twice(self, x):
        return 2 * self(x)


def python_values(wrap):
    def function(w, x, train, gain, name, sizes=()):
        y = x @ w * (2 if train is True else 3)
        return y * gain if isinstance(gain, float) else y[:, : sizes[0]], name, train

    wrapped = wrap(function)
    return [wrapped(W, X, True, 0.5, "a"), wrapped(W, X, 1, 2, None, sizes=[3])]


def a_changed_model(wrap):
    model, seen = Layer(W, Config()), []
    calls = wrap(model), wrap(model.twice), wrap(functools.partial(Layer.twice, model))
    seen += [call(X) for call in calls]
    model.config.gain = 3.0
    seen += [call(X) for call in calls]
    model.w = 2 * W
    return [*seen, calls[0](X)]


def a_changed_argument(wrap):
    wrapped, model = wrap(lambda model, x: model(x)), Layer(W, HashedConfig(-1))
    first = wrapped(model, X)
    model.config.gain = -2  # which has the hash of -1
    return first, wrapped(model, X)


def a_returned_model(wrap):
    model = eqx.nn.Sequential([linear(), eqx.nn.Dropout(0.25, inference=True)])
    same, y = wrap(lambda model, x: (model, model(x)))(model, X[0])
    return same, same.layers[1].p == 0.25, same.layers[1].inference is True, y


def linear():
    layer = eqx.nn.Linear(8, 8, use_bias=False, key=jax.random.key(0))
    return eqx.tree_at(lambda it: it.weight, layer, jnp.asarray(W))


def an_equinox_check(wrap):
    return wrap(lambda w, x: eqx.error_if(x, x.sum() > 99, "too large") @ w)(W, X)


def vmap_outside(wrap):
    return jax.vmap(wrap(linear()))(X), jax.vmap(wrap(linear().__call__))(X)


def equinox_training(wrap):
    def loss(model, x):
        return jax.vmap(model)(x).sum()

    return eqx.filter_jit(eqx.filter_grad(wrap(loss)))(linear(), X)


def closed_over_tracers(wrap):
    def outer(gain):
        return wrap(lambda w, x: (x @ w).sum() * gain)(W, X)

    with jax.checking_leaks():
        return [jax.jit(jax.grad(outer))(1.0), jax.vmap(outer)(jnp.arange(2.0))]


def assert_as_plain(case, wrap):
    (got, structure), (want, plain) = (jax.tree.flatten(case(it)) for it in (wrap, lambda fn: fn))
    assert structure == plain
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs)
        assert eqx.is_array(theirs) or type(ours) is type(theirs)


@each_call
@pytest.mark.parametrize(
    "case", [python_values, a_changed_model, a_changed_argument, a_returned_model, an_equinox_check]
)
def test_calls(case, wrap):
    assert_as_plain(case, wrap)


@each_inner_pass
@pytest.mark.parametrize("case", [vmap_outside, equinox_training, closed_over_tracers])
@pytest.mark.sweep
def test_transformed_calls(case, wrap):
    assert_as_plain(case, wrap)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(INNER_PASSES, 2)))
def test_a_pass_around_another_sees_the_model_as_it_is(outer, inner):
    model = Layer(W, HashedConfig())
    wrapped = INNER_PASSES[outer](INNER_PASSES[inner](model))
    np.testing.assert_array_equal(wrapped(X), model(X))
    model.w = -W
    np.testing.assert_array_equal(wrapped(X), model(X))


def test_a_model_s_weights_are_not_compiled_in():
    model = eqx.nn.MLP(8, 8, 8, 1, functools.partial(jax.nn.gelu), key=jax.random.key(0))
    traces = []
    wrapped = jaxcast.simulate(model, "int8", where=lambda site: traces.append(site.weight) or True)
    for _ in range(2):
        wrapped(X[0])
    assert traces == [".layers[0].weight", ".layers[1].weight"]


def test_the_weight_of_a_model_is_its_own():
    (entry,) = jaxcast.audit_products(linear(), "int8")(100 * X[0])[1]
    assert (entry.weight, entry.amax) == (".weight", 200)


@pytest.mark.parametrize(
    ("bind", "argument", "path"),
    [
        (lambda f: functools.partial(f, {"w": W}), X, "['w']"),
        (lambda f: functools.partial(f, x=X), {"w": W}, "['w']"),
        (lambda f: functools.partial(lambda x, params: f(params, x), params={"w": W}), X, "['w']"),
        (lambda f: functools.partial(lambda _, p, x: f(p, x), "name", x=X), {"w": W}, "['w']"),
    ],
)
def test_the_weights_of_a_partial(bind, argument, path):
    function = bind(lambda params, x: x @ params["w"])
    assert [it.weight for it in jaxcast.audit_products(function, "int8")(argument)[1]] == [path]


def adapted(lora, base, x):
    return x @ base + x @ lora


def test_a_matrix_from_another_argument_gets_a_warning():
    with pytest.warns(match=r"args\[1\].*argnums"):
        jax.eval_shape(jaxcast.simulate(adapted, "int8"), W, W, X)
    with pytest.warns(match="closure"):
        jax.eval_shape(jaxcast.simulate(lambda w, x: jnp.tanh(x @ w) @ W.T, "int8"), W, X)


def test_argnums_names_the_weights():
    report = jaxcast.audit_products(adapted, "int8", argnums=(0, 1))(W, W, X)[1]
    assert sorted(entry.weight for entry in report) == ["[0]", "[1]"]
    rounding = jaxcast.Recipe(None, "int4", None)
    y = jaxcast.simulate(lambda x, w: x @ w, rounding, argnums=1)(X + 0.25, W + 0.25)
    np.testing.assert_array_equal(y, (X + 0.25) @ W)


def test_bad_argnums():
    with pytest.raises(TypeError, match=r"argnums=\(0, 1\)"):
        jaxcast.simulate(adapted, "int8", argnums="base")
    with pytest.raises(ValueError, match="the call has 2 positional arguments"):
        jaxcast.simulate(adapted, "int8", argnums=2)(W, W, x=X)


@each_pass
def test_a_composite_keeps_its_marker(wrap, monkeypatch):
    marked = jax.lax.composite(lambda x, w, gain: (x @ w * gain).astype("float16"), "my.layer")
    programs, jit = [], jax.jit

    def recording(function, **options):
        def call(*args):
            programs.append(jit(function, **options).lower(*args).as_text())
            return jit(function, **options)(*args)

        return call if function.__name__ == "jaxcast_pass" else jit(function, **options)

    monkeypatch.setattr(jax, "jit", recording)
    np.testing.assert_array_equal(wrap(lambda w, x: marked(x, w, gain=2))(W, X), 2 * X @ W)
    assert 'stablehlo.composite "my.layer"' in programs[0] and "gain = 2" in programs[0]


def test_a_pass_reaches_inside_a_composite():
    marked = jax.lax.composite(lambda x: x.astype("float16"), "my.cast")
    assert jaxcast.harden(marked, overflow="saturate")(jnp.float32(1e9)) == 65504
    assert jaxcast.audit(marked)(jnp.float32(1e9))[1][0].stats.overflow == 1
