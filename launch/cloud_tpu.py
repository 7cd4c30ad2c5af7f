"""Runs a sweep on a Cloud TPU slice, which it creates, replaces when it is lost, and deletes."""

import argparse
import dataclasses
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import shipping
import tpu_hosts
from queued_resource import Deleted, Failed, QueuedResource, Signalled, Zone, noting_signals, pause
from shipping import say
from tpu_hosts import Host, Lost

from pe_research.cli.arguments import parse
from pe_research.errors import UsageError

# By family: the runtime, and how many of the number in a type's name make a chip.
_FAMILIES = {
    "v2": ("tpu-ubuntu2204-base", 2),
    "v3": ("tpu-ubuntu2204-base", 2),
    "v4": ("tpu-ubuntu2204-base", 2),
    "v5p": ("v2-alpha-tpuv5", 2),
    "v5litepod": ("v2-alpha-tpuv5-lite", 1),
    "v6e": ("v2-alpha-tpuv6e", 1),
}
_RESERVED_FLAGS = ["--accelerator-type", "--runtime-version", "--spot", "--project", "--zone"]
_RESERVED_FLAGS += ["--node-id", "--node-count", "--node-prefix", "--async", "--metadata-from-file"]
_ALPHA_FLAGS = {
    "--provisioning-model",
    "--max-run-duration",
    "--reservation",
    "--tunnel-through-iap",
}
_BACKSTOP = shipping.LAUNCH / "tpu_backstop.sh"
_ARCHIVE = "snapshot.zip"
_FAILURES = 3  # How many slices in a row may fail to come up, or stop answering.
_QUEUE_SECONDS = 24 * 3600  # Then a request expires, in case its launcher has gone.
_ABANDONED_SECONDS = 3600


@dataclasses.dataclass(frozen=True)
class Slice:
    type: str
    hosts: int
    chips: int  # On each host.
    runtime: str


