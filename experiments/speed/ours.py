"""Our side: the trainer that sweeps use, and whole sweeps."""

import collections
import functools
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from workloads import LENGTHS, Workload, members, useful_flops

from pe_research.sweep import run_sweep
from pe_research.training.buckets import training_buckets
from pe_research.training.data import lengths_between
from pe_research.training.devices import Program, accelerators
from pe_research.training.population import Population
from pe_research.workers.job import Job
from pe_research.workers.progress import Progress
from pe_research.workers.worker import local_budget


@functools.cache
def _start(workload: Workload, count: int, workers: int) -> tuple[Population, Any, range]:
    """The steps are the first stretch of the real schedule that needs the average work, or more."""
    recipe, steps = workload.recipe(), 200 if accelerators() else 10
    flops = np.array([useful_flops(recipe, n) for n in LENGTHS])
    lengths = lengths_between(recipe.train, 0, recipe.train.steps)
    work = np.convolve(flops[lengths - 1], np.ones(steps) / steps, "valid") / flops.mean()
    first = int(np.flatnonzero((work >= 1) & (work < 1.005))[0])
    buckets = training_buckets(recipe, count, accelerators=accelerators())
    population = Population(recipe, members(count), buckets, local_budget(workers))
    return population, population.initial_state(), range(first, first + steps)


def rate(workload: Workload, count: int, workers: int) -> float:
    """Model-steps a second with `count` members. The first call compiles."""
    population, state, steps = _start(workload, count, workers)
    began = time.perf_counter()
    population.train(state, steps.start, steps.stop)
    return count * len(steps) / (time.perf_counter() - began)


def sweep(config: dict[str, Any], workdir: Path) -> None:
    assert set(run_sweep(config, workdir).runs.status) == {"done"}


def first_step(config: dict[str, Any], workdir: Path) -> float:
    """The time of day at which a sweep reports its first step. The sweep is then stopped."""
    seen = math.inf

    def update(_: Progress, unit: Any, activity: str, steps: int) -> None:
        nonlocal seen
        if steps and seen == math.inf:
            seen = time.time()
            os.kill(os.getpid(), signal.SIGINT)

    try:
        with mock.patch.object(Progress, "update", update):
            run_sweep(config, workdir)
    except KeyboardInterrupt:
        pass
    return seen


def overhead(config: dict[str, Any], workdir: Path) -> float:
    """The share of a unit's training, compiling aside, that is spent outside the step's program."""
    assert jax.default_backend() == "cpu", "Elsewhere a step is not waited for."
    spent: dict[str, float] = collections.defaultdict(float)

    def timing(owner: type, name: str) -> Any:
        method: Callable[..., Any] = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            jax.block_until_ready(arguments[1:])  # Or a step's time would hide its data's.
            began = time.perf_counter()
            result = method(*arguments)
            spent[name] += time.perf_counter() - began
            return result

        return mock.patch.object(owner, name, timed)

    with (
        mock.patch("pe_research.workers.job.Scorer"),
        timing(Job, "_train"),
        timing(Population, "program"),
        timing(Population, "initial_state"),
        timing(Program, "map"),
    ):
        run_sweep(config, workdir, workers=1)
    return 1 - spent["map"] / (spent["_train"] - spent["program"] - spent["initial_state"])
