"""A set of images that would come out blank is refused, and one that only looks so is not."""

import numpy as np
import pytest
from pictures import encoded, examples, noise, pairs, write

from pe_research.errors import UsageError
from pe_research.tasks.vision.images import Images

GREY, LABELS = noise(40, 8, 8), np.arange(40) % 2


def task_of(images, folder):
    files = {f"{n % 2}/{n}.tif": encoded(image, "TIFF") for n, image in enumerate(images)}
    return Images(path=write(folder, files))


def test_32_bits_that_hold_0_to_255_are_those_levels(tmp_path):
    task = task_of(np.int32(GREY), tmp_path)
    found = examples(task, "train", "validation", "test", shape=(8, 8))
    assert sorted(found) == sorted(pairs(GREY, LABELS))


@pytest.mark.parametrize(("dtype", "missing"), [(np.int32, 2**31 - 1), (np.float32, -3e38)])
def test_one_mark_for_missing_data_would_flatten_the_others(tmp_path, dtype, missing):
    images = dtype(GREY)
    images[7, 0, 0] = missing
    with pytest.raises(UsageError, match=r"come out blank.*1/7\.tif has values from .* Clip or"):
        task_of(images, tmp_path).count("train")


def test_black_images_of_many_sizes_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"come out blank.*how they were saved"):
        task_of([np.zeros((8, 8 + n), np.uint8) for n in range(40)], tmp_path).count("train")


def test_plain_images_of_many_shades_are_not(tmp_path):
    task = task_of([np.full((8, 8), n, np.uint8) for n in range(40)], tmp_path)
    assert task.count("train") == 32
