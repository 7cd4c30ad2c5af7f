"""Trains a population. Each length bucket has a program, which makes one step of its members."""

import collections
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pe_research.core import Example
from pe_research.training.data import is_mixed, lengths_between, per_example
from pe_research.training.devices import DeviceBudget, Placement, Program, fit, gather, over_members
from pe_research.training.feeds import CHUNK_STEPS
from pe_research.training.recipe import InputSize, Recipe
from pe_research.training.settings import Member
from pe_research.training.step import Metrics, State, initial_state, train_step
from pe_research.training.step_options import StepOptions

# The host runs ahead of the devices by about this long, so that they never wait for it.
_AHEAD_SECONDS = 2.0
# Passes take turns this often, because a checkpoint needs all members at one step.
_ROUND_SECONDS = 8.0


def train_members(
    recipe: Recipe,
    bucket: InputSize,
    options: StepOptions,
    state: State,
    members: Member,
    chunk: Example,
    at: Int[Array, "2"],
) -> tuple[State, Float[Array, "P 2"]]:
    """Makes step `at[0]`, on batch `at[1]` of a chunk. Gives each member's `Metrics`."""
    batches = jax.tree.map(lambda a: a[at[1]], chunk)
    step = functools.partial(train_step, recipe, bucket, options)
    axes = 0, 0, per_example(mixed=is_mixed(chunk)), None
    state, metrics = over_members(step, axes)(state, members, batches, at[0])
    return state, jnp.stack(metrics, axis=-1)


class Population:
    """Holds the compiled programs. State goes in and out as NumPy, with all members stacked."""

    def __init__(
        self, recipe: Recipe, members: Member, buckets: tuple[InputSize, ...], budget: DeviceBudget
    ) -> None:
        self._recipe, self._members, self._buckets = recipe, members, buckets
        self.budget = budget
        self.init = jax.jit(functools.partial(initial_state, recipe))
        self._programs: dict[InputSize, Program] = {}

    def initial_state(self) -> State:
        # One member at a time, so that the size of the population cannot change a bit.
        states = [self.init(Member(*values)) for values in zip(*self._members, strict=True)]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *states)

    @functools.cached_property
    def shapes(self) -> State:
        one = self.init.eval_shape(Member(*(values[0] for values in self._members)))
        count = len(self._members.seed)
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape), a.dtype), one)

    def traced(
        self,
        placement: Placement,
        bucket: InputSize | None = None,
        options: StepOptions | None = None,
    ) -> jax.stages.Traced:
        """A bucket's program, or the longest's, not yet lowered for any platform."""
        state, members = placement.abstract((self.shapes, self._members))
        bucket, options = bucket or self._buckets[-1], options or StepOptions.of(placement)
        program = jax.jit(
            functools.partial(train_members, self._recipe, bucket, options),
            out_shardings=placement.sharding("run"),
            donate_argnums=0,
        )
        chunk = self._recipe.training_feed(placement).shapes
        return program.trace(state, members, chunk, np.zeros(2, np.int32))

    @functools.cached_property
    def placement(self) -> Placement:
        """On a device, the longest bucket's memory decides how many members go at once."""
        sizes = len(self._members.seed), self._recipe.train.batch_size, self.budget
        if self.budget.cores or not self._recipe.train.steps:
            return Placement.of(*sizes)
        longest = fit(lambda placement: self.traced(placement).lower().compile(), *sizes)
        self._programs[self._buckets[-1]] = longest
        return longest.placement

    def program(self, bucket: InputSize | None = None) -> Program:
        """Compiled when it is first needed, so that training starts before all are ready."""
        placement, bucket = self.placement, bucket or self._buckets[-1]
        if bucket not in self._programs:
            compiled = self.traced(placement, bucket).lower().compile()
            self._programs[bucket] = Program(compiled, placement, self.budget)
        return self._programs[bucket]

    def train(
        self,
        state: State,
        start: int,
        stop: int,
        report: Callable[[int], None] = lambda _: None,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> tuple[State, Metrics]:
        """Steps from `start` to `stop`, or until `interrupted`. Reports model-steps done.

        The metrics have shape (P, steps made).
        """
        # All members take the same length at a step, and the smallest bucket that holds it.
        lengths = lengths_between(self._recipe.train, start, stop)
        numbers = np.searchsorted(self._buckets[:-1], lengths)
        steps = [(step, self._buckets[n]) for step, n in enumerate(numbers, start)]
        rounds: list[Float[np.ndarray, "P S 2"]] = []
        while steps and not (rounds and interrupted()):
            state, metrics = self._round(state, steps, report, interrupted)
            rounds.append(metrics)
            steps = steps[metrics.shape[1] :]
        return state, Metrics(*np.moveaxis(np.concatenate(rounds, axis=1), -1, 0))

    def _round(
        self,
        state: State,
        steps: list[tuple[int, InputSize]],
        report: Callable[[int], None],
        interrupted: Callable[[], bool],
    ) -> tuple[State, Float[np.ndarray, "P S 2"]]:
        """Trains the groups that fit on the devices in turn. The first sets the step count."""
        passes = self.placement.count_passes(len(self._members.seed))
        end = time.monotonic() + (_ROUND_SECONDS / passes if passes > 1 else math.inf)
        results: list[tuple[int, Any]] = []

        def should_stop() -> bool:
            return not results and (interrupted() or time.monotonic() > end)

        for reals, parts in self.placement.passes((state, self._members)):
            done = self._pass(parts, steps, functools.partial(report, sum(reals)), should_stop)
            steps = steps[: done[0][1].shape[1]]
            results += zip(reals, done, strict=True)
        return gather(results)

    def _pass(
        self,
        parts: list[tuple[State, Member]],
        steps: list[tuple[int, InputSize]],
        report_step: Callable[[], None],
        should_stop: Callable[[], bool],
    ) -> list[tuple[State, Float[np.ndarray, "p S 2"]]]:
        feed = self._recipe.training_feed(self.placement)
        states, members = zip(*parts, strict=True)
        queue = _Queue(report_step)
        for number, (step, bucket) in enumerate(steps):
            if (slot := number % len(feed.shapes.tokens)) == 0:
                last = min(step + len(feed.shapes.tokens), steps[-1][0] + 1)
                chunks = [feed.make(each.seed, step, last) for each in members]
            at = [np.array([step, slot], np.int32)] * len(parts)
            states, metrics = zip(
                *self.program(bucket).map(states, members, chunks, at), strict=True
            )
            queue.add(metrics)
            if should_stop():
                break
        return list(zip(jax.device_get(states), np.moveaxis(queue.drain(), 0, 2), strict=True))


class _Queue:
    """The metrics of steps that have been sent to the devices. Only old ones are waited for."""

    def __init__(self, on_done: Callable[[], None]) -> None:
        self._on_done, self._most = on_done, 0
        self._sent: collections.deque[tuple[float, Any]] = collections.deque()
        self._done: list[Any] = []

    def add(self, metrics: Any) -> None:
        self._sent.append((time.monotonic(), jax.copy_to_host_async(metrics)))
        while len(self._sent) > self._most:
            late = time.monotonic() - self._wait_for_oldest() > _AHEAD_SECONDS
            self._most = max(1, self._most // 2) if late else min(self._most + 1, 2 * CHUNK_STEPS)

    def drain(self) -> Float[np.ndarray, "S parts p 2"]:
        while self._sent:
            self._wait_for_oldest()
        return np.array(self._done)

    def _wait_for_oldest(self) -> float:
        sent_at, metrics = self._sent.popleft()
        self._done.append([np.array(part) for part in metrics])
        self._on_done()
        return sent_at
