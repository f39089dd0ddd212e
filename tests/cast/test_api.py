"""Arguments, errors, and values that JAX would change on the way in."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import NAMES, assert_same, hard, key_bits

import jaxcast
from jaxcast import astype, reference

KEY = np.array([0, 1], np.uint32)
BITS = np.zeros(3, np.uint32)
SR = {"rounding": "stochastic"}


@pytest.mark.parametrize(
    ("dtype", "options", "error", "words"),
    [
        ("int8", {"rounding": "floor"}, ValueError, "Did you mean rounding='down'"),
        ("bool", {"rounding": "nearest_evn"}, ValueError, "Did you mean rounding='nearest_even'"),
        ("int8", {"rounding": ["up"]}, ValueError, "Unknown rounding"),
        ("int8", {"overflow": "clip"}, ValueError, "Did you mean overflow='saturate'"),
        ("int8", {"overflow": ""}, ValueError, "Unknown overflow"),
        ("int8", {"backend": "cuda"}, ValueError, "Did you mean backend='custom_call'"),
        ("float32", {"overflow": "wrap"}, ValueError, "needs an integer target.*'saturate'"),
        ("int32", {"overflow": "nonfinite"}, ValueError, "needs a float target.*'wrap'"),
        ("float32", SR, ValueError, "pass key=jax.random.key"),
        ("float32", {"key": KEY}, ValueError, "Add rounding='stochastic'"),
        ("float32", {"random_bits": BITS}, ValueError, "Add rounding='stochastic'"),
        ("float32", {**SR, "key": KEY, "random_bits": BITS}, ValueError, "not both"),
        ("float32", {**SR, "key": 0}, TypeError, "jax.random.key"),
        ("float32", {**SR, "key": np.stack([KEY, KEY])}, ValueError, "single key.*vmap"),
        ("float32", {**SR, "random_bits": BITS.astype(int)}, TypeError, "uint32 array"),
        ("float32", {**SR, "random_bits": BITS[:2]}, ValueError, "does not broadcast"),
        ("float32", {**SR, "random_bits": BITS[None]}, ValueError, "does not broadcast"),
        ("complex64", {**SR, "key": KEY}, ValueError, "separate keys"),
        ("int8", {"nan": 128}, ValueError, "cannot hold nan=128"),
        ("int8", {"nan": 0.5}, ValueError, "cannot hold"),
        ("int8", {"nan": np.nan}, ValueError, "cannot hold"),
        ("bool", {"nan": 2}, ValueError, "cannot hold"),
        ("bfloat16", {"nan": 0.1}, ValueError, "cannot hold"),
        ("float32", {"nan": 10**400}, ValueError, "cannot hold"),
        ("float8_e4m3fn", {"nan": np.inf}, ValueError, "cannot hold"),
        ("float8_e8m0fnu", {"nan": 0}, ValueError, "cannot hold"),
        ("float4_e2m1fn", {"nan": np.nan}, ValueError, "cannot hold"),
        ("float32", {"nan": "0"}, ValueError, "static real number"),
        ("float64", {}, ValueError, "jax_enable_x64"),
        (np.uint64, {}, ValueError, "jax_enable_x64"),
        ("complex128", {}, ValueError, "jax_enable_x64"),
        ("complex32", {}, TypeError, "use one of"),
        (str, {}, TypeError, "use one of"),
        (object, {}, TypeError, "use one of"),
        ("f8e4", {}, TypeError, "use one of.*float8_e4m3fn"),
        ("int1", {}, TypeError, "use one of"),
    ],
)
@pytest.mark.parametrize("source", ["float32", "int8", "bool"])
def test_mistakes_fail_early_and_name_the_cure(source, dtype, options, error, words):
    x = jnp.zeros(3, source)
    with pytest.raises(error, match=words):
        astype(x, dtype, **options)
    with pytest.raises(error, match=words):
        jax.eval_shape(lambda x: astype(x, dtype, **options), x)


def test_bad_inputs():
    key = jax.random.key(0)
    for x, words in [
        ([1.0], "numpy.asarray"),
        (np.array(["a"]), "use one of"),
        (np.ma.masked_array([1.0], [True]), "x.filled"),
        (key, "key_data"),
        (jnp.ones(2, jnp.complex64), r"x\.real"),
    ]:
        with pytest.raises(TypeError, match=words):
            astype(x, "float32")
    with pytest.raises(TypeError, match="key_data"):
        astype(1.0, key.dtype)
    with pytest.raises(ValueError, match="static"):
        jax.jit(lambda x: astype(x, "int8", nan=x))(0.0)


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("dtype", [None, int, float, complex, bool, jnp.int8, "f2", np.dtype("u1")])
def test_dtypes_mean_what_they_do_to_jnp(dtype, enabled):
    with jax.enable_x64(enabled):
        x = jnp.array([0.0, 2.5], jnp.float32)
        assert_same(astype(x, dtype), jnp.astype(x, dtype))


@pytest.mark.parametrize("source", ["float64", "int64", "uint64"])
@pytest.mark.sweep
def test_64_bit_host_arrays_are_exact_without_x64(source, backend):
    x = hard(source)[:6000].reshape(-1, 2).T  # not contiguous
    for target in ["float32", "bfloat16", "int32", "uint8"]:
        want = reference.astype(x, target, rounding="up")
        cast = lambda t=target: astype(x, t, rounding="up", backend=backend)  # noqa: E731
        assert_same(cast(), want, x)
        assert_same(jax.jit(cast)(), want, x)


def test_64_bit_host_array_survives_retracing():
    x, keys = hard("float64", limit=500), jax.random.split(jax.random.key(0), 2)
    got = jax.vmap(jax.jit(lambda key: astype(x, "float32", key=key, **SR)))(keys)
    for key, row in zip(keys, got, strict=True):
        assert_same(row, reference.astype(x, "float32", random_bits=key_bits(key, x.shape), **SR))


def test_other_64_bit_inputs_without_x64():
    value = 1 + 2**-11 + 2**-40
    with jax.enable_x64(True):
        on_device = jnp.array(value)
    for x in (value, np.float64(value), np.array(value, ">f8"), on_device):
        assert_same(astype(x, "float16"), np.float16(1 + 2**-10))
    tiny = np.complex64(complex(2.0**-149, 1 + 2**-23))
    assert_same(astype(complex(1e-300, 1 + 2**-50), "complex64", rounding="up"), tiny)


@pytest.mark.parametrize(
    ("x", "dtype", "options", "want"),
    [
        (2**40 + 5, "int32", {}, 5),
        (2**64 - 1, "uint32", {}, 2**32 - 1),
        (-(2**100) + 5, "int8", {}, 5),
        (2**100 + 5, "int8", {"overflow": "saturate"}, 127),
        (2**100, "bool", {}, True),
        (2**100 + 2**76 + 1, "float32", {}, 2.0**100 + 2.0**77),
        (-(2**100) - 1, "bfloat16", {"rounding": "down"}, -(2.0**100 + 2.0**93)),
        (10**400, "float32", {}, np.inf),
        (10**400, "float16", {"rounding": "toward_zero"}, 65504),
        (True, "float8_e8m0fnu", {}, 1),
    ],
)
def test_python_integers(x, dtype, options, want):
    assert_same(astype(x, dtype, **options), np.array(want, dtype))


def test_python_integer_that_cannot_be_cast_exactly(x64):
    assert astype(10**30, "float64") == 1e30
    with pytest.raises(ValueError, match=r"Pass float\(x\)"):
        astype(10**30, "float64", rounding="up")


def test_result_is_never_weak():
    for x in (1.0, jnp.asarray(1.0)):
        assert not astype(x, "float32").weak_type
        assert not jax.jit(lambda x: astype(x, "float32"))(x).weak_type


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,)])
def test_empty_and_scalar(shape, backend):
    for x in (np.full(shape, 2.5, np.float32), np.full(shape, 2.5)):
        for target in ("int4", "bfloat16"):
            got = astype(x, target, backend=backend, key=KEY, **SR)
            assert_same(got, reference.astype(x, target, random_bits=key_bits(KEY, shape), **SR))


def test_copy_and_device():
    x = jnp.arange(4.0)
    assert astype(x, "float32") is x
    copied = astype(x, "float32", copy=True)
    assert copied.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
    assert_same(copied, x)
    device = jax.devices("cpu")[2]
    for place in (device, jax.sharding.make_single_device_sharding(device)):
        assert astype(x, "int8", device=place).devices() == {device}
    assert astype(jax.device_put(x, device), "int8").devices() == {device}


def test_nan_takes_numpy_scalars_and_tells_zeros_apart():
    x = jnp.array(np.nan)
    for nan in (0.0, -0.0, np.float32(2), ml_dtypes.bfloat16(3), jnp.float32(4)):
        assert_same(astype(x, "float16", nan=nan), np.float16(float(nan)))


def test_jax_array_protocol():
    class Wrapper:
        def __jax_array__(self):
            return jnp.array([1.5])

    assert_same(astype(Wrapper(), "int8"), np.int8([1]))


def test_works_under_strict_flags():
    x = hard("float32", limit=64)
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        for target in NAMES[1::3]:
            if "64" not in target:
                want = reference.astype(x, target, random_bits=key_bits(KEY, x.shape), **SR)
                assert_same(astype(x, target, key=KEY, **SR), want)
    with jax.disable_jit():
        assert_same(astype(x, "int8", rounding="up"), reference.astype(x, "int8", rounding="up"))


def test_public_names():
    assert sorted(name for name in vars(jaxcast) if name[0] != "_") == sorted(jaxcast.__all__)


@pytest.mark.parametrize(
    ("nickname", "words"),
    [
        ("bf16", "write 'bfloat16'"),
        ("fp16", "write 'float16'"),
        ("f16", "write 'float16'"),
        ("FP32", "write 'float32'"),
        ("e4m3", "write 'float8_e4m3fn'"),
        ("e5m2", "write 'float8_e5m2'"),
        ("fp4", "write 'float4_e2m1fn'"),
        ("fp8", "'float8_e4m3fn' or 'float8_e5m2'"),
    ],
)
def test_a_nickname_gets_the_name(nickname, words):
    for call in (astype, jaxcast.round_to, jaxcast.stats, jaxcast.explain, jaxcast.tree.astype):
        with pytest.raises(TypeError, match=words):
            call(np.ones(2, "float32"), nickname)


def test_an_ambiguous_scaled_format_lists_the_choices():
    for call in (astype, jaxcast.quantize):
        with pytest.raises((TypeError, ValueError), match="'mxfp8_e4m3' or 'mxfp8_e5m2'"):
            call(np.ones(2, "float32"), "mxfp8")
