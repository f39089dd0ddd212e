"""`save` takes any pytree, and `load(like=...)` gives it back."""

import datetime
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import CT, W, assert_identical, weight
from helpers import assert_same

import jaxcast
from jaxcast.checkpoint import load, quantization_config, save

X = np.ones(64, "float32")


def quantized(model, axis):
    def narrow(x):
        return jaxcast.quantize(x, "mxfp4", axis=axis) if getattr(x, "ndim", 0) == 2 else x

    return jax.tree.map(narrow, model)


def test_names_are_key_paths(path):
    tree = {"layers": [{"kernel": weight("nvfp4")}, (W, None)], "by_number": {3: W[0]}}
    save(path, tree)
    assert list(load(path)) == ["layers.0.kernel", "layers.1.0", "by_number.3"]
    dense = {"layers": [{"kernel": W}, (W, None)], "by_number": {3: W[0]}}
    for like in (tree, dense, jax.eval_shape(lambda: dense), jax.eval_shape(lambda: tree)):
        assert_identical(load(path, like=like), tree)
    save(path, types.MappingProxyType({"w": W}))
    assert_identical(load(path), {"w": W})
    save(path, W)
    assert_identical(load(path, like=W), W)


@pytest.mark.parametrize("layout", ["jaxcast", CT])
def test_python_scalars_come_back_as_they_were(path, layout):
    scalars = [True, False, 2**70, 1.0, -0.0, float("nan"), 0.1, 1 - 2j, "ünï", ""]
    save(path, {"s": scalars, "f": jax.nn.relu, "t": jnp.bfloat16, "w": W}, layout=layout)
    like = {"s": [0] * len(scalars), "f": jax.nn.gelu, "t": jnp.float32, "w": W, "new": 5}
    loaded = load(path, like=like, sharding=lambda name, shape: jax.devices()[0])
    assert repr(loaded["s"]) == repr(scalars)
    assert (loaded["f"], loaded["t"], loaded["new"]) == (jax.nn.gelu, jnp.float32, 5)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_prng_keys(path, impl):
    keys = jax.random.split(jax.random.key(3, impl=impl))
    save(path, {"keys": keys})
    for sharding in (None, lambda name, shape: jax.devices()[-1]):
        loaded = load(path, like=jax.eval_shape(lambda: {"keys": keys}), sharding=sharding)["keys"]
        assert loaded.dtype == keys.dtype
        assert_same(jax.random.key_data(loaded), jax.random.key_data(keys))
    with pytest.raises(ValueError, match="cannot hold 'keys'"):
        save(path, {"keys": keys}, layout=CT)


def test_every_mismatch_is_listed(path):
    save(path, {"a": W, "b": weight("mxfp4"), "c": W})
    with pytest.raises(ValueError, match=r"in like: 'd'\n.*in the checkpoint: 'b'; 'c'"):
        load(path, like={"a": W, "d": W})
    with pytest.raises(ValueError, match=r"'b' is \(6, 64\), and \(64, 6\) in like; 'c' is"):
        load(path, like={"a": W, "b": W.T, "c": 0})
    with pytest.raises(ValueError, match="'9'; and 20 more"):
        load(path, like=[W] * 30)


def test_no_data_is_left_out_in_silence(path):
    with pytest.raises(TypeError, match="'m' is a SimpleNamespace, which holds arrays"):
        save(path, {"m": types.SimpleNamespace(layers=[W])})
    for leaf in (W, weight("mxfp4")):
        with pytest.raises(TypeError, match="'w' is a ShapeDtypeStruct"):
            save(path, {"w": jax.eval_shape(lambda x: x, leaf)})
    with pytest.raises(TypeError, match="tensors is a function"):
        save(path, quantized)
    with pytest.warns(UserWarning, match="'day' is a date, which is not saved"):
        save(path, {"day": datetime.date(2000, 1, 1)})


@pytest.mark.filterwarnings("ignore:.*vLLM")
@pytest.mark.parametrize("layout", ["jaxcast", CT])
def test_an_equinox_model(path, layout):
    eqx = pytest.importorskip("equinox")

    def make(seed):
        mlp = eqx.nn.MLP(64, 4, 32, 1, key=jax.random.key(seed))
        return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5)])

    model = eqx.nn.inference_mode(quantized(make(0), -1))
    save(path, model, layout=layout)
    loaded = load(path, like=eqx.filter_eval_shape(make, 1))
    assert loaded.layers[1].inference is True
    assert_same(*(jaxcast.tree.dequantize(m, "float32").layers[0](X) for m in (loaded, model)))
    assert "layers.0.layers.1" in quantization_config(model)["config_groups"]["group_0"]["targets"]


def test_an_nnx_model_with_its_random_state(path, nnx):
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model = quantized(make(0), 0)
    save(path, model)
    loaded = load(path, like=nnx.eval_shape(lambda: make(1)))
    assert_same(*(jaxcast.tree.dequantize(m)(X) for m in (loaded, model)))
    save(path, nnx.state(make(0)))
    other = make(1)
    nnx.update(other, load(path, like=nnx.state(other)))
    assert isinstance(other.layers[1].rngs.count[...], jax.Array)
    assert_same(other(X), make(0)(X))


def test_a_training_state_of_linen(path):
    linen, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")
    from flax.training.train_state import TrainState

    model = linen.Dense(4)
    params = model.init(jax.random.key(0), X)
    fresh = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))
    state = jax.jit(lambda state: state.apply_gradients(grads=state.params))(fresh)
    save(path, state)
    assert_identical(load(path, like=fresh), state)
