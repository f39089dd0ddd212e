"""Two pytest plugins: one deals tests out among JAX's versions, and one fits them to a GPU."""

import inspect
import random
import tracemalloc

import jax
import pytest

from jaxcast._backends import choice


class Dealer:
    """Runs one hand of the tests, and lists in a ledger those that did not skip.

    A version may lack a test that is dealt to it, or skip it. So after every hand, each version
    runs the hand called "rest": its tests that the ledger does not list.
    """

    def __init__(self, hand, ledger):
        if ledger is None:
            raise pytest.UsageError("--deal needs --ledger=FILE.")
        self.hand, self.ledger = hand, ledger

    def pytest_collection_modifyitems(self, items):
        if self.hand == "rest":
            done = set(self.ledger.read_text().splitlines())
            items[:] = [item for item in items if item.nodeid not in done]
        else:
            index, count = map(int, self.hand.split("/"))
            items[:] = [it for it in items if random.Random(it.nodeid).randrange(count) == index]

    def pytest_runtest_logreport(self, report):
        if report.failed or (report.when == "call" and report.passed):
            with self.ledger.open("a") as ledger:
                ledger.write(f"{report.nodeid}\n")

    def pytest_sessionfinish(self, session, exitstatus):
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK


class OnDevice:
    """Leaves out what a GPU tells nothing about, and keeps TF32 from the rest."""

    def __init__(self, platform):
        self.platform = platform

    def pytest_sessionstart(self):
        if choice.platform_of(jax.devices()[0]) != self.platform:
            raise pytest.UsageError(f"JAX's default device is not {self.platform}.")

    def pytest_collection_modifyitems(self, items):
        items[:] = [
            item
            for item in items
            if not item.get_closest_marker("once") and "cuda_plugin" not in item.fixturenames
        ]

    @pytest.fixture(autouse=True)
    def _skip_limits_on_memory(self, monkeypatch):
        def skip(*_):
            pytest.skip("a limit on the CPU's memory")

        monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", skip)
        monkeypatch.setattr(tracemalloc, "start", skip)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        with jax.default_matmul_precision(None if _states_its_precision(item) else "highest"):
            return (yield)


def _states_its_precision(item):
    """The products' tests do. So must `autocast`'s, since it leaves a product that is "highest"."""
    return (
        item.nodeid.startswith("tests/matmul/")
        or "autocast" in item.nodeid + inspect.getsource(item.function)
        or item.get_closest_marker("default_precision")
    )
