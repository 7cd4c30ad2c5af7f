"""How fast the default model trains here, and how many of it fit."""

import dataclasses
import functools
import time

import jax
from rich.filesize import decimal

from pe_research.doctor.findings import DISTRUST, Check, Fault
from pe_research.doctor.methods import population_of, random_state
from pe_research.sweep.expansion import expand
from pe_research.training.devices import DeviceBudget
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
    smallest = functools.cache(_smallest)
    return [
        Check("step", lambda: _step(smallest()), _REMEDY),
        Check("capacity", lambda: _capacity(smallest()), _REMEDY),
    ]


def _population(members: int, budget: DeviceBudget) -> Population:
    return population_of(expand(CONFIG, {"sweep.seed": range(members)}).runs, budget)


def _smallest() -> Population:
    """A member for each core or device."""
    budget = local_budget()
    return _population(budget.cores or jax.local_device_count(), budget)


def _step(population: Population) -> str:
    members, seconds = _timed(population)
    return f"{seconds * 1e3:,.1f} ms for the default model, with {members} at once"


def _capacity(smallest: Population) -> str:
    """The compiler's figures may be too low, so on a device that many are trained."""
    budget, needed = smallest.budget, smallest.program().bytes_needed
    room = decimal(int(budget.memory))
    if not (count := int(budget.memory // needed)):
        raise Fault(f"One default model needs {decimal(needed)}, and a sweep may use {room}.")
    if budget.cores:
        return f"{count:,} default models of {decimal(needed)} fit in {room}, says the compiler"
    one_device = dataclasses.replace(budget, devices=jax.local_devices()[:1])
    members, seconds = _timed(_population(min(count, _MOST_TRIED), one_device))
    step = f"{seconds * 1e3:,.1f} ms a step"
    return f"{members:,} default models trained at once in {room} of one device, at {step}"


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
