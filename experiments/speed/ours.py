"""Our side: the trainer that sweeps use, and whole sweeps."""

import contextlib
import functools
import math
import os
import platform
import signal
import time
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import machine
import numpy as np
from language import Shape
from workloads import LENGTHS, Workload, members, useful_flops

from pe_research.core import make_key
from pe_research.sweep import run_sweep
from pe_research.sweep.expansion import expand
from pe_research.training.buckets import training_buckets
from pe_research.training.data import lengths_between
from pe_research.training.devices import accelerators
from pe_research.training.evaluation import Evaluator
from pe_research.training.population import Population
from pe_research.workers.handles import device_names, require_platform, worker_limit
from pe_research.workers.progress import Progress
from pe_research.workers.worker import local_budget

require_platform()  # As a worker does, before JAX starts.


def describe() -> dict[str, Any]:
    processor = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0]
    return {
        "processor": processor.strip("\t :"),
        "cores": os.cpu_count(),
        "workers": worker_limit(None),
        "backend": jax.default_backend(),
        "devices": device_names(),
        "jax": jax.__version__,
    }


def peak() -> float:
    """FLOP/s of a float32 matrix product: the best of three sizes, by XLA and by NumPy's BLAS."""

    def by_xla(a: Any) -> Any:
        return jax.block_until_ready(a @ a)

    on_cpu, rates = jax.default_backend() == "cpu", []
    for size in (256, 512, 1024) if on_cpu else (2048, 4096, 8192):
        a = np.ones((size, size), np.float32)
        products = [functools.partial(by_xla, jax.device_put(a))]
        for product in products + [functools.partial(np.matmul, a, a)] * on_cpu:
            rates.append(2 * size**3 / np.median(timeit.repeat(product, number=1, repeat=9)))
    return float(max(rates)) * (1 if on_cpu else jax.local_device_count())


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


@functools.cache
def _language_model(shape: Shape, text: Path, count: int) -> tuple[Population, Any]:
    recipe = expand(shape.config(text)).runs[0].recipe()
    population = Population(recipe, members(count, decay=0.1), (shape.context,), local_budget())
    return population, population.initial_state()


def text_rate(shape: Shape, text: Path, count: int) -> tuple[float, float]:
    """Model-steps a second, and the kernel's share of the processor time."""
    population, state = _language_model(shape, text, count)
    began, used = time.perf_counter(), np.array(os.times()[:2])
    population.train(state, 0, shape.steps)
    seconds, (own, kernel) = time.perf_counter() - began, os.times()[:2] - used
    return count * shape.steps / seconds, kernel / (own + kernel)


@functools.cache
def _scorer(shape: Shape, text: Path) -> tuple[Evaluator, Any]:
    sweep = expand(shape.config(text))
    recipe = sweep.runs[0].recipe()
    weights = jax.jit(jax.vmap(recipe.model.init))(make_key(0)[None])
    return Evaluator(recipe, sweep.evaluation, local_budget()), jax.device_get(weights)


def scoring(shape: Shape, text: Path) -> tuple[float, float]:
    """The seconds to score one window, and the most memory that this process has had."""
    evaluator, weights = _scorer(shape, text)
    began = time.perf_counter()
    evaluator.score(weights, [shape.context])
    return time.perf_counter() - began, machine.peak_memory()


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
