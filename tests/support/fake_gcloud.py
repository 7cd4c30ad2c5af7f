"""A stand-in for `gcloud compute tpus`, whose hosts are folders and whose workers are local.

It takes only flags that Google's reference lists, and goes through the API's states. The folder
that FAKE_CLOUD names has `state.json`, with the resources, the calls so far, and:

    lives    For each resource in order of creation, its states: one for each listing.
    faults   By verb, what the launcher's first calls do. "fail" has no effect; "drop" takes effect
             but then fails. These come just before the call: "preempt"; a signal's name; "expire",
             which ends the login for 21 calls; "abandon", which ends it until the resource has
             gone; "wipe", which gives the hosts new disks; or a name in OUTAGES.
    denied   The verbs that the hosts' service account may not use.

A host runs its startup script with no program but those in the folder `bin`, so that it can never
reach the real gcloud.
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
READY = {"state": "READY", "health": "HEALTHY"}
# What a node is then described as, one for each look. The last stays.
OUTAGES = {
    "repair": [{"state": "REPAIRING", "health": "UNHEALTHY_MAINTENANCE"}] * 5 + [READY],
    "stuck": [{"state": "TERMINATED", "health": "UNHEALTHY_MAINTENANCE"}],
    "die": [{"state": "READY", "health": "TIMEOUT"}],
    "stop": [{"state": "STOPPED"}],
}


def parse(argv):
    is_alpha = argv[0] == "alpha"
    parser = argparse.ArgumentParser(prog="gcloud")
    parser.set_defaults(project="project", zone="zone")
    top = parser.add_subparsers(required=True)

    def group(level, name):
        return level.add_parser(name).add_subparsers(required=True)

    def verb(level, name, action, required="", optional="", switches="", words="name", nargs=None):
        command = level.add_parser(name, allow_abbrev=False)
        command.set_defaults(verb=name, action=action)
        for word in words.split():
            command.add_argument(word, nargs=nargs)
        for flag in (required + " project zone" * (level in (queued, vm))).split():
            command.add_argument(f"--{flag}", required=True)
        for flag in optional.split():
            command.add_argument(f"--{flag}")
        for flag in ["quiet", *switches.split()]:
            command.add_argument(f"--{flag}", action="store_true")

    tpus = group(group(top, "compute"), "tpus")
    queued, vm, storage = (
        group(tpus, "queued-resources"),
        group(tpus, "tpu-vm"),
        group(top, "storage"),
    )
    options = "metadata-from-file valid-until-duration valid-until-time"
    options += " provisioning-model max-run-duration reservation" * is_alpha
    routes = "internal-ip" + " tunnel-through-iap" * is_alpha
    verb(
        queued,
        "create",
        create,
        "node-id accelerator-type runtime-version",
        options,
        "spot reserved",
    )
    verb(queued, "list", list_resources, "format", words="")
    verb(
        queued,
        "describe",
        lambda _, state, call: need(call.name in state["resources"], "NOT_FOUND"),
    )
    verb(queued, "delete", delete, switches="force async")
    verb(vm, "describe", describe_node, "format")
    verb(vm, "ssh", ssh, "worker command", "ssh-flag", routes)
    verb(vm, "scp", scp, "worker", "scp-flag", routes, "paths", "+")
    verb(storage, "cp", store, words="source url")
    verb(storage, "cat", show, words="url")
    verb(group(top, "config"), "get", lambda _, state, call: print(state[call.name]))
    return parser.parse_args(argv[is_alpha:])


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
    need(re.fullmatch(r"\d+[smhd]", call.valid_until_duration or "1s"), "Failed to parse duration")
    need(not (call.valid_until_duration and call.valid_until_time), "Only one timing constraint")
    key, _, path = call.metadata_from_file.partition("=")
    need(key == "startup-script", "unknown metadata")
    resource |= {"startup": Path(path).read_text(), "conditions": [READY]}
    state["resources"][call.name] = resource


def environment_of(home):
    own = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "FAKE_HOST": "1"}
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | own


def boot(cloud, state):
    """Starts, with new disks, the hosts that should be running and are not."""
    for resource in state["resources"].values():
        folder = cloud / "hosts" / resource["node"]
        if resource["states"][0] == "ACTIVE" and resource.get("conditions") == [READY]:
            for host in range(0 if folder.exists() else resource["hosts"]):
                (home := folder / str(host)).joinpath("tmp").mkdir(parents=True)
                environment = environment_of(home) | {"PATH": str(cloud / "bin")}
                subprocess.run(["bash", "-c", resource["startup"]], cwd=home, env=environment)


def ours(state):
    return [resource for resource in state["resources"].values() if "startup" in resource]


def describe_node(cloud, state, call):
    need(call.format == "json(state,health)", "unknown format")
    (resource,) = (resource for resource in ours(state) if resource["node"] == call.name)
    print(json.dumps(resource["conditions"][0]))
    resource["conditions"] = resource["conditions"][1:] or resource["conditions"]


def store(cloud, state, call):
    need(call.source == "-" and call.url.startswith("gs://bucket/"), "No such bucket")
    state["objects"][call.url] = sys.stdin.read()


def show(cloud, state, call):
    need(call.url in state["objects"], "The following URLs matched no objects")
    print(state["objects"][call.url], end="")


def list_resources(cloud, state, call):
    need(call.format == "json", "unknown format")
    listing = []
    for name, resource in state["resources"].items():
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
    need(found[0]["conditions"] == [READY], "Connection timed out")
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
        status = subprocess.call(["bash", "-c", call.command], cwd=home, env=environment_of(home))
        need(status == 0, f"exit status {status}")


def suffer(cloud, state, fault):
    need(fault != "fail", "UNAVAILABLE")
    if fault == "preempt":
        preempt(cloud, state)
    if fault.startswith("SIG"):
        os.kill(os.getppid(), getattr(signal, fault))
    if fault in ("expire", "abandon"):
        state["expired"] = 21 if fault == "expire" else -1
    for resource in ours(state) if fault in ("wipe", *OUTAGES) else ():
        resource["conditions"] = OUTAGES.get(fault, [READY])
        power_off(cloud / "hosts" / resource["node"])


def main():
    call, cloud = parse(sys.argv[1:]), Path(os.environ["FAKE_CLOUD"])
    if "FAKE_HOST" in os.environ:
        os.chdir(cloud)  # Or deleting the host would kill this process before it has saved.
        with opened(cloud) as state:
            state["host_calls"].append(call.verb)
            need(call.verb not in state["denied"], "PERMISSION_DENIED")
            return call.action(cloud, state, call)
    with opened(cloud) as state:
        state["calls"].append([call.verb, *sys.argv[1:]])
        need((call.project, call.zone) == ("project", "zone"), "PERMISSION_DENIED")
        fault = (state["faults"].get(call.verb) or [""]).pop(0)
        suffer(cloud, state, fault)
        for resource in state["resources"].values() if call.verb == "list" else ():
            resource["states"] = resource["states"][1:] or resource["states"]
        boot(cloud, state)
        if state["expired"] and ours(state):
            state["expired"] -= 1
            need(False, "Reauthentication failed. cannot prompt during non-interactive execution.")
        call.action(cloud, state, call)
        need(fault != "drop", "Connection reset")


if __name__ == "__main__":
    main()
