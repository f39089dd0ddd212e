"""Loading the native libraries: sound ones, stale ones and broken ones."""

import functools
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from helpers import assert_same, compiled, normal
from jax.experimental import serialize_executable

from jaxcast import astype, explain, reference
from jaxcast._backends import custom_call, libraries
from jaxcast._formats.modes import OVERFLOWS, ROUNDINGS

CSRC = Path(__file__).parents[2] / "csrc"


def exporting(interface, jaxlib):
    return f'const int jaxcast_interface = {interface}; const char* jaxcast_jaxlib = "{jaxlib}";'


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts a library built from C source, or a file that is no library, in place of each."""

    def run(source):
        path = tmp_path / "library.so"
        path.write_text("not a library")
        if source:
            command = [shutil.which("gcc") or pytest.skip("needs gcc"), "-shared", "-fPIC"]
            subprocess.run([*command, "-xc", "-", "-o", path], input=source.encode(), check=True)
        monkeypatch.setattr(libraries, "_find", lambda platform: path)
        monkeypatch.setattr(libraries, "load", functools.cache(libraries.load.__wrapped__))

    yield run
    jax.clear_caches()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "cannot be loaded"),
        ("void jaxcast_astype() {}", "another version of jaxcast"),
        (exporting(libraries.INTERFACE + 1, "0.10.2"), "another version of jaxcast"),
        (exporting(libraries.INTERFACE, "0.10.2") + "void jaxcast_astype() {}", "another version"),
        (exporting(libraries.INTERFACE, "99.0.0.dev1"), "jaxlib 99.0.0.dev1 or later"),
    ],
)
def test_a_bad_library_leaves_auto_working(source, words, install):
    install(source)
    x = normal(2**14, scale=3)
    with jax.default_device(jax.devices("cpu")[0]), pytest.warns(match=words) as caught:
        for target in ("int4", "float4_e2m1fn"):
            assert_same(jax.jit(lambda x, t=target: astype(x, t))(x), reference.astype(x, target))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=f"{words}.*pip install"):
        jax.jit(lambda x: astype(x, "int4", backend="custom_call"))(x)
    assert words in explain("float32", "int4", backend="custom_call")


def test_versions_are_compared_as_numbers(install, monkeypatch):
    handlers = "void jaxcast_astype() {} void jaxcast_narrow_dot() {} void jaxcast_is_fast() {}"
    handlers += 'const char* jaxcast_instruction_set() { return "portable"; }'
    install(exporting(libraries.INTERFACE, "0.9.0") + handlers)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *args, **kwargs: None)
    assert libraries.is_usable("cpu")


def test_without_the_library(monkeypatch):
    monkeypatch.setattr(libraries, "_find", lambda platform: None)
    monkeypatch.setattr(libraries, "load", libraries.load.__wrapped__)

    def lower(platform, **options):
        traced = jax.jit(lambda x: astype(x, "uint4", **options)).trace(normal(2**14))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "stablehlo.custom_call" not in lower("cpu")
    for platform, words in [("cpu", r"g\+\+.*pip install"), ("cuda", "nvcc"), ("tpu", "CUDA only")]:
        with pytest.raises(RuntimeError, match=words):
            lower(platform, backend="custom_call")


def test_the_interface_version_stands_for_these_enums():
    """An older library refuses a new last member. For any other change, raise the version."""
    enums = {
        "Kind": "bool unsigned signed ieee fn fnuz fnu none positive",
        "Rounding": "nearest_even nearest_away toward_zero up down to_odd stochastic",
        "Overflow": "saturate saturate_keep_inf wrap nonfinite",
    }
    headers = "".join(path.read_text() for path in CSRC.rglob("*.h"))
    assert libraries.INTERFACE == 3 and "jaxcast_interface = 3;" in headers
    ours = custom_call._KINDS, ROUNDINGS, OVERFLOWS[:-1]
    for (enum, names), python in zip(enums.items(), ours, strict=True):
        members = re.findall(r"k(\w+)", re.search(rf"enum class {enum} .*?{{([^}}]*)", headers)[1])
        assert members == [name.title().replace("_", "") for name in names.split()]
        assert list(python) == names.split()


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(
    ("struct", "member"),
    [("source", "kind"), ("target", "bits"), ("modes", "rounding"), ("modes", "overflow")],
)
def test_the_handler_refuses_what_it_does_not_know(struct, member, monkeypatch):
    def corrupt(cast, attributes=custom_call.attributes):
        structs = attributes(cast)
        structs[struct][member] = 99
        return structs

    monkeypatch.setattr(custom_call, "attributes", corrupt)
    with pytest.raises(jax.errors.JaxRuntimeError, match="rebuild it"):
        jax.jit(lambda x: astype(x, "int8", backend="custom_call"))(normal(5)).block_until_ready()


LOADER = """
import pickle, sys, jax, jaxcast, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load
serialized, x = pickle.load(sys.stdin.buffer)
cast = deserialize_and_load(*serialized, execution_devices=jax.devices()[:1])
pickle.dump(np.asarray(cast(x)), sys.stdout.buffer)
"""


@pytest.mark.usefixtures("native")
def test_a_serialized_executable_runs_in_a_new_process():
    x = normal(100, scale=3)
    executable = compiled(lambda x: astype(x, "int4", backend="custom_call"), x)
    given = pickle.dumps((serialize_executable.serialize(executable), x))
    result = subprocess.check_output([sys.executable, "-c", LOADER], input=given)
    assert_same(pickle.loads(result), reference.astype(x, "int4"))


def test_import_starts_no_backend():
    """Setting the device count is an error once a backend has started."""
    program = "import jaxcast, jax; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", program], check=True)
