"""How fast the default model trains here, and how many of it fit."""

import dataclasses
import functools
import time

import jax
from rich.filesize import decimal

from pe_research.doctor.findings import DISTRUST, Check, Fault
from pe_research.doctor.methods import population_of, random_state
from pe_research.sweep.expansion import expand
from pe_research.training.devices import DeviceBudget, accelerators
from pe_research.training.population import Population
from pe_research.workers.worker import local_budget

_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 2.0, 4, 10_000
CONFIG = {"train.curriculum": "fixed", "train.steps": _MOST_STEPS}  # Always the longest length.
_MOST_TRIED = 512  # The host holds their state too.
_REMEDY = (
    "End other programs that use the device's memory, or choose a larger machine. On a GPU that "
    "is shared, lower XLA_CLIENT_MEM_FRACTION."
)


def checks() -> list[Check]:
    """The first only compiles. The others are timed, and need the machine to themselves."""
    smallest = functools.cache(_smallest)
    found = [
        Check("capacity", lambda: _capacity(smallest()), _REMEDY),
        Check("step", lambda: _step(smallest()), _REMEDY),
    ]
    full = Check("full load", lambda: _full_load(smallest()), _REMEDY)
    return [*found, full] if accelerators() else found


def _population(members: int, budget: DeviceBudget) -> Population:
    return population_of(expand(CONFIG, {"sweep.seed": range(members)}).runs, budget)


def _smallest() -> Population:
    """A member for each core or device."""
    budget = local_budget()
    return _population(budget.cores or jax.local_device_count(), budget)


def _step(population: Population) -> str:
    members, seconds = _timed(population)
    return f"{seconds * 1e3:,.1f} ms for the default model, with {members} at once"


def _fitting(smallest: Population) -> int:
    return int(smallest.budget.memory // smallest.program().bytes_needed)


def _capacity(smallest: Population) -> str:
    needed, room = decimal(smallest.program().bytes_needed), decimal(int(smallest.budget.memory))
    if not (count := _fitting(smallest)):
        raise Fault(f"One default model needs {needed}, and a sweep may use {room}.")
    where = "memory" if smallest.budget.cores else "each device"
    return f"{count:,} default models of {needed} fit in the {room} of {where} that a sweep may use"


def _full_load(smallest: Population) -> str:
    """The compiler's figures may be too low, and another program may hold some of the memory."""
    one_device = dataclasses.replace(smallest.budget, devices=jax.local_devices()[:1])
    count = max(1, min(_fitting(smallest), _MOST_TRIED))
    members, seconds = _timed(_population(count, one_device))
    return f"{seconds * 1e3:,.1f} ms for a step of {members:,} at once on one device"


def _timed(population: Population) -> tuple[int, float]:
    """The members that train at once, and the seconds of their step once it is under way."""
    done: list[tuple[float, int]] = []

    def note(model_steps: int) -> None:
        done.append((time.monotonic(), model_steps))

    def is_enough() -> bool:
        return len(done) >= _FEWEST_STEPS and time.monotonic() > done[0][0] + _SECONDS

    state, _ = population.train(random_state(population.shapes), 0, _MOST_STEPS, note, is_enough)
    if state.diverged_at.any():
        raise Fault("The default model's loss is not finite.", DISTRUST)
    (times, counts), placement = zip(*done, strict=True), population.placement
    members = placement.size * placement.together
    return members, (times[-1] - times[0]) * members / sum(counts[1:])
