"""The steps that `sweep`, `work` and `evaluate` share: recording, working and reporting."""

import dataclasses
from collections.abc import Callable

from rich.console import Console

from pe_research.identity.changes import require_same_code, retire_changed_extensions, verdicts
from pe_research.mirror import Mirror
from pe_research.runs.config import WandbSettings
from pe_research.runs.plugins import blaming_plugins
from pe_research.sweep.expansion import Sweep
from pe_research.sweep.planning import REMEDY, OnChange, record_units
from pe_research.sweep.reporting import Results, final_report
from pe_research.workdir.store import Unit, Workdir, visit
from pe_research.workers.handles import count_workers, device_names
from pe_research.workers.pool import run_units
from pe_research.workers.progress import Progress


def record(
    sweep: Sweep, workdir: Workdir, changed_code: OnChange, plugins: dict[str, bytes]
) -> tuple[list[Unit], list[Unit], list[str]]:
    """Returns the sweep's units, the others, and the extensions whose scores were retired."""
    with blaming_plugins():
        units, others = record_units(sweep, workdir, changed_code, plugins)
        # The report would pool the others' scores with these.
        return units, others, retire_changed_extensions(units + others)


def checked_report(workdir: Workdir, units: list[Unit]) -> Results:
    """Another sweep or another host may have trained some units meanwhile, with other code."""
    require_same_code(verdicts(workdir.units()), REMEDY)
    return final_report(workdir, units)


def unfinished(units: list[Unit]) -> list[Unit]:
    return [unit for unit, status in visit(lambda u: u.status(True), units) if status != "done"]


def have_ended(units: list[Unit]) -> bool:
    return all(status in ("done", "failed") for _, status in visit(Unit.status, units))


def launch(
    workdir: Workdir,
    units: list[Unit],
    pending: list[Unit],
    asked_workers: int | None,
    wandb: WandbSettings,
    headline: str,
    notes: list[str],
    results: Callable[[], Results],
) -> Results:
    """Works on those of `units` that are `pending`, and then calls `results`."""
    list(visit(lambda unit: unit.failed.remove(), pending))
    # From all the units, not those left: a worker's share of cores can affect rounding.
    workers = count_workers(asked_workers, units)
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
