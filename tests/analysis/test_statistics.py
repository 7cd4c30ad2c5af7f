"""Intervals, outcomes, differences, ranks and exports, on frames whose answers are planted."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
import simulations
from language_frames import BIGRAM, SLIDING, extend, text
from rich.console import Console
from run_frames import NOTHING, frames, on_grid, printed, run, score
from scipy import stats

from pe_research.analysis import curve_means, differences, export_table, ranks, scores
from pe_research.analysis.exports import original_text, spreadsheet_safe
from pe_research.analysis.table_files import table_files
from pe_research.analysis.terminal import rank_table
from pe_research.errors import UsageError


def seeds(*values, **changes):
    """A run for each score at length 20. None diverged."""
    return [
        run({10: 1.0, 20: value}, {20: 0.5}, seed=seed, **changes)
        if value is not None
        else run(seed=seed, status="diverged", **changes)
        for seed, value in enumerate(values)
    ]


def beyond(table):
    return table[table["score"] == "extrapolation"]


def t_interval(values):
    return pytest.approx([np.mean(values), *stats.ttest_1samp(values, 0).confidence_interval()])


@pytest.mark.parametrize("count", [3, 5, 10])
def test_coverage(count):
    for measure in (simulations.coverage, simulations.paired_coverage):
        assert measure("normal", count) == pytest.approx(0.95, abs=0.002)  # 4 standard errors.
        assert 0.87 < measure("skewed", count) < 0.95
        # With two modes, an interval is sure to cover only if its seeds show both.
        for shape, solving in [("half solve", 0.5), ("nine in ten solve", 0.9)]:
            mixed = 1 - solving**count - (1 - solving) ** count
            assert measure(shape, count) > 0.9 * mixed
    assert simulations.coverage("nine in ten solve", count) < 0.7  # As the docs warn.
    assert simulations.least_solved_coverage(count) >= 0.95


def test_intervals_are_students_within_the_range_of_a_score():
    parts = ["extrapolation_mean", "extrapolation_low", "extrapolation_high"]
    assert list(score(*seeds(0.5, 0.55, 0.62)).loc[0, parts]) == t_interval([0.5, 0.55, 0.62])
    assert list(score(*seeds(0.1, 0.9)).loc[0, parts]) == [0.5, 0, 1]
    assert score(*seeds(0.5)).loc[0, parts[1:]].isna().all()
    assert "0.56 0.41-0.71" in printed(score(*seeds(0.5, 0.55, 0.62)))
    on_text = score(text({128: 2.0}), text({128: 3.0}, seed=1))
    assert on_text.loc[0, "in_distribution_high"] == pytest.approx(2.5 + 12.7062 / 2, abs=1e-3)


def test_identical_seeds_claim_no_certainty():
    table = score(*seeds(1.0, 1.0, 1.0))
    assert list(table.loc[0, ["solved", "solved_low"]]) == pytest.approx([1, 0.025 ** (1 / 3)])
    assert b"do not rule out" in table_files("scores", table)["tables/scores.md"]


def test_diverged_seeds_do_not_solve_and_unfinished_ones_do_not_count():
    made = *seeds(float(np.float32(0.9)), 0.95, 0.6, None), run(seed=9)
    (row,) = score(*made).itertuples()
    exact = stats.binomtest(2, 4).proportion_ci()
    assert (row.solved, row.solved_low, row.solved_high) == pytest.approx((0.5, *exact))
    assert scores(*frames(*made), threshold=0.5)["solved"][0] == 0.75
    assert score(run({10: 0.95}))["solved"][0] == 1 and score(*seeds(None))["solved"][0] == 0
    assert np.isnan(score(text({128: 2.0}))["solved"][0])
    with pytest.raises(UsageError, match="at most 1"):
        scores(*frames(*made), threshold=90)


def test_best_of_n_spans_seeds_and_rates_but_no_other_setting():
    passed_over = run({20: 0.8}, {20: 0.1}, learning_rate=0.01)
    table = score(*seeds(0.4, 0.5, None), passed_over, run({20: 0.99}, model__width=64))
    (row,) = table[table["chosen"]].itertuples()
    assert (row.extrapolation_max, row.best_of_n, row.n) == (0.5, 0.8, 4)
    assert "0.80 of 4" in printed(table) and "chosen on the test" in " ".join(
        printed(table).split()
    )
    assert "chosen on test" in export_table(table, "latex")
    assert score(text({256: 2.0}), text({256: 3.0}, seed=1))["best_of_n"][0] == 2


def test_a_seed_breaks_at_its_first_failure():
    curves = [(1, 1, 0.5, 1), (1, 0.5, 0.5, 0.5), (1, 1, 1, 1), (0.6, 1, 1, 1)]
    made = [run(dict(zip((10, 20, 40, 80), c, strict=True)), seed=n) for n, c in enumerate(curves)]
    (row,) = score(*made).itertuples()
    assert row.breaks_at_by_seed == pytest.approx({0: 40, 1: 20, 2: np.inf, 3: np.nan}, nan_ok=True)
    assert (row.breaks_at, row.never_breaks, row.never_learned) == (40, 1, 1)
    for some, words in [(made, "at 40 (1 never"), (made[2:3], "not by 80"), (made[3:], "| never")]:
        assert words in table_files("scores", score(*some))["tables/scores.md"].decode()
    assert score(text({128: 2.0, 256: 3.0, 512: BIGRAM + 1}))["breaks_at"][0] == 512


def test_means_at_each_length_and_shift_are_of_the_chosen_rate():
    values = [0.5, 0.55, 0.62]
    made = [
        on_grid(one, {(0.1, 10): v - 0.1}) for one, v in zip(seeds(*values), values, strict=True)
    ]
    made += [run(seed=3, status="diverged"), run({20: 0.9}, {20: 0.1}, learning_rate=0.01)]
    table = curve_means(*frames(*made)).set_index(["axis", "x"])
    assert list(table.index) == [("length", 10), ("length", 20), ("density", 0.1)]
    assert list(table.iloc[1][["mean", "low", "high"]]) == t_interval([*values, 0.25])
    assert list(table.iloc[2][["mean", "low", "high"]]) == t_interval([0.4, 0.45, 0.52, 0.25])
    assert list(table.iloc[2][["x2", "scored", "diverged", "unfinished"]]) == [10, 3, 1, 0]


def test_differences_pair_by_seed_on_the_lengths_that_both_have():
    ours = seeds(0.2, None, 0.5, 0.8)
    theirs = {0: 0.1, 1: 0.0, 2: 0.38, 3: 0.71, 4: 0.0}
    made = ours + [run({20: v, 40: 0.0}, seed=s, encoding="b") for s, v in theirs.items()]
    (row,) = differences(*frames(*made)).itertuples()
    assert [row.mean, row.low, row.high] == t_interval([0.1, 0.25, 0.12, 0.09])
    assert (row.first, row.second, row.pairs, row.unpaired, row.diverged) == ("a", "b", 4, 1, 1)
    for names in [{"first": "b"}, {"second": "a"}, {"first": "b", "second": "a"}]:
        assert list(differences(*frames(*made), **names)["mean"]) == pytest.approx([-row.mean])


def test_differences_use_the_rate_chosen_on_validation_or_name_each():
    made = *seeds(0.5), run({20: 0.9}, {20: 0.1}, learning_rate=0.01), *seeds(0.25, encoding="b")
    assert list(beyond(differences(*frames(*made)))["mean"]) == [0.25]
    made = run({20: 0.5}), run({20: 0.75}, learning_rate=0.01), *seeds(0.25, encoding="b")
    table = differences(*frames(*made), second="b").set_index("first")
    assert table["mean"].to_dict() == {
        "a at learning rate 0.001": 0.25,
        "a at learning rate 0.01": 0.5,
    }


@pytest.mark.parametrize(
    "change", [{"model__width": 64}, {"protocol": "other"}, {"model": "decoder"}, {"task": "z"}]
)
def test_unlike_runs_are_neither_subtracted_nor_ranked(change):
    both = frames(*seeds(0.5), *seeds(0.2, encoding="b", **change))
    assert differences(*both).empty and ranks(*both)["mean_rank"].isna().all()
    with pytest.raises(UsageError, match="same settings"):
        differences(*both, "a", "b")


def test_bad_names_are_refused():
    both = frames(*seeds(0.5), *seeds(0.2, encoding="b"))
    for function, *names in [
        (differences, "a", "c"), (differences, "a", "a"), (ranks, ["a", "c"]), (ranks, "ab")
    ]:  # fmt: skip
        with pytest.raises(UsageError):
            function(*both, *names)


def test_the_mean_over_tasks_has_one_observation_a_seed():
    made = seeds(0.6, 0.7, 0.65, 0.9) + seeds(0.8, 0.74, 0.7, task="z")
    for task in ("sort", "z"):
        made += seeds(0.5, 0.5, 0.5, 0.5, encoding="b", task=task)
    *_, row = beyond(differences(*frames(*made))).itertuples()
    assert (row.task, row.tasks, row.pairs, row.unpaired) == ("mean over tasks", 2, 3, 1)
    assert [row.mean, row.low, row.high] == t_interval([0.2, 0.22, 0.175])


def test_differences_on_shifted_tests():
    cells = {(0.1, 10): 0.75, (0.1, 20): 0.5, (0.1, 40): 0.0, (0.9, 10): 1.0}
    both = frames(
        on_grid(run({20: 0.5}), cells),
        on_grid(run({20: 0.5}, encoding="b"), dict.fromkeys(cells, 0.5)),
    )
    table = differences(*both).query("axis == 'density'").set_index(["score", "x"])
    assert table["mean"].to_dict() == {
        ("in_distribution", 0.1): 0.25, ("extrapolation", 0.1): -0.25, ("in_distribution", 0.9): 0.5
    }  # fmt: skip
    table = differences(*both, pointwise=True).query("axis == 'density'").set_index(["x", "x2"])
    assert table["mean"].to_dict() == {cell: value - 0.5 for cell, value in cells.items()}


def test_on_text_lower_ranks_first_within_each_protocol():
    made = [text({256: 3.0}), extend(text({256: 2.5}), "e"), text({256: np.nan}, encoding="b")]
    made += [text({256: 2.0}, protocol=SLIDING), text({256: 1.0}, protocol=SLIDING, encoding="b")]
    assert list(ranks(*frames(*made))["name"]) == ["a with e", "a", "b", "b", "a"]
    assert list(differences(*frames(*made), "a with e")["mean"]) == [-0.5, -np.inf]


def test_growths_are_compared_apart():
    vit = {"model": "vit", "train__resolution": 10}
    made = [
        run({10: 1.0, 20: value}, encoding=name, protocol=growth, **vit)
        for name, growth, value in [
            ("a", "resize", 0.75), ("a", "canvas", 0.25), ("b", "resize", 0.5), ("b", "canvas", 1.0)
        ]
    ]  # fmt: skip
    runs, curves = frames(*made, run(encoding="c", status="diverged", **vit))
    curves = curves.assign(axis="resolution")
    table = beyond(differences(runs, curves, "a", "b"))
    assert table.set_index("protocol")["mean"].to_dict() == {"canvas": -0.75, "resize": 0.25}
    assert list(beyond(ranks(runs, curves))["name"]) == [*"bac", *"abc"]


def test_ranks_average_ties_and_leave_out_incomplete_tasks():
    results = {"x": (0.9, 0.5, 0.5), "y": (None, 0.1, 0.2), "z": (0.1, 0.9)}
    made = [
        one
        for task, values in results.items()
        for name, value in zip("abc", values, strict=False)
        for one in seeds(value, task=task, encoding=name)
    ]
    both = frames(*made, run(task="waits"))
    table = beyond(ranks(*both)).set_index("name")
    assert table["mean_rank"].to_dict() == {"c": 1.75, "a": 2, "b": 2.25}
    assert list(table["mean_reciprocal_rank"]) == pytest.approx([0.7, 2 / 3, 0.45])
    assert list(table.loc["a", ["tasks", "tasks_left_out", "diverged", "unfinished"]]) == [
        2,
        2,
        1,
        1,
    ]
    assert list(beyond(ranks(*both, ["a", "b"]))["mean_rank"]) == pytest.approx([4 / 3, 5 / 3])
    (row,) = beyond(differences(*both, "a", "b")).query("task == 'y'").itertuples()
    assert (row.pairs, row.diverged) == (1, 1) and row.mean == pytest.approx(0.25 - 0.1)
    console = Console(file=io.StringIO(), width=80)
    console.print(rank_table(ranks(*both)))
    assert "over 2 tasks" in console.file.getvalue() and "1.75" in console.file.getvalue()


def test_ranks_use_the_lengths_that_all_have():
    both = frames(run({20: 0.9, 40: 0.0}), run({20: 0.8}, encoding="b"))
    assert list(ranks(*both)["name"]) == ["a", "b"]


@pytest.mark.parametrize("function", [scores, curve_means, differences, ranks])
def test_frames_may_be_empty_or_come_from_csv(function):
    both = frames(
        *seeds(0.5, 0.25), *(on_grid(s, {(0.5, 20): 1.0}) for s in seeds(1, encoding="b"))
    )
    read = [pd.read_csv(io.StringIO(frame.to_csv(index=False))) for frame in both]
    assert export_table(function(*read), "csv") == export_table(function(*both), "csv")
    assert list(function(NOTHING, NOTHING)) == list(function(*both))
    assert len(table_files(function.__name__, function(NOTHING, NOTHING))) == 3


@pytest.mark.parametrize("name", ["=1+1", "+1", "-a", "@a", "\ta", "\r=a", " =a", "'=a", "''-a"])
def test_no_cell_or_heading_of_a_csv_is_a_formula(name):
    written = export_table(pd.DataFrame({name: [name, "it's -1"], "n": [-1, -2]}), "csv")
    rows = list(csv.reader(io.StringIO(written, newline="")))
    assert rows == [[f"'{name}", "n"], [f"'{name}", "-1"], ["it's -1", "-2"]]
    assert original_text(spreadsheet_safe(name)) == name and original_text("'a") == "'a"


def test_exports_keep_text_as_text():
    names = ["=1+1", "[a](b) <i>|*_x_*\n$`", r"\input{x} 5% & a_b #~^"]
    table = pd.DataFrame({"name": names, "mean": -1 / 3, "low": [-0.5, np.nan, -1], "high": 0.25})
    read = pd.read_csv(io.StringIO(export_table(table, "csv")))
    pd.testing.assert_frame_equal(read, table.assign(name=["'=1+1", *names[1:]]))
    assert export_table(table, "markdown").splitlines()[:4] == [
        "| name | mean |",
        "| --- | ---: |",
        "| =1+1 | -0.333 [-0.500, 0.250] |",
        r"| [a]\(b) \<i\>\|\*\_x\_\* \$\` | -0.333 |",
    ]
    assert export_table(table, "latex").splitlines()[6] == (
        r"\textbackslash{}input\{x\} 5\% \& a\_b \#\textasciitilde{}\textasciicircum{} & "
        r"$-$0.333 {[}$-$1.000, 0.250] \\"
    )
    assert "| name | mean |" in export_table(table.groupby("name")[["mean"]].max(), "markdown")
    with pytest.raises(UsageError, match="markdown"):
        export_table(table, "md")
