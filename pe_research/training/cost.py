"""What a unit is expected to cost. It ignores the machine, so that all workers agree."""

import dataclasses
from collections.abc import Collection, Hashable

from pe_research.models.ensemble import ensemble_in
from pe_research.training.buckets import (
    CORE_FLOPS,
    compile_seconds,
    evaluation_buckets,
    forward_seconds,
    training_buckets,
)
from pe_research.training.fitting import length_for, parts_to_fit
from pe_research.training.recipe import InputSize, Recipe
from pe_research.training.selection import validation_settings
from pe_research.training.settings import EvalSettings


@dataclasses.dataclass(frozen=True)
class Cost:
    """Rough seconds on one CPU core, padding included."""

    compiling: float
    training: float
    scoring: float
    training_programs: frozenset[Hashable]  # Labels that are the same for any number of members.
    scoring_programs: frozenset[Hashable]
    scores: int  # For each member: one for each step, split, shift and length that is scored.


def unit_cost(
    recipe: Recipe,
    members: int,
    evaluation: EvalSettings,
    bucket_count: int | None = None,
    extended: Collection[Recipe] = (),
) -> Cost:
    """`extended` holds the recipe with each of the extensions that fit it."""
    train, buckets = recipe.train, training_buckets(recipe, members, bucket_count)
    ends = [0, *(recipe.trained.index(bucket) + 1 for bucket in buckets)]
    forward = sum(
        (end - before) / ends[-1] * forward_seconds(recipe, bucket)
        for bucket, before, end in zip(buckets, ends[:-1], ends[1:], strict=True)
    )
    # The backward pass costs two forward ones.
    training = 3 * forward * train.batch_size * train.steps * members
    model = recipe.model_settings
    updating = model.layers * model.layer_weights * train.rule.flops(model.width) / CORE_FLOPS
    training += updating * train.steps * members

    rounds = max(1, -(-train.steps // evaluation.every)) if evaluation.every else 1
    tests = [(recipe, rounds, len(evaluation.splits))]
    tests += [(each, 1, len(evaluation.splits)) for each in extended]
    shifts = evaluation.shifts_of(recipe.task)
    tests += [(each.shifted(shift), 1, 1) for each in (recipe, *extended) for shift in shifts]
    scoring, scores = 0.0, 0
    programs: set[Hashable] = set()
    for number, (tested, times, splits) in enumerate(tests):
        passes = members * evaluation.examples * splits
        for group in evaluation_buckets(tested, recipe.tested(evaluation), passes):
            cases = [
                (eval_mode, n) for n in group for eval_mode in recipe.eval_modes(n, evaluation)
            ]
            count = sum(recipe.forward_passes(eval_mode, n, evaluation) for eval_mode, n in cases)
            scoring += times * members * splits * count * _seconds(tested, group[-1])
            programs.add((number, group[-1]))
            scores += times * splits * len(cases)
    if train.validate_every:  # As if no member stopped early.
        settings = validation_settings(recipe)
        sizes, checks = recipe.tested(settings), -(-train.steps // train.validate_every)
        for size in sizes:
            count = recipe.forward_passes(recipe.eval_modes(size, settings)[0], size, settings)
            padded = sizes[-1] if recipe.pads else size
            training += checks * members * count * _seconds(recipe, padded)
            programs.add(("validation", padded))
    for number, each in enumerate(extended):
        for part in parts_to_fit(recipe, each):
            seconds = _seconds(each, length_for(each, part.factor))
            scoring += members * part.passes * part.examples * seconds
            programs.add((number, part.name, "fit"))
    buckets = buckets if train.steps else ()
    compiling = compile_seconds(recipe) * (len(buckets) + len(programs) / 2)
    return Cost(compiling, training, scoring, frozenset(buckets), frozenset(programs), scores)


def _seconds(recipe: Recipe, size: InputSize) -> float:
    """The forward time of one example, which an ensemble reads once for each of its members."""
    ensemble = ensemble_in(recipe.encoding)
    runs = len(next(iter(ensemble.members(recipe.model.dims).values()))) if ensemble else 1
    return runs * forward_seconds(recipe, size)


def unit_seconds(
    recipe: Recipe, members: int, evaluation: EvalSettings, extended: Collection[Recipe] = ()
) -> float:
    """Roughly the time to compile, train and score on one CPU core."""
    cost = unit_cost(recipe, members, evaluation, extended=extended)
    return cost.compiling + cost.training + cost.scoring
