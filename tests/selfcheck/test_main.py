"""`python -m jaxcast`."""

import subprocess
import sys

import jax

from jaxcast import __main__
from jaxcast._backends import libraries
from jaxcast._selfcheck import samples


def test_reports_the_machine_and_passes():
    command = [sys.executable, "-m", "jaxcast", "--source", "uint2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"jax {jax.__version__}," in done.stdout
    casts = 2 * (29 if jax.__version_info__ >= (0, 12, 2) else 26)
    assert f"stablehlo on cpu: {casts} of {casts} casts match" in done.stdout
    built = libraries.is_usable("cpu")
    assert (f"custom_call on cpu: {casts} of {casts} casts match" in done.stdout) == built
    assert "pair/s" in done.stderr


def test_fails_on_a_wrong_cast(monkeypatch, capsys):
    monkeypatch.setattr(
        samples, "astype", lambda x, dtype, **_: (x - x).astype("int8").astype(dtype)
    )
    assert __main__.main(["--source", "uint8"]) == 1
    assert "MISMATCH, stablehlo on cpu" in capsys.readouterr().out
