"""From runs to units. A unit's members are fixed for good when it is first planned.

Any number of workers may do this at once, with no lock: they all write the same files.
"""

import contextlib
import math
from typing import Any, Literal

from pe_research.core.caching import digest
from pe_research.errors import UsageError
from pe_research.runs.run import START_KEYS, Run
from pe_research.sweep.code_hash import code_hashes, require_fresh_imports
from pe_research.sweep.expansion import Sweep
from pe_research.training.transfer import pretrain_info
from pe_research.workdir.folder import Folder
from pe_research.workdir.lease import is_live
from pe_research.workdir.store import Unit, Workdir, encode

OnChange = Literal["refuse", "keep", "retrain"]

_SPECS = ("task", "encoding")


def record_units(
    sweep: Sweep, workdir: Workdir, changed_code: OnChange, plugins: dict[str, bytes]
) -> tuple[list[Unit], list[Unit]]:
    """Records the sweep in the workdir. Returns the units that it works on, and the others."""
    wanted, name = {run.id: run for run in sweep.runs}, digest(sweep.config)
    existing = compatible_units(sweep, workdir, changed_code)
    workdir.create()
    _settle_changed_code(sweep, existing, changed_code)
    units = [
        unit
        for unit in existing
        if (unit.runs.keys() - unit.repeats) & wanted.keys() or unit.plan.get("retrain_for") == name
    ]
    new = _new_units(sweep, existing)
    _keep_parents(wanted, units, workdir)

    request = {section: sweep.config[section] for section in ("eval", "engine")}
    request["checkpoint_every"] = sweep.config["train"]["checkpoint_every"]
    request["plugins"] = list(plugins)

    def record(unit: Unit) -> None:
        unit.folder.update("request.json", encode(request))
        if unit.id in new:
            unit.write_plan(new[unit.id])

    config = encode(sweep.config, indent=2)
    for file, contents in (
        plugins | {"config.json": config, f"configs/{name}.json": config}
    ).items():
        workdir.folder.update(file, contents)
    ids = {unit.id for unit in units}
    others = [unit for unit in existing if unit.id not in ids]
    units += map(workdir.unit, new)
    list(workdir.folder.each(record, units))
    return units, others


def compatible_units(sweep: Sweep, workdir: Workdir, changed_code: OnChange) -> list[Unit]:
    """The workdir's units, or `UsageError` if the sweep cannot join them. Writes nothing."""
    require_fresh_imports()
    wanted, units = {run.id: run for run in sweep.runs}, workdir.units(skip_damaged=True)
    for unit in units:
        _require_same_settings(unit, wanted)
    now = _present_code(sweep)
    stale = [unit for unit in units if unit.changed_parts(now) and _has_begun(unit)]
    if stale and changed_code == "refuse":
        names = sorted({name for unit in stale for name in unit.changed_parts(now)})
        raise UsageError(
            f"The code of {', '.join(names)} has changed since "
            f"{sum(len(unit.runs) for unit in stale)} runs in this workdir began. Add "
            "--keep-changed to go on with them as they are, or --retrain-changed to train them "
            "again."
        )
    return units


def group(runs: list[Run], largest: int) -> list[list[Run]]:
    """Runs that can share a program, in populations of even size."""
    by_program: dict[str, list[Run]] = {}
    for run in runs:
        by_program.setdefault(run.program, []).append(run)
    groups = []
    for alike in by_program.values():
        size = math.ceil(len(alike) / math.ceil(len(alike) / largest))
        groups += [alike[first : first + size] for first in range(0, len(alike), size)]
    return groups


def _new_units(sweep: Sweep, existing: list[Unit]) -> dict[str, dict[str, Any]]:
    """Plans by id. They are the same whichever of them another worker has already written."""
    name, plans = digest(sweep.config), {}
    planned = {run_id for unit in existing for run_id in unit.runs}
    earlier = [unit.plan["number"] for unit in existing if unit.plan.get("config") != name]
    # One spelling for each spec, or the report would show one encoding as two.
    spelling = {
        (key, unit.plan["canonical"][key]): unit.first_run.settings[key]
        for unit in existing
        for key in _SPECS
    }
    groups = group(sweep.runs, sweep.engine.population)
    for number, alike in enumerate(groups, max(earlier, default=-1) + 1):
        if not (runs := [run for run in alike if run.id not in planned]):
            continue
        first, recipe = runs[0], runs[0].recipe()
        specs = {k: spelling.setdefault((k, first.identity[k]), first.settings[k]) for k in _SPECS}
        plans[digest([run.id for run in runs])] = {
            "number": number,
            "config": name,
            "runs": [
                {"id": run.id} | run.record | {"settings": run.settings | specs} for run in runs
            ],
            "canonical": {key: first.identity[key] for key in _SPECS},
            "program": first.program,
            "swept": sweep.swept,
            "metric": recipe.task.metric,
            "chance": recipe.chance,
            "data": first.data,
            "code": code_hashes(first),
            "legacy": pretrain_info(recipe)._asdict(),
        }
    return plans


