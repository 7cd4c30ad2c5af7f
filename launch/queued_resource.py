"""A Cloud TPU queued resource, through `gcloud`: created on entry, and deleted on any exit."""

import contextlib
import dataclasses
import json
import math
import os
import secrets
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from shipping import say

from pe_research.errors import UsageError

GONE = "gone"
_UNDELETABLE = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")  # Each ends by itself.
_REMINDER_SECONDS = 600
_received: list[int] = []


class Failed(Exception):
    """The launch cannot go on."""


class Deleted(Failed):
    """The resource was deleted, and not by this launcher."""


class Signalled(Exception):
    """Its argument is the signal's number."""


@contextlib.contextmanager
def noting_signals() -> Iterator[None]:
    """A signal then raises `Signalled` at the next wait, and never in a creation or a deletion."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, _: _received.append(number)) for n in numbers}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in before.items():
            signal.signal(number, handler)


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while not _received and time.monotonic() < end:
        time.sleep(min(seconds, 0.1))
    if _received:
        raise Signalled(_received[0])


def run(
    command: list[str], seconds: float = 300, *, to_the_end: bool = False
) -> subprocess.CompletedProcess[bytes]:
    """Kills the command when its time is up or, unless `to_the_end`, when a signal has come."""
    end = time.monotonic() + seconds
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # In a session of its own, out of reach of the terminal's Ctrl-C.
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        while time.monotonic() < end and (to_the_end or not _received):
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, errors = process.communicate(timeout=0.1)
                return subprocess.CompletedProcess(command, process.returncode, output, errors)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if not to_the_end:
        pause(0)
    return subprocess.CompletedProcess(command, 1, b"", b"gcloud did not answer in time.")


def complaint(result: subprocess.CompletedProcess[bytes]) -> str:
    return result.stderr.decode(errors="replace").strip()


@dataclasses.dataclass(frozen=True)
class Zone:
    """Where resources are made, and through which of gcloud's release tracks."""

    project: str
    name: str
    track: str

    def gcloud(self, *words: str) -> list[str]:
        track = [] if self.track == "ga" else [self.track]
        place = [f"--project={self.project}", f"--zone={self.name}"]
        return ["gcloud", *track, "compute", "tpus", *words, *place, "--quiet"]

    @property
    def listing(self) -> list[str]:
        return self.gcloud("queued-resources", "list", "--format=json")

    def check_login(self) -> None:
        # What cannot be listed could not be cleaned up.
        if (result := run(self.listing)).returncode:
            raise UsageError(f"Check --project, --zone and your login: {complaint(result)}")
        account = run(["gcloud", "config", "get", "account"]).stdout.decode().strip()
        if not account.endswith(".gserviceaccount.com"):
            say(
                f"Warning: gcloud is logged in as {account or 'a user'}, and a user's login may "
                "expire within hours. The launcher then waits for `gcloud auth login`. For a long "
                "sweep, launch from a VM with a service account."
            )


