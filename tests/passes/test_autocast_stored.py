"""`autocast` on models whose weights are stored in 16 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autocast_cases import PARAMS, X, assert_close, operand_dtypes
from helpers import normal
from jax import lax

import jaxcast
from jaxcast import autocast

W = PARAMS["layers"][0].astype("bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_gradients_are_summed_in_float32_and_rounded_once(stored, dtype):
    """Summed in 16 bits, ones would stop at 256 or 2048."""

    def loss(params, tokens):
        return (params["table"][tokens] @ params["w"]).sum()

    params = {"table": np.ones((2, 8), stored), "w": np.eye(8, dtype=stored)}
    value, gradient = jax.value_and_grad(autocast(loss, dtype))(params, np.zeros(4096, np.int32))
    assert (value.dtype, gradient["table"].dtype, gradient["w"].dtype) == ("float32", *[stored] * 2)
    assert gradient["table"].tolist() == [[4096] * 8, [0] * 8]


def test_the_result_is_that_of_the_widened_model():
    """A convolution refuses operands of two dtypes, so the images must be widened too."""

    def model(w, images):
        return jax.nn.standardize(lax.conv(images, w[..., None], (1,), "SAME"))[0].T @ w

    images = normal(1, 16, 4).astype("bfloat16")
    want = autocast(model)(W.astype("float32"), images.astype("float32"))
    assert_close(autocast(model)(W, images), want, 0)


def write(w, cache, x):
    cache = lax.dynamic_update_slice(cache, x @ w, (0, 0))
    return cache, x @ cache.T


def write_each_layer(w, cache, x):
    return lax.map(lambda cache: write(w, cache, x), cache)


@pytest.mark.parametrize(("step", "shape"), [(write, (12, 16)), (write_each_layer, (2, 12, 16))])
@pytest.mark.sweep
def test_a_cache_comes_back_in_its_own_dtype(step, shape):
    rows = X.astype("bfloat16")[None]
    function = lambda cache, x: autocast(step)(W, cache, x)  # noqa: E731
    cache, scores = lax.scan(function, jnp.zeros(shape, "bfloat16"), rows)
    assert (cache.dtype, scores.dtype) == ("bfloat16", "float32")
    keys = rows[0].astype(float) @ W.astype(float)
    assert_close(cache.reshape(-1, 16)[:8].astype(float), keys, 2**-8)


def test_a_float32_model_sees_its_arguments_as_they_are():
    seen = []
    function = autocast(lambda w, cache: seen.append(cache.dtype) or X @ w)
    jax.eval_shape(function, PARAMS["layers"][0], W)
    assert seen == ["bfloat16"]


def test_a_cast_in_the_model_is_kept():
    def model(w, x):
        return (x.astype("float16") @ w.astype("float16")).astype("float32") @ w

    assert operand_dtypes(autocast(model), W, X) == ["float16", "bfloat16"]
    with pytest.raises(TypeError) as caught:
        autocast(lambda w, x: lax.mul(x.astype("bfloat16"), w))(W, W)
    assert "change that to float32" in caught.value.__notes__[0]


@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.sweep
def test_beside_quantized_weights(is_outside):
    def model(params, x):
        return jnp.tanh(x @ params["dense"]) @ params["narrow"]

    params = {"dense": W, "narrow": jaxcast.quantize(W, "nvfp4", axis=0)}
    passes = (autocast, jaxcast.dequantizing)
    outer, inner = passes if is_outside else passes[::-1]
    want = autocast(model)(jaxcast.tree.dequantize(params), X)
    assert_close(outer(inner(model))(params, X), want, 2**-7)


def test_nnx_state_keeps_its_dtype(nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.mean = nnx.Param(jnp.asarray(W)), nnx.BatchStat(jnp.zeros(16, "bfloat16"))

        def __call__(self, x):
            self.mean[...] += x.mean(0)
            return x @ self.w[...]

    model = Model()
    assert autocast(model)(X).dtype == "float32" and model.w.dtype == "bfloat16"
    assert_close(model.mean[...], X.mean(0).astype("bfloat16"), 0)
