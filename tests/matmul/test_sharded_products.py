"""Products on meshes, and under remat."""

import contextlib
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh
from jax import P, lax
from product_model import (
    CASES,
    KEY,
    MATRIX,
    ROWS,
    Case,
    assert_close,
    coarse,
    jitted_products,
    operands,
    products,
)

from jaxcast import Recipe, ScaledFormat, dequantize, dot_general, quantize
from jaxcast._matmul.factors import Frozen
from jaxcast._matmul.half import in_float16
from jaxcast._matmul.layer import under_recipe
from jaxcast._matmul.recipes import NAMED

pytestmark = pytest.mark.sweep

SEQUENCES = ((2,), (0,)), ((), ())
#: How the activations, the weights and the result are split.
SPLITS = {
    "batch and sequence": (P("a", "b"), P(), P("a", "b")),
    "batch and outputs": (P("a"), P(None, "b"), P("a", None, "b")),
    "sequence and features": (P(None, "a", "b"), P("b"), P(None, "a")),
}


def moves(program):
    return re.findall(r" (all-gather|all-to-all|collective-permute)[\w-]*\(", program.as_text())


def on_a_mesh(function, arrays, specs, axis_type):
    """The three products, and the operations that move data between devices for them."""
    with jax.set_mesh(cpu_mesh(axis_type)):
        arrays = list(map(jax.device_put, arrays, specs))
        out = (specs[2], *specs[:2]) if axis_type == "Auto" else None
        step = jax.jit(functools.partial(products, function), out_shardings=out)
        program = step.lower(*arrays).compile()
        return program(*arrays), moves(program)


@pytest.mark.parametrize(
    ("name", "split", "axis_type"),
    [
        *((name, "batch and sequence", "Auto") for name in ("int8", "fp8_blockwise", "nvfp4")),
        *((name, "batch and sequence", "Explicit") for name in ("fp8", "mxfp8")),
        ("int8", "sequence and features", "Explicit"),
        ("mxfp8", "sequence and features", "Auto"),
        ("fp8_blockwise", "batch and outputs", "Auto"),
        ("nvfp4", "batch and outputs", "Explicit"),
    ],
)
def test_a_recipe_gathers_nothing(name, split, axis_type):
    arrays = coarse(2, 256, 64), coarse(64, 256, seed=1), coarse(2, 256, 256, seed=2)
    dot = functools.partial(dot_general, dimension_numbers=SEQUENCES, recipe=name, key=KEY)
    out_sharding = SPLITS[split][2] if axis_type == "Explicit" else None
    sharded = functools.partial(dot, out_sharding=out_sharding)
    got, moved = on_a_mesh(sharded, arrays, SPLITS[split], axis_type)
    assert_close(got, jitted_products(dot, *arrays))
    assert not moved
    assert got[0].sharding.is_equivalent_to(got[0].sharding.update(spec=SPLITS[split][2]), 3)


@pytest.mark.parametrize("way", ["recipe", "float16"])
@pytest.mark.parametrize(
    ("name", "specs"),
    [("dot", (P(None, "a"), P(None, "a"), P("a"))), ("convolution", (P("a"), P(), P("a")))],
)
def test_other_operations_on_an_explicit_mesh(name, specs, way):
    case = CASES[name]
    operation = case.operation()

    def function(x, w):
        if way == "float16":
            return in_float16(operation, [x, w])
        return under_recipe(operation, NAMED["fp8"], [x, w], weight=int(name != "dot"), key=None)

    got, moved = on_a_mesh(function, case.arrays(), specs, "Explicit")
    assert_close(got, jitted_products(function, *case.arrays()))
    assert not moved and got[0].sharding.spec[0] == "a"


def test_shard_map_sums_the_weights_gradient():
    x, w, g = operands(64, 32, 32, ())
    dot = lambda x, w: dot_general(x, w, MATRIX, recipe="mxfp8")  # noqa: E731
    mapped = jax.shard_map(dot, mesh=cpu_mesh(), in_specs=(P("a"), P()), out_specs=P("a"))
    assert_close(jitted_products(mapped, x, w, g), jitted_products(dot, x, w, g))


