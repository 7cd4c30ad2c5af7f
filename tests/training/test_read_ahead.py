"""Images that are slow to load are read ahead of the training, and are the same images."""

import collections
import threading

import jax
import numpy as np
import pytest
from pictures import classes, noise, write
from PIL import Image
from tiny import VIT

from pe_research.sweep.expansion import expand
from pe_research.tasks.image_task import resized
from pe_research.tasks.vision.data import index
from pe_research.training import host
from pe_research.training.devices import DeviceBudget, Placement
from pe_research.training.modalities.images import ImageRecipe
from pe_research.training.read_ahead import reader


class Loads:
    """A load that says which batch it is, and counts its calls."""

    def __init__(self, broken=()):
        self.calls, self.broken, self.changed = collections.Counter(), broken, threading.Condition()

    def __call__(self, seed, step):
        with self.changed:
            self.calls[seed, step] += 1
            self.changed.notify_all()
        if step in self.broken:
            raise OSError(f"step {step}")
        return (np.array([seed, step]),)

    def wait_for(self, *places):
        with self.changed:
            assert self.changed.wait_for(lambda: all(p in self.calls for p in places), 60)


def assert_reads(source, seeds, first, stop):
    found = source.read(seeds, range(first, stop))
    assert {seed: np.array(chunk)[:, 0].tolist() for seed, chunk in found.items()} == {
        seed: [[seed, step] for step in range(first, stop)] for seed in seeds
    }


def test_the_next_chunk_is_read_unasked_and_no_batch_twice():
    source = reader(loads := Loads(), 14, 4, 2)
    assert_reads(source, [5, 6], 0, 4)
    loads.wait_for((5, 7), (6, 7))
    assert max(step for _, step in loads.calls) == 7
    # The seeds one by one and again, as on a CPU; a pause within a chunk; and the end.
    for seeds, first, stop in [
        ([5], 4, 8),
        ([6], 4, 8),
        ([5], 4, 8),
        ([5, 6], 6, 10),
        ([5, 6], 10, 14),
    ]:
        assert_reads(source, seeds, first, stop)
    assert loads.calls == {(seed, step): 1 for seed in (5, 6) for step in range(14)}


def test_any_order_of_steps_and_seeds_gives_the_right_batches():
    source, random = reader(Loads(), 20, 4, 2), np.random.default_rng(0)
    for _ in range(60):
        first = int(random.integers(22))
        seeds = random.choice(3, random.integers(1, 3), replace=False).tolist()
        assert_reads(source, seeds, first, first + int(random.integers(1, 5)))
        assert len(source._streams) <= 2


def test_a_fault_is_raised_at_its_own_step_and_shifts_no_later_one():
    source = reader(loads := Loads(broken=[5]), 20, 4, 1)
    assert_reads(source, [0], 0, 4)
    with pytest.raises(OSError, match="step 5"):
        source.read([0], range(4, 8))
    loads.broken = []
    assert_reads(source, [0], 4, 8)


def test_one_batch_is_spread_over_all_threads(monkeypatch):
    monkeypatch.setattr(index, "core_count", lambda: 16)
    assert list(index.in_blocks(len, range(340))) == [22] * 15 + [10]


@pytest.mark.parametrize("method", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("box", [None, (1.5, 2.25, 30.0, 20.5)])
def test_colours_scale_together_as_they_do_apart(method, box):
    image = noise(1, 37, 50, 3)[0]
    for shape in [(8, 12), (64, 41)]:
        apart = [resized(image[..., [channel]], shape, method, box) for channel in range(3)]
        np.testing.assert_array_equal(resized(image, shape, method, box), np.dstack(apart))


@pytest.mark.parametrize(
    ("memory", "changes", "reads_ahead"),
    [
        ("1", {}, False),
        ("0", {}, True),
        ("1", {"train.color_jitter": 0.3}, True),
        ("0", {"train.min_crop_area": 0.3, "train.augment_repeats": 3}, True),
    ],
)
def test_a_feed_that_reads_ahead_gives_the_same_examples(
    memory, changes, reads_ahead, tmp_path, monkeypatch
):
    monkeypatch.setenv("PE_RESEARCH_IMAGE_MEMORY_MB", memory)
    monkeypatch.setattr(host, "CHUNK_STEPS", 4)
    task = f"images(path={write(tmp_path, classes({'cat': 20, 'dog': 20}))!r})"
    recipe = expand(VIT, {"task": task, "eval.examples": 2} | changes).runs[0].recipe()
    assert recipe.reads_ahead == reads_ahead
    feed = recipe.training_feed(Placement.of(1, 8, DeviceBudget(1e9)))

    def chunks():
        made = [feed.make(np.int32([3]), first, first + 4) for first in (0, 4, 6)]
        return jax.tree.leaves([(chunk.patches, chunk.tokens) for chunk in made])

    ahead = chunks()
    monkeypatch.setattr(ImageRecipe, "reads_ahead", not reads_ahead)
    for found, expected in zip(ahead, chunks(), strict=True):
        np.testing.assert_array_equal(found, expected)
