"""Scores a population of language models, on the same tokens at every length."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from pe_research.core import Context, Example
from pe_research.models import Model, Weights
from pe_research.training.data import per_example
from pe_research.training.devices import Placement, Program
from pe_research.training.evaluation import Evaluator, Score, for_each_example
from pe_research.training.feeds import SPLITS, Place
from pe_research.training.recipe import Extent
from pe_research.training.settings import EvalSettings, Split, Windowing
from pe_research.training.tactics import Tactics
from pe_research.training.text import TextRecipe, text_example
from pe_research.training.windows import windows

POSITION_BINS = 32
HEAD_BLOCK = 2**23  # Logits of a large vocabulary that one member holds at a time.

# For each member and each position in the window: nats, tokens right, bytes, tokens, and the
# bigram's nats.
Sums = Float[np.ndarray, "P 5 n"]


def score_windows(
    recipe: TextRecipe,
    settings: EvalSettings,
    length: int,
    tactics: Tactics,
    weights: Weights,
    tokens: Int[Array, "B n"],
    place: Place,
) -> Float[Array, "B 2 n"]:
    """Each token's loss in nats, and whether it was the likeliest."""
    size = tactics.scoring_micro_batch(recipe, length, len(tokens))

    def judge(model: Model, weights: Weights, example: Example, ctx: Context) -> Array:
        window = example.tokens[-length:]
        if not recipe.large_vocab:
            return _judged(model.logits(weights, example, ctx, length), window)
        logits = model.logits_by_slot(weights, example, ctx, length)
        rows = max(1, HEAD_BLOCK // (size * model.output_vocab))
        slots = jnp.arange(length)
        return jax.lax.map(lambda at: _judged(logits(at), window[at]), slots, batch_size=rows).T

    lay_out = functools.partial(text_example, recipe.task, recipe.model.blank)
    batch = jax.vmap(lay_out, 0, per_example())(tokens)
    return for_each_example(recipe, settings, length, size, judge, weights, batch, place)


def _judged(logits: Float[Array, "*n vocab"], targets: Int[Array, "*n"]) -> Float[Array, "2 *n"]:
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return jnp.stack([loss, logits.argmax(-1) == targets])


class TextEvaluator(Evaluator):
    """A length's program serves every way of laying windows."""

    recipe: TextRecipe
    score_batch = staticmethod(score_windows)

    def score(
        self,
        weights: Weights,
        extents: Sequence[Extent],
        report: Callable[[Extent], None] = lambda _: None,
        way: Any = "non_overlapping",
    ) -> list[Score]:
        """Non-overlapping windows also give a score for each run of positions."""
        scores = []
        for length in map(int, extents):
            program = self.program(weights, length)
            for split in self.settings.splits:
                of_parts = functools.partial(self._sums, program, split, length, way, report)
                sums = program.placement.collect(of_parts, weights)
                scores.append(Score(split, length, _metrics(sums)))
                if way == "non_overlapping":
                    scores += _by_position(sums, split)
        return scores

    def _sums(
        self,
        program: Program,
        split: Split,
        length: int,
        way: Windowing,
        report: Callable[[Extent], None],
        parts: list[Weights],
    ) -> Float[np.ndarray, "parts P 5 n"]:
        task, settings = self.recipe.task, self.settings
        size = self.recipe.scoring_batch(length, settings)
        stream, index = task.tokens(split), np.arange(length)
        ends, counts = windows(way, length, self.recipe.span(settings), settings)
        sums = np.zeros((len(parts), program.placement.size, 5, length))
        for first in range(0, len(ends), size):
            filler = (0, max(first + size - len(ends), 0))
            end, count = (np.pad(a[first : first + size], filler)[:, None] for a in (ends, counts))
            slots = len(stream) - end - length + index
            batch = np.asarray(stream[slots], np.int32)
            place = np.array([settings.seed, SPLITS.index(split), length, first], np.int32)
            results = np.asarray(program.map(parts, repeat(batch), repeat(place)), np.float64)
            bigram = task.bigram(stream[np.maximum(slots - 1, 0)], batch)
            shared = np.stack([task.token_bytes[batch], np.ones(batch.shape), bigram], 1)
            scored = (index >= length - count)[:, None]
            sums[:, :, :2] += results.sum(2, where=scored)
            sums[:, :, 2:] += shared.sum(0, where=scored)
            report(length)
        return sums

    def _batch_shapes(self, bucket: Extent, size: int, placement: Placement) -> Any:
        return jax.ShapeDtypeStruct((size, bucket), np.int32, sharding=placement.sharding("batch"))


def _metrics(sums: Sums) -> dict[str, Float[np.ndarray, "P"]]:
    nats, right, size, tokens, bigram = sums.sum(-1).T
    with np.errstate(over="ignore"):
        perplexity = np.exp(nats / tokens)
    return {
        "loss": nats / tokens,
        "perplexity": perplexity,
        "bits_per_byte": nats / size / math.log(2),
        "accuracy": right / tokens,
        "bigram_bits_per_byte": bigram / size / math.log(2),
    }


def _by_position(sums: Sums, split: Split) -> Iterator[Score]:
    """Each run of positions is named by its last, counted from 1."""
    length = sums.shape[-1]
    width = -(-length // POSITION_BINS)
    for first in range(0, length, width):
        metrics = _metrics(sums[..., first : first + width])
        kept = {name: metrics[name] for name in ("loss", "bits_per_byte")}
        yield Score(split, length, kept, position=min(first + width, length))
