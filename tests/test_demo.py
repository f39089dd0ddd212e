"""The demo and the benchmark's tables, on small inputs."""

import sys

import numpy as np
import pytest
from helpers import normal

pytestmark = [pytest.mark.sweep, pytest.mark.once]


@pytest.fixture
def demo(monkeypatch):
    pytest.importorskip("safetensors")
    import demo

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo.py", *map(str, arguments)])
        demo.main()

    return run


def test_checkpoint(demo, tmp_path, capsys):
    from safetensors.numpy import save_file

    weights = normal(1000, 500)
    tensors = {"a": weights, "b": weights.astype("bfloat16"), "ids": np.arange(4)}
    save_file(tensors, tmp_path / "model.safetensors")
    demo(tmp_path / "model.safetensors")
    output = capsys.readouterr().out
    assert "[4294967293, 4294967265, 4294967273, 4294967295]" in output
    assert "to bool: jnp gives 0, jaxcast 1 (a subnormal flushed)" in output
    assert "1,000,000 weights, 4.0 MB in float32; other tensors skipped: 1" in output
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if "%" in line}
    assert [rows[name][0] for name in ("fp8", "int8", "MXFP4", "NVFP4")] == [
        "1.0",
        "1.0",
        "0.5",
        "0.6",
    ]
    ours, truncated = (float(rows["int8"][column].rstrip("%")) for column in (1, 3))
    assert truncated == pytest.approx(2 * ours, rel=0.05)


def test_bad_file_gets_one_line(demo, tmp_path):
    (tmp_path / "text").write_text("not a checkpoint")
    for name in ("missing", "text"):
        with pytest.raises(SystemExit, match=rf"\ACannot read .*{name}.*\Z"):
            demo(tmp_path / name)


def test_no_network_gets_one_line(demo, monkeypatch, capsys):
    def offline(*arguments):
        raise ConnectionError("no route\nto the hub")

    monkeypatch.setattr("demo.hf_hub_download", offline)
    with pytest.raises(SystemExit, match=r"\ACannot download .*CHECKPOINT=.*\Z"):
        demo()
    assert "[160, 120]" in capsys.readouterr().out


def test_benchmark_checks_results_before_timing(monkeypatch):
    import casts

    case = casts.CASES[0]
    assert "| f32 → e4m3fn, saturate |" in casts.peers_table({case: casts.measure(case, 4096)})
    monkeypatch.setattr("jaxcast.astype", lambda x, dtype, **_: x.astype(dtype))
    with pytest.raises(SystemExit, match="Wrong result"):
        casts.measure(case, 4096)


def test_benchmark_of_whole_programs():
    import whole

    rows = whole.programs_table(256).splitlines()[2:]
    assert len(rows) == 11 and all("×" in row for row in rows)
