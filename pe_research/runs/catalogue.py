"""What there is to choose from."""

import ast
import dataclasses
import inspect
from typing import Any, Literal

from pe_research.core import Encoding, UsageError
from pe_research.core.options import convert, option_types
from pe_research.encodings import known_encodings
from pe_research.models.blocks import Block, known_blocks
from pe_research.models.settings import kinds_for
from pe_research.runs.config import shipped_configs
from pe_research.runs.plugins import Plugins, blaming_plugins, use_plugins
from pe_research.tasks import Task, known_tasks

Kind = Literal["encodings", "blocks", "tasks", "configs"]


def catalogue(kind: Kind, plugins: Plugins = ()) -> list[dict[str, Any]]:
    """A dict for each encoding, block, task or shipped config. All have `name` and `summary`."""
    use_plugins(plugins)
    with blaming_plugins():
        return _entries(kind)


def _entries(kind: Kind) -> list[dict[str, Any]]:
    if convert(kind, Kind, "kind") == "configs":
        return [
            {"name": name, "summary": _first_line(ast.get_docstring(ast.parse(path.read_bytes())))}
            for name, path in shipped_configs().items()
        ]
    if kind == "blocks":
        return [_block(cls) for cls in known_blocks().values()]
    if kind == "tasks":
        return [
            _described(task)
            | {
                "family": task.family,
                "metric": task.metric,
                "chance": _chance(task()),
                "tags": list(task().tag_names),
                "shift": task.shift_axis,
                "example": task.example,
            }
            for task in known_tasks().values()
        ]
    return [
        _described(encoding)
        | {
            "models": _models(encoding()),
            "tags": list(encoding().needs_tags),
            "paper": encoding.paper,
            "evidence": encoding.evidence,
        }
        for encoding in known_encodings().values()
    ]


def _block(cls: type[Block]) -> dict[str, Any]:
    """Its options are those that it adds, or gives other defaults than all blocks start from."""
    entry, shared = _described(cls), vars(Block())
    own = {n: value for n, value in entry["options"].items() if shared.get(n, cls) != value}
    return entry | {"options": own, "paper": cls.paper}


def _chance(task: Task) -> float | None:
    try:
        return round(task.chance, 3)
    except UsageError:  # It depends on data that an option must name.
        return None


def _models(encoding: Encoding) -> list[str]:
    kinds = kinds_for(encoding)
    if tags := set(encoding.needs_tags):
        tasks = [task() for task in known_tasks().values()]
        able = {kind for task in tasks if tags <= set(task.tag_names) for kind in task.models}
        kinds = [kind for kind in kinds if kind in able or not able]
    return [kind for kind in kinds if kind != "encoder" or not encoding.causal_only]


def _described(cls: Any) -> dict[str, Any]:
    options = {f.name: f.default for f in dataclasses.fields(cls) if f.name in option_types(cls)}
    options.pop("layers", None)  # Every method has it.
    return {"name": cls.name, "summary": _first_line(inspect.getdoc(cls)), "options": options}


def _first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0]