@pytest.mark.parametrize(
    ("specs", "out"),
    [
        ((P("a"), P(reduced={"a"})), P("a")),
        ((P(None, "a"), P("a")), P(unreduced={"a"})),
    ],
    ids=["reduced weights", "unreduced result"],
)
def test_reduced_and_unreduced(specs, out):
    x, w, g = operands(8, 8, 8, ())
    dot = functools.partial(dot_general, dimension_numbers=MATRIX, recipe="fp8")

    def sharded(x, w):
        result = dot(*map(jax.sharding.reshard, (x, w), specs), out_sharding=out)
        assert jax.typeof(result).sharding.spec.unreduced == out.unreduced
        return jax.sharding.reshard(result, P())

    want = jitted_products(dot, x, w, g)
    with jax.set_mesh(cpu_mesh("Explicit")):
        assert_close(jitted_products(sharded, *jax.device_put((x, w, g), P())), want)


@pytest.mark.parametrize("rows", [1, 16])
def test_an_unreduced_result_of_quantized_weights(rows):
    x, w, _ = operands(rows, 64, 8, ())
    q = quantize(w, ScaledFormat("int8", -1), axis=0)

    def sharded(x, q):
        x = jax.sharding.reshard(x, P(None, "a"))
        q = dataclasses.replace(q, data=jax.sharding.reshard(q.data, P("a")))
        return jax.sharding.reshard(dot_general(x, q, MATRIX, out_sharding=P(unreduced={"a"})), P())

    want = x @ np.asarray(dequantize(q))
    with jax.set_mesh(cpu_mesh("Explicit")):
        assert_close([jax.jit(sharded)(*jax.device_put((x, q), P()))], [want])


def products_compiled(function, policy, *arrays):
    """How many products the value and gradient take, where a backward pass needs the result."""
    loss = jax.checkpoint(lambda x, w: jnp.sin(function(x, w)).sum(), policy=policy)
    step = jax.jit(jax.value_and_grad(loss, (0, 1), allow_int=True))
    return len(re.findall(r" (?:dot|convolution)\(", step.lower(*arrays).compile().as_text()))


@pytest.mark.parametrize("policy", ["dots_saveable", "dots_with_no_batch_dims_saveable"])
@pytest.mark.parametrize("way", ["int8", "mxfp8", "batched", "convolution", "float16"])
def test_a_policy_saves_what_it_would_of_the_plain_product(way, policy):
    policy = getattr(jax.checkpoint_policies, policy)
    if way in NAMED:
        plain = functools.partial(lax.dot_general, dimension_numbers=SEQUENCES)
        ours = functools.partial(dot_general, dimension_numbers=SEQUENCES, recipe=way)
        arrays = coarse(2, 32, 32), coarse(32, 32)
    else:
        case = CASES["convolution" if way == "convolution" else "dot"]
        plain, operation, arrays = case.function, case.operation(), case.arrays()[:2]

        def ours(*pair):
            if way == "float16":
                return in_float16(operation, pair)
            return under_recipe(operation, Recipe("bfloat16", None, None), pair, weight=1, key=None)

    assert products_compiled(ours, policy, *arrays) == products_compiled(plain, policy, *arrays)


def test_a_policy_saves_a_product_with_quantized_weights(capsys):
    x, q = np.ones((3, 8), "bfloat16"), quantize(coarse(8, 5), ROWS, axis=0)
    policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    layer = jax.checkpoint(lambda x: jnp.sin(dot_general(x, q, MATRIX)), policy=policy)
    jax.ad_checkpoint.print_saved_residuals(layer, x)
    assert "bf16[3,5]" in capsys.readouterr().out


@pytest.mark.parametrize("way", ["one device", "explicit", "shard_map"])
def test_a_scan_keeps_one_copy_of_a_frozen_stack(way):
    x, stack = coarse(4, 8), quantize(coarse(3, 8, 8, seed=1), ROWS, axis=1)
    operation = Case(jnp.matmul, (x.shape, (8, 8), x.shape), *[None] * 4).operation()

    def model(x, stack):
        def step(x, i):
            return under_recipe(operation, None, [x, Frozen(stack, i)], weight=1, key=None), None

        return lax.scan(step, x, jnp.arange(3))[0]

    whole = np.linalg.multi_dot(np.asarray(dequantize(stack)))
    want = x @ whole, x @ whole.T
    mesh = cpu_mesh("Explicit" if way == "explicit" else "Auto")
    if way == "shard_map":
        model = jax.shard_map(model, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    with contextlib.nullcontext() if way == "one device" else jax.set_mesh(mesh):
        if way == "explicit":
            x, stack = jax.device_put(x, P("a")), jax.device_put(stack, P())
        step = jax.jit(lambda x, stack: products(model, x, stack, x)[:2]).trace(x, stack)
        assert_close(step.lower().compile()(x, stack), want)
    assert "i8[3,3," not in str(step.jaxpr)
