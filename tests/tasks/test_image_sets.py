"""`images(tfds=...)`: the sets that prepare themselves, and those that TFDS has prepared."""

import concurrent.futures
import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import os
import shlex
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from needs import DEBIAN_FASHION_MNIST, require_fashion_mnist
from pictures import cifar_files, encoded, examples, idx_files, noise, pairs, tar, write

from pe_research.errors import UsageError
from pe_research.tasks.data import preparing
from pe_research.tasks.vision.data import building
from pe_research.tasks.vision.data.originals import ORIGINALS
from pe_research.tasks.vision.images import Images

LABELS = np.arange(60) % 10
GREY, COLOUR = noise(60, 8, 12), noise(60, 32, 32, 3)
IDX, CIFAR = idx_files(GREY, LABELS, 50), cifar_files(COLOUR, LABELS)
PUBLISHED = {"fashion_mnist": IDX, "mnist": IDX, "cifar10": {"cifar-10-binary.tar.gz": tar(CIFAR)}}


@pytest.fixture
def tfds():
    import tensorflow_datasets
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # Its builders would look in a bucket.
    return tensorflow_datasets


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every download goes here, and every cache is new."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.asked.append(self.path)

    folder = write(tmp_path / "served", IDX | PUBLISHED["cifar10"])
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.folder = [], Path(folder)
        url = f"http://127.0.0.1:{server.server_port}/"
        for name, original in ORIGINALS.items():
            sums = {f: hashlib.sha256(PUBLISHED[name][f]).hexdigest() for f in original.checksums}
            local = dataclasses.replace(original, url=url, checksums=sums, installed=None)
            monkeypatch.setitem(ORIGINALS, name, local)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "it's tfds"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def assert_holds(task, images):
    shape = images.shape[1:3]
    train = examples(task, "train", "validation", shape=shape)
    assert sorted(train) == sorted(pairs(images[:50], LABELS[:50]))
    assert sorted(examples(task, "test", shape=shape)) == sorted(pairs(images[50:], LABELS[50:]))
    assert (task.count("validation"), task.output_vocab, task.chance) == (10, 10, 0.1)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_download_becomes_a_tfds_set_once(name, server, tfds):
    images = COLOUR if name == "cifar10" else GREY
    assert_holds(Images(tfds=name), images)
    source = tfds.builder_from_directory(building.prepare(name, None)).as_data_source("test")
    assert pairs([source[3]["image"]], source[3]["label"]) == pairs(images[53:54], 3)
    assert len(server.asked) == len(PUBLISHED[name]) and "tensorflow" not in sys.modules


UNPACKED = {name.removesuffix(".gz"): gzip.decompress(data) for name, data in IDX.items()}


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("mnist", IDX),
        ("mnist", {f"raw/{name}": data for name, data in UNPACKED.items()}),
        ("mnist", {name.replace("-idx", ".idx"): data for name, data in UNPACKED.items()}),
        ("mnist", {f"{name}.gz": data for name, data in UNPACKED.items()}),
        ("cifar10", CIFAR),
        ("cifar10", PUBLISHED["cifar10"]),
    ],
)
def test_files_on_disk_are_the_same_data_as_a_download(name, files, server, tmp_path):
    on_disk = Images(tfds=name, path=write(tmp_path / "mine", files)).fingerprint
    assert not server.asked
    assert on_disk == Images(tfds=name).fingerprint


def test_other_files_do_not_take_the_place_of_the_published_ones(tmp_path):
    other = write(tmp_path / "mine", idx_files(255 - GREY, LABELS, 50))
    assert_holds(Images(tfds="mnist", path=other), 255 - GREY)
    assert_holds(Images(tfds="mnist"), GREY)


def test_fashion_mnist_is_not_taken_for_mnist(tmp_path):
    labels = np.concatenate([LABELS[:50], ORIGINALS["fashion_mnist"].first_test_labels])
    files = {f"Fashion-MNIST/{name}": data for name, data in idx_files(GREY, labels, 50).items()}
    both = write(tmp_path / "both", files | {f"MNIST/{name}": data for name, data in IDX.items()})
    assert_holds(Images(tfds="mnist", path=both), GREY)
    with pytest.raises(UsageError, match="are fashion_mnist, not mnist"):
        Images(tfds="mnist", path=write(tmp_path / "one", files)).count("test")


