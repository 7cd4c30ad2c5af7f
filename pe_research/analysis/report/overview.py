"""The heat map at the top of the report: a row for each encoding and a column for each task."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from pe_research.analysis import wording
from pe_research.analysis.groups import Group
from pe_research.analysis.report.sections import section_name
from pe_research.analysis.study import Setup, Study

Row = dict[Any, Any]  # Of `scores`, with its `group`.


class Measure(NamedTuple):
    title: str
    column: str  # Of `scores`.
    score: str = ""  # Set if it is a mean, which has an interval and ranks.


_MEASURES = [
    Measure("Extrapolation score: mean over seeds", "extrapolation_mean", "extrapolation"),
    Measure("In-distribution score: mean over seeds", "in_distribution_mean", "in_distribution"),
    Measure("Share of seeds that solve the task", "solved"),
    Measure("Best of n runs, chosen on the test set", "best_of_n"),
]
_DARK = 0.72  # The shade from which white figures have more contrast than black ones.


def best_first(study: Study, ranks: pd.DataFrame) -> list[str]:
    """Every name that is compared, by its mean rank in extrapolation and then in distribution."""
    ranks = ranks[ranks["x"].isna()]
    # As a share of the field, which is larger in some setups than in others.
    rivals = ranks.groupby([*Setup._fields, "score"])["name"].transform("size")
    shares = (ranks["mean_rank"] - 1) / (rivals - 1)
    means = shares.groupby([ranks["score"], ranks["name"]]).mean().dropna()
    scores = [measure.score for measure in _MEASURES if measure.score]
    return sorted(
        _entrants(study), key=lambda name: ([means.get((s, name), np.inf) for s in scores], name)
    )


def setup_words(study: Study) -> dict[Setup, str]:
    """What sets each apart from the others."""
    setups = list(study.contests)
    words = [{*setup.protocol.split()} for setup in setups if setup.protocol]
    return {
        setup: wording.joined(
            setup.model if any(other.model != setup.model for other in setups) else "",
            setup.settings,
            " ".join(word for word in setup.protocol.split() if not all(word in w for w in words)),
        )
        for setup in setups
    }


def heat_maps(
    study: Study, table: pd.DataFrame, ranks: pd.DataFrame, names: list[str]
) -> list[dict[str, Any]]:
    """One for each measure that has a value. `table` has the scores, with each row's `group`."""
    rows = {row["group"]: row for row in table.to_dict("records")}
    measures = [measure for measure in _MEASURES if table[measure.column].notna().any()]
    entrants, words = _entrants(study), setup_words(study)
    heads = [{"name": name} | _whole_row(entrants[name], study.runs) for name in names]
    maps = []
    for measure in measures or _MEASURES[: bool(names)]:
        columns = []
        for setup, tasks in study.contests.items():
            own = ranks[(ranks[list(Setup._fields)] == list(setup)).all(axis=1) & ranks["x"].isna()]
            own = own[own["score"] == measure.score]
            if len(tasks) > 1 and len(own):
                columns.append(_rank_column(own, words[setup]))
            for task, entries in tasks.items():
                scores = {name: rows[group] for name, group in entries.items()}
                columns.append(_task_column(task, words[setup], scores, measure))
        maps.append({"title": measure.title, "rows": heads, "columns": columns})
    return maps


def _entrants(study: Study) -> dict[str, Group]:
    contests = (entries for tasks in study.contests.values() for entries in tasks.values())
    return {name: group for entries in contests for name, group in entries.items()}


def _whole_row(group: Group, runs: pd.DataFrame) -> dict[str, Any]:
    """A cell counts only the chosen learning rate's seeds, and the others must be seen too."""
    statuses = runs.loc[runs["encoding"] == group.settings["encoding"], "status"]
    diverged, done = (statuses == "diverged").sum(), (statuses == "done").sum()
    missing = _marks(diverged, len(statuses) - done - diverged)
    return {"group": group, "runs": len(statuses), "missing": missing}


def _rank_column(ranks: pd.DataFrame, words: str) -> dict[str, Any]:
    tasks, left_out = ranks.iloc[0][["tasks", "tasks_left_out"]]
    covered = f"on {tasks} of {tasks + left_out} tasks" if left_out else f"on {tasks} tasks"
    means = dict(zip(ranks["name"], ranks["mean_rank"], strict=True))
    return {"title": "Mean rank", "note": wording.joined(covered, words), "ranks": means}


def _task_column(task: str, words: str, rows: dict[str, Row], measure: Measure) -> dict[str, Any]:
    values = pd.Series([row[measure.column] for row in rows.values()])
    covered = f"{measure.score or 'extrapolation'}_lengths"
    differ = len({row[covered] for row in rows.values() if row["scored"]}) > 1
    first = next(iter(rows.values()))["group"]
    notes = [words, first.metric.direction, f"{first.axis}s differ by row" if differ else ""]
    best = 1 if first.metric.is_share else values.min() if first.metric.is_loss else values.max()
    cells = {name: _cell(row, measure, best) for name, row in rows.items()}
    note = wording.joined(*notes)
    return {"title": task, "note": note, "link": section_name(first), "cells": cells}


def _cell(row: Row, measure: Measure, best: float) -> dict[str, Any]:
    group, value = row["group"], row[measure.column]
    if measure.column == "best_of_n":
        said = f"{wording.number(value)}, best of {row['n']}, chosen on test"
    else:
        ends = (row[f"{measure.score or measure.column}_{end}"] for end in ("low", "high"))
        said = wording.interval_text(value, *ends)
    if measure.score == "in_distribution" and pd.notna(group.seen_in_training):
        said += f"; {wording.percent(group.seen_in_training)} seen in training"
    non_finite = wording.non_finite_text(group.non_finite)
    cell = {
        "value": wording.number(value, 3 if group.metric.is_loss else 2),
        "said": wording.joined(said, f"{row['scored']} scored", *group.missing, non_finite),
        "missing": _marks(group.diverged, group.unfinished + group.without_extension),
        "colours": None,
    }
    if np.isnan(value):
        return cell
    # Chance differs between tasks, and would make a failure on an easy one look like a success.
    worst = 0 if measure.column == "solved" else np.nan_to_num(group.chance)
    gain, room = group.metric.sign * (np.array([value, best]) - worst)
    shade = float(np.clip(gain / room, 0, 1)) if room > 0 else 0.0
    return cell | {"colours": _colours(shade)}


def _colours(shade: float) -> tuple[str, str]:
    """Of a cell and of its figures. One hue, so that only lightness has to be seen."""
    return to_hex(colormaps["Blues"](shade)), "#fff" if shade >= _DARK else "#000"


def _marks(diverged: int, unfinished: int) -> str:
    return " ".join(f"{n}{mark}" for n, mark in [(diverged, "d"), (unfinished, "u")] if n)
