"""One task's part of the report: its figures and tables."""

import hashlib
import re
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from pe_research.analysis import language, text
from pe_research.analysis.frames import Sources
from pe_research.analysis.group import Group
from pe_research.analysis.images import GROWTHS
from pe_research.analysis.rates import FOR_EXTENSIONS
from pe_research.analysis.report import figures, heatmaps, panels, step_figures
from pe_research.analysis.report.inline import gid_of, inline_svg
from pe_research.analysis.report.styles import Styles, line_styles
from pe_research.analysis.scores import other_proportions, shared_extents

_OVER_STEPS = ("training", "progress")


class Key(NamedTuple):
    """What is the same all over the page. Filters know a line by its place in `lines`."""

    lines: dict[str, str]  # The encoding of each name.
    colours: dict[str, str]  # By encoding.

    @classmethod
    def of(cls, groups: list[Group], colours: dict[str, str]) -> "Key":
        return cls(dict(sorted({g.name: g.settings["encoding"] for g in groups}.items())), colours)

    def number(self, group: Group) -> int:
        return list(self.lines).index(group.name)

    def styles(self, groups: list[Group]) -> Styles:
        styles = line_styles(groups, self.colours)
        return {g: style | {"gid": gid_of(self.number(g))} for g, style in styles.items()}


def section(
    rows: pd.DataFrame, runs: pd.DataFrame, sources: Sources, key: Key
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the template needs, and the figures' files. `rows` are scores, with their `group`."""
    groups = list(rows["group"])
    task, growth, name = groups[0].settings["task"], groups[0].growth, section_name(groups[0])
    heading, images = text.heading(task, growth), []
    files: dict[str, bytes] = {}
    for ending, figure in _figures(groups, sources, key).items():
        if figure is not None:
            stem = f"{name}-{ending}" if ending else name
            exported = panels.export(figure, ("png", "pdf", "svg"))
            svg = inline_svg(exported.pop("svg"), stem, f"Figure {stem}")
            files |= {f"figures/{stem}.{suffix}": data for suffix, data in exported.items()}
            is_wide = figure.get_figwidth() > panels.WIDTH
            images.append({"svg": svg, "wide": is_wide, "over_steps": ending in _OVER_STEPS})
    boards = rows.groupby(rows["group"].map(lambda group: group.board), sort=False)
    return {
        "task": task,
        "heading": heading,
        "tests": GROWTHS.get(growth, ""),
        "name": name,
        "is_text": groups[0].is_text,
        "metric": groups[0].metric,
        "chances": rows["chance"].tolist(),
        "settings": constant_settings(runs[runs["task"] == task]),
        "protocols": list(rows.loc[rows["scored"] > 0, "protocol"].sort_values().unique()),
        "images": images,
        "boards": [_board(part, sources) for _, part in boards],
    }, files


def section_name(group: Group) -> str:
    """Its id in the page, and the start of its figures' names."""
    return _file_name(group.settings["task"]) + f"-{group.growth}" * bool(group.growth)


def _figures(groups: list[Group], sources: Sources, key: Key) -> dict[str, Figure | None]:
    """By the end of their file names."""
    task, growth = groups[0].settings["task"], groups[0].growth
    styles, rates = key.styles([group for group in groups if group.shown]), _rate_note(groups)
    heading = text.heading(task, growth)
    counts = " or ".join(map(str, sorted({len(group.runs) for group in styles})))
    note = f"Seeds run per line: {counts}. {rates}".strip()
    scoring_note = f"{note} {GROWTHS.get(growth, '')}".strip()
    drawn = {"": figures.score_figure(heading, styles, scoring_note)}
    if sources.by_position is not None:
        drawn["position"] = figures.position_figure(heading, styles, note, sources.by_position)
    drawn["training"] = step_figures.training_figure(heading, styles, note, sources.logs)
    drawn["progress"] = step_figures.progress_figure(heading, styles, scoring_note, sources.scores)
    for axis, cells in sources.grids.items():
        if figure := heatmaps.grid_figure(task, axis, styles, rates, cells):
            drawn[_file_name(axis, taken=_OVER_STEPS)] = figure
    return drawn


def _board(rows: pd.DataFrame, sources: Sources) -> dict[str, Any]:
    """The tables of rows that are ranked against each other."""
    shown = list(rows.loc[rows["shown"], "group"])
    by_length = {
        title: [(group, group.among(frame).mean().to_dict()) for group in shown if len(group.test)]
        for title, frame in sources.by_length.items()
        if shown[0].is_text
    }
    return {
        "protocol": shown[0].board,
        "meaning": language.meaning(shown[0].board),
        "axis": shown[0].axis,
        "is_text": shown[0].is_text,
        "is_share": shown[0].is_share,
        "shown": rows[rows["shown"]].to_dict("records"),
        "passed": rows[~rows["shown"]].to_dict("records"),
        "lengths": {s: shared_extents(rows, s) for s in ("in_distribution", "extrapolation")},
        "has_rates": rows["learning_rate"].nunique() > 1,
        "other_proportions": other_proportions(rows),
        "tested": sorted({n for group in shown if group.is_text for n in group.test}),
        "by_length": by_length,
    }


def constant_settings(runs: pd.DataFrame) -> dict[str, str]:
    settings = text.settings_text(runs)
    values = {name: settings[name].unique() for name in settings}
    return {name: v[0] for name, v in values.items() if len(v) == 1 and v[0] != "unset"}


def _rate_note(groups: list[Group]) -> str:
    """What a figure must say about learning rates when it is seen without the page."""
    notes = []
    if not all(group.shown for group in groups):
        notes.append("Only the learning rates chosen on validation are drawn.")
        notes += [FOR_EXTENSIONS] * any(group.extension for group in groups)
    if len({g.settings["learning_rate"] for g in groups if g.shown and not g.chosen}) > 1:
        notes.append("Where there are no validation scores, all rates are drawn.")
    return " ".join(notes)


def _file_name(name: str, taken: tuple[str, ...] = ()) -> str:
    """A plain name is kept. Others get a digest, to stay apart even where case is ignored."""
    plain = re.sub(r"[^a-z0-9_]+", "_", name.lower()).strip("_")[:60] or "task"
    digest = hashlib.sha256(name.encode()).hexdigest()[:12]
    return plain if plain == name and name not in taken else f"{plain}-{digest}"
