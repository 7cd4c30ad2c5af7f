"""Runs copies of a run's model with other encodings, to see which of them compute the same."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jaxtyping import Array, Int

from pe_research.checking.subject import hasty_jit
from pe_research.core import Context, Encoding, Example, derive, make_key
from pe_research.core.composition import compose
from pe_research.models import Model, Weights
from pe_research.tasks import TextTask
from pe_research.tasks.task import Stream
from pe_research.training.data import some
from pe_research.training.recipe import InputSize, Recipe
from pe_research.training.settings import EvalSettings
from pe_research.training.step import batch_loss

_MOST_FLOATS = 2**26  # In one pass, and over all the examples of a trial but the first two.
# A glance is a forward pass in training mode, on one example and then on unusual inputs.
_MOST_EXAMPLES = {"glance": 1, "train": 256, "test": 256, "gradient": 1024}
_CHUNK = 2**16
_GAIN = 10.0  # Of the parameters, for methods that act only on large activations.


class Ablation(NamedTuple):
    encodings: tuple[Encoding, ...]  # A difference from any of them is an effect.
    tolerance: float  # As a share of the largest output.
    refusal: str


class Trial(NamedTuple):
    recipe: Recipe
    size: InputSize
    mode: Literal["glance", "train", "test", "gradient"]

    def model(self, encoding: Encoding) -> Model:
        """A few of a large vocabulary's logits show a change as well as all of them."""
        model = dataclasses.replace(self.recipe, encoding=encoding).model
        if self.mode == "gradient" or model.output_vocab > model.input_vocab:
            return model
        return dataclasses.replace(model, output_vocab=min(model.output_vocab, 256))

    @property
    def floats(self) -> int:
        """Roughly, its parameters and attention weights, and the logits that a loss needs."""
        model, tokens = self.recipe.model_settings, self.recipe.tokens(self.size)
        layer = model.heads * tokens**2 + model.layer_weights
        per_id = model.width + (tokens if self.mode == "gradient" else 0)
        return model.layers * layer + self.recipe.large_vocab * per_id


def without_effect(
    recipe: Recipe, settings: EvalSettings, ablations: list[Ablation]
) -> list[Ablation]:
    """Those that change nothing in any trial. There are none if a trial is too large to run."""
    trials = _trials(recipe, settings)
    if any(trial.floats > _MOST_FLOATS for trial in trials):
        return []
    for trial in trials:
        try:
            ablations = ablations and _unchanged(trial, settings, ablations)
        except Exception:
            # A copy may not suit a method. A method's own bug is reported when its run fails.
            return []
    return ablations


def stream_chunks(task: TextTask) -> Iterator[Int[np.ndarray, "N"]]:
    """All the text, but for each stream's first and last token, which no query can tell apart."""
    for name in get_args(Stream):
        stream = task.tokens(name)[1:-1]
        for start in range(0, len(stream), _CHUNK):
            yield np.resize(stream[start : start + _CHUNK], _CHUNK).astype(np.int32)


def _trials(recipe: Recipe, settings: EvalSettings) -> list[Trial]:
    model, trained, tested = recipe.model_settings, recipe.trained, recipe.tested(settings)
    named = [layer for part in compose(recipe.encoding).parts for layer in part.layers or ()]
    few, thin = 1 + max(named, default=0), min(model.width, 16 * model.heads)

    def copy(layers: int, width: int) -> Recipe:
        exact = dataclasses.replace(model.resized(layers, width).without_dropout(), dtype="float32")
        return dataclasses.replace(recipe, model_settings=exact)

    small, longest = copy(few, thin), max([trained[-1], *tested], key=recipe.tokens)
    # A wide model is tried at its full depth and at its full width, but not at both.
    full = [copy(model.layers, thin)] + ([copy(few, model.width)] if thin < model.width else [])
    # Only a small copy at a short length can be run often enough to meet a rare step or draw.
    short = min(int(trained[-1]), 32) if isinstance(recipe.task, TextTask) else trained[-1]
    others = [min([trained[0], *tested], key=int)] if recipe.axis == "length" else tested
    return [
        Trial(small, longest, "glance"),
        *(Trial(one, longest, "test") for one in full),
        *(Trial(small.shifted(v), longest, "test") for v in settings.shifts_of(recipe.task)),
        Trial(small, short, "gradient"),
        *(Trial(one, trained[-1], "train") for one in full if one != small or short != trained[-1]),
        *(Trial(small, size, "test") for size in others if size != longest),
    ]


