"""What a `Site` holds, and what the log says of each product."""

import logging
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax

import jaxcast
from jaxcast import Site

PARAMS, X = {"in": normal(32, 16), "out": normal(16, 8, seed=1)}, normal(8, 32, seed=2)


def model(params, x):
    with jax.named_scope("first"):
        x = x @ params["in"]
    return (x @ x.T) @ x @ params["out"]


def test_operation_and_shapes():
    def function(w, x):
        x = lax.conv(x[None], w[None, :8, :3], (1,), "SAME")[0]
        return lax.ragged_dot(x, w[None], np.int32([1]))

    seen = []
    function = jaxcast.simulate(function, "int8", where=lambda site: not seen.append(site))
    jax.eval_shape(function, PARAMS["in"], X)
    assert [(site.operation, site.shapes) for site in seen] == [
        ("conv_general_dilated", ((1, 8, 32), (1, 8, 3))),
        ("ragged_dot_general", ((1, 32), (1, 32, 16), (1,))),
    ]


def test_a_site_that_was_pickled_with_four_fields():
    stored = (
        b"cjaxcast\nSite\n)\x81(Vsource\nVa.py:1\nVscope\nVhead\nVweight\nVw\nVbackward\nI01\ndb."
    )
    site = pickle.loads(stored)
    assert (site.operation, site.shapes) == ("", ())
    assert {site} == {Site("a.py:1", "head", "w", True)}


def test_audit_gives_one_entry_to_the_casts_of_a_line():
    _, report = jaxcast.audit(lambda *xs: [x.astype(jnp.float16) for x in xs])(X, X[0])
    assert [entry.stats.size for entry in report] == [X.size + X[0].size]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "jaxcast")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "jaxcast"]


def outcomes(lines):
    return [line.split(": ", 2)[2] for line in lines]


def test_the_log_of_simulate(log):
    function = jaxcast.simulate(model, "int8", where=lambda site: site.scope == "first")
    jax.eval_shape(function, PARAMS, X)
    line = model.__code__.co_firstlineno + 2
    assert log()[0].startswith(
        f"simulate: dot_general [8, 32] x [32, 16] at {__file__}:{line} in first with weight "
        "['in']: given Recipe("
    )
    no_weight = "left, since neither operand is a weight"
    assert outcomes(log()[1:]) == [no_weight, no_weight, "left, since it was not picked"]


@pytest.mark.sweep
def test_the_log_of_audit_products(log):
    jaxcast.audit_products(model, "int8")(PARAMS, X)
    assert all(line.startswith("audit_products: ") for line in log())
    assert [it.split()[0] for it in outcomes(log())] == ["given", "left,", "left,", "given"]


def test_the_log_of_dequantizing(log):
    function = jaxcast.dequantizing(lambda p, x: model(p | {"out": jnp.tanh(p["out"])}, x))
    jax.eval_shape(function, jaxcast.tree.quantize(PARAMS, "mxfp4", axis=0), X)
    assert "with weight ['in']" in log()[0]
    assert outcomes(log()) == [
        "takes its Quantized narrow",
        *["left, since neither operand is a Quantized"] * 2,
        "left, since its weight has to be dequantized before it gets there",
    ]
