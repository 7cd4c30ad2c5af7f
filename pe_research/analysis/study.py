"""A workdir's groups with their test scores as arrays, and which of them may be compared."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from pe_research.analysis.frames import (
    COUNTS,
    OWNER,
    baselines,
    by_cell,
    by_size,
    score_rows,
    sides,
)
from pe_research.analysis.groups import Group, seed_groups
from pe_research.errors import unknown

SCORES = ("in_distribution", "extrapolation")


class Point(NamedTuple):
    """A place that was tested, as curves.csv names it."""

    axis: str
    x: float | None
    axis2: str = ""
    x2: int | None = None


class Setup(NamedTuple):
    """What groups of one task must have in common to be compared."""

    model: str
    settings: str
    protocol: str


# A score, and the shifted test that it is of. Without a shift, the point has no `x`.
Summary = tuple[str, Point]


@dataclasses.dataclass
class Curve:
    """A group's final test scores along one axis, with what its diverged seeds count as."""

    seeds: list[int]
    points: dict[Point, int]  # The column of each.
    values: Float[np.ndarray, "seeds points"]
    summaries: dict[Summary, list[Point]]  # What each is the mean of.

    def at(self, points: Sequence[Point]) -> Float[np.ndarray, "seeds chosen"]:
        return self.values[:, [self.points[point] for point in points]]


class Study:
    """Grouping is the slow part of every table, so a report does it once."""

    def __init__(self, runs: pd.DataFrame, curves: pd.DataFrame) -> None:
        self.runs, self._all_rows = runs, curves
        rows = score_rows(runs, curves)
        self.by_size, self.by_cell = by_size(rows), by_cell(rows)
        self.groups = seed_groups(runs, self.by_size, baselines(runs, curves))
        _add_counts(self.groups, rows[rows["final"] & (rows["split"] == "test")])

    def rows(self, task: str, metric: str) -> pd.DataFrame:
        """A task's `score_rows` of any metric."""
        return score_rows(self.runs[self.runs["task"] == task], self._all_rows, metric)

    @functools.cached_property
    def curves(self) -> dict[Group, dict[str, Curve]]:
        """Those of the groups that are shown, by axis."""
        return {group: _curves(group, self.by_cell) for group in self.groups if group.shown}

    @functools.cached_property
    def contests(self) -> dict[Setup, dict[str, dict[str, Group]]]:
        """The groups that may be compared, by task and by name."""
        candidates = collections.defaultdict(list)
        scored = [group for group in self.curves if len(group.test)]
        for group in self.curves:
            for setup in _setups(group, scored):
                candidates[setup, group.settings["task"], group.name].append(group)
        contests: dict[Setup, dict[str, dict[str, Group]]] = {}
        for (setup, task, name), groups in sorted(candidates.items()):
            entries = contests.setdefault(setup, {}).setdefault(task, {})
            if len(groups) == 1 or not any(len(group.test) for group in groups):
                entries[name] = max(groups, key=lambda group: group.unfinished)
            else:  # There are no validation scores to choose by, and test scores must not.
                for group in groups:
                    entries[f"{name} at learning rate {group.settings['learning_rate']:g}"] = group
        return contests

    def require(self, names: Sequence[str]) -> None:
        known = {name for tasks in self.contests.values() for t in tasks.values() for name in t}
        for name in names:
            if name not in known:
                raise unknown("encoding", str(name), known)


def frame(rows: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    """With the types that curves.csv has for a point."""
    types = {"x": float, "x2": "Int64"}
    return pd.DataFrame(rows, columns=columns).astype({c: types[c] for c in types if c in columns})


def _add_counts(groups: list[Group], rows: pd.DataFrame) -> None:
    """From the rows of the final test scores."""
    if rows[COUNTS].isna().all(axis=None):
        return
    whole = rows[rows["axis"] != "position"]  # Positions are parts of a length's score.
    non_finite = whole.groupby(OWNER, observed=True)["non_finite"].sum(min_count=1).to_dict()
    seen = by_size(rows, "seen_in_training").droplevel(["split", "step", "final"])
    for group in groups:
        counts = [
            non_finite.get((run, group.extension, group.protocol)) for run in group.test.index
        ]
        group.non_finite = pd.Series(counts, dtype=float).sum(min_count=1)
        group.seen_in_training = group.inside(group.among(seen)).mean().mean()


def _setup(group: Group) -> Setup:
    return Setup(group.settings["model"], group.other_settings, group.protocol)


def _setups(group: Group, scored: list[Group]) -> set[Setup]:
    """Runs without scores have no protocol. They count wherever their rivals do."""
    own = _setup(group)
    if len(group.test) or own.protocol != group.growth:
        return {own}
    alike = [g for g in scored if own == _setup(g)._replace(protocol=g.growth)]
    on_task = {_setup(g) for g in alike if g.settings["task"] == group.settings["task"]}
    elsewhere = {_setup(g) for g in alike if g.metric.is_loss == group.metric.is_loss}
    return on_task or elsewhere or {own}


def _curves(group: Group, grids: dict[str, pd.DataFrame]) -> dict[str, Curve]:
    test = group.with_diverged(alone=True)
    if test.empty:
        return {}
    test = test[sorted(test, key=sides)]
    points = {}
    for size in test:
        height, width = sides(size)
        points[size] = Point(group.axis, height, *(("width", width) if width != height else ()))
    summaries = {
        (score, Point(group.axis, None)): [points[size] for size in part(test)]
        for score, part in zip(SCORES, (group.inside, group.beyond), strict=True)
    }
    curves = {group.axis: _curve(group, test, list(points.values()), summaries)}
    shortest, longest = group.trained
    for axis, grid in grids.items():
        cells = group.with_diverged(grid, alone=True).sort_index(axis=1)
        if cells.empty:
            continue
        tested, summaries = [Point(axis, x, "length", length) for x, length in cells], {}
        for point, (x, length) in zip(tested, cells, strict=True):
            if length >= shortest and not group.windows:  # Positions in a text are not shifts.
                summaries.setdefault((SCORES[length > longest], Point(axis, x)), []).append(point)
        curves[axis] = _curve(group, cells, tested, summaries)
    return curves


def _curve(
    group: Group, scores: pd.DataFrame, points: list[Point], summaries: dict[Summary, list[Point]]
) -> Curve:
    columns = {point: column for column, point in enumerate(points)}
    return Curve(group.seeds(scores), columns, scores.to_numpy(float), summaries)
