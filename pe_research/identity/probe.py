"""A few numbers from each part of a run's code, computed on the CPU in float32.

Stored probes are compared with these for ever. So add entries under new names, and change none.
"""

import dataclasses
import functools
import hashlib
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pe_research.checking.subject import hasty_jit
from pe_research.core import Context, Example, Params, make_key
from pe_research.core.attention import Sharpness
from pe_research.core.caching import digest
from pe_research.core.composition import compose, params_of, parts_of
from pe_research.core.extension import Fitted
from pe_research.models import Weights
from pe_research.training.data import per_example, some
from pe_research.training.devices import DeviceBudget, Placement
from pe_research.training.evaluation import Evaluator, evaluation_model, score_batch
from pe_research.training.recipe import Case, InputSize, Recipe
from pe_research.training.settings import EvalSettings, Member
from pe_research.training.step import State, initial_state, train_step
from pe_research.training.step_options import StepOptions
from pe_research.workdir.checkpoints import by_name

Entries = dict[str, list[float] | str]

# In the order of cause and effect, since a change in one moves all that follow.
PARTS = ("declared version", "data", "model", "update", "scoring")
# A ReLU that rounding tips over moves a gradient by more than it moves any output.
_TOLERANCES = {"update": 1e-3}
_TOLERANCE = 1e-4
_MOST_TOKENS = 2048
_FIRST_STEPS = 16
_EXAMPLES = 2
_ROWS = 8


def tests_for(recipe: Recipe, settings: EvalSettings) -> EvalSettings:
    """Where to probe: scores at the training size, and logits at the largest test size."""
    tested = sorted(recipe.tested(settings), key=recipe.tokens)
    small = min([recipe.trained[-1], tested[-1]], key=recipe.tokens)
    large = [small, *(size for size in tested if recipe.tokens(size) <= _MOST_TOKENS)][-1]
    sizes: Any = {recipe.eval_keys[0]: (small, large)}
    return dataclasses.replace(
        settings, **sizes, examples=_EXAMPLES, splits=("test",), extensions=(), shifts=None, every=0
    )


def agree(part: str, old: Entries, new: Entries) -> bool:
    def close(a: list[float] | str, b: list[float] | str) -> bool:
        if isinstance(a, str) or isinstance(b, str) or len(a) != len(b):
            return a == b
        tolerance, finite = _TOLERANCES.get(part, _TOLERANCE), np.nan_to_num(a, posinf=0, neginf=0)
        return np.allclose(b, a, tolerance, tolerance * _rms(finite), equal_nan=True)

    return all(close(old[name], new[name]) for name in old.keys() & new.keys())


