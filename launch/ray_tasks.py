"""Runs a sweep on a Ray cluster, as a task for each unit."""

import argparse
import contextlib
import dataclasses
import io
import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import shipping
from shipping import UNAVAILABLE

from pe_research.errors import UsageError

_GIGABYTES_PER_CORE = 2
_GPU_POOL = 0.75  # What JAX takes of a GPU by default. Tasks that share one divide it.
# KubeRay names all the hosts of a slice in these, and a task would wait for the others.
_OF_THE_SLICE = ("TPU_PROCESS_ADDRESSES", "MEGASCALE_")
_ALONE = {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0", "TPU_HOST_BOUNDS": "1,1,1"}


@dataclasses.dataclass(frozen=True)
class Worker:
    """What each task does. Ray sends it by value, so it may use no other module of ours."""

    command: list[str]
    variables: dict[str, str]  # They override the node's own.
    dropped: tuple[str, ...] = ()  # The starts of the names of variables to remove.
    start_seconds: float | None = None  # How long JAX may take to start alone, on a TPU.
    retry_seconds: float = 60

    def run(self, archive: bytes, rank: int) -> int:
        for name in [name for name in os.environ if name.startswith(self.dropped)]:
            del os.environ[name]
        os.environ.update(self.variables)
        with tempfile.TemporaryDirectory(prefix="pe-research-") as folder:
            zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
            os.chdir(folder)
            sys.path.insert(0, folder)
            if self.start_seconds and not self._starts_alone():
                problem = "JAX did not start as a system of one host."
                print(f"{problem} Use --env to change the TPU_ variables.", file=sys.stderr)
                return 2
            from pe_research.cli import main

            status = main([*self.command, f"--rank={rank}"])
        if status == UNAVAILABLE:
            time.sleep(self.retry_seconds)  # Ray would try again at once.
        if status == UNAVAILABLE or status > 128:  # Or saved on a signal, as at a shutdown.
            raise InterruptedError(f"The worker exited with status {status}.")
        return status

    def _starts_alone(self) -> bool:
        """In another process, because a host that waits for its peers cannot be interrupted."""
        check = [sys.executable, "-c", "import jax, sys; sys.exit(jax.process_count() != 1)"]
        try:
            return subprocess.call(check, timeout=self.start_seconds) == 0
        except subprocess.TimeoutExpired:
            return False


def main(argv: Sequence[str]) -> int:
    options, sweep_arguments = _parser().parse_known_args(argv)
    if any(word.partition("=")[0] == "--workers" for word in sweep_arguments):
        raise UsageError("A Ray task is one worker. Remove --workers; --cpus sets a task's size.")
    shipment = shipping.prepare(sweep_arguments)
    task, worker = _task(options, shipment)
    shipping.say(shipment.summary(shipment.units))
    if options.dry_run:
        print(f"# Each line is a Ray task with {task}.\n# Its environment has {worker.variables}.")
        for rank in range(shipment.units):
            print(shlex.join(["pe-research", *worker.command, f"--rank={rank}"]))
        return 0
    ray = _connect(options.address)
    try:
        assignment = shipment.assign(None)
        status = _run_tasks(ray, task, worker, shipment.archive(), assignment.busy)
    finally:
        ray.shutdown()  # Ray then ends the tasks that are left.
    return status if status == 2 else max(status, shipment.conclude(assignment))


def _task(
    options: argparse.Namespace, shipment: shipping.Shipment
) -> tuple[dict[str, Any], Worker]:
    """What a task asks of Ray, and a worker that keeps to it, since Ray enforces nothing."""
    cores, gigabytes = options.cpus, options.memory_gb
    if not (options.gpus or options.tpus):
        cores = cores or 1
        gigabytes = gigabytes or _GIGABYTES_PER_CORE * cores
    task: dict[str, Any] = {"num_cpus": cores or 1, "max_retries": options.retries}
    variables = {"PE_RESEARCH_REVISION": shipment.revision, "JAX_PLATFORMS": "cpu"}
    more: dict[str, Any] = {}
    if cores:
        variables["PE_RESEARCH_CORES"] = str(cores)
    if gigabytes:
        task["memory"] = round(gigabytes * 1e9)
        variables["PE_RESEARCH_MEMORY"] = str(task["memory"])
    if options.gpus:
        task["num_gpus"] = options.gpus
        variables["JAX_PLATFORMS"] = "cuda,cpu"  # A worker exits with 2 unless it gets the first.
    if options.gpus and options.gpus < 1:
        variables["XLA_CLIENT_MEM_FRACTION"] = f"{_GPU_POOL * options.gpus:g}"
        more = {"dropped": ("XLA_PYTHON_CLIENT_MEM_FRACTION",)}  # JAX refuses both names at once.
    if options.tpus:
        task["resources"] = {"TPU": options.tpus}
        variables |= {"JAX_PLATFORMS": "tpu,cpu", **shipping.tpu_isolation(options.tpus), **_ALONE}
        variables["TPU_CHIPS_PER_HOST_BOUNDS"] = shipping.TPU_CHIP_BOUNDS[options.tpus]
        del variables["TPU_VISIBLE_CHIPS"]  # Ray chooses them.
        more = {"dropped": _OF_THE_SLICE, "start_seconds": 300}
    return task, Worker([*shipment.command, "--workers=1"], variables | dict(options.env), **more)


def _connect(address: str) -> ModuleType:
    try:
        if address != "auto":  # Ray would keep trying for minutes, deaf to signals.
            head = urlsplit(f"//{address}")
            if not (head.hostname and head.port):
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((head.hostname, head.port), timeout=10).close()
        import ray

        ray.init(address=address)
    except ImportError:
        raise UsageError("Ray is not installed. Run `pip install -e '.[ray]'`.") from None
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot reach Ray at {address} ({error}). Run `ray start`, or fix --address."
        ) from None
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return ray


