"""A worker's claim on a unit, kept by a heartbeat. It needs no lock, so it works in a bucket.

If two workers claim a unit at once, the later write wins and the other lets go. Until then both
write only whole files that are valid from either.
"""

import contextlib
import functools
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from pe_research.workdir.store import Unit

_HEARTBEAT_SECONDS = 5
STALE_SECONDS = 20

Beat = dict[str, Any]


class Taken(Exception):
    """Another worker has the unit."""


@functools.cache
def _machine() -> str:
    """Equal only for processes that see one another's ids. Host names alone can repeat."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return f"{socket.gethostname()}/{uuid.getnode()}"


def _memory_kills() -> int:
    """How many processes Linux has killed for want of memory."""
    with contextlib.suppress(OSError, KeyError):
        counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
        return int(counters["oom_kill"])
    return 0


def _has_died(beat: Beat) -> bool:
    try:
        here = beat["machine"] == _machine()
        return here and psutil.Process(beat["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return not psutil.pid_exists(beat["pid"])


def is_live(beat: Beat | None) -> bool:
    return beat is not None and time.time() - beat["time"] < STALE_SECONDS and not _has_died(beat)


def release(unit: "Unit", pid: int) -> None:
    """Frees the unit at once if this machine's process `pid` holds it."""
    beat = unit.read("running")
    if beat and (beat["machine"], beat["pid"]) == (_machine(), pid):
        unit.remove("running")


class Lease:
    """Entering raises `Taken` if a live worker has the unit."""

    def __init__(self, unit: "Unit") -> None:
        self._unit, self._owner = unit, uuid.uuid4().hex
        self._finished = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self.lost = False

    def __enter__(self) -> "Lease":
        last = self._unit.read("running")
        if is_live(last):
            raise Taken
        # A process that the kernel kills leaves no word of why.
        self.follows_memory_kill = (
            last is not None and _has_died(last) and last["memory_kills"] < _memory_kills()
        )
        # Workers in a row that vanished with this unit, for another reason and with nothing saved.
        self._progress = [self._unit.step(), len(self._unit.outputs())]
        stuck = last and last["progress"] == self._progress and not self.follows_memory_kill
        self.crashes = last["crashes"] + 1 if stuck else 0
        self._beat()
        self._heart.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._heart.join()
        with contextlib.suppress(Taken, OSError):
            self.confirm()
            self._unit.remove("running")

    def confirm(self) -> None:
        """Raises `Taken` if another worker took over, as it may while this one is suspended."""
        self.lost = self.lost or (self._unit.read("running") or {}).get("owner") != self._owner
        if self.lost:
            raise Taken

    def _beat(self) -> None:
        beat = {
            "time": time.time(),
            "owner": self._owner,
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "memory_kills": _memory_kills(),
            "progress": self._progress,
            "crashes": self.crashes,
        }
        self._unit.write("running", beat)

    def _keep_beating(self) -> None:
        while not self.lost and not self._finished.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(Taken, OSError):
                self.confirm()
                self._beat()
