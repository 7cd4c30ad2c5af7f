"""The report's figures, page and files, on planted answers."""

import html.parser
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from run_frames import (
    NOTHING,
    exporting,
    frames,
    heat,
    lines,
    on_grid,
    page_of,
    printed,
    readable,
    run,
    score,
)

from pe_research.analysis import render_report, scores
from pe_research.analysis.report import panels


@pytest.fixture
def draw(monkeypatch):
    """Renders a report without rasterising it, and gives the page and the figures."""

    def render(*made, training=NOTHING):
        drawn: list[Figure] = []
        monkeypatch.setattr(panels, "export", exporting(drawn.append))
        return readable(render_report(*frames(*made), training)["report.html"]), drawn

    return render


def test_rows_scored_at_different_lengths_say_so():
    made = run({20: 0.9}), run({20: 0.9, 40: 0.1}, encoding="b")
    assert "lengths 20, 40" in " ".join(printed(score(*made)).split())
    assert "lengths differ by row" in page_of(*made)


def test_empty_frames():
    runs, curves = frames(run({20: 0.5}))
    for no_runs, no_curves in [(NOTHING, NOTHING), (runs[:0], curves[:0])]:
        assert list(scores(no_runs, no_curves)) == list(scores(runs, curves))
        assert "No runs" in printed(scores(no_runs, no_curves))
        assert list(render_report(no_runs, no_curves, NOTHING)) == ["report.html"]
        waiting = runs.assign(status="waiting")
        assert "0/1" in printed(scores(waiting, no_curves))
        (page,) = render_report(waiting, no_curves, NOTHING).values()
        assert b"incomplete" in page


def test_the_figure_draws_the_mean_interval_and_seeds_of_the_chosen_rate(draw):
    page, (figure,) = draw(
        run({10: 1.0, 20: 0.39}, {20: 0.9}),
        run({10: 0.8, 20: 0.41}, {20: 0.9}, seed=1),
        run({10: 0.1, 20: 0.987}, {20: 0.1}, learning_rate=0.01),
    )
    (axes,) = figure.axes
    assert lines(axes) == [[0.9, 0.4]]
    band, seeds = axes.collections
    corners = set(map(tuple, band.get_paths()[0].vertices.round(3)))
    assert corners == {(10, 0), (10, 1), (20, 0.273), (20, 0.527)}  # Student's t is 12.706.
    assert [list(seed[:, 1]) for seed in seeds.get_segments()] == [[1.0, 0.39], [0.8, 0.41]]
    assert "95% t interval" in figure.texts[-1].get_text() and "[0.273, 0.527]" in page
    assert [(span.get_x(), span.get_width()) for span in axes.patches] == [(3, 7)]
    assert "chosen on validation" in " ".join(figure.texts[-1].get_text().split())
    assert "0.987<small>best of 3" in page and "incomplete" not in page
    assert page.count("model.width=32") == 1


def test_different_training_ranges_are_not_shaded(draw):
    _, (figure,) = draw(run({20: 0.5}), run({20: 0.5}, train__max_length=15))
    assert not figure.axes[0].patches


def test_an_encoding_keeps_its_colour(draw):
    made = run({20: 0.9}), run({20: 0.5}, encoding="b"), run({20: 0.5}, encoding="b", task="z")
    (a, b, _), (b_again, _) = (figure.axes[0].lines for figure in draw(*made)[1])
    assert a.get_color() != b.get_color() == b_again.get_color()


def test_curves_over_steps_keep_the_same_lengths_and_seeds(draw):
    made = (
        run({20: 0.8, 40: 0.0}, early={10: 1.0, 20: 0.4}),
        run(seed=1, status="diverged", early={20: 0.1}),
    )
    (done, _), (diverged, _) = made
    training = pd.DataFrame(
        {
            "run_id": [done["run_id"]] * 2 + [diverged["run_id"]] * 2,
            "step": [50, 100] * 2,
            "loss": [2.0, 1.0, 1e9, np.inf],
            "accuracy": 0.5,
        }
    )
    _, (_, logged, progress) = draw(*made, training=training)
    assert lines(logged.axes[0]) == [[2.0, 1.0], [1e9]] and logged.axes[0].get_ylim()[1] < 3
    assert lines(progress.axes[0]) == [[0.4, 0.8], [0.1]]
    assert "1 diverged" in progress.legends[0].get_texts()[0].get_text()


