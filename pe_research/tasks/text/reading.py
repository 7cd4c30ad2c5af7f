"""From a file to its documents, and from a document to tidy bytes."""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from pe_research.tasks.data import records
from pe_research.tasks.data.text_files import BOM, format_suffix, open_text

Document = Iterable[str]  # In pieces, since one may exceed memory.
Format = records.Reader | Literal["plain", "unknown"]

FORMATS = "plain text, JSON Lines, JSON, CSV, TSV or Parquet, which may be .gz, .bz2, .xz or .zst"
_HEAD = 4096
# These are not plain text, though their first bytes may look it.
_NOT_READ = {".pdf", ".rtf", ".arrow", ".feather", ".lz4", ".br", ".pkl", ".xls"}


def format_of(file: Path) -> Format:
    suffix = format_suffix(file)
    reader = records.READERS.get(suffix)
    if reader in (records.table, records.parquet):
        return reader
    with open_text(file, errors="replace") as text:
        head = text.read(_HEAD).lstrip(BOM).lstrip()
    if reader:
        return records.json_array if head.startswith("[") else reader
    if suffix in _NOT_READ or "\0" in head:
        return "unknown"
    return records.json_lines if re.match(r'\{\s*"', head) else "plain"


def split_at(separator: str, document: Document) -> Iterator[Document]:
    """Each part must be read before the next is asked for."""

    def numbered_pieces() -> Iterator[tuple[int, str]]:
        number, rest = 0, ""
        for piece in document:
            *ended, rest = (rest + piece).split(separator)
            yield from enumerate(ended, number)
            number += len(ended)
            certain = max(len(rest) - len(separator) + 1, 0)  # A separator may start after this.
            yield number, rest[:certain]
            rest = rest[certain:]
        yield number, rest

    for _, pieces in itertools.groupby(numbered_pieces(), operator.itemgetter(0)):
        yield map(operator.itemgetter(1), pieces)


def tidied(document: Document) -> Iterator[bytes]:
    """As UTF-8, with no byte-order marks, no blank lines at its start and no space at its end."""
    spaces: list[bytes] = []  # They are kept only if more text follows.
    started = False
    for piece in document:
        data = piece.replace(BOM, "").encode()
        if not started and (blank := data.rfind(b"\n", 0, len(data) - len(data.lstrip())) + 1):
            spaces, data = [], data[blank:]
        if body := data.rstrip():
            yield from (*spaces, body)
            spaces, started = [], True
        spaces.append(data[len(body) :])


def with_unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
