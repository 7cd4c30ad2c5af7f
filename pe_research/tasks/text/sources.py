"""Where documents come from: files, a prepared TFDS set, or a download."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from pe_research.core.caching import cache_folder, digest
from pe_research.errors import UsageError
from pe_research.tasks.data.files import below, broken, stamp_of
from pe_research.tasks.data.preparing import checksum, download, fill_once
from pe_research.tasks.data.tfds_sets import TfdsSet
from pe_research.tasks.task import Stream
from pe_research.tasks.text import reading
from pe_research.tasks.text.reading import Document

DEFAULT_FIELD = "text"

_STREAMS: dict[str, Stream] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# A file with one of these is text, so it is an error if it cannot be read.
_SUFFIXES = {".txt", ".text", ".md", ".jsonl", ".ndjson", ".jsonlines", ".json"}
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|copying)(\.(md|txt|rst))?|dataset_infos?\.json|.*(~|\.bak)", re.IGNORECASE
)
_BLOCK = 64  # Records that are read at a time.


class Documents(Protocol):
    where: str  # A path or a name, for messages.
    stamp: str  # Is quick to find, and changes whenever the documents do.
    skipped: list[str]  # What `documents` has left out.

    def documents(self) -> Iterator[tuple[Stream, Document]]:
        """Those that come with no split are for training."""


class FileDocuments:
    def __init__(self, root: Path, field: str) -> None:
        self._root, self._field = root, field
        self.where = str(root)
        self.skipped: list[str] = []
        self._files = list(below(root)) if root.is_dir() else [root]
        for file in self._files:
            if not file.is_file():
                raise broken(file)
        self.stamp = digest([str(root.absolute()), stamp_of(self._files), field])

    def documents(self) -> Iterator[tuple[Stream, Document]]:
        kinds = {}
        for file in self._files:
            is_optional = file != self._root and reading.suffix_of(file) not in _SUFFIXES
            is_data = file == self._root or not _NO_DATA.fullmatch(file.name)
            if is_data and ((kind := reading.kind_of(file)) != "binary" or not is_optional):
                kinds[file] = kind
            else:
                self.skipped.append(str(file.relative_to(self._root)))
        if kinds and self._field != DEFAULT_FIELD and set(kinds.values()) == {"plain"}:
            raise UsageError(f"field is for JSON Lines, and {self.where} is plain text. Remove it.")
        for file, stream in self._streams(list(kinds)).items():
            if kinds[file] == "json_lines":
                yield from ((stream, one) for one in reading.json_lines(file, self._field))
            else:
                yield stream, reading.plain_text(file)

    def _streams(self, files: list[Path]) -> dict[Path, Stream]:
        """By the first word in a file's path that names one, if the folder is split at all."""
        named = {}
        for file in files:
            words = re.findall("[a-z]+", str(file.relative_to(self._root)).lower())
            if streams := [_STREAMS[word] for word in words if word in _STREAMS]:
                named[file] = streams[0]
        others = [file for file in files if file not in named]
        # Among many titles, a few will have such words by chance.
        is_split = len(named) > len(others) or _size(list(named)) > _size(others)
        if not is_split or "train" not in named.values() or len(set(named.values())) < 2:
            return dict.fromkeys(files, "train")
        if others:
            raise UsageError(
                f"{self.where} looks split, but {others[0]} is in no split. Move it out, or put "
                "train, validation or test in its name."
            )
        return named


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


class TfdsDocuments:
    def __init__(self, name: str, folder: str, field: str) -> None:
        import tensorflow_datasets as tfds

        self.where, self._set, self._field = name, TfdsSet(folder), field
        self.stamp, splits = digest([self._set.stamp, field]), self._set.sizes
        self.skipped = [f"the split {split}" for split in splits if split not in _STREAMS]
        texts = [key for key, f in self._set.features.items() if isinstance(f, tfds.features.Text)]
        if field not in texts:
            remedy = f"Set field to one of {sorted(texts)}" if texts else "Choose another set"
            raise UsageError(f"The TFDS set {name} has no text called {field!r}. {remedy}.")

    def documents(self) -> Iterator[tuple[Stream, Document]]:
        for split, size in self._set.sizes.items():
            for first in range(0, size, _BLOCK) if split in _STREAMS else ():
                keys = range(first, min(first + _BLOCK, size))
                for key, record in zip(keys, self._set.read(split, list(keys)), strict=True):
                    try:
                        text = b"".join(record[self._field].bytes_list.value).decode()
                    except UnicodeDecodeError:
                        raise UsageError(
                            f"Record {key} of {split} in {self.where} is not UTF-8. Prepare the "
                            "set again without it."
                        ) from None
                    yield _STREAMS[split], [reading.with_unix_lines(text)]


class TinyShakespeare:
    """TFDS's own builder needs TensorFlow. The address, checksum and splits are those it has."""

    url = (
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
    )
    stamp = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
    where = "tiny_shakespeare"

    def __init__(self) -> None:
        self.skipped: list[str] = []

    def documents(self) -> Iterator[tuple[Stream, Document]]:
        remedy = "Try again, or get the file another way and use text(path='input.txt')."
        folder = fill_once(
            cache_folder("text") / self.where,
            lambda new: download(self.url, self.stamp, new / "input.txt", remedy),
            lambda old: (old / "input.txt").is_file() and checksum(old / "input.txt") == self.stamp,
        )
        text = "".join(reading.plain_text(folder / "input.txt"))
        first = int(len(text) * 0.9)
        second = (first + len(text)) // 2
        yield "train", [text[:first]]
        yield "validation", [text[first:second]]
        yield "test", [text[second:]]
