"""The `evaluate` command: more scores for the models that a workdir holds."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from pe_research.core import Size
from pe_research.core.caching import digest
from pe_research.core.options import convert
from pe_research.core.resolution import Resolution
from pe_research.errors import UsageError
from pe_research.mirror import Mirror, latest_settings
from pe_research.runs.extensions import canonical
from pe_research.runs.plugins import Plugins, blaming_plugins, use_newest_plugins
from pe_research.sweep.additions import Additions, Cohort, cohorts, is_known, met, spans
from pe_research.sweep.code_hash import code_hashes, require_fresh_imports
from pe_research.sweep.commands import Results, final_report
from pe_research.sweep.expansion import expand
from pe_research.sweep.extension_records import record_spellings, retire_stale
from pe_research.sweep.notes import notes_on_extensions, notes_on_retired
from pe_research.training.settings import EvalSettings
from pe_research.workdir.checkpoints import Checkpoints
from pe_research.workdir.store import Unit, Workdir, decode, encode, visit
from pe_research.workers.handles import device_names, worker_limit
from pe_research.workers.pool import run_units
from pe_research.workers.progress import Progress, describe


class _Order(NamedTuple):
    cohort: Cohort
    additions: Additions
    settings: EvalSettings
    plugins: dict[str, bytes]


def evaluate(
    workdir: str | Path,
    extend: str | Sequence[str] = (),
    *,
    lengths: Sequence[int] = (),
    resolutions: Sequence[int | str] = (),
    plugins: Plugins = (),
    workers: int | None = None,
    keep_changed: bool = False,
) -> Results:
    """Adds scores for a workdir's trained runs, and writes the report. It never trains.

    What is asked for adds to what earlier sweeps asked for and earlier calls scored. Runs without
    final weights are skipped with a note, and so are those that an extension does not fit.

    Args:
        workdir: The folder or `gs://` path of one or more sweeps.
        extend: Specs of extensions, such as `yarn(factor=4)`. Each gives curves of its own.
        lengths: More test lengths, for the models as trained and as extended.
        resolutions: Likewise, for ViTs and fields.
        plugins: Python files that define extensions. The workdir's own are used without asking.
        workers: Processes on a CPU; one a core by default. One worker runs in this process.
        keep_changed: Score runs whose task or encoding has been edited since they were trained.

    Raises:
        UsageError: For bad input, before anything is compiled or written.
        Stopped: After SIGINT, SIGTERM or SIGUSR1. The scores so far are kept.
    """
    texts = convert([extend] if isinstance(extend, str) else extend, tuple[str, ...], "--extend")
    asked = {
        "extensions": list(texts),
        "lengths": convert(lengths, tuple[Size, ...], "--lengths"),
        "resolutions": convert(resolutions, tuple[Resolution, ...], "--resolutions"),
    }
    store, limit, notes = Workdir.open(workdir), worker_limit(workers), list[str]()
    store.folder.require_usable(for_writing=True)
    wandb = latest_settings(store)
    require_fresh_imports()
    with blaming_plugins():
        orders, skipped = _orders(store, asked, plugins, keep_changed, notes)
        _record(store, orders, plugins, notes)
        notes += notes_on_retired(retire_stale(skipped))

    units = [unit for order in orders for unit in order.cohort.units]
    pending = [u for u, status in visit(lambda u: u.status(True), units) if status != "done"]
    list(store.folder.each(lambda unit: unit.remove("failed"), pending))
    count = min(limit, len(units))
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(
        f"Trained runs: {sum(len(unit.runs) for unit in units):,}. Units: {len(units):,}, of which "
        f"{len(pending):,} to score. Workers: {count}, on {device_names()}."
    )
    for note in dict.fromkeys(notes):
        console.print(f"Note: {note}")
    with Mirror(store, units, wandb, console.print) as mirror:
        with Progress(units, pending, console) as progress:
            failures = run_units(pending, count, progress)
        results = final_report(workdir, units)
        mirror.finish()
    failed = [run_id for unit in failures for run_id in unit.runs]
    return dataclasses.replace(results, failed=failed)


def _orders(
    store: Workdir, asked: Additions, plugins: Plugins, keep_changed: bool, notes: list[str]
) -> tuple[list[_Order], list[Unit]]:
    """What to ask of each cohort, and the units left out. It only reads."""
    found, unknown, skipped = [], set(asked["extensions"]), []
    for cohort in cohorts(store.units()):
        sources = use_newest_plugins(store.folder, cohort.plugins, plugins)
        known = {text for text in asked["extensions"] if is_known(text)}
        unknown -= known
        for unit, lack in list(visit(_lacks_weights, cohort.units)):
            if obstacle := lack or _lacks_data(unit):
                notes.append(f"Skipping {describe(unit)}: {obstacle}")
                cohort.units.remove(unit)
                skipped.append(unit)
            elif not keep_changed:
                _require_same_code(unit)
        if cohort.units:
            additions, runs = cohort.additions(asked), [unit.first_run for unit in cohort.units]
            settings = cohort.amended(additions)
            found.append(_Order(cohort, additions, settings, sources))
            named = dataclasses.replace(settings, extensions=(*known, *settings.extensions))
            notes += notes_on_extensions(runs, named)
            for text in sorted(set(asked["extensions"]) - known):
                notes.append(f"{text} is skipped for runs made without it. Give it by --plugin.")
    for text in sorted(unknown):
        canonical(text)  # It says what is wrong.
    if not found:
        raise UsageError(" ".join([f"{store.folder} has no trained run to score.", *notes[:3]]))
    for key, other in [("lengths", "resolutions"), ("resolutions", "lengths")]:
        if asked[key] and not any(key in order.additions for order in found):
            raise UsageError(f"--{key} has no effect on the runs here. They take --{other}.")
    return found, skipped


def _lacks_weights(unit: Unit) -> str:
    if Checkpoints(unit.folder / "weights").has_whole():
        return ""
    if unit.step() < unit.first_run.settings["train.steps"] and not unit.read("done"):
        return "training has not finished. Run its sweep again first."
    return f"the weights in {unit.folder / 'weights'} are damaged or missing."


def _lacks_data(unit: Unit) -> str:
    try:
        same = unit.first_run.data == unit.plan.get("data", "")
    except UsageError as error:
        return str(error)
    return "" if same else "the task's data here is not the data that they were trained on."


def _require_same_code(unit: Unit) -> None:
    if names := unit.changed_parts(code_hashes(unit.first_run)):
        raise UsageError(
            f"The code of {', '.join(sorted(names))} has changed since runs in this workdir were "
            "trained. Add --keep-changed to score them with the new code, or run their sweep with "
            "--retrain-changed."
        )


def _record(store: Workdir, orders: list[_Order], plugins: Plugins, notes: list[str]) -> None:
    config = decode(store.folder.read("config.json"))
    for cohort, additions, settings, sources in orders:
        use_newest_plugins(store.folder, cohort.plugins, plugins)
        for file, contents in sources.items():
            store.folder.update(file, contents)
        record_spellings(store.folder, settings.extensions)
        if config and _amend_config(store, config, cohort, settings):
            config = None
        notes += notes_on_retired(retire_stale(cohort.units))
        if spans(settings, cohort.recipes()) != spans(cohort.settings, cohort.recipes()):
            notes.append(
                "These lengths need another span of the held-out text, so all are scored on that. "
                "The earlier scores stay, under their own protocol."
            )
        request = {"plugins": list(sources), "eval": vars(settings), "never_train": True}
        request["adding"] = additions  # A worker copies each to added.json once it is scored.
        if settings != cohort.requested:
            request["before"] = vars(cohort.settings)
        list(store.folder.each(functools.partial(_ask, request), cohort.units))


def _ask(request: dict[str, Any], unit: Unit) -> None:
    if unit.changed_parts(now := code_hashes(unit.first_run)):  # With `keep_changed`.
        unit.keep_with(now)
    scored = (unit.read("done") or {}).get("eval", {})
    added = met(request["adding"], unit.read("added") or {}, scored)
    unit.folder.update("added.json", encode(added | {"plugins": request["plugins"]}))
    unit.folder.update("request.json", encode(unit.read("request") | request))


def _amend_config(store: Workdir, config: Any, cohort: Cohort, new: EvalSettings) -> bool:
    """Gives the latest config the `new` settings, if it had the cohort's and is valid so."""
    with contextlib.suppress(UsageError):
        old = EvalSettings(**config["eval"])
        if old != new and old in (cohort.settings, cohort.requested):
            amended = expand(config | {"eval": vars(new)}, workdir=store).config
            for file in ("config.json", f"configs/{digest(amended)}.json"):
                store.folder.update(file, encode(amended, indent=2))
            return True
    return False
