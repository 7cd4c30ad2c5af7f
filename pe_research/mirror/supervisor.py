"""Runs the W&B client in a process that can be killed, watched by a thread."""

import contextlib
import dataclasses
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from pe_research.mirror.sender import serve
from pe_research.runs.config import WandbSettings
from pe_research.workdir.store import Unit, Workdir
from pe_research.workers.children import Child, command

POLL_SECONDS = 30.0
RETRY_SECONDS = 300.0
PATIENCE_SECONDS = 60.0  # For one W&B run.

# A script or notebook that has its own W&B run would pass these on.
_NOT_INHERITED = ("SERVICE", "RUN_ID", "RESUME", "SWEEP_ID", "LAUNCH", "CONFIG_PATHS")


class Mirror:
    """Mirrors units while the `with` block runs. It never raises, and leaving it never waits."""

    def __init__(
        self,
        workdir: Workdir,
        units: list[Unit],
        settings: WandbSettings,
        say: Callable[[str], None],
    ) -> None:
        self._workdir, self._settings, self._say = workdir, settings, say
        self._process = _Process(workdir, units, settings, trust_receipts=True)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._ending = threading.Event()
        self._silent = False

    def __enter__(self) -> Self:
        if self._settings.mode != "disabled":
            self._say(f"W&B: {self._process.destination}")
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._silent = True
        self._ending.set()
        self._process.close()

    def finish(self) -> None:
        """Waits for a last pass over the units, as long as it makes progress."""
        self._ending.set()
        if self._thread.is_alive():
            self._say("Sending the last results to W&B.")
            self._thread.join()

    def _watch(self) -> None:
        while True:
            is_last, pause = self._ending.is_set(), POLL_SECONDS
            try:
                self._process.send()
            except Exception as error:
                self._complain(error)
                is_last, pause = self._ending.is_set(), RETRY_SECONDS
            if is_last:
                return
            self._ending.wait(pause)

    def _complain(self, error: Exception) -> None:
        if not self._silent:
            self._silent = True
            words = ["pe-research", "upload", "--workdir", str(self._workdir.folder)]
            words += ["--offline"] if self._settings.mode == "offline" else []
            self._say(
                f"Mirroring to W&B failed ({error}). Training is not affected, and the workdir "
                f"has every result. To upload them later: {shlex.join(words)}"
            )


def latest_settings(workdir: Workdir, **changes: str) -> WandbSettings:
    """The `wandb` section of the workdir's latest config."""
    config = workdir.latest_config.read() or {}
    return WandbSettings(**config.get("wandb", {}) | changes)


def upload(
    workdir: str | Path,
    *,
    project: str | None = None,
    entity: str | None = None,
    group: str | None = None,
    offline: bool = False,
) -> str:
    """Sends to W&B whatever it lacks of a workdir. Needs none of the methods' code.

    Args:
        workdir: The workdir of a sweep, finished or not, that used W&B or not.
        project: By default `wandb.project` of the workdir's latest config.
        entity: Likewise `wandb.entity`.
        group: Likewise `wandb.group`.
        offline: Writes W&B's files to `wandb/` in the workdir instead.

    Returns:
        Where the runs are, in words.

    Raises:
        UsageError: For bad input.
        ConnectionError: If W&B fails or stalls. Calling again goes on from there.
    """
    store = Workdir.open(workdir)
    given = {"project": project, "entity": entity, "group": group}
    chosen = {key: value for key, value in given.items() if value is not None}
    settings = latest_settings(store, **chosen, mode="offline" if offline else "online")
    process = _Process(store, store.units(), settings, trust_receipts=False)
    try:
        process.send()
    except OSError as error:
        raise ConnectionError(f"The upload to W&B failed ({error})") from None
    finally:
        process.close()
    return process.destination


class _Process:
    """The sender, started when it is needed and killed when it stalls."""

    def __init__(
        self, workdir: Workdir, units: list[Unit], settings: WandbSettings, trust_receipts: bool
    ) -> None:
        group = settings.group or Path(os.path.normpath(str(workdir.folder))).name[:128]
        self.settings = dataclasses.replace(settings, group=group.strip() or "sweep")
        self._workdir = workdir
        self._job = {
            "workdir": str(workdir),
            "units": [unit.id for unit in units],
            "settings": vars(self.settings),
            "trust_receipts": trust_receipts,
        }
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._child: Child | None = None
        self._closed = False

    @property
    def destination(self) -> str:
        place = f"project {self.settings.project}, group {self.settings.group}"
        offline = self.settings.mode == "offline"
        return f"{place}, offline in {self._workdir.mirror_folder}" if offline else place

    def send(self) -> None:
        """One pass over the units. Raises `OSError` with the first thing that went wrong."""
        with self._lock:
            if self._closed:
                return
            child = self._child = self._child or self._start()
        child.send(self._job)
        problems = []
        try:
            for event in child.events(lambda: PATIENCE_SECONDS):
                if event is None:
                    break
                problems += [event] if event else []
            else:
                raise EOFError
        except (EOFError, TimeoutError) as error:
            self._kill()
            died = isinstance(error, EOFError)
            problems.append("its process died" if died else "it stopped answering")
        if problems:
            key = os.environ.get("WANDB_API_KEY", "").strip()
            problem = problems[0].replace(key, "<key>") if key else problems[0]
            raise ConnectionError(" ".join(problem.split())[:500].rstrip("."))

    def close(self) -> None:
        self._closed = True
        self._kill()

    def _start(self) -> Child:
        scratch = self._cleanup.enter_context(
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        )
        dropped = {f"WANDB_{name}" for name in _NOT_INHERITED}
        environment = {key: value for key, value in os.environ.items() if key not in dropped}
        environment |= {"WANDB_ERROR_REPORTING": "false"}
        environment |= {"WANDB_CACHE_DIR": scratch, "TMPDIR": scratch}
        # In a session of its own, it has no terminal to prompt on.
        words = command(serve, scratch)
        return Child(words, environment, stderr=subprocess.DEVNULL, start_new_session=True)

    def _kill(self) -> None:
        with self._lock, self._cleanup:
            child, self._child = self._child, None
            if child:
                child.kill()
