"""Times our trainer, beside the study's released code if given. See docs/reference/speed.md."""

import argparse
import contextlib
import importlib
import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor, wait
from pathlib import Path
from typing import Any
from unittest import mock

import machine
from tables import markdown

PARTS = ("rates", "start", "restart", "overhead")
SEEDS, STEPS = 4, 200  # Of the cold start.
Samples = Iterator[dict[str, Any]]


def call(name: str, *arguments: Any) -> Any:
    """Imports only in the process that measures, so that a start pays for its own imports."""
    module, function = name.split(".")
    return getattr(importlib.import_module(module), function)(*arguments)


def together(processes: list[Executor], name: str, *arguments: Any) -> float:
    futures = [process.submit(call, name, *arguments) for process in processes]
    return sum(future.result() for future in futures)


def rates(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """Steady rates. The sides take turns, since a shared machine's speed drifts."""
    from workloads import LENGTHS, WORKLOADS, useful_flops

    on_cpu = about["backend"] == "cpu"
    counts = options.members or ([2] if on_cpu else [1, 8, 32])
    with contextlib.ExitStack() as stack:
        whole: list[Executor] = [stack.enter_context(machine.start())]
        places = {"machine": (whole, whole)}  # Our processes, and theirs.
        if on_cpu:
            each: list[Executor] = [stack.enter_context(p) for p in machine.workers(about)]
            places = {"one core": (each[:1], each[:1])} if machine.CAN_PIN else {}
            places["machine"] = each, whole

        def sample(workload: Any, place: str) -> Samples:
            ours, theirs = places[place]
            flops = sum(useful_flops(workload.recipe(), n) for n in LENGTHS) / len(LENGTHS)
            for count in counts:
                row = {"task": workload.task, "place": place, "members": count}
                before = together(ours, "machine.peak")
                row["ours"] = together(ours, "ours.rate", workload, count, about["workers"])
                row["peak"] = (before + together(ours, "machine.peak")) / 2
                row["share"] = row["ours"] * flops / row["peak"]
                if options.released:
                    row["released"] = together(theirs, "released.rate", options.released, workload)
                yield row

        if on_cpu:  # Each core compiles a share into the cache. Nothing is timed yet.
            jobs = [("ours.rate", w, n, about["workers"]) for w in WORKLOADS for n in counts]
            jobs += [("released.rate", options.released, w) for w in WORKLOADS if options.released]
            wait([p.submit(call, *job) for p, job in zip(itertools.cycle(each), jobs)])
        for number in range(options.rounds + 1):
            print(f"Round {number} of {options.rounds}." if number else "Warming up.", flush=True)
            rows = [row for work in WORKLOADS for place in places for row in sample(work, place)]
            yield from rows if number else ()


def _short_sweep() -> tuple[Any, dict[str, Any]]:
    from workloads import WORKLOADS

    config = WORKLOADS[0].config() | {"train.steps": STEPS, "sweep.seed": list(range(SEEDS))}
    config |= {"eval.lengths": list(range(1, 101)), "eval.splits": ["test"], "eval.dropout": True}
    return WORKLOADS[0], config


def _seconds(name: str, *arguments: Any) -> float:
    """From the start of a new process to its end, or to the time that the call returns."""
    began = time.time()
    return (machine.alone(call, name, *arguments) or time.time()) - began


def start(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """To finished curves, with nothing in the compile cache."""
    workload, config = _short_sweep()
    with tempfile.TemporaryDirectory() as folder, cached_in(Path(folder, "cache")):
        cold = {"task": workload.task, "ours": _seconds("ours.sweep", config, Path(folder, "out"))}
    if options.released:
        with mock.patch.dict(os.environ, JAX_ENABLE_COMPILATION_CACHE="false"):  # As released.
            one = _seconds("released.train_and_test", options.released, workload, STEPS)
        cold |= {"released_one_seed": one, "released": SEEDS * one}
    yield cold


def restart(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """To the first step in a new workdir, once an earlier start has filled the compile cache."""
    _, config = _short_sweep()
    with tempfile.TemporaryDirectory() as folder, cached_in(Path(folder, "cache")):
        workdirs = [Path(folder, str(number)) for number in range(1 + options.rounds)]
        _, *later = [_seconds("ours.first_step", config, workdir) for workdir in workdirs]
    yield from ({"second": seconds} for seconds in later)


def overhead(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """One run of the quickest workload, just past its first checkpoint."""
    from workloads import WORKLOADS

    if about["backend"] == "cpu":
        config = WORKLOADS[0].config() | {"train.steps": 1001}
        with tempfile.TemporaryDirectory() as folder:
            yield {"overhead": machine.alone(call, "ours.overhead", config, Path(folder))}


def cached_in(folder: Path) -> Any:
    return mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=str(folder))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", type=Path, help="a checkout of the study's code")
    parser.add_argument("--out", type=Path, default=Path("out/speed"), help="a folder for results")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--members", type=int, nargs="+", help="population sizes to time")
    options = parser.parse_args()
    if min([options.rounds, *(options.members or [])]) < 1:
        parser.error("--rounds and --members must be 1 or more.")
    if options.released:
        if not (options.released / "experiments/example.py").exists():
            parser.error(f"{options.released} is no checkout of randomized_positional_encodings.")
        try:
            machine.alone(call, "released.require", options.released)
        except ImportError as error:
            parser.error(f"{error}. Install what the checkout's requirements.txt lists.")
    return options


def main() -> None:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    about, file = machine.alone(machine.describe), options.out / "speed.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    if results.get("machine", about) != about:
        raise SystemExit(f"{file} is from another machine. Choose another --out.")
    results["machine"] = about
    with cached_in(options.out.absolute() / "cache"):
        for part in (rates, start, restart, overhead):
            if part.__name__ in options.only:
                results[part.__name__] = list(part(options, about))
                file.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(results))


if __name__ == "__main__":
    main()