def _unchanged(trial: Trial, settings: EvalSettings, ablations: list[Ablation]) -> list[Ablation]:
    recipe = trial.recipe
    encodings = dict.fromkeys([recipe.encoding, *(e for a in ablations for e in a.encodings)])
    backbone = _noise(jax.eval_shape(lambda: trial.model(compose()).init(make_key(0))))
    noises = [_noise(parameter_shapes(encoding, recipe)) for encoding in encodings]

    @hasty_jit
    def outputs(backbone: Weights, noises: list[Weights], gain: Array, *draw: Any) -> list[Any]:
        def scaled(a: Array) -> Array:
            """Activations are near 1, since a saturated softmax would hide an effect."""
            return abs(gain) * a / recipe.model_settings.width**0.5 if a.ndim > 1 else 1 + 0.1 * a

        # Many parameters start at zero, where their method does nothing.
        def perturbed(a: Array, noise: Array) -> Array:
            return a + (0.05 * gain / abs(gain) * noise).astype(a.dtype)

        found, shared = [], jax.tree.map(scaled, backbone)
        for encoding, noise in zip(encodings, noises, strict=True):
            own = jax.tree.map(perturbed, encoding.init_all(make_key(0), recipe.model.dims), noise)
            weights = shared | {"encoding": {n: encoding.constrain(p) for n, p in own.items()}}
            found.append(_output(trial, settings, trial.model(encoding), weights, *draw))
        return found

    for gain, *draw in _draws(trial):
        arrays = jax.device_get(outputs(backbone, noises, gain, *draw))
        found = dict(zip(encodings, arrays, strict=True))
        ablations = [
            ablation
            for ablation in ablations
            if all(
                # Rounding errors grow with the attention logits.
                _agree(found[recipe.encoding], found[other], ablation.tolerance * gain**2)
                for other in ablation.encodings
            )
        ]
        if not ablations:
            break
    return ablations


def _draws(trial: Trial) -> Iterator[tuple[float, Example, int, int]]:
    """A gain, a batch of one example, a seed, and a step from all over the training."""
    recipe, task = trial.recipe, trial.recipe.task
    count = min(2 + _MOST_FLOATS // trial.floats, _MOST_EXAMPLES[trial.mode])
    batch = jax.device_get(hasty_jit(lambda: recipe.validation_batch(trial.size, count))())
    for seed, step in enumerate(np.linspace(0, recipe.train.steps - 1, count)):
        yield 1.0, some(batch, [seed % len(batch.tokens)]), seed, int(step)
    if trial.mode != "glance":
        return
    yield -_GAIN, batch, 0, 0
    if isinstance(task, TextTask):  # Every token of the corpus, however rare, inside a window.
        ids = functools.reduce(np.union1d, map(np.unique, stream_chunks(task)))
        length, tags_of = int(trial.size), hasty_jit(task.tags_of)
        for start in range(0, len(ids), max(length - 2, 1)):
            window = np.append(recipe.model.blank, np.resize(np.roll(ids, -start), length))
            tags = jax.tree.map(lambda tag: np.asarray(tag)[None], tags_of(window))
            yield 1.0, dataclasses.replace(batch, tokens=window[None], tags=tags), 0, 0


def _output(
    trial: Trial, settings: EvalSettings, model: Model, weights: Weights, batch: Example,
    seed: Array, step: Array,
) -> Any:  # fmt: skip
    recipe = dataclasses.replace(trial.recipe, encoding=model.encoding)
    size, key = trial.size, make_key(seed)
    if trial.mode == "gradient":  # It shows what acts through the loss or the backward pass.
        loss = functools.partial(batch_loss, recipe, size, batch=batch, key=key, step=step)
        return jax.value_and_grad(loss, has_aux=True)(weights)
    example, train = some(batch, 0), trial.mode != "test"
    keys: Any = {"key": key, "example_key": derive(key, "example"), "step": step}
    random = train or settings.random_positions
    ctx = Context.of(example, model.dims, train=train, random_positions=random, **keys)
    return model.logits(weights, example, ctx, recipe.answer_slots(size))


def parameter_shapes(encoding: Encoding, recipe: Recipe) -> Weights:
    return jax.eval_shape(lambda: encoding.init_all(make_key(0), recipe.model.dims))


def _noise(shapes: Weights) -> Weights:
    """Drawn by name, so that a parameter gets the same with any partners."""

    def draw(path: Any, like: Any) -> np.ndarray:
        random = np.random.default_rng(zlib.crc32(jax.tree_util.keystr(path).encode()))
        return random.standard_normal(like.shape, np.float32)

    return jax.device_put(jax.tree.map_with_path(draw, shapes))


def _agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    """In the arrays that both have. NaN agrees with nothing."""
    a, b = (dict(jax.tree.leaves_with_path(tree)) for tree in (ours, theirs))
    x, y = (np.concatenate([np.ravel(one[path]) for path in a if path in b]) for one in (a, b))
    return bool(abs(x - y).max() <= tolerance * abs(x).max())
