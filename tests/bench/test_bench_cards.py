"""Scores, ranks and the card's files, from curves made by hand."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from needs import require
from rich.console import Console
from scipy import stats
from suites import curves

from pe_research.bench import Card, card_text, scoring, trust
from pe_research.bench.card_files import card_files, figure

NOISE = np.array([0.0, 0.1, -0.1, 0.05])
BASELINES = {
    "best": curves({"a": 0.8 + NOISE, "b": 0.8 + NOISE}),
    "near": curves({"a": 0.52 - NOISE, "b": 0.52 - NOISE}),
    "rope": curves({"a": 0.2 + NOISE, "b": 0.2 + NOISE}),
    "partial": curves({"a": 0.9 + NOISE}),
}
OWN = 0.5 + NOISE + [0.01, -0.01, 0.02, 0.0]


def card_of(spec="mine", own=None, **changes):
    fields = {"suite": "small", "abilities": ["a", "b"], "refusals": {}, "stale": {}}
    fields |= {"baselines": BASELINES, "cost": {"parameters": 1.0, "time": 1.5, "memory": 2.0}}
    return Card(spec=spec, curves=curves(own or {"a": OWN, "b": OWN}), **fields | changes)


def printed(card):
    console = Console(width=80, record=True)
    console.print(card_text.for_terminal(card))
    return console.export_text()


@pytest.mark.parametrize(
    ("metric", "value", "chance", "score"),
    [
        ("accuracy", 0.625, 0.25, 0.5),
        ("accuracy", 0.1, 0.25, 0),
        ("accuracy", np.nan, 0.25, 0),
        ("bits_per_byte", 3.0, 3.5, 0.5),
        ("bits_per_byte", np.inf, 3.5, 0),
    ],
)
def test_a_score_is_the_gain_over_chance(metric, value, chance, score):
    row = pd.DataFrame([{"metric": metric, "value": value, "chance": chance}])
    assert scoring.with_scores(row).score.item() == score


def test_rates_are_chosen_on_validation_data_for_each_ability():
    low, high = curves({"a": [0.9], "b": [0.1]}, 1e-3), curves({"a": [0.5], "b": [0.5]}, 1e-2)
    both = pd.concat([low, high], ignore_index=True)
    both.loc[both.split == "test", "value"] = 1 - both.value
    assert scoring.chosen_rates(both) == {"a": 1e-3, "b": 1e-2}
    assert scoring.chosen_rates(both.query("multiple > 1").assign(chance=0.95))["b"] == 1e-2


def test_a_rank_runs_past_the_methods_that_paired_seeds_cannot_tell_apart():
    card = card_of()
    ranks = card.leaderboard[["first", "last"]]
    assert ranks.T.to_dict("list") == {
        "best": [1, 1],
        "near": [2, 3],
        "mine": [2, 3],
        "rope": [4, 4],
    }
    overall, first = card.standings.loc["overall"], card.standings.loc["a"]
    assert (overall.baseline, overall.methods) == ("best", 4)
    assert (first.baseline, first["first"], first.methods) == ("partial", 3, 5)
    ends = stats.ttest_rel(OWN, 0.8 + NOISE).confidence_interval()
    assert (overall.gap_low, overall.gap_high) == pytest.approx(tuple(ends))
    assert overall.score == pytest.approx(OWN.mean())  # The training length has no part in it.


def test_a_task_that_cannot_be_run_leaves_no_overall_score():
    card = card_of(own={"a": OWN}, refusals={"b": "It needs a tag."})
    assert list(card.standings.index) == ["a"] and "mine" not in card.leaderboard.index
    assert printed(card).count("cannot run") == 5 and "It needs a tag." in printed(card)
    assert [axes.get_title() for axes in figure(card).axes] == ["A", "B (cannot run)"]


def test_the_leaderboard_marks_a_task_that_a_method_has_not_mastered():
    slow = BASELINES["rope"].copy()
    slow.loc[(slow.ability == "b") & (slow.multiple == 1), "value"] = 0.9
    table = card_text.leaderboard_table({"slow": slow}, ["a", "b"])
    assert table[["A", "B"]].to_numpy().tolist() == [["0.21", "0.21 †"]]
    assert not scoring.unmastered(slow.assign(metric="bits_per_byte"))


def test_tasks_that_go_by_their_specs_are_named_as_typed():
    names = ["text(path='A.txt')", "text(path='a.txt')", "first_bit"]
    card = card_of(own=dict.fromkeys(names, OWN), abilities=names, baselines={})
    assert list(card_text.leaderboard_table({"mine": card.curves}, names))[3:] == names
    assert [axes.get_title() for axes in figure(card).axes] == names
    assert all(printed(card).count(name) == 2 for name in names)


def test_a_card_tells_of_stale_rows_and_of_runs_that_diverged():
    own = {"a": [np.nan, 0.8, 0.8, 0.8], "b": OWN}
    card = card_of(own=own, stale={"old": "the suite has changed"}, baselines={})
    assert card.standings.score["a"] == pytest.approx(0.6)
    for text in (printed(card), *map(card_files(card).get, ["card.html", "card.tex"])):
        for words in ("the suite has changed: old", "in 1 run", "no rank"):
            assert words in str(text)


def test_the_figure_has_the_scores_and_no_type_3_font():
    card = card_of()
    own = next(line for line in figure(card).axes[0].lines if line.get_linewidth() == 2)
    assert own.get_ydata() == pytest.approx([1, OWN.mean()])
    pdf = card_files(card)["card.pdf"]
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


HOSTILE = "mine(note='<script>$x_[red]%')"


def test_a_spec_stays_text():
    card = card_of(HOSTILE, baselines={HOSTILE.upper(): BASELINES["best"]})
    assert b"<script>" not in card_files(card)["card.html"].lower() and HOSTILE in printed(card)


@pytest.mark.slow
def test_the_latex_compiles(tmp_path):
    require(shutil.which("pdflatex") and shutil.which("pdftotext"), "needs LaTeX and poppler")
    card = card_of(HOSTILE, baselines={HOSTILE.upper(): BASELINES["best"]})
    (tmp_path / "card.tex").write_bytes(card_files(card)["card.tex"])
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    (tmp_path / "main.tex").write_text(preamble + r"\begin{document}\input{card}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "main"], cwd=tmp_path, check=True)
    text = subprocess.check_output(["pdftotext", "main.pdf", "-"], cwd=tmp_path, text=True)
    assert card_text.score_text(card.standings.loc["overall"]) in text


def test_the_measures_of_trust():
    random = np.random.default_rng(0)
    levels = 0.5 + 0.05 * random.normal(size=200)
    methods = {
        str(n): curves({"a": level + 0.1 * random.normal(size=4)}) for n, level in enumerate(levels)
    }
    found = trust.separation(methods, ["a"]).loc["a"]
    assert found.between_methods == pytest.approx(levels.std(), abs=0.01)
    assert found.between_seeds == pytest.approx(0.1, abs=0.01) and found.mastered == 200
    board = pd.DataFrame([[1, 3], [2, 2], [3, 1]], index=list("xyz"))
    assert trust.between_halves(board) == pytest.approx([-1, -1])
    assert trust.rank_correlation(board[[0]], board[[0]].iloc[::-1] ** 3) == pytest.approx(1)
