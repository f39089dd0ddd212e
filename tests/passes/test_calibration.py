"""The values that `quantize_weights` chooses, and the statistics that it chooses them by."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calibration_cases import (
    INT4,
    assert_same_bits,
    by_weight,
    change,
    correlated,
    dense,
    linear,
    normal,
)
from jax import lax

import jaxcast
from jaxcast import ScaledFormat, quantize_weights
from jaxcast._passes.calibrate import calibration, feedback, grids, statistics

sweep = pytest.mark.sweep
W, STACK = normal(64, 16, seed=1), normal(4, 64, 16, seed=2)
X, HELD_OUT = correlated(512, 64), correlated(512, 64, seed=1)


def gptq(weights, gram, steps):
    """Algorithm 1 of Frantar et al. (2022), a column at a time, with the strongest inputs first."""
    order = np.argsort(-np.diag(gram))
    w = np.float64(weights.T[:, order])
    upper = np.linalg.cholesky(np.linalg.inv(np.float64(gram[order][:, order]))).T
    for j, step in enumerate(steps[order]):
        rounded = np.clip(np.rint(w[:, j] / step), -8, 7) * step
        w[:, j:] -= np.outer((w[:, j] - rounded) / upper[j, j], upper[j, j:])
    return w.T[np.argsort(order)]


def test_the_first_sweep_is_gptq_and_each_later_one_does_better():
    gram = X.T @ X
    gram += np.float32(0.01 * np.diag(gram).mean() * np.eye(64))
    steps = np.repeat(np.abs(W).reshape(2, 32, 16).max(1) / 7, 32, 0)

    @jax.jit
    def sweeps(gram):
        def rounded(row, step):
            return jnp.clip(jnp.rint(row / step), -8, 7) * step

        run = functools.partial(feedback.fed_forward, rounded, jnp.asarray(W), jnp.asarray(steps))
        return [run(feedback.factors_of(gram), refinements) for refinements in range(3)]

    results = jax.device_get(sweeps(gram))
    np.testing.assert_array_equal(
        np.rint(results[0] / steps), np.rint(gptq(W, gram, steps) / steps)
    )
    first, second, third = (np.trace((it - W).T @ gram @ (it - W)) for it in results)
    assert first > second >= third


def test_the_search_clips_the_end_of_a_block_that_costs_less():
    """Two blocks of 17 whole numbers, of which 4 bits hold all but one."""
    x = np.tile(np.arange(-8, 9, dtype=np.float32)[:, None], 2)
    costs = np.float32(x != [8, -8])
    usual = grids.Grid(jnp.full(2, 1 / 1.15, np.float32), jnp.zeros(2, np.float32))
    best = grids.best_scales(INT4, jnp.asarray(x), jnp.asarray(costs), usual, None)
    assert best.step.tolist() == [1, 1]
    assert best.zero_point.tolist() == [0, -1]


@pytest.mark.sweep
def test_it_beats_plain_gptq_on_inputs_that_it_has_not_seen():
    q, _ = quantize_weights(linear, W, [X], ScaledFormat("int4", 32))
    gram = X.T @ X
    steps = np.repeat(np.abs(W).reshape(2, 32, 16).max(1) / 7, 32, 0)
    plain = gptq(W, gram + 0.01 * np.diag(gram).mean() * np.eye(64), steps)
    assert change(HELD_OUT @ dense(q), HELD_OUT @ W) < 0.95 * change(HELD_OUT @ plain, HELD_OUT @ W)


@pytest.mark.parametrize(
    "format",
    [
        INT4,
        "nvfp4",
        pytest.param("mxfp4", marks=sweep),
        pytest.param(ScaledFormat("int8", -1), marks=sweep),
        pytest.param(ScaledFormat("float8_e4m3fn"), marks=sweep),
        pytest.param(ScaledFormat("float8_e5m2", (24, 24), scale="float16"), marks=sweep),
        pytest.param(ScaledFormat("uint2", 24, zero_point=True), marks=sweep),
    ],
    ids=str,
)
def test_each_format_halves_the_error(format):
    q, (entry,) = quantize_weights(linear, W, [X[:256], X[256:]], format)
    axis = -1 if isinstance(getattr(format, "block", 0), tuple) else -2
    nearest = jaxcast.quantize(W, format, axis=axis)
    assert jax.tree.structure(q) == jax.tree.structure(nearest)
    exact = HELD_OUT @ W
    assert change(HELD_OUT @ dense(q), exact) < 0.5 * change(HELD_OUT @ dense(nearest), exact)
    assert entry.error == pytest.approx(change(X @ dense(q), X @ W), rel=1e-3)
    assert entry.amax == np.abs(X).max()


def test_inputs_of_equal_sizes_are_still_correlated():
    sizes = X.std(0)
    q, _ = quantize_weights(linear, W, [X[:256] / sizes], "int4")
    x, nearest = HELD_OUT / sizes, np.asarray(jaxcast.fake_quantize(W, INT4, axis=0))
    assert change(x @ dense(q), x @ W) < 0.5 * change(x @ nearest, x @ W)


def _padded(rows):
    return np.pad(rows, [(0, 256 - len(rows)), (0, 0)])


@pytest.mark.parametrize(
    "x",
    [
        np.zeros((256, 64), np.float32),
        np.ones((256, 64), np.float32),
        _padded(normal(1, 64)),
        _padded(normal(16, 64)),
        normal(256, 64),
        np.tile(normal(4, 64), (64, 1)),
        normal(256, 64) * (np.arange(64) < 3),
        X[:256] * np.float32(1e30),
        X[:256] * np.float32(1e-30),
    ],
    ids=["zeros", "ones", "one", "few", "unrelated", "repeated", "dead", "huge", "tiny"],
)
def test_poor_inputs_do_no_harm(x):
    """On inputs with no structure, a product's error is that of the weights themselves."""
    q, _ = quantize_weights(linear, W, [x], "int4")
    assert change(dense(q), W) <= change(jaxcast.fake_quantize(W, INT4, axis=0), W)


