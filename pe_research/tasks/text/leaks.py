"""Finds the held-out text that also occurs in training.

Text is compared in n-grams of `GRAM` characters. White space, the case of ASCII letters and
long runs of one character do not count, so neither does layout. A Chinese, Japanese or Korean
character counts as two. A passage that shared n-grams cover is a leak if

- it has `LONG_BYTES`, or
- such passages make up `NEAR_COPY` of its document, or
- it has `PASSAGE` characters, and such passages make up `TOLERATED` of the stream.

Anything less is taken for the stock phrases and quotations that all natural text has.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Int, UInt64

from pe_research.tasks.task import Stream
from pe_research.tasks.text.splitting import Spans, Spool

GRAM, PASSAGE, LONG_BYTES = 32, 64, 140
NEAR_COPY, TOLERATED = 0.7, 0.01

Hashes = UInt64[np.ndarray, "n"]
# For each document that has any, by its number: where each leak starts and stops in the spool.
Leaks = dict[int, list[list[int]]]

_CHUNK = 2**18
_FIRST_WIDE = 0x2E80
_LONGEST_RUN = 8  # Of one character. More, as in a line of dashes, are not counted.
_SHORTEST_REST = 32  # Bytes. Less than this beside a leak, such as a suffix, goes with it.
# One for each doubling of an n-gram's length, and one to mix the last character into the top bits.
_MULTIPLIERS = np.array(
    [
        *(0x9E3779B97F4A7C13, 0xC2B2AE3D27D4EB4B, 0x165667B19E3779FB),
        *(0xD6E8FEB86659FD93, 0xA0761D6478BD642B, 0xE7037ED1A0B428DB),
    ],
    np.uint64,
)


def find_leaks(spool: Spool, spans: dict[Stream, Spans], scratch: Path) -> dict[Stream, Leaks]:
    """Validation also loses what is in test, since it is used to choose among runs."""
    held_out = np.concatenate([spans["validation"], spans["test"]])
    with tempfile.TemporaryFile(dir=scratch) as file:
        index = _Index(file, (hashes for hashes, _ in _grams(spool, held_out)))
        leaks: dict[Stream, Leaks] = {"train": {}}
        pairs: list[tuple[Stream, Stream]] = [("train", "test"), ("test", "validation")]
        for seen, scored in pairs:
            for hashes, _ in _grams(spool, spans[seen]):
                index.is_seen[index.find(np.sort(index.likely(hashes)))] = True
            leaks[scored] = _leaks(_shared_passages(spool, spans[scored], index), spans[scored])
    return leaks


class _Index:
    """The held-out n-grams, sorted in a file, so that they need not fit in memory."""

    def __init__(self, file: IO[bytes], chunks: Iterator[Hashes]) -> None:
        for hashes in itertools.chain(chunks, [np.array([2**64 - 1], np.uint64)]):
            file.write(hashes.tobytes())  # The last ends every search.
        file.flush()
        self._hashes = np.asarray(np.memmap(file, np.uint64, "r+"))
        self._hashes.sort()
        self.is_seen = np.asarray(
            np.memmap(file, bool, "r+", self._hashes.nbytes, len(self._hashes))
        )
        # A Bloom filter of one hash function spares most n-grams the search.
        bits = len(self._hashes).bit_length() + 3
        self._shift, self._filter = np.uint64(64 - bits), np.zeros(2**bits // 8, np.uint8)
        for start in range(0, len(self._hashes), _CHUNK):
            np.bitwise_or.at(self._filter, *self._bits(self._hashes[start : start + _CHUNK]))

    def _bits(self, hashes: Hashes) -> tuple[np.ndarray, np.ndarray]:
        slots = (hashes >> self._shift).view(np.int64)
        return slots >> 3, np.uint8(1) << (slots & 7).astype(np.uint8)

    def likely(self, hashes: Hashes) -> Hashes:
        byte, bit = self._bits(hashes)
        return hashes[self._filter[byte] & bit > 0]

    def find(self, hashes: Hashes) -> Int[np.ndarray, "found"]:
        places = np.searchsorted(self._hashes, hashes)
        return places[self._hashes[places] == hashes]


def _chunks(spool: Spool, spans: Spans) -> Iterator[bytes]:
    """The documents, with a NUL after each."""
    chunk = bytearray()
    for start, stop in spans:
        for piece in itertools.chain(spool.pieces(int(start), int(stop)), "\0"):
            chunk += piece.encode()
            if len(chunk) >= _CHUNK:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)


def _grams(spool: Spool, spans: Spans) -> Iterator[tuple[Hashes, Int[np.ndarray, "n+GRAM"]]]:
    """The hash of each n-gram, or 0 across documents, and its characters' places in `_chunks`."""
    codes, places, done = np.zeros(_LONGEST_RUN, np.uint32), np.zeros(_LONGEST_RUN, int), 0
    for chunk in _chunks(spool, spans):
        new = np.frombuffer(chunk.lower().decode().encode("utf-32-le"), "<u4")
        starts = done + np.flatnonzero(np.frombuffer(chunk, np.uint8) & 0xC0 != 0x80)
        visible = np.flatnonzero((new > 0x20) & (new != 0xA0) & (new != 0x3000) | (new == 0))
        kept = visible.repeat(1 + (new[visible] >= _FIRST_WIDE))
        recent = np.append(codes[-_LONGEST_RUN:], new[kept])
        differs = [
            recent[back : back + len(kept)] != recent[_LONGEST_RUN:] for back in range(_LONGEST_RUN)
        ]
        kept = kept[np.any(differs, 0)]
        codes, places = np.append(codes[-GRAM:], new[kept]), np.append(places[-GRAM:], starts[kept])
        done += len(chunk)
        if len(codes) > GRAM:
            # The last character waits for the next chunk: here it only shows where an n-gram stops.
            hashes, has_end = codes[:-1].astype(np.uint64), codes[:-1] == 0
            for doublings, multiplier in enumerate(_MULTIPLIERS[:-1]):
                half = 2**doublings
                hashes = hashes[:-half] * multiplier + hashes[half:]
                has_end = has_end[:-half] | has_end[half:]
            yield hashes * _MULTIPLIERS[-1] * ~has_end, places


