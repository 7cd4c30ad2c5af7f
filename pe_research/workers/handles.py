"""Where a worker runs: in this process, or in one of its own that is pinned to some cores."""

import contextlib
import os
import threading

import jax
import psutil

from pe_research.errors import UsageError
from pe_research.workdir.store import Unit
from pe_research.workers.children import Child, command
from pe_research.workers.job import Report
from pe_research.workers.worker import Outcome, fail, serve, usable_cores, work_on

_BYTES_PER_WORKER = 2e9
_RESTARTS = 3  # Beyond those that it takes to halve a unit down to one run.
_REMEDIES = {
    "cuda": "Check that nvidia-smi lists a GPU and that the `cuda` extra is installed",
    "tpu": "Check that the `tpu` extra is installed and that no other process has the chips",
}


def require_platform() -> None:
    """Raises `UsageError` unless JAX starts on the first platform that it was asked for.

    By itself, JAX passes over `cuda` in silence on a machine with no GPU.
    """
    if not (asked := jax.config.jax_platforms):  # type: ignore[attr-defined]
        return
    first = asked.split(",")[0]
    try:
        jax.devices(first)
    except (RuntimeError, AssertionError) as error:  # The second, if it passed over them all.
        said = f" JAX said: {str(error).splitlines()[0]}" if str(error) else ""
        remedy = _REMEDIES.get(first, "Choose from cuda, tpu and cpu")
        raise UsageError(
            f"JAX_PLATFORMS is {asked!r}, but JAX cannot start on that here. {remedy}, or set "
            f"JAX_PLATFORMS=cpu to use the CPU.{said}"
        ) from None


def device_names() -> str:
    devices = jax.local_devices()
    return f"{len(devices)} x {devices[0].device_kind}"


def worker_limit(asked: int | None) -> int:
    """One worker drives all accelerators. On a CPU, each core gets one."""
    if asked is not None and asked < 1:
        raise UsageError(f"--workers must be 1 or more, not {asked}.")
    require_platform()
    if jax.process_count() > 1:
        raise UsageError(
            f"JAX has joined {jax.process_count()} hosts, but workers must be independent. Do not "
            "call jax.distributed.initialize; on a TPU pod, isolate each host as launch/ does."
        )
    if jax.default_backend() != "cpu":
        if asked and asked > 1:
            raise UsageError(
                f"One worker uses all {jax.default_backend()} devices. Omit --workers."
            )
        return 1
    by_memory = max(1, int(psutil.virtual_memory().total / _BYTES_PER_WORKER))
    return asked or (1 if jax.local_device_count() > 1 else min(len(usable_cores()), by_memory))


class WorkerHandle:
    """A worker in this process."""

    def __init__(self, stopping: threading.Event) -> None:
        self.stopping, self.pid = stopping, os.getpid()

    def run(self, unit: Unit, report: Report) -> Outcome:
        return work_on(unit, 1, report, self.stopping)

    def ask_to_stop(self) -> None:
        pass

    def close(self) -> None:
        pass


class ProcessHandle(WorkerHandle):
    """Worker `number` of `workers`. Its process is started again if it dies."""

    def __init__(self, stopping: threading.Event, number: int, workers: int) -> None:
        super().__init__(stopping)
        cores = usable_cores()
        # All get as many, or a unit's rounding would depend on the worker that took it.
        self._cores = cores[number % len(cores) :: workers][: max(1, len(cores) // workers)]
        self._workers = workers
        self._child: Child | None = None
        self._starting = threading.Lock()

    def run(self, unit: Unit, report: Report) -> Outcome:
        for _ in range(1 + _RESTARTS + len(unit.runs).bit_length()):
            with self._starting:
                if self.stopping.is_set():
                    return Outcome("paused")
                if self._child is None or self._child.process.poll() is not None:
                    self._child = self._start(unit)
                self._child.send([unit.id, unit.request])
            for event in self._child.events():
                if "outcome" in event:
                    return Outcome(*event["outcome"])
                report(*event["progress"])
            status = self._child.process.wait()
        return fail(unit, f"Its worker kept dying, the last time with status {status}.")

    def ask_to_stop(self) -> None:
        with self._starting:
            if self._child:
                self._child.send("stop")

    def close(self) -> None:
        with self._starting:
            if self._child:
                self._child.kill()

    def _start(self, unit: Unit) -> Child:
        child = Child(command(serve, unit.workdir, self._workers), os.environ)
        self.pid = child.process.pid
        if hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(self.pid, self._cores)
        return child
