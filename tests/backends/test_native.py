"""The custom call: when it is chosen, and the call's declared shape."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same, cpu_mesh, hard, key_bits, normal

from jaxcast import astype, explain, reference, tree
from jaxcast._backends import custom_call, libraries

CSRC = Path(__file__).parents[2] / "csrc"
VECTOR_SETS = "AVX2", "AVX-512"


def lowered(platform, size, target, **options):
    cast = jax.jit(lambda x: astype(x, target, **options))
    traced = cast.trace(jax.ShapeDtypeStruct((size,), "float32"))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def cuda_library():
    library = libraries.load("cuda")
    if not library.path:
        pytest.skip("the CUDA library is not built")
    assert library.problem is None


@pytest.mark.usefixtures("cuda_library")
@pytest.mark.parametrize(
    ("noise", "operands"),
    [
        ({}, "tensor<8xf32>"),
        ({"key": np.uint32([1, 2])}, "tensor<8xf32>, tensor<2xui32>"),
        ({"random_bits": np.uint32(3)}, "tensor<8xf32>, tensor<8xui32>"),
    ],
)
def test_cuda_call_is_what_the_handler_declares(noise, operands):
    rounding = "stochastic" if noise else None
    text = lowered("cuda", 8, "bfloat16", backend="custom_call", rounding=rounding, **noise)
    (call,) = (line for line in text.splitlines() if "stablehlo.custom_call" in line)
    (symbol,) = re.findall(r"HANDLER_SYMBOL\((\w+)", (CSRC / "cuda/handler.cu").read_text())
    assert f"@{symbol}(" in call
    assert f": ({operands}) -> " in call

    binding, declared = (CSRC / "core/binding.h").read_text(), []
    for kind, name in sorted(re.findall(r'\.Attr<(\w+)>\("(\w+)"\)', binding), key=lambda a: a[1]):
        struct = re.search(rf"STRUCT_ATTR_DECODING\(jaxcast::{kind},(.*?);", binding, re.DOTALL)
        members = sorted(re.findall(r'"(\w+)"', struct[1])) if struct else []
        fields = ", ".join(rf"{member} = \d+ : ui64" for member in members)
        declared.append(rf"{name} = \{{{fields}\}}" if struct else rf"{name} = \d+ : ui64")
    assert len(declared) == 4
    assert re.search(rf"backend_config = \{{{', '.join(declared)}\}}", call)


@pytest.mark.skipif(not libraries.is_usable("cpu"), reason="the CPU library is not built")
@pytest.mark.parametrize(
    ("platform", "size", "target", "custom"),
    [
        ("cpu", 2**20, "float4_e2m1fn", True),
        ("cpu", 2**20, "int4", True),
        ("cpu", 8192, "int4", True),
        ("cpu", 8191, "int4", False),
        ("cpu", 2**20, "float8_e4m3fn", False),
        ("cuda", 2**20, "float4_e2m1fn", False),  # no CUDA route has passed on hardware
        ("tpu", 2**20, "int4", False),
    ],
)
def test_auto(platform, size, target, custom):
    assert ("stablehlo.custom_call" in lowered(platform, size, target)) == custom


@pytest.fixture
def kernel_calls(monkeypatch):
    """The casts that are lowered to the CPU's kernel from now on."""
    if jax.default_backend() != "cpu" or libraries.load("cpu").instruction_set not in VECTOR_SETS:
        pytest.skip("needs the CPU library, and AVX2 or AVX-512")
    calls, call = [], custom_call._call
    monkeypatch.setattr(custom_call, "_call", lambda *a, **k: calls.append(a[0]) or call(*a, **k))
    jax.clear_caches()
    return calls


@pytest.mark.parametrize(
    ("source", "target", "size", "custom"),
    [
        ("float32", "bfloat16", 2**15, True),
        ("float32", "bfloat16", 2**15 - 1, False),
        ("int8", "bfloat16", 2**15, False),
        ("int32", "bfloat16", 2**15, True),
        ("int32", "float8_e4m3fn", 2**15, False),
        ("float8_e4m3fn", "float32", 2**15, True),
        ("int16", "int8", 2**15, False),  # The kernel has only its general loop for this.
        ("bfloat16", "complex64", 2**15, False),
    ],
)
def test_auto_for_an_eager_call(source, target, size, custom, kernel_calls):
    x = jax.device_put(np.resize(hard(source), size))
    jax.jit(lambda x: astype(x, target)).lower(x)
    assert not kernel_calls
    assert_same(astype(x, target), reference.astype(x, target), x)
    assert bool(kernel_calls) == custom
    if target != "complex64":
        assert ("an eager call takes custom_call" in explain(x, target)) == custom


