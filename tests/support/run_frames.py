"""Frames of runs whose answers are planted, and ways to read back what is made of them."""

import io
import re
from unittest import mock

import numpy as np
import pandas as pd
from rich.console import Console

from pe_research.analysis import render_report, score_table, scores
from pe_research.analysis.report import panels, sections

NOTHING = pd.DataFrame()


def run(test=None, validation=None, *, protocol="blanks examples=8", early=None, **changes):
    """A run and its curve rows. Accuracies are given by length; `early` ones are at step 50."""
    row = {
        "status": "done" if test else "waiting",
        "task": "sort",
        "model": "encoder",
        "encoding": "a",
        "seed": 0,
        "learning_rate": 0.001,
        "chance": 0.25,
        "train.steps": 100,
        "train.min_length": 3,
        "train.max_length": 10,
        "train.curriculum": "uniform",
        "model.width": 32,
        "eval.lengths": [10, 20],
    } | {key.replace("__", "."): value for key, value in changes.items()}
    row["run_id"] = repr(row)
    common = {"run_id": row["run_id"], "extension": "", "axis": "length", "protocol": protocol}
    scored = [("test", 100, test), ("validation", 100, validation), ("test", 50, early)]
    return row, [
        common | {"split": split, "step": step, "x": x, "metric": metric, "value": value}
        for split, step, accuracies in scored
        for x, accuracy in (accuracies or {}).items()
        for metric, value in [("accuracy", accuracy), ("loss", 7.0)]
    ]


def vit(test=None, validation=None, growth="resize", **changes):
    """As `run`, with accuracies by resolution."""
    settings = {"task": "pictures", "model": "vit", "train__resolution": 28, "model__patch": 7}
    settings["eval__lengths"] = None
    row, points = run(test, validation, protocol=f"{growth} examples=8", **settings | changes)
    for point in points:
        height, _, width = str(point["x"]).partition("x")
        point |= {"axis": "resolution", "x": int(height), "axis2": "width" if width else ""}
        point["x2"] = int(width) if width else None
    return row, points


def on_grid(made, cells, **changes):
    """Adds rows along a second axis to a run. Accuracies are given by (value, length)."""
    row, points = made
    common = {"run_id": row["run_id"], "extension": "", "protocol": "blanks examples=8"}
    common |= {"split": "test", "step": 100, "metric": "accuracy", "axis": "density"}
    return row, points + [
        common | {"x": x, "axis2": "length", "x2": length, "value": value} | changes
        for (x, length), value in cells.items()
    ]


def frames(*made):
    runs = pd.DataFrame([row for row, _ in made]).drop_duplicates("run_id")
    curves = pd.DataFrame([point for _, points in made for point in points])
    if "axis2" in curves:  # As a sweep gives them; the other frames stand for older ones.
        curves = curves.fillna({"axis2": ""})
        curves = curves.astype(dict.fromkeys(curves.select_dtypes(exclude="number"), "category"))
    return runs, curves


def score(*made):
    return scores(*frames(*made))


def chosen_rates(*made):
    return list(score(*made).query("chosen")["learning_rate"])


def printed(table):
    console = Console(file=io.StringIO(), width=80)
    console.print(score_table(table))
    return console.file.getvalue()


def exporting(record):
    """Stands in for `panels.export`. The PNG is whatever `record` makes of the figure."""
    return lambda figure, _: {"png": record(figure) or b"", "svg": b"<svg/>"}


def draw(*made, logged=False):
    """Gives the page, and the figures by name. If `logged`, every run has one training point."""
    drawn = []
    runs, curves = frames(*made)
    training = runs[["run_id"]].assign(step=100, loss=1.0, accuracy=0.5) if logged else NOTHING
    with mock.patch.object(panels, "export", exporting(drawn.append)):
        files = render_report(runs, curves, training)
    page = readable(files.pop("report.html"))
    names = (name.removeprefix("figures/").removesuffix(".png") for name in files)
    return page, dict(zip(names, drawn, strict=True))


def page_of(*made):
    """Without figures, which take most of the time."""
    with mock.patch.object(sections, "_figures", return_value={}):
        return draw(*made)[0]


def readable(page):
    return re.sub(r"(?s)<(script|style)\b.*?</\1>|<meta.*?>", "", page.decode())


def parts(page):
    """What is common to the whole page, and then each task's section."""
    section = r'(?s)<section class="task".*?</section>'
    return re.sub(section, "", page), *re.findall(section, page)


def lines(axes):
    """The y values of each line of data. Only the chance line has no marker."""
    return [list(np.round(ln.get_ydata(), 6)) for ln in axes.lines if ln.get_marker() != "None"]


def heat(axes):
    """A heat map's rows from the bottom up, with -1 for a blank cell."""
    return axes.collections[0].get_array().filled(-1).round(6).tolist()
