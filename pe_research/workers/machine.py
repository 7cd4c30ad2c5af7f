"""The cores and the host memory that this process may take."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from pe_research.errors import UsageError
from pe_research.training.allocator import keep_freed_memory

CORES, MEMORY = "PE_RESEARCH_CORES", "PE_RESEARCH_MEMORY"
_MOST_IN_ONE_ARENA = 16  # Cores. More would queue for the lock of the allocator.
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count() -> int:
    return min([len(usable_cores()), *_cap(CORES, "cores")])


def host_memory() -> int:
    """In bytes. psutil gives the whole node's, whatever a container or a job is allowed."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_cap(MEMORY, "bytes")])


def prepare_process() -> None:
    """Settings that must precede the start of JAX."""
    if _cap(CORES, "cores"):  # XLA sizes its thread pools by this, or else by the usable cores.
        os.environ["PJRT_NPROC"] = str(core_count())
    if core_count() <= _MOST_IN_ONE_ARENA:
        keep_freed_memory()


def _cap(variable: str, unit: str) -> list[int]:
    if not (text := os.environ.get(variable)):
        return []
    if not text.isdecimal() or not int(text):
        raise UsageError(f"{variable} is {text!r}. Set it to a whole number of {unit} above 0.")
    return [int(text)]


def _cgroup_limits() -> Iterator[int]:
    """Those of our group and of each above it. Slurm, for one, limits a job and not its tasks."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        # Version 2 names no controller.
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (PurePosixPath(name), *PurePosixPath(name).parents):
            with contextlib.suppress(OSError, ValueError):  # With no limit, it holds "max".
                yield int((_CGROUPS / controllers / group.relative_to("/") / file).read_text())
