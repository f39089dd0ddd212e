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
}
PASSES = INNER_PASSES | {
    "audit": lambda fn: without_report(jaxcast.audit(fn)),
    "audit_products": lambda fn: without_report(jaxcast.audit_products(fn, "mxfp8")),
}
each_pass = pytest.mark.parametrize("wrap", PASSES.values(), ids=PASSES)
each_inner_pass = pytest.mark.parametrize("wrap", INNER_PASSES.values(), ids=INNER_PASSES)