@pytest.mark.parametrize("size", [0, 1e-25, 1e25])
def test_the_size_of_the_weights_does_not_matter(size):
    w = W * np.float32(size)
    q, (entry,) = quantize_weights(linear, w, [X[:256]], "int4")
    _, (usual,) = quantize_weights(linear, W, [X[:256]], "int4")
    assert entry.error == pytest.approx(usual.error if size else 0, rel=0.2)
    assert size or not dense(q).any()


def _scanned(w, x):
    return lax.scan(lambda _, pair: (None, pair[1] @ pair[0]), None, (w, x), reverse=True)[1]


def _gathered(w, x):
    chosen = np.tile([3, 1, 0, 2], 128).reshape(256, 2)
    rows = x[chosen, np.arange(512).reshape(256, 2) // 4]
    return jnp.einsum("tkd,tkdf->tkf", rows, w[chosen])


def _ragged(w, x):
    """The rows past the last group are not read."""
    rows = jnp.concatenate([x[0, :100], x[1], x[1], x[2, :111], x[3], jnp.full((9, 64), np.nan)])
    return lax.ragged_dot(rows, w, jnp.array([100, 256, 111, 128]))[:-9]


STACKS = {
    "scan": _scanned,
    "batched": lambda w, x: x @ w,
    "gather": _gathered,
    "ragged": _ragged,
    "indexed": lambda w, x: jnp.stack([x[i] @ w[i] for i in (2, 0, 3, 1)]),
    "fori": lambda w, x: lax.fori_loop(0, 4, lambda i, y: y.at[i].set(x[i] @ w[i]), x[..., :16]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=sweep if i > 3 else ()) for i, it in enumerate(STACKS)]
)
def test_each_matrix_of_a_stack_has_its_own_inputs(name):
    fn = STACKS[name]
    x, held_out = (
        jnp.asarray(np.stack([correlated(128, 64, seed=seed + i, mixing=i) for i in range(4)]))
        for seed in (0, 10)
    )
    q, (entry,) = quantize_weights(fn, STACK, [x], "int4")
    new, held_out = dense(q), np.asarray(held_out)
    nearest = np.asarray(jaxcast.fake_quantize(STACK, INT4, axis=1))
    for rows, w, ours, theirs in zip(held_out, STACK, new, nearest, strict=True):
        assert change(rows @ ours, rows @ w) < 0.6 * change(rows @ theirs, rows @ w)
    results = jax.jit(fn)(new, x), jax.jit(fn)(STACK, x)
    errors = list(map(change, *results)) if name == "scan" else change(*results)
    assert entry.error == pytest.approx(errors, rel=1e-3)


