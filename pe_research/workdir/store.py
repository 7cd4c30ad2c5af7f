"""The workdir's files. They are the whole record; docs/results.md describes them."""

import dataclasses
import fnmatch
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pe_research.errors import UsageError
from pe_research.runs.run import Run
from pe_research.training.settings import EvalSettings
from pe_research.workdir.folder import Folder, Result
from pe_research.workdir.lease import is_live

FORMAT = 1
_MARKER = "pe_research.json"
_HARMLESS = (".DS_Store", "lost+found")
# Each comes before what it was made from, so a kill leaves no score without its weights.
_OUTPUTS = ("done.json", "scores/", "weights/", "training.json", "checkpoints/")


def encode(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent).encode() + b"\n"


def decode(contents: bytes | None) -> Any:
    """None for a file that is missing or damaged: either way, its work is done again."""
    try:
        return json.loads(contents or b"")
    except ValueError:
        return None


@dataclasses.dataclass(frozen=True)
class Unit:
    """The folder of one population."""

    workdir: Folder
    id: str
    # Runs that an earlier unit holds too, because two configs were planned at the same moment.
    repeats: set[str] = dataclasses.field(default_factory=set, compare=False)

    @property
    def folder(self) -> Folder:
        return self.workdir / f"units/{self.id}"

    @functools.cached_property
    def plan(self) -> dict[str, Any]:
        return self.read("unit")

    @functools.cached_property
    def runs(self) -> dict[str, Run]:
        """The members by id, in the order of their stacked arrays."""
        return {run["id"]: Run.of(run) for run in self.plan["runs"]}

    @property
    def first_run(self) -> Run:
        return next(iter(self.runs.values()))

    @property
    def weights_file(self) -> str:
        return f"weights/{self.first_run.settings['train.steps']}.zip"

    @property
    def program(self) -> str:
        """Equal for units of the same model. One that did not record it stands alone."""
        return self.plan.get("program", self.id)

    def changed_parts(self, code: dict[str, str], even_if_kept: bool = False) -> set[str]:
        """The unit's task and methods whose hash in `code` is not the one that it began with."""
        kept = {} if even_if_kept else self.plan.get("kept_with", {})
        began = self.plan["code"]
        return {n for n in began.keys() & code.keys() if code[n] not in (began[n], kept.get(n))}

    def read(self, name: str) -> Any:
        return decode(self.folder.read(f"{name}.json"))

    def write(self, name: str, value: Any) -> None:
        self.folder.write(f"{name}.json", encode(value))

    def remove(self, name: str) -> None:
        self.folder.delete(f"{name}.json")

    def reload(self) -> None:
        vars(self)["plan"] = self.read("unit")

    def write_plan(self, plan: dict[str, Any]) -> None:
        self.folder.update("unit.json", encode(plan))
        vars(self)["plan"] = plan
        vars(self).pop("runs", None)

    def keep_with(self, code: dict[str, str]) -> None:
        """Accepts these hashes beside those that the unit began with."""
        self.write_plan(self.plan | {"kept_with": self.plan.get("kept_with", {}) | code})

    def score_files(self, step: int | None = None) -> dict[str, Any]:
        """The contents of each by name, or None for one that is damaged."""
        files = fnmatch.filter((self.folder / "scores").children(), f"{step or '[0-9]*'}-*.json")
        names = [f"scores/{file.removesuffix('.json')}" for file in files]
        return {name: self.read(name) for name in names}

    def scores(self, step: int | None = None) -> list[dict[str, Any]]:
        return list(filter(None, self.score_files(step).values()))

    def step(self) -> int:
        """The last step that is safely stored."""
        return (self.read("training") or {"step": 0})["step"]

    def result_sizes(self) -> dict[str, int]:
        sizes = self.folder.sizes().items()
        return {name: size for name, size in sizes if name.startswith(("scores/", "training."))}

    def scored_with(self, thorough: bool = False) -> EvalSettings | None:
        """The settings last met in full, if those results are whole. `thorough` reads them all."""
        done = self.read("done")
        if not done or not done["sizes"].items() <= self.result_sizes().items():
            return None
        if thorough and not all(self.read(name.removesuffix(".json")) for name in done["sizes"]):
            return None
        return EvalSettings(**done["eval"])

    def status(self, thorough: bool = False) -> str:
        return self.status_given(self.scored_with(thorough))

    def status_given(self, scored_with: EvalSettings | None) -> str:
        request = self.read("request") if scored_with else None
        if request and scored_with == EvalSettings(**request["eval"]):
            return "done"
        if is_live(self.read("running")):
            return "running"
        return "failed" if self.read("failed") else "waiting"

    def outputs(self) -> list[str]:
        files = self.folder.sizes()
        return [name for kind in _OUTPUTS for name in files if name.startswith(kind)]

    def retire(self, label: str) -> None:
        """Moves all that training made to `retired/`, so that it starts afresh."""
        archive, outputs = self.workdir / f"retired/{self.id}-{label}", self.outputs()
        for name in ["unit.json", *outputs]:
            if (contents := self.folder.read(name)) is not None:
                archive.write(name, contents)
        for name in outputs:
            self.folder.delete(name)


