"""Adds the scores that a unit lacks."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

from pe_research.core.caching import digest
from pe_research.models import Weights
from pe_research.runs.extensions import canonical, extended
from pe_research.sweep.additions import met
from pe_research.sweep.extension_records import SUFFIX, extension_code, spellings, stored_fits
from pe_research.training.buckets import evaluation_buckets
from pe_research.training.devices import DeviceBudget, is_out_of_memory
from pe_research.training.evaluation import Evaluator
from pe_research.training.fitting import extended_weights
from pe_research.training.recipe import Recipe, Score
from pe_research.training.settings import EvalSettings
from pe_research.workdir.store import Unit

# What the score files of an extension say of it.
About = dict[str, Any] | None


@dataclasses.dataclass
class Scorer:
    unit: Unit
    settings: EvalSettings
    budget: DeviceBudget
    announce: Callable[[str], None]
    write: Callable[[str, Any], None]

    def __post_init__(self) -> None:
        self._recipe = self.unit.first_run.recipe()
        self._evaluator = Evaluator(self._recipe, self.settings, self.budget)

    def score(self, weights: Weights, step: int) -> None:
        """Scores the models as trained. Shifts are scored at the last step only."""
        self.announce("scoring")
        self._add(self._evaluator, lambda: weights, step)
        if step == self._recipe.train.steps:
            self._add_shifts(self._recipe, lambda: weights, step)

    def finish(self, weights: Weights) -> None:
        """Scores the extensions, and marks the unit done. One that fails costs no other score."""
        recipes, errors = extended(self._recipe, self.settings).recipes, {}
        if recipes:  # An extension may take the whole process down.
            self._mark_done(lacking=recipes)
        for text, recipe in recipes.items():
            try:
                self._add_extension(text, recipe, weights)
            except Exception as error:
                self.announce("scoring")  # It raises again if the job was only told to stop.
                errors[text] = error
        self._mark_done(lacking=errors, failed=list(errors))
        for cause in errors.values():
            if isinstance(cause, MemoryError) or is_out_of_memory(cause):
                raise cause  # As it is, for the worker to try fewer members at a time.
        if errors:
            causes = [f"{text} raised {type(e).__name__}: {e}" for text, e in errors.items()]
            raise RuntimeError("; ".join(causes)) from next(iter(errors.values()))

    def _mark_done(self, lacking: Collection[str], **more: Any) -> None:
        specs = set(map(canonical, lacking))
        scored = [text for text in self.settings.extensions if canonical(text) not in specs]
        settings = vars(self.settings) | {"extensions": scored}
        if adding := (self.unit.read("request") or {}).get("adding"):
            added = self.unit.read("added") or {}
            self.write("added", added | met(adding, added, settings))
        done = {"eval": settings, "sizes": self.unit.result_sizes()}
        self.write("done", done | {name: value for name, value in more.items() if value})

    def _add_extension(self, text: str, recipe: Recipe, trained: Weights) -> None:
        spec, step = canonical(text), recipe.train.steps
        name = spellings(self.unit.workdir).get(spec, text)
        about = {"extension": name, "canonical": spec, "code": extension_code(text)}
        weights = functools.cache(lambda: self._extended_weights(recipe, trained, about))
        self._add(Evaluator(recipe, self.settings, self.budget), weights, step, about)
        self._add_shifts(recipe, weights, step, about)

    def _extended_weights(self, recipe: Recipe, trained: Weights, about: dict[str, Any]) -> Weights:
        """Puts any fits in `about`. Those of earlier scores are kept, so a curve is one model's."""
        seeds = [run.settings["seed"] for run in self.unit.runs.values()]
        random = self.settings.random_positions
        stored = stored_fits(self.unit, about["canonical"], random)
        weights, fits = extended_weights(
            self._recipe, recipe, trained, seeds, random, stored, announce=self.announce
        )
        about |= {"fitted": fits, "random_positions": random} if fits else {}
        return weights

    def _add_shifts(
        self, recipe: Recipe, weights: Callable[[], Weights], step: int, about: About = None
    ) -> None:
        test_only = dataclasses.replace(self.settings, splits=("test",))
        for shift in self.settings.shifts_of(recipe.task):
            shifted = Evaluator(recipe.shifted(shift), test_only, self.budget)
            self._add(shifted, weights, step, about, shift)

    def _add(
        self,
        evaluator: Evaluator,
        weights: Callable[[], Weights],
        step: int,
        about: About = None,
        shift: float | None = None,
    ) -> None:
        """`weights` is called only if a score is missing."""
        recipe, settings = evaluator.recipe, evaluator.settings
        passes = len(self.unit.runs) * settings.examples * len(settings.splits)
        for eval_mode, sizes in recipe.tests(settings).items():
            heading = {
                "step": step,
                "protocol": recipe.protocol(eval_mode, settings),
                "examples": recipe.examples(eval_mode, settings),
                "axis": recipe.axis if shift is None else recipe.task.shift_axis,
                "shift": shift,
                "canonical": about and about["canonical"],
            }
            scored = {
                (row["split"], row["x"])
                for record in self.unit.scores(step)
                if all(record.get(name) == value for name, value in heading.items())
                for row in record["rows"]
            }
            missing = [n for n in sizes if any((s, n) not in scored for s in settings.splits)]
            # Longest first: if that is interrupted, the lengths left fall into the same buckets.
            for bucket in reversed(evaluation_buckets(recipe, missing, passes)):
                scores = evaluator.score(
                    weights(),
                    bucket,
                    lambda n: self.announce(f"scoring {recipe.axis} {n}"),
                    eval_mode,
                )
                rows = [_row(score) for score in scores if score[:2] not in scored]
                name = digest([heading, [(row["split"], row["x"]) for row in rows]])
                file = f"scores/{step}-{name}{SUFFIX if about else ''}"
                self.write(file, heading | (about or {}) | {"rows": rows})


def _row(score: Score) -> dict[str, Any]:
    row = {"split": score.split, "x": score.size}
    row |= {"position": score.position} if score.position else {}
    return row | {"metrics": {name: values.tolist() for name, values in score.metrics.items()}}
