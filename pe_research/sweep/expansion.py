"""From a config to its runs. Every mistake is refused here, before anything is written."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pe_research.core.options import convert
from pe_research.encodings import parse_encoding
from pe_research.errors import UsageError
from pe_research.models.blocks import parse_block
from pe_research.runs.config import (
    DEFAULTS,
    RUN_KEYS,
    TYPES,
    ConfigSource,
    EngineSettings,
    Flat,
    WandbSettings,
    flatten,
    following,
    nest,
    read_config,
    require_known,
    section,
)
from pe_research.runs.extensions import parse_extension, require_trainable
from pe_research.runs.run import Run, with_block_resolved, with_steps_of_epochs
from pe_research.sweep.parents import AS_TRAINED, with_parents
from pe_research.sweep.pretrained import SUPPLIED, with_checkpoints
from pe_research.tasks import parse_task
from pe_research.training.frozen import require_groups
from pe_research.training.recipe import Recipe
from pe_research.training.selection import require_validation
from pe_research.training.settings import FOR_TEXT, EvalSettings
from pe_research.workdir.store import Workdir

Axis = dict[str, Any]  # Lists of equal length, by key. They are stepped through together.
_PARSERS = {"task": parse_task, "encoding": parse_encoding, "model.block": parse_block}
_LISTS = {key for key, hint in TYPES.items() if "tuple" in str(hint)}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A checked config."""

    config: dict[str, Any]  # Resolved, and itself a valid config.
    runs: list[Run]
    swept: list[str]
    evaluation: EvalSettings
    engine: EngineSettings
    wandb: WandbSettings


def expand(
    config: ConfigSource, overrides: Mapping[str, Any] | None = None, workdir: Workdir | None = None
) -> Sweep:
    """Checks a config and lists its runs. `overrides` has dotted keys, such as `train.steps`.

    Fine-tuned runs that `workdir` holds already do not need their parents' workdir.
    """
    tree = read_config(config)
    flat = _overridden(flatten(tree), overrides or {})
    given = {key: flat[key] for key in flatten(overrides or {}) if key in flat}
    flat |= {key: value for key, value in following(tree, given).items() if key in flat}
    for name in ("sweep.together", "sweep.exclude"):
        if section(flat, name):
            raise UsageError(f"{name} must be a list of trees. Put its tree in [brackets].")
    grid = section(flat, "sweep")
    base = dict(DEFAULTS)
    base |= {key: _value(key, v) for key, v in flat.items() if not key.startswith("sweep.")}
    engine = EngineSettings(**section(base, "engine"))
    wandb = WandbSettings(**section(base, "wandb"))
    together, exclude = (_trees(grid.pop(n, []), f"sweep.{n}") for n in ("together", "exclude"))
    axes = _axes([{key: values} for key, values in grid.items()] + together, engine.max_runs)
    axes = _with_followers(axes, tree, given)
    exclude = [{k: _value(k, v, "sweep.exclude.") for k, v in rule.items()} for rule in exclude]

    points = [
        [dict(zip(a, row, strict=True)) for row in zip(*a.values(), strict=True)] for a in axes
    ]
    shared = {key: base[key] for key in RUN_KEYS}
    written = (
        shared | {key: value for point in chosen for key, value in point.items()}
        for chosen in itertools.product(*points)
    )
    swept = [key for axis in axes for key in axis]
    said = {*flat, *swept}
    has_steps = "train.steps" in said
    runs = [Run(with_steps_of_epochs(with_block_resolved(each), has_steps)) for each in written]
    runs = with_checkpoints(_without(runs, exclude), said, workdir)
    runs = with_parents(runs, said, workdir)
    _require_distinct(runs)
    distinct = {(run.program, run.settings["train.weight_decay"]): run for run in runs}
    recipes = [run.recipe() for run in distinct.values()]
    evaluation = _with_default_sizes(EvalSettings(**section(base, "eval")), recipes)
    _check(recipes, evaluation)

    resolved = base | {f"eval.{name}": value for name, value in vars(evaluation).items()}
    alone = len(list(itertools.takewhile(lambda axis: len(axis) == 1, axes[: len(grid)])))
    resolved |= {f"sweep.{key}": v for axis in axes[:alone] for key, v in axis.items()}
    for name, trees in [("together", axes[alone:]), ("exclude", exclude)]:
        resolved |= {f"sweep.{name}": [nest(tree) for tree in trees]} if trees else {}
    if not has_steps and any(run.settings["train.epochs"] for run in runs):
        del resolved["train.steps"]
    if any(run.parent and (run.parent.checkpoint or run.parent.request) for run in runs):
        unsaid = {*SUPPLIED, *AS_TRAINED} - flat.keys()
        resolved = {key: value for key, value in resolved.items() if key not in unsaid}
    return Sweep(nest(resolved), runs, swept, evaluation, engine, wandb)


