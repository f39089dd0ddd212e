"""AWQ and GPTQ, under configs like the published ones. tests/peers packs them with vLLM."""

import json

import numpy as np
import pytest
from checkpoints import (
    W,
    assert_parts_can_be_read,
    drawn,
    values,
    write_model,
)
from helpers import normal

from jaxcast import ScaledFormat
from jaxcast.checkpoint import load

INPUTS, OUTPUTS = 64, 16
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}


def words(codes, bits, order=None):
    """Packs each row into int32, with the columns of a word in `order` from its lowest bits up."""
    grouped = codes.reshape(len(codes), -1, 32 // bits).astype("uint32") % 2**bits
    columns = enumerate(order or range(32 // bits))
    return sum(grouped[..., column] << (i * bits) for i, column in columns).view("int32")


def layer(bits=4, group=32):
    """Codes, zero points and scales as [in, out], and the values as [out, in]."""
    rows = np.arange(INPUTS) // (INPUTS if group == -1 else group)
    codes, zero = (drawn(n, OUTPUTS, high=2**bits, dtype=int) for n in (INPUTS, rows[-1] + 1))
    zero[0, :3] = 0, 2**bits - 1, 0
    scale = normal(*zero.shape).astype("float16")
    return codes, zero, scale, ((codes - zero[rows]) * scale[rows].astype(float)).T


def awq(group=32):
    codes, zero, scale, exact = layer(4, group)
    packed = [words(x, 4, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (codes, zero)]
    return {"m.qweight": packed[0], "m.qzeros": packed[1], "m.scales": scale}, exact


def gptq(bits=4, group=32, pack_zeros=lambda zero, bits: words(zero - 1, bits)):
    codes, zero, scale, exact = layer(bits, group)
    order = np.arange(INPUTS, dtype="int32") // (INPUTS if group == -1 else group)
    tensors = {"m.qweight": words(codes.T, bits).T, "m.qzeros": pack_zeros(zero, bits)}
    return tensors | {"m.scales": scale, "m.g_idx": order}, exact


def without(tensors, name):
    return {key: x for key, x in tensors.items() if key != name}


def assert_loads(folder, exact, bits=4, group=32):
    [(name, q)] = load(folder).items()
    assert name == "m.weight"
    assert q.format == ScaledFormat(f"uint{bits}", group, scale="float16", zero_point=True)
    np.testing.assert_array_equal(values(q), exact)
    assert_parts_can_be_read(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"version": "GEMM", "backend": "autoawq", "modules_to_not_convert": None},
        {"version": None, "format": "gemm", "quant_method": "AWQ"},
        {"group_size": -1},
    ],
    ids=str,
)
def test_awq(tmp_path, changes):
    group = changes.get("group_size", 32)
    tensors, exact = awq(group)
    assert_loads(write_model(tmp_path, tensors, AWQ | changes), exact, group=group)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 16), (2, 32), (4, -1), (4, 48)])
def test_gptq(tmp_path, bits, group):
    config = GPTQ | {"bits": bits, "group_size": group}
    tensors, exact = gptq(bits, group)
    assert_loads(write_model(tmp_path, tensors, config), exact, bits, group)
    assert_loads(write_model(tmp_path, without(tensors, "m.g_idx"), config), exact, bits, group)
    # Static groups have the label of reordered ones, and a g_idx that is in order.
    assert_loads(write_model(tmp_path, tensors, config | {"desc_act": True}), exact, bits, group)
    for key in ("checkpoint_format", "format"):
        write_model(tmp_path, gptq(bits, group, words)[0], config | {key: "gptq_v2"})
        assert_loads(tmp_path, exact, bits, group)


def test_gptqmodel_subtracts_from_whole_words(tmp_path):
    tensors, exact = gptq(pack_zeros=lambda zero, bits: words(zero, bits) - 0x11111111)
    config = GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}, "checkpoint_format": "gptq"}
    assert_loads(write_model(tmp_path, tensors, config), exact)


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
AUTO_ROUND |= {"sym": False, "iters": 1000, "nsamples": 512, "autoround_version": "0.5.1"}