@dataclasses.dataclass
class QueuedResource:
    prefix: str
    zone: Zone
    ssh_flags: list[str]
    poll: float

    def __post_init__(self) -> None:
        # Nobody else has this name, so it is safe to delete even if creating it seemed to fail.
        self.name = f"{self.prefix}-{secrets.token_hex(5)}"
        self.details: dict[str, Any] = {}  # The last state seen, with Google's reasons for it.
        self.describe = self.zone.gcloud("queued-resources", "describe", self.name)
        self.delete = self.zone.gcloud("queued-resources", "delete", self.name, "--force")
        self._reminded = -math.inf

    def create(self, flags: list[str]) -> list[str]:
        words = ["queued-resources", "create", self.name, f"--node-id={self.name}"]
        return self.zone.gcloud(*words, *flags)

    def ssh(self, host: int, script: str) -> list[str]:
        flags = [flag for flag in self.ssh_flags if not flag.startswith("--scp-flag")]
        words = ["tpu-vm", "ssh", self.name, f"--worker={host}", f"--command={script}"]
        return self.zone.gcloud(*words, *flags)

    def scp(self, host: int, paths: list[str]) -> list[str]:
        """To one host: for several at once, gcloud insists on an ssh-agent that holds its key."""
        flags = [flag for flag in self.ssh_flags if not flag.startswith("--ssh-flag")]
        words = ["tpu-vm", "scp", *paths, f"{self.name}:", f"--worker={host}"]
        return self.zone.gcloud(*words, *flags)

    def state(self) -> str:
        """Waits for as long as gcloud fails, because the resource may be billed meanwhile."""
        while (result := run(self.zone.listing)).returncode:
            self._remind(f"gcloud cannot list queued resources: {complaint(result)}")
            pause(self.poll)
        self._reminded = -math.inf
        state = self._state_in(result.stdout)
        by_user = state.startswith("SUSPEND") and self.details.get("stateInitiator") == "USER"
        if by_user or state in (GONE, "DELETING"):
            raise Deleted(
                f"Someone deleted {self.name}, or its hosts did when the launcher stayed away. It "
                "is not replaced."
            )
        return state

    def condition(self) -> set[str]:
        """The state and health of the node, for a queued resource stays ACTIVE during a repair.

        Empty if gcloud fails.
        """
        words = ["tpu-vm", "describe", self.name, "--format=json(state,health)"]
        result = run(self.zone.gcloud(*words))
        return set() if result.returncode else set(json.loads(result.stdout).values())

    @contextlib.contextmanager
    def created(self, flags: list[str]) -> Iterator[None]:
        say(f"Creating {self.name}. Should this launcher be killed, run:\n  {self._by_hand()}")
        try:
            if (result := run(self.create(flags), 1800, to_the_end=True)).returncode:
                raise Failed(f"Cannot create {self.name}: {complaint(result)}")
            yield
        finally:
            try:
                self._delete()
            except Exception as error:
                raise Failed(
                    f"{error}\n{'!' * 80}\n{self.name} WAS NOT DELETED, AND MAY STILL COST MONEY. "
                    f"Run:\n  {self._by_hand()}\n{'!' * 80}"
                ) from None

    def _delete(self) -> None:
        """Tries until it is gone. Only a Ctrl-C that comes after a failure ends the tries."""
        say(f"Deleting {self.name}. This can take minutes, and Ctrl-C does not stop it.")
        self._reminded, earlier = -math.inf, None
        while (result := run(self.delete, 1800, to_the_end=True)).returncode:
            listing = run(self.zone.listing, to_the_end=True)
            state = None if listing.returncode else self._state_in(listing.stdout)
            if state == GONE:
                return
            if state not in _UNDELETABLE:
                earlier = len(_received) if earlier is None else earlier
                problem = f"Cannot delete {self.name}: {complaint(result)}"
                self._remind(f"{problem}\nCtrl-C now leaves it as it is.")
            end = time.monotonic() + self.poll
            while time.monotonic() < end:
                if earlier is not None and signal.SIGINT in _received[earlier:]:
                    raise Failed(complaint(result))
                time.sleep(min(self.poll, 0.1))

    def _state_in(self, listing: bytes) -> str:
        """Unlike `describe`, a listing tells a missing resource from a failed call."""
        listed = {r["name"].rpartition("/")[2]: r for r in json.loads(listing)}
        self.details = listed.get(self.name, {"state": {"state": GONE}})["state"]
        return self.details["state"]

    def _remind(self, problem: str) -> None:
        if time.monotonic() - self._reminded > _REMINDER_SECONDS:
            self._reminded = time.monotonic()
            say(
                f"{problem}\n{self.name} may be costing money, so the launcher keeps trying. If "
                "your login has expired, run `gcloud auth login --update-adc` in another "
                "terminal."
            )

    def _by_hand(self) -> str:
        return shlex.join(self.delete)