def _with_default_sizes(settings: EvalSettings, recipes: list[Recipe]) -> EvalSettings:
    """Fills in lengths and resolutions, and refuses keys that no run's modality would use."""
    used = {key for recipe in recipes for key in recipe.eval_keys}
    if unused := settings.changed().keys() & {"lengths", "resolutions", "growth"} - used:
        raise UsageError(
            f"eval.{min(unused)} has no effect here. Remove it: a vit takes eval.resolutions and "
            "eval.growth, a field the first, and other models take eval.lengths."
        )
    if unused := settings.changed().keys() & set(FOR_TEXT) - used:
        raise UsageError(f"eval.{min(unused)} is for text, and this sweep has none. Remove it.")
    multiple, defaults = math.lcm(*(r.size_multiple for r in recipes)), dict[str, Any]()
    for recipe in (recipe for recipe in recipes if not recipe.tested(settings)):
        defaults.setdefault(recipe.eval_keys[0], []).extend(
            recipe.default_sizes(settings, multiple)
        )
    if "lengths" in defaults and (pretrained := [r for r in recipes if r.from_checkpoint]):
        # A checkpoint's table of positions cannot be made longer.
        lengths = [n for n in defaults["lengths"] if all(_takes(r, n) for r in pretrained)]
        defaults["lengths"] = lengths or defaults["lengths"]
    return dataclasses.replace(settings, **defaults)


def _takes(recipe: Recipe, length: int) -> bool:
    try:
        recipe.check_up_to(length)
    except UsageError:
        return False
    return True


def _overridden(flat: Flat, overrides: Mapping[str, Any]) -> Flat:
    if isinstance(overrides.get("sweep"), Mapping):  # A whole new sweep, perhaps an empty one.
        flat = {key: value for key, value in flat.items() if not key.startswith("sweep.")}
    overrides = flatten(overrides)
    for key, value in overrides.items():
        wants_list = key.startswith("sweep.") or key in _LISTS
        flat[key] = [value] if wants_list and isinstance(value, str | int | float) else value
        # One value for a swept key means that it is swept no longer.
        if f"sweep.{key}" in overrides:
            raise UsageError(f"Both {key} and sweep.{key} are overridden. Keep one.")
        flat.pop(f"sweep.{key}", None)
    for group in _trees(flat.get("sweep.together", []), "sweep.together"):
        if both := group.keys() & overrides.keys():
            raise UsageError(
                f"{min(both)} cannot be overridden: sweep.together sets it. Change that."
            )
    return flat


def _value(key: str, value: Any, prefix: str = "") -> Any:
    require_known(key, prefix)
    if prefix and key not in RUN_KEYS:
        raise UsageError(
            f"{prefix}{key} is not possible, since {key} does not change a model. To try several "
            "values, run the sweep again in the same workdir with each."
        )
    try:
        value = convert(value, TYPES[key], prefix + key)
    except UsageError as error:
        if not prefix and key in RUN_KEYS and isinstance(value, list | tuple):
            raise UsageError(f"{key} takes one value. List several under sweep.{key}.") from None
        raise error from None
    return value.strip() if isinstance(value, str) else value


def _trees(value: Any, where: str) -> list[Flat]:
    if not isinstance(value, list | tuple) or not all(value):
        raise UsageError(f'{where} must be a list of trees, such as [{{"task": ...}}].')
    return [flatten(tree, f"Each entry of {where}") for tree in value]


