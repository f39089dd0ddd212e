"""CI deals the sweeps out among JAX's versions. No case may fall between the hands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.sweep, pytest.mark.once]

CASES = """
import os, pytest
IS_NEW = os.environ["VERSION"] == "new"

@pytest.mark.parametrize("case", range(40 if IS_NEW else 30))
def test_case(case):
    if IS_NEW and case < 10:
        pytest.skip("only the old version can run it")
"""


def test_each_case_runs_once_though_versions_lack_or_skip_some(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    environment = {**os.environ, "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])

    def passed(version, hand):
        command = [sys.executable, "-m", "pytest", "-rp", "-p", "conftest", "--ledger=ledger"]
        output = subprocess.check_output(
            [*command, f"--deal={hand}"], cwd=tmp_path, env=environment | {"VERSION": version}
        )
        return [int(case) for case in re.findall(rb"PASSED .*\[(\d+)\]", output)]

    runs = [
        passed("old", "0/2"),
        passed("new", "1/2"),
        passed("new", "rest"),
        passed("old", "rest"),
    ]
    assert all(runs)
    assert sorted(case for run in runs for case in run) == list(range(40))
    assert passed("new", "rest") == []