def _in_a_loop(w, x):
    def step(loop):
        count, w, y = loop
        return count + 1, w, y.at[count].set(jax.checkpoint(linear)(w, x.reshape(2, -1, 64)[count]))

    return lax.while_loop(lambda loop: loop[0] < 2, step, (0, w, jnp.zeros((2, 128, 16))))[2]


MOVES = {
    "reordered": lambda w, x: x @ w.reshape(8, 8, 16).swapaxes(0, 1).reshape(64, 16)[::-1],
    "on the left": lambda w, x: jax.vmap(lambda row: w.T @ row)(x),
    "two halves": lambda w, x: jnp.stack([x[:, 32:] @ w[:32], x[:, :32] @ w[32:]]),
    "split": lambda w, x: jnp.stack([x[:, :32] @ part for part in jnp.split(w, 2)]),
    "padded": lambda w, x: x @ jnp.pad(w[:60], [(3, 1), (0, 2)]),
    "repeated": lambda w, x: jnp.tile(x, 2) @ jnp.tile(w, (2, 3)),
    "one axis, several matrices": lambda w, x: x.reshape(4, -1, 16) @ w.reshape(4, 16, 16),
    "in a loop": _in_a_loop,
    "in a branch": lambda w, x: lax.cond(x[0, 0] < 1e9, lambda: x @ w, lambda: (x + 9) @ w),
}


@sweep
@pytest.mark.parametrize("name", MOVES)
def test_the_statistics_follow_each_move(name):
    """The reported error comes from the statistics alone, so it is right only if they are."""
    fn, x = MOVES[name], X[:256]
    q, (entry,) = quantize_weights(fn, W, [x], "int4")
    assert entry.error == pytest.approx(change(jax.jit(fn)(dense(q), x), jax.jit(fn)(W, x)), 1e-3)


@sweep
def test_leaves_that_are_joined():
    def fn(params, x):
        gates = x[0] @ jnp.concatenate([params["a"], params["b"]], 1)
        return gates[:, :16], gates[:, 16:], *_scanned(jnp.stack([params["c"], params["d"]]), x[1:])

    params, x = dict(zip("abcd", STACK, strict=True)), correlated(3, 128, 64)
    small, report = quantize_weights(fn, params, [x], "int4")
    errors = map(change, jax.jit(fn)(dense(small), x), jax.jit(fn)(params, x))
    assert [by_weight(report)[f"['{it}']"].error for it in "abcd"] == pytest.approx([*errors], 1e-3)


@sweep
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution(groups):
    def fn(kernel, images):
        options = {"lhs_dilation": (1, 2), "rhs_dilation": (2, 1), "feature_group_count": groups}
        return lax.conv_general_dilated(images, kernel, (2, 1), [(1, 2), (-1, 3)], **options)

    kernel, images = normal(8, 16, 3, 2), correlated(4, 9, 7, 16 * groups).transpose(0, 3, 1, 2)
    q, (entry,) = quantize_weights(fn, kernel, [images], "int8")
    assert q.scale.shape == (8, 1, 1, 1)
    assert entry.error == pytest.approx(change(fn(dense(q), images), fn(kernel, images)), 1e-3)


def _two_stacks(params, x):
    return _scanned(params["q"], x), _scanned(params["k"], x), x[0] @ params["head"]


@pytest.fixture
def peaks(monkeypatch):
    """The bytes of each pass's statistics."""
    sizes, gathered = [], calibration._gathered

    def noting(*arguments):
        found = gathered(*arguments)
        sizes.append(sum(x.nbytes for x in jax.tree.leaves(found)))
        return found

    monkeypatch.setattr(calibration, "_gathered", noting)
    return sizes


