"""Which leaves of a state `low_precision` keeps from zero. These tests trace, and never compile."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxcast import ScaledFormat, round_to
from jaxcast._training.divisors import find_divisors
from jaxcast._training.state import mirrored_parameters
from jaxcast._training.step import trace_step
from jaxcast.optim import low_precision

KEY, PARAMS = np.uint32([1, 2]), {"w": np.ones((4, 4), np.float32)}

#: The fields that each optimizer divides by, as its published update rule has them.
DIVISORS = {
    **dict.fromkeys(
        """fromage lars lbfgs lion noisy_sgd novograd optimistic_gradient_descent polyak_sgd rprop
        sgd sign_sgd signum sm3 dog dowg momo muon schedule_free_sgd""".split(),  # noqa: SIM905
        "",
    ),
    **dict.fromkeys(
        """adabelief adam adamax adamaxw adamw lamb optimistic_adam_v2 radam rmsprop yogi ademamix
        adopt galore mechanize schedule_free schedule_free_adamw sophia""".split(),  # noqa: SIM905
        "nu",
    ),
    **dict.fromkeys(["dadapt_adamw", "momo_adam", "prodigy"], "exp_avg_sq"),
    "acprop": "mu nu",  # Its mean serves only to centre its second moment.
    "adadelta": "e_g",
    "adafactor": "v",
    "adagrad": "sum_of_squares",
    "adan": "n",
    "amsgrad": "nu nu_max",
    "cocob": "scale subgradients",
    "madgrad": "grad_sum_sq",
    "simplified_ademamix": "n",
}


def loss(params):
    return (params["w"] ** 2).sum()


def divisor_fields(optimizer, **extra):
    update, fields = functools.partial(optax.with_extra_args_support(optimizer).update, **extra), []

    def analyse(params):
        state = optimizer.init(params)
        divisors = find_divisors(trace_step(update, params, state, params))
        assert not divisors.possible
        for position in sorted(divisors.certain & mirrored_parameters(state, params, None).keys()):
            path, _ = jax.tree.leaves_with_path(state)[position]
            fields.append([key.name for key in path if hasattr(key, "name")][-1])

    jax.eval_shape(analyse, PARAMS)
    return " ".join(fields)


@pytest.mark.parametrize("name", DIVISORS)
@pytest.mark.sweep
def test_optax_optimizer(name):
    make = getattr(optax, name, None) or getattr(optax.contrib, name)
    options = {"learning_rate": 0.1, "momentum": 0.9, "key": 0, "base_optimizer": optax.adam(1)}
    optimizer = make(
        **{k: v for k, v in options.items() if k in inspect.signature(make).parameters}
    )
    extra = {"obj_fn": loss} if name == "sophia" else {"value_fn": loss, "grad": PARAMS}
    assert divisor_fields(optimizer, value=1.0, **extra) == DIVISORS[name]


def test_every_optimizer_of_optax_is_listed():
    names = {n for n, f in vars(optax).items() if getattr(f, "__module__", "").endswith(".alias")}
    assert "adam" in names and names - DIVISORS.keys() == {"optimistic_adam"}  # It is deprecated.


@pytest.mark.parametrize(
    ("optimizer", "want"),
    [
        (optax.chain(optax.adam(1), optax.clip_by_global_norm(1), optax.ema(0.9)), "nu"),
        (optax.chain(optax.sgd(1, momentum=0.9), optax.clip_by_block_rms(1)), ""),
        (optax.apply_if_finite(optax.adam(1), 3), "nu"),
        (optax.MultiSteps(optax.adam(1), 2).gradient_transformation(), "nu"),
        (optax.inject_hyperparams(optax.adabelief)(1.0), "nu"),
        (optax.partition({"a": optax.adam(1)}, {"w": "a"}), "nu"),
        (optax.rmsprop(1, centered=True, momentum=0.9), "mu nu"),
    ],
    ids=[
        "clipped adam",
        "clipped sgd",
        "if finite",
        "multi-steps",
        "inject",
        "partition",
        "centred",
    ],
)
def test_wrapped_optimizer(optimizer, want):
    assert divisor_fields(optimizer) == want


def custom(rule):
    """Adam's moments, with `rule(mu, nu)` for an update."""

    def update(grads, state, params):
        _, state = optax.scale_by_adam().update(grads, state)
        return jax.tree.map(rule, state.mu, state.nu), state

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def ratio(mu, nu):
    return mu / jnp.sqrt(nu)


def with_custom_jvp(mu, nu):
    function = jax.custom_jvp(ratio)
    function.defjvps(lambda t, *_: t, None)
    return function(mu, nu)