def test_the_score_of_an_earlier_checkpoint_is_not_drawn_as_progress(draw):
    for kept_step, expected in [(100, [0.25, 0.5]), (30, [0.25])]:
        progress = draw(run({10: 1.0, 20: 0.5}, early={20: 0.25}, kept_step=kept_step))[1][1]
        assert lines(progress.axes[0]) == [expected]


def test_a_second_axis_changes_no_score_or_curve(draw):
    plain = run({10: 1.0, 20: 0.5}, {20: 0.5}, early={20: 0.25})
    made = plain
    for changes in [{}, {"split": "validation"}, {"step": 50}, {"protocol": "other"}]:
        made = on_grid(made, {(20.0, 20): 0.0, (0.5, 40): 0.0}, **changes)
    pd.testing.assert_frame_equal(score(made), score(plain))
    accuracy, progress, _ = draw(made)[1]
    assert (lines(accuracy.axes[0]), lines(progress.axes[0])) == ([[1.0, 0.5]], [[0.25, 0.5]])


def test_a_heat_map_pools_the_final_test_accuracy_of_scored_seeds(draw):
    cells = {(0.5, 100): 0.1, (0.5, 10): 0.3, (0.25, 10): 0.9, (0.25, 20): 0.7, (0.25, 2): 0.5}
    wrong = dict.fromkeys(cells, 0.0)
    first = on_grid(run({20: 0.5}, {20: 0.9}), cells | {(0.5, 20): 1.0})
    others = {"split": "validation", "step": 50, "protocol": "p", "metric": "m", "extension": "e"}
    for key, value in others.items():
        first = on_grid(first, wrong, **{key: value})
    _, (_, figure) = draw(
        first,
        on_grid(run({20: 0.5}, {20: 0.9}, seed=1), {c: v + 0.1 for c, v in cells.items()}),
        on_grid(run({20: 0.5}, seed=2, status="running"), wrong),
        run({20: 0.5}, {20: 0.9}, seed=3),
        on_grid(run({20: 0.5}, {20: 0.1}, learning_rate=0.01), wrong),
        on_grid(run({20: 0.9}, encoding="b"), {(0.5, 20): 0.4}),
        run(encoding="c", status="diverged"),
    )
    b, a, c, _ = figure.axes
    assert heat(a) == [[0.55, 0.95, 0.75, -1], [-1, 0.35, -1, 0.15]]
    assert (heat(b), heat(c)) == ([[-1] * 4, [-1, -1, 0.4, -1]], [[-1] * 4] * 2)
    assert [(text.get_position(), text.get_text()) for text in b.texts] == [((2, 1), "0.40")]
    assert [tick.get_text() for tick in a.get_xticklabels()] == ["2", "10", "20", "100"]
    assert [tick.get_text() for tick in a.get_yticklabels()] == ["0.25", "0.5"]
    assert {axes.collections[0].get_clim() for axes in (a, b, c)} == {(0, 1)}
    assert [(outline.get_x(), outline.get_width()) for outline in a.patches] == [(0.5, 1)]
    title = " ".join(a.get_title("left").split())
    assert title.endswith("2 of 4 seeds: 1 failed or unfinished, 1 not tested here")


def test_each_axis_has_a_file_of_its_own_and_large_grids_no_values(monkeypatch):
    monkeypatch.setattr(panels, "export", exporting(lambda f: bytes(len(f.axes[0].texts))))
    made = on_grid(run({20: 0.5}, early={20: 0.5}), {(1.0, n): 0.5 for n in range(1, 30)})
    for axis in ("progress", "../Depth"):
        made = on_grid(made, {(1.0, 20): 0.5}, axis=axis)
    files = render_report(*frames(made, run({20: 0.5}, task="z")), NOTHING)
    assert files.pop("report.html").count(b"<svg") == len(files) == 6
    assert all(re.fullmatch(r"figures/[\w-]+\.png", name) for name in files)
    assert files["figures/sort-density.png"] == b""


