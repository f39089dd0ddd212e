import gc
import importlib
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from selection import Dealer, OnDevice

from jaxcast._backends import choice, libraries

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000, 50, 100)  # tracing makes many objects, and few are garbage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=["native", "h100", "nnx"],
        help="fail, instead of skipping tests, if this is missing",
    )
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test, from test I on")
    parser.addoption(
        "--deal",
        help="I/N runs hand I of N, dealt by the tests' names; rest runs what the ledger lacks",
    )
    parser.addoption("--ledger", type=Path, help="a file that lists the tests which have run")
    parser.addoption(
        "--device",
        choices=["cuda", "cpu"],
        help="run what tells about this device, which must be JAX's default; cpu is a rehearsal",
    )


def pytest_configure(config):
    if hand := config.getoption("--deal"):
        config.pluginmanager.register(Dealer(hand, config.getoption("--ledger")))
    if platform := config.getoption("--device"):
        config.pluginmanager.register(OnDevice(platform))


def pytest_sessionstart(session):
    required = session.config.getoption("--require")
    for platform in libraries.PLATFORMS if "native" in required else ():
        if not libraries.is_usable(platform):
            raise pytest.UsageError(f"jaxcast was installed without its {platform} library.")


def pytest_itemcollected(item):
    """`-k` finds a test by its fixtures too, as in `-k "nnx or cuda_plugin"`."""
    item.extra_keyword_matches.update(getattr(item, "fixturenames", ()))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield  # A shard is of the tests that every other option leaves.
    index, count = map(int, config.getoption("--shard").split("/"))
    items[:] = items[index::count]


def pytest_collection_finish():
    gc.freeze()  # or each `gc.collect`, and the exit, would search all that has been imported


def optional(config, name, module):
    if name in config.getoption("--require"):
        return importlib.import_module(module)
    return pytest.importorskip(module, exc_type=ImportError)


@pytest.fixture
def nnx(pytestconfig):
    """NNX imports private parts of JAX, so it may lag the newest version."""
    return optional(pytestconfig, "nnx", "flax.nnx")


@pytest.fixture(scope="session")
def cuda_plugin(pytestconfig):
    optional(pytestconfig, "h100", "jax_cuda13_plugin")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def native():
    if not libraries.is_usable(choice.platform_of(jax.devices()[0])):
        pytest.skip("the native library for this platform is not built")


@pytest.fixture(params=["stablehlo", "custom_call"])
def backend(request):
    if request.param == "custom_call":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def backends():
    """For a test that shares the reference's work between them."""
    is_built = libraries.is_usable(choice.platform_of(jax.devices()[0]))
    return ["stablehlo", *["custom_call"] * is_built]


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    """Thousands of live executables would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
