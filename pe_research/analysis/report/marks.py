"""What a figure shows beside its lines: what was trained on, the baseline, and lines' names."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from pe_research.analysis.group import Group
from pe_research.analysis.images import sides
from pe_research.analysis.report.styles import Style, Styles

_GREY = "0.35"
_NAME_HEIGHT, _NAME_LENGTH = 0.036, 32  # As a share of the axes, and in characters.


class _Name(NamedTuple):
    height: float  # Of the line's end, as a share of the axes.
    end: tuple[float, float]
    text: str
    style: Style


def mark_training(axes: Axes, curves: dict[Group, pd.DataFrame]) -> str:
    """Gives the caption's words for what it drew."""
    first = next(iter(curves))
    if first.is_text:
        return _mark_lengths(axes, curves)
    return (_mark_resolutions if first.axis == "resolution" else _shade_lengths)(axes, curves)


def mark_chance(axes: Axes, styles: Styles, inside: bool = False) -> None:
    """Its name is put `inside` the axes where there is no room beside them."""
    # Chance is often 0, where the left is taken by the name of the training range.
    name, within = ("bigram", 0.08) if next(iter(styles)).is_text else ("chance", 0.8)
    for chance in pd.Series([group.settings["chance"] for group in styles]).dropna().unique():
        axes.axhline(chance, color=_GREY, linewidth=0.8, zorder=1.8)
        x, side = (within, "bottom") if inside else (1.01, "center")
        edge = axes.get_yaxis_transform()
        axes.text(x, chance, name, transform=edge, va=side, color=_GREY, size=9)


def name_lines(axes: Axes, curves: dict[Group, pd.DataFrame], styles: Styles) -> None:
    """Beside the axes, whose scales must be settled: lines of one colour are hard to look up."""
    axes.get_xlim()  # Which applies the automatic limits.
    to_share = axes.transData + axes.transAxes.inverted()
    names = []
    for group, style in styles.items():
        means = curves[group].mean().replace(np.inf, np.nan).dropna()
        if len(means):
            end = float(means.index[-1]), float(means.iloc[-1])
            text = "fine-tuned " * isinstance(group.settings.get("train.parent"), str) + group.name
            text = text if len(text) <= _NAME_LENGTH else f"{text[: _NAME_LENGTH - 1]}…"
            names.append(_Name(to_share.transform(end)[1], end, text, style))
    names.sort()
    for name, height in zip(names, _apart([name.height for name in names]), strict=True):
        colour, gid = name.style["color"], name.style.get("gid")
        leader = {"color": colour, "gid": gid, "linewidth": 0.4, "alpha": 0.7, "relpos": (0, 0.5)}
        axes.annotate(
            name.text,
            name.end,
            (1.04, height),
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "-", "shrinkA": 1, "shrinkB": 4, "patchA": None, **leader},
            color=0.7 * np.array(to_rgb(colour)),  # Pale letters are hard to read.
            va="center",
            size=7.5,
            gid=gid,
            parse_math=False,
        )


def _apart(heights: list[float]) -> np.ndarray:
    """Rising heights, moved until names no longer overlap. They stay within the axes."""
    stack = min(_NAME_HEIGHT, 1 / max(len(heights), 1)) * np.arange(len(heights))
    slack = np.array(heights) - stack
    # The mean of pushing all up and pushing all down.
    spread = (np.maximum.accumulate(slack) + np.minimum.accumulate(slack[::-1])[::-1]) / 2
    return stack + spread.clip(0, 1 - stack.max(initial=0))


def _mark_lengths(axes: Axes, curves: dict[Group, pd.DataFrame]) -> str:
    lengths = sorted({group.trained[1] for group in curves})
    for length in lengths:
        axes.axvline(length, color="0.88", linewidth=7, zorder=0)
    return f"Grey bar: training length ({', '.join(map(str, lengths))})."


def _shade_lengths(axes: Axes, curves: dict[Group, pd.DataFrame]) -> str:
    (shortest, longest), *other_ranges = {group.trained for group in curves}
    if other_ranges:
        return "Training ranges differ, so none is shaded."
    margin = 0.4 * (shortest == longest)
    axes.axvspan(shortest - margin, longest + margin, color="0.92", linewidth=0, zorder=0)
    # Named, as a dark line's band is grey too.
    edge = axes.get_xaxis_transform()
    axes.text(longest, 0.03, "training", transform=edge, rotation=90, ha="right", c=_GREY, size=8)
    lengths = f"length {longest}" if margin else f"lengths {shortest} to {longest}"
    return f"Grey area: training {lengths}."


def _mark_resolutions(axes: Axes, curves: dict[Group, pd.DataFrame]) -> str:
    """Resolutions are placed by their height."""
    for height in {group.trained[0] for group in curves}:
        axes.axvline(height, color="0.88", linewidth=7, zorder=0)
    tested = sorted({extent for curve in curves.values() for extent in curve}, key=sides)
    heights = [sides(extent)[0] for extent in tested]
    label_width = np.ptp(heights) * len(str(tested[-1])) / 60  # An axis holds some 60 digits.
    if all(np.diff(heights) > label_width):
        axes.set_xticks(heights, map(str, tested))
    elif any(isinstance(extent, str) for extent in tested):
        axes.set_xlabel("Resolution (height)")
    trained = sorted({sides(group.settings["train.resolution"]) for group in curves})
    named = ", ".join(f"{height}x{width}" for height, width in trained)
    return f"Grey bar: training resolution ({named}). Each line keeps its training proportions."
