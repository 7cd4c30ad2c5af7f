"""Where documents come from, beside files: a prepared TFDS set, or a download."""

from collections.abc import Iterator
from typing import Protocol

from pe_research.core.caching import cache_folder, digest
from pe_research.errors import UsageError
from pe_research.tasks.data import text_files
from pe_research.tasks.data.preparing import checksum, download, fill_once
from pe_research.tasks.data.split_names import SPLIT_WORDS
from pe_research.tasks.data.tfds_sets import TfdsSet
from pe_research.tasks.task import Stream
from pe_research.tasks.text import reading
from pe_research.tasks.text.reading import Document

DEFAULT_FIELD = "text"

_STREAMS: dict[str, Stream] = {w: split for w, split in SPLIT_WORDS.items() if split != "held_out"}
_BLOCK = 64  # Records that are read at a time.


class Documents(Protocol):
    where: str  # A path or a name, for messages.
    stamp: str  # Is quick to find, and changes whenever the documents do.
    skipped: list[str]  # What `documents` has left out.

    def documents(self) -> Iterator[tuple[Stream, Document]]:
        """Those that come with no split are for training."""


class SeparatedDocuments:
    """Another source's documents, divided at each `separator`."""

    def __init__(self, source: Documents, separator: str) -> None:
        self._source, self._separator = source, reading.with_unix_lines(separator)
        self.where, self.stamp = source.where, digest([source.stamp, separator])
        self.skipped: list[str] = []

    def documents(self) -> Iterator[tuple[Stream, Document]]:
        is_found = False
        for stream, whole in self._source.documents():
            for number, part in enumerate(reading.split_at(self._separator, whole)):
                is_found |= number > 0
                yield stream, part
        self.skipped = self._source.skipped
        if not is_found:
            raise UsageError(
                f"{self._separator!r} does not occur in {self.where}. Correct document_separator, "
                "or remove it."
            )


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
        text = "".join(text_files.pieces(folder / "input.txt"))
        first = int(len(text) * 0.9)
        second = (first + len(text)) // 2
        yield "train", [text[:first]]
        yield "validation", [text[first:second]]
        yield "test", [text[second:]]
