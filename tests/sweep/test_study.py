"""The full randomized-encodings study can run."""

import functools

import jax
import numpy as np
import pytest

from pe_research.core import make_key
from pe_research.sweep import run_sweep
from pe_research.sweep.expansion import expand
from pe_research.sweep.planning import group
from pe_research.tasks import known_tasks
from pe_research.training.evaluation import score_batch
from pe_research.training.modalities.sequences import SequenceSampler
from pe_research.training.step import batch_loss
from pe_research.training.step_options import StepOptions

STUDY = expand("randomized_study")
TASKS, ENCODINGS = (STUDY.config["sweep"][key] for key in ("task", "encoding"))


def test_the_study_is_15_tasks_by_11_encodings_by_30_runs():
    chomsky = [name for name, task in known_tasks().items() if ".chomsky." in task.__module__]
    assert sorted(TASKS) == chomsky and (len(TASKS), len(ENCODINGS)) == (15, 11)
    assert [len(runs) for runs in group(STUDY.runs, STUDY.engine.population)] == [30] * 165


@pytest.mark.parametrize(
    "task",
    [t if t == "duplicate_string" else pytest.param(t, marks=pytest.mark.slow) for t in TASKS],
)
def test_every_encoding_traces_at_the_longest_training_and_test_lengths(task):
    overrides = {"task": task, "seed": 0, "train.learning_rate": 1e-4, "model.layers": 2}
    recipes = [run.recipe() for run in expand("randomized_study", overrides).runs]
    key = make_key(0)
    short, long = (
        jax.eval_shape(SequenceSampler.of(recipes[0], n, 64).batch, key, n) for n in (40, 500)
    )
    assert long.tokens.shape == (64, recipes[0].tokens(500)) and len(recipes) == 11
    for recipe in recipes:
        weights = jax.eval_shape(recipe.model.init, key)
        loss, _ = jax.eval_shape(functools.partial(batch_loss, recipe, 40), weights, short, key, 0)
        score = functools.partial(score_batch, recipe, STUDY.evaluation, 500, StepOptions())
        assert loss.shape == ()
        assert jax.eval_shape(score, weights, long, np.zeros(4, np.int32)).shape == (64, 4)


# Each task once, and each of the study's encodings once.
CELLS = [(task, ENCODINGS[n % 11]) for n, task in enumerate(TASKS)]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "encoding"), CELLS)
def test_a_cell_trains(tmp_path, task, encoding):
    config = {
        "task": task,
        "encoding": encoding,
        "model": {"layers": 1, "width": 16, "heads": 2},
        "train": {"steps": 200, "batch_size": 32, "max_length": 3, "learning_rate": 3e-3},
        "eval": {"lengths": [3, 8], "examples": 16, "dropout": True},
    }
    results = run_sweep(config, tmp_path)
    assert results.runs.status.tolist() == ["done"]
    assert np.isfinite(results.curves.value).all() and len(results.curves) == 12
    loss = results.training.loss
    assert loss.tail(20).mean() < 0.9 * loss.head(5).mean()
