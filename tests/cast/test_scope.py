"""All that jaxcast's casts add to a program bears its mark, so that the passes leave it alone."""

import jax
import numpy as np
import pytest
from scaled_cases import AFFINE, drawn

import jaxcast
from jaxcast._cast.scope import OWN_SCOPE

SR = {"rounding": "stochastic", "key": jax.random.key(0)}
X = jax.ShapeDtypeStruct((2, 8), "float32")
Q = drawn(AFFINE, (2, 8))

DIFFERENTIABLE = {
    "astype": lambda x: jaxcast.astype(x, "bfloat16", **SR, copy=True),
    "inline": lambda x: jaxcast.astype(x, "bfloat16", backend="inline"),
    "round_to": lambda x: jaxcast.round_to(x, "int4", grad="clip"),
    "fake_quantize": lambda x: jaxcast.fake_quantize(x, AFFINE, scale=2.0, zero_point=1),
    "dequantize": lambda x: jaxcast.dequantize(
        jaxcast.Quantized(Q.data, x, format=jaxcast.ScaledFormat("uint4", 1), axis=-1, dtype="f2")
    ),
}
OTHERS = {
    "quantize": lambda x: jaxcast.quantize(x, AFFINE, **SR)[np.array([1, 0])].mT,
    "stats": lambda x: (jaxcast.stats(x, "int8", **SR), jaxcast.stats(x, "mxfp4")),
    "random_bits": lambda x: jaxcast.random_bits(SR["key"], np.arange(3)),
}


def unmarked(function, *arguments):
    equations = jax.make_jaxpr(function)(*arguments).eqns
    assert equations
    return [eqn.primitive for eqn in equations if OWN_SCOPE not in str(eqn.source_info.name_stack)]


@pytest.mark.parametrize("name", DIFFERENTIABLE | OTHERS)
def test_calls(name):
    assert unmarked((DIFFERENTIABLE | OTHERS)[name], X) == []


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives(name):
    call = DIFFERENTIABLE[name]
    assert unmarked(lambda x, t: jax.jvp(call, [x], [t]), X, X) == []
    assert unmarked(lambda x, g: jax.vjp(call, x)[1](g), X, jax.eval_shape(call, X)) == []