def _run_tasks(
    ray: ModuleType, task: dict[str, Any], worker: Worker, archive: bytes, ranks: list[int]
) -> int:
    # A process for each unit, since JAX keeps its devices until it exits.
    remote = ray.remote(**task, max_calls=1, retry_exceptions=[InterruptedError])(Worker.run)
    shared = ray.put(archive)
    pending, worst = [remote.remote(worker, shared, rank) for rank in ranks], 0
    while pending and worst != 2:  # A mistake would be the same in every task.
        (finished,), pending = ray.wait(pending)
        try:
            worst = max(worst, ray.get(finished))
        except ray.exceptions.RayError as error:
            shipping.say(f"A task was given up: {error}")
            worst = max(worst, 1)
        shipping.say(f"Tasks ended: {len(ranks) - len(pending):,} of {len(ranks):,}.")
    return worst


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.01 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number from 0.01 up, not {text!r}")


def _gpus(text: str) -> float:
    if (amount := _amount(text)) > 1 and not amount.is_integer():
        raise argparse.ArgumentTypeError(f"give a share of one GPU or a whole number, not {text!r}")
    return amount


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE")
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = shipping.launcher_parser(__doc__)
    add = parser.add_argument
    add("--address", default="auto", help="the cluster's head (default: this machine's cluster)")
    add(
        "--cpus",
        type=shipping.count,
        metavar="N",
        help="cores a task (default: 1, or no limit beside GPUs or TPUs)",
    )
    add(
        "--memory-gb",
        type=_amount,
        metavar="GB",
        help="host memory a task (default: 2 a core, or no limit beside GPUs or TPUs)",
    )
    devices = parser.add_mutually_exclusive_group()
    devices.add_argument(
        "--gpus", type=_gpus, metavar="N", help="GPUs a task; with 0.25, four tasks share one"
    )
    devices.add_argument(
        "--tpus", type=int, choices=shipping.TPU_CHIP_BOUNDS, help="TPU chips a task"
    )
    add(
        "--env",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for each task, but never a secret; may be repeated",
    )
    add(
        "--retries",
        type=shipping.count,
        default=20,
        metavar="N",
        help="how often a unit may lose its process, its node or its bucket (default: 20)",
    )
    return parser


if __name__ == "__main__":
    sys.exit(shipping.exit_status(main, sys.argv[1:]))
