"""The ViT, its batches, its configs and its sweeps."""

import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
from needs import require_fashion_mnist
from tiny import VIT, members_of

from pe_research.cli import main
from pe_research.core import Context, Dims, make_key
from pe_research.errors import UsageError
from pe_research.sweep import run_sweep
from pe_research.sweep.expansion import expand
from pe_research.tasks.vision.three_cell import ThreeCell
from pe_research.training import host
from pe_research.training.devices import DeviceBudget
from pe_research.training.modalities.images import patches_of
from pe_research.training.population import Population
from pe_research.training.settings import TrainSettings


def test_patches_and_their_coordinates_are_in_the_same_order():
    rows, columns = np.indices((4, 6)) // 2
    patches = patches_of(np.stack([rows, columns], -1), 2)
    ctx = Context.on_grid((2, 3), Dims(width=8, heads=1, axes=2, class_token=True))
    assert ctx.keys.coords[1 + 3].tolist() == [1, 0] and ctx.is_patch.tolist() == [0] + [1] * 6
    np.testing.assert_array_equal(ctx.from_grid(patches), np.tile(ctx.keys.coords, 4))
    np.testing.assert_array_equal(ctx.to_grid(ctx.from_grid(patches)), patches)


def test_crops_and_flips_give_every_shift_and_mirror_image():
    images = np.zeros((400, 5, 7, 1), np.uint8)
    images[:, 2, 1] = 255
    recipe = expand(VIT).runs[0].recipe()
    recipe = dataclasses.replace(recipe, train=TrainSettings(crop=1, flip=True))
    keys = jax.random.split(make_key(0), 400)
    moved, _ = jax.jit(jax.vmap(recipe.augmented))(keys, images, np.zeros(400))
    places = {tuple(place[1:3]) for place in np.argwhere(moved).tolist()}
    assert places == {(row, column) for row in (1, 2, 3) for column in (0, 1, 2, 4, 5, 6)}


@pytest.mark.parametrize("pool", ["mean", "class"])
def test_only_an_encoding_tells_a_vit_where_patches_are_and_nothing_tells_it_labels(pool):
    images = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    moved = np.stack([images, images, np.roll(images, (2, 4), (0, 1))])
    labels = np.arange(18).reshape(3, 6) // 6 % 2
    for encoding, is_blind in [("none", True), ("learnable_fourier", False)]:
        changes = {"encoding": encoding, "model.pool": pool, "model.dropout": 0.0}
        recipe = expand(VIT, changes).runs[0].recipe()

        def logits(image, label, recipe=recipe):
            key = make_key(0)
            example = recipe.example(image, label)
            ctx = Context.of(example, recipe.model.dims, key=key, example_key=key)
            return recipe.model.logits(recipe.model.init(key), example, ctx, 6)

        plain, relabelled, rolled = jax.jit(jax.vmap(logits))(moved, labels)
        np.testing.assert_allclose(plain, relabelled, atol=1e-6)
        assert np.allclose(plain, rolled, atol=1e-5) == is_blind


def test_a_member_trains_as_it_would_alone_whatever_the_chunks(monkeypatch):
    recipe = expand(VIT).runs[0].recipe()

    def losses(seeds, *stops):
        population = Population(recipe, members_of(seeds), (8,), DeviceBudget(1e9))
        state, found = population.initial_state(), []
        for start, stop in zip((0, *stops), stops, strict=False):
            state, metrics = population.train(state, start, stop)
            found.append(metrics.loss)
        return np.concatenate(found, 1)

    together = losses([3, 5, 3], 12)
    monkeypatch.setattr(host, "CHUNK_BYTES", 2 * 8 * 8 * 8 * 3)  # Two steps.
    np.testing.assert_allclose(together[1], losses([5], 5, 12)[0], atol=1e-5)
    np.testing.assert_allclose(together[0], together[2], atol=1e-6)
    assert abs(together[0] - together[1]).min() > 1e-4


def test_a_sweep_scores_each_way_of_growing_where_it_applies(tmp_path, trained, monkeypatch):
    curves = run_sweep(VIT, tmp_path, workers=1).curves
    assert set(curves.axis) == {"resolution"}
    loss = curves.query("metric == 'loss' and split == 'test' and seed == 0")
    places = zip(loss.protocol.str.split().str[0], loss.x, loss.x2.fillna(0), strict=True)
    values = dict(zip(places, loss.value, strict=True))
    shown = [("resize", 4, 0), *((g, 8, width) for g in ("resize", "canvas") for width in (0, 12))]
    assert sorted(values) == sorted(shown) and len(set(values.values())) == 4
    assert values["resize", 8, 0] == values["canvas", 8, 0]

    trained.clear()
    assert 6 in run_sweep(VIT, tmp_path, {"eval.resolutions": 6}).curves.x.values and not trained

    monkeypatch.setattr(ThreeCell, "fingerprint", "other data")
    results = run_sweep(VIT, tmp_path, workers=1)
    assert results.runs.run_id.nunique() == 4 and set(results.scores.scored) == {2}
    assert pd.read_csv(tmp_path / "curves.csv")["task.data"].nunique(dropna=False) == 2


