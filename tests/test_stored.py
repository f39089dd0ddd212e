"""What users stored with an earlier release still opens. Never regenerate the files in data/.

training/test_optim_resuming.py has the optimizer's states, and layouts/test_own_layout.py the
checkpoints.
"""

import dataclasses
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcast
from jaxcast import FloatFormat, Origin, Recipe, ScaledFormat

DATA = Path(__file__).parent / "data"
#: The values of 0.1, 0.26, -0.7 and 1.5.
MXFP4 = NVFP4 = [0.125, 0.25, -0.75, 1.5]


@pytest.fixture(params=["as stored", "stored again"])
def unpickle(request):
    def read(name):
        objects = pickle.loads((DATA / name).read_bytes())
        return objects if request.param == "as stored" else pickle.loads(pickle.dumps(objects))

    return read


@pytest.fixture
def stored(unpickle):
    return unpickle("first_release.pickle")


@pytest.fixture
def second(unpickle):
    return unpickle("second_release.pickle")


def test_float_format(stored):
    assert stored["format"] == FloatFormat(6, 1)
    assert jaxcast.round_to(jnp.float32(500), stored["format"]) == 512


def test_quantized(stored):
    mx, nv = stored["mxfp4"], stored["nvfp4"]
    assert (mx.format, mx.axis, nv.dtype) == ("mxfp4", -1, "bfloat16")
    assert jax.jit(jaxcast.dequantize)(mx).tolist() == MXFP4
    assert jaxcast.dequantize(nv).tolist() == NVFP4
    assert stored["structure"] == jax.tree.structure(nv)
    assert jaxcast.dequantize(stored["structure"].unflatten(jax.tree.leaves(nv))).tolist() == NVFP4


def test_saved_arrays():
    with np.load(DATA / "first_release_nvfp4.npz") as arrays:
        q = jaxcast.Quantized(**arrays, format="nvfp4", axis=-1, dtype="bfloat16")
    assert jaxcast.dequantize(q).tolist() == NVFP4


def test_stats_report_and_error(stored):
    assert dataclasses.astuple(stored["stats"]) == (3, 0, 1, 1, 2)
    worst, other = stored["report"]
    assert (worst.source, worst.to_dtype, worst.stats.overflow) == ("model.py:1", "float16", 1)
    assert other.to_dtype == "float6_e2m3fn" and "model.py:1" in repr(stored["report"])
    assert isinstance(stored["error"], jaxcast.CastError) and "1e+09" in str(stored["error"])


def test_stats_that_were_stored_as_five_leaves(unpickle):
    stored = unpickle("stats_structure.pickle")
    leaves, structure = stored["leaves"], stored["structure"]
    for counts in (structure.unflatten(leaves)["counts"], jaxcast.CastStats(*leaves)):
        assert dataclasses.astuple(counts + counts) == (8, 0, 2, 2, 6)


def test_a_report_of_products_and_a_site(unpickle):
    stored = unpickle("product_report.pickle")
    ((entry,), site) = stored["report"], stored["site"]
    assert (entry.weight, entry.amax) == ("['w']", 4) and "4.17%" in repr(stored["report"][:1])
    assert site == jaxcast.Site("model.py:1", weight="['w']") and site.shapes == ()


def test_formats_and_recipes_equal_new_ones(second):
    made_today = {
        "scaled format": ScaledFormat(
            "float4_e2m1fn", (16, 16), scale="float8_e4m3fn", tensor_scale=True
        ),
        "simulated format": ScaledFormat(FloatFormat(3, 2), 32),
        "6-bit format": ScaledFormat("float6_e2m3fn", 32, scale="float8_e8m0fnu"),
        "recipe": Recipe(
            "mxfp8_e4m3",
            ScaledFormat("int8", -1),
            "bfloat16",
            scale_rounding="up",
            stochastic_gradients=True,
            hadamard=True,
        ),
        "unscaled recipe": Recipe(FloatFormat(5, 2), jnp.float8_e4m3fn, None),
    }
    for name, value in made_today.items():
        assert second[name] == value and hash(second[name]) == hash(value)


def test_stored_formats_and_recipes_can_be_used(second):
    x = jnp.array([[28.0, 9.5]])
    assert jaxcast.fake_quantize(x / 2, second["simulated format"]).tolist() == [[14, 5]]
    product = jaxcast.dot_general(x, x, (((1,), (1,)), ((), ())), recipe=second["unscaled recipe"])
    assert product.tolist() == [[28 * 28 + 10 * 10]]


def test_quantized_in_formats_without_a_name(second):
    affine, columns = second["affine"], second["columns"]
    assert jax.jit(jaxcast.dequantize)(affine).tolist() == [[-1, 0], [6.5, 2]]
    assert second["structure"] == jax.tree.structure(affine)
    assert (columns.axis, columns.dtype) == (-2, "bfloat16")
    assert jaxcast.dequantize(columns.mT[1]).tolist() == [-254, 2]


def test_stats_and_a_report_with_scopes_and_an_origin(second):
    assert dataclasses.astuple(second["stats"] + second["stats"]) == (8, 2, 2, 2, 4)
    report = second["report"]
    assert report.first_nonfinite == Origin("model.py:2", "", "convert_element_type")
    assert [(it.source, it.scope) for it in report] == [("model.py:2", ""), ("model.py:4", "head")]
    assert (report[0].amax, report[0].rescale) == (1e9, 2**-14)
    assert "head" in repr(report[1:]) and "model.py:2" in report._repr_html_()
