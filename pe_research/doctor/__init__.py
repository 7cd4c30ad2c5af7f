"""`pe-research doctor`: whether a machine computes and stores what a sweep needs."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pe_research.doctor import attention, capacity, machine, methods, storage
from pe_research.doctor.findings import Check, Finding, attempt, report
from pe_research.workers.machine import usable_cores

__all__ = ["examine", "report"]

_MOST_THREADS = 8


def examine(workdir: str | Path | None = None) -> Iterator[Finding]:
    """Runs every check, whatever the others have found. No finding holds anything private."""
    run = functools.partial(attempt, workdir=workdir)
    yield from map(run, machine.checks())
    if workdir is not None:
        yield run(storage.check(workdir))
    with attention.cudnn_verdicts() as verdicts:
        yield from _side_by_side(run, [*methods.checks(), *attention.checks()])
    # Programs with collectives would wait for one another, and a step is timed on a quiet machine.
    yield from map(run, [*attention.cudnn_checks(verdicts), *methods.shared_batch_checks()])
    yield from map(run, capacity.checks())


def _side_by_side(run: functools.partial[Finding], checks: list[Check]) -> Iterator[Finding]:
    """Nearly all of their time goes on compiling."""
    threads = ThreadPoolExecutor(min(len(usable_cores()), _MOST_THREADS), "pe-research-doctor")
    try:
        yield from threads.map(run, checks)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C need not wait for a compile.
