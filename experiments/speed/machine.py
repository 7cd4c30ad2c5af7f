"""The machine under test, and processes on its cores."""

import contextlib
import functools
import multiprocessing
import os
import platform
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

CAN_PIN = hasattr(os, "sched_setaffinity")


def start(core: int | None = None) -> ProcessPoolExecutor:
    """A new process. It is pinned before it starts, since libraries count cores as they load."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with contextlib.ExitStack() as undo:
        if core is not None:
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, [core])
        process.submit(int).result()
    return process


def workers(about: dict[str, Any]) -> list[ProcessPoolExecutor]:
    """As many as a sweep would have, each pinned to a core where the system allows."""
    cores = sorted(os.sched_getaffinity(0)) if CAN_PIN else [None] * about["workers"]
    return [start(core) for core in cores[: about["workers"]]]


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a process that then ends, and so gives back any accelerator."""
    with start() as process:
        return process.submit(function, *arguments).result()


def describe() -> dict[str, Any]:
    import jax

    from pe_research.workers.handles import device_names, worker_limit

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
    import jax

    def by_xla(a: Any) -> Any:
        return jax.block_until_ready(a @ a)

    on_cpu, rates = jax.default_backend() == "cpu", []
    for size in (256, 512, 1024) if on_cpu else (2048, 4096, 8192):
        a = np.ones((size, size), np.float32)
        products = [functools.partial(by_xla, jax.device_put(a))]
        for product in products + [functools.partial(np.matmul, a, a)] * on_cpu:
            rates.append(2 * size**3 / np.median(timeit.repeat(product, number=1, repeat=9)))
    return float(max(rates)) * (1 if on_cpu else jax.local_device_count())
