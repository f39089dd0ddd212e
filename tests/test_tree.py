import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_same,
    collectives,
    compiled,
    cpu_mesh,
    key_bits,
    normal,
    temporary_bytes,
)
from jax.extend.random import threefry_2x32

from jaxcast import CastError, quantize, reference, tree

SR = {"rounding": "stochastic"}
KEY = np.uint32([0, 7])


def dtypes(values):
    return [leaf.dtype.name for leaf in jax.tree.leaves(values) if hasattr(leaf, "dtype")]


def leaf_bits(index, shape):
    """As docs/training.md defines them."""
    seed = np.asarray(threefry_2x32(np.zeros(2, np.uint32), KEY))
    return key_bits(seed + np.uint32([0, index]), shape)


def test_only_float_arrays_are_cast():
    others = [
        jnp.array(3),
        jnp.array([True]),
        jax.random.key(0),
        KEY,
        jnp.array(1j),
        0.5,
        "a",
        None,
    ]
    others.append(quantize(normal(32), "nvfp4"))
    cast, *rest = tree.astype([normal(3), *others], "bfloat16", rounding="up")
    assert_same(cast, reference.astype(normal(3), "bfloat16", rounding="up"))
    assert all(new is old for new, old in zip(rest, others, strict=True))


def test_masks_and_is_leaf():
    params = {"a": {"w": normal(2, 2), "b": normal(2)}, "c": normal(2, 2)}
    for options, want in [
        ({"mask": {"a": False, "c": True}}, ["float32", "float32", "float16"]),
        ({"mask": False}, ["float32"] * 3),
        (
            {"mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)},
            ["float32", "float16", "float16"],
        ),
        ({"is_leaf": lambda node: node is params["a"]}, ["float32", "float32", "float16"]),
    ]:
        assert dtypes(tree.astype(params, "float16", **options)) == want


def test_each_leaf_has_its_own_fixed_bits():
    x = normal(500)
    for mask in (None, [False, True, True]):
        got = jax.jit(lambda t, m=mask: tree.astype(t, "bfloat16", mask=m, key=KEY, **SR))([x] * 3)
        for index in (1, 2):
            want = reference.astype(x, "bfloat16", random_bits=leaf_bits(index, x.shape), **SR)
            assert_same(got[index], want)
    assert 0.2 < np.mean(got[1] != got[2]) < 0.45  # a third, if independent


@pytest.mark.sweep
def test_optax_state():
    params = {"w": jnp.ones(3)}
    optimizer = optax.chain(optax.add_noise(1, 1, key=jax.random.key(0)), optax.adam(1e-3))
    state = optimizer.init(params)
    for _ in range(3):
        _, state = optimizer.update(params, state)
    low = tree.astype(state, "bfloat16")
    assert dtypes(low) == [name.replace("float32", "bfloat16") for name in dtypes(state)]
    assert low[1][0].count == 3
    assert dtypes(tree.astype_like(low, state)) == dtypes(state)
    assert dtypes(tree.astype_like(state, jax.eval_shape(lambda: low))) == dtypes(low)


def test_flax_model(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    graph, state = nnx.split(model)
    low = nnx.merge(graph, tree.astype(state, "bfloat16"))
    assert low(jnp.ones(4, "bfloat16")).dtype == "bfloat16"


@pytest.mark.sweep
def test_equinox_model():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0))
    mask = jax.tree.map(lambda leaf: eqx.is_array(leaf) and leaf.ndim == 2, model)  # callable!
    assert dtypes(tree.astype(model, "float16", mask=mask)) == ["float16", "float32"] * 2
    model = tree.astype(model, "bfloat16")
    grads = eqx.filter_grad(lambda m: m(jnp.ones(3, "bfloat16")).sum())(model)
    new = tree.add(model, grads)
    assert new.activation is model.activation
    assert_same(new.layers[1].bias, (model.layers[1].bias.astype("float32") + 1).astype("bfloat16"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
def test_add_rounds_the_float32_sum(dtype):
    param, update = normal(500).astype(dtype), normal(500, scale=1e-3, seed=1)
    total = param.astype(np.float32) + update
    assert_same(tree.add(param, update), total.astype(dtype))
    got = jax.jit(lambda p, u, key: tree.add(p, u, key=key, **SR))([param], [update], KEY)
    assert_same(got[0], reference.astype(total, dtype, random_bits=leaf_bits(0, (500,)), **SR))


def test_add_uses_float64_if_either_side_does(x64):
    param, update = jnp.ones((), "float32"), jnp.array(2.0**-40, "float64")
    assert tree.add(param, update, rounding="up") == 1 + 2.0**-23
    assert tree.add(param, update.astype("float32"), rounding="up") == 1


def test_add_stands_in_for_apply_updates():
    params = {"w": normal(3), "n": jnp.array(2), "z": jnp.array(1j), "none": None, "python": 1.0}
    updates = {
        "w": normal(3),
        "n": jnp.array(1),
        "z": jnp.array(2j),
        "none": None,
        "python": jnp.ones(()),
    }
    jax.tree.map(assert_same, tree.add(params, updates), optax.apply_updates(params, updates))
    frozen = [jnp.array(2), jax.random.key(0), quantize(normal(4), "mxfp4"), normal(2)]
    updates = [np.zeros((), jax.dtypes.float0), None, None, None]
    assert all(new is old for new, old in zip(tree.add(frozen, updates), frozen, strict=True))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_add(axis_type):
    host = normal(8, 8).astype("bfloat16"), normal(8, 8, scale=1e-3, seed=1)
    param, update = jax.device_put(host, jax.NamedSharding(cpu_mesh(axis_type), jax.P("a", "b")))
    add = lambda p, u: tree.add(p, u, key=KEY, **SR)  # noqa: E731
    executable = compiled(add, param, update)
    assert not collectives(executable)
    assert executable(param, update).sharding.is_equivalent_to(param.sharding, 2)
    assert_same(executable(param, update), add(*host))


def test_add_stores_no_random_bits():
    params, updates = [normal(2**18).astype("bfloat16")] * 2, [normal(2**18)] * 2
    assert (
        temporary_bytes(lambda p, u, key: tree.add(p, u, key=key, **SR), params, updates, KEY)
        < 1024
    )


T = {"layer": {"w": np.float32([1, 1e9])}}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: tree.astype(T, "float16", overflow="raise"),
            CastError,
            r"^At leaf \['layer'\]\['w'\]: Cannot",
        ),
        (lambda: tree.astype(T, "int8", nan=0.5), ValueError, r"\['w'\]: int8 cannot hold"),
        (lambda: tree.astype({}, "int8", rounding="floor"), ValueError, "'down'"),
        (lambda: tree.astype({}, "int8", **SR), ValueError, "pass key="),
        (lambda: tree.astype(T, "int8", random_bits=KEY), TypeError, "Unknown option"),
        (lambda: tree.astype(T, "int8", mask={"other": True}), ValueError, "mask must be a prefix"),
        (lambda: tree.astype(T, "int8", mask={"layer": 1}), TypeError, r"\['w'\]: mask must hold"),
        (
            lambda: tree.astype_like(T, {"layer": {"v": 1}}),
            ValueError,
            r"differs at \['layer'\]\['w'\]",
        ),
        (
            lambda: tree.astype_like(T, {"layer": {"w": "f2"}}),
            TypeError,
            r"\['w'\]: like holds a str",
        ),
        (lambda: tree.astype({}, "float16", overflow="wrap"), ValueError, "wrap"),
        (lambda: tree.dequantize({}, "int8"), TypeError, "signed float"),
        (lambda: tree.add(T, [1]), ValueError, "updates must have the structure"),
        (lambda: tree.add(T, {"layer": {"w": normal(3, 2)}}), ValueError, r"\['w'\].*\(3, 2\)"),
        (lambda: tree.add(T, {"layer": {"w": [1]}}), TypeError, "array or None"),
    ],
)
def test_errors_name_the_leaf(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_runtime_error_names_the_leaf():
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"At leaf \['layer'\]\['w'\]: Cannot cast"
    ):
        jax.block_until_ready(jax.jit(lambda t: tree.astype(t, "float16", overflow="raise"))(T))


