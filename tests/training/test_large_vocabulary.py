"""Tens of thousands of ids give the same numbers as a few would, in less memory."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pe_research.core import make_key
from pe_research.encodings import parse_encoding
from pe_research.models import ModelSettings, transformer
from pe_research.tasks import TextTask
from pe_research.training import evaluation, memory
from pe_research.training.data import per_example
from pe_research.training.modalities import make_recipe
from pe_research.training.modalities import text as text_modality
from pe_research.training.modalities.text import text_example
from pe_research.training.settings import EvalSettings, TrainSettings
from pe_research.training.step import batch_loss
from pe_research.training.step_options import StepOptions

VOCAB = 50_000
PLACE = np.zeros(4, np.int32)


@dataclasses.dataclass(frozen=True)
class Words(TextTask):
    token_bytes = np.ones(VOCAB, int)
    ends_sentence = np.zeros(VOCAB, bool)


@pytest.fixture(scope="module")
def recipe():
    model = ModelSettings(kind="decoder", layers=1, width=8, heads=1, dropout=0.0)
    train = TrainSettings(batch_size=8, max_length=256)
    return make_recipe(Words(), parse_encoding("none"), model, train)


def scorer(recipe, length=11):
    known = recipe, EvalSettings(), length, StepOptions()

    def score(weights, windows, place):
        return evaluation.score_batch(*known, weights, recipe.lay_out(windows), place)

    return jax.jit(score)


def shapes(recipe):
    return jax.eval_shape(lambda: recipe.model.init(make_key(0)))


def test_a_gather_and_a_head_in_blocks_change_no_score(recipe, monkeypatch):
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda a: rng.normal(size=a.shape).astype(a.dtype), shapes(recipe))
    windows = rng.integers(VOCAB, size=(2, 11))
    windows[:, ::3] = 7
    weights["head"]["bias"][7] = 30  # So that some are right.
    monkeypatch.setattr(text_modality, "HEAD_BLOCK", 2 * 4 * VOCAB)
    found = scorer(recipe)(weights, windows, PLACE)
    monkeypatch.setattr(transformer, "LARGE_VOCAB", 2 * VOCAB)
    monkeypatch.setattr(type(recipe), "large_vocab", 0)
    np.testing.assert_allclose(found, scorer(recipe)(weights, windows, PLACE), atol=1e-4)
    assert 0 < found[:, 1].mean() < 1


def test_scoring_holds_no_array_of_length_by_vocabulary(recipe):
    window = np.zeros((1, 32_768), np.int32)
    program = scorer(recipe, window.size).lower(shapes(recipe), window, PLACE).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * window.size * VOCAB / 10


@pytest.mark.slow
def test_the_estimate_for_training_counts_the_logits(recipe):
    def loss(weights, windows):
        example = functools.partial(text_example, recipe.task, recipe.model.blank)
        batch = jax.vmap(example, 0, per_example())(windows)
        return batch_loss(recipe, 256, weights, batch, make_key(0), 0)[0]

    program = jax.jit(jax.grad(loss)).lower(shapes(recipe), np.zeros((8, 256), np.int32)).compile()
    assert 0.5 < memory.training_bytes(recipe) / program.memory_analysis().temp_size_in_bytes < 2
