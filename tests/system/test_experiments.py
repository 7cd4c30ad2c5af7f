"""The findings follow from the recorded curves, and those are of the shipped configs."""

import dataclasses
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
import verdicts
from claims import CLAIMS, Claim, at, named
from needs import require_fashion_mnist

from pe_research.analysis import differences
from pe_research.runs.config import read_config
from pe_research.sweep.expansion import expand

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(path.parent for path in ROOT.glob("experiments/*/runs.csv"))


@pytest.mark.parametrize("name", CLAIMS)
def test_verdicts_are_those_of_the_curves(name):
    folder, verdict = Path(name).parent, verdicts.overall(name)
    page = (ROOT / "experiments" / folder / "README.md").read_text()
    assert verdicts.summary(name) in page, "run experiments/verdicts.py"
    (row,) = re.findall(
        rf"^\| \[.*\(experiments/{folder}/README.*", (ROOT / "README.md").read_text(), re.M
    )
    assert f"| {verdict.capitalize()} |" in row


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_record_has_every_run_of_its_config(folder):
    if folder.name == "vit_scales":  # The ids of its runs depend on the images.
        require_fashion_mnist()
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


def trial(scores, metric="accuracy", **changes):
    """Curves in which `a` has these scores and `b` has 0.5, and the claim that `a` is better."""
    count = len(scores)
    shared = {"task": "t", "extension": "", "metric": metric, "axis": "length", "x": 9, "x2": 0}
    shared |= {"rates": 3, "in_distribution_mean": 0.99, "seed": [*range(count)] * 2}
    sides = {"encoding": ["a"] * count + ["b"] * count, "value": scores + [0.5] * count}
    return pd.DataFrame(shared | sides | changes), Claim("", named("a"), named("b"), at(metric, 9))


HIGH = [0.7, 0.71, 0.72, 0.73, 0.74]


@pytest.mark.parametrize(
    ("metric", "scores", "verdict"),
    [
        ("accuracy", HIGH, verdicts.HOLDS),
        ("accuracy", [0.3, 0.31, 0.32, 0.33, 0.34], verdicts.FAILS),
        ("accuracy", [0.49, 0.5, 0.51, 0.52, 0.9], verdicts.INCONCLUSIVE),
        ("bits_per_byte", HIGH, verdicts.FAILS),
    ],
)
def test_the_rule(metric, scores, verdict):
    curves, claim = trial(scores, metric)
    assert verdicts.verdict(curves, claim) == verdict
    assert verdicts.verdict(curves, claim, is_like_the_paper=False) == verdicts.UNTESTED
    with pytest.raises(ValueError, match="missing"):
        verdicts.gain(curves[1:], claim)


@pytest.mark.parametrize(("bar", "verdict"), [(0.6, verdicts.HOLDS), (0.9, verdicts.INCONCLUSIVE)])
def test_a_fixed_score_can_be_reached_but_not_refuted(bar, verdict):
    curves, claim = trial(HIGH)
    assert verdicts.verdict(curves, dataclasses.replace(claim, worse=bar)) == verdict


@pytest.mark.parametrize(
    ("scores", "changes", "reason"),
    [
        (HIGH[:4], {}, "only 4 seeds"),
        (HIGH, {"rates": [3] * 5 + [2] * 5}, "no choice of learning rate"),
        (HIGH, {"in_distribution_mean": [1] * 5 + [0.9] * 5}, "a baseline that has not mastered"),
    ],
)
def test_an_unfair_trial_gets_no_verdict(scores, changes, reason):
    curves, claim = trial(scores, **changes)
    [found] = verdicts.shortcomings(curves, claim)
    assert found.startswith(reason) and verdicts.verdict(curves, claim) == verdicts.UNTESTED


def test_each_method_is_judged_at_the_rate_that_validation_data_chooses():
    folder = ROOT / "experiments/log_scaling"
    runs = pd.read_csv(folder / "runs.csv")
    curves = pd.read_csv(folder / "curves.csv", dtype={"extension": str, "axis2": str})
    best = {"validation": 1e-4, "test": 1e-3}
    rigged = curves.assign(value=0.5 + 0.4 * (curves.learning_rate == curves.split.map(best)))
    chosen = verdicts.at_chosen_rates(runs, rigged)
    assert set(chosen.learning_rate) == {1e-4} and set(chosen.rates) == {3}
    assert set(chosen.split) == {"test"} and chosen.encoding.nunique() == 2
    assert set(verdicts.at_chosen_rates(runs, rigged.query("split == 'test'")).rates) == {1}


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
