"""A workdir in each released format opens, whole. Never regenerate the files in formats/.

Each has a finished unit and one stopped at a checkpoint, and beside it the curves that its own
release gave on finishing it and adding a length.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from pe_research.sweep import evaluate, report, run_sweep
from pe_research.workdir.store import FORMAT


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_an_old_workdir_reports_resumes_and_scores(version, tmp_path):
    folder = Path(__file__).parents[1] / "formats" / str(version)
    workdir = shutil.copytree(folder / "workdir", tmp_path / "workdir")
    opened = report(workdir)
    assert opened.runs.status.tolist() == ["done", "done", "waiting"]
    assert opened.runs.step.tolist() == [10, 10, 6] and len(opened.curves) == 12

    run_sweep(
        workdir / "config.json",
        workdir,
        {"eval.lengths": [4, 8, 12]},
        workers=1,
        changed_code="keep",
    )
    expected = pd.read_csv(folder / "curves.csv")
    found = pd.read_csv(workdir / "curves.csv")[expected.columns]
    pd.testing.assert_frame_equal(found, expected, rtol=0, atol=1e-5)
    assert len(evaluate(workdir, lengths=[8], workers=1).curves) == len(expected)
