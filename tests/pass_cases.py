"""Every pass, set so that it changes nothing in a function of values that bfloat16 holds."""

import pytest

import jaxcast


def without_report(wrapped):
    return lambda *args, **kwargs: wrapped(*args, **kwargs)[0]


#: These may be transformed, and put inside one another.
INNER_PASSES = {
    "harden": jaxcast.harden,
    "simulate": lambda fn: jaxcast.simulate(fn, jaxcast.Recipe(None, "bfloat16", None)),
    "autocast": jaxcast.autocast,
    "dequantizing": jaxcast.dequantizing,
    "emulate": lambda fn: jaxcast.emulate(fn, jaxcast.FloatFormat(8, 20)),
}
PASSES = INNER_PASSES | {
    "audit": lambda fn: without_report(jaxcast.audit(fn)),
    "audit_products": lambda fn: without_report(jaxcast.audit_products(fn, "mxfp8")),
}
each_pass = pytest.mark.parametrize("wrap", PASSES.values(), ids=PASSES)

#: Under this a dropout draws other numbers, and `autocast` finds no float32 product.
WIDE = {"in_float64": jaxcast.in_float64}
#: `audit_rounding` compiles two programs, where the others compile one.
CALLS = PASSES | WIDE | {"audit_rounding": lambda fn: without_report(jaxcast.audit_rounding(fn))}
each_call = pytest.mark.parametrize("wrap", CALLS.values(), ids=CALLS)
each_inner_pass = pytest.mark.parametrize(
    "wrap", (INNER_PASSES | WIDE).values(), ids=INNER_PASSES | WIDE
)
