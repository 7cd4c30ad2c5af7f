"""A document is read in pieces: how to divide one, and how to turn it into tidy bytes."""

import itertools
import operator
from collections.abc import Iterable, Iterator

from pe_research.tasks.data.text_files import BOM
from pe_research.tasks.task import Stream

Document = Iterable[str]  # In pieces, since one may exceed memory.
Documents = Iterator[tuple[Stream, Document]]  # Those that come with no split are for training.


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
