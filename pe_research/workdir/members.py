"""What the members of a unit start their training with."""

import functools
from typing import Any

import jax
import numpy as np

from pe_research.pretrained import open_checkpoint
from pe_research.runs.run import TRACED_KEYS, Parent, Run
from pe_research.training.population import Population
from pe_research.training.settings import Member
from pe_research.training.step import State
from pe_research.training.transfer import with_encoding
from pe_research.workdir.checkpoints import by_name, read_checkpoint
from pe_research.workdir.store import Workdir


def members_of(runs: list[Run]) -> Member:
    traced = [[run.settings[key] for run in runs] for key in TRACED_KEYS[1:]]
    seeds = np.array([run.training_seed for run in runs], np.int32)
    values: Any = [seeds, *np.array(traced, np.float32)]
    return Member(*values)


def first_state(population: Population, runs: list[Run], workdir: Workdir) -> State:
    if (parent := runs[0].parent) and parent.is_checkpoint:
        return _pretrained(population, runs, parent)
    state = population.initial_state()
    if not parent:
        return state
    return state._replace(weights=inherited(state.weights, runs, workdir))


def _pretrained(population: Population, runs: list[Run], parent: Parent) -> State:
    """Only new parts of the encoding are drawn, and all members share one copy of the rest."""
    checkpoint = open_checkpoint(parent.id.rpartition("@")[0], parent.revision)
    trained = jax.tree.map(
        lambda a: np.broadcast_to(a, (len(runs), *a.shape)), checkpoint.weights()
    )

    @jax.jit
    def without_backbone(member: Member) -> State:
        state = population.init(member)
        return state._replace(weights=state.weights["encoding"])

    states = [without_backbone(Member(*values)) for values in zip(*members_of(runs), strict=True)]
    state = jax.tree.map(lambda *arrays: np.stack(arrays), *states)
    return state._replace(weights=with_encoding(trained, state.weights))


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
