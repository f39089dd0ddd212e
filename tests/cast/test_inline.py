"""`backend="inline"`: in plain JAX, in interpreted Pallas kernels, and lowered for real ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pallas_update
import pytest
from helpers import assert_same, cpu_mesh, hard, key_bits, normal
from jax.experimental import pallas as pl

from jaxcast import FloatFormat, astype, random_bits, reference, round_to
from jaxcast._selfcheck import samples

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

SR = {"rounding": "stochastic"}
KEY = np.uint32([1, 2])
MODES = [{}, {"rounding": "nearest_even", "overflow": "saturate"}, {"rounding": "up"}, SR]
WIDE = ["float32", "int32", "uint32"]
NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8"]
CASTS = [
    *itertools.product(WIDE, WIDE + NARROW, MODES),
    *itertools.product(NARROW, WIDE + NARROW, MODES[:1]),
]
GRIDS = ["float8_e4m3fn", "float4_e2m1fn", "float6_e3m2fn", "int4", FloatFormat(6, 9)]


def kernel_of(source, call, outputs):
    """A kernel of `x` and its bits, with an output for each target and mode; and their types."""

    def kernel(x_ref, bits_ref, *result_refs):
        for ref, (target, mode) in zip(result_refs, outputs, strict=True):
            options = samples.with_bits(mode, bits_ref[...])
            ref[...] = call(x_ref[...], target, backend="inline", **options)

    dtypes = [target if call is astype else source for target, _ in outputs]
    return kernel, [jax.ShapeDtypeStruct((64, 128), dtype) for dtype in dtypes]


KERNELS = {
    **{s: (s, astype, [c[1:] for c in CASTS if c[0] == s]) for s in WIDE + NARROW},
    "round_to": ("float32", round_to, list(itertools.product(GRIDS, MODES))),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sweep
def test_values_in_a_kernel(name):
    source, call, outputs = KERNELS[name]
    x = np.resize(hard(source, limit=8192), (64, 128))
    bits = samples.random_bits(x.size).reshape(x.shape)
    results = pl.pallas_call(*kernel_of(*KERNELS[name]), interpret=True)(x, bits)
    outside = reference.astype if call is astype else round_to
    for got, (target, mode) in zip(results, outputs, strict=True):
        assert_same(got, outside(x, target, **samples.with_bits(mode, bits)), x)


def lowered(function, platform, *arguments):
    kind = {"tpu": "TPU v6 lite", "cuda": "NVIDIA H100"}[platform]
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def triton_options():
    triton = pytest.importorskip("jax.experimental.pallas.triton")  # until jax 0.12
    return {"compiler_params": triton.CompilerParams()}


def on_mosaic_gpu(kernel, shapes):
    """Its kernels read from global memory in a layout that they choose."""
    from jax.experimental.pallas import mosaic_gpu

    options = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane)
    return mosaic_gpu.kernel(kernel, out_type=shapes, compiler_params=options)


COMPILERS = {
    "triton": ("cuda", lambda *kernel: pl.pallas_call(*kernel, **triton_options())),
    "mosaic_gpu": ("cuda", on_mosaic_gpu),
    "tpu_custom_call": ("tpu", pl.pallas_call),
}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", KERNELS)
def test_lowers(name, compiler):
    platform, launch = COMPILERS[compiler]
    shapes = [jax.ShapeDtypeStruct((64, 128), dtype) for dtype in (KERNELS[name][0], "uint32")]
    assert compiler in lowered(launch(*kernel_of(*KERNELS[name])), platform, *shapes)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_random_bits_lower(compiler):
    def kernel(key_ref, index_ref, bits_ref):
        bits_ref[...] = random_bits(key_ref, index_ref[...])

    (platform, launch), index = COMPILERS[compiler], np.zeros((64, 128), np.int32)
    call = launch(kernel, jax.ShapeDtypeStruct(index.shape, "uint32"))
    assert compiler in lowered(call, platform, KEY, index)


@pytest.mark.parametrize("rows", [8, 24])
def test_the_example_equals_the_whole_array_cast(rows):
    key, update = jax.random.key(5), normal(64, 128, scale=1e-3, seed=1)
    weight = normal(64, 128).astype("bfloat16")
    total, bits = weight.astype("float32") + update, key_bits(key, update.shape)
    got = pallas_update.apply_update(key, weight, update, rows, interpret=True)
    assert_same(got, reference.astype(total, "bfloat16", random_bits=bits, **SR))


def test_the_example_runs_and_lowers(capsys):
    pallas_update.main()
    assert capsys.readouterr().out.count("averages 1.0010, and 0 elements differ") == 2
    arguments = jax.random.key(0), normal(64, 128).astype("bfloat16"), normal(64, 128)
    assert "tpu_custom_call" in lowered(pallas_update.apply_update, "tpu", *arguments)
    options = triton_options()
    call = lambda *xs: pallas_update.apply_update(*xs, **options)  # noqa: E731
    assert "triton" in lowered(call, "cuda", *arguments)


def test_no_primitive_in_values_or_gradients():
    def loss(x):
        narrow = astype(x, "bfloat16", key=KEY, backend="inline", **SR)
        return round_to(astype(narrow, "float32", backend="inline"), "int8", backend="inline").sum()

    for function in (loss, jax.grad(loss)):
        assert "jaxcast_astype" not in str(jax.make_jaxpr(function)(normal(4)))


def test_gradient_and_python_scalar_inside_a_kernel():
    def kernel(x_ref, result_ref):
        def loss(x):
            narrow = astype(x, "float16", backend="inline")
            return (narrow * astype(1 + 2**-11 + 2**-40, "float16", backend="inline")).sum()

        result_ref[...] = jax.grad(loss)(x_ref[...])

    x = normal(8, 128)
    got = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
    assert_same(got, np.full_like(x, 1 + 2**-10))


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_jitted_function_serves_a_kernel_and_a_gradient(compiler):
    """Each caller gets a trace that suits it, whichever comes first."""
    cast = jax.jit(lambda x: astype(x, "bfloat16", backend="inline"))

    def kernel(x_ref, result_ref):
        result_ref[...] = cast(x_ref[...])

    (platform, launch), x = COMPILERS[compiler], normal(64, 128)
    for _ in range(2):
        call = launch(kernel, jax.ShapeDtypeStruct(x.shape, "bfloat16"))
        assert compiler in lowered(call, platform, x)
        assert (jax.grad(lambda x: cast(x).astype("float32").sum())(x) == 1).all()


@pytest.mark.parametrize("target", ["bfloat16", "float8_e4m3fn"])
def test_mosaic_gpu_can_infer_the_layouts(target):
    from jax.experimental.pallas import mosaic_gpu

    def kernel(x_ref, result_ref):
        result_ref[...] = astype(x_ref[...], target, backend="inline")

    options = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Warpgroup)
    x, result = normal(8, 128), jax.ShapeDtypeStruct((8, 128), target)
    call = mosaic_gpu.kernel(kernel, out_type=result, compiler_params=options)
    assert "reshape" not in str(jax.make_jaxpr(call)(x))  # With those, the search takes minutes.
    assert "mosaic_gpu" in lowered(call, "cuda", x)


def test_a_gradient_through_jit_in_a_kernel_is_right_or_refused():
    loss = jax.jit(lambda x: astype(x, "bfloat16", backend="inline").astype("float32").sum())

    def kernel(x_ref, result_ref):
        result_ref[...] = jax.grad(loss)(x_ref[...])

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8,), "float32"), interpret=True)
    if jax.__version_info__ >= (0, 12):
        assert (call(normal(8)) == 1).all()
    else:
        with pytest.raises(NotImplementedError, match="Differentiation rule"):
            call(normal(8))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("index", [(0, 0), 0], ids=["scalar", "vector"])
def test_scalars_and_vectors_lower(index, compiler):
    def kernel(x_ref, result_ref):
        part = round_to(x_ref[index], "float8_e4m3fn", backend="inline")
        result_ref[...] = jnp.broadcast_to(part, result_ref.shape)

    (platform, launch), x = COMPILERS[compiler], normal(8, 128)
    assert compiler in lowered(launch(kernel, jax.ShapeDtypeStruct((128,), x.dtype)), platform, x)


@pytest.mark.parametrize("shape", [(8, 16), (40, 48)])
def test_a_transposed_constant_in_an_inner_function(shape):
    """XLA's constant folder misplaces the elements of a plain bitcast there."""
    x = np.floor(normal(*shape, scale=200))

    def casts(x, backend="inline"):
        to_fp8 = lambda x: astype(x, "float8_e4m3fn", backend=backend)  # noqa: E731
        return [
            to_fp8(x),
            jax.vmap(to_fp8)(x),
            jax.vmap(jax.vmap(to_fp8))(x),
            astype(x.astype("int32"), "bfloat16", backend=backend),
            round_to(x, "float8_e5m2", rounding="up", backend=backend),
        ]

    def closed_over():
        transposed = jnp.dot(np.eye(len(x), dtype="f4"), jnp.floor(x), precision="highest").T
        return jax.jit(casts)(transposed), transposed

    jax.tree.map(assert_same, jax.jit(closed_over)()[0], casts(x.T, "auto"))


