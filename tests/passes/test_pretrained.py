"""A real model, which is downloaded: audited, hardened, autocast and simulated."""

import jax
import numpy as np
import pytest

pytestmark = [pytest.mark.sweep, pytest.mark.once]


def test_minilm():
    pytest.importorskip("huggingface_hub")
    import pretrained

    weights, tokens = pretrained.load()
    cat, kitten, rates = (x / np.linalg.norm(x) for x in jax.jit(pretrained.embed)(weights, tokens))
    assert cat @ kitten > 0.4 > 0.2 > cat @ rates  # so this is the model that was trained

    errors, report = pretrained.errors(weights, tokens)
    assert max(errors["float16"], errors["float16, hardened"]) < 0.01 < errors["mxfp8"] < 0.2
    assert 0 < errors["autocast, float16"] < errors["float16"] < errors["autocast, bfloat16"] < 0.01
    assert errors["mxfp8"] < errors["nvfp4"] < 0.6
    assert report.first_nonfinite is None and report[0].stats.underflow > 0
    assert "encoder.layer.5.output.LayerNorm" in {entry.scope for entry in report}