@pytest.mark.parametrize(("count", "sizes"), [(12, [12]), (13, [7, 6]), (22, [8, 7, 7])])
def test_many_lines_are_split_alike_in_every_figure(draw, count, sizes):
    # Each line's value is its name, and the worst is tested furthest and has the highest loss.
    made = [
        run({20 if n else 90: n / 100}, early={20 if n else 90: n / 100}, encoding=str(n))
        for n in range(count)
    ]
    logs = [(row["run_id"], 100, 50.0 - n, n / 100) for n, (row, _) in enumerate(made)]
    training = pd.DataFrame(logs, columns=["run_id", "step", "loss", "accuracy"])
    if count > 13:
        training = training[:-1]  # The others must not move up into the gap.
    page, (accuracy, logged, progress) = draw(*made, training=training)
    assert page.count('class="wide"') == 3 * (count > 12)

    def places(figure, every):
        found = {}
        for place, (axes, legend) in enumerate(zip(every, figure.legends, strict=True)):
            data = [line for line in axes.lines if line.get_marker() != "None"]
            assert len({line.get_color() for line in data}) == len(data)
            for line, key, name in zip(data, legend.get_lines(), legend.texts, strict=True):
                n = int(name.get_text().split(";")[0])
                assert (line.get_ydata()[-1], line.get_color()) == (n / 100, key.get_color())
                found[n] = place, line.get_color()
        assert len({(axes.get_xlim(), axes.get_ylim()) for axes in every}) == 1
        return found

    expected = places(accuracy, accuracy.axes)
    assert list(expected) == list(reversed(range(count)))
    assert [len(lines(axes)) for axes in accuracy.axes] == sizes
    assert places(progress, progress.axes) == expected
    assert places(logged, logged.axes[1::2]) == {n: expected[n] for n in range(len(training))}
    assert {axes.get_ylim() for axes in logged.axes[::2]} == {(0, 52.5)}
    assert accuracy.axes[0].get_xlim()[1] > 90


def test_file_names_are_safe_and_distinct(monkeypatch):
    monkeypatch.setattr(panels, "export", exporting(lambda _: b""))
    tasks = ["bucket_sort", "Bucket_sort", "../bucket_sort", "bucket sort", "..", "x" * 400]
    _, *names = render_report(*frames(*(run({20: 0.5}, task=task) for task in tasks)), NOTHING)
    assert (
        len({name.lower() for name in names}) == len(tasks) and "figures/bucket_sort.png" in names
    )
    assert all(re.fullmatch(r"figures/[\w-]{1,90}\.png", name) for name in names)


def test_the_report_is_escaped_self_contained_and_repeatable():
    hostile = '_<script src="x.js">$\\nonsense{$ {{ 1 }}'
    made = run({10: 1.0, 20: 0.5}, task=hostile, encoding=hostile, protocol=hostile, a__b=hostile)
    made = on_grid(made, {(1.0, 20): 0.5}, axis=hostile, protocol=hostile)
    row, points = made
    made = row | {"metric": hostile}, [p | {"metric": hostile} for p in points if p["value"] < 7]
    files = render_report(*frames(made), NOTHING)
    assert files == render_report(*frames(made), NOTHING)
    page, png, pdf, _, _ = files.values()
    assert png.startswith(b"\x89PNG") and pdf.startswith(b"%PDF") and b"CreationDate" not in pdf
    tags, words, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed(page.decode())
    assert hostile in words and [tag for tag, _ in tags].count("script") == 2  # Data and code.
    links = [value for _, given in tags for key, value in given.items() if key in ("src", "href")]
    assert links and all(link.startswith(("data:", "#")) for link in links)
    assert not re.search(rb"url\((?!#)", page) and b"@import" not in page


def test_importing_loads_neither_jax_nor_pyplot():
    code = (
        "import sys, pe_research.analysis; assert not {'jax', 'matplotlib.pyplot'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
