"""No table gains by a seed that diverged, an output that is no number, or a leak."""

import numpy as np
import pytest
from language_frames import BIGRAM, text
from run_frames import draw, frames, heat, lines, on_grid, page_of, printed, run, score

from pe_research.analysis import curve_means, differences, ranks
from pe_research.analysis.table_files import table_files


def diverged(make, *seeds, **changes):
    return [make(seed=seed, status="diverged", **changes) for seed in seeds]


def test_a_diverged_seed_scores_chance_everywhere():
    def scored(value, **changes):
        return on_grid(run({10: 1.0, 20: value}, **changes), {(0.5, 20): value})

    made = [
        scored(1.0),
        *diverged(run, 1, 2),
        *(scored(0.8, seed=s, encoding="b") for s in range(3)),
    ]
    table = score(*made)
    assert list(table["encoding"]) == ["b", "a"]
    columns = ["in_distribution_mean", "extrapolation_mean", "solved", "scored", "n"]
    assert list(table.loc[1, columns]) == pytest.approx([0.5, 0.5, 1 / 3, 1, 3])
    assert table.loc[1, "extrapolation_by_seed"] == {0: 1.0, 1: 0.25, 2: 0.25}
    assert list(ranks(*frames(*made))["name"]) == ["b", "a"] * 3
    gaps = differences(*frames(*made))
    assert list(gaps["mean"]) == pytest.approx([-0.5, -0.3, -0.3]) and set(gaps["pairs"]) == {3}
    assert set(curve_means(*frames(*made)).query("encoding == 'a'")["mean"]) == {0.5}
    page, figures = draw(*made)
    assert lines(figures["sort"].axes[0]) == [[1.0, 0.8], [0.5, 0.5]]
    assert [heat(axes) for axes in figures["sort-density"].axes[:2]] == [[[0.8]], [[0.5]]]
    assert ">0.50<mark>2d</mark>" in page and "diverged seed scores chance" in printed(table)


@pytest.mark.parametrize(("rival", "counted"), [(2.5, BIGRAM), (6.0, 6.0)])
def test_on_text_it_scores_the_bigram_or_the_worst_seed(rival, counted):
    made = [text({256: 2.0}, positions={(9, 256): 1.0}), *diverged(text, 1)]
    made += [text({256: rival}, positions={(9, 256): 2.0}, seed=s, encoding="b") for s in (0, 1)]
    made += diverged(text, 0, 1, encoding="c")
    means = score(*made).set_index("encoding")["extrapolation_mean"]
    assert means["a"] == (2 + counted) / 2 and means.index[-1] == "c"
    assert list(differences(*frames(*made), "c", "b")["mean"]) == [counted - rival]
    assert list(ranks(*frames(*made))["name"])[-1] == "c"
    assert sorted(lines(draw(*made)[1]["bible-position"].axes[0])) == [[1.5], [2.0]]


@pytest.mark.parametrize(("metric", "worst"), [("accuracy", 0.45), ("psnr", -np.inf)])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_score_that_is_no_number_is_the_worst(metric, worst, broken):
    made = run({20: 0.9, 40: broken}), run({20: 0.5, 40: 0.5}, encoding="b")
    made = [
        (row | {"metric": metric}, [p | {"metric": metric} for p in points[::2]])
        for row, points in made
    ]
    assert list(score(*made)["extrapolation_mean"]) == [0.5, worst]
    assert list(ranks(*frames(*made))["name"]) == ["b", "a"]


def test_outputs_that_were_not_finite_and_data_that_was_seen_are_reported():
    def counted(seed, seen):
        row, points = run({5: 1.0, 10: 1.0, 20: 0.0}, {20: 0.0}, seed=seed, left_out=1200)
        counts = {5: (0, 1.0), 10: (0, seen), 20: (7, np.nan)}
        names = "non_finite", "seen_in_training"
        return row, [point | dict(zip(names, counts[point["x"]], strict=True)) for point in points]

    made = counted(0, 0.5), counted(1, 0.3), run({10: 0.5, 20: 0.5}, encoding="old")
    table = score(*made)
    columns = ["non_finite", "seen_in_training", "left_out"]
    assert list(table.loc[1, columns]) == pytest.approx([14, 0.7, 1200])
    assert table.loc[0, columns].isna().all() and set(table["variant"]) == {""}
    for shown in (printed(table), page_of(*made)):
        assert "14 test outputs not finite" in shown and "70%" in shown
        assert "Held-out tokens left out, as they occur in the training data: 1,200." in shown
    assert "| 0.700 |" in table_files("scores", table)["tables/scores.md"].decode()
    assert "seen" not in printed(score(made[2])) and "left out" not in printed(score(made[2]))