def _keep_parents(wanted: dict[str, Run], units: list[Unit], workdir: Workdir) -> None:
    """Copies in the weights that runs start from, so that no worker needs another workdir."""
    tuned = {run_id: run for run_id, run in wanted.items() if run.parent}
    for unit in (unit for unit in units if unit.first_run.parent):
        begun, records = _has_begun(unit), []
        for record in unit.plan["runs"]:
            if run := (tuned.pop if begun else tuned.get)(record["id"], None):
                # The parent may have moved, or been trained again while this run had not begun.
                settings = record["settings"] | {key: run.settings[key] for key in START_KEYS}
                record = record | ({} if begun else run.record) | {"settings": settings}
            records.append(record)
        if encode(records) != encode(unit.plan["runs"]):
            unit.write_plan(unit.plan | {"runs": records})
    copied = {f"parents/{name}" for name in (workdir.folder / "parents").children()}
    for run in tuned.values():
        if run.parent and run.parent.copy not in copied:
            copied.add(run.parent.copy)
            if contents := Folder.at(run.settings["train.start_from"]).read(run.parent.file):
                workdir.folder.update(run.parent.copy, contents)


def _require_same_settings(unit: Unit, wanted: dict[str, Run]) -> None:
    """Ids leave defaults out, so a fork that changes one would be handed the old runs."""
    for run_id in unit.runs.keys() & wanted.keys():
        for key, value in unit.runs[run_id].settings.items():
            if key not in (*_SPECS, *START_KEYS) and wanted[run_id].settings[key] != value:
                raise UsageError(
                    f"The default of {key} was {value!r} when this workdir was made. Restore it "
                    "and set the key in the config, or use a new workdir."
                )


def _present_code(sweep: Sweep) -> dict[str, str]:
    distinct = {run.program: run for run in sweep.runs}.values()
    return {name: value for run in distinct for name, value in code_hashes(run).items()}


def _has_begun(unit: Unit) -> bool:
    """A unit that has saved nothing, and is not about to, has nothing to go stale."""
    return bool(unit.outputs()) or is_live(unit.read("running"))


def _settle_changed_code(sweep: Sweep, units: list[Unit], choice: OnChange) -> None:
    """Units outside this sweep count too: the report would pool their runs with the new ones."""
    now = _present_code(sweep)

    def is_changed(unit: Unit) -> bool:
        return bool(unit.changed_parts(now, even_if_kept=choice == "retrain"))

    changed = list(filter(is_changed, units))
    stale = list(filter(_has_begun, changed))
    for unit in changed:
        running = is_live(unit.read("running"))
        unit.reload()
        if not is_changed(unit):  # Another rank has seen to it, and may be training it by now.
            continue
        if choice == "keep" and unit in stale:
            unit.keep_with(now)
            continue
        if running:
            raise UsageError(
                f"Another sweep is training unit {unit.id} with the old code. Stop it first."
            )
        fresh: dict[str, Any] = {"code": code_hashes(unit.first_run), "kept_with": {}}
        fresh["legacy"] = _present_legacy(unit)  # The new code may have another vocabulary.
        if unit in stale:
            unit.retire(digest(unit.plan["code"]))
        if choice == "retrain":  # So that every rank counts it in, whoever retired it.
            fresh["retrain_for"] = digest(sweep.config)
        unit.write_plan(unit.plan | fresh)


def _present_legacy(unit: Unit) -> dict[str, Any] | None:
    """None for a unit of another sweep whose data is no longer here."""
    with contextlib.suppress(UsageError):
        if unit.first_run.data == unit.plan.get("data", ""):
            return pretrain_info(unit.first_run.recipe())._asdict()
    return None
