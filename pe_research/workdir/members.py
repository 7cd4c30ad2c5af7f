"""What the members of a unit start their training with."""

import functools
from typing import Any

import jax
import numpy as np

from pe_research.runs.run import TRACED_KEYS, Run
from pe_research.training.population import Population
from pe_research.training.settings import Member
from pe_research.training.step import State
from pe_research.workdir.checkpoints import by_name, read_checkpoint
from pe_research.workdir.store import Workdir


def members_of(runs: list[Run]) -> Member:
    traced = [[run.settings[key] for run in runs] for key in TRACED_KEYS[1:]]
    seeds = np.array([run.training_seed for run in runs], np.int32)
    values: Any = [seeds, *np.array(traced, np.float32)]
    return Member(*values)


def first_state(population: Population, runs: list[Run], workdir: Workdir) -> State:
    state = population.initial_state()
    if not runs[0].parent:
        return state
    return state._replace(weights=inherited(state.weights, runs, workdir))


def inherited(fresh: Any, runs: list[Run], workdir: Workdir) -> Any:
    """`fresh`, the members' stacked weights, with all that their parents have in its place."""
    weights = {name: np.array(array) for name, array in by_name(fresh).items()}
    read = functools.lru_cache(1)(functools.partial(read_checkpoint, workdir.folder))
    for member, run in enumerate(runs):
        assert run.parent
        if not (saved := read(run.parent.copy)):
            raise RuntimeError(
                f"{workdir.folder / run.parent.copy} is missing or damaged. Remove it, and run the "
                "sweep again with train.start_from at the parents' workdir."
            )
        for name in weights.keys() & saved.arrays.keys():
            weights[name][member] = saved.arrays[name][run.parent.member]
    return jax.tree.unflatten(jax.tree.structure(fresh), list(weights.values()))
