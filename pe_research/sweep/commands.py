"""What the commands do, as Python functions."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from pe_research import analysis
from pe_research.analysis.agreement import NOT_COMPARED
from pe_research.analysis.agreement_text import agreement_text
from pe_research.analysis.differences import differences_of
from pe_research.analysis.means import means_of
from pe_research.analysis.ranks import ranks_of
from pe_research.analysis.scores import tabulate
from pe_research.analysis.study import Study
from pe_research.analysis.table_files import table_files
from pe_research.checking import Finding, run_laws
from pe_research.core.composition import compose
from pe_research.core.options import convert
from pe_research.encodings import parse_encoding
from pe_research.errors import UsageError
from pe_research.mirror import Mirror
from pe_research.runs.config import ConfigSource
from pe_research.runs.plugins import Plugins, blaming_plugins, use_plugins
from pe_research.sweep.expansion import expand
from pe_research.sweep.extension_records import record_spellings, retire_stale
from pe_research.sweep.notes import notes_on, notes_on_retired
from pe_research.sweep.planning import OnChange, record_units
from pe_research.sweep.shares import require_rank, share
from pe_research.workdir import tables
from pe_research.workdir.store import Unit, Workdir, visit
from pe_research.workers.handles import device_names, worker_limit
from pe_research.workers.pool import run_units
from pe_research.workers.progress import Progress

_READERS = "sinusoidal+alibi"  # They take any positions, at the input and in each layer.
_ENDED = {"done", "failed"}


@dataclasses.dataclass(frozen=True)
class Results:
    """Everything in a workdir. The frames are also its CSV files, the last four in tables/."""

    runs: pd.DataFrame
    curves: pd.DataFrame
    training: pd.DataFrame
    scores: pd.DataFrame
    curve_means: pd.DataFrame
    differences: pd.DataFrame
    ranks: pd.DataFrame
    failed: list[str]  # Ids of failed runs. After a sweep, only of those that it worked on.
    reported: bool = True  # False for a rank that finished before others: these are of its share.
    agreement: pd.DataFrame | None = None  # With the curves that `report` was set `against`.


def run_sweep(
    config: ConfigSource,
    workdir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    plugins: Plugins = (),
    workers: int | None = None,
    rank: int = 0,
    world_size: int = 1,
    changed_code: OnChange = "refuse",
) -> Results:
    """Trains and scores those of the config's runs that the workdir lacks, and writes the report.

    Args:
        config: A shipped name, a Python or JSON file, a ConfigDict or a dict.
        workdir: A new or empty folder or `gs://` path, or the workdir of an earlier sweep.
        overrides: Values by dotted key, such as `{"train.steps": 100}`.
        plugins: Python files that define encodings or tasks.
        workers: Processes on a CPU; one a core by default. One worker runs in this process.
        rank: Which share of the units to take, from 0.
        world_size: The number of shares. The rank that finishes last writes the report.
        changed_code: What to do with runs whose task or encoding has been edited since.

    Raises:
        UsageError: For bad input, before anything is compiled or written.
        Stopped: After SIGINT, SIGTERM or SIGUSR1, once the work so far is saved.
    """
    sources = use_plugins(plugins)
    store = Workdir.open(workdir, may_be_new=True)
    try:
        with blaming_plugins():
            sweep = expand(config, overrides, store)
    except UsageError as error:
        if plugins or "Unknown" not in str(error) or not (store.folder / "plugins").children():
            raise
        raise UsageError(
            f"{error} Earlier sweeps here used --plugin; {store.folder / 'plugins'} has copies."
        ) from None
    changed_code = convert(changed_code, OnChange, "changed_code")
    require_rank(rank, world_size)
    limit = worker_limit(workers)

    units, others = record_units(sweep, store, changed_code, sources)
    record_spellings(store.folder, sweep.evaluation.extensions)
    retired = retire_stale(units + others)  # The report would pool the others' scores too.
    mine = share(units, sweep.evaluation, rank, world_size)
    pending = [
        u for u, status in visit(lambda u: u.status(thorough=True), mine) if status != "done"
    ]
    list(store.folder.each(lambda unit: unit.remove("failed"), pending))
    # From the whole share, not what is left: a worker's share of cores can affect rounding.
    count = max(1, min(limit, len(mine)))
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    taken = f". Rank {rank} of {world_size} takes {len(mine):,}" if world_size > 1 else ""
    console.print(
        f"Runs: {len(sweep.runs):,}. Units: {len(units):,}{taken}, of "
        f"which {len(pending):,} to do. Workers: {count}, on {device_names()}."
    )
    for note in notes_on(sweep, units, pending, others) + notes_on_retired(retired):
        console.print(f"Note: {note}")
    with Mirror(store, mine, sweep.wandb, console.print) as mirror:
        with Progress(mine, pending, console) as progress:
            failures = run_units(pending, count, progress)
        # A report from a rank that finished early could land on top of the last one's. And when a
        # finished sweep is launched again, one report is enough.
        may_report = bool(pending) or rank == 0
        is_last = world_size == 1 or (
            may_report and set(store.folder.each(Unit.status, units)) <= _ENDED
        )
        results = final_report(workdir, units) if is_last else _results(mine)
        mirror.finish()
    failed = [run_id for unit in failures for run_id in unit.runs]
    return dataclasses.replace(results, failed=failed, reported=is_last)


def status(workdir: str | Path) -> pd.DataFrame:
    """A row for each run, as in runs.csv but up to the moment. Writes nothing."""
    return tables.runs_table(Workdir.open(workdir).units())


def report(workdir: str | Path, against: str | Path | pd.DataFrame | None = None) -> Results:
    """Writes the tables, the figures and report.html from whatever has finished so far.

    With `against`, rows of an earlier curves.csv, the results have their `agreement` with those.
    """
    store = Workdir.open(workdir)
    results = _results(store.units())
    if against is not None:
        found = analysis.agreement(results.runs, results.curves, against)
        if (found["verdict"] == NOT_COMPARED).all():
            raise UsageError(
                "Nothing in the recorded curves could be compared with this workdir. Run their "
                f"config to the end, or name other curves.\n{agreement_text(found)}"
            )
        results = dataclasses.replace(results, agreement=found)
    for name in ("runs", "curves", "training"):
        store.folder.write(f"{name}.csv", tables.csv_chunks(getattr(results, name)))
    files = analysis.render_report(results.runs, results.curves, results.training)
    for name in ("scores", "curve_means", "differences", "ranks"):
        files |= table_files(name, getattr(results, name))
    list(store.folder.each(lambda name: store.folder.write(name, files[name]), files))
    return results


def final_report(workdir: str | Path, units: list[Unit]) -> Results:
    """Another worker may finish a unit meanwhile, and its newer report be overwritten by ours."""
    while True:
        before = list(visit(Unit.scored_with, units))
        results = report(workdir)
        if before == list(visit(Unit.scored_with, units)):
            return results


def _results(units: list[Unit]) -> Results:
    runs = tables.runs_table(units, thorough=True)
    curves, training = tables.curves_table(units, runs), tables.training_table(units)
    failed = runs.run_id[runs.status == "failed"].tolist()
    study = Study(runs, curves)
    scores = tabulate(runs, study.groups).reset_index(drop=True)
    statistics = means_of(study), differences_of(study), ranks_of(study)
    return Results(runs, curves, training, scores, *statistics, failed)


def check(spec: str, plugins: Plugins = ()) -> Iterator[Finding]:
    """Runs the laws on an encoding. A finding's `problem` is empty if its law holds.

    A position scheme on its own is tried with an encoding to read its positions.
    """
    use_plugins(plugins)
    with blaming_plugins():
        encoding = parse_encoding(spec)
        readers = [parse_encoding(_READERS)] if encoding.unread_schemes else []
        return run_laws(compose(encoding, *readers))
