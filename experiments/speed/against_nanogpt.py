"""The parts of the benchmark that nanoGPT takes part in. The sides take turns in each round."""

import argparse
import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import language
import machine
from machine import Samples, call, together

MODES = {"eager": False, "compiled": True}
SEEDS = 8


@contextlib.contextmanager
def intel_kernels(folder: Path) -> Iterator[None]:
    """PyTorch's MKL multiplies half as fast on AMD's CPUs, unless it takes them for Intel's."""
    library, source = folder / "intel.so", b"int mkl_serv_intel_cpu_true(void) { return 1; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source, check=True)
    with mock.patch.dict(os.environ, LD_PRELOAD=str(library)):
        yield


def _modes(options: argparse.Namespace) -> dict[str, bool]:
    return MODES if options.nanogpt else {}


def steps(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """One model on one core, or on one accelerator."""
    text, core = language.write_text(options.out / "text.txt"), machine.first_core(about)
    with machine.start(core) as ours, machine.start(core) as theirs:
        for shape in language.TRAINED:
            for number in range(options.rounds + 1):
                row = shape._asdict()
                row["ours"], row["kernel"] = call(ours, "ours.text_rate", shape, text, 1)
                for mode, compiled in _modes(options).items():
                    row[mode] = call(theirs, "nanogpt.rate", options.nanogpt, shape, compiled)
                yield from [row] if number else ()


def seeds(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """One process of ours, against a run of nanoGPT on each core."""
    text, shape = language.write_text(options.out / "text.txt"), language.SHORT
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(machine.start())
        theirs: list[Any] = [stack.enter_context(process) for process in machine.workers(about)]
        for number in range(options.rounds + 1):
            row = shape._asdict() | {"members": SEEDS}
            row["ours"], _ = call(ours, "ours.text_rate", shape, text, SEEDS)
            for mode, compiled in _modes(options).items():
                longer = shape._replace(steps=3 * shape.steps)
                row[mode] = together(
                    theirs[:SEEDS], "nanogpt.rate", options.nanogpt, longer, compiled
                )
            yield from [row] if number else ()


def scoring(options: argparse.Namespace, about: dict[str, Any]) -> Samples:
    """One long window on one core. Each side has a new process, whose peak memory is its own."""
    text, shape = language.write_text(options.out / "text.txt"), language.WINDOW
    sides: dict[str, tuple[Any, ...]] = {"ours": ("ours.scoring", shape, text)}
    for mode, compiled in _modes(options).items():
        sides[mode] = "nanogpt.scoring", options.nanogpt, shape, compiled
    with contextlib.ExitStack() as stack:
        where = {s: stack.enter_context(machine.start(machine.first_core(about))) for s in sides}
        for number in range(options.rounds + 1):
            row: dict[str, Any] = {"context": shape.context}
            for side, job in sides.items():
                row[side], row[f"{side}_bytes"] = call(where[side], *job)
            yield from [row] if number else ()
