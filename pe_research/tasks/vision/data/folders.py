"""A folder with a subfolder for each class."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from pe_research.core.caching import digest
from pe_research.errors import UsageError
from pe_research.tasks.data.files import below, broken, stamp_of, visible
from pe_research.tasks.vision.data import decoding
from pe_research.tasks.vision.data.source import Record

# A file with one of these is an image, so it is an error if it cannot be read.
_SUFFIXES = {
    *[".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"],
    *[".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".jxl"],
}
# The first of these that has classes is the test set.
_HELD_OUT = ("test", "testing", "validation", "valid", "val")


class FolderRecords:
    decode = staticmethod(decoding.decode)

    def __init__(self, root: Path) -> None:
        train, test = _parts(root)
        self.where, self.classes = str(root), sorted(train)
        if len(train) < 2:
            raise UsageError(
                f"{root} needs a subfolder of images for each of two classes or more, and has "
                f"{len(train)}. Give the folder that holds those subfolders."
            )
        if name := min(test.keys() - train.keys(), default=""):
            raise UsageError(f"{test[name]} is a class with no training images. Add or remove it.")
        training, testing = self._labelled(train), self._labelled(test)
        self._files, self.training = training + testing, len(training)
        stamp = stamp_of(file for file, _ in self._files)
        self.stamp = digest([stamp, self.classes, self.training])

    def _labelled(self, folders: dict[str, Path]) -> list[tuple[Path, int]]:
        files = []
        for label, name in enumerate(self.classes):
            if name in folders:
                if not (found := list(_images(folders[name]))):
                    raise UsageError(
                        f"The class {folders[name]} has no images. Add some, or remove the folder."
                    )
                files += [(file, label) for file in found]
        return files

    def __len__(self) -> int:
        return len(self._files)

    def read(self, numbers: Sequence[int]) -> list[Record]:
        files = (self._files[number] for number in numbers)
        return [Record(file.read_bytes(), label) for file, label in files]

    def describe(self, number: int) -> str:
        return str(self._files[number][0])


def _subfolders(folder: Path) -> dict[str, Path]:
    """By name, with accents composed: macOS stores them apart, which would reorder the classes."""
    found: dict[str, Path] = {}
    for path in visible(folder):
        if not path.exists():
            raise broken(path)
        if (
            path.is_dir()
            and found.setdefault(unicodedata.normalize("NFC", path.name), path) != path
        ):
            raise UsageError(f"{folder} has two subfolders called {path.name}. Merge them.")
    return found


def _parts(root: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """The folders of the classes, for training and for tests."""
    top = _subfolders(root)
    parts = {name.lower(): path for name, path in top.items()}
    train = parts.get("train") or parts.get("training")
    held_out = [parts[name] for name in _HELD_OUT if name in parts]
    if not train or not (held_out or _subfolders(train)):  # Trains may be a class, beside cars.
        _refuse_splits_as_classes(top)
        return top, {}
    if len(top) > 1 and not held_out:
        raise UsageError(
            f"{train} may be a class, or may hold the classes. Rename it if it is a class, and "
            "otherwise give it as the path."
        )
    return _subfolders(train), next(filter(None, map(_subfolders, held_out)), {})


def _refuse_splits_as_classes(top: dict[str, Path]) -> None:
    """Folders such as seg_train and seg_test would otherwise become the classes."""
    training = [path for name, path in top.items() if "train" in name.lower()]
    held_out = [path for name, path in top.items() if re.search("test|val", name.lower())]
    for train, test in itertools.product(training, held_out):
        if train != test and _subfolders(train).keys() & _subfolders(test).keys():
            raise UsageError(
                f"{train} and {test} look like splits, not classes. Name them train and test."
            )


def _images(folder: Path) -> Iterator[Path]:
    for path in below(folder):
        named_so = path.suffix.lower() in _SUFFIXES
        if path.is_file() and (named_so or _is_image(path)):
            yield path
        elif named_so:
            raise broken(path)


def _is_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            decoding.opened(file)
    except Exception:  # Pillow raises many kinds.
        return False
    return True
