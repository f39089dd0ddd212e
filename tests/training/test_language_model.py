"""The example that trains a language model."""

import sys

import jax
import numpy as np
import pytest

from jaxcast._jaxprs.nodes import Body


@pytest.mark.sweep
@pytest.mark.once
def test_the_example(monkeypatch, capsys, tmp_path):
    train_lm, plot = pytest.importorskip("train_lm"), tmp_path / "curves.png"
    pytest.importorskip("matplotlib")
    arguments = f"train_lm.py --only mxfp8_state --steps 40 --seeds 1 --plot {plot}"
    monkeypatch.setattr(sys, "argv", arguments.split())
    train_lm.main()
    _, loss, _, _, size = capsys.readouterr().out.splitlines()[-1].split()
    assert float(loss) < 3.5 and size == "4.06" and plot.exists()


@pytest.mark.parametrize(
    ("name", "narrow"),
    [("autocast_bf16", "bfloat16"), ("autocast_f16", "float16"), ("autocast_fp8", "bfloat16")],
)
def test_autocast_narrows_attention_and_leaves_the_logits(name, narrow):
    train_lm, key = pytest.importorskip("train_lm"), jax.random.key(0)
    tokens = np.zeros((train_lm.BATCH, train_lm.LENGTH + 1), np.int32)
    loss = train_lm.loss_of(train_lm.SETUPS[name])
    program = Body(jax.make_jaxpr(loss)(jax.eval_shape(train_lm.initial, key), tokens, key))
    dots = (node for node in program.walk(into_own=True) if node.name == "dot_general")
    # Some versions of JAX need a second copy of a product for the CPU, under this algorithm.
    for_the_cpu = jax.lax.DotAlgorithmPreset.F32_F32_F32
    *in_layers, logits = (node for node in dots if node.params["precision"] != for_the_cpu)
    attention = [node for node in in_layers if node.operand_types[1].ndim > 3]
    assert [node.operand_types[1].dtype for node in attention] == [narrow, narrow]
    assert logits.operand_types[1].dtype == "float32"
