"""The notebooks run from top to bottom, and draw what they describe."""

from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def test_notebooks_are_stored_without_outputs():
    cells = [cell for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells]
    assert cells and not any(cell.get("outputs") for cell in cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    (folder := tmp_path / "notebooks").mkdir()
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(folder), timeout=1200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
