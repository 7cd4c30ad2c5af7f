"""The benchmark's samples as Markdown. Given a speed.json, it prints that file's tables."""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def table(heading: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the range."""
    if not values:
        return ""
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def _rates(samples: list[Row]) -> Iterator[str]:
    for place, count in dict.fromkeys((row["place"], row["members"]) for row in samples):
        chosen = [row for row in samples if (row["place"], row["members"]) == (place, count)]
        rows, ratios, shares = [], [], []
        for task in dict.fromkeys(row["task"] for row in chosen):
            own = [row for row in chosen if row["task"] == task]
            paired = [row for row in own if "released" in row]
            ratios.append([row["ours"] / row["released"] for row in paired])
            shares.append([row["share"] for row in own])
            rates = spread([row["ours"] for row in own]), spread([r["released"] for r in paired])
            rows.append([task, *rates, spread(ratios[-1]), spread(shares[-1], ".0%")])
        ratio, share = (
            [statistics.geometric_mean(each) for each in zip(*column, strict=True)]
            for column in (ratios, shares)
        )
        rows.append(["Geometric mean", "", "", spread(ratio), spread(share, ".0%")])
        peak = statistics.median(row["peak"] for row in chosen) / 1e9
        heading = [f"{place.capitalize()}, populations of {count}", "Ours", "Released", "Ratio"]
        yield table([*heading, f"Share of {peak:.0f} GFLOP/s"], rows)


def _whole_runs(samples: list[Row]) -> Iterator[list[str]]:
    for cold in (row for row in samples if "ours" in row):
        yield ["Cold start to finished curves, 4 seeds", f"{cold['ours']:.0f} s"]
        if "released" in cold:
            theirs = f"4 x {cold['released_one_seed']:.0f} s"
            ratio = f"{cold['released'] / cold['ours']:.1f} times as long"
            yield ["The released code, one seed's time multiplied", f"{theirs}, {ratio}"]
    if seconds := [row["second"] for row in samples if "second" in row]:
        yield ["Second start, to the first step", f"{spread(seconds, '.1f')} s"]
    for share in (row["overhead"] for row in samples if "overhead" in row):
        yield ["Checkpoints, logging and data", f"{share:.1%} of training"]


def markdown(results: Row) -> str:
    about = "{processor}, {cores} cores; devices: {devices}; JAX {jax}.".format(
        **results["machine"]
    )
    whole = list(
        _whole_runs([r for part in ("start", "restart", "overhead") for r in results.get(part, [])])
    )
    tables = [
        *_rates(results.get("rates", [])),
        *([table(["Measure", "Result"], whole)] if whole else []),
    ]
    return "\n\n".join([f"Machine: {about}", *tables])


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
