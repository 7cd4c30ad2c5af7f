"""A function of this package in a process of its own, which exchanges lines of JSON with ours."""

import contextlib
import json
import os
import queue
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

# Signals reach children too, even while they import. Only their parent should answer them.
_MAIN = """
import importlib, signal, sys
for name in {"SIGINT", "SIGTERM", "SIGUSR1"} & vars(signal).keys():
    signal.signal(getattr(signal, name), signal.SIG_IGN)
getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
"""


def command(function: Callable[..., None], *arguments: object) -> list[str]:
    names = [function.__module__, function.__name__]
    return [sys.executable, "-P", "-c", _MAIN, *names, *map(str, arguments)]


def on_the_cpu(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment in which a child imports this very package, and claims no accelerator."""
    paths = filter(None, [str(Path(__file__).parents[2]), environment.get("PYTHONPATH")])
    return {**environment, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(paths)}


class Child:
    """The parent's end. The child's is a `Channel`."""

    def __init__(
        self,
        words: list[str],
        environment: Mapping[str, str],
        overrides: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        """It computes on the CPU, unless the `overrides` of its environment say otherwise."""
        environment = {**on_the_cpu(environment), **(overrides or {})}
        # Unbuffered, since a line in a buffer would be hidden from the selector.
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process: Any = subprocess.Popen(words, env=environment, **pipes, **options)

    def send(self, message: Any) -> None:
        pipe = self.process.stdin.fileno()
        with contextlib.suppress(BrokenPipeError), open(pipe, "w", closefd=False) as file:
            print(json.dumps(message), file=file)

    def events(self, patience: Callable[[], float] | None = None) -> Iterator[Any]:
        """They end if it dies. Raises `TimeoutError` if it is silent for `patience()` seconds."""
        while True:
            if patience:
                self._wait(patience)
            if not (line := self.process.stdout.readline()).endswith(b"\n"):
                return
            yield json.loads(line)

    def kill(self) -> None:
        family = []
        with contextlib.suppress(psutil.Error):  # What it started may have a session of its own.
            if self.process.poll() is None:
                family = psutil.Process(self.process.pid).children(recursive=True)
        for process in (self.process, *family):
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck on a network disk.
            self.process.wait(5)

    def _wait(self, patience: Callable[[], float]) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            began = time.monotonic()
            while not selector.select(1):
                if time.monotonic() - began > patience():
                    raise TimeoutError


class Channel:
    """A child's end. The child exits, after `cleanup`, as soon as its parent has gone."""

    def __init__(self, cleanup: Callable[[], None] = lambda: None) -> None:
        self._events = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # What other code prints must not be taken for an event.
        self.stopping = threading.Event()  # Set at once by the message "stop".
        self.messages: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._listen, args=[cleanup], daemon=True).start()

    def emit(self, event: Any) -> None:
        print(json.dumps(event), file=self._events)

    def _listen(self, cleanup: Callable[[], None]) -> None:
        with contextlib.suppress(ValueError):  # The parent was killed in the middle of a line.
            for message in map(json.loads, sys.stdin):
                if message == "stop":
                    self.stopping.set()
                else:
                    self.messages.put(message)
        cleanup()
        os._exit(0)
