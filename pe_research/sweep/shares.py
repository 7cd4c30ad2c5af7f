"""Which units a rank takes. Ranks never talk, so each must come to the same answer alone."""

import heapq

from pe_research.core.options import convert
from pe_research.errors import UsageError
from pe_research.runs.extensions import extended
from pe_research.training.cost import unit_seconds
from pe_research.training.settings import EvalSettings
from pe_research.workdir.store import Unit


def require_rank(rank: int, world_size: int) -> None:
    if not 0 <= convert(rank, int, "--rank") < convert(world_size, int, "--world-size"):
        raise UsageError(
            f"--rank counts from 0 and must be below --world-size, but they are {rank} and "
            f"{world_size}. Give both, as in --rank 0 --world-size 4."
        )


def shares(units: list[Unit], world_size: int) -> list[list[Unit]]:
    """Each rank's units, most expensive first.

    Finished units count too. Ranks start at different times, and if each shared out only what it
    found left, some units would fall to nobody.
    """
    costs = {unit.id: _seconds(unit) for unit in units}
    loads = [(0.0, taker) for taker in range(min(world_size, len(units)))]
    taken: list[list[Unit]] = [[] for _ in loads]
    for unit in sorted(units, key=lambda unit: (-costs[unit.id], unit.id)):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + costs[unit.id], taker))
        taken[taker].append(unit)
    return taken


def share(units: list[Unit], rank: int, world_size: int) -> list[Unit]:
    """Empty for a rank beyond the number of units."""
    return shares(units, world_size)[rank] if rank < len(units) else []


def _seconds(unit: Unit) -> float:
    recipe, evaluation = unit.first_run.recipe(), EvalSettings(**unit.request["eval"])
    more = extended(recipe, evaluation).recipes.values()
    return unit_seconds(recipe, len(unit.runs), evaluation, more)