@pytest.mark.parametrize("spelling", ["8x12", "8 X 12", "8\u00d712", [8, 12], (8.0, 12)])
def test_resolutions_have_one_form(spelling):
    sweep = expand(VIT, {"train.resolution": spelling, "eval.resolutions": [spelling, "8x8", 8]})
    assert sweep.runs == expand(VIT, {"train.resolution": "8x12"}).runs
    assert sweep.evaluation.resolutions == (8, "8x12")
    assert expand(json.loads(json.dumps(sweep.config))) == sweep


def test_resolutions_on_the_command_line(tmp_path, capsys):
    (tmp_path / "vit.json").write_text(json.dumps(VIT))
    flags = [f"--config={tmp_path}/vit.json", "--config.eval.resolutions=8,8x12,12x8"]
    assert main(["plan", *flags, "--config.train.resolution=8x10"]) == 0
    assert "3 to score" in capsys.readouterr().out


def test_the_default_resolutions_have_whole_patches_and_the_same_proportions():
    sweep = expand(VIT, {"train.resolution": "10x20", "eval.resolutions": None})
    assert sweep.evaluation.resolutions == ("6x12", "10x20", "16x32", "20x40")
    changes = {"train.resolution": 28, "eval.resolutions": None, "sweep.model.patch": [4, 7]}
    assert expand(VIT, changes).evaluation.resolutions == (28, 56)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.resolution": 9}, r"train.resolution has 9, which model.patch \(2\).*such as 10"),
        ({"eval.resolutions": ["8x13"]}, "eval.resolutions has 8x13.*such as 14"),
        ({"eval.resolutions": ["8x"]}, "must be a side such as 28"),
        ({"eval.resolutions": [[8, 8, 8]]}, "must be a side such as 28"),
        ({"eval.resolutions": [0]}, "from 1 to"),
        ({"eval.resolutions": []}, "is empty"),
        ({"eval.resolutions": [2**13]}, "over the limit"),
        ({"eval.growth": "canvas"}, "A canvas of 4 cannot hold"),
        ({"eval.lengths": [5]}, "eval.lengths has no effect"),
        ({"train.max_length": 5}, "train.max_length has no effect"),
        ({"train.flip": True}, "would make the labels of three_cell wrong"),
        ({"train.resolution": 6}, "needs 4 patches"),
        ({"task": "arrow"}, "model.patch to be 4"),
        ({"task": "absolute_place(regions=5)"}, "from 2 to the 4 patches"),
        ({"task": "bucket_sort"}, "not for a model of kind 'vit'"),
        ({"model.kind": "encoder", "eval.resolutions": None}, "Set model.kind to 'vit'"),
        ({"encoding": "cope"}, "cope is for sequences"),
    ],
)
def test_a_mistake_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        expand(VIT, changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"model.pool": "class"},
        {"train.crop": 2},
        {"eval.resolutions": 8},
        {"eval.growth": "resize"},
    ],
)
def test_a_setting_for_images_is_refused_for_sequences(changes):
    with pytest.raises(UsageError, match="has no effect"):
        expand("quickstart", changes)


@pytest.mark.slow
def test_three_cell_needs_an_encoding(tmp_path):
    changes = {"seed": 0, "train.steps": 400, "train.resolution": 8, "eval.resolutions": 8}
    results = run_sweep("three_cell", tmp_path, changes | {"eval.growth": "resize"}, workers=1)
    scores = results.scores.set_index("encoding")
    above_chance = scores.in_distribution_mean - scores.chance
    assert abs(above_chance["none"]) < 0.03 and above_chance["rope_mixed"] > 0.15


@pytest.mark.slow
def test_a_vit_learns_the_real_fashion_mnist(tmp_path):
    require_fashion_mnist()
    assert len({run.settings["encoding"] for run in expand("fashion_mnist").runs}) >= 6
    changes = {"seed": 0, "encoding": "learned_2d", "train.steps": 200, "train.flip": True}
    changes |= {"train.warmup_steps": 10, "eval.resolutions": 28, "eval.examples": 512}
    scores = run_sweep("fashion_mnist", tmp_path, changes, workers=1).scores
    assert scores.in_distribution_mean.min() > 0.6 and set(scores.chance) == {0.1}
