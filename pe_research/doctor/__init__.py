"""`pe-research doctor`: whether a machine computes and stores what a sweep needs."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pe_research.core.cores import usable_cores
from pe_research.doctor import attention, capacity, machine, methods, storage
from pe_research.doctor.findings import Finding, attempt, report

__all__ = ["examine", "report"]

_MOST_THREADS = 8


def examine(workdir: str | Path | None = None) -> Iterator[Finding]:
    """Runs every check, whatever the others have found. No finding holds anything private."""
    run = functools.partial(attempt, workdir=workdir)
    yield from map(run, machine.checks())
    if workdir is not None:
        yield run(storage.check(workdir))
    fitting, *timed = capacity.checks()
    # Nearly all the time goes on compiling, so these run side by side, the slowest first.
    threads = ThreadPoolExecutor(min(len(usable_cores()), _MOST_THREADS), "pe-research-doctor")
    try:
        fitted = threads.submit(run, fitting)
        with attention.cudnn_verdicts() as verdicts:
            yield from threads.map(run, [*methods.checks(), *attention.checks()])
        yield from map(run, attention.cudnn_checks(verdicts))
        yield fitted.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C need not wait for a compile.
    # Beside other programs, one with collectives could wait for ever.
    yield from map(run, [*methods.shared_batch_checks(), *timed])