def visit(read: Callable[[Unit], Result], units: list[Unit]) -> Iterator[tuple[Unit, Result]]:
    """Each unit with what `read` gives for it. In a bucket, many are read at once."""
    return zip(units, units[0].workdir.each(read, units) if units else (), strict=True)


@dataclasses.dataclass(frozen=True)
class Workdir:
    folder: Folder

    @classmethod
    def open(cls, location: str | Path, may_be_new: bool = False) -> "Workdir":
        """Checks that `location` is a workdir, or may become one. Writes nothing."""
        folder = Folder.at(location)
        folder.require_usable(for_writing=may_be_new)
        # Listed first: a worker that starts beside this one writes the marker before the rest.
        others = [name for name in folder.children() if name not in _HARMLESS]
        contents = folder.read(_MARKER)
        if contents is not None:
            marker = decode(contents)
            if marker is None:
                raise UsageError(
                    f'{folder / _MARKER} is damaged. Restore it: it held {{"format": N}}, and '
                    f"this version writes {FORMAT}."
                )
            if not isinstance(marker, dict) or marker.get("format") != FORMAT:
                raise UsageError(
                    f"{folder} is in a format that this version cannot read ({marker}; it reads "
                    f"format {FORMAT}). Upgrade pe_research."
                )
        elif not may_be_new:
            raise UsageError(f"{folder} holds no sweep. Give the --workdir of `pe-research sweep`.")
        elif others:
            raise UsageError(
                f"{folder} is not a workdir and holds other things, such as {others[0]}. "
                "Choose a new or empty folder."
            )
        return cls(folder)

    def create(self) -> None:
        self.folder.update(_MARKER, encode({"format": FORMAT}))

    def unit(self, unit_id: str) -> Unit:
        return Unit(self.folder, unit_id)

    def units(self, skip_damaged: bool = False) -> list[Unit]:
        """Every unit, in the order of planning."""
        names = (self.folder / "units").children()
        found = [self.unit(name) for name in names if not name.startswith(".")]
        units = []
        for unit, plan in visit(lambda unit: unit.plan, found):
            if plan:
                units.append(unit)
            elif not skip_damaged and unit.outputs():  # Its runs must not vanish from the counts.
                raise UsageError(
                    f"{unit.folder / 'unit.json'} is damaged. Run its sweep again to repair it, "
                    "or remove its folder."
                )
        units.sort(key=lambda unit: (unit.plan["number"], unit.id))
        seen: set[str] = set()
        for unit in units:
            unit.repeats.update(seen & unit.runs.keys())
            seen.update(unit.runs)
        return units
