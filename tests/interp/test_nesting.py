"""A body is rewritten about once, however deep it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcast
from jaxcast._interp.rewriter.rewriter import Rewriter

DEPTH = 7
NESTINGS = {
    "cond": lambda inner: lambda w, x: lax.cond(x[0] > 0, lambda w, x: (w, x), inner, w, x),
    "cond, last": lambda inner: lambda w, x: lax.cond(x[0] > 0, inner, lambda w, x: (w, x), w, x),
    "scan": lambda inner: lambda *xs: lax.scan(lambda xs, _: (inner(*xs), None), xs, length=1)[0],
    "while": lambda inner: (
        lambda *xs: lax.while_loop(lambda xs: xs[1][0] > 0, lambda xs: inner(*xs), xs)
    ),
    "remat": jax.checkpoint,
}


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_bodies_are_not_rewritten_again_at_each_depth(nest, monkeypatch):
    def function(w, x):
        return 2 * w, (x @ w).astype("float16").astype("float32")

    for _ in range(DEPTH):
        function = nest(function)

    runs, run = [], Rewriter.run
    monkeypatch.setattr(Rewriter, "run", lambda *args: runs.append(args[1]) or run(*args))
    w, x = jnp.eye(32), np.ones(32, np.float32)
    # The innermost function widens the weight, so the two ends of each body disagree about it.
    q = jaxcast.quantize(w, "mxfp4")
    for wrapped, weight in [(jaxcast.dequantizing(function), q), (jaxcast.harden(function), w)]:
        runs.clear()
        jax.eval_shape(wrapped, weight, x)
        # A loop may be tried twice, and each try of a `while` runs its test twice.
        assert DEPTH < len(runs) <= 6 * DEPTH + 1
