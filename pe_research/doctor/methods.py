"""Compares a sweep's training step on the devices with a plain gradient on the CPU."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pe_research.checking.subject import hasty_jit
from pe_research.core import Example, make_key
from pe_research.doctor.findings import DISTRUST, Check, Fault, difference
from pe_research.models import Weights
from pe_research.runs.run import Run
from pe_research.sweep.expansion import expand
from pe_research.training.data import batch_at
from pe_research.training.devices import DeviceBudget, Placement
from pe_research.training.population import Population
from pe_research.training.recipe import Recipe
from pe_research.training.step import State, batch_loss
from pe_research.workdir.members import members_of
from pe_research.workers.worker import local_budget

# float32 differs by about 1e-6 here. Products in TF32, the nearest that is wrong, give 1e-3.
_TOLERANCE = 1e-4
# After one step, the momentum is the gradient itself.
_TRAIN = {"steps": 1, "batch_size": 8, "optimizer": "sgd(momentum=0.9)", "clip_norm": 0}
# A ReLU that rounding tips over would move a gradient by far more than rounding.
_LAYER = {"layers": 1, "width": 32, "heads": 2, "dropout": 0, "block": "llama"}


def _config(task: str, encoding: str, kind: str, **train: Any) -> dict[str, Any]:
    model = {"layers": 2, "width": 16} if kind == "field" else _LAYER
    sections = {"model": model | {"kind": kind}, "train": _TRAIN | train}
    return {"task": task, "encoding": encoding, **sections}


def _on_sequences(encoding: str, task: str = "reverse", length: int = 8) -> dict[str, Any]:
    return _config(task, encoding, "decoder", max_length=length, curriculum="fixed")


# Methods are composed, since each program takes seconds to compile.
CONFIGS = {
    "sequences": _on_sequences("randomized(max_position=128)+sinusoidal+learned+alibi+t5"),
    "contextual": _on_sequences("rope+yarn(factor=2)+cope+fox"),
    "video": _on_sequences("mrope_interleaved", "frame_lookup", 2),
    "images": _config("three_cell", "learned_2d+rope_mixed", "vit", resolution=20),
    "graphs": _config(
        "reachability", "laplacian+rwse", "encoder", max_length=10, curriculum="fixed"
    ),
    "fields": _config("rings", "fourier", "field", resolution=16),
}


def checks() -> list[Check]:
    """Each device has a member to itself."""
    return [_check(name, config, jax.local_device_count()) for name, config in CONFIGS.items()]


def shared_batch_checks() -> list[Check]:
    """With one member, the devices must add up their gradients."""
    return [_check("shared batch", CONFIGS["sequences"], 1)] if jax.local_device_count() > 1 else []


def _check(name: str, config: dict[str, Any], members: int) -> Check:
    return Check(name, functools.partial(_compare, config, members), DISTRUST)


def population_of(runs: list[Run], budget: DeviceBudget) -> Population:
    recipe = runs[0].recipe()
    return Population(recipe, members_of(runs), (recipe.trained[-1],), budget)


def _compare(config: dict[str, Any], members: int) -> str:
    runs, budget = expand(config, {"sweep.seed": range(members)}).runs, local_budget()
    population = population_of(runs, budget)
    before = random_state(population.shapes)
    after, metrics = population.train(before, 0, 1)
    found = metrics.loss[:, 0], optax.tree.get(after.optimizer, "trace")
    expected = _on_the_cpu(runs[0].recipe(), before.weights, budget)
    loss, gradients = (
        difference(jax.tree.leaves(a), jax.tree.leaves(b))
        for a, b in zip(found, expected, strict=True)
    )
    other = "unoptimized code on the same CPU" if jax.default_backend() == "cpu" else "the CPU"
    text = f"{config['encoding']} against {other}: loss {loss:.0e}, gradients {gradients:.0e}"
    if not (loss < _TOLERANCE and gradients < _TOLERANCE):
        raise Fault(f"{text}, where {_TOLERANCE:.0e} is allowed.")
    return text


def random_state(shapes: State) -> State:
    """Many methods do nothing at their initial values, and drawing those takes a compile."""
    random = np.random.default_rng(0)
    state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
    weights = jax.tree.map(lambda a: random.normal(0, 0.3, a.shape).astype(a.dtype), state.weights)
    return state._replace(weights=weights)


def _on_the_cpu(recipe: Recipe, weights: Weights, budget: DeviceBudget) -> tuple[Any, Weights]:
    """The first step's loss and gradient for seeds 0, 1 and so on, from batches made there too."""
    cpu, found = jax.local_devices(backend="cpu")[0], []
    alone = DeviceBudget(math.inf, devices=[cpu], cores=budget.cores or 1)

    @hasty_jit
    def step(own: Weights, batch: Example, seed: int) -> tuple[Any, Weights]:
        loss = functools.partial(batch_loss, recipe, recipe.trained[-1])
        key, zero = make_key(seed, "model", 0), jnp.int32(0)
        (value, _), gradient = jax.value_and_grad(loss, has_aux=True)(own, batch, key, zero)
        return value, gradient

    with jax.default_device(cpu):
        feed = recipe.training_feed(Placement.of(1, recipe.train.batch_size, alone))
        for seed in range(len(jax.tree.leaves(weights)[0])):
            batch = batch_at(jax.device_get(feed.make(np.array([seed], np.int32), 0, 1)), 0)
            found.append(step(jax.tree.map(operator.itemgetter(seed), weights), batch, seed))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *found)