def test_add_applies_python_scalars_and_bools():
    params = [1.0, 2, 1j, True, np.array([True, False]), 0.5]
    got = tree.add(params, [0.5, jnp.array(3), 1.0, False, np.array([False, True]), jnp.ones(())])
    assert [x.tolist() for x in got] == [1.5, 5, 1 + 1j, True, [True, True], 1.5]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: jax.new_ref(jnp.ones(32)), r"Write ref\[\.\.\.\]"),
        (lambda: quantize(jnp.ones(32), "mxfp4"), "Dequantize it first"),
        (lambda: jax.random.key(0), "or None as its update"),
        (lambda: "text", "Cannot update a str"),
    ],
)
def test_add_drops_no_update(make, words):
    with pytest.raises(TypeError, match=rf"\['w'\]: .*{words}"):
        tree.add({"w": make()}, {"w": jnp.ones(32)})


def test_add_passes_over_static_leaves():
    assert tree.add([jax.nn.relu, "name"], [jax.nn.relu, "name"]) == [jax.nn.relu, "name"]


@pytest.mark.parametrize("dtype", ["int4", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_add_to_integers_follows_the_overflow_policy(dtype, x64):
    low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    params = [low, low + 1, 0, high // 2, high - 1, high]
    steps = [0, 1, -1, 2, -2, min(high, 2**63 - 1), -(high // 2) - 1, -(2**63), 2**40]
    pairs = list(itertools.product(params, steps))
    param = np.array([p for p, _ in pairs], "int64" if low else "uint64").astype(dtype)
    update, sums = np.array([u for _, u in pairs]), [p + u for p, u in pairs]

    def added(**options):
        return np.asarray(tree.add(param, update, **options)).tolist()

    assert added(overflow="saturate") == [min(max(s, low), high) for s in sums]
    assert added() == added(overflow="wrap") == [(s - low) % (high - low + 1) + low for s in sums]
    with pytest.raises(CastError, match=f"{sum(not low <= s <= high for s in sums)} values do not"):
        added(overflow="raise")


def test_add_of_floats_to_integers():
    param, update = np.uint8([5, 5, 250]), np.float32([-3.5, -9, 1e30])
    assert_same(tree.add(param, update), np.uint8([2, 0, 255]))
    assert tree.add(np.int32(2**30 + 1), 0.0, key=KEY, **SR) == 2**30 + 1
    with pytest.raises(CastError, match=r"At leaf \[0\].*nan"):
        tree.add([param], [np.float32(np.nan)], overflow="raise")


class Tensor:
    """Like PyTorch's, as far as a tree can tell."""

    def __init__(self, dtype):
        self.dtype = dtype

    def __dlpack__(self):
        raise NotImplementedError


def test_warns_of_another_library_s_floats():
    leaves = [Tensor("torch.bfloat16")]
    for call in (lambda: tree.astype(leaves, "float16"), lambda: tree.astype_like(leaves, [KEY])):
        with pytest.warns(match=r"Tensor of torch\.bfloat16 is left uncast") as caught:
            assert call() == leaves
        assert caught[0].filename == __file__
    tree.astype([Tensor("torch.int64"), jax.ShapeDtypeStruct((), "float32")], "float16")
    tree.astype(leaves, "float16", mask=False)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: jax.new_ref(jnp.ones((2, 2))), "A Ref of float32 is left"),
        (lambda: types.SimpleNamespace(layers=[{"w": normal(2, 2)}]), "is not a pytree"),
        (lambda: types.SimpleNamespace(w=normal(2, 2), names={1: 1, "a": 2}), "is not a pytree"),
        (lambda: np.ones((2, 2), np.longdouble), "An array of float128 is left"),
    ],
)
def test_warns_of_each_float_that_it_leaves(make, words):
    leaf = make()
    for call in (
        lambda leaves: tree.astype(leaves, "float16"),
        lambda leaves: tree.astype_like(leaves, [normal(2)]),
        lambda leaves: tree.quantize(leaves, "mxfp4", axis=-1),
    ):
        with pytest.warns(match=rf"At leaf \[0\]: .*{words}"):
            assert call([leaf])[0] is leaf


def test_leaves_without_floats_get_no_warning():
    plain = types.SimpleNamespace(rate=0.1, steps=np.arange(2))
    leaves = [plain, np, jnp.float32, jax.nn.gelu, jax.new_ref(jnp.arange(2))]
    leaves.append(np.zeros((), jax.dtypes.float0))
    assert all(a is b for a, b in zip(tree.astype(leaves, "float16"), leaves, strict=True))


def test_warns_of_an_nnx_module_that_is_no_pytree(nnx):
    class Model(nnx.Module, pytree=False):
        def __init__(self):
            self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    with pytest.warns(match=r"Model is not a pytree.*nnx\.state"):
        tree.astype(Model(), "bfloat16")
    assert dtypes(tree.astype(nnx.state(Model()), "bfloat16")) == ["bfloat16"] * 2


def test_warns_of_a_mask_that_picks_nothing():
    params = {"step": np.int32(1), "bias": normal(2)}
    for call in (
        lambda: tree.astype(params, "float16", mask={"step": True, "bias": False}),
        lambda: tree.astype(params, "float16", mask=lambda _: np.False_),
        lambda: tree.quantize(params, "mxfp4", axis=0, mask=lambda _: False),
    ):
        with pytest.warns(match="mask picks none") as caught:
            assert call()["bias"] is params["bias"]
        assert caught[0].filename == __file__
    with pytest.warns(match="No float array has two axes"):
        tree.quantize(params, "mxfp4", axis=0)
    tree.astype({"step": np.int32(1)}, "float16", mask=lambda _: False)


def test_numpy_leaves_are_cast_from_their_exact_values():
    above_a_tie = 1 + 2.0**-11 + 2.0**-40
    leaves = [np.array(above_a_tie), np.float64(above_a_tie), np.array(above_a_tie, ">f8")]
    assert [float(x) for x in tree.astype(leaves, "float16")] == [1 + 2.0**-10] * 3


def test_add_wraps_no_64_bit_integer_on_the_way_in():
    assert tree.add(np.int8(1), 2**40, overflow="saturate") == 127
    assert_same(tree.add(np.int64(5), 1), np.int32(6))
    for param in (2**40, np.array([2**40])):
        with pytest.raises(ValueError, match=r"At leaf \[0\]: .*does not fit int32"):
            tree.add([param], [1])


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="no 6-bit floats")
def test_six_bit_leaves():
    low = tree.astype([np.float32([0.3, 9])], "float6_e2m3fn")
    assert tree.astype(low, "float32")[0].tolist() == [0.25, 7.5]
    assert tree.astype(tree.add(low, [-1.0]), "float32")[0].tolist() == [-0.75, 6.5]


def test_quantize_and_add_give_each_leaf_its_own_bits():
    x, zeros = normal(64, 32), np.zeros((64, 32), "bfloat16")

    @jax.jit
    def rounded(x):
        small = tree.quantize([x, x], "mxfp8_e4m3", axis=-1, scale_rounding="up", key=KEY, **SR)
        return tree.dequantize(small), tree.add([zeros, zeros], [x, x], key=KEY, **SR)

    for first, second in rounded(x):
        assert 0.28 < np.mean(np.float32(first) != np.float32(second)) < 0.39