class Prober:
    """Has a method for each of `PARTS`. They share their weights and batches."""

    def __init__(self, recipe: Recipe, tests: EvalSettings) -> None:
        exact = dataclasses.replace(recipe.model_settings, dtype="float32")
        self._recipe, self._tests = dataclasses.replace(recipe, model_settings=exact), tests
        self._sizes = sorted(recipe.tested(tests), key=recipe.tokens)
        # JAX_PLATFORMS may leave the CPU out.
        platforms = (jax.config.jax_platforms or "cpu").split(",")  # type: ignore[attr-defined]
        self._device = jax.local_devices(backend="cpu" if "cpu" in platforms else None)[0]
        self._budget = DeviceBudget(math.inf, devices=[self._device], cores=1)
        self._placement = Placement.of(1, 1, self._budget)

    def measure(self, part: str) -> Entries:
        with jax.default_device(self._device):
            return getattr(self, part.replace(" ", "_"))()

    def declared_version(self) -> Entries:
        parts = [self._recipe.task, *compose(self._recipe.encoding).parts]
        return {part.name: str(part.version) for part in parts}

    def data(self) -> Entries:
        """The first training batches and the last, and an example at the largest size."""
        exact, rounded = hashlib.sha256(), []
        for batch in (*self._batches, self._large_batch):
            for array in _contents(batch, self._recipe.encoding.needs_tags):
                if np.issubdtype(array.dtype, np.floating):
                    rounded += [array.mean(), _rms(array), *array.ravel()[:2]]
                else:
                    exact.update(array.astype("<i4").tobytes())
        return {"ids": exact.hexdigest()[:16], "values": _numbers(rounded)}

    def model(self) -> Entries:
        """The initial parameters, and logits at the largest size with those and with others."""
        recipe, size, initial = self._recipe, self._sizes[-1], by_name(self._state.weights)
        model, slots = evaluation_model(recipe, self._tests, size, 1), recipe.answer_slots(size)

        @hasty_jit
        def logits(weights: Weights, example: Example) -> Float[Array, "rows classes"]:
            ctx = Context.of(example, model.dims, key=make_key(1), example_key=make_key(2))
            rows = jnp.linspace(0, slots - 1, min(slots, _ROWS)).round().astype(int)
            return jax.vmap(model.logits_by_slot(weights, example, ctx, slots))(rows)

        example = some(self._large_batch, 0)
        return {
            "shapes": digest({name: array.shape for name, array in initial.items()}),
            "initial sizes": _numbers([_rms(initial[name]) for name in sorted(initial)]),
            "initial values": _numbers([initial[name].flat[-1] for name in sorted(initial)]),
            "initial logits": _numbers(logits(self._state.weights, example)[:, :4]),
            "logits": _numbers(logits(self._weights, example)[:, :8]),
        }

    def update(self) -> Entries:
        """One step from the same parameters, at several points of the schedule."""
        recipe, train, found = self._recipe, self._recipe.train, Entries()
        options = StepOptions(remat=recipe.tokens(recipe.trained[-1]) > 512)
        step = hasty_jit(functools.partial(train_step, recipe, recipe.trained[-1], options))
        batches = sorted(self._batches, key=lambda batch: -int(batch.length))
        # The step, a batch by its rank in length, the clipping norm, and the optimizer's moments.
        # Those are not 0, or Adam would magnify the rounding in gradients that should cancel.
        cases = [
            (train.warmup_steps // 2, 0, 0.0, 1e-8),
            (train.steps // 2, len(batches) // 2, 0.1, 1e-4),
            (train.steps - 1, 0, 1.0, 1e-4),
        ]
        before = by_name(self._weights)
        for number, (at, rank, clip, moment) in enumerate(cases):
            moments = jax.tree.map(
                lambda a, at=at, moment=moment: a + (at if a.dtype.kind == "i" else moment),
                self._state.optimizer,
            )
            state = self._state._replace(weights=self._weights, optimizer=moments)
            batch = some(batches[rank], slice(_EXAMPLES))
            state, metrics = jax.device_get(step(state, _member(clip), batch, np.int32(at)))
            after = by_name(state.weights)
            pairs = [(after[name] - before[name], before[name]) for name in sorted(before)]
            # A sum, since the optimizer's state may be laid out anew by an upgrade.
            squares = [
                np.sum(a**2) for a in jax.tree.leaves(state.optimizer) if a.dtype.kind == "f"
            ]
            found[f"loss {number}"] = _numbers([metrics.loss])
            found[f"moments {number}"] = _numbers([np.sqrt(sum(squares))])
            found[f"sizes {number}"] = _numbers([_rms(change) for change, _ in pairs])
            found[f"directions {number}"] = _numbers([1 + _cosine(*pair) for pair in pairs])
        return found

    def scoring(self) -> Entries:
        """Every metric in every mode, on a few test examples."""
        recipe, size, found = self._recipe, self._sizes[0], Entries()
        one: Any = {recipe.eval_keys[0]: (size,)}
        tests = dataclasses.replace(self._tests, **one, tokens=None)
        score = hasty_jit(functools.partial(score_batch, recipe, tests, size, StepOptions()))

        def measure(*batch_and_place: Any) -> np.ndarray:
            return np.asarray(score(self._weights, *batch_and_place))[None]

        for eval_mode in recipe.eval_modes(size, tests):
            case = Case("test", size, eval_mode)
            feed = Evaluator(recipe, tests, self._budget).feed(size, self._placement, eval_mode)
            metrics = recipe.scores(case, tests, recipe.totals(case, tests, feed, measure))[
                0
            ].metrics
            found |= {f"{eval_mode} {name}": _numbers(values) for name, values in metrics.items()}
        return found

    def fit(self) -> Entries:
        """What each fitted extension makes of a stand-in for a model."""
        found, shared = Entries(), self._state.weights["encoding"]["shared"]
        for part in (part for part in parts_of(self._recipe.encoding, Fitted) if part.passes):
            stand_in = _StandIn(self._recipe, self._sizes[-1])
            fit = part.fit(params_of(part, shared), stand_in, np.random.default_rng(0))
            found |= {f"{part.name}.{n}": _numbers(np.ravel(a)[:64]) for n, a in fit.params.items()}
        return found

    @functools.cached_property
    def _state(self) -> State:
        return jax.device_get(hasty_jit(functools.partial(initial_state, self._recipe))(_member(0)))

    @functools.cached_property
    def _weights(self) -> Weights:
        """Away from the initial values, at which many methods do nothing."""

        def perturbed(path: Any, array: np.ndarray) -> np.ndarray:
            noise = _noise(jax.tree_util.keystr(path, simple=True, separator=":"), array.shape)
            return (array + min(_rms(array) / 2 or 1, 0.05) * noise).astype(array.dtype)

        weights = jax.tree.map_with_path(perturbed, self._state.weights)
        constrained = {
            n: self._recipe.encoding.constrain(p) for n, p in weights["encoding"].items()
        }
        return jax.device_get(weights | {"encoding": constrained})

    @functools.cached_property
    def _batches(self) -> list[Example]:
        feed, steps = self._recipe.training_feed(self._placement), self._recipe.train.steps
        seeds, batches = np.zeros(1, np.int32), []
        for start, stop in [(0, min(_FIRST_STEPS, steps)), (steps - 1, steps)]:
            for first in range(start, stop, len(feed.shapes.tokens)):
                last = min(first + len(feed.shapes.tokens), stop)
                chunk = jax.device_get(feed.make(seeds, first, last))
                batches += [_batch_at(chunk, slot) for slot in range(last - first)]
        return batches

    @functools.cached_property
    def _large_batch(self) -> Example:
        return jax.device_get(self._recipe.probe_batch(self._sizes[-1]))


@dataclasses.dataclass(frozen=True)
class _StandIn:
    """A smooth loss with its minimum away from any method's initial values."""

    recipe: Recipe
    size: InputSize

    def loss(self, params: Params) -> float:
        return 1 + sum(float(np.mean(g**2)) for g in self.gradient(params, 0).values())

    def gradient(self, params: Params, batch: int) -> Any:
        return {n: np.asarray(a) - 1.4 - _noise(n, np.shape(a)) / 4 for n, a in params.items()}

    def attention(self, params: Params, original: bool = False) -> Sharpness[float]:
        value = 1.2 if original else sum(float(np.mean(a)) for a in params.values())
        return Sharpness(value / 4, 4 / (1 + value**2))

    def inputs(self, params: Params) -> Any:
        dims = self.recipe.model.dims
        return _noise("inputs", (dims.layers, self.recipe.tokens(self.size), dims.width)).cumsum(1)


def _member(clip_norm: float) -> Member:
    values: Any = [np.int32(0), *np.array([0.1, 0.1, clip_norm], np.float32)]
    return Member(*values)


def _batch_at(chunk: Example, slot: int) -> Example:
    index = per_example(lambda a: a[slot, 0], lambda a: a[slot])
    return jax.tree.map(jax.tree.map, index, chunk)


def _contents(batch: Example, tags: tuple[str, ...]) -> Iterator[np.ndarray]:
    """What a model may read of a batch, without padding and without tags that it does not need."""
    length, start = int(batch.length), int(batch.answer_start)
    nothing = np.zeros(batch.tokens.shape, bool)
    flags = [nothing if a is None else a for a in (batch.scored, batch.untrained, batch.given)]
    yield np.array([start, length])
    yield from (np.asarray(a)[:, start:length] for a in flags)
    for array in (batch.tokens, *(batch.tags[tag] for tag in sorted(set(tags)))):
        yield np.asarray(array)[:, :length]
    yield from (np.asarray(a) for a in (batch.patches, batch.points, batch.values) if a is not None)


def _noise(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """NumPy promises never to change the stream of `RandomState`."""
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def _rms(array: Any) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=float)))) if np.size(array) else 0.0


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.mean(a * b) / (_rms(a) * _rms(b) or 1))


def _numbers(values: Any) -> list[float]:
    return [float(f"{value:.6g}") for value in np.ravel(values).tolist()]
