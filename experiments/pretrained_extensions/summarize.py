"""Prints the table of README.md, and draws position.png, from curves.csv or the one given."""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

HERE = Path(__file__).parent
TRAINED, LAST = 2048, 1024
PLAIN, BASELINE = "", "sliding_window"
TICKS = (-0.25, 0, 0.25, 0.5, 1, 2, 5)


def by_position(file: Path) -> pd.DataFrame:
    """A column of losses for each extension, from the best over the whole window."""
    curves = pd.read_csv(file).fillna({"extension": PLAIN})
    rows = curves.query("metric == 'loss' and axis == 'position'")
    losses = rows.pivot_table(index="x", columns="extension", values="value")
    return losses[losses.mean().sort_values(kind="stable").index]


def table(losses: pd.DataFrame) -> str:
    x = losses.index
    ranges = [(x > TRAINED - LAST) & (x <= TRAINED), x > x.max() - LAST, x > 0]
    lines = []
    for name, column in losses.items():
        cells = [f"{column[chosen].mean():.3f}" for chosen in ranges]
        lines.append(f"| {' | '.join([f'`{name}`' if name else 'As trained', *cells])} |")
    return "\n".join(lines)


def figure(losses: pd.DataFrame) -> Figure:
    """Differences, since each range holds other tokens, and all methods share that noise."""
    excess = losses.sub(losses[BASELINE], axis=0).drop(columns=BASELINE)
    drawn = Figure(figsize=(11, 7.5), layout="constrained")
    panels = drawn.subplots(4, 5, sharex=True, sharey=True).ravel()
    for axes, name in zip(panels, excess, strict=False):
        axes.axvspan(0, TRAINED, color="0.92")
        axes.axhline(0, color="0.4", linewidth=0.8)
        axes.plot(excess[name], color="#0072b2")
        axes.set_title(name.partition("(")[0] or "as trained", size=10)
        axes.set_yscale("symlog", linthresh=0.5)
        axes.set_yticks(TICKS, list(map(str, TICKS)))
        axes.set_xticks([0, 2048, 4096, 6144, 8192], ["0", "L", "2L", "3L", "4L"])
    for axes in panels[len(excess.columns) :]:
        axes.remove()
    drawn.suptitle("Pythia-70M on one window of 8,192 tokens. Below 0 beats the sliding window.")
    drawn.supxlabel("Position (L = 2,048, the trained length, is shaded)")
    drawn.supylabel(f"Loss minus that of {BASELINE} (nats)")
    return drawn


if __name__ == "__main__":
    found = by_position(Path(sys.argv[1]) if sys.argv[1:] else HERE / "curves.csv")
    print(table(found))
    figure(found).savefig("position.png", dpi=90)
