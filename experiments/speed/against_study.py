"""The parts of the benchmark on the model of the randomized-encodings study."""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import machine
from machine import Samples, together


def rates(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """Steady rates. The sides take turns, since a shared machine's speed drifts."""
    from workloads import LENGTHS, WORKLOADS, useful_flops

    on_cpu = about["backend"] == "cpu"
    counts = options.members or ([2] if on_cpu else [1, 8, 32])
    with contextlib.ExitStack() as stack:
        whole: list[Any] = [stack.enter_context(machine.start())]
        places = {"machine": (whole, whole)}  # Our processes, and theirs.
        if on_cpu:  # Their code has processes of its own, since ours changes the allocator.
            each: list[Any] = [stack.enter_context(p) for p in machine.workers(about)]
            lone = [stack.enter_context(machine.start(machine.first_core(about)))]
            places = {"one core": (each[:1], lone)} if machine.CAN_PIN else {}
            places["machine"] = each, whole

        def sample(workload: Any, place: str) -> Samples:
            ours, theirs = places[place]
            flops = sum(useful_flops(workload.recipe(), n) for n in LENGTHS) / len(LENGTHS)
            for count in counts:
                row = {"task": workload.task, "place": place, "members": count}
                before = together(ours, "ours.peak")
                row["ours"] = together(ours, "ours.rate", workload, count, about["workers"])
                row["peak"] = (before + together(ours, "ours.peak")) / 2
                row["share"] = row["ours"] * flops / row["peak"]
                if options.released:
                    row["released"] = together(theirs, "released.rate", options.released, workload)
                yield row

        if on_cpu:  # Each core compiles a share into the cache. Nothing is timed yet.
            jobs = [("ours.rate", w, n, about["workers"]) for w in WORKLOADS for n in counts]
            wait([machine.submit(p, *job) for p, job in zip(itertools.cycle(each), jobs)])
        for number in range(options.rounds + 1):
            rows = [row for work in WORKLOADS for place in places for row in sample(work, place)]
            yield from rows if number else ()


def starts(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """A sweep's first step once an earlier start has filled the compile cache, and its `status`."""
    from workloads import WORKLOADS

    def seconds(*words: Any) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    config = WORKLOADS[0].config() | {"train.steps": 200, "sweep.seed": list(range(4))}
    for number in range(options.rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            began = time.time()
            row = {"first_step": machine.alone("ours.first_step", config, Path(folder)) - began}
            row["status"] = seconds("-m", "pe_research", "status", "--workdir", folder)
            row["imports"] = seconds("-c", "import flax, optax, pandas")
        yield from [row] if number else ()
