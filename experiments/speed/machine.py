"""Processes on the cores of the machine under test."""

import contextlib
import importlib
import multiprocessing
import os
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any

CAN_PIN = hasattr(os, "sched_setaffinity")
Samples = Iterator[dict[str, Any]]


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


def first_core(about: dict[str, Any]) -> int | None:
    return min(os.sched_getaffinity(0)) if CAN_PIN and about["backend"] == "cpu" else None


def submit(process: Executor, name: str, *arguments: Any) -> Future[Any]:
    """`name` is module.function. Only that process imports it, and pays for its imports."""
    return process.submit(_run, name, *arguments)


def _run(name: str, *arguments: Any) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(module), function)(*arguments)


def call(process: Executor, name: str, *arguments: Any) -> Any:
    return submit(process, name, *arguments).result()


def together(processes: list[Executor], name: str, *arguments: Any) -> float:
    futures = [submit(process, name, *arguments) for process in processes]
    return sum(future.result() for future in futures)


def alone(name: str, *arguments: Any) -> Any:
    """Calls it in a process that then ends, and so gives back any accelerator."""
    with start() as process:
        return call(process, name, *arguments)


def peak_memory() -> float:
    """The most bytes that this process has had resident."""
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
