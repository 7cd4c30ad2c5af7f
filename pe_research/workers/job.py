"""Brings one unit to its end, from wherever it stopped. Calling it again does no harm."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from pe_research.core.caching import digest
from pe_research.models import Weights
from pe_research.runs.config import EngineSettings
from pe_research.runs.run import TRACED_KEYS
from pe_research.sweep.code_hash import code_hashes
from pe_research.sweep.inheritance import starting_weights
from pe_research.training.buckets import training_buckets
from pe_research.training.devices import DeviceBudget, accelerators
from pe_research.training.population import Population
from pe_research.training.settings import EvalSettings, Member
from pe_research.training.step import State
from pe_research.workdir.checkpoints import Checkpoint, Checkpoints
from pe_research.workdir.lease import Lease, Taken
from pe_research.workdir.store import Unit, encode
from pe_research.workers import provenance
from pe_research.workers.scoring import Scorer

CURVE_POINTS = 100  # The most that a training curve has.

# Told what the unit is doing, and how many model-steps it has made since the last call.
Report = Callable[[str, int], None]


class Paused(Exception):
    """The job was asked to stop, and has nothing left to save."""


@dataclasses.dataclass
class Job:
    unit: Unit
    lease: Lease
    budget: DeviceBudget
    report: Report
    stopping: threading.Event

    def __post_init__(self) -> None:
        self.request = self.unit.read("request")
        self.settings = EvalSettings(**self.request["eval"])
        self.recipe = self.unit.first_run.recipe()
        runs = self.unit.runs.values()
        seed = [run.training_seed for run in runs]
        rates = [[run.settings[key] for run in runs] for key in TRACED_KEYS[1:]]
        members: Any = [np.array(seed, np.int32), *np.array(rates, np.float32)]
        engine = EngineSettings(**self.request["engine"])
        buckets = training_buckets(self.recipe, len(runs), engine.buckets, accelerators())
        self.population = Population(self.recipe, Member(*members), buckets, self.budget)
        self.scorer = Scorer(self.unit, self.settings, self.budget, self._begin, self._write)
        self.running = Checkpoints(self.unit.folder / "checkpoints")
        self.final = Checkpoints(self.unit.folder / "weights")
        self.window = -(-self.recipe.train.steps // CURVE_POINTS)

    def run(self) -> None:
        if self.unit.changed_parts(code_hashes(self.unit.first_run)):
            raise RuntimeError("The task or the encoding was edited after this sweep began.")
        if self.unit.first_run.data != self.unit.plan.get("data", ""):
            raise RuntimeError("The task's data here is not the data that these runs began with.")
        self._begin("compiling")
        if saved := self.final.latest(self.population.shapes.weights):
            self._return_to(saved)
        elif self.request.get("never_train"):
            raise RuntimeError("The final weights are damaged or missing.")
        elif done := self.unit.read("done"):
            # Trained again elsewhere, the model would not be quite the one that was scored.
            self.lease.confirm()
            self.unit.retire(digest(done))
        weights = saved.arrays if saved else self._train()
        self.scorer.score(weights, self.recipe.train.steps)
        self.lease.confirm()
        self.running.folder.clear()
        self.scorer.finish(weights)

    def _train(self) -> Weights:
        steps, every = self.recipe.train.steps, self.settings.every
        # Loss and accuracy, summed over each window of steps.
        sums = np.zeros((2, len(self.unit.runs), -(-steps // self.window)))
        saved = self.running.latest({"state": self.population.shapes, "sums": sums})
        self._return_to(saved or Checkpoint(0, None, {}))
        if saved:
            step, state, sums = saved.step, saved.arrays["state"], np.array(saved.arrays["sums"])
        else:
            step, state = 0, self.population.initial_state()
            if self.unit.first_run.parent:
                state = state._replace(weights=starting_weights(self.unit, state.weights))

        activity = "compiling"
        while True:
            if step and every and step % every == 0:
                self.scorer.score(state.weights, step)
            self._begin(activity)
            intervals = (self.request["checkpoint_every"], every or steps)
            stop = min(steps, *((step // interval + 1) * interval for interval in intervals))
            state, metrics = self.population.train(
                state, step, stop, lambda made: self.report("training", made), self._interrupted
            )
            start, step = step, step + metrics.loss.shape[1]
            np.add.at(sums.T, np.arange(start, step) // self.window, np.stack(metrics).T)
            record = self._record(state, sums, start, step)
            if step == steps or state.diverged_at.all():
                self._save(self.final, steps, state.weights, record)
                return state.weights
            self._save(self.running, step, {"state": state, "sums": sums}, record)
            activity = "training"

    def _return_to(self, checkpoint: Checkpoint) -> None:
        """Makes the unit's results those of the checkpoint: none later, and none damaged."""
        self.lease.confirm()
        for name, record in self.unit.score_files().items():
            if not record or record["step"] > checkpoint.step:
                self.unit.remove(name)
        if not checkpoint.records:
            self.unit.remove("training")
        for name, contents in checkpoint.records.items():
            self.unit.folder.update(name, contents)

    def _save(self, where: Checkpoints, step: int, arrays: Any, record: dict[str, Any]) -> None:
        scores = self.unit.score_files().items()
        records = {f"{name}.json": encode(contents) for name, contents in scores if contents}
        self.lease.confirm()
        where.save(Checkpoint(step, arrays, records | {"training.json": encode(record)}))
        self._write("training", record)

    def _record(
        self, state: State, sums: Float[np.ndarray, "2 P W"], start: int, step: int
    ) -> dict[str, Any]:
        starts = np.arange(0, step, self.window)
        ends = np.minimum(starts + self.window, step)
        loss, accuracy = sums[..., : len(starts)] / (ends - starts)
        placement = self.population.placement
        setup = {
            "population": placement.size,
            "devices": f"{placement.mesh.size} x {jax.local_devices()[0].device_kind}",
            "versions": provenance.versions(),
            "revision": provenance.revision(),
        }
        history = (self.unit.read("training") or {}).get("history", [])
        if not history or not setup.items() <= history[-1].items():
            history.append({"from_step": start} | setup)
        return {
            "step": step,
            "diverged_at": state.diverged_at.tolist(),
            "curve": {"step": ends.tolist(), "loss": loss.tolist(), "accuracy": accuracy.tolist()},
            "history": history,
        }

    def _interrupted(self) -> bool:
        return self.stopping.is_set() or self.lease.lost

    def _begin(self, activity: str) -> None:
        """Called only when nothing is unsaved."""
        if self._interrupted():
            raise Paused if self.stopping.is_set() else Taken
        self.report(activity, 0)

    def _write(self, name: str, value: Any) -> None:
        self.lease.confirm()
        self.unit.write(name, value)
