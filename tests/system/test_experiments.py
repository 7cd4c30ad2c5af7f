"""The findings follow from the recorded curves, and those are of the shipped configs."""

import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
import verdicts
from claims import CLAIMS, Claim, at, named

from pe_research.analysis import differences
from pe_research.runs.config import read_config
from pe_research.sweep.expansion import expand

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(path.parent for path in ROOT.glob("experiments/*/runs.csv"))


@pytest.mark.parametrize("name", CLAIMS)
def test_verdicts_are_those_of_the_curves(name):
    folder, verdict = Path(name).parent, verdicts.overall(name)
    page = (ROOT / "experiments" / folder / "README.md").read_text()
    assert verdicts.table(name) in page, "run experiments/verdicts.py"
    assert f"**Verdict: {verdict}.**" in page
    (row,) = re.findall(
        rf"^\| \[.*\(experiments/{folder}/README.*", (ROOT / "README.md").read_text(), re.M
    )
    assert f"| {verdict.capitalize()} |" in row


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_record_has_every_run_of_its_config(folder):
    wanted = {run.id for run in expand(folder.name).runs}
    runs, curves = pd.read_csv(folder / "runs.csv"), pd.read_csv(folder / "curves.csv")
    assert wanted == set(runs.run_id[runs.status == "done"]) == set(curves.run_id)
    assert runs.groupby(["task", "encoding"]).seed.nunique().min() >= 3


def test_a_claim_is_the_paired_difference_of_the_report():
    name = "decoder_encodings/curves.csv"
    runs = pd.read_csv(ROOT / "experiments/decoder_encodings/runs.csv")
    table = differences(runs, pd.read_csv(ROOT / "experiments" / name), "none", "t5")
    row = table.query("task == 'mean over tasks' and score == 'extrapolation'").iloc[0]
    found = verdicts.gain(verdicts.read(name), CLAIMS[name][0])
    assert found == pytest.approx(tuple(row[["mean", "low", "high"]]))


@pytest.mark.parametrize(
    ("metric", "scores", "verdict"),
    [
        ("accuracy", [0.7, 0.71, 0.72], verdicts.HOLDS),
        ("accuracy", [0.3, 0.31, 0.32], verdicts.FAILS),
        ("accuracy", [0.51, 0.52, 0.9], verdicts.INCONCLUSIVE),
        ("bits_per_byte", [0.7, 0.71, 0.72], verdicts.FAILS),
    ],
)
def test_the_rule(metric, scores, verdict):
    shared = {"task": "t", "extension": "", "metric": metric, "axis": "length", "x": 9, "x2": 0}
    sides = {"encoding": [*"aaabbb"], "seed": [0, 1, 2] * 2, "value": scores + [0.5] * 3}
    curves, claim = pd.DataFrame(shared | sides), Claim("", named("a"), named("b"), at(metric, 9))
    assert verdicts.verdict(*verdicts.gain(curves, claim)[1:]) == verdict
    with pytest.raises(ValueError, match="missing"):
        verdicts.gain(curves[1:], claim)


def test_the_pretrained_page_follows_from_its_curves_which_agree_with_transformers():
    folder = ROOT / "experiments/pretrained_extensions"
    script, page = runpy.run_path(str(folder / "summarize.py")), (folder / "README.md").read_text()
    losses = script["by_position"](folder / "curves.csv")
    assert script["table"](losses) in page
    assert set(losses) == {"", *read_config(folder.name).eval.extensions}
    of_the_library = {
        "": (3.288, 8.141),
        "linear(factor=4)": (4.356, 4.498),
        "dynamic_ntk": (3.463, 3.388),
        "yarn(factor=4)": (3.439, 3.452),
    }
    for name, expected in of_the_library.items():
        found = losses[name].loc[1025:2048].mean(), losses[name].loc[7169:].mean()
        assert found == pytest.approx(expected, abs=0.02)
