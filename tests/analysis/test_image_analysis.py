"""Scores, table and report of ViT runs, on frames whose answers are planted."""

import io
import re

import pandas as pd
import pytest
from run_frames import draw, frames, lines, parts, printed, run, score, vit

from pe_research.analysis import scores
from pe_research.analysis.protocols import GROWTHS

RESIZED = {14: 0.1, 28: 0.9, 56: 0.6, 84: 0.2, "28x56": 0.123, "56x28": 0.456}
ON_CANVAS = {28: 0.9, 56: 0.8, 84: 0.7, "28x56": 0.789}


def both(**changes):
    return vit(RESIZED, **changes), vit(ON_CANVAS, growth="canvas", **changes)


def test_scores_leave_out_smaller_images_other_proportions_and_the_other_growth():
    lower = {resolution: value - 0.1 for resolution, value in RESIZED.items()}
    resize, canvas = score(*both(), vit(lower, seed=1)).itertuples()
    assert (resize.growth, canvas.growth) == ("resize", "canvas")
    assert resize.variant == canvas.variant == ""
    assert (resize.in_distribution_lengths, resize.extrapolation_lengths) == ((28,), (56, 84))
    assert (resize.in_distribution_mean, resize.extrapolation_mean) == pytest.approx((0.85, 0.35))
    assert (canvas.extrapolation_mean, canvas.longest_length) == (0.75, 84)
    assert list(resize.other_proportions) == ["28x56", "56x28"]
    spread = {"mean": 0.406, "min": 0.356, "max": 0.456}
    assert resize.other_proportions["56x28"] == pytest.approx(spread)


def test_an_oblong_training_image_decides_the_proportions():
    made = vit(
        {"14x28": 0.1, 28: 0.2, "28x56": 0.9, 56: 0.3, "56x112": 0.5}, train__resolution="28x56"
    )
    (row,) = score(made).itertuples()
    assert (row.in_distribution_mean, row.extrapolation_mean) == (0.9, 0.5)
    assert list(row.other_proportions) == [28, 56]
    page, figures = draw(made)
    (axes,) = figures["pictures-resize"].axes
    assert lines(axes) == [[0.1, 0.9, 0.5]] and "at 56x112" in page
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["14x28", "28x56", "56x112"]


def test_tables_read_back_from_csv_give_the_same_scores():
    tables = frames(*both(), *both(train__resolution="28x56"), run({20: 0.5}))
    read = (pd.read_csv(io.StringIO(table.to_csv(index=False))) for table in tables)
    assert printed(scores(*read)) == printed(scores(*tables))


def test_each_growth_chooses_its_rate_on_validation_at_larger_resolutions():
    def rate(learning_rate, test, resize, canvas, rest):
        others = dict.fromkeys([14, 28, "56x84"], rest)
        return [
            vit({56: test}, others | {56: value}, growth, learning_rate=learning_rate)
            for growth, value in [("resize", resize), ("canvas", canvas)]
        ]

    made = *rate(0.001, 0.1, 0.6, 0.5, 0.0), *rate(0.01, 0.9, 0.5, 0.6, 1.0)
    chosen = score(*made).query("chosen")
    assert chosen[["growth", "learning_rate"]].values.tolist() == [
        ["resize", 0.001],
        ["canvas", 0.01],
    ]
    page, figures = draw(*made, logged=True)
    for growth, label in {
        "resize": "a; learning_rate=0.001",
        "canvas": "a; learning_rate=0.01",
    }.items():
        for name in (f"pictures-{growth}", f"pictures-{growth}-training"):
            assert [entry.get_text() for entry in figures[name].legends[0].texts] == [label]
    assert "length" not in page.lower() + printed(score(*made))


def test_runs_on_different_data_are_neither_pooled_nor_rivals():
    table = score(
        vit({56: 0.8}, {56: 0.8}, task__data="aa"),
        vit({56: 0.4}, {56: 0.4}, task__data="bb", seed=1),
        vit({56: 0.2}, {56: 0.2}, task__data="cc", learning_rate=0.01),
    )
    assert list(table["extrapolation_mean"]) == [0.8, 0.4, 0.2] and table["chosen"].all()
    assert "task.data=bb" in printed(table)


def test_runs_without_scores_are_counted_under_each_growth():
    table = score(*both(), vit(encoding="b", status="diverged"))
    assert table.query("diverged == 1")["growth"].tolist() == ["resize", "canvas"]
    page, _ = draw(vit(), logged=True)
    assert "length" not in page.lower() + printed(score(vit()))
    training = [vit(early={56: 0.5}, growth=growth) for growth in GROWTHS]
    assert {"pictures-resize-progress", "pictures-canvas-progress"} == set(draw(*training)[1])


def test_other_proportions_alone_make_a_table_and_no_curve():
    page, figures = draw(vit({"28x56": 0.321}), logged=True)
    assert "0.321" in page and "at -" not in page and list(figures) == ["pictures-resize-training"]


def test_each_growth_has_its_own_figures_and_tables():
    made = (
        vit(RESIZED, early={56: 0.3, "56x28": 0.0}),
        vit(ON_CANVAS, growth="canvas", early={56: 0.4}),
    )
    page, figures = draw(*made, logged=True)
    assert {name: lines(figure.axes[0]) for name, figure in figures.items()} == {
        "pictures-resize": [[0.1, 0.9, 0.6, 0.2]],
        "pictures-resize-training": [[1.0]],
        "pictures-resize-progress": [[0.3, 0.6]],
        "pictures-canvas": [[0.9, 0.8, 0.7]],
        "pictures-canvas-training": [[1.0]],
        "pictures-canvas-progress": [[0.4, 0.8]],
    }
    (axes,) = figures["pictures-resize"].axes
    curve, trained, chance = axes.lines
    assert (list(curve.get_xdata()), axes.get_xlabel()) == ([14, 28, 56, 84], "Resolution")
    assert (trained.get_xdata()[0], chance.get_ydata()[0]) == (28, 0.25)

    _, resize, canvas = parts(page)
    assert GROWTHS["resize"] in resize and GROWTHS["canvas"] in canvas
    assert "0.123" in resize and "0.456" in resize and "0.789" not in resize
    assert "0.789" in canvas and "56x28" not in canvas
    terminal = printed(score(*made))
    first, second = terminal.split("pictures: canvas")
    assert " 0.40 " in first
    assert "pictures: resize" in first and " 0.75 " in second
    texts = [t for f in figures.values() for t in f.findobj(lambda a: hasattr(a, "get_text"))]
    assert not re.search("(?i)length|token", page + terminal + str([t.get_text() for t in texts]))


def test_sequences_beside_images_read_as_they_do_alone():
    unused = {"train__resolution": 28, "model__patch": 7, "task__data": ""}
    sequence = run({10: 0.9, 28: 0.5, 56: 0.3}, **unused)
    alone, _ = draw(sequence)
    assert not re.search("(?i)resolution|patch|task.data", alone)
    page, figures = draw(sequence, *both(task__data=""))
    top, *pictures, sort = parts(page)
    assert sort.partition("<div")[2] == parts(alone)[1].partition("<div")[2]
    assert lines(figures["sort"].axes[0]) == [[0.9, 0.5, 0.3]]
    assert "train.max_length=10" in sort and "model.patch" not in top + sort
    assert all("model.patch=7" in part and "length" not in part for part in pictures)
    assert "model.width=32" in top and "task.data" not in page
