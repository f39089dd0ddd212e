"""`audit_products` measures each product alone, on the inputs that it has in the plain model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cpu_mesh, normal
from jax import lax

from jaxcast import Recipe, audit_products, reference

RECIPE = Recipe(None, "float8_e5m2", None)
X = normal(4, 8)
PARAMS = {
    "layers": normal(3, 8, 8, seed=1) / 2,
    "head": normal(8, 2, seed=2).astype("f2").astype("f4"),
}


def model(params, x):
    with jax.named_scope("<body>"):
        x = lax.scan(lambda x, w: (jnp.sin(x @ w) * 3, None), x, params["layers"], reverse=True)[0]
    return (params["head"].T @ x.T) @ x


def expected(x, w):
    change = x @ reference.astype(w, "float8_e5m2").astype("f8") - x @ w
    return np.abs(x).max(), np.linalg.norm(change) / np.linalg.norm(x @ w)


def check(function):
    result, report = audit_products(function, RECIPE)(PARAMS, X)
    x, layers = X.astype("f8"), []
    for w in PARAMS["layers"][::-1]:
        layers.insert(0, expected(x, w))
        x = np.sin(x @ w) * 3
    entries = {entry.weight: entry for entry in report}
    for name, want in (
        ("['layers']", np.transpose(layers)),
        ("['head']", expected(x, PARAMS["head"])),
    ):
        np.testing.assert_allclose((entries[name].amax, entries[name].error), want, 1e-3)
    return result, report


@pytest.mark.sweep
def test_each_layer_of_a_scan_is_told_apart():
    result, report = check(model)
    np.testing.assert_allclose(result, jax.jit(model)(PARAMS, X), 1e-5)
    assert len(report) == 2 and np.max(report[0].error) > np.max(report[1].error)
    assert all(entry.source.startswith(__file__) for entry in report)
    assert "<body>" in repr(report) and "worst iteration" in repr(report)
    assert "&lt;body&gt;" in report._repr_html_() and "<body>" not in report._repr_html_()


def test_shards_are_added_up():
    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P("a")}
    check(jax.shard_map(model, mesh=cpu_mesh(), **specs))


@pytest.mark.sweep
def test_nested_scans_loops_and_branches():
    def function(w, x):
        grid = lax.map(lambda ws: lax.map(lambda w: x @ w, ws), jnp.stack([w, w]))
        looped = lax.while_loop(lambda x: x[0, 0] > 1, lambda x: x / 2 + 0 * (x @ w[0]), 4 + 0 * x)
        return grid, looped, lax.cond(x[0, 0] > 99, lambda: x @ w[1], lambda: x)

    _, report = audit_products(function, RECIPE)(PARAMS["layers"], X)
    grid, looped, skipped = sorted(report, key=lambda entry: entry.source)
    want = [expected(X, w)[1] for w in PARAMS["layers"]]
    np.testing.assert_allclose(grid.error, [want, want], 1e-3)
    assert (looped.amax, skipped.amax, skipped.error) == (4, 0, 0)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_sizes_whose_squares_leave_float32(size):
    w = PARAMS["layers"][0]
    (entry,) = audit_products(lambda w, x: x @ w, RECIPE)(w, X * np.float32(size))[1]
    assert entry.error == pytest.approx(expected(X, w)[1], 1e-3)


def test_a_result_that_is_not_finite_comes_first():
    function = lambda w, x: (x @ w[0], x.at[0, 0].set(np.inf) @ w[1])  # noqa: E731
    worst, _ = audit_products(function, RECIPE)(PARAMS["layers"], jnp.ones((2, 8)))[1]
    assert np.isnan(worst.error) and worst.amax == 1


@pytest.mark.sweep
def test_a_recipe_that_needs_a_key_only_for_gradients():
    (entry,) = audit_products(lambda w, x: x @ w, "nvfp4")(PARAMS["head"], X)[1]
    assert 0.02 < entry.error < 0.5


def test_no_product():
    with pytest.raises(ValueError, match="audit_products found no product"):
        audit_products(lambda w, x: w * x, RECIPE)(X, X)
