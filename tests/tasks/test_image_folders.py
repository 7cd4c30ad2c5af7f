"""`images(path=...)`: folders as people have them, and the batches that any data set gives."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import unicodedata
from pathlib import Path

import jax
import numpy as np
import pytest
from pictures import classes, deep_png, deep_tiff, encoded, examples, noise, pairs, view, write
from PIL import Image

from pe_research.cli import main
from pe_research.core.caching import cache_folder
from pe_research.errors import UsageError
from pe_research.sweep import run_sweep
from pe_research.tasks import parse_task
from pe_research.tasks.vision.data.decoding import decode
from pe_research.tasks.vision.data.folders import FolderRecords
from pe_research.tasks.vision.images import Images
from pe_research.training.population import Population
from pe_research.workdir.checkpoints import Checkpoints

MEMORY = "PE_RESEARCH_IMAGE_MEMORY_MB"
PETS = classes({"cat": 40, "dog": 20})
GREY, COLOUR = noise(1, 4, 6)[0], noise(1, 4, 6, 3)[0]
CONFIG = {
    "encoding": "sinusoidal",
    "model": {"kind": "vit", "layers": 1, "width": 16, "heads": 2, "patch": 4},
    "train": {"steps": 20, "batch_size": 8, "resolution": 8, "checkpoint_every": 7, "flip": True},
    "eval": {"resolutions": [12], "examples": 6},
    "sweep": {"seed": [0, 1]},
}


@pytest.fixture
def pets(tmp_path):
    return Images(path=write(tmp_path / "pets", PETS))


def test_the_streams_share_out_every_image_with_its_label(pets):
    assert sorted(examples(pets)) == sorted(pairs(noise(60, 8, 8), [0] * 40 + [1] * 20))
    for stream in ("validation", "test"):
        labels = [label for _, label in examples(pets, stream)]
        assert np.bincount(labels).tolist() == [4, 2]
    assert (pets.channels, pets.output_vocab, pets.chance) == (1, 2, 4 / 6)


def test_each_epoch_and_seed_has_its_own_order_whatever_the_batch_size(pets):
    size = pets.count("train")
    stream = pairs(*pets.batch("train", 0, 0, 3 * size, view()))
    epochs = [tuple(stream[first : first + size]) for first in range(0, 3 * size, size)]
    epochs.append(tuple(pairs(*pets.batch("train", 1, 0, size, view()))))
    assert len(set(epochs)) == 4
    assert all(set(epoch) == set(epochs[0]) and len(set(epoch)) == size for epoch in epochs)
    resumed = Images(path=pets.path).batch("train", 0, 2 * size - 3, 7, view())
    assert pairs(*resumed) == stream[2 * size - 3 : 2 * size + 4]


def test_held_out_images_keep_their_order_for_any_seed_and_batch(pets):
    ones = [pairs(*pets.batch("test", seed, seed, 1, view()))[0] for seed in range(8)]
    whole = examples(Images(path=pets.path), "test")
    assert ones == whole + whole[:2]


def test_resizing_starts_from_the_original_and_not_from_the_trained_size(pets):
    originals = pets.batch("test", 0, 0, 6, view()).images
    for shown in [(8, 8), (4, 12), (24, 16)]:
        images = pets.batch("test", 0, 0, 6, view(shown, trained=(4, 4))).images
        for image, original in zip(images, originals, strict=True):
            expected = Image.fromarray(original[..., 0]).resize(shown[::-1], Image.BILINEAR)
            np.testing.assert_array_equal(image[..., 0], expected)


def test_a_canvas_holds_the_trained_image_at_any_whole_patch_on_black(pets):
    small = pets.batch("test", 0, 0, 90, view((4, 8)))
    on_canvas = view((8, 16), "canvas", trained=(4, 8))
    large, offsets = pets.batch("test", 0, 0, 90, on_canvas), set()
    for canvas, image in zip(large.images, small.images, strict=True):
        top, left, _ = np.argwhere(canvas)[0].tolist()
        padding = [(top, 4 - top), (left, 8 - left), (0, 0)]
        np.testing.assert_array_equal(canvas, np.pad(image, padding))
        offsets.add((top, left))
    assert offsets == {(top, left) for top in (0, 4) for left in (0, 4, 8)}
    np.testing.assert_array_equal(large.labels, small.labels)
    np.testing.assert_array_equal(pets.batch("test", 0, 7, 9, on_canvas).images, large.images[7:16])


def test_streaming_gives_the_same_batches_and_only_it_reads_again(pets, monkeypatch):
    views = [view(), view((12, 4)), view((16, 12), "canvas")]
    calls = [(s, 3, 45, 21, v) for s in ("train", "validation", "test") for v in views]
    held = [pairs(*pets.batch(*call)) for call in calls]
    monkeypatch.setenv(MEMORY, "0")
    streamed = Images(path=pets.path)
    assert [pairs(*streamed.batch(*call)) for call in calls] == held

    write(Path(pets.path), classes({"cat": 40, "dog": 20}, seed=1))
    assert [pairs(*pets.batch(*call)) for call in calls] == held
    with pytest.raises(UsageError, match=r"\d\.png has changed since the sweep began"):
        streamed.batch(*calls[0])


@pytest.mark.parametrize("copied", ["beside it", "as a BMP", "into the test set"])
def test_a_copy_of_a_held_out_image_is_in_no_other_stream(tmp_path, copied):
    if copied == "beside it":
        files = PETS | {name.replace(".", " copy."): data for name, data in PETS.items()}
    elif copied == "as a BMP":
        files = PETS | {
            f"{name}.bmp": encoded(decode(x)[..., 0], "BMP") for name, x in PETS.items()
        }
    else:
        files = {f"train/{name}": data for name, data in PETS.items()} | classes(
            {"test/cat": 1}, seed=1
        )
        files |= {f"test/{name}.png": data for name, data in list(PETS.items())[::2]}
    task = Images(path=write(tmp_path, files))
    train, validation, test = (examples(task, s) for s in ("train", "validation", "test"))
    assert len(set(validation)) == len(validation) >= 6
    assert not set(validation) & {*train, *test}
    assert not set(train) & set(test)


@pytest.mark.parametrize("held_out", ["test", "val", "Validation", "dev", "eval_set", "held-out"])
def test_a_folder_may_come_split(tmp_path, held_out):
    files = {f"train/{name}": data for name, data in PETS.items()}
    files |= classes({"test": 2}, seed=2)  # With no labels, as in a competition.
    task = Images(path=write(tmp_path, files | classes({f"{held_out}/dog": 3}, seed=1)))
    assert sorted(examples(task, "test")) == sorted(pairs(noise(3, 8, 8, seed=1), [1] * 3))
    assert (task.output_vocab, task.count("train"), task.count("validation")) == (2, 54, 6)


def test_train_may_be_a_class(tmp_path):
    assert Images(path=write(tmp_path, classes({"car": 3, "train": 3}))).output_vocab == 2


def test_one_of_many_classes_may_be_a_test_tube(tmp_path):
    sizes = dict.fromkeys([*"abcdefghij", "test_tube"], 3)
    assert Images(path=write(tmp_path, classes(sizes))).output_vocab == 11


def test_names_nesting_links_and_litter_change_nothing(pets, tmp_path):
    suffixes = [".PNG", ".jpg", "", ".png_large"]
    files = {
        f"{name[:3].replace('dog', '../elsewhere')}/{'a b/' * (n % 2)}é{99 - n}{suffixes[n % 4]}": x
        for n, (name, x) in enumerate(PETS.items())
    }
    litter = ["cat/.DS_Store", "cat/._1.png", "cat/Thumbs.db", "cat/notes.txt", "README", "a.png"]
    litter += ["out/pe_research.json", "out/figure.png"]
    litter += ["__MACOSX/cat/1.png", ".git/1.png", "cat/.ipynb_checkpoints/1.png"]
    (tmp_path / "untidy").mkdir()
    path = write(tmp_path / "untidy", files | dict.fromkeys(litter, b"litter"))
    Path(path, "dog").symlink_to(tmp_path / "elsewhere")
    untidy = Images(path=path)
    assert (untidy.fingerprint, examples(untidy)) == (pets.fingerprint, examples(pets))


def test_accents_give_the_same_classes_as_macos_stores_them(tmp_path):
    sizes = [{unicodedata.normalize(form, "été"): 3, "hiver": 3} for form in ("NFC", "NFD")]
    paths = [write(tmp_path / str(n), classes(some)) for n, some in enumerate(sizes)]
    assert examples(Images(path=paths[0])) == examples(Images(path=paths[1]))


def test_the_fingerprint_follows_pixels_labels_and_numbers(pets):
    root, seen = Path(pets.path), [pets.fingerprint]
    for change in [
        lambda: (root / "cat/0.png").write_bytes(encoded(GREY)),
        lambda: (root / "cat/1.png").rename(root / "dog/moved.png"),
        (root / "cat/2.png").unlink,
        lambda: (root / "cat").rename(root / "tabby"),
    ]:
        change()
        seen.append(Images(path=pets.path).fingerprint)
    assert len(set(seen)) == 5


def test_an_edit_that_keeps_a_files_size_and_date_is_noticed(tmp_path):
    path = write(tmp_path, PETS | {"cat/x.bmp": encoded(GREY, "BMP")})
    before, stat = Images(path=path).fingerprint, (tmp_path / "cat/x.bmp").stat()
    while (tmp_path / "cat/x.bmp").stat().st_ctime_ns == stat.st_ctime_ns:  # Clocks are coarse.
        write(tmp_path, {"cat/x.bmp": encoded(255 - GREY, "BMP")})
    os.utime(tmp_path / "cat/x.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert Images(path=path).fingerprint != before


def test_the_images_are_checked_once_unless_the_cache_is_damaged(pets, monkeypatch):
    expected = pets.fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(FolderRecords, "read")
        assert Images(path=pets.path).fingerprint == expected
    for index in cache_folder("images").glob("index-*"):
        os.truncate(index, index.stat().st_size // 2)
    assert Images(path=pets.path).fingerprint == expected


def palette():
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))
    image.putpalette(COLOUR.tobytes())
    return image


def rotated(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be rotated clockwise.
    return encoded(np.rot90(COLOUR), format, exif=exif, lossless=True)


CLEAR = np.arange(24).reshape(4, 6, 1) == 0
ALPHA = np.where(CLEAR, 0, 255).astype(np.uint8)
DEEP = GREY.astype(np.uint16) * 257
KINDS = {
    "grey": (encoded(GREY), GREY),
    "grey as colour": (encoded(np.dstack([GREY] * 3)), GREY),
    "one bit": (encoded(GREY > 99), (GREY > 99) * 255),
    "palette": (encoded(palette(), "GIF"), COLOUR),
    "clear palette": (encoded(palette(), transparency=0), np.where(CLEAR, 128, COLOUR)),
    "alpha": (encoded(np.dstack([COLOUR, ALPHA])), np.where(CLEAR, 128, COLOUR)),
    "grey alpha": (encoded(np.dstack([GREY, ALPHA])), np.where(CLEAR[..., 0], 128, GREY)),
    "16 bits": (encoded(DEEP), GREY),
    "16 bits, big-endian": (encoded(DEEP.astype(">u2"), "TIFF"), GREY),
    "16 bits, PGM": (encoded(DEEP, "PPM"), GREY),
    "floats": (encoded(np.float32(GREY / 255), "TIFF"), GREY),
    "16 bits, colour": (deep_png(COLOUR.astype(int) * 257), COLOUR),
    "16 bits, alpha": (
        deep_png(np.dstack([COLOUR, ALPHA]).astype(int) * 257),
        np.where(CLEAR, 128, COLOUR),
    ),
    "16 bits, grey alpha": (
        deep_png(np.dstack([GREY, ALPHA]).astype(int) * 257),
        np.where(CLEAR[..., 0], 128, GREY),
    ),
    "8 bits in 16": (encoded(GREY.astype(np.uint16)), GREY),
    "damaged EXIF": (encoded(COLOUR, exif=b"Exif\0\0" + bytes(20)), COLOUR),
    "CMYK": (encoded(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"), COLOUR),
    **{f"rotated {format}": (rotated(format), COLOUR) for format in ("PNG", "TIFF", "WEBP")},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_image_looks_as_it_should(kind):
    data, expected = KINDS[kind]
    np.testing.assert_array_equal(decode(data), np.atleast_3d(expected))


DIM = np.arange(40)[:, None, None, None] + np.arange(192).reshape(8, 8, 3) * 20  # Up to 3,859.
DEPTHS = {
    "12 bits": (lambda x: encoded(np.uint16(x[..., 0])), lambda x: x[..., :1] / 4095),
    "32 bits": (
        lambda x: encoded(np.int32(x[..., 0] * 64), "TIFF"),
        lambda x: x[..., :1] * 64 / (2**18 - 1),
    ),
    "signed floats": (
        lambda x: encoded(np.float32(x[..., 0] - 99), "TIFF"),
        lambda x: x[..., :1] / 3819,
    ),
    "colour PNG": (deep_png, lambda x: x / 4095),
    "colour TIFF": (lambda x: deep_tiff(x, is_compressed=False), lambda x: x / 4095),
    "compressed colour TIFF": (lambda x: deep_tiff(x, is_compressed=True), lambda x: x / 4095),
}


@pytest.mark.parametrize("depth", DEPTHS)
def test_deep_images_share_one_scale_and_lose_no_level(tmp_path, depth):
    encode, brightness = DEPTHS[depth]
    task = Images(path=write(tmp_path, {f"{n % 2}/{n}.png": encode(x) for n, x in enumerate(DIM)}))
    streams = [
        task.batch(s, 0, 0, task.count(s), view()).images for s in ("train", "validation", "test")
    ]
    found = np.array(sorted(np.concatenate(streams), key=np.sum))
    assert found.dtype == task.dtype == np.float32
    np.testing.assert_allclose(found, 255 * brightness(DIM), rtol=1e-6)
    for growth in ("resize", "canvas"):
        assert task.batch("test", 0, 0, 1, view((12, 12), growth)).images.dtype == np.float32


def test_only_a_set_whose_pixels_changed_with_depth_has_a_new_fingerprint(tmp_path):
    def fingerprint(factor):
        images = enumerate(noise(20, 8, 8).astype(np.uint16) * factor)
        files = {
            f"{n % 2}/{n}.pgm": b"P5 8 8 65535 " + x.astype(">u2").tobytes() for n, x in images
        }
        return Images(path=write(tmp_path / str(factor), files)).fingerprint

    # Scaled to 8 bits from 0 to 65,535, the second had the fingerprint bc37930bb5a0eb81.
    assert (fingerprint(257), fingerprint(1)) == ("179c41995ecc0f2b", "221c7bcf333eb81d")


def test_a_photo_is_rotated_upright():
    upright = np.rot90(np.asarray(decode(encoded(np.rot90(COLOUR), "JPEG"))), -1)
    np.testing.assert_array_equal(decode(rotated("JPEG")), upright)


def test_one_coloured_image_of_another_size_makes_the_set_coloured(tmp_path):
    task = Images(path=write(tmp_path, PETS | {"dog/x.JPG": encoded(COLOUR, "JPEG")}))
    greys = pairs(noise(60, 8, 8, 1).repeat(3, -1), [0] * 40 + [1] * 20)
    assert task.channels == 3 and len(examples(task)) == 61 and set(greys) < set(examples(task))


def test_the_note_names_the_classes_and_counts_test_images_seen_in_training(tmp_path):
    files = classes({"train/cat": 9, "train/dog": 9})
    files |= {"test/cat/copy.png": encoded(noise(18, 8, 8)[0], "TIFF")}
    task = Images(path=write(tmp_path, files | classes({"test/dog": 2, "val": 1}, seed=1)))
    assert (
        "2 classes (cat, dog). Images: 16 train, 2 validation, 2 test. Skipped: val." in task.note
    )
    assert task.left_out == 1 and task.note.endswith("also training images, left out: 1.")


PHOTO = encoded(noise(1, 64, 64, 3)[0], "JPEG")
REFUSED = {
    "cut": (PETS | {"dog/x.jpg": PHOTO[:-900]}, r"dog/x\.jpg: .*truncated"),
    "two": (PETS | {"cat/a.PNG": b"", "dog/b.heic": b"?"}, r"(?s)2 of .*a\.PNG: .*b\.heic: not in"),
    "range": (
        PETS | {"cat/x.tif": encoded(np.float32([[np.nan]]), "TIFF")},
        r"x\.tif: .*not finite",
    ),
    "huge": (PETS | {"cat/x.pgm": b"P5 13000 13000 255 "}, r"x\.pgm: .*limit of 67,108,864 pixels"),
    "flat val": (classes({"train/a": 3, "train/b": 3, "val": 3}), "val is named as held out"),
    "val beside classes": (PETS | classes({"val": 3}), "cat, dog as no split; val as validation"),
    "dev in train": (classes({"train/a": 3, "train/b": 3, "train/dev": 3}), "dev as validation"),
    "eval in a class": (PETS | classes({"cat/Eval": 1}), "cat/Eval/0.png as held out"),
    "test in a name": (PETS | {"cat/cat_test_1.jpg": PHOTO}, "cat/cat_test_1.jpg as test"),
    "all seen": (
        {f"{part}/{name}": data for name, data in PETS.items() for part in ("train", "test")},
        "Nothing is left to score",
    ),
    "empty": (PETS | {"eel/notes.txt": b""}, "class .*eel has no images"),
    "small": (PETS | classes({"eel": 2}, seed=1), "'eel' .* needs 3 different images"),
    "copies": (PETS | {f"eel/{n}.jpg": PHOTO for n in range(9)}, "'eel' .* needs 3 different"),
    "flat": ({"1.jpg": PHOTO}, "a subfolder of images for each"),
    "wrapped": (classes({"a/cat": 3, "a/dog": 3}), "and has 1. Give the folder that holds"),
    "unlabelled": (classes({"train": 3, "test": 3}), "a subfolder of images for each"),
    "unclear": (classes({"train/a": 3, "train/b": 3, "more": 3}), "may be a class, or may hold"),
    "splits": (
        classes({f"seg_{part}/{name}": 3 for part in ("train", "test") for name in "ab"}),
        "seg_test as test; seg_train as train",
    ),
    "joined words": (classes({"petstrain/a": 3, "petsval/a": 3}), "petsval look like splits"),
    "new": (classes({"train/a": 3, "train/b": 3, "test/c": 1}), "test/c is a class with no train"),
}


def sweep(task, root, *flags):
    (root / "config.json").write_text(json.dumps(CONFIG | {"task": task}))
    return main(["sweep", f"--config={root}/config.json", f"--workdir={root}/out", *flags])


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_folder_is_refused_before_training(tmp_path, case):
    files, message = REFUSED[case]
    task = Images(path=write(tmp_path / "data", files))
    with pytest.raises(UsageError, match=message):
        run_sweep(CONFIG | {"task": task.spec}, tmp_path / "out", workers=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("cat/x.png", "gone", r"x\.png leads to no file"),
        ("eel", "gone", "eel leads to no file"),
        ("cat/loop", ".", "loop links to a folder that holds it"),
    ],
)
def test_a_bad_link_is_named(pets, link, target, message):
    Path(pets.path, link).symlink_to(target)
    with pytest.raises(UsageError, match=message):
        pets.count("train")


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("images", "Write images(tfds='fashion_mnist'), or"),
        ("images(path='~no such folder')", "is not a folder"),
        ("images(path=3)", "path must be text"),
    ],
)
def test_a_sweep_needs_its_data_named(tmp_path, capsys, task, message):
    assert sweep(task, tmp_path) == 2 and message in capsys.readouterr().err


def test_a_bad_memory_budget_is_named(pets, monkeypatch):
    monkeypatch.setenv(MEMORY, "2GB")
    with pytest.raises(UsageError, match=f"{MEMORY} must be a whole number"):
        pets.count("train")


def test_it_is_listed_without_data_or_slow_imports():
    code = (
        "import sys, pe_research.sweep as s\n"
        "assert next(e for e in s.catalogue('tasks') if e['name'] == 'images')['chance'] is None\n"
        "print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "pe_research.tasks.vision.images" in modules
    assert not modules & {"tensorflow_datasets", "grain", "array_record"}


@pytest.mark.slow
def test_a_sweep_interrupted_on_streamed_data_ends_with_the_same_bytes(
    pets, tmp_path, monkeypatch, trained
):
    def results():
        tables = [(tmp_path / "out" / name).read_bytes() for name in ("curves.csv", "training.csv")]
        return tables, [array.tobytes() for array in jax.tree.leaves(saved[-1])]

    def remember(self, checkpoint):  # The files themselves hold dates.
        saved.append(jax.device_get(checkpoint.arrays))
        save(self, checkpoint)

    saved, save = [], Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", remember)
    assert sweep(pets.spec, tmp_path, "--workers=1") == 0
    in_memory, train = results(), Population.train
    shutil.rmtree(tmp_path / "out")

    def interrupted(self, state, start, stop, report, is_stopping):
        if start == 7:
            os.kill(os.getpid(), signal.SIGTERM)
            while not is_stopping():  # Or the few steps left could end before it is heard.
                time.sleep(0.01)
        return train(self, state, start, stop, report, is_stopping)

    monkeypatch.setenv(MEMORY, "0")
    with monkeypatch.context() as patch:
        patch.setattr(Population, "train", interrupted)
        assert sweep(pets.spec, tmp_path, "--workers=1") == 128 + signal.SIGTERM
    trained.clear()
    assert sweep(pets.spec, tmp_path, "--workers=1") == 0
    assert 7 <= trained[0][1] < 20 and not parse_task(pets.spec)._data._held
    assert results() == in_memory
