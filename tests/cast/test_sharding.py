"""Sharded casts, over four CPU devices and over two processes."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import assert_same, collectives, compiled, cpu_mesh, key_bits, normal
from jax import NamedSharding, P

from jaxcast import (
    ScaledFormat,
    astype,
    dequantize,
    fake_quantize,
    quantize,
    reference,
    round_to,
    stats,
)

pytestmark = pytest.mark.sweep

SR = {"rounding": "stochastic"}
SPECS = [P("a", "b"), P(None, ("a", "b")), P("b")]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("target", ["bfloat16", "int4"])
def test_no_communication(axis_type, spec, target, backend):
    mesh, host, key = cpu_mesh(axis_type), normal(6, 12, scale=3), np.uint32([1, 2])
    x, bits = jax.device_put((host, key_bits(key, host.shape)), NamedSharding(mesh, spec))
    noisy = reference.astype(host, target, random_bits=bits, **SR)
    for options, want in [
        ({}, reference.astype(host, target)),
        ({**SR, "key": key}, noisy),
        ({**SR, "random_bits": bits}, noisy),
    ]:
        arrays = {name: value for name, value in options.items() if name != "rounding"}

        def cast(x, arrays, rounding=options.get("rounding")):  # noqa: B008
            return astype(x, target, rounding=rounding, backend=backend, **arrays)

        executable = compiled(cast, x, arrays)
        assert not collectives(executable)
        with jax.set_mesh(mesh):
            in_context = cast(x, arrays)
        for got in (executable(x, arrays), cast(x, arrays), in_context):
            assert got.sharding.is_equivalent_to(x.sharding, 2)
            assert_same(got, want)


def test_explicit_sharding_under_vmap_and_grad(backend):
    mesh, host = cpu_mesh("Explicit"), normal(4, 8)
    with jax.set_mesh(mesh):
        x = jax.device_put(host, P("a", "b"))
        keys = jax.device_put(np.arange(8, dtype=np.uint32).reshape(4, 2), P("a"))
        cast = lambda x, key: astype(x, "bfloat16", key=key, backend=backend, **SR)  # noqa: E731
        got = jax.jit(jax.vmap(cast))(x, keys)
        shared = jax.jit(jax.vmap(cast, (0, None)))(x, np.uint32([0, 1]))
        gradient = jax.jit(jax.grad(lambda x: astype(jax.vmap(cast)(x, keys), float).sum()))(x)
    bits = np.stack([key_bits(key, (8,)) for key in np.asarray(keys)])
    assert_same(got, reference.astype(host, "bfloat16", random_bits=bits, **SR))
    assert_same(shared, reference.astype(host, "bfloat16", random_bits=bits[0], **SR))
    assert_same(gradient, np.ones_like(host))
    assert jax.typeof(got).sharding.spec == jax.typeof(gradient).sharding.spec == P("a", "b")


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(("x_varies", "key_varies"), [(True, False), (True, True), (False, True)])
def test_shard_map_uses_local_indices(x_varies, key_varies, wrap, backend):
    host, keys = normal(2, 9), np.uint32([1, 2, 3, 4])
    specs = P("a") if x_varies else P(), P("a") if key_varies else P()
    cast = lambda x, key: astype(x, "bfloat16", key=key, backend=backend, **SR)  # noqa: E731
    mapped = jax.shard_map(cast, mesh=cpu_mesh(), in_specs=specs, out_specs=P("a"))
    got = wrap(mapped)(host if x_varies else host[:1], keys if key_varies else keys[:2])
    for i in range(2):
        bits = key_bits(keys.reshape(2, 2)[i * key_varies], (9,))
        assert_same(
            got[i], reference.astype(host[i * x_varies], "bfloat16", random_bits=bits, **SR)
        )


def test_gradient_through_shard_map(backend):
    def local(x, key):
        return astype(astype(x, "bfloat16", key=key, backend=backend, **SR), float)

    mapped = jax.shard_map(local, mesh=cpu_mesh(), in_specs=(P(), P("a")), out_specs=P("a"))
    gradient = jax.jit(jax.grad(lambda x: mapped(x, np.uint32([1, 2, 3, 4])).sum()))(normal(3))
    assert_same(gradient, np.float32([2, 2, 2]))


def test_partly_manual_mesh(backend):
    mesh, host, key = cpu_mesh(), normal(4, 8), np.uint32([1, 2])
    cast = lambda x: astype(x, "float16", key=key, backend=backend, **SR)  # noqa: E731
    mapped = jax.shard_map(cast, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    x = jax.device_put(host, NamedSharding(mesh, P("a", "b")))
    executable = compiled(mapped, x)
    bits = np.tile(key_bits(key, (2, 8)), (2, 1))
    assert_same(executable(x), reference.astype(host, "float16", random_bits=bits, **SR))
    assert not collectives(executable)


def test_unreduced_input_is_refused():
    sharding = NamedSharding(cpu_mesh("Explicit"), P(None, unreduced={"a"}))
    with pytest.raises(ValueError, match="Reduce it first"):
        jax.eval_shape(
            lambda x: astype(x, "bfloat16"),
            jax.ShapeDtypeStruct((4,), "float32", sharding=sharding),
        )


#: Each is exact on the weights of the test, and so is the same as `jnp.astype`.
CASTS_OF_REDUCED = {
    "astype": lambda w: astype(w, "bfloat16"),
    "stochastic": lambda w: astype(w, "bfloat16", key=np.uint32([1, 2]), **SR),
    "inline": lambda w: astype(w, "bfloat16", backend="inline"),
    "raise": lambda w: astype(w, "bfloat16", overflow="raise"),
    "round_to": lambda w: astype(round_to(w, "int8", grad="clip"), "bfloat16"),
    "fake_quantize": lambda w: astype(fake_quantize(w, "mxfp8_e4m3"), "bfloat16"),
}


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.parametrize("name", CASTS_OF_REDUCED)
def test_reduced_weights_cast_and_differentiate(name, manual):
    """The cotangent of a reduced value is unreduced: each device holds one term of it."""
    host_x, host_w = (np.rint(normal(4, 4, seed=seed) * 2) for seed in (1, 2))
    spec = P(reduced={"a"})

    def loss(w, x):
        def product(w, x):
            return x @ CASTS_OF_REDUCED[name](w)

        if manual:
            product = jax.shard_map(product, in_specs=(spec, P("a")), out_specs=P("a"))
        return product(jax.sharding.reshard(w, spec), x).astype("float32").sum()

    with jax.set_mesh(cpu_mesh("Explicit")):
        w, x = jax.device_put((host_w, host_x.astype("bfloat16")), (P(), P("a")))
        value, gradient = jax.jit(jax.value_and_grad(loss))(w, x)
        result = jax.eval_shape(lambda w: CASTS_OF_REDUCED[name](jax.sharding.reshard(w, spec)), w)
    assert result.sharding.spec.reduced == {"a"}
    assert value == (host_x @ host_w).sum()
    assert_same(gradient, host_x.T @ np.ones((4, 4), "float32"))


def test_reduced_values_are_counted_and_quantized():
    host, format = np.float32([[127, 0.2], [-127, 300]]), ScaledFormat("int8")

    def calls(w):
        w = jax.sharding.reshard(w, P(reduced={"a"}))
        counts = stats(w, "int8").overflow, stats(w, format, scale=1).overflow
        return counts, dequantize(quantize(w, format, scale=1))

    with jax.set_mesh(cpu_mesh("Explicit")):
        counts, values = jax.jit(calls)(jax.device_put(host, P()))
    assert counts == (1, 1) and values.tolist() == [[127, 0], [-127, 127]]


def test_gradient_of_fake_quantize_with_a_scale_for_each_shard():
    def local(x, scale):
        return fake_quantize(x, ScaledFormat("int8"), scale=scale)

    mapped = jax.shard_map(local, mesh=cpu_mesh(), in_specs=(P(), P("a")), out_specs=P("a"))
    total = lambda x: mapped(x, np.float32([1, 4])).sum()  # noqa: E731
    assert jax.jit(jax.value_and_grad(total))(np.float32([2.8])) == (3 + 4, 2)


WORKER = """
import sys, jax, numpy as np, jaxcast
rank, port, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
host = np.load(f"{folder}/x.npy")
sharding = jax.NamedSharding(jax.make_mesh((2,), ("p",)), jax.P(None, "p"))
x = jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
y = jaxcast.astype(x, "float16", rounding="stochastic", key=np.uint32([5, 6]))
np.save(f"{folder}/{rank}.npy", y.addressable_data(0))
jax.distributed.shutdown()
"""


def test_two_processes_give_the_bits_of_one(tmp_path):
    host = normal(5, 64)
    np.save(tmp_path / "x.npy", host)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    environment["JAX_PLATFORMS"] = "cpu"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, str(rank), str(port), tmp_path], env=environment
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    halves = [np.load(tmp_path / f"{rank}.npy") for rank in range(2)]
    assert_same(np.hstack(halves), astype(host, "float16", key=np.uint32([5, 6]), **SR))