def parse_slice(name: str) -> Slice:
    family, _, size = name.replace("v5e-", "v5litepod-").partition("-")
    if family in _FAMILIES and size.isdecimal():
        runtime, cores = _FAMILIES[family]
        chips = int(size) / cores
        if cores == 1 and chips in shipping.TPU_CHIP_BOUNDS:
            return Slice(f"{family}-{size}", 1, int(chips), runtime)
        if chips and chips % 4 == 0:
            return Slice(f"{family}-{size}", int(chips) // 4, 4, runtime)
    raise UsageError(
        f"Unknown accelerator type {name!r}. Give one such as v4-32, v5e-16, v5p-8 or v6e-256, of "
        f"the families {', '.join(_FAMILIES)}."
    )


def main(argv: Sequence[str]) -> int:
    options, sweep_arguments = _parser().parse_known_args(argv)
    shape = parse_slice(options.accelerator_type)
    _check(options, sweep_arguments)
    shipment = shipping.prepare(sweep_arguments)
    if shipment.outside and not options.setup:
        raise UsageError(
            f"The hosts have only the snapshot, which lacks {', '.join(shipment.outside)}. Give a "
            "--setup script that copies the data there from a bucket: see docs/howto/launch.md."
        )
    launch = Launch(options, shape, shipment)
    own = launch.exports()
    setup = own.encode() + (options.setup.read_bytes() if options.setup else b"")
    shipment.files[f"{shipping.EXTRAS}/setup.sh"] = setup
    say(shipment.summary(shape.hosts))
    if options.dry_run:
        print(launch.described())
        print(f"# setup.sh:\n{own}", end="")
        print(f". {shlex.quote(str(options.setup))}\n" if options.setup else "", end="")
        return 0

    launch.zone.check_login()
    assignment = shipment.assign(shape.hosts)
    with tempfile.TemporaryDirectory() as folder, noting_signals():
        try:
            status = launch.run(Path(folder)) if assignment.busy else 0
        except Deleted as error:
            say(str(error))
            status = 0  # The workers may have finished, and the workdir will tell.
        except Failed as error:
            say(f"launch: {error}")
            return 1
        except Signalled as stop:
            say("Stopped. The same launch goes on from the last checkpoints.")
            return 128 + stop.args[0]
    if status == 2:
        return status
    if (verdict := shipment.conclude(assignment)) == 0:
        list(launch.shared.each(launch.shared.delete, launch.shared.sizes()))
    return max(status, verdict)


@dataclasses.dataclass
class Launch:
    """One slice after another, until the workers have ended."""

    options: argparse.Namespace
    shape: Slice
    shipment: shipping.Shipment

    def __post_init__(self) -> None:
        self.zone = Zone(self.options.project, self.options.zone, self.options.track)
        self.shared = self.shipment.store.folder / "tpu"

    def exports(self) -> str:
        """The start of the script that a host sources, with its own `rank` set."""
        variables = {"PE_RESEARCH_REVISION": self.shipment.revision, "JAX_PLATFORMS": "tpu,cpu"}
        variables |= shipping.tpu_isolation(self.shape.chips)
        # JAX reaches its cache through gcsfs, whose newer client needs gRPC too.
        variables["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
        lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        # A folder for each rank, since hosts compile alike and a name takes one write a second.
        cache = shlex.quote(str(self.shared / "compiled"))
        lines.append(f"JAX_COMPILATION_CACHE_DIR=${{JAX_COMPILATION_CACHE_DIR:-{cache}/$rank}}")
        return "".join(f"export {line}\n" for line in lines)

    def described(self) -> str:
        resource, hosts = self._resource(), self._hosts([_ARCHIVE, tpu_hosts.SCRIPT.name])
        commands = [resource.create(self._flags(Path(_BACKSTOP.name))), self.zone.listing]
        commands += [resource.scp(host.rank, host.files) for host in hosts]
        commands += [*(host.command(resource) for host in hosts), resource.delete]
        scripts = {_BACKSTOP.name: self._backstop(resource)}
        scripts[tpu_hosts.SCRIPT.name] = tpu_hosts.SCRIPT.read_text()
        listed = (f"\n# {name}:\n{text}" for name, text in scripts.items())
        return "\n".join([*map(shlex.join, commands), *listed])

    def run(self, scratch: Path) -> int:
        """Returns the workers' exit status."""
        # The script goes last, so a host that has it has the archive too.
        payload = {_ARCHIVE: self.shipment.archive()}
        payload[tpu_hosts.SCRIPT.name] = tpu_hosts.SCRIPT.read_bytes()
        for name, contents in payload.items():
            (scratch / name).write_bytes(contents)
        backstop, failures, has_answered = scratch / _BACKSTOP.name, 0, False
        while True:
            resource, began = self._resource(), time.monotonic()
            hosts = self._hosts([str(scratch / name) for name in payload])
            backstop.write_text(self._backstop(resource))
            try:
                with resource.created(self._flags(backstop)):
                    _wait_until_active(resource)
                    return tpu_hosts.supervise(resource, hosts, has_answered)
            except Lost as loss:
                has_answered = has_answered or any(host.has_answered for host in hosts)
                # A request that has merely expired in the queue is no sign of a fault.
                is_fault = loss.is_fault and time.monotonic() - began < _QUEUE_SECONDS
                if (failures := failures + 1 if is_fault else 0) == _FAILURES:
                    raise Failed(f"{failures} slices in a row have failed. {loss}") from None
                say(f"{loss} A new slice will take over.")

    def _resource(self) -> QueuedResource:
        options = self.options
        return QueuedResource(options.name, self.zone, options.ssh_flag, options.poll)

    def _hosts(self, files: list[str]) -> list[Host]:
        # The same Python as here gets the same pins from requirements.txt.
        job = ["{}.{}".format(*sys.version_info), *self.shipment.command]
        return [Host(rank, job, files) for rank in range(self.shape.hosts)]

    def _flags(self, backstop: Path) -> list[str]:
        options = self.options
        flags = [f"--accelerator-type={self.shape.type}"]
        flags += [f"--runtime-version={options.runtime_version or self.shape.runtime}"]
        flags += [f"--metadata-from-file=startup-script={backstop}"]
        if not any(flag.startswith("--valid-") for flag in options.create_flag):
            flags += [f"--valid-until-duration={_QUEUE_SECONDS}s"]
        return flags + ["--spot"] * options.spot + options.create_flag

    def _backstop(self, resource: QueuedResource) -> str:
        settings = [
            f"patience={_ABANDONED_SECONDS} period={_ABANDONED_SECONDS / 12:g}",
            f"sign={shlex.quote(str(self.shared / resource.name))}",
            f"describe=({shlex.join(resource.describe)})",
            f"delete=({shlex.join(resource.delete)} --async)",
        ]
        first, rest = _BACKSTOP.read_text().split("\n", 1)
        return "\n".join([first, *settings, rest])


def _wait_until_active(resource: QueuedResource) -> None:
    shown = None
    while (state := resource.state()) not in ("ACTIVE", "FAILED", "SUSPENDING", "SUSPENDED"):
        if state != shown:
            say(f"{resource.name} is {state}.")
        shown = state
        pause(resource.poll)
    if state != "ACTIVE":
        raise Lost(f"{resource.name} did not come up: {resource.details}.")
    say(f"{resource.name} is {state}.")


def _check(options: argparse.Namespace, sweep_arguments: list[str]) -> None:
    sweep = parse(["sweep", *sweep_arguments])
    if not sweep.workdir.startswith("gs://"):
        raise UsageError("The hosts' disks are deleted with them. Give a gs:// path as --workdir.")
    if sweep.workers is not None:
        raise UsageError("One worker uses all the chips of a host. Remove --workers.")
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", options.name):
        raise UsageError("--name takes up to 40 of a-z, 0-9 and -, and starts with a letter.")
    if not 0 < options.poll <= 600:  # Or the hosts could take the launcher for gone.
        raise UsageError(f"--poll takes seconds, above 0 and up to 600, not {options.poll}.")
    if options.setup and not options.setup.is_file():
        raise UsageError(f"There is no setup script {options.setup}. Check the path.")
    shipping.check_passed_on(options.create_flag, _RESERVED_FLAGS)
    shipping.check_passed_on(options.ssh_flag, ["--worker", "--command", "--project", "--zone"])
    if any(re.match("--metadata=.*startup-script", flag) for flag in options.create_flag):
        raise UsageError("The launcher sets the startup script itself. Put yours in --setup.")
    passed = {flag.partition("=")[0] for flag in options.create_flag + options.ssh_flag}
    if options.track == "ga" and (alpha := passed & _ALPHA_FLAGS):
        raise UsageError(f"Only `gcloud alpha` has {min(alpha)}. Add --track=alpha.")
    if not options.dry_run:
        shipping.require_program("gcloud", "Install the Google Cloud CLI.")


def _parser() -> argparse.ArgumentParser:
    parser = shipping.launcher_parser(__doc__)
    add = parser.add_argument
    add("--project", required=True)
    add("--zone", required=True)
    add("--accelerator-type", required=True, metavar="TYPE", help="such as v4-32 or v5e-16")
    add("--spot", action="store_true", help="ask for Spot VMs, which are cheaper and preemptible")
    add("--runtime-version", metavar="IMAGE", help="default: the one for the type's family")
    add("--name", default="pe-research", help="the start of the resource's name")
    add("--setup", type=Path, metavar="FILE", help="a bash script that each worker sources first")
    add(
        "--create-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="a flag for creating the resource, as in --create-flag=--reserved; may be repeated",
    )
    add(
        "--ssh-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="a flag for gcloud's ssh and scp, as in --ssh-flag=--internal-ip; may be repeated",
    )
    add(
        "--track",
        choices=["ga", "alpha"],
        default="ga",
        help="of gcloud (default: ga)",
    )
    add("--poll", type=float, default=30, metavar="SECONDS", help="between looks (default: 30)")
    return parser


if __name__ == "__main__":
    sys.exit(shipping.exit_status(main, sys.argv[1:]))
