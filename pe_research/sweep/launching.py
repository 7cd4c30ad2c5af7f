"""What `sweep` and `evaluate` do once their requests are recorded."""

import dataclasses
from collections.abc import Callable

from rich.console import Console

from pe_research.mirror import Mirror
from pe_research.runs.config import WandbSettings
from pe_research.sweep.reporting import Results
from pe_research.workdir.store import Unit, Workdir, visit
from pe_research.workers.handles import device_names
from pe_research.workers.pool import run_units
from pe_research.workers.progress import Progress


def unfinished(units: list[Unit]) -> list[Unit]:
    return [unit for unit, status in visit(lambda u: u.status(True), units) if status != "done"]


def launch(
    workdir: Workdir,
    units: list[Unit],
    pending: list[Unit],
    most_workers: int,
    wandb: WandbSettings,
    headline: str,
    notes: list[str],
    results: Callable[[], Results],
) -> Results:
    """Works on those of `units` that are `pending`, and then calls `results`."""
    list(visit(lambda unit: unit.failed.remove(), pending))
    # From all the units, not those left: a worker's share of cores can affect rounding.
    workers = max(1, min(most_workers, len(units)))
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"{headline} Workers: {workers}, on {device_names()}.")
    for note in dict.fromkeys(notes):
        console.print(f"Note: {note}")
    with Mirror(workdir, units, wandb, console.print) as mirror:
        with Progress(units, pending, console) as progress:
            failures = run_units(pending, workers, progress)
        found = results()
        mirror.finish()
    return dataclasses.replace(found, failed=[run_id for unit in failures for run_id in unit.runs])
