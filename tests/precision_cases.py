"""Programs that rest on other people's code: SciPy's algebra in JAX, Diffrax and Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

POINTS = np.linspace(0, 1, 24, dtype=np.float32)


def gaussian_process(scales, points):
    """The negative log-likelihood, of a kernel matrix with a condition number near 1e5."""
    distances = points[:, None] - points
    kernel = scales[0] * jnp.exp(-0.5 * (distances / scales[1]) ** 2) + 1e-4 * jnp.eye(len(points))
    values = jnp.sin(6 * points)
    return -jax.scipy.stats.multivariate_normal.logpdf(values, 0 * values, kernel)


def decay(rate, adaptive=True):
    """Solves y' = -rate * y from y(0) = 1, and gives y at times 0.5 and 1."""
    diffrax = pytest.importorskip("diffrax", exc_type=ImportError)
    controller = diffrax.PIDController(1e-6, 1e-6) if adaptive else diffrax.ConstantStepSize()
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, rate: -rate * y),
        diffrax.Bosh3(),
        t0=0.0,
        t1=1.0,
        dt0=1 / 16,
        y0=jnp.ones_like(rate),
        args=rate,
        saveat=diffrax.SaveAt(ts=jnp.array([0.5, 1.0])),
        stepsize_controller=controller,
        max_steps=256,
    )
    return solution.ys


def flax_model():
    """The function of a small network, its parameters and a batch."""
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)
    model = linen.Sequential([linen.Dense(8), linen.LayerNorm(), linen.gelu, linen.Dense(2)])
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 8), np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(lambda it: rng.standard_normal(it.shape, np.float32), shapes)
    return model.apply, params, x


def with_the_flag(function, *args):
    """What a program with `jax_enable_x64` gives for these arguments, as NumPy arrays."""
    wide = jax.tree.map(lambda x: x.astype(np.result_type(x, np.float64)), jax.device_get(args))
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(function)(*wide))


def relative_error(got, want):
    return np.linalg.norm(np.float64(got) - want) / np.linalg.norm(want)


def line_of(function, offset):
    """The source of a line, counted from the function's `def`."""
    code = function.__code__
    return f"{code.co_filename}:{code.co_firstlineno + offset}"
