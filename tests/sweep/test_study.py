"""The full randomized-encodings study can run."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

from pe_research.core import make_key
from pe_research.sweep import run_sweep
from pe_research.sweep.expansion import expand
from pe_research.sweep.planning import group
from pe_research.tasks import known_tasks
from pe_research.training.devices import DeviceBudget, Placement
from pe_research.training.evaluation import score_batch
from pe_research.training.feeds import place_of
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
        assert jax.eval_shape(score, weights, long, np.zeros(4, np.int32)).shape == (64, 7)


# Each task once, and each of the study's encodings. `none` cannot tell answer slots apart, so it
# has only the first task, whose answer is one token.
CELLS = list(zip(TASKS, [*ENCODINGS, *ENCODINGS[1:]], strict=False))


def blind_loss(recipe, length):
    """The least that a model can reach without reading the prompt: each answer slot's entropy."""
    feed = recipe.scoring_feed(3, "blanks", 256, Placement.of(1, 1, DeviceBudget(1e9, cores=1)))
    batch = feed.make(place_of(0, "test", length, 0))
    slots = np.asarray(batch.tokens)[:, int(batch.answer_start) : int(batch.length)].T
    return np.mean([stats.entropy(np.bincount(slot)) for slot in slots])


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(("task", "encoding"), CELLS)
def test_a_cell_learns_what_needs_its_prompt(tmp_path, task, encoding):
    tests = {"lengths": [1, 2, 3], "examples": 256, "batch_size": 256, "splits": ["test"]}
    # With less, half the seeds miss the bound on `compute_sqrt`, and rounding decides which.
    training = {"steps": 1500, "learning_rate": 3e-3, "schedule": "cosine", "warmup_steps": 100}
    config = {
        "task": task,
        "encoding": encoding,
        "model": {"layers": 1, "width": 32, "heads": 4},
        "train": training | {"batch_size": 32, "max_length": 3},
        "eval": tests | {"dropout": True},
    }
    results = run_sweep(config, tmp_path)
    assert results.runs.status.tolist() == ["done"] and np.isfinite(results.curves.value).all()
    recipe, totals = expand(config).runs[0].recipe(), results.curves.groupby("metric").value.sum()
    if bound := sum(blind_loss(recipe, length) for length in (1, 2, 3)):
        assert totals["loss"] < bound
    else:  # So short a prompt has only one answer.
        assert totals["accuracy"] == 3
