"""How each group's line looks, and which lines share a panel."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from pe_research.analysis.groups import Group
from pe_research.analysis.wording import joined

# Okabe and Ito's blue, vermilion and black, and nine from a search for the set whose nearest two
# are furthest apart, in normal vision and in simulated protanopia, deuteranopia and tritanopia.
COLOURS = ["#0072b2", "#d55e00", "#00cccc", "#881100", "#eeaa00", "#9988ff"]
COLOURS += ["#002299", "#000000", "#997788", "#666655", "#aaaa99", "#553344"]
# These cycles have coprime lengths, so 55 encodings can be told apart without any colour.
_MARKERS = "os^DvPX<*>p"
_DASHES = ["-", (0, (5, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (1, 1)), (0, (4, 1, 1, 1, 1, 1))]
# Lines in a figure that is not split, and in each panel of one that is.
_MOST_TRAINED, _TRAINED_PER_PANEL = 12, 8
_MOST_LINES, _LINES_PER_PANEL = 22, 16  # With extensions.

Style = dict[str, Any]
Styles = dict[Group, Style]


class Part(NamedTuple):
    title: str
    styles: Styles
    is_cut: bool  # Whether rivals of its lines are in other panels.


def encoding_colours(encodings: list[str], tasks: list[list[Group]]) -> dict[str, str]:
    """One each for the whole page. Where they must repeat, they avoid doing so within a panel."""
    panels = [
        {group.settings["encoding"] for group in part.styles}
        for groups in tasks
        for part in split({group: {} for group in groups}, groups, by_board=True)
    ]
    colours: dict[str, str] = {}
    for encoding in encodings:
        beside = Counter(colours.get(e) for panel in panels if encoding in panel for e in panel)
        used = Counter(colours.values())
        colours[encoding] = min(COLOURS, key=lambda colour: (beside[colour], used[colour]))
    return colours


def line_styles(groups: list[Group], colours: dict[str, str]) -> Styles:
    """An encoding has its own colour, marker and dash. Its variants differ in the last two."""
    styles, extensions = {}, sorted({group.extension for group in groups} - {""})
    for group in groups:
        encoding = group.settings["encoding"]
        variants = sorted({g.variant for g in groups if g.settings["encoding"] == encoding})
        shape = list(colours).index(encoding) + variants.index(group.variant)
        styles[group] = _style(colours[encoding], shape, group, extensions)
    return styles


def split(styles: Styles, lines: list[Group], by_board: bool) -> list[Part]:
    """Each panel that has a line. An extension stays with the model that it extends."""
    parts = []
    for board in dict.fromkeys(group.windows for group in styles) if by_board else [""]:
        groups = [group for group in styles if group.windows == board or not by_board]
        drawn = {group: styles[group] for group in groups if group in lines}
        if len({group.models for group in drawn}) > _MOST_TRAINED or len(drawn) > _MOST_LINES:
            parts += _cut(board, groups, drawn)
        elif drawn:
            parts.append(Part(board, drawn, False))
    return parts


def _cut(board: str, groups: list[Group], drawn: Styles) -> list[Part]:
    """From all of the groups, so that each has the same panel in every figure."""
    models = list(dict.fromkeys(group.models for group in groups))
    count = math.ceil(max(len(models) / _TRAINED_PER_PANEL, len(groups) / _LINES_PER_PANEL))
    parts = []
    for ranks in np.array_split(range(len(models)), min(count, len(models))):
        members = {models[rank] for rank in ranks}
        own = {group: style for group, style in drawn.items() if group.models in members}
        title = joined(board, f"{ranks[0] + 1} to {ranks[-1] + 1} of {len(models)}")
        parts += [Part(title, own, True)] if own else []
    return parts


def _style(colour: str, shape: int, group: Group, extensions: list[str]) -> Style:
    """An extension has its encoding's colour, and the same hollow marker on every encoding."""
    style: Style = {"color": colour, "markersize": 4.5}
    marker = shape
    if group.extension:
        marker = extensions.index(group.extension)
        shape += marker
        style |= {"linewidth": 0.9, "markersize": 5.5, "markerfacecolor": "white", "zorder": 1.9}
    else:
        style["linewidth"] = 2.2 if extensions else 1.5
    return style | {
        "marker": _MARKERS[marker % len(_MARKERS)],
        "linestyle": _DASHES[shape % len(_DASHES)],
    }
