"""TPU slices by name, and what the TPU compiler makes of a population on one of their hosts."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import topologies

from pe_research.errors import unknown
from pe_research.training.devices import Placement, Program, is_out_of_memory
from pe_research.training.population import Population

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|ragged-all-to-all|reduce-scatter|collective-[a-z]+)"
    r"(?:-start)?\("
)
# Each trial is a compile, whose time grows with the population: to minutes, for thousands.
_MOST_TRIALS = 3
_MOST_PER_CHIP = 128
_CLOSE_ENOUGH = 1.05


@dataclasses.dataclass(frozen=True)
class _Generation:
    memory_gib: float  # Of a chip, as the compiler states it when a program exceeds it.
    peak_flops: float  # Of a chip in bfloat16, as Google publishes it.
    sizes: tuple[int, ...]
    cores: int  # In a chip. Sizes count these.


_GENERATIONS = {
    "v4": _Generation(30.75, 275e12, (8, 16, 32, 64, *range(128, 8193, 128)), cores=2),
    "v5e": _Generation(15.75, 197e12, (1, 4, 8, 16, 32, 64, 128, 256), cores=1),
    "v5p": _Generation(95.74, 459e12, (8, 16, 32, 64, *range(128, 12289, 128)), cores=2),
    "v6e": _Generation(31.25, 918e12, (1, 4, 8, 16, 32, 64, 128, 256), cores=1),
}


@dataclasses.dataclass(frozen=True)
class Target:
    generation: str
    size: int

    @classmethod
    def named(cls, name: str) -> "Target":
        known = {f"{g}-{n}": cls(g, n) for g, facts in _GENERATIONS.items() for n in facts.sizes}
        spelling = name.lower().replace("v5litepod-", "v5e-")
        if spelling not in known:
            # Larger slices have the same hosts, and would only swell the message.
            raise unknown("target", spelling, [n for n in known if known[n].size <= 256])
        return known[spelling]

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.size}"

    @property
    def chips(self) -> int:
        return self.size // _GENERATIONS[self.generation].cores

    @property
    def chips_per_host(self) -> int:
        is_one_host = _GENERATIONS[self.generation].cores == 1 and self.chips <= 8
        return self.chips if is_one_host else 4

    @property
    def chip_bytes(self) -> float:
        return _GENERATIONS[self.generation].memory_gib * 2**30

    @property
    def peak_flops(self) -> float:
        return _GENERATIONS[self.generation].peak_flops * self.chips

    def host_devices(self) -> Sequence[Any]:
        """One host's chips, to compile for. This loads libtpu: see `sweep/trial.py` first."""
        rows, columns = {1: (1, 1), 4: (2, 2), 8: (2, 4)}[self.chips_per_host]
        name = f"{self.generation}:{rows}x{columns}"
        options: dict[str, Any] = {"chips_per_host_bounds": (rows, columns, 1)}
        if _GENERATIONS[self.generation].cores == 2:  # Cloud TPUs show both cores as one device.
            name, options = f"{name}x1", {"chip_config_name": "megacore"}
        return topologies.get_topology_desc(name, "tpu", **options).devices


def collectives(program: jax.stages.Compiled) -> list[str]:
    """The kinds of operation by which the program's devices talk to each other."""
    text = program.as_text()
    assert text, "The compiler gave no text to search."
    return sorted(set(_COLLECTIVE.findall(text)))


def largest_population(population: Population) -> tuple[int, int]:
    """The most members at once within their budget: found by compiling, and scaled up from that."""
    budget, placement = population.budget, population.placement
    chips = len(budget.devices or ())

    def bytes_with(per_chip: int) -> float:
        larger = Placement.of(per_chip * chips, 1, budget)
        try:
            return Program(population.traced(larger).lower().compile(), larger, budget).bytes_needed
        except jax.errors.JaxRuntimeError as error:
            if is_out_of_memory(error):
                return math.inf
            raise

    needed = population.program().bytes_needed
    if needed > budget.memory:
        return 0, 0
    if placement.savings:
        return 1, 1
    compiled, scaled = most_that_fit(bytes_with, placement.size / chips, needed, budget.memory)
    return round(compiled * chips), round(scaled * chips)


def most_that_fit(
    bytes_with: Callable[[int], float], fits: float, needed: float, memory: float
) -> tuple[float, float]:
    """Searches up from a count that `fits` in `needed` bytes, taking memory as proportional.

    Returns the largest count that was seen to fit, and the largest that is expected to.
    """
    too_many = math.inf

    def expected() -> float:
        scaled = int(fits * memory / needed)
        return max(fits, scaled if scaled < too_many else (fits + too_many) // 2)

    for _ in range(_MOST_TRIALS):
        count = min(expected(), _MOST_PER_CHIP)
        if count <= fits * _CLOSE_ENOUGH:
            break
        if (found := bytes_with(int(count))) <= memory:
            fits, needed = count, found
        else:
            too_many = count
    return fits, expected() if too_many == math.inf else fits
