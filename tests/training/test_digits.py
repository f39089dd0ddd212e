"""A 64-64-10 network on scikit-learn's digits learns through jaxcast's casts."""

import jax
import jax.numpy as jnp
import optax
import pytest

from jaxcast import fake_quantize, round_to, tree

pytestmark = [pytest.mark.sweep, pytest.mark.once]


@pytest.fixture(scope="module")
def train():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = jnp.asarray(digits.data / 16, "float32"), jnp.asarray(digits.target)

    def final_loss(
        rate, steps, dtype="float32", add=lambda p, u, key: tree.add(p, u), use=lambda w: w
    ):
        def loss(params, rows):
            (w1, b1), (w2, b2) = params
            logits = jax.nn.relu(images[rows] @ use(w1) + b1) @ use(w2) + b2
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

        def step(carry, key):
            params, state = carry
            batch_key, rounding_key = jax.random.split(key)
            rows = jax.random.randint(batch_key, (64,), 0, len(labels))
            grads = jax.grad(loss)(tree.astype(params, "float32"), rows)
            updates, state = optimizer.update(grads, state)
            return (add(params, updates, rounding_key), state), None

        keys = jax.random.split(jax.random.key(0), steps + 2)
        params = [
            (jax.random.normal(keys[i], (64, n)) / 8, jnp.zeros(n)) for i, n in enumerate((64, 10))
        ]
        optimizer = optax.adam(rate)
        start = tree.astype(params, dtype), optimizer.init(params)
        (params, _), _ = jax.lax.scan(step, start, keys[2:])
        return float(loss(tree.astype(params, "float32"), slice(None)))

    return final_loss


def test_bfloat16_weights_learn_only_with_stochastic_rounding(train):
    full = train(1e-4, 4000)
    nearest = train(1e-4, 4000, "bfloat16")
    stochastic = train(
        1e-4, 4000, "bfloat16", lambda p, u, key: tree.add(p, u, rounding="stochastic", key=key)
    )
    assert full < 0.25
    assert nearest > 5 * full
    assert stochastic == pytest.approx(full, rel=0.1)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "mxfp8_e4m3", "mxfp4", "nvfp4"])
def test_training_through_quantized_weights(train, format):
    def use(w):
        return round_to(w, format) if "float" in format else fake_quantize(w, format, axis=0)

    assert train(3e-3, 600, use=use) < 0.08
