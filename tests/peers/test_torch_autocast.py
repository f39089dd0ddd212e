"""On published models, `jaxcast.autocast` is closer to float32 than `torch.autocast` is."""

import numpy as np
import pytest
from trained_language_models import MODELS, scores
from trained_models import errors, flan_t5, gradients, minilm, resnet18, results

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", MODELS)
def test_language_models(name):
    found = scores(name)
    assert found["jaxcast"].perplexity <= 1.2 * found["float32"].perplexity < 60
    assert found["jaxcast"].divergence <= found["torch"].divergence / 2


@pytest.mark.parametrize("model", [resnet18, minilm])
def test_results(model):
    for ours, theirs in errors(results, model()):
        assert 1e-4 < ours <= theirs


@pytest.mark.parametrize("run", [results, gradients])
def test_flan_t5(run):
    (ours, theirs), (ours_in_half, theirs_in_half) = errors(run, flan_t5())
    assert 1e-4 < ours <= theirs
    assert 1e-4 < ours_in_half < 2e-3 and np.isnan(theirs_in_half)  # Its activations pass 65504.