def _axes(axes: list[Axis], max_runs: int) -> list[Axis]:
    keys = [key for axis in axes for key in axis]
    for axis in axes:
        for key, values in axis.items():
            require_known(key, "sweep.")
            if not isinstance(values, list | tuple | range | np.ndarray) or not len(values[:1]):
                raise UsageError(f"sweep.{key} must be a list of values, not {values!r}.")
            if len(values[max_runs : max_runs + 1]):
                raise UsageError(
                    f"sweep.{key} has too many values: the limit is {max_runs:,} runs."
                )
            if keys.count(key) > 1:
                raise UsageError(f"{key} is swept twice. Keep it in one place under sweep.")
        if len({len(values) for values in axis.values()}) > 1:
            raise UsageError(f"In sweep.together, give {' and '.join(axis)} equally many values.")
    count = math.prod(len(next(iter(axis.values()))) for axis in axes)
    if count > max_runs:
        raise UsageError(
            f"The sweep has {count:,} runs, and the limit is {max_runs:,}. Sweep over less, or "
            "raise engine.max_runs."
        )
    return [{k: [_value(k, v, "sweep.") for v in vs] for k, vs in axis.items()} for axis in axes]


def _with_followers(axes: list[Axis], tree: Any, given: Flat) -> list[Axis]:
    """A setting that the config derives from a swept one is swept together with it."""
    base, swept = flatten(tree) | following(tree, given), {key for axis in axes for key in axis}
    found, leaders = [], dict[str, str]()
    for axis in axes:
        rows = zip(*axis.values(), strict=True) if axis.keys() & base.keys() else ()
        points = [base | following(tree, given | dict(zip(axis, row, strict=True))) for row in rows]
        keys = [
            key
            for key in base
            if key.startswith((*RUN_KEYS, "eval.")) and key not in (*swept, *given)
        ]
        followers = {
            k: [p[k] for p in points] for k in keys if any(p[k] != base[k] for p in points)
        }
        for key in followers:
            if key not in RUN_KEYS:
                raise UsageError(
                    f"{key} is derived from {min(axis)}, which is swept, but is the same for every "
                    "run of a sweep. Give it a value of its own."
                )
            if leaders.setdefault(key, min(axis)) != min(axis):
                raise UsageError(
                    f"{key} is derived from both {leaders[key]} and {min(axis)}, which are swept "
                    "apart. List their combinations in sweep.together."
                )
        found.append(axis | {k: [_value(k, v) for v in vs] for k, vs in followers.items()})
    return found


def _without(runs: list[Run], rules: list[Flat]) -> list[Run]:
    def same(key: str, a: Any, b: Any) -> bool:
        parse: Any = _PARSERS.get(key)
        return a == b or bool(parse and parse(a) == parse(b))

    dropped = set()
    for rule in rules:
        matches = [
            number
            for number, run in enumerate(runs)
            if all(same(key, run.settings[key], value) for key, value in rule.items())
        ]
        if not matches:
            raise UsageError(f"sweep.exclude has {rule}, which matches no run. Fix or remove it.")
        dropped.update(matches)
    if len(dropped) == len(runs):
        raise UsageError("sweep.exclude leaves no runs. Exclude less.")
    return [run for number, run in enumerate(runs) if number not in dropped]


def _require_distinct(runs: list[Run]) -> None:
    seen: dict[str, Run] = {}
    for run in runs:
        twin = seen.setdefault(run.id, run)
        if twin is not run:
            differing = [
                f"{k} {twin.settings[k]!r} and {v!r}"
                for k, v in run.settings.items()
                if v != twin.settings[k]
            ]
            cause = (
                f"{', '.join(differing)} give the same model" if differing else "a value repeats"
            )
            raise UsageError(f"The sweep holds one run twice: {cause}. Keep one.")


def _check(recipes: list[Recipe], evaluation: EvalSettings) -> None:
    for recipe in recipes:
        recipe.check(evaluation)
        require_groups(recipe)
        require_validation(recipe)
        require_trainable(recipe)
    for extension in evaluation.extensions:
        parse_extension(extension)
    if evaluation.every and not any(recipe.train.steps for recipe in recipes):
        raise UsageError("eval.every has no effect with train.steps = 0. Remove it.")
    if evaluation.shifts and len({recipe.task.shift_axis for recipe in recipes} - {""}) != 1:
        raise UsageError(
            "eval.shifts needs tasks with one second axis among them, such as depth or density. "
            "Remove it, or sweep over such tasks apart."
        )
