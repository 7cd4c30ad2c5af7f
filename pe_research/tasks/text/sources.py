"""Where documents come from, beside files: a prepared TFDS set, or a download."""

import itertools
from typing import NamedTuple

from pe_research.core.caching import cache_folder, digest
from pe_research.errors import UsageError
from pe_research.tasks.data import text_files
from pe_research.tasks.data.preparing import checksum, download, fill_once
from pe_research.tasks.data.split_names import SPLIT_WORDS
from pe_research.tasks.data.tfds_sets import TfdsSet
from pe_research.tasks.task import Stream
from pe_research.tasks.text.reading import Documents, split_at, with_unix_lines

DEFAULT_FIELD = "text"
# TFDS's own builder needs TensorFlow. The address, checksum and splits are those it has.
SHAKESPEARE = "tiny_shakespeare"
_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"

_STREAMS: dict[str, Stream] = {w: split for w, split in SPLIT_WORDS.items() if split != "held_out"}
_BLOCK = 64  # Records that are read at a time.


class Source(NamedTuple):
    where: str  # A path or a name, for messages.
    stamp: str  # Is quick to find, and changes whenever the documents do.
    documents: Documents  # Lazy, so nothing is read if the tokens are cached.
    skipped: list[str]  # What is left out. It is complete once `documents` has been read.


def separated(source: Source, separator: str) -> Source:
    """Its documents are divided at each `separator`."""

    def documents() -> Documents:
        is_found = False
        for stream, whole in source.documents:
            for number, part in enumerate(split_at(with_unix_lines(separator), whole)):
                is_found |= number > 0
                yield stream, part
        if not is_found:
            raise UsageError(
                f"{separator!r} does not occur in {source.where}. Correct document_separator, or "
                "remove it."
            )

    return source._replace(stamp=digest([source.stamp, separator]), documents=documents())


def from_tfds(name: str, folder: str, field: str) -> Source:
    import tensorflow_datasets as tfds

    prepared = TfdsSet(folder)
    texts = [key for key, f in prepared.features.items() if isinstance(f, tfds.features.Text)]
    if field not in texts:
        remedy = f"Set field to one of {sorted(texts)}" if texts else "Choose another set"
        raise UsageError(f"The TFDS set {name} has no text called {field!r}. {remedy}.")

    def documents(split: str) -> Documents:
        keys = range(prepared.sizes[split])
        blocks = (prepared.read(split, list(keys[key : key + _BLOCK])) for key in keys[::_BLOCK])
        for key, record in enumerate(itertools.chain.from_iterable(blocks)):
            try:
                text = b"".join(record[field].bytes_list.value).decode()
            except UnicodeDecodeError:
                raise UsageError(
                    f"Record {key} of {split} in {name} is not UTF-8. Prepare the set again "
                    "without it."
                ) from None
            yield _STREAMS[split], [with_unix_lines(text)]

    used = itertools.chain(*(documents(split) for split in prepared.sizes if split in _STREAMS))
    skipped = [f"the split {split}" for split in prepared.sizes if split not in _STREAMS]
    return Source(name, digest([prepared.stamp, field]), used, skipped)


def tiny_shakespeare() -> Source:
    def documents() -> Documents:
        remedy = "Try again, or get the file another way and use text(path='input.txt')."
        folder = fill_once(
            cache_folder("text") / SHAKESPEARE,
            lambda new: download(_URL, _SHA256, new / "input.txt", remedy),
            lambda old: (old / "input.txt").is_file() and checksum(old / "input.txt") == _SHA256,
        )
        text = "".join(text_files.pieces(folder / "input.txt"))
        first = int(len(text) * 0.9)
        second = (first + len(text)) // 2
        yield "train", [text[:first]]
        yield "validation", [text[first:second]]
        yield "test", [text[second:]]

    return Source(SHAKESPEARE, _SHA256, documents(), [])