def test_an_eager_call_with_a_key_or_under_vmap(kernel_calls):
    x, key = np.resize(hard("float32"), (2, 2**14)), jax.random.key(0)
    got = astype(x, "bfloat16", rounding="stochastic", key=key)
    bits = key_bits(key, x.shape)
    assert_same(got, reference.astype(x, "bfloat16", rounding="stochastic", random_bits=bits), x)
    assert_same(jax.vmap(lambda row: astype(row, "int8"))(x), reference.astype(x, "int8"), x)
    assert len(kernel_calls) == 2


def test_an_eager_program_does_not_leak_into_jit_or_an_export(kernel_calls):
    x = jax.device_put(normal(2**15))
    astype(x, "float16")
    assert len(kernel_calls) == 1

    @jax.jit
    def closed_over():
        return astype(x, "float16")

    assert "custom_call" not in closed_over.lower().as_text()
    assert "custom_call" not in jax.export.export(closed_over)().mlir_module()


def test_an_eager_call_keeps_its_sharding(kernel_calls):
    x = jax.device_put(normal(2**15), jax.NamedSharding(cpu_mesh(), jax.P("a")))
    got = astype(x, "bfloat16")
    assert got.sharding == x.sharding
    assert_same(got, reference.astype(x, "bfloat16"), x)
    assert not kernel_calls


@pytest.mark.skipif(not libraries.is_usable("cpu"), reason="the CPU library is not built")
def test_axis_too_long_for_a_sharding_rule():
    assert "stablehlo.custom_call" in lowered("cpu", 2**31 + 8, "int4")
    sharding = jax.NamedSharding(cpu_mesh(), jax.P("a"))
    x = jax.ShapeDtypeStruct((2**31 + 8,), "float32", sharding=sharding)
    assert "stablehlo.custom_call" not in jax.jit(lambda x: astype(x, "int4")).lower(x).as_text()
    with pytest.raises(ValueError, match="Reshape x"):
        jax.jit(lambda x: astype(x, "int4", backend="custom_call")).lower(x)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("size", [2**17 - 1, 2**18, 2**18 + 513, 1_000_003])
@pytest.mark.parametrize("target", ["int2", "float4_e2m1fn", "bfloat16"])
def test_arrays_that_are_split_among_threads(size, target):
    x, key = np.resize(hard("float32"), size), jax.random.key(0)
    assert_same(astype(x, target, backend="custom_call"), reference.astype(x, target), x)
    got = astype(x, target, backend="custom_call", rounding="stochastic", key=key)
    want = reference.astype(x, target, rounding="stochastic", random_bits=key_bits(key, x.shape))
    assert_same(got, want, x)


@pytest.mark.usefixtures("native")
def test_packed_rows_of_odd_length():
    x = normal(7, 3, 5, scale=4).clip(-7, 7)
    packed = jax.jit(lambda x: astype(x.T, "int4", backend="custom_call"))(x)
    assert_same(packed, x.T.astype(np.int8).astype("int4"))
    widened = jax.jit(lambda y: astype(y[1:].T, "float32", backend="custom_call"))(packed)
    assert_same(widened, np.trunc(x[..., 1:]) + np.float32(0))


@pytest.mark.skipif(not libraries.is_usable("cpu"), reason="the CPU library is not built")
@pytest.mark.parametrize(
    ("noise", "sharded", "custom"),
    [
        ("key", False, True),
        ("key", True, False),
        ("tree", True, False),
        ("random_bits", True, True),
    ],
)
def test_auto_stores_no_random_bits_for_a_kernel(noise, sharded, custom):
    def cast(x):
        options = (
            {"random_bits": np.uint32(1)} if noise == "random_bits" else {"key": np.uint32([1, 2])}
        )
        return (tree.astype if noise == "tree" else astype)(
            x, "int4", rounding="stochastic", **options
        )

    sharding = jax.NamedSharding(cpu_mesh(), jax.P("a")) if sharded else None
    traced = jax.jit(cast).trace(jax.ShapeDtypeStruct((2**16,), "float32", sharding=sharding))
    assert ("@jaxcast_astype(" in traced.lower(lowering_platforms=("cpu",)).as_text()) == custom
