"""A stand-in for `gcloud compute tpus`, whose hosts are folders and whose workers are local.

It takes only flags that Google's reference lists, and goes through the API's states. The folder
that FAKE_CLOUD names has `state.json`, with the resources, the calls so far, and:

    lives    For each resource in order of creation, its states: one for each listing.
    faults   By verb, what its first calls do. "fail" has no effect; "drop" takes effect but then
             fails; "preempt", or a signal's name, comes just before the call takes effect.
"""

import argparse
import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

HOSTS = {"v5litepod-8": 1, "v4-16": 2, "v5litepod-16": 4}
RUNTIMES = {"v4": "tpu-ubuntu2204-base", "v5litepod": "v2-alpha-tpuv5-lite"}
USUAL_LIFE = ["WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"]
DELETABLE = {"ACCEPTED", "WAITING_FOR_RESOURCES", "FAILED", "SUSPENDED"}


def parse(argv):
    parser = argparse.ArgumentParser(prog="gcloud")
    level = parser
    for word in ("compute", "tpus"):
        level = level.add_subparsers(required=True).add_parser(word)
    groups = level.add_subparsers(required=True)
    queued, vm = (
        groups.add_parser(name).add_subparsers(dest="verb", required=True)
        for name in ("queued-resources", "tpu-vm")
    )

    def verb(group, name, required, switches=(), positional="name", nargs=None):
        command = group.add_parser(name, allow_abbrev=False)
        if positional:
            command.add_argument(positional, nargs=nargs)
        for flag in ["project", "zone", *required]:
            command.add_argument(f"--{flag}", required=True)
        for flag in ["quiet", *switches]:
            command.add_argument(f"--{flag}", action="store_true")

    verb(queued, "create", ["node-id", "accelerator-type", "runtime-version"], ["spot", "reserved"])
    verb(queued, "list", ["format"], positional=None)
    verb(queued, "delete", [], ["force"])
    verb(vm, "ssh", ["worker", "command"])
    verb(vm, "scp", ["worker"], positional="paths", nargs="+")
    return parser.parse_args(argv)


def need(condition, error):
    if not condition:
        sys.exit(f"ERROR: (gcloud.compute.tpus) {error}")


@contextlib.contextmanager
def opened(cloud):
    with (cloud / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        state = json.loads((cloud / "state.json").read_text())
        try:
            yield state
        finally:
            # In two steps, since the launcher may kill this program at any moment.
            (cloud / "state.new").write_text(json.dumps(state))
            (cloud / "state.new").replace(cloud / "state.json")


def worker_processes(folder):
    """The ids of the processes on the hosts in this folder."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                yield int(process.name)


def power_off(folder):
    while pids := list(worker_processes(folder)):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


def preempt(cloud, state):
    for resource in state["resources"].values():
        if resource["spot"]:
            resource["states"] = ["SUSPENDING", "SUSPENDING", "SUSPENDED"]
            power_off(cloud / "hosts" / resource["node"])


def create(cloud, state, call):
    need(re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", call.name), "INVALID_ARGUMENT: name")
    need(call.name not in state["resources"], "ALREADY_EXISTS")
    need(call.accelerator_type in HOSTS, "INVALID_ARGUMENT: accelerator type")
    need(RUNTIMES[call.accelerator_type.split("-")[0]] == call.runtime_version, "bad runtime")
    need(not (call.spot and call.reserved), "At most one of --spot and --reserved")
    states = ["ACCEPTED", *(state["lives"].pop(0) if state["lives"] else USUAL_LIFE)]
    hosts = HOSTS[call.accelerator_type]
    resource = {"node": call.node_id, "hosts": hosts, "spot": call.spot, "states": states}
    state["resources"][call.name] = resource
    for host in range(hosts):
        (cloud / "hosts" / call.node_id / str(host)).mkdir(parents=True)


def list_resources(cloud, state, call):
    need(call.format == "json", "unknown format")
    listing = []
    for name, resource in state["resources"].items():
        resource["states"] = resource["states"][1:] or resource["states"]
        now, _, initiator = resource["states"][0].partition(" by ")
        details = {"state": now, "stateInitiator": initiator or "SERVICE"}
        if now == "FAILED":
            details["failedData"] = {"error": {"code": 8, "message": "There is no more capacity"}}
        path = f"projects/{call.project}/locations/{call.zone}/queuedResources/{name}"
        listing.append({"name": path, "state": details})
    print(json.dumps(listing))


def delete(cloud, state, call):
    need(call.quiet, "This prompt could not be answered")
    need(call.name in state["resources"], "NOT_FOUND")
    now = state["resources"][call.name]["states"][0].split()[0]
    need(now in DELETABLE or (now == "ACTIVE" and call.force), f"FAILED_PRECONDITION: {now}")
    power_off(cloud / "hosts" / state["resources"].pop(call.name)["node"])


def homes(cloud, state, node, worker):
    found = [resource for resource in state["resources"].values() if resource["node"] == node]
    need(found and found[0]["states"][0] == "ACTIVE", "NOT_FOUND, or the node is not READY")
    hosts = [str(host) for host in range(found[0]["hosts"])]
    need(worker in ["all", *hosts], "worker index is out of range")
    return [cloud / "hosts" / node / host for host in hosts if worker in ("all", host)]


def scp(cloud, state, call):
    *sources, target = call.paths
    node, colon, path = target.partition(":")
    need(colon and sources, "one side must be remote")
    targets = homes(cloud, state, node, call.worker)
    need(len(targets) == 1, "SSH Key is not present in the ssh-agent")
    for home in targets:
        for source in sources:
            shutil.copy(source, home / path)


def ssh(cloud, state, call):
    for home in homes(cloud, state, call.name, call.worker):
        environment = os.environ | {"HOME": str(home)}
        environment.pop("PYTHONPATH", None)
        status = subprocess.call(["bash", "-c", call.command], cwd=home, env=environment)
        need(status == 0, f"exit status {status}")


def main():
    call, cloud = parse(sys.argv[1:]), Path(os.environ["FAKE_CLOUD"])
    with opened(cloud) as state:
        state["calls"].append(sys.argv[3:])
        need((call.project, call.zone) == ("project", "zone"), "PERMISSION_DENIED")
        fault = (state["faults"].get(call.verb) or [""]).pop(0)
        need(fault != "fail", "UNAVAILABLE")
        if fault == "preempt":
            preempt(cloud, state)
        if fault.startswith("SIG"):
            os.kill(os.getppid(), getattr(signal, fault))
        verbs = {"create": create, "list": list_resources, "delete": delete, "scp": scp, "ssh": ssh}
        verbs[call.verb](cloud, state, call)
        need(fault != "drop", "Connection reset")


if __name__ == "__main__":
    main()
