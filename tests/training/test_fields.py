"""Coordinate networks: their points, their scores and their report."""

import jax
import numpy as np
import pytest
from PIL import Image

from pe_research.core import Context, make_key
from pe_research.errors import UsageError
from pe_research.sweep import inspect, load, run_sweep
from pe_research.sweep.expansion import expand
from pe_research.tasks import parse_task
from pe_research.training.frozen import unless_frozen
from pe_research.training.modalities.fields import PointSampler

FIELD = {
    "task": "chirp(cycles=6)",
    "encoding": "shifted_basis(sigma=0.03, centres=64)",
    "model": {"kind": "field", "layers": 1, "width": 32},
    "train": {"steps": 300, "batch_size": 32, "resolution": 32, "learning_rate": 0.01},
    "eval": {"resolutions": [32, 64], "examples": 4096, "batch_size": 4096},
}


def points(grid, half):
    source = PointSampler(parse_task("rings"), grid, (2, 2), 2048)
    batch = jax.device_get(jax.jit(source.batch)(make_key(0), half))
    return set(map(tuple, np.round(batch.points[batch.scored], 4)))


def test_training_validation_and_test_points_are_apart():
    trained, validation, test = points((2, 2), 0), points((6, 6), 0), points((6, 6), 1)
    assert trained == {(a, b) for a in (0.25, 0.75) for b in (0.25, 0.75)}
    assert len(trained | validation | test) == len(trained) + len(validation) + len(test) == 36


def test_a_picture_has_its_pixels_at_their_centres(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(2, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(pixels[::-1]).save(tmp_path / "b.png")
    task, other = (parse_task(f"picture(path='{tmp_path}/{name}.png')") for name in "ab")
    np.testing.assert_allclose(task.value(np.array([0.75, 0.375])), pixels[1, 1] / 255, atol=1e-6)
    assert task.fingerprint != other.fingerprint


def test_a_ray_s_code_is_its_direction_and_moment():
    recipe = expand(FIELD, {"task": "globe", "encoding": "plucker"}).runs[0].recipe()
    tags = recipe.task.point_tags(np.array([0.4, 0.6, 0.3], np.float32))
    hit = tags["origin"] + tags["depth"] * tags["direction"]
    assert np.linalg.norm(hit) == pytest.approx(1, abs=1e-5)
    ctx = Context.at(np.zeros((1, 3)), recipe.model.dims)
    code = recipe.encoding.parts[0].features(
        {}, ctx.with_keys(tags={n: t[None] for n, t in tags.items()})
    )
    np.testing.assert_allclose(
        code[0], [*tags["direction"], *np.cross(hit, tags["direction"])], atol=1e-5
    )


def test_a_field_is_fitted_scored_reported_and_inspected(tmp_path):
    results = run_sweep(FIELD, tmp_path, workers=1)
    (row,), run_id = results.scores.to_dict("records"), results.runs.run_id[0]
    assert row["extrapolation_mean"] > row["chance"] + 10 and np.isnan(row["solved"])
    assert row["chance"] == pytest.approx(-10 * np.log10(0.4**2 / 2), abs=1)

    x = (np.arange(1, 64, 2)[:, None] + 0.5) / 64
    errors = load(tmp_path, run_id).apply(x) - (0.5 + 0.4 * np.sin(6 * np.pi * x**2))
    assert row["extrapolation_mean"] == pytest.approx(-10 * np.log10(np.mean(errors**2)), abs=0.5)
    page = (tmp_path / "report.html").read_text()
    assert "PSNR in dB" in page and "training length" not in page

    found = inspect(tmp_path, run_id)
    assert found.figures.keys() == {"fitted_field", "distance_preservation"} and not found.skipped
    table = found.tables["distance_preservation"]
    expected = np.exp(-((table.points_apart / 32) ** 2) / (4 * 0.03**2))
    np.testing.assert_allclose(table.cosine, expected, atol=0.02)


@pytest.mark.parametrize(
    ("only", "layer"),
    [("embedding", "input"), ("mlp", "block0"), ("head", "head"), ("shifted_basis", "encoding")],
)
def test_only_some_weights_train(only, layer):
    recipe = expand(FIELD, {"train.only": only}).runs[0].recipe()
    shapes = jax.eval_shape(recipe.model.init, make_key(0))
    free = unless_frozen(recipe, *(jax.tree.map(lambda _, n=n: n, shapes) for n in (1, 0)))
    assert {name for name, tree in free.items() if any(jax.tree.leaves(tree))} == {layer}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"encoding": "rope"}, "is for a Transformer"),
        ({"encoding": "spder+poly"}, "each replaces `activation`"),
        ({"encoding": "fourier+spder"}, "each make a field's first layer"),
        ({"encoding": "hierarchical+spder"}, "each make a field's first layer"),
        ({"encoding": "progressive+fourier"}, "each make a field's first layer"),
        ({"encoding": "plucker"}, "needs the tag 'origin'"),
        ({"model.heads": 2}, "model.heads has no effect"),
        ({"eval.growth": ["canvas"]}, "eval.growth has no effect"),
        ({"train.resolution": 96}, "Every point at resolution 32 is a training point"),
        ({"task": "picture"}, "Name an image file"),
        ({"task": "picture(path='absent.png')"}, "Cannot read absent.png"),
        ({"task": "bucket_sort"}, "Set model.kind to 'encoder' or 'decoder'"),
    ],
)
def test_refusals(changes, words):
    with pytest.raises(UsageError, match=words):
        expand(FIELD, changes)
