"""A file for each kind of data. Its subclass of `Recipe` is found by its `task_type`."""

from collections.abc import Iterator
from typing import Any

from pe_research.core import Encoding, UsageError
from pe_research.core.spec import import_all
from pe_research.kinds import UNUSED_KEYS
from pe_research.models import ModelSettings
from pe_research.tasks import Task
from pe_research.training.recipe import Recipe
from pe_research.training.settings import TrainSettings


def make_recipe(
    task: Task, encoding: Encoding, model: ModelSettings, train: TrainSettings
) -> Recipe:
    """Refuses a task of the wrong kind for the model, and settings that would be ignored."""
    if model.kind not in task.models:
        kinds = " or ".join(map(repr, task.models))
        raise UsageError(
            f"{task.name} is not for a model of kind {model.kind!r}. Set model.kind to {kinds}, or "
            "see `pe-research list tasks`."
        )
    given = {f"model.{name}" for name in model.changed()} | {f"train.{n}" for n in train.changed()}
    if unused := given & UNUSED_KEYS[model.kind]:
        raise UsageError(
            f"{min(unused)} has no effect with model.kind = {model.kind!r}. Remove it"
            + ("; train.resolution is the size of the images." if model.kind == "vit" else ".")
        )
    import_all(__name__)
    modalities = {cls.task_type: cls for cls in _below(Recipe) if "task_type" in vars(cls)}
    nearest = next(modalities[base] for base in type(task).__mro__ if base in modalities)
    return nearest(task, encoding, model, train)


def _below(base: Any) -> Iterator[type[Recipe]]:
    for cls in base.__subclasses__():
        yield cls
        yield from _below(cls)
