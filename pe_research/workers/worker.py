"""A worker takes units one after another."""

import contextlib
import dataclasses
import gc
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax
import psutil

from pe_research.runs.plugins import use_plugins
from pe_research.training.devices import USABLE_SHARE, DeviceBudget, accelerators, is_out_of_memory
from pe_research.workdir.lease import Lease, Taken
from pe_research.workdir.store import Unit, Workdir
from pe_research.workers.children import Channel
from pe_research.workers.compile_cache import use_compile_cache
from pe_research.workers.job import Job, Paused, Report

_MEMORY_PER_CORE = 2e9
_MOST_CRASHES = 3


class Outcome(NamedTuple):
    kind: Literal["done", "failed", "taken", "paused"]
    error: str = ""


def work_on(unit: Unit, workers: int, report: Report, stopping: threading.Event) -> Outcome:
    """Runs the unit's job, unless another worker has it. If that fails, the unit records why."""
    try:
        with unit.lease() as lease, _collecting_seldom():
            if lease.crashes >= _MOST_CRASHES:
                raise RuntimeError(
                    f"{lease.crashes} workers in a row died on this unit without saving anything. "
                    "See their logs; if they were preempted, lower train.checkpoint_every."
                )
            if unit.status(thorough=True) != "done":
                unit.failed.remove()
                use_compile_cache()
                # The workdir's copies, which no edit can change while the sweep runs.
                use_plugins((), unit.workdir.read_plugins(unit.request["plugins"]))
                _run_within_memory(unit, lease, workers, report, stopping)
                jax.clear_caches()  # Programs are rarely shared, and hundreds would fill memory.
        return Outcome("done")
    except Taken:
        return Outcome("taken")
    except Paused:
        return Outcome("paused")
    except Exception as error:
        return fail(unit, f"{type(error).__name__}: {error}", traceback.format_exc())


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Tracing makes so many objects that looking for garbage among them slows it."""
    before = gc.get_threshold()
    gc.set_threshold(50_000, 20, 20)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def fail(unit: Unit, error: str, details: str = "") -> Outcome:
    with contextlib.suppress(OSError):  # The disk may be full.
        unit.failed.write({"error": error, "traceback": details})
    return Outcome("failed", error)


def _run_within_memory(
    unit: Unit, lease: Lease, workers: int, report: Report, stopping: threading.Event
) -> None:
    """Halves the members that are taken at a time until they fit."""
    asked = unit.request["engine"]["memory_gb"]
    budget = local_budget(workers, asked)
    # A split holds for later launches too, so that they repeat, but only on a machine like this.
    machine = [jax.local_device_count(), jax.local_devices()[0].device_kind, budget.memory, workers]
    split = unit.split.read()
    members = split["members"] if split and split["machine"] == machine else len(unit.runs)
    too_large = lease.follows_memory_kill
    while True:
        if too_large:
            if members == 1:
                unit.split.remove()  # The cause may be another program, and pass.
                raise MemoryError(
                    "Even one run at a time is too large. Lower train.batch_size, eval.batch_size "
                    "or the lengths, or use fewer workers or a larger machine."
                )
            members = -(-members // 2)
            unit.split.write({"machine": machine, "members": members})
            print(f"Unit {unit.id} ran out of memory. Trying {members} at a time.", file=sys.stderr)
        budget = dataclasses.replace(budget, members=members)
        try:
            return Job(unit, lease, budget, report, stopping).run()
        except Exception as error:
            too_large = _is_out_of_memory(error)
            if not too_large:
                raise
        gc.collect()  # The failed job's arrays may still be on the device.


def local_budget(workers: int = 1, memory_gb: float | None = None) -> DeviceBudget:
    """What one of this machine's `workers` may use."""
    is_lone_cpu = not accelerators() and jax.local_device_count() == 1
    is_pinned = hasattr(os, "sched_getaffinity")
    cores = max(1, len(usable_cores()) // (1 if is_pinned else workers))
    memory = memory_gb * 1e9 if memory_gb else _device_memory(workers, cores)
    return DeviceBudget(memory, cores=cores if is_lone_cpu else 0)


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _is_out_of_memory(error: Exception) -> bool:
    on_host = isinstance(error, MemoryError) or "out of memory" in str(error).lower()
    return on_host or is_out_of_memory(error)


def _device_memory(workers: int, cores: int) -> float:
    """From totals, not from what is free, so that a command always makes the same passes."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return USABLE_SHARE * stats["bytes_limit"]
    share = psutil.virtual_memory().total / (2 * workers * jax.local_device_count())
    return min(share, _MEMORY_PER_CORE * cores)


def serve(location: str, workers: str) -> None:
    """Answers each unit and request with its progress, and then its outcome."""
    channel, workdir = Channel(), Workdir.open(location)

    def report(activity: str, steps: int) -> None:
        channel.emit({"progress": [activity, steps]})

    while True:
        unit_id, request = channel.messages.get()
        unit = Unit(workdir, unit_id, asked=request)
        channel.emit({"outcome": work_on(unit, int(workers), report, channel.stopping)})
