"""The hosts of a TPU slice: visiting their workers, and telling a repair from a loss."""

import dataclasses
import re
import shlex
import time
from concurrent.futures import ThreadPoolExecutor

import shipping
from queued_resource import Failed, QueuedResource, complaint, pause, run
from shipping import say

SCRIPT = shipping.LAUNCH / "tpu_host.sh"
PATIENCE = 20  # How many visits in a row a host may miss, unless it is under repair.
_REPAIR_SECONDS = 6 * 3600  # Google says that maintenance can take a few hours.
_UNDER_REPAIR = {"REPAIRING", "RESTARTING", "REIMAGING", "STARTING", "UNHEALTHY_MAINTENANCE"}
_REPLY = re.compile(rb"^pe-research status=(\d*)\n", re.MULTILINE)
_BARE = "pe-research has no files here"


class Lost(Exception):
    """The slice is of no more use, and another may take its place."""

    def __init__(self, reason: str, is_fault: bool = True) -> None:
        super().__init__(reason)
        self.is_fault = is_fault  # Faults may repeat for ever, so they are counted.


@dataclasses.dataclass
class Host:
    """A worker as the launcher sees it. It runs detached, so no connection has to last."""

    rank: int
    job: list[str]  # The arguments of tpu_host.sh, after the offset and the rank.
    files: list[str]
    has_files: bool = False
    has_answered: bool = False
    offset: int = 0  # How much of its log has been shown.
    misses: int = 0
    status: int | None = None

    def command(self, resource: QueuedResource) -> list[str]:
        visit = shlex.join(["bash", SCRIPT.name, str(self.offset), str(self.rank), *self.job])
        script = f"if test -e {SCRIPT.name}; then {visit}; else echo {_BARE}; fi"
        return resource.ssh(self.rank, script)

    def visit(self, resource: QueuedResource) -> None:
        if not self.has_files:
            result = run(resource.scp(self.rank, self.files), 1800)
            self.has_files = not result.returncode
        if self.has_files:
            result = run(self.command(resource))
        reply = _REPLY.search(result.stdout)
        if result.returncode or not reply:
            self.misses += 1
            if _BARE.encode() not in result.stdout:
                say(f"Host {self.rank} did not answer: {complaint(result)}")
            elif self.status is None:
                say(f"Host {self.rank} has a new disk, and gets the files again.")
                self.has_files, self.offset = False, 0
            return
        self.has_answered, self.misses = True, 0
        self.status = int(reply[1]) if reply[1] else None
        log = result.stdout[reply.end() :]
        if self.status is None:
            log = log[: log.rfind(b"\n") + 1]  # The last line may not be whole yet.
        self.offset += len(log)
        for line in log.decode(errors="replace").splitlines():
            say(f"[{self.rank}] {line}")


def supervise(resource: QueuedResource, hosts: list[Host], has_answered: bool) -> int:
    """Returns the workers' exit status. `has_answered` is whether an earlier slice ever did."""
    hosts[0].visit(resource)  # Alone, because gcloud's first connection makes its ssh key.
    repair_began = None
    while True:
        # Those that have ended too: a host without visits may delete the slice.
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda host: host.visit(resource), hosts))
        statuses = [host.status for host in hosts]
        if set(statuses) == {0}:
            return 0
        # Before any failure is believed: a preemption or a repair breaks workers and visits alike.
        if (state := resource.state()) != "ACTIVE":
            raise Lost(f"{resource.name} is {state}: preempted.", is_fault=False)
        silent = [host for host in hosts if host.misses and host.status is None]
        condition = resource.condition() if silent or any(statuses) else set()
        described = f"{resource.name} is {' and '.join(sorted(condition)) or state}"
        if condition & _UNDER_REPAIR:
            if repair_began is None:
                repair_began = time.monotonic()
                say(f"{described}. The launcher waits for the repair.")
            if any(statuses) or time.monotonic() - repair_began > _REPAIR_SECONDS:
                raise Lost(f"{described}, and its workers have not come back.")
            for host in silent:
                host.misses = 0
        elif condition or not silent:
            repair_began = None
        if lost := [host.rank for host in silent if host.misses >= PATIENCE]:
            is_down = condition and "READY" not in condition
            if is_down or has_answered or any(host.has_answered for host in hosts):
                raise Lost(f"{described}, but host {lost[0]} missed {PATIENCE} visits in a row.")
            raise Failed(
                "No host has ever answered. Check that the firewall lets ssh in. If the hosts have "
                "no external address, see --ssh-flag."
            )
        if 2 in statuses or None not in statuses:
            failed = [f"host {host.rank} with {host.status}" for host in hosts if host.status]
            say(f"Workers exited: {', '.join(failed)}. Their logs are above.")
            return 2 if 2 in statuses else 1
        pause(resource.poll)
