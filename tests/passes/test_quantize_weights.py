"""Which leaves `quantize_weights` picks and along which axes, its report, and its errors."""

import io
import logging
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calibration_cases import (
    INT4,
    assert_same_bits,
    assert_stays_narrow,
    by_weight,
    correlated,
    dense,
    linear,
    normal,
)
from jax import lax

import jaxcast
from jaxcast import Quantized, ScaledFormat, quantize_weights
from jaxcast._passes.calibrate import calibration

W, X = normal(64, 16, seed=1), correlated(256, 64)


def nearest(fn, params, x, format="int8", **options):
    return quantize_weights(fn, params, [x], format, calibrate=False, **options)


def _conv(kernel, x):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x.reshape(1, 16, 16, 64), kernel, (1, 1), "SAME", None, None, numbers
    )


def _under_scan(w, x):
    return lax.scan(lambda _, w: (None, x @ w.T), None, w)[1]


@pytest.mark.parametrize(
    ("fn", "shape", "block", "scale_shape"),
    [
        (lambda w, x: jnp.einsum("td,dhs->ths", x, w), (64, 2, 32), 32, (2, 2, 32)),
        (
            lambda w, x: jnp.einsum("ths,hsd->td", x.reshape(-1, 2, 32), w),
            (2, 32, 8),
            -1,
            (1, 1, 8),
        ),
        (lambda w, x: x @ w.reshape(64, 8), (2, 32, 8), 32, (2, 1, 8)),
        (lambda w, x: x @ w.astype(jnp.bfloat16).T, (2, 64), (2, 32), (1, 2)),
        (_conv, (3, 3, 64, 4), 32, (3, 3, 2, 4)),
        (_conv, (3, 3, 64, 4), -1, (1, 1, 1, 4)),
        (_under_scan, (3, 8, 64), None, (3,)),
        (
            lambda w, x: jnp.einsum("td,tdf->tf", x, w[x[:, :3].argmax(1)]),
            (3, 64, 8),
            -1,
            (3, 1, 8),
        ),
    ],
)
def test_blocks_lie_along_the_summed_axes(fn, shape, block, scale_shape):
    q, _ = nearest(fn, normal(*shape), X, ScaledFormat("int8", block))
    assert q.scale.shape == scale_shape
    assert_stays_narrow(fn, q, X)


def test_without_calibration_the_values_are_quantize_s_and_nothing_runs():
    def fn(w, x):
        jax.debug.callback(pytest.fail, "It ran.")
        return x @ w

    def batches():
        yield jax.ShapeDtypeStruct(X.shape, X.dtype)
        pytest.fail("It read a second batch.")

    q, (entry,) = quantize_weights(fn, W, batches(), "int4", calibrate=False)
    assert_same_bits(q, jaxcast.quantize(W, INT4, axis=0))
    assert (entry.format, entry.bits, entry.amax, entry.error) == (INT4, 4.625, None, None)


@pytest.mark.sweep
def test_weights_with_one_input_share_a_tensor_scale_in_each_layer():
    def layer(x, w):
        gate, up = (x.astype(jnp.bfloat16) @ w[name] for name in ("gate", "up"))
        return x + jnp.tile(jnp.tile(gate * up, 4) @ w["down"], 4), None

    stack = np.stack([W, W / 100])
    params = {"gate": stack, "up": 3 * stack, "down": stack}
    small, _ = nearest(lambda params, x: lax.scan(layer, x, params), params, X, "nvfp4")
    for name, largest in {"gate": "up", "up": "up", "down": "down"}.items():
        expected = np.abs(params[largest]).max((1, 2)) / np.float32(448 * 6)
        np.testing.assert_array_equal(small[name].tensor_scale, expected)
    assert_same_bits(small["down"][1], jaxcast.quantize(stack[1], "nvfp4", axis=0))


def _everything(params, x):
    x = x + params["table"][jnp.zeros(len(x), int)] + params["positions"][:1]
    x, _ = lax.scan(lambda x, gain: (x * gain, None), x, params["gains"])
    cache = lax.dynamic_update_slice(params["cache"], x[:1].T, (0, 0))
    return (
        x @ params["weight"],
        x @ cache,
        lax.top_k(x @ params["router"], 2),
        x @ (2 * params["scaled"]),
        params["left"].T @ params["right"],
        x @ params["flat"].reshape(16, 64).T,
        x @ params["unwanted"],
        x @ params["narrow"].astype(jnp.float32),
        x @ params["done"],
    )


def test_each_leaf_that_is_left_has_its_reason(caplog):
    reasons = {
        "weight": "",
        "table": "only looked up",
        "positions": "weight of no product",
        "gains": "weight of no product",
        "cache": "weight of no product",
        "router": "arithmetic: it reaches sort or top_k",
        "scaled": "arithmetic changes it",
        "left": "both operands",
        "right": "both operands",
        "flat": "cannot be followed",
        "unwanted": "where did not pick",
        "narrow": "would not become smaller",
        "done": "quantized already",
    }
    params = dict.fromkeys(reasons, W) | dict.fromkeys(["table", "positions", "gains"], W.T)
    params |= {"narrow": W.astype("float8_e4m3fn"), "done": jaxcast.quantize(W, INT4, axis=0)}
    params |= {"bias": W[0], "steps": np.zeros((2, 2), int), "name": "model"}
    with caplog.at_level(logging.INFO, "jaxcast"):
        small, report = nearest(
            _everything, params, X, where=lambda it: "unwanted" not in it.weight
        )
    assert len(report) == len(reasons) and report[0].weight == "['weight']"
    for name, words in reasons.items():
        entry = by_weight(report)[f"['{name}']"]
        assert words in entry.reason and (entry.format is None) == bool(words) == bool(entry.reason)
    assert [name for name in params if small[name] is not params[name]] == ["weight"]
    assert params["weight"] is W
    assert "with weight ['router']: left, since its product is arithmetic" in caplog.text