IMAGES, TEST_LABELS = "train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("mnist", {IMAGES: IDX[IMAGES]}, "lacks the files of mnist"),
        ("mnist", IDX | {IMAGES: IDX[IMAGES][:-99]}, f"{IMAGES} is damaged"),
        ("mnist", IDX | {IMAGES: b"<html>Please sign in first</html>"}, "no IDX header"),
        ("mnist", IDX | {IMAGES: gzip.decompress(IDX[IMAGES])[:-1]}, "its length"),
        ("mnist", IDX | {TEST_LABELS: IDX["train-labels-idx1-ubyte.gz"]}, "for each image"),
        ("mnist", idx_files(GREY, LABELS + 1, 50), "from 0 to 9"),
        ("mnist", idx_files(GREY, LABELS % 9, 50), "class '9' of mnist has no training images"),
        ("cifar10", {"cifar-10-python.tar.gz": b""}, "lacks .* cifar-10-binary.tar.gz"),
        ("cifar10", {"cifar-10-binary.tar.gz": tar(CIFAR)[:9999]}, "tar.gz is damaged"),
        ("cifar10", {name: data[1:] for name, data in CIFAR.items()}, "batch_1.bin is damaged"),
    ],
)
def test_bad_files_are_named(name, files, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        Images(tfds=name, path=write(tmp_path / "mine", files)).count("train")


def test_a_file_that_unpacks_to_far_more_than_the_published_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("pe_research.tasks.vision.data.originals._LARGEST", 99)
    with pytest.raises(UsageError, match=r"idx3-ubyte.gz is damaged.*limit of 99 bytes"):
        Images(tfds="mnist", path=write(tmp_path / "mine", IDX)).count("train")


@pytest.mark.parametrize("message", ["wrong checksum", "HTTP 404"])
def test_a_bad_download_is_refused_and_the_good_ones_are_kept(server, message):
    file = server.folder / TEST_LABELS
    file.unlink() if "404" in message else file.write_bytes(b"other")
    with pytest.raises(UsageError, match=f"{TEST_LABELS}.*{message}.*path='FOLDER'"):
        Images(tfds="mnist").count("train")
    write(server.folder, IDX)
    assert_holds(Images(tfds="mnist"), GREY)
    assert len(server.asked) == 5


def test_being_offline_is_explained(server, monkeypatch):
    server.shutdown()  # Its port stays ours, and nothing answers there.
    monkeypatch.setattr(preparing, "_PATIENCE", 0.05)
    with pytest.raises(UsageError, match=r"Cannot download .*offline.*path='FOLDER'"):
        Images(tfds="mnist").count("train")


def test_workers_that_start_together_prepare_once(server, tfds):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        prints = set(pool.map(lambda _: Images(tfds="mnist").fingerprint, range(4)))
    assert len(prints) == 1 and len(server.asked) == 4


def test_preparing_starts_again_after_an_interruption(monkeypatch, tfds):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tfds.core.SequentialWriter, "close_all", interrupt)
        Images(tfds="mnist").count("train")
    assert_holds(Images(tfds="mnist"), GREY)


@pytest.mark.parametrize("pattern", ["dataset_info.json", "*train.array_record*", "*test.array*"])
def test_a_damaged_set_is_named(pattern):
    folder = building.prepare("mnist", None)
    (file,) = folder.glob(pattern)
    os.truncate(file, 99)
    with pytest.raises(UsageError, match=f"(?s)Cannot read {folder}.*delete it"):
        Images(tfds="mnist").count("train")


def define(tfds, name, image, stored):
    """A builder like TFDS's own, with two configs and, like ImageNet, secret test labels."""

    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("2.0.0")
        BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ("a", "b"))

        def _info(self):
            features = {"photo": image, "kind": tfds.features.ClassLabel(num_classes=10)}
            features = tfds.features.FeaturesDict(features)
            keys = "photo", "kind"
            return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=keys)

        def _split_generators(self, _):
            parts = {"train": range(50), "validation": range(50, 60), "test": range(3)}
            return {name: self._generate_examples(parts[name], name) for name in parts}

        def _generate_examples(self, numbers, split):
            for n in numbers:
                yield n, {"photo": stored(n), "kind": -1 if split == "test" else LABELS[n]}

    Toy.name = name
    return Toy


def prepare(builder):
    home = os.environ["TFDS_DATA_DIR"]
    builder(data_dir=home, file_format="array_record").download_and_prepare()


