"""One group's line in a figure, and its label."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from pe_research.analysis.group import Group
from pe_research.analysis.intervals import mean_interval
from pe_research.analysis.report.styles import Style
from pe_research.analysis.text import joined

_FEW_SEEDS = 5
BAND = (
    "Lines: mean over finished seeds. Bands: its 95% t interval. "
    f"Faint lines: each seed, where there are 2 to {_FEW_SEEDS}."
)
ALONE = "Thin lines that end in a dot: seeds that diverged, failed or are unfinished."

Bounds = tuple[float, float]  # What the quantity can be.


def band(axes: Axes, seeds: pd.DataFrame, style: Style, bounds: Bounds) -> None:
    """The mean of the rows and its interval, at the columns that all of them have."""
    seeds = seeds.dropna(axis=1)
    if seeds.empty:
        return
    x, values = seeds.columns.to_numpy(float), seeds.replace(np.inf, np.nan).to_numpy(float)
    mean, low, high = mean_interval(values, bounds)
    own = {"color": style["color"], "gid": style.get("gid")}
    alpha = 0.05 if "markerfacecolor" in style else 0.09  # Extensions share a colour.
    # The edge keeps the interval visible where there is only one x.
    axes.fill_between(x, low, high, alpha=alpha, linewidth=0 if len(x) > 1 else 6, **own)
    if 1 < len(values) <= _FEW_SEEDS and len(x) > 1:
        paths = [np.column_stack([x, seed]) for seed in values]
        axes.add_collection(LineCollection(paths, linewidth=0.5, alpha=0.45, zorder=1.5, **own))
    elif 1 < len(values) <= _FEW_SEEDS:
        axes.scatter(x.repeat(len(values)), values[:, 0], marker="_", alpha=0.45, **own)
    # Staggered, so that the markers of lines that coincide do not hide each other.
    stride = 1 if len(x) <= 16 else len(x) // 8
    markers = (int(0.38 * len(axes.lines) * stride) % stride, stride)
    axes.plot(x, mean, markevery=markers, **style)


def over_steps(axes: Axes, seeds: pd.DataFrame, group: Group, style: Style, bounds: Bounds) -> bool:
    """True if a seed is unfinished. It is drawn singly, as a mean would jump where it stops."""
    finished = (group.runs.loc[seeds.index, "status"] == "done") | seeds.index.isin(
        group.test.index
    )
    band(axes, seeds[finished], style, bounds)
    own = {"color": style["color"], "gid": style.get("gid")}
    for _, seed in seeds[~finished].iterrows():
        axes.plot(seed.dropna(), linewidth=0.6, marker=".", markevery=[-1], **own)
    return not finished.all()


def label_of(group: Group) -> str:
    missing = ", ".join(group.missing)
    seeds = f"{len(group.test)} of {len(group.runs)} seeds: {missing}" if missing else ""
    return joined(group.name, group.variant, seeds)
