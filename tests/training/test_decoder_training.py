"""Each decoder task, and each of the formats, trains and is scored."""

import numpy as np
import pytest
from tiny import members_of

from pe_research.sweep.expansion import expand
from pe_research.tasks import known_tasks
from pe_research.training.devices import DeviceBudget
from pe_research.training.evaluation import Evaluator
from pe_research.training.population import Population

TASKS = [name for name, task in known_tasks().items() if ".decoder." in task.__module__]
FORMATS = ["addition(scratchpad=['computation', 'output'])", "sort(hints=16)"]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS + FORMATS)
def test_the_loss_falls_on_unseen_examples(task):
    sweep = expand(
        {
            "task": task,
            "encoding": "none",
            "model": {"kind": "decoder", "layers": 1, "width": 16, "heads": 2, "dropout": 0.0},
            "train": {"steps": 300, "batch_size": 16, "max_length": 4},
            "eval": {"lengths": [4], "examples": 64, "splits": ["test"]},
        }
    )
    recipe = sweep.runs[0].recipe()
    population = Population(recipe, members_of([0], rates=1e-2), (4,), DeviceBudget(1e9))
    evaluator = Evaluator(recipe, sweep.evaluation, DeviceBudget(1e9))
    start = population.initial_state()
    end, _ = population.train(start, 0, 300)
    before, after = (evaluator.score(state.weights, [4])[0][2] for state in (start, end))
    assert np.isfinite(list(after.values())).all()
    assert after["loss"] < 0.97 * before["loss"]