def with_custom_vjp(mu, nu):
    function = jax.custom_vjp(ratio)
    function.defvjp(lambda *args: (ratio(*args), None), lambda _, g: (g, g))
    return function(mu, nu)


def delay_line(carry):
    """`nu` needs two rounds to reach the divisor."""
    result, near, far, count = carry
    return result / near, far, far, count + 1


def in_while(mu, nu):
    return lax.while_loop(lambda c: c[3] < 2, delay_line, (mu, jnp.ones_like(nu), nu, 0))[0]


def in_scan(mu, nu):
    start = mu, jnp.ones_like(nu), nu, 0
    return lax.scan(lambda carry, _: (delay_line(carry), None), start, length=2)[0][0]


RULES = {
    "jit": jax.jit(ratio),
    "remat": jax.checkpoint(ratio),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "cond": lambda mu, nu: lax.cond(mu.sum() > 0, lambda mu, nu: mu, ratio, mu, nu),
    "map": lambda mu, nu: lax.map(lambda rows: ratio(*rows), (mu, nu)),
    "scan": in_scan,
    "while": in_while,
    "negative power": lambda mu, nu: mu**3.0 * nu**-0.5,
    "reciprocal": lambda mu, nu: mu * jnp.reciprocal(nu),
    "atan2": lambda mu, nu: jnp.arctan2(mu, jnp.sqrt(nu)),
    "logarithm": lambda mu, nu: mu * jnp.exp(-0.5 * jnp.log(nu)),
    "above and below": lambda mu, nu: mu * jnp.sqrt(nu) / (nu + 1e-8),
    "tested": lambda mu, nu: jnp.where(nu - mu**2 > 0, mu / (nu - mu**2), 0),
    "rotated": lambda mu, nu: PARAMS["w"] @ ratio(mu, nu),
    "normalised": lambda mu, nu: ratio(PARAMS["w"] @ mu, nu) / jnp.vdot(mu, mu),
    "scattered": lambda mu, nu: ratio(mu.at[np.array([0, 0])].add(1), nu),
    "barrier": lambda mu, nu: ratio(*lax.optimization_barrier((mu, nu))),
    "rounded": lambda mu, nu: ratio(mu, round_to(nu, "bfloat16")),
}


@pytest.mark.parametrize("name", RULES)
def test_a_division_is_found_wherever_it_lies(name):
    assert divisor_fields(custom(RULES[name])) == "nu"


def test_a_division_that_takes_effect_a_step_later_is_found():
    def update(grads, state, params):
        mu = jax.tree.map(ratio, grads, state.nu)
        return state.mu, state._replace(mu=mu, nu=jax.tree.map(jnp.add, state.nu, grads))

    assert divisor_fields(optax.GradientTransformation(optax.scale_by_adam().init, update)) == "nu"


def test_dividing_by_a_norm_makes_no_divisor():
    assert divisor_fields(custom(lambda mu, nu: mu / nu.sum() / jnp.vdot(nu, nu))) == ""


def through_a_ref(nu):
    ref = jax.new_ref(jnp.zeros_like(nu))
    ref[...] = nu
    return ref[...]


def shapes_after_a_step(inner, state="bfloat16"):
    optimizer = low_precision(inner, key=KEY, state=state)
    return jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), PARAMS)


@pytest.mark.parametrize(
    ("hide", "name"),
    [
        (lambda nu: jax.pure_callback(np.reciprocal, jax.typeof(nu), nu), "pure_callback"),
        (jax.custom_batching.sequential_vmap(lax.rsqrt), "custom_vmap_call"),
        (through_a_ref, "swap"),
    ],
)
def test_what_it_cannot_see_into_gets_a_warning(hide, name):
    words = rf"cannot see into {name}.* state\.nu\['w'\]\. "
    with pytest.warns(match=words) as caught:
        shapes_after_a_step(custom(lambda mu, nu: mu * hide(nu)))
    assert caught[0].filename == __file__


def test_a_state_that_changes_shape_gets_a_warning():
    lazy = optax.GradientTransformation(
        lambda params: [params], lambda grads, state, params: (grads, [grads, grads])
    )
    with pytest.warns(match="changes the shape of its state"):
        _, state = shapes_after_a_step(lazy)
    assert [leaf.dtype for leaf in jax.tree.leaves(state.inner)] == ["bfloat16"] * 2


def test_unsigned_elements_get_a_warning_unless_they_hold_only_divisors():
    unsigned = ScaledFormat("uint8", 4)
    with pytest.warns(match=r"every negative value as zero, and state\[0\]\.mu\['w'\] may"):
        shapes_after_a_step(optax.adam(1), unsigned)
    assert shapes_after_a_step(optax.rmsprop(1), unsigned)[1].inner[0].nu["w"].dtype == "uint8"
