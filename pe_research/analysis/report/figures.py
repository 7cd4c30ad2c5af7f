"""One task's figures of final scores. Groups arrive best first, as legends list them."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pe_research.analysis import images, language
from pe_research.analysis.group import Group
from pe_research.analysis.images import sides
from pe_research.analysis.report import marks, scales
from pe_research.analysis.report.lines import BAND, band, label_of
from pe_research.analysis.report.panels import finish, make_panels
from pe_research.analysis.report.styles import Styles

_EXTENDED = "Hollow markers: an extension, added after training, in its encoding's colour."
_GAPS = "A line has a gap where a seed's score is not finite."

Curves = dict[Group, pd.DataFrame]  # Seeds by places on the x-axis.


def score_figure(task: str, styles: Styles, note: str) -> Figure | None:
    curves = {group: group.curve(group.test) for group in styles}
    if all(curve.empty for curve in curves.values()):
        return None
    first = next(iter(styles))
    if not first.is_text:
        return _over_extents(task, styles, curves, first.axis.capitalize(), first.metric, note)
    note = f"{language.BIGRAM} {note}"
    return _over_extents(task, styles, curves, "Context length (tokens)", first.metric, note)


def position_figure(task: str, styles: Styles, note: str, losses: pd.DataFrame) -> Figure | None:
    """At the longest length. `losses` is the axis of positions in `by_cell`."""
    seeds = {group: group.among(losses) for group in styles}
    length = max((length for rows in seeds.values() for _, length in rows), default=None)
    curves = {
        group: rows.xs(length, axis=1, level="x2").sort_index(axis=1)
        for group, rows in seeds.items()
        if any(length == own for _, own in rows)
    }
    if not curves:
        return None
    boards = {group.board for group in curves}
    left_out = sum(group.board in boards and group not in curves for group in styles)
    notes = [
        "Each point is the mean over the positions since the one before.",
        "All lines read the same tokens, so the bumps that they share come from the text.",
        f"Lines left out, for want of scores at this length: {left_out}." * bool(left_out),
    ]
    x_label = f"Position in a window of {length} tokens"
    return _over_extents(
        task, styles, curves, x_label, "loss", " ".join([*filter(None, notes), note])
    )


def _over_extents(
    task: str, styles: Styles, curves: Curves, x_label: str, metric: str, note: str
) -> Figure:
    """Final test scores. The loss is drawn against position, and has no baseline."""
    first, extended = next(iter(styles)), any(group.extension for group in curves)
    y_label = f"Test {metric}{' in nats per token' * (metric == 'loss')}"
    y_label = y_label.replace(images.PSNR, "PSNR in dB")
    y_label += " (lower is better)" * first.is_text
    figure, panels = make_panels(styles, list(curves), x_label, y_label, named=extended)
    placed = {g: rows.rename(columns=lambda extent: sides(extent)[0]) for g, rows in curves.items()}
    values = [value for rows in curves.values() for value in rows.to_numpy().flat]
    for panel in panels:
        (axes,) = panel.axes
        for group, style in panel.styles.items():
            band(axes, placed[group], style, group.bounds)
            panel.entries.append((label_of(group), style))
        trained = marks.mark_training(axes, curves)
        if metric != "loss":
            marks.mark_chance(axes, styles, inside=extended or first.is_text)
    if first.is_text and metric == "loss":
        scales.compress_losses(axes, values)
    elif first.is_text:
        scales.compress_losses(axes, values + [group.settings["chance"] for group in styles])
        lengths = [n for group, rows in curves.items() for n in (*rows, group.trained[1])]
        scales.log_lengths(axes, lengths)
    elif not first.is_share:
        scales.from_chance_up(axes, values + [group.settings["chance"] for group in styles])
    for panel in panels if extended else []:
        marks.name_lines(panel.axes[0], placed, panel.styles)
    notes = [BAND, _EXTENDED * extended, _GAPS * bool(np.isinf(values).any())]
    return finish(figure, task, panels, [*notes, scales.COMPRESSED * first.is_text, note, trained])
