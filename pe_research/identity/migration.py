"""A unit of format 1 has no probe. Its stored scores and training curve stand in for one."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pe_research.training.devices import DeviceBudget, accelerators
from pe_research.training.evaluation import Evaluator
from pe_research.training.fitting import extended_weights
from pe_research.training.population import Population
from pe_research.training.recipe import InputSize, Recipe
from pe_research.training.settings import EvalSettings
from pe_research.workdir.members import first_state, members_of
from pe_research.workdir.store import Unit

_FEW_STEPS = 16  # Rounding has hardly grown by then.
_MOST_STEPS = 200
_MOST_FLOPS = 1e13  # Of a replay or of a score: some minutes of one core.


def disagreement(unit: Unit, recipe: Recipe, extension: str) -> str:
    """The part that gives other results than the stored ones, for one member. Empty if none."""
    training, runs = unit.training.read(), list(unit.runs.values())
    alive = [n for n, step in enumerate(training["diverged_at"] if training else ()) if not step]
    if not training or not alive:
        return ""
    member = min(alive, key=lambda n: runs[n].settings["train.learning_rate"])
    on_cpus = not accelerators() and all(s["devices"].endswith("cpu") for s in training["history"])
    # bfloat16 rounds coarsely, and so did an accelerator's float32 products in format 1.
    tolerance = 1e-4 if on_cpus and recipe.model_settings.dtype == "float32" else 0.05
    budget = DeviceBudget(math.inf, cores=0 if accelerators() else 1)

    same_scores = _scores_again(unit, recipe, extension, member, budget, tolerance)
    if same_scores is False:
        return "data or model"
    ends = training["curve"]["step"]
    ends = [end for end in ends if end <= _FEW_STEPS] or ends[:1]
    run, parent = runs[member : member + 1], runs[member].parent
    flops = 3 * recipe.forward_flops(recipe.trained[-1]) * recipe.train.batch_size * ends[-1]
    lacks_start = parent and parent.copy not in unit.workdir.parent_copies()
    if extension or lacks_start or ends[-1] > _MOST_STEPS or flops > _MOST_FLOPS:
        return ""
    population = Population(recipe, members_of(run), (recipe.trained[-1],), budget)
    losses = population.train(first_state(population, run, unit.workdir), 0, ends[-1])[1].loss[0]
    means = [window.mean() for window in np.split(losses, ends[:-1])]
    allowed = 2 * tolerance if ends[-1] <= _FEW_STEPS else max(tolerance, 0.01)
    if np.allclose(means, training["curve"]["loss"][member][: len(ends)], allowed, allowed / 10):
        return ""
    return "update" if same_scores else "data, model or update"


def _scores_again(
    unit: Unit, recipe: Recipe, extension: str, member: int, budget: DeviceBudget, tolerance: float
) -> bool | None:
    """Whether the first score beyond the training size repeats. None if there is none to try."""
    longest, stored = recipe.tokens(recipe.trained[-1]), list(_stored(unit, recipe, extension))
    if not stored or not (saved := unit.final_weights()):
        return None
    settings, eval_mode, size, losses = min(
        stored, key=lambda s: (recipe.tokens(s[2]) <= longest, abs(recipe.tokens(s[2]) - longest))
    )
    trained, seed = unit.first_run.recipe(), list(unit.runs.values())[member].settings["seed"]
    try:
        weights = unit.weights_of(member, saved, trained)
    except ValueError:
        return False
    if extension:
        random = settings.random_positions
        fits = unit.stored_fits(extension, random)
        weights, _ = extended_weights(trained, recipe, weights, [seed], random, fits, [member])
    evaluator = Evaluator(recipe, dataclasses.replace(settings, splits=("test",)), budget)
    metrics = evaluator.score(weights, [size], eval_mode=eval_mode)[0].metrics
    loss = metrics.get("loss_per_example", metrics["loss"])  # Format 1 stores the first.
    return np.allclose(loss, losses[member], tolerance, tolerance / 10, equal_nan=True)


def _stored(
    unit: Unit, recipe: Recipe, extension: str
) -> Iterator[tuple[EvalSettings, Any, InputSize, list[float]]]:
    """The final test losses whose settings are still known, and that are quick to repeat."""
    scores = unit.scores(recipe.train.steps)
    for settings in unit.scored_with():
        for eval_mode, sizes in recipe.tests(settings).items():
            passes = functools.partial(recipe.forward_passes, eval_mode, settings=settings)
            sizes = [n for n in sizes if passes(n) * recipe.forward_flops(n) <= _MOST_FLOPS]
            wanted = recipe.protocol(eval_mode, settings), extension or None, None
            for record in scores:
                if (record["protocol"], record.get("canonical"), record.get("shift")) == wanted:
                    for row in record["rows"]:
                        if row["split"] == "test" and row["x"] in sizes and "position" not in row:
                            yield settings, eval_mode, row["x"], row["metrics"]["loss"]
