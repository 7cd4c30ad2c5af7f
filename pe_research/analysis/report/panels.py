"""The frame of a figure: its panels, legends, title and caption."""

import dataclasses
import io
import textwrap

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from pe_research.analysis.groups import Group
from pe_research.analysis.report.styles import Style, Styles, split

_MOST_IN_A_COLUMN = 12
RANKED = "Ordered by extrapolation score, best first; those without one come last."
_METADATA = {"pdf": {"CreationDate": None}}  # The same results give the same files.
WIDTH = 7.5  # Of one panel, in inches.


@dataclasses.dataclass
class Panel:
    """Lines that share a legend, on one set of axes for each quantity."""

    styles: Styles
    axes: list[Axes]
    is_cut: bool
    entries: list[tuple[str, Style]] = dataclasses.field(default_factory=list)


def make_panels(
    styles: Styles,
    lines: list[Group],
    x_label: str,
    *y_labels: str,
    by_board: bool = True,
    named: bool = False,
) -> tuple[Figure, list[Panel]]:
    """Empty panels for `lines`. `styles` has all of the task's groups, best first.

    They have room to be `named` beside the axes, if asked.
    """
    parts = split(styles, lines, by_board)
    columns = min(len(parts), 2)
    right, height = (0.73, 4.8) if named else (0.93, 4)
    figure = Figure(figsize=(WIDTH * columns, height), dpi=150)
    panels: list[Panel] = []
    for place, (title, own_styles, is_cut) in enumerate(parts):
        start, end = ((place % columns + edge) / columns for edge in (0.08, right))
        margins = {"left": start, "right": end, "bottom": 0.13, "wspace": 0.25}
        margins["top"] = 0.91 if title else 0.98
        row = list(figure.subplots(1, len(y_labels), squeeze=False, gridspec_kw=margins)[0])
        for axes, y_label in zip(row, y_labels, strict=True):
            axes.set(xlabel=x_label, ylabel=y_label, ylim=(-0.02, 1.02))
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", color="0.88", linewidth=0.5)
        for axes, first in zip(row, panels[0].axes if panels else [], strict=False):
            axes.sharex(first)
            axes.sharey(first)
        if title:
            row[0].set_title(title, loc="left", size=10, weight="bold")
        panels.append(Panel(own_styles, row, is_cut))
    return figure, panels


def finish(figure: Figure, task: str, panels: list[Panel], notes: list[str]) -> Figure:
    """Adds the title, and below each panel, where long names cover no data, its legend."""
    columns = min(len(panels), 2)
    figure.text(0.08 / columns, 1.01, textwrap.fill(task, 70), size=12, weight="bold")
    # Rows hang below the figure, each as far as the legends above it reach. `export` takes them in.
    top = 1.0
    for first in range(0, len(panels), columns):
        legends = []
        for column, panel in enumerate(panels[first : first + columns]):
            for axes in panel.axes if first else []:
                axes.set_position(axes.get_position().translated(0, top - 1))
                axes.set_in_layout(True)  # Which `set_position` turns off.
            corner = (column / columns, top - 1 + 0.02)
            # Wrapped sooner where it could run into the next legend.
            legends.append(_legend(figure, panel.entries, corner, 100 if columns == 1 else 80))
        below = Bbox.union(legends)
        top = below.y0
    if any(panel.is_cut for panel in panels):
        notes = [*notes, RANKED, "Panels share their axes."]
    caption = textwrap.fill(" ".join(filter(None, notes)), 125 * columns)
    figure.text(below.x0, below.y0 - 0.01, caption, va="top", size=8, color="0.3")
    return figure


def export(figure: Figure, suffixes: tuple[str, ...] = ("png", "pdf")) -> dict[str, bytes]:
    """The figure in each format, by suffix."""
    # Measured once, since laying out the text costs as much as drawing it.
    bounds = Bbox.union([figure.get_tightbbox(), figure.bbox_inches]).padded(0.12)
    files = {}
    for suffix in suffixes:
        buffer = io.BytesIO()
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.image_inline": True}):
            metadata = _METADATA.get(suffix)
            figure.savefig(buffer, format=suffix, bbox_inches=bounds, metadata=metadata)
        files[suffix] = buffer.getvalue()
    return files


def _legend(
    figure: Figure, entries: list[tuple[str, Style]], corner: tuple[float, float], wrap: int
) -> Bbox:
    """Adds a legend, and gives its box as fractions of the figure."""
    half = wrap * 42 // 100
    paired = len(entries) > _MOST_IN_A_COLUMN or max(len(label) for label, _ in entries) <= half
    legend = figure.legend(
        [Line2D([], [], **style) for _, style in entries],
        [textwrap.fill(label, half if paired else wrap) for label, _ in entries],
        ncols=2 if paired else 1,
        loc="upper left",
        bbox_to_anchor=corner,
        handlelength=4,
        fontsize=9,
        frameon=False,
    )
    for text, line, (_, style) in zip(legend.texts, legend.get_lines(), entries, strict=True):
        text.set(gid=style.get("gid"))
        line.set(gid=style.get("gid"))
    return legend.get_window_extent().transformed(figure.transFigure.inverted())