@sweep
def test_several_passes_give_the_bits_of_one(monkeypatch, peaks):
    params, x = {"q": STACK, "k": -STACK, "head": W}, correlated(4, 128, 64)
    once, _ = quantize_weights(_two_stacks, params, iter([x, 2 * x]), "int4")
    monkeypatch.setattr(calibration, "LEAST_LIMIT", 60_000)
    several, _ = quantize_weights(_two_stacks, params, iter([x, 2 * x]), "int4")
    assert len(peaks) > 2 and peaks[0] > 60_000 >= max(peaks[1:])
    assert_same_bits(once, several)


@sweep
def test_a_matrix_whose_statistics_would_not_fit(monkeypatch, peaks):
    monkeypatch.setattr(calibration, "LEAST_LIMIT", 150_000)
    w, x = normal(160, 16), correlated(1024, 160)
    q, _ = quantize_weights(linear, w, [x[:512]], "int4")
    assert peaks[0] < 160 * 160 * 4 / 2
    nearest, x = np.asarray(jaxcast.fake_quantize(w, INT4, axis=0)), x[512:]
    assert change(x @ dense(q), x @ w) < 0.6 * change(x @ nearest, x @ w)


def test_weights_with_one_input_share_their_statistics(peaks):
    def fn(params, x):
        return [x.astype(jnp.bfloat16) @ w for w in params[:3]], x[:, ::-1] @ params[3]

    small, report = quantize_weights(fn, list(STACK), [X[:256]], "int4")
    assert peaks[0] < 3 * 64 * 64 * 4
    x = X[:256, ::-1]
    error = change(x @ dense(small[3]), x @ STACK[3])
    assert by_weight(report)["[3]"].error == pytest.approx(error, 1e-3)


def test_distinct_rows_are_counted(monkeypatch):
    counts, factorized = [], calibration.layers.factorized

    def noting(found, *rest):
        counts.append(float(statistics.distinct_rows(found.seen)[0]))
        return factorized(found, *rest)

    monkeypatch.setattr(calibration.layers, "factorized", noting)
    signs = np.sign(X[:256] * normal(256, 64))
    quantize_weights(linear, W, [signs, signs[::-1], -signs], "int4")
    assert counts == [pytest.approx(512, rel=0.1)]


def _by_shards(mesh):
    def local(w, x):
        return _scanned(lax.all_gather(w, "model", axis=1, tiled=True), x)

    specs = jax.P(None, "model"), jax.P(None, "data")
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)


@sweep
@pytest.mark.parametrize(
    ("kind", "spec", "format"),
    [
        ("Auto", jax.P("data", "model"), ScaledFormat("int2", 16, zero_point=True)),
        ("Explicit", jax.P(None, None, "model"), "nvfp4"),
        ("shard_map", jax.P(None, "model"), "nvfp4"),
    ],
)
def test_sharded_weights_keep_their_sharding_and_their_quality(kind, spec, format):
    axis_type = jax.sharding.AxisType.Auto if kind == "Auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    x = correlated(4, 128, 64)
    _, (plain,) = quantize_weights(_scanned, STACK, [x], format)
    with jax.set_mesh(mesh):
        w, batch = jax.device_put(STACK, spec), jax.device_put(x, jax.P(None, "data"))
        fn = (
            _by_shards(mesh)
            if kind == "shard_map"
            else jax.jit(_scanned, in_shardings=(w.sharding, batch.sharding))
        )
        q, (entry,) = quantize_weights(fn, w, [batch, batch], format)
    assert q.data.sharding.is_equivalent_to(w.sharding, 3)
    assert q.scale.sharding.is_equivalent_to(w.sharding, 3)
    errors = list(map(change, x @ dense(q), x @ STACK))
    assert errors == pytest.approx(entry.error, rel=1e-3)
    assert errors == pytest.approx(plain.error, rel=0.1)


@sweep
def test_a_wide_matrix_has_only_half_of_its_statistics_computed():
    w, x = normal(520, 4), correlated(64, 520)
    q, (entry,) = quantize_weights(linear, w, [x], "int8")
    assert entry.error == pytest.approx(change(x @ dense(q), x @ w), rel=1e-2)
