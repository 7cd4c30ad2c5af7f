"""Compiles a job's programs, and then the next one's, while an accelerator is training.

The job takes a program that is ready, waits for one that is under way, and compiles any other
itself. So an error here can be dropped: the job meets it again. The next job finds its programs in
the compile cache.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from pe_research.core.cores import core_count
from pe_research.workdir.store import Unit
from pe_research.workers.job import Job

_MOST_THREADS = 4  # Tracing holds the interpreter's lock, so more would only wait.


@contextlib.contextmanager
def compiling_ahead(job: Job, following: Unit | None) -> Iterator[None]:
    if not job.budget.on_accelerator:  # A CPU has no core to spare.
        yield
        return
    threads = ThreadPoolExecutor(max(1, min(core_count() - 1, _MOST_THREADS)), "pe-research")
    try:
        _submit(threads, job)
        # One set of plug-ins is in use at a time.
        if following and following.request["plugins"] == job.request["plugins"]:
            budget = dataclasses.replace(job.budget, members=None, savings=0)
            threads.submit(
                lambda: _submit(threads, dataclasses.replace(job, unit=following, budget=budget))
            )
        yield
    finally:
        threads.shutdown(wait=not job.stopping.is_set(), cancel_futures=True)


def _submit(threads: Executor, job: Job) -> None:
    population = job.population
    trains = job.recipe.train.steps and not job.unit.weights.folder.children()
    for bucket in population.buckets if trains else ():
        threads.submit(population.program, bucket)
    for evaluator, bucket in job.scorer.programs_needed():
        threads.submit(evaluator.program, population.shapes.weights, bucket)
