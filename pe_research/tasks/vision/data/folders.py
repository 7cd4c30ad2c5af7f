"""A folder with a subfolder for each class."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pe_research.core.caching import digest
from pe_research.errors import UsageError
from pe_research.tasks.data.files import below, broken, stamp_of, visible
from pe_research.tasks.data.split_names import SPLIT_WORDS, how_read, read_name, refuse_joined_words
from pe_research.tasks.vision.data import decoding
from pe_research.tasks.vision.data.source import Record

# A file with one of these is an image, so it is an error if it cannot be read.
_SUFFIXES = {
    *[".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"],
    *[".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".jxl"],
}
# The first of these that has classes is the test set.
_HELD_OUT = ("test", "validation", "held_out")
_REMEDY = (
    "Use the layout train/CLASS and test/CLASS, or take those words out of the names to have the "
    "images split for you."
)


class FolderRecords:
    decode = staticmethod(decoding.samples)

    def __init__(self, root: Path) -> None:
        train, test, self.skipped = _parts(root)
        self.where, self.classes = str(root), sorted(train)
        if len(train) < 2:
            raise UsageError(
                f"{root} needs a subfolder of images for each of two classes or more, and has "
                f"{len(train)}. Give the folder that holds those subfolders."
            )
        if name := min(test.keys() - train.keys(), default=""):
            raise UsageError(f"{test[name]} is a class with no training images. Add or remove it.")
        training, testing = self._labelled(train), self._labelled(test)
        _refuse_held_out_files(root, train.values(), [file for file, _ in training])
        self._files = training + testing
        self.count, self.training = len(self._files), len(training)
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

    def read(self, numbers: Sequence[int]) -> list[Record]:
        files = (self._files[number] for number in numbers)
        return [(file.read_bytes(), label) for file, label in files]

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


def _parts(root: Path) -> tuple[dict[str, Path], dict[str, Path], list[str]]:
    """The folders of the classes, for training and for tests, and the names of unused folders."""
    top = _subfolders(root)
    names = {path: read_name(path.name) for path in top.values()}
    splits = {path: name.splits[0] for path, name in names.items() if name.is_bare}
    trains = [path for path in splits if names[path].splits == ("train",)]
    held_out = [path for path in splits if "train" not in names[path].splits]
    # Trains may be a class, beside cars.
    if not trains or not (held_out or _subfolders(trains[0])):
        return _classes(root), {}, []
    if len(trains) > 1:
        raise _partly_split(root)
    if len(top) > 1 and not held_out:
        raise UsageError(
            f"{trains[0]} may be a class, or may hold the classes. Rename it if it is a class, and "
            "otherwise give it as the path."
        )

    def preference(path: Path) -> tuple[int, int]:
        name = path.name.lower()
        spelling = list(SPLIT_WORDS).index(name) if name in SPLIT_WORDS else len(SPLIT_WORDS)
        return _HELD_OUT.index(splits[path]), spelling

    test = next(filter(_subfolders, sorted(held_out, key=preference)), None)
    # A competition's test images have no labels. Validation images do, so these are misplaced.
    if not test and (flat := [path for path in held_out if splits[path] != "test"]):
        raise UsageError(
            f"{flat[0]} is named as held out, but has no subfolders, so its images have no "
            "classes. Sort them into a subfolder for each class, or move the folder away."
        )
    unused = [name for name, path in top.items() if path not in (trains[0], test)]
    return _classes(trains[0]), _subfolders(test) if test else {}, unused


def _classes(folder: Path) -> dict[str, Path]:
    """Those to train on, so none may be named as held out."""
    found = _subfolders(folder)
    marked = [path for name, path in found.items() if {*read_name(name).splits} - {"train"}]
    # Among many classes, one may be a test tube.
    is_split = any(read_name(path.name).is_bare or _subfolders(path) for path in marked)
    if is_split or (marked and 10 * len(marked) >= len(found)):
        raise _partly_split(folder)
    refuse_joined_words(found.values(), folder)
    return found


def _partly_split(folder: Path) -> UsageError:
    splits = {path: read_name(name).splits for name, path in _subfolders(folder).items()}
    read = {path: " and ".join(found) or "no split" for path, found in splits.items()}
    return UsageError(
        f"The names in {folder} only partly say how it is split. They were read so: "
        f"{how_read(read, folder)}. {_REMEDY}"
    )


def _refuse_held_out_files(root: Path, classes: Iterable[Path], files: list[Path]) -> None:
    """Such as cat/val/1.png or cat/test_1.png, among the training images."""
    depth = len(next(iter(classes)).parts)
    read, is_sure = {}, False
    for file in files:
        names = map(read_name, [*file.parts[depth:-1], file.stem])
        marks = [name for name in names if {*name.splits} - {"train"} and not name.is_title]
        read[file] = marks[0].splits[-1] if marks else "train"
        is_sure |= any(mark.is_bare for mark in marks)
    marked = sum(split != "train" for split in read.values())
    # A word that every name has tells nothing apart, and a few random names will have one.
    if len(set(read.values())) > 1 and (is_sure or 100 * marked >= len(files)):
        raise UsageError(
            f"Some training images in {root} are named as held out. The names were read so: "
            f"{how_read(read, root)}. {_REMEDY}"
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