def _shared_passages(spool: Spool, spans: Spans, index: _Index) -> Int[np.ndarray, "passages 3"]:
    """The start and stop in `_chunks`, and the length, of each run of n-grams that were seen."""
    runs, done = [np.zeros((0, 4), int)], 0
    for hashes, places in _grams(spool, spans):
        order, is_seen = np.argsort(hashes), np.zeros(len(hashes), bool)
        is_seen[order] = index.is_seen[index.find(hashes[order])]
        first = np.flatnonzero(is_seen & (hashes != 0))
        grams = [places[first], places[first + GRAM], done + first, done + first + GRAM]
        runs.append(_merged(np.stack(grams, 1)))
        done += len(hashes)
    start, stop, first, last = _merged(np.concatenate(runs)).T
    return np.stack([start, stop, last - first], 1)


def _merged(runs: Int[np.ndarray, "n 4"]) -> Int[np.ndarray, "merged 4"]:
    """Joins those that overlap or touch. Each has a start and stop in bytes, then in characters."""
    opens = np.append(True, runs[1:, 2] > runs[:-1, 3])[: len(runs)]
    merged = runs[opens]
    merged[:, 1::2] = runs[np.roll(opens, -1), 1::2]
    return merged


def _leaks(passages: Int[np.ndarray, "passages 3"], spans: Spans) -> Leaks:
    sizes = spans[:, 1] - spans[:, 0]
    starts = np.cumsum(sizes + 1) - sizes - 1
    documents = np.searchsorted(starts, passages[:, 0], "right") - 1
    shared, is_passage = passages[:, 1] - passages[:, 0], passages[:, 2] >= PASSAGE
    is_near_copy = np.bincount(documents, shared, len(spans)) >= NEAR_COPY * sizes
    are_many = shared[is_passage].sum() >= TOLERATED * sizes.sum()
    is_leak = (shared >= LONG_BYTES) | is_near_copy[documents] | (is_passage & are_many)
    in_spool = passages[:, :2] + (spans[:, 0] - starts)[documents, None]

    leaks: Leaks = {}
    for number, (start, stop) in zip(
        documents[is_leak].tolist(), in_spool[is_leak].tolist(), strict=True
    ):
        first, last = spans[number].tolist()
        found = leaks.setdefault(number, [[first, first]])
        stop = last if last - stop < _SHORTEST_REST else stop
        if start - found[-1][1] < _SHORTEST_REST:
            found[-1][1] = stop
        else:
            found.append([start, stop])
    return leaks
