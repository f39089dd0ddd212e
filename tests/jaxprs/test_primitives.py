"""What we know of JAX's primitives is held against the JAX that is installed."""

import gc
import inspect
import subprocess
import sys

import jax
import jax.experimental.custom_partitioning
import jax.experimental.pallas.fuser
import jax.experimental.pallas.mosaic_gpu
import jax.experimental.pallas.tpu
import jax.numpy as jnp
import pytest
from jax import lax
from jax._src.interpreters import mlir
from jax.experimental import hijax
from jax.extend.core import Primitive

from jaxcast._jaxprs import primitives
from jaxcast._jaxprs.flow import Dependence
from jaxcast._jaxprs.nodes import Body
from jaxcast._jaxprs.primitives import Kind


def rules_of(primitive):
    """Its lowering, and its abstract evaluation with whatever that wraps."""
    closure = getattr(primitive.abstract_eval, "__closure__", None) or ()
    lowering = getattr(mlir._lowerings.get(primitive), "rule", None)
    rules = [lowering, primitive.abstract_eval, *(cell.cell_contents for cell in closure)]
    return [rule for rule in rules if inspect.isfunction(rule)]


def test_every_primitive_with_a_body_is_known():
    gc.unfreeze()  # `get_objects` leaves out what tests/conftest.py froze
    found = {
        primitive.name
        for primitive in gc.get_objects()
        if issubclass(type(primitive), Primitive)
        for rule in rules_of(primitive)
        if rule.__module__.startswith("jax.")
        and any(
            "jaxpr" in name or name == "branches" for name in inspect.signature(rule).parameters
        )
    }
    assert {"scan", "while", "cond", "reduce", "remat2"} <= found
    assert found - primitives.WITH_BODIES.keys() == set()


def test_every_high_primitive_of_jax_is_known():
    base = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive
    found = {
        kind.__name__
        for kind in base.__subclasses__()
        if kind.__module__.startswith("jax.") and "pallas" not in kind.__module__
    }
    read_through_their_expansion = {
        *("SearchSorted", "Nonzero", "Einsum", "Ldexp", "Frexp"),
        *("CustomRoot", "_RootLinearMap", "CustomRemat", "VmapOf"),
    }
    known = primitives.WITH_BODIES.keys() | primitives.MOVES.keys() | read_through_their_expansion
    assert found and found - known == set()


def test_ordinary_operations_are_not_opaque():
    def function(x, key):
        ref = jax.new_ref(x)
        ref[0] += jax.random.gamma(jax.random.split(key)[0], x[0]) + jax.random.normal(key, (2,))
        jax.debug.print("{}", x)
        solved = jnp.linalg.solve(x, x), jnp.linalg.svd(x), jnp.linalg.qr(x), jnp.fft.fft(x)
        return ref[...], solved, jnp.sort(x), lax.top_k(x, 1), jnp.cumsum(x), jnp.ldexp(x, 2)

    body = Body(jax.make_jaxpr(function)(jnp.eye(2), jax.random.key(0)))
    assert [node.name for node in body.walk() if node.kind is Kind.OPAQUE] == []


def test_a_stranger_s_primitive_is_opaque():
    primitive = Primitive("stranger")
    primitive.def_abstract_eval(lambda x: x)
    (node,) = Body(jax.make_jaxpr(primitive.bind)(1.0)).nodes
    assert node.kind is Kind.OPAQUE


def test_every_primitive_of_lax_is_known():
    """One that is missing is opaque, so it costs users a warning until it is added."""
    modules = lax, lax.linalg, jax.extend.core.primitives
    names = {x.name for it in modules for x in vars(it).values() if isinstance(x, Primitive)}
    opaque = {"custom_lin", "scaled_dot", "dot_general_ext"}
    assert names - primitives._SIMPLE - primitives.WITH_BODIES.keys() <= opaque


def test_a_new_primitive_of_lax_is_opaque():
    code = """
import jax
new = jax.lax.new_product_p = jax.extend.core.Primitive("new_product")
new.def_abstract_eval(lambda x: x)
import jaxcast
jax.eval_shape(jaxcast.harden(new.bind), jax.numpy.ones(2))
"""
    run = subprocess.run([sys.executable, "-c", "import jax.extend" + code], capture_output=True)
    assert b"harden leaves the new_product" in run.stderr and not run.returncode


def rotate(carry):
    return carry[2], carry[0], carry[1], carry[3] + 1


@pytest.mark.parametrize(
    ("function", "marks"),
    [
        (jax.jit(lambda *xs: rotate(xs)), [False, True, False, False]),
        (lambda *xs: lax.cond(xs[3] > 0, rotate, lambda xs: xs, xs), [True, True, False, False]),
        (lambda *xs: lax.fori_loop(0, 5, lambda _, c: rotate(c), xs), [True, True, True, False]),
        (lambda *xs: lax.while_loop(lambda c: c[3] < 9, rotate, xs), [True, True, True, False]),
    ],
)
def test_marks_flow_through_bodies_until_they_settle(function, marks):
    body = Body(jax.make_jaxpr(function)(*jnp.zeros(4)))
    assert Dependence().through(body, [True, False, False, False]) == marks
