"""A workdir in each released format opens whole, and goes on with no flag.

Never regenerate the files in formats/. Each workdir has a finished unit and one stopped at a
checkpoint. Beside it are the curves that its own release gave on finishing it and adding a size.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from editing import edit, files

from pe_research.errors import UsageError
from pe_research.sweep import evaluate, load, report, run_sweep
from pe_research.workdir.store import FORMAT

pytestmark = pytest.mark.usefixtures("no_figures")
FORMATS = Path(__file__).parents[1] / "formats"
QUICK = {"1/sequences", "2/plugin"}
CASES = [path.relative_to(FORMATS).as_posix() for path in sorted(FORMATS.glob("*/*/"))]


@pytest.fixture
def copied(tmp_path, monkeypatch):
    def copy(case):
        monkeypatch.chdir(shutil.copytree(FORMATS / case, tmp_path / "case"))
        return [path.name for path in Path().glob("*.py")]

    return copy


def test_every_format_has_workdirs():
    assert {int(case.partition("/")[0]) for case in CASES} == set(range(1, FORMAT + 1))


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CASES]
)
def test_an_old_workdir_reports_loads_resumes_and_scores(case, copied, trained):
    plugins, expected = copied(case), pd.read_csv("curves.csv")
    opened = report("workdir")
    runs = opened.runs[["status", "step"]].drop_duplicates()
    assert runs.to_numpy().tolist() == [["done", 10], ["waiting", 6]]
    assert 0 < len(opened.curves) < len(expected)
    before = files(Path("workdir"))
    assert load("workdir", opened.runs.run_id[0]) and files(Path("workdir")) == before

    more = json.loads(Path("overrides.json").read_text())
    trained.clear()
    assert not run_sweep("workdir/config.json", "workdir", more, plugins=plugins, workers=1).failed
    assert trained[-1][1:] == (6, 10) and not Path("workdir/retired").exists()
    found = pd.read_csv("workdir/curves.csv")[expected.columns]
    count = len(found)
    if case == "1/plugin":  # Its answers vary in length, so its old loss is not today's.
        per_token = found[found.metric == "loss"]
        assert set(per_token[per_token.seed == 0].x) == {5}
        found = (
            found.drop(per_token.index).replace("loss_per_example", "loss").reset_index(drop=True)
        )
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6, atol=1e-5)
    assert len(evaluate("workdir", workers=1).curves) == count


@pytest.mark.slow
def test_an_old_workdir_goes_on_in_a_copy_without_any_weights(copied, trained):
    copied("1/tuned")
    before = report("workdir").curves
    for path in Path().rglob("*.zip"):
        path.unlink()
    results = run_sweep("workdir/config.json", "workdir", {"sweep.seed": [0]}, workers=1)
    assert results.curves.equals(before) and not results.failed and not trained


@pytest.mark.parametrize(
    ("case", "part", "named"),
    [
        ("1/sequences", "model", "data or model"),
        pytest.param("1/images", "update", "update", marks=pytest.mark.slow),
        pytest.param("2/text", "model", "model", marks=pytest.mark.slow),
    ],
)
def test_an_old_workdir_is_not_adopted_by_other_code(case, part, named, copied, monkeypatch):
    copied(case)
    edit(monkeypatch, part)
    with pytest.raises(UsageError, match=f"in the {named} of .*--keep-changed"):
        run_sweep("workdir/config.json", "workdir")
    assert not run_sweep("workdir/config.json", "workdir", changed_code="keep", workers=1).failed
