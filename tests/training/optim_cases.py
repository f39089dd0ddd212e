"""Parameters and training loops for the tests of `low_precision`."""

import jax.numpy as jnp
import numpy as np
import optax
from helpers import normal
from jax import lax

from jaxcast import ScaledFormat, tree

KEY, MX = np.uint32([1, 2]), "mxfp8_e4m3"
PARAMS = tree.astype({"w": normal(32, 64), "b2": normal(), "bias": normal(64)}, "bfloat16")
INT8 = ScaledFormat("int8", 32)


def stepper(optimizer, gradient=lambda params, _: params):
    def step(carry, item=None):
        params, state = carry
        updates, state = optimizer.update(gradient(params, item), state, params)
        return (optax.apply_updates(params, updates), state), updates

    return step


def run(optimizer, params, steps, **options):
    start = params, optimizer.init(params)
    return lax.scan(stepper(optimizer, **options), start, jnp.arange(steps))
