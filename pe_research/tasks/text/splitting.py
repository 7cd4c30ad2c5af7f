"""Divides documents among the streams, by their text alone: no name, order or tokenizer counts."""

import hashlib
import math
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
from jaxtyping import Int

from pe_research.tasks.task import Stream
from pe_research.tasks.text.reading import Documents, tidied

# Where each document starts and stops in the spool.
Spans = Int[np.ndarray, "documents 2"]

# A document that is in several stays in the first.
STREAMS: tuple[Stream, ...] = ("test", "validation", "train")
_ENTRY = np.dtype([("digest", "S16"), ("stream", "u1"), ("span", "<i8", 2)])
_SLACK = 0.1  # A share may be out by so much of itself, to keep a document whole.
_PIECE = 2**20
_LAST_LONE_SPACE = re.compile(rb".*[!-~](?= [!-~])|.+(?= )", re.DOTALL)


class Spool:
    """Holds the text in a file, and in memory only where each document is."""

    def __init__(self, file: IO[bytes], documents: Documents) -> None:
        self._file = file
        index = np.fromiter(self._written(documents), _ENTRY)
        # Sorting by digest shuffles a sorted corpus, and brings copies together.
        index = index[np.lexsort((index["stream"], index["digest"]))]
        distinct = index[np.unique(index["digest"], return_index=True)[1]]
        self.copies = len(index) - len(distinct)
        self.given = {STREAMS[number] for number in np.unique(index["stream"])}
        self._spans = {s: distinct["span"][distinct["stream"] == n] for n, s in enumerate(STREAMS)}

    def _written(self, documents: Documents) -> Iterator[tuple]:
        stop = 0
        for stream, document in documents:
            start, digest = stop, hashlib.sha256()
            for data in tidied(document):
                digest.update(data)
                stop += self._file.write(data)
            if stop > start:
                yield digest.digest()[:16], STREAMS.index(stream), (start, stop)

    def split(self, shares: dict[Stream, float]) -> dict[Stream, Spans]:
        """Each stream that is not given takes its share of the bytes from the end of `train`."""
        spans, total = dict(self._spans), np.diff(self._spans["train"]).sum()
        carved = [stream for stream in STREAMS[:2] if stream not in self.given and shares[stream]]
        for stream in carved:
            if stream == carved[-1] and math.isclose(sum(shares[s] for s in carved), 1):
                spans["train"], spans[stream] = spans[stream], spans["train"]  # All that is left.
            elif len(spans["train"]):
                wanted = round(total * shares[stream])
                spans["train"], spans[stream] = self._carve(spans["train"], wanted)
        return spans

    def _carve(self, spans: Spans, wanted: int) -> tuple[Spans, Spans]:
        before = np.append(0, np.cumsum(np.diff(spans)))
        goal = max(before[-1] - wanted, 0)
        nearest = np.abs(before - goal).argmin()
        if abs(before[nearest] - goal) <= _SLACK * wanted:
            return spans[:nearest], spans[nearest:]
        number = np.searchsorted(before, goal) - 1
        cut = self._character_at(spans[number, 0] + goal - before[number])
        kept, held = spans[: number + 1].copy(), spans[number:].copy()
        kept[-1, 1] = held[0, 0] = cut
        return kept[kept[:, 0] < kept[:, 1]], held

    def _character_at(self, place: int) -> int:
        """Where the character that has this byte starts."""
        while self._read(place, place + 1)[0] & 0xC0 == 0x80:
            place -= 1
        return place

    def _read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def pieces(self, start: int, stop: int) -> Iterator[str]:
        """A span's text, cut before a lone space, where tokenizers start a new token anyway."""
        while stop - start > _PIECE:
            data = self._read(start, self._character_at(start + _PIECE))
            space = _LAST_LONE_SPACE.match(data)
            data = space[0] if space else data
            start += len(data)
            yield data.decode()
        yield self._read(start, stop).decode()
