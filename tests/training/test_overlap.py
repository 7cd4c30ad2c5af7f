"""The share of test examples that were trained on, against sets of the examples themselves."""

import jax
import noise_text
import numpy as np
import pytest
from tiny import VIT, recipe_of

from pe_research.core import make_key
from pe_research.sweep.expansion import expand
from pe_research.training import overlap
from pe_research.training.data import lengths_between
from pe_research.training.modalities.sequences import SequenceSampler
from pe_research.training.overlap import seen_in_training
from pe_research.training.settings import EvalSettings


@pytest.mark.parametrize(
    "task", ["bucket_sort", pytest.param("modular_arithmetic", marks=pytest.mark.slow)]
)
def test_each_seed_has_the_share_of_its_own_batches_so_far(task):
    """In modular_arithmetic, lengths 3 and 4 pose the same problems."""
    recipe = recipe_of(task=task, train__steps=40)
    settings = EvalSettings(lengths=(1, 4, 9), examples=20, batch_size=8, seed=2)
    draw = jax.jit(SequenceSampler.of(recipe, 6, 20).batch)

    def examples(key, n, count):
        batch = jax.device_get(draw(key, np.int32(n)))
        return [tuple(row) for row in batch.tokens[:count, : batch.length].tolist()]

    lengths, shares = lengths_between(recipe.train, 0, 40), set()
    for step in (9, 40):
        found = seen_in_training(recipe, settings, [5, 1, 5], step)
        assert found.keys() == {(split, n) for split in ("validation", "test") for n in (1, 4)}
        for member, seed in enumerate([5, 1, 5]):
            batches = [examples(make_key(seed, "train", s), lengths[s], 8) for s in range(step)]
            seen = {example for batch in batches for example in batch}
            for (split, n), share in found.items():
                tested = examples(make_key(2, "evaluation", int(split == "test"), n), n, 20)
                assert share[member] == np.mean([example in seen for example in tested])
                shares.add(share[member])
    assert 1 in shares and len(shares) > 3


def test_the_replay_stops_when_all_are_seen_or_the_examples_never_repeat(monkeypatch):
    steps, batch_at = [], overlap.batch_at
    monkeypatch.setattr(overlap, "batch_at", lambda *at: steps.append(0) or batch_at(*at))
    recipe = recipe_of(train__steps=10**5, train__max_length=60, train__batch_size=128)
    found = seen_in_training(recipe, EvalSettings(lengths=(3, 60), splits=("test",)), [0], 10**5)
    assert found == {("test", 3): 1, ("test", 60): 0}
    assert len(steps) < 10**5 / 60 / 4


def test_graphs_that_differ_only_in_their_edges_are_different_examples():
    recipe = recipe_of(task="reachability", encoding="none", train__max_length=9, train__steps=60)
    found = seen_in_training(recipe, EvalSettings(lengths=(3, 9), examples=64), [0], 60)
    assert found["test", 3] > 0.9 and found["test", 9] == 0


def test_drawn_images_have_the_share_of_their_batches():
    sweep = expand(VIT, {"train.steps": 200})
    recipe = sweep.runs[0].recipe()

    def images(split, seed, count, stop):
        batches = (recipe.load(split, seed, n, count, 8, None) for n in range(0, stop, count))
        return [image.tobytes() for drawn, _ in batches for image in drawn][:stop]

    seen = set(images("train", 4, 8, 1600))
    share = np.mean([image in seen for image in images("test", 0, 16, 24)])
    assert 0 < share == seen_in_training(recipe, sweep.evaluation, [4], 200)["test", 8] < 1


def test_a_field_has_seen_its_training_grid_and_text_has_no_share():
    sweep = expand({"task": "chirp", "encoding": "none", "model.kind": "field", "train.steps": 9})
    found = seen_in_training(sweep.runs[0].recipe(), sweep.evaluation, [0], 9)
    assert found == {("validation", 28): 1, ("test", 28): 1}
    assert not seen_in_training(noise_text.recipe_of(), EvalSettings(lengths=(8,)), [0], 9)
