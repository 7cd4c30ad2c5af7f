"""One task's figures of how training went. They show no extensions, which come after it."""

import math

import pandas as pd
from matplotlib.figure import Figure

from pe_research.analysis.frames import of_runs, select
from pe_research.analysis.images import growth_of
from pe_research.analysis.intervals import SHARE
from pe_research.analysis.report import marks, scales
from pe_research.analysis.report.lines import ALONE, BAND, label_of, over_steps
from pe_research.analysis.report.panels import finish, make_panels
from pe_research.analysis.report.styles import Styles
from pe_research.analysis.text import extents_text, joined


def training_figure(task: str, styles: Styles, note: str, training: pd.DataFrame) -> Figure | None:
    """`training` has a row per run and a column per (metric, step)."""
    # Runs were trained once, however many extensions and protocols of text they were scored with.
    once = {group.models: group for group in reversed(styles) if not group.extension}
    logged = {group: training[training.index.isin(group.runs.index)] for group in once.values()}
    logged = {group: rows for group, rows in logged.items() if len(rows)}
    if not logged:
        return None
    first = next(iter(styles))
    y_labels = [
        "Training loss" + " in nats per token" * first.is_text,
        "Training accuracy" + " by token" * (first.axis == "length"),
    ]
    figure, panels = make_panels(styles, list(logged), "Step", *y_labels, by_board=False)
    losses, alone = [], False
    for panel in panels:
        loss, accuracy = panel.axes
        for group, style in panel.styles.items():
            rows = logged[group]
            alone |= over_steps(loss, rows["loss"], group, style, (0, math.inf))
            over_steps(accuracy, rows["accuracy"], group, style, SHARE)
            stable = group.runs.loc[rows.index, "status"] != "diverged"
            losses += rows["loss"][stable].stack().dropna().tolist()
            panel.entries.append((label_of(group), style))
    # A diverging loss leaves the panel, where it would otherwise flatten all the others.
    if first.is_text:
        scales.compress_losses(loss, losses)
        note = f"{scales.COMPRESSED.replace('vertical', 'left')} {note}"
    else:
        loss.set_ylim(0, 1.05 * max(losses, default=0) or None)
    return finish(figure, task, panels, [BAND, ALONE * alone, note])


def progress_figure(task: str, styles: Styles, note: str, accuracy: pd.DataFrame) -> Figure | None:
    """The extrapolation score against step, if there was evaluation during training."""
    accuracy = of_runs(accuracy, pd.Index([run for g in styles for run in g.runs.index]))
    accuracy = select(accuracy, extension="")
    early = accuracy.index[~accuracy.index.get_level_values("final").astype(bool)]
    split = "test" if "test" in early.unique("split") else "validation"
    first, protocols = next(iter(styles)), {group.protocol for group in styles}
    lines = []
    for group in (group for group in styles if not group.extension):
        own = of_runs(accuracy, group.runs.index)
        for (protocol, of_split), rows in own.groupby(["protocol", "split"]):
            is_foreign = protocol != group.protocol and (protocol in protocols or group.is_text)
            is_foreign |= growth_of(protocol) != group.growth
            if of_split != split or is_foreign or all(rows.index.unique("final")):
                continue
            # Only lengths scored at every step, or a change of lengths would look like progress.
            rows = group.beyond(rows.dropna(axis=1)).droplevel(["protocol", "split", "final"])
            if not rows.empty:
                label = joined(label_of(group), protocol * (protocol != group.protocol))
                lines.append((group, label, tuple(rows), rows.mean(axis=1).unstack("step")))
    if not lines:
        return None
    y_label = f"Extrapolation score ({split} {first.metric})"
    figure, panels = make_panels(styles, [group for group, *_ in lines], "Step", y_label)
    differ = len({lengths for _, _, lengths, _ in lines}) > 1
    alone = False
    for panel in panels:
        (axes,) = panel.axes
        for group, label, lengths, by_step in lines:
            if style := panel.styles.get(group):
                alone |= over_steps(axes, by_step, group, style, group.bounds)
                scored_at = extents_text(lengths, first.axis) * differ
                panel.entries.append((joined(label, scored_at), style))
        marks.mark_chance(axes, styles, inside=first.is_text)
    values = [value for *_, by_step in lines for value in by_step.to_numpy().flat]
    values += [group.settings["chance"] for group in styles]
    if first.is_text:
        scales.compress_losses(axes, values)
        note = f"Lower is better. {scales.COMPRESSED} {note}"
    elif not first.is_share:
        scales.from_chance_up(axes, values)
    covered = "" if differ else f"Scored at {extents_text(lengths, first.axis)}."
    return finish(figure, task, panels, [BAND, ALONE * alone, covered, note])