def test_the_advice_for_an_unprepared_set_prepares_it(tfds, monkeypatch):
    builder = define(tfds, "toy", tfds.features.Image(), lambda n: io.BytesIO(encoded(COLOUR[n])))
    with pytest.raises(UsageError, match=r"(?s)toy is not prepared.*install tensorflow ") as error:
        Images(tfds="toy").count("train")
    python, flag, code = shlex.split(str(error.value).splitlines()[-1])
    assert (python, flag) == ("python", "-c")
    monkeypatch.setattr(tfds, "builder", lambda name, **options: {"toy": builder}[name](**options))
    exec(code)
    for name in ("toy", "toy/a", "toy/a:2.0.0", "toy:2.*.*"):
        assert_holds(Images(tfds=name), COLOUR)
    for name in ("toy/b", "toy:1.0.0"):
        with pytest.raises(UsageError, match="is not prepared"):
            Images(tfds=name).count("train")


@pytest.mark.parametrize("encoding", ["none", "zlib"])
def test_a_set_of_arrays_in_shards_is_the_same_data_held_or_streamed(tfds, encoding, monkeypatch):
    image = tfds.features.Tensor(shape=(8, 12), dtype=np.uint8, encoding=encoding)
    builder = define(tfds, "arrays", image, GREY.__getitem__)
    home = os.environ.pop("TFDS_DATA_DIR")
    builder(data_dir=home, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
    )
    held = examples(Images(tfds="arrays", path=home))
    monkeypatch.setenv("PE_RESEARCH_IMAGE_MEMORY_MB", "0")
    streamed = Images(tfds="arrays", path=home)
    assert_holds(streamed, GREY)
    assert examples(streamed) == held


def test_float_images_are_unpacked_from_their_four_bytes(tfds, monkeypatch):
    depths = np.float32(GREY / 255)[..., None]
    feature = tfds.features.Image(shape=(8, 12, 1), dtype=np.float32)
    # TFDS does the packing. Only its writer of PNG files, which is TensorFlow's, is replaced.
    encoder = type(feature._image_encoder).__base__
    monkeypatch.setattr(encoder, "_encode_image", lambda _, image: encoded(image))
    prepare(define(tfds, "depths", feature, depths.__getitem__))
    assert_holds(Images(tfds="depths"), GREY)


def test_an_unreadable_record_is_named(tfds):
    def stored(n):
        return io.BytesIO(encoded(COLOUR[n])[: 99 if n == 55 else None])

    prepare(define(tfds, "cut", tfds.features.Image(), stored))
    with pytest.raises(UsageError, match=r"(?s)Cannot read 1 of.*record \d of validation"):
        Images(tfds="cut").count("train")


def test_a_set_of_another_kind_or_format_is_refused(tfds):
    prepare(define(tfds, "words", tfds.features.Text(), str))
    with pytest.raises(UsageError, match="not for image classification"):
        Images(tfds="words").count("train")
    (info,) = Path(os.environ["TFDS_DATA_DIR"]).rglob("dataset_info.json")
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(UsageError, match=r'(?s)not in ArrayRecord.*file_format="array_record"'):
        Images(tfds="words").count("train")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("imagenette", "is not prepared"),
        ("fashionmnist", "Only fashion_mnist, mnist, cifar10 prepare themselves"),
        ("Fashion-MNIST", "such as 'fashion_mnist'"),
        ("/data/cats", "A folder goes in path"),
    ],
)
def test_a_name_with_no_set_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        Images(tfds=name).count("train")


@pytest.mark.slow
def test_the_real_fashion_mnist(monkeypatch, server, tfds):
    require_fashion_mnist()
    installed = dataclasses.replace(ORIGINALS["fashion_mnist"], installed=DEBIAN_FASHION_MNIST)
    monkeypatch.setitem(ORIGINALS, "fashion_mnist", installed)
    task = Images(tfds="fashion_mnist")
    streams = {s: examples(task, s, shape=(28, 28)) for s in ("train", "validation", "test")}
    for stream, each in {"train": 5400, "validation": 600, "test": 1000}.items():
        assert np.bincount([label for _, label in streams[stream]]).tolist() == [each] * 10
    assert not dict(streams["validation"]).keys() & dict(streams["train"] + streams["test"]).keys()
    assert (task.channels, task.chance, server.asked) == (1, 0.1, [])
    # Workdirs hold this, so it must not change with the machine or the libraries.
    assert task.fingerprint == "6ca4638e1c99289b"

    builder = tfds.builder_from_directory(building.prepare("fashion_mnist", None))
    labels = dict(pair for stream in streams.values() for pair in stream)
    known = {"train": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5], "test": [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]}
    for split, first in known.items():
        records = builder.as_data_source(split).__getitems__(range(10))
        assert [labels[record["image"].tobytes()] for record in records] == first
    pixels = np.frombuffer(b"".join(x for x, _ in streams["train"] + streams["validation"]), "u1")
    assert round(pixels.mean() / 255, 4) == 0.2860  # As commonly used to normalize it.