def less_one(bits=4, group=32):
    ones = 0xFFFFFFFF // (2**bits - 1)
    return gptq(bits, group, lambda zero, bits: words(zero, bits) - ones)


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (less_one, {}),
        (less_one, {"packing_format": "auto_round:auto_gptq"}),
        (less_one, {"packing_format": "auto_round:gptq", "backend": "auto"}),
        (less_one, {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}),
        (less_one, {"quant_method": "gptq", "provider": "auto-round"}),
        (lambda: gptq(4, 32, words), {"packing_format": "auto_round"}),
        (lambda: gptq(4, 32, words), {"packing_format": "auto_round:gptqmodel"}),
        (lambda: gptq(4, 32, words), {"backend": "auto_round:exllamav2"}),
        (awq, {"packing_format": "auto_round:auto_awq"}),
    ],
)
def test_auto_round(tmp_path, make, changes):
    tensors, exact = make()
    assert_loads(write_model(tmp_path, without(tensors, "m.g_idx"), AUTO_ROUND | changes), exact)


@pytest.mark.parametrize("key", ["m", ".*m.*"])
def test_auto_round_with_other_settings_for_some_modules(tmp_path, key):
    tensors, exact = less_one(8, 16)
    extra = {"head": {"bits": 16, "data_type": "float"}, key: {"bits": 8, "group_size": 16}}
    config = AUTO_ROUND | {"extra_config": extra}
    assert_loads(write_model(tmp_path, tensors, config), exact, 8, 16)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "quantization_config.json").write_text(json.dumps(config))
    assert_loads(tmp_path, exact, 8, 16)


def test_gptq_with_other_settings_for_some_modules(tmp_path):
    tensors, exact = gptq(8, 16)
    changes = {"-:.*gate": {}, "+:$": {"bits": 2}, "+:m$": {"bits": 8, "group_size": 16}}
    assert_loads(write_model(tmp_path, tensors, GPTQ | {"dynamic": changes}), exact, 8, 16)


@pytest.mark.parametrize(
    ("make", "file", "settings", "config"),
    [
        (awq, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, None),
        (gptq, "quantize_config.json", without(GPTQ, "quant_method"), None),
        (lambda: gptq(4, 32, words), "quantize_config.json", {"format": "gptq_v2"}, GPTQ),
        (gptq, "quantize_config.json", {"group_size": 16}, GPTQ),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, make, file, settings, config):
    tensors, exact = make()
    (write_model(tmp_path, tensors, config) / file).write_text(json.dumps(settings))
    assert_loads(tmp_path, exact)


OF_AWQ, OF_GPTQ = awq()[0], gptq()[0]
SEVENS, EIGHTS = (OF_GPTQ | {"m.qzeros": words(np.full((2, OUTPUTS), n), 4)} for n in (7, 8))


def test_symmetric_gptq(tmp_path):
    q = load(write_model(tmp_path, SEVENS, GPTQ | {"sym": True}))["m.weight"]
    assert (q.zero_point == 8).all()


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (OF_AWQ, None, "m.qweight holds packed codes, but nothing says how"),
        (OF_AWQ, AWQ | {"version": "gemv"}, "version 'gemv'"),
        (OF_AWQ, AWQ | {"backend": "llm-awq"}, "version 'llm-awq'"),
        (OF_AWQ, AWQ | {"bits": 8}, "has 8 bits"),
        (OF_AWQ, AWQ | {"group_size": 16}, "must have shape"),
        (OF_AWQ, AWQ | {"group_size": None}, "lacks 'group_size'"),
        (OF_AWQ, GPTQ, "m.weight"),
        (OF_GPTQ, AWQ, "m.weight"),
        (OF_AWQ | {"m.weight": W}, AWQ, "both dense and quantized"),
        *((without(OF_AWQ, name), AWQ, f"{name} is missing") for name in OF_AWQ),
        (OF_GPTQ, AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format"),
        (OF_GPTQ, AUTO_ROUND | {"data_type": "int_asym_dq"}, "data_type"),
        (OF_GPTQ, GPTQ | {"bits": 3}, "with 3 bits"),
        (OF_GPTQ, GPTQ | {"bits": 8}, "do not hold rows"),
        (OF_GPTQ, GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (OF_GPTQ, GPTQ | {"is_marlin_format": True}, "'marlin'"),
        (OF_GPTQ | {"m.g_idx": OF_GPTQ["m.g_idx"][::-1]}, GPTQ, "groups are reordered"),
        (without(OF_GPTQ, "m.g_idx"), GPTQ | {"desc_act": True}, "groups are reordered"),
        (EIGHTS, GPTQ | {"sym": True}, "checkpoint_format is not 'gptq'"),
        (SEVENS, GPTQ | {"sym": True, "format": "gptq_v2"}, "checkpoint_format is not 'gptq_v2'"),
    ],
)
def test_what_cannot_be_read(tmp_path, tensors, config, words):
    with pytest.raises(ValueError, match=words):
        load(write_model(tmp_path, tensors, config))
