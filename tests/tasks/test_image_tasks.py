"""Generated pictures, against plain solvers that see only the pixels."""

import collections
import itertools

import numpy as np
import pytest

from pe_research.tasks import ImageTask, Labelled, View, parse_task

PATCH, TRAINED = 4, (24, 28)
VIEWS = [View(TRAINED, TRAINED, PATCH), View(TRAINED, (56, 36), PATCH, "canvas")]


def cells(image):
    """Each patch that is not black, by its row and column."""
    corners = itertools.product(*(range(0, side, PATCH) for side in image.shape[:2]))
    patches = {(y // PATCH, x // PATCH): image[y : y + PATCH, x : x + PATCH] for y, x in corners}
    return {cell: patch for cell, patch in patches.items() if patch.any()}


def three_cell(image):
    by_colour = {int(patch[0, 0].argmax()): cell for cell, patch in cells(image).items()}
    (yr, xr), (yg, xg), (yb, xb) = (by_colour[colour] for colour in range(3))
    green, blue = abs(complex(xg - xr, yg - yr)), abs(complex(xb - xr, yb - yr))
    turn = (complex(xg - xr, yg - yr).conjugate() * complex(xb - xr, yb - yr)).imag
    assert turn
    a_green, a_blue = abs((yr + yg) * (xg - xr)) / 2, abs((yr + yb) * (xb - xr)) / 2
    last_row, last_column = (side // PATCH - 1 for side in image.shape[:2])
    outside = xr + xg + xb > last_column and yr + yg + yb > last_row
    farther = [green > blue + 1e-9, blue > green + 1e-9]
    return [*farther, turn > 0, a_green > a_blue, a_blue > a_green, outside]


def absolute_place(image):
    middle = np.argwhere(image[..., 0]).mean(0) + 0.5
    row, column = (3 * middle / image.shape[:2]).astype(int)
    return [3 * row + column]


def arrow(image):
    # A disc's weight is in the middle of its patch, and an arrowhead's behind the middle.
    lean = {c: 1.5 - np.argwhere(p[..., 0]).mean(0) for c, p in cells(image).items()}
    disc, head = sorted(lean, key=lambda cell: abs(lean[cell]).sum())
    apart = np.subtract(disc, head)
    assert not lean[disc].any() and abs(apart).max() >= 3
    return [(np.sign(apart) == np.sign(lean[head])).all()]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("solve", [three_cell, absolute_place, arrow])
def test_labels_agree_with_the_pixels_and_chance_with_the_labels(solve, view):
    task = parse_task(solve.__name__)
    images, labels = task.batch("train", 0, 0, 3000, view)
    assert images.shape == (3000, *view.shown, task.channels) and images.dtype == np.uint8
    assert [list(map(int, solve(image))) for image in images[:300]] == labels[:300].tolist()
    if view.shown == TRAINED:
        commonest = [max(collections.Counter(column).values()) / 3000 for column in labels.T]
        assert np.mean(commonest) == pytest.approx(task.chance_in(view), abs=0.025)


def test_neither_the_looks_nor_the_place_of_an_arrow_tell_the_answer():
    images, labels = parse_task("arrow").batch("train", 0, 0, 6000, View((20, 20), (20, 20), PATCH))
    by_arrow = collections.defaultdict(list)
    for image, label in zip(images, labels[:, 0], strict=True):
        place, patch = min(cells(image).items(), key=lambda item: np.array_equal(*mirrors(item[1])))
        by_arrow[place, patch.tobytes()].append(label)
    assert len({looks for _, looks in by_arrow}) == 4
    best_guesses = sum(max(sum(seen), len(seen) - sum(seen)) for seen in by_arrow.values())
    assert best_guesses < 0.55 * len(images)


def mirrors(patch):
    return patch, patch[::-1, ::-1]


def test_resizing_grows_the_same_scene_and_a_canvas_keeps_the_size_of_objects():
    task = parse_task("absolute_place")
    plain, large, canvas = (
        task.batch("test", 0, 0, 20, View(TRAINED, shown, PATCH, growth))
        for shown, growth in [(TRAINED, "resize"), ((48, 84), "resize"), ((48, 84), "canvas")]
    )
    assert (plain.labels == large.labels).all()
    assert [absolute_place(image) for image in large.images] == plain.labels.tolist()
    ink = [batch.images.sum((1, 2, 3)) / 255 for batch in (plain, large, canvas)]
    np.testing.assert_allclose(ink, np.array([[16], [96], [16]]).repeat(20, 1), rtol=0.01)


def test_a_task_that_draws_is_told_its_split():
    streams = ["train", "validation", "test"]

    class Telling(ImageTask):
        def draw(self, random, count, shape, view):
            labels = np.full((count, 1), streams.index(self.split))
            return Labelled(np.zeros((count, *shape, 1), np.uint8), labels)

    for view in VIEWS:
        assert [Telling().batch(s, 0, 0, 1, view).labels.item() for s in streams] == [0, 1, 2]


def test_streams_seeds_and_steps_differ_and_repeat():
    task = parse_task("three_cell")
    places = list(itertools.product(("train", "validation", "test"), (0, 1), (0, 8)))
    once, again = ([task.batch(*p, 8, VIEWS[0]).images.tobytes() for p in places] for _ in "12")
    assert once == again and len(set(once)) == len(places)
