"""Several devices give the results of one. Only a new process can have several."""

import json
import math
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from tiny import TINY, run_command

from pe_research.sweep import run_sweep
from pe_research.training.devices import DeviceBudget, Program

FOUR = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
COMPARE = """
import jax
import numpy as np
from tiny import TINY, VIT, members_of
from pe_research.sweep.expansion import expand
from pe_research.training.devices import DeviceBudget
from pe_research.training.evaluation import Evaluator
from pe_research.training.population import Population

def results(sweep, runs, budget):
    recipe, settings = sweep.runs[0].recipe(), sweep.evaluation
    population = Population(recipe, members_of(range(runs)), (recipe.trained[-1],), budget)
    state, metrics = population.train(population.initial_state(), 0, recipe.train.steps)
    scores = Evaluator(recipe, settings, budget).score(state.weights, recipe.tested(settings)[-1:])
    return population.placement, (metrics, [score.metrics for score in scores])

mixed = {"mixed_lengths": True, "examples": 50, "loss_per": "token", "optimizer": "sgd"}
MIXED = TINY | {"train": TINY["train"] | mixed}
for config, counts in [(VIT, [2]), (TINY, [3, 10]), (MIXED, [2])]:
    sweep = expand(config)
    _, one = results(sweep, max(counts), DeviceBudget(1e9, cores=1))
    for runs in counts:
        placement, four = results(sweep, runs, DeviceBudget(1e9))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b[:runs], 0, 1e-5), four, one)
        print(placement.size, placement.mesh.devices.shape)
"""


@pytest.mark.slow
def test_split_batches_and_filler_members_change_no_result():
    """Two runs split the batch in two, three split it in four, and ten need filler members."""
    environment = os.environ | FOUR | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", COMPARE]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    layouts = ["2 (2, 2)", "3 (1, 4)", "12 (4, 1)", "2 (2, 2)"]
    assert result.stdout.splitlines() == layouts, result.stderr


def test_a_sweep_on_four_devices_agrees_with_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    environment = os.environ | FOUR
    result = run_command(
        "sweep", "--config", "config.json", "--workdir", "four", cwd=tmp_path, env=environment
    )
    assert result.returncode == 0, result.stdout + result.stderr
    run_sweep(TINY, tmp_path / "one")

    listed = pd.read_csv(tmp_path / "four/runs.csv")
    assert listed.seed.tolist() == [0, 1] and listed.run_id.is_unique
    assert set(zip(listed.devices, listed.population, strict=True)) == {("4 x cpu", 2)}
    for name in ("curves.csv", "training.csv"):
        one, four = (pd.read_csv(tmp_path / folder / name) for folder in ("one", "four"))
        pd.testing.assert_frame_equal(four, one, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("function", "threads"), [(jnp.linalg.inv, 1), (jnp.tanh, 2)])
def test_programs_that_call_lapack_never_run_side_by_side(function, threads):
    """They would deadlock."""
    compiled = jax.jit(function).lower(np.ones((64, 32, 32), np.float32)).compile()
    placement = types.SimpleNamespace(together=2)
    assert Program(compiled, placement, DeviceBudget(math.inf, cores=2))._threads == threads
