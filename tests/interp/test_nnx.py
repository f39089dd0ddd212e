"""What a function changes in NNX objects comes back, as under `nnx.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import normal
from pass_cases import INNER_PASSES, each_pass

import jaxcast

X = jnp.asarray(normal(16, 8)) + 3


@pytest.fixture
def network(nnx):
    class Network(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.hidden, self.head = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 2, rngs=rngs)
            self.norm = nnx.BatchNorm(16, momentum=0.8, rngs=rngs)
            self.dropout = nnx.Dropout(0.2, rngs=rngs)

        def __call__(self, x):
            return self.head(self.dropout(jax.nn.relu(self.norm(self.hidden(x)))))

    return Network


@each_pass
def test_a_model_s_own_state_comes_back(network, wrap):
    model, plain = network(), network()
    wrapped = wrap(model)
    for _ in range(2):
        np.testing.assert_allclose(wrapped(X), plain(X), atol=0.1)
    np.testing.assert_allclose(model.norm.mean[...], plain.norm.mean[...], atol=0.02)
    assert model.dropout.rngs.count[...] == 2
    model.eval(), plain.eval()
    np.testing.assert_allclose(wrapped(X), plain(X), atol=0.1)
    assert model.dropout.rngs.count[...] == 2


@pytest.mark.parametrize("name", INNER_PASSES)
def test_training(nnx, network, name):
    labels = np.arange(256) % 2
    x = normal(256, 8) + 10 + 1.5 * labels[:, None].astype("float32")

    def loss(model, x):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(INNER_PASSES[name](loss))(model, x))

    model = network()
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
    for _ in range(60):
        step(model, optimizer)
    model.eval()
    # The best rule gets 98%. Without its running mean, the model gets half.
    assert (jax.jit(model)(x).argmax(1) == labels).mean() > 0.96


@pytest.mark.sweep
def test_a_whole_step_under_audit_runs_once(nnx, network):
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))
        return model, jnp.float16(x.sum() * 1e9)

    model = network()
    optimizer, before = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param), model.head.bias[...]
    (returned, _), report = jaxcast.audit(step)(model, optimizer, X)
    assert returned is model and report.first_nonfinite is not None
    assert optimizer.step[...] == 1
    np.testing.assert_allclose(model.head.bias[...], before - len(X))


def test_shared_variables_stay_shared(nnx):
    def count(first, second):
        first["it"][...] += 1
        second[...] += 1

    variable = nnx.Variable(jnp.zeros(()))
    jaxcast.harden(count)({"it": variable}, variable)
    assert variable[...] == 2


def test_new_variables_and_settings_come_back(nnx, network):
    def function(model, x):
        model.eval()
        model.seen = nnx.Intermediate(x.sum())

    for model in (network(), network()):
        jaxcast.harden(function)(model, jnp.ones(3))
        assert model.dropout.deterministic is True and model.seen[...] == 3
        assert nnx.state(model, nnx.Intermediate)["seen"][...] == 3


def test_a_setting_that_changes_in_place_is_seen(nnx):
    class Config:
        gain = 2

    class Scale(nnx.Module):
        def __init__(self):
            self.config, self.shifts = Config(), [0]

        def __call__(self, x):
            return x * self.config.gain + self.shifts[0]

    wrapped = jaxcast.harden(model := Scale())
    assert wrapped(jnp.ones(())) == 2
    model.config.gain, model.shifts[0] = 3, 10
    assert wrapped(jnp.ones(())) == 13


def test_a_change_that_cannot_come_back_is_an_error(nnx, network):
    with pytest.raises(ValueError, match=r"adds or removes head"):
        jaxcast.harden(lambda model: delattr(model, "head"))(network())
    # As without the pass, a closed-over model cannot be changed under `jit`.
    with pytest.raises(Exception, match="trace level"):
        jax.jit(jaxcast.harden(network()))(X)


def test_an_unchanged_model_may_be_closed_over(network):
    model = network()
    model.eval()
    np.testing.assert_allclose(jax.jit(jaxcast.harden(model))(X), model(X), 1e-5)