def test_64_bit_operands_and_grids_without_x64():
    x, narrow = hard("float64", limit=500), hard("float32", limit=500)
    want = reference.astype(x, "bfloat16", random_bits=key_bits(KEY, x.shape), **SR)
    cast = lambda key: astype(x, "bfloat16", key=key, backend="inline", **SR)  # noqa: E731
    for function in (cast, jax.jit(cast)):
        assert_same(function(KEY), want, x)
    got = jax.jit(lambda x: round_to(x, "int64", backend="inline"))(narrow)
    assert_same(got, round_to(narrow, "int64"), narrow)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded(axis_type):
    host, mesh = normal(4, 8), cpu_mesh(axis_type)
    x = jax.device_put(host, jax.NamedSharding(mesh, jax.P("a", "b")))
    for target in ("bfloat16", "float8_e4m3fn", "int8"):
        got = astype(x, target, key=KEY, backend="inline", **SR)
        assert got.sharding.is_equivalent_to(x.sharding, 2)
        assert_same(got, reference.astype(host, target, random_bits=key_bits(KEY, x.shape), **SR))


def test_result_is_not_weakly_typed():
    assert not astype(jnp.asarray(1.0), "float32", backend="inline").weak_type


def test_mistakes():
    for call in (astype, round_to):
        with pytest.raises(ValueError, match="backend='inline' cannot raise"):
            call(normal(2), "int8", overflow="raise", backend="inline")
    with pytest.raises(ValueError, match="Did you mean backend='inline'"):
        round_to(normal(2), "int8", backend="pallas")
