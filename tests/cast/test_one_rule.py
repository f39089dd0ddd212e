"""The one rule, over drawn pairs, modes and values, against exact fractions."""

import math
import random

import jax
import numpy as np
import pytest
from helpers import NAMES, assert_same, by_fractions, hard
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcast import astype
from jaxcast._backends import choice, libraries
from jaxcast._formats.formats import FORMATS, Float
from jaxcast._selfcheck import samples

SIZE = 24


@st.composite
def values_of(draw, source):
    """Any bits at all, beside values at the targets' ties and ends."""
    bits, near_ties = FORMATS[source].bits, hard(source)
    codes = draw(st.lists(st.integers(0, 2**bits - 1), min_size=SIZE // 2, max_size=SIZE // 2))
    places = np.random.default_rng(draw(st.integers(0, 2**32))).choice(near_ties.size, SIZE // 2)
    return np.concatenate([np.array(codes, f"uint{max(bits, 8)}").view(source), near_ties[places]])


def by_the_rule(value, target, mode, noise):
    """What the rule makes of any Python number."""
    format, nan = FORMATS[target], mode.get("nan")
    if value != value:
        return nan if nan is not None else math.nan if format.has_nan or target == "bool" else 0
    if target == "bool":
        return value != 0
    if not math.isinf(value):
        return by_fractions(value, target, mode["rounding"], mode["overflow"], noise)
    if mode["overflow"] == "wrap":
        return 0
    if mode["overflow"] == "saturate" or not format.has_nan:
        return format.max if value > 0 else format.min
    return value if format.has_inf else math.nan


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["auto", "stablehlo", "inline", "custom_call"])
@settings(max_examples=50)
@given(data=st.data())
def test_a_drawn_cast_follows_the_rule(backend, data):
    if backend == "custom_call" and not libraries.is_usable(choice.platform_of(jax.devices()[0])):
        pytest.skip("the native library for this platform is not built")
    # One seed picks the cast, since Hypothesis would favour the first of each list.
    rng = random.Random(f"{backend} {data.draw(st.randoms(use_true_random=True)).random()}")
    source, target = rng.choice(NAMES), rng.choice(NAMES)
    mode = rng.choice(list(samples.every_mode(FORMATS[target])))
    if isinstance(FORMATS[source], Float) and rng.random() < 0.3:
        mode["nan"] = rng.choice([1, FORMATS[target].max])
    x, bits = data.draw(values_of(source)), samples.random_bits(SIZE)

    def cast(x, bits):
        return astype(x, target, **samples.with_bits(mode, bits), backend=backend)

    with jax.enable_x64(True):
        got = (jax.jit(cast) if rng.random() < 0.5 else cast)(x, bits)
    with np.errstate(invalid="ignore"):
        numbers = (x.astype(float) if "float" in source else x).tolist()
    want = [by_the_rule(v, target, mode, r) for v, r in zip(numbers, bits, strict=True)]
    assert_same(got, np.array(want, target), x)
