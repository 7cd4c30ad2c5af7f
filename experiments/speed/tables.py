"""The benchmark's samples as Markdown. Given a speed.json, it prints that file's table."""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_MODES = {"eager": "eager", "compiled": "compiled"}


def table(heading: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the range."""
    if len(values) < 2:
        return "".join(f"{value:{form}}" for value in values)
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def _column(rows: list[Row], key: str) -> list[float]:
    return [row[key] for row in rows if key in row]


def _groups(rows: list[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def _costs(work: str, rows: list[Row], peers: dict[str, str], unit: str, form: str) -> list[str]:
    """The ratio is to the peer that is cheapest over all rounds, and pairs each round's samples."""
    ours, found = _column(rows, "ours"), {name: _column(rows, key) for key, name in peers.items()}
    medians = {name: statistics.median(costs) for name, costs in found.items() if costs}
    best = found[min(medians, key=medians.__getitem__)] if medians else []
    theirs = ", ".join(f"{cost:{form}} {unit} {name}".strip() for name, cost in medians.items())
    ratios = [cost / own for cost, own in zip(best, ours, strict=False)]
    return [work, f"{statistics.median(ours):{form}} {unit}", theirs, spread(ratios)]


def _per_step(rows: list[Row]) -> list[Row]:
    """Rates as milliseconds for each step of a model."""
    return [{k: 1000 / row[k] for k in ("ours", "released", *_MODES) if k in row} for row in rows]


def _against_nanogpt(results: Row) -> Iterator[list[str]]:
    sizes = _groups(results.get("steps", []), "context", "batch", "dropout")
    for (context, batch, dropout), rows in sizes.items():
        work = f"A step at context {context:,}, batch {batch}"
        work += f", dropout {dropout}" if dropout else ""
        yield _costs(work, _per_step(rows), _MODES, "ms", ",.0f")
    if sizes:
        shares = spread(_column(results["steps"], "kernel"), ".1%")
        yield ["The kernel's share of those steps", shares, "", ""]
    if rows := results.get("seeds"):
        work = "A step of each of {members} seeds at context {context}, on the whole machine"
        yield _costs(work.format(**rows[0]), _per_step(rows), _MODES, "ms", ".0f")
    if rows := results.get("scoring"):
        yield _costs(f"Scoring {rows[0]['context']:,} tokens", rows, _MODES, "s", ".2f")
        last = rows[-1]
        peaks = {k: last[f"{k}_bytes"] / 1e9 for k in ("ours", *_MODES) if k in last}
        yield _costs("Its process's peak memory", [peaks], _MODES, "GB", ".2f")


def _against_study(results: Row) -> Iterator[list[str]]:
    for (place, count), rows in _groups(results.get("rates", []), "place", "members").items():
        # Each round's geometric mean over the tasks.
        keys = rows[0].keys() & {"ours", "released", "share"}
        rounds = [
            {key: statistics.geometric_mean(_column(list(tasks), key)) for key in keys}
            for tasks in zip(*_groups(rows, "task").values(), strict=True)
        ]
        where = "one core" if place == "one core" else "the whole machine"
        work = f"A step in populations of {count}, on {where}"
        yield _costs(work, _per_step(rounds), {"released": ""}, "ms", ".0f")
        peak = f"Its share of the peak of {statistics.median(_column(rows, 'peak')) / 1e9:.0f}"
        yield [f"{peak} GFLOP/s", spread(_column(rounds, "share"), ".0%"), "", ""]
    if rows := results.get("starts"):
        yield [
            "A second start, to its first step",
            f"{spread(_column(rows, 'first_step'), '.1f')} s",
            "",
            "",
        ]
        status = [{"ours": row["status"], "imports": row["imports"]} for row in rows]
        yield _costs(
            "`status`", status, {"imports": "to import flax, optax and pandas"}, "s", ".2f"
        )


def markdown(results: Row) -> str:
    about = "Machine: {processor}, {cores} cores; devices: {devices}; JAX {jax}"
    about += f"; PyTorch {results['torch']}." if "torch" in results else "."
    groups = {
        "The `gpt2` block, and nanoGPT as installed": _against_nanogpt(results),
        "The same, with MKL's Intel kernels": _against_nanogpt(results.get("intel_kernels", {})),
        "The study's model, and its released code": _against_study(results),
    }
    rows = []
    for title, group in groups.items():
        if found := list(group):
            rows += [[f"**{title}**", "", "", ""], *found]
    whole = table(["Work", "Ours", "The peer", "Theirs / ours"], rows)
    return f"{about.format(**results['machine'])}\n\n{whole}"


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
