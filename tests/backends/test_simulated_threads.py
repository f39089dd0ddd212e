"""How the CPU's handlers share tasks among threads, under ASan and UBSan."""

import pytest
import sanitized

pytestmark = [pytest.mark.sweep, pytest.mark.once]


def test_each_task_runs_once_and_every_helper_leaves(pytestconfig):
    program = sanitized.program(pytestconfig, "share_tasks.cc", [], "-pthread")
    tasks = 3 * (sum(job % 10 for job in range(149)) + 100)
    assert program([]).decode() == f"0 of {tasks}"