def test_a_format_for_each_site():
    formats = {"[0]": "int8", "[1]": None, "[2]": "int4"}
    fn = lambda params, x: [x @ w for w in params]  # noqa: E731
    small, report = nearest(fn, [W] * 3, X, lambda site: formats[site.weight])
    assert (small[0].format, small[2].format) == (ScaledFormat("int8", -1), INT4) and small[1] is W
    assert repr(report).splitlines() == [
        "weight  format                     bits",
        "[0]     int8, by output            8.50",
        "[2]     int4, blocks of 32         4.62",
        "[1]     left: its format is None  32.00",
        "Quantized 2 of 3 leaves, to 6.56 bits. In all, 12.3 kB became 5.8 kB.",
    ]
    assert "<td" in report._repr_html_() and "Quantized 2 of 3" in report._repr_html_()


def test_a_weight_that_is_summed_along_both_axes():
    q, report = nearest(lambda w, x: x @ w @ w.T, W, X)
    assert q.axis == -2 and "quantized for the first" in report[0].note
    assert report[0].note in repr(report)


def test_a_parameter_that_starts_a_loop_is_no_weight():
    def fn(params, x):
        return lax.scan(lambda h, row: (jnp.tile(h @ params["w"], 4) + row, None), params["h"], x)

    small, _ = nearest(fn, {"h": W.T, "w": W}, X)
    assert isinstance(small["w"], Quantized) and not isinstance(small["h"], Quantized)


def test_a_weight_that_goes_out_of_sight_gets_a_warning():
    def fn(params, x):
        return x @ params[0], jax.pure_callback(linear, X[:, :16], params[1], x)

    with pytest.warns(UserWarning, match=r"leaves \[1\]: it goes into pure_callback"):
        nearest(fn, [W, W], X)


@pytest.mark.sweep
def test_batches_of_any_shape_from_a_loader_that_uses_its_buffer_again():
    def fn(w, batch):
        return (batch["x"] * batch["factor"]) @ w

    def loader():
        buffer = X.copy()
        yield {"x": buffer, "factor": 2}
        buffer[:] = 0
        yield {"x": buffer[:0], "factor": 1}

    _, (entry,) = quantize_weights(fn, W, loader(), "int4")
    assert entry.amax == 2 * np.abs(X).max()


def test_the_same_call_gives_the_same_bits_and_shows_progress_on_a_terminal(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    bar = calibration.tqdm
    monkeypatch.setattr(
        calibration, "tqdm", lambda *a, **options: bar(*a, **options | {"delay": 0})
    )
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    first, _ = quantize_weights(linear, W, [X], "int4")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert_same_bits(first, quantize_weights(linear, W, [X], "int4")[0])
    assert "Running the model" in terminal.getvalue() and "Rounding" in terminal.getvalue()


def _spoilt(x, value):
    x = x.copy()
    x[3, 5] = value
    return x


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"fn": None}, TypeError, "needs a function"),
        ({"format": "int3"}, ValueError, "'int4'.*'nvfp4'"),
        ({"format": jnp.int8}, ValueError, "has no scale"),
        ({"format": lambda site: "int3"}, ValueError, r"At leaf \['w'\].*int3"),
        ({"format": ScaledFormat("int8", (2, 2, 2))}, ValueError, r"At leaf \['w'\].*fewer sizes"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": {"x": X}}, TypeError, r"write \[batch\]"),
        ({"batches": None}, TypeError, r"write \[batch\]"),
        ({"batches": [jax.ShapeDtypeStruct(X.shape, X.dtype)]}, TypeError, "calibrate=False"),
        ({"batches": [X, _spoilt(X, np.nan)]}, ValueError, r"input of \['w'\].*on batch 1"),
        ({"params": {"w": _spoilt(W, -np.inf)}}, ValueError, r"weight \['w'\] holds NaN"),
        ({"params": {"w": _spoilt(W, np.nan)}, "calibrate": False}, ValueError, r"\['w'\] holds"),
        ({"fn": lambda params, x: x @ W}, ValueError, r"no weight.*\['w'\] is left"),
        ({"where": lambda site: False}, ValueError, "where did not pick"),
        ({"calibrate": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_input(changes, kind, words):
    call = {"fn": lambda params, x: x @ params["w"], "params": {"w": W}, "batches": [X]}
    call = call | {"format": "int4"} | changes
    positional = [call.pop(name) for name in ("fn", "params", "batches", "format")]
    with pytest.raises(kind, match=words):
        quantize_weights(*positional, **call)


def test_it_cannot_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: nearest(linear, w, X)[0])(W)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_weight_stays_narrow_through_a_jit_that_names_its_sharding(kind):
    mesh = jax.make_mesh((2,), ("model",), (kind,))
    columns, everywhere = (jax.NamedSharding(mesh, it) for it in (jax.P(None, "model"), jax.P()))
    fn, x = jax.jit(linear, in_shardings=(columns, everywhere)), jax.device_put(X, everywhere)
    q, _ = nearest(fn, jax.device_put(W, columns), x)
    assert_stays_narrow(fn, q, x)
    np.testing.assert_allclose(jaxcast.dequantizing(fn)(q, x), X @ dense(q), atol=1e-3)
