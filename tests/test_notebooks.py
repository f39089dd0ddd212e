"""The notebooks run from top to bottom, and are stored with their outputs."""

from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.sweep
@pytest.mark.once
def test_notebook(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

    def plots(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    stored = nbformat.read(path, as_version=4)
    stored_plots = plots(stored)
    executed = nbclient.execute(stored, cwd=tmp_path, timeout=300)
    assert plots(executed) == stored_plots > 0
