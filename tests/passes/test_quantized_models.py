"""Unedited models of each library are quantized, run, saved and loaded, with no axis or mask."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calibration_cases import assert_same_bits, assert_stays_narrow, change, correlated, normal
from jax import lax

import jaxcast
from jaxcast import checkpoint

pytestmark = pytest.mark.sweep


def check(fn, params, batches, format, quantized, path):
    """`quantized` has a part of the path of each leaf that should be. It gives the result."""
    before = jax.device_get(jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array)))
    small, report = jaxcast.quantize_weights(fn, params, batches[1:], format)
    assert_same_bits(before, jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array)))
    picked = [entry for entry in report if entry.format]
    assert len(picked) == len(quantized) and max(entry.bits for entry in picked) < 5
    assert all(any(part in entry.weight for entry in picked) for part in quantized)

    assert_stays_narrow(fn, small, batches[0])
    checkpoint.save(path / "model.safetensors", small)
    loaded = checkpoint.load(path / "model.safetensors", like=params)
    nearest, _ = jaxcast.quantize_weights(fn, params, batches, format, calibrate=False)
    run = jaxcast.dequantizing(fn)
    exact, ours, theirs = (
        eqx.filter_jit(fn)(params, batches[0]),
        run(loaded, batches[0]),
        run(nearest, batches[0]),
    )
    np.testing.assert_array_equal(ours, run(small, batches[0]))
    assert change(ours, exact) < 0.8 * change(theirs, exact)
    return small, report


def filled(shapes):
    """Quicker than an initializer."""
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten([normal(*it.shape, seed=i) / 6 for i, it in enumerate(leaves)])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x)), None


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(32, (2, 2), 2, name="patches")(images).reshape(len(images), -1, 32)
        token = self.param("token", nn.initializers.zeros, (1, 1, 32))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        layers = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return layers()(x, None)[0]


def test_a_vision_transformer_in_linen(tmp_path):
    model, batches = VisionTransformer(), [correlated(16, 8, 8, 16, seed=i) for i in range(3)]
    params = filled(jax.eval_shape(model.init, jax.random.key(0), batches[0]))
    parts = ["patches", "query", "key", "value", "out"]
    _, report = check(model.apply, params, batches, "nvfp4", parts, tmp_path)
    assert {np.shape(entry.error) for entry in report if entry.format} == {(), (2,)}


def test_a_resnet_in_nnx(nnx, tmp_path):
    class ResNet(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = (nnx.Conv(32, 32, (3, 3), rngs=rngs) for _ in range(2))
            self.norm, self.again = nnx.BatchNorm(32, rngs=rngs), self.first

        def __call__(self, x):
            x += self.second(nnx.relu(self.norm(self.first(x))))
            return x + self.again(x)

    model, batches = ResNet(nnx.Rngs(0)), [correlated(8, 8, 8, 32, seed=i) for i in range(3)]
    jaxcast.quantize_weights(ResNet.__call__, model, batches, "int4", calibrate=False)
    model.eval()
    small, _ = check(ResNet.__call__, model, batches, "int4", ["again", "second"], tmp_path)
    assert small.again is small.first and small.norm is not model.norm

    model.train()  # Now each call would update the norm's running mean.
    jaxcast.quantize_weights(ResNet.__call__, model, batches, "int4")
    assert not model.norm.mean[...].any()


class TiedModel(eqx.Module):
    table: eqx.nn.Embedding
    mlp: eqx.nn.MLP

    def __call__(self, token):
        return self.table.weight @ self.mlp(self.table(token))


def test_a_tied_table_in_equinox(tmp_path):
    table = eqx.nn.Embedding(weight=jnp.asarray(correlated(256, 32)))
    model = TiedModel(table, eqx.nn.MLP(32, 32, 32, 1, key=jax.random.key(0)))
    batches = list(np.random.default_rng(0).integers(256, size=(3, 256)))
    parts = ["table", "layers[0]", "layers[1]"]
    check(lambda model, tokens: jax.vmap(model)(tokens), model, batches, "int4", parts, tmp_path)


def experts(params, x):
    def layer(x, w):
        shares, chosen = lax.top_k(jax.nn.softmax(x @ w["router"] + w["bias"]), 2)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=4)
        hidden = jax.nn.relu(lax.ragged_dot(x[order // 2], w["up"], sizes))
        y = lax.ragged_dot(hidden, w["down"], sizes)[jnp.argsort(order)].reshape(-1, 2, 32)
        return x + (y * shares[..., None]).sum(1), None

    return lax.scan(layer, x, params)[0]


def test_experts_in_plain_jax(tmp_path):
    params = {name: normal(2, 4, 32, 32, seed=i) / 8 for i, name in enumerate(["up", "down"])}
    params |= {"router": normal(2, 32, 4) / 99, "bias": np.float32([[0, 0, 0, -99]] * 2)}
    batches = [correlated(256, 32, seed=i) for i in range(3)]
    small, report = check(experts, params, batches, "nvfp4", ["up", "down"], tmp_path)
    assert small["up"].tensor_scale.shape == (2, 4)
    assert report[0].note == "2 of its 8 matrices saw no input but zeros"
    unused = params["up"][0, 3]
    nearest = jaxcast.fake_quantize(unused, "nvfp4", axis=0)
    assert change(jaxcast.dequantize(small["up"][0, 3]), unused) <= change(nearest, unused)
