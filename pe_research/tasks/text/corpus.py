"""A corpus as three files of tokens, written once and then mapped into memory."""

import hashlib
import itertools
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pe_research.core.caching import cache_folder, digest
from pe_research.errors import UsageError
from pe_research.tasks.data.preparing import checksum, fill_once
from pe_research.tasks.data.split_names import some
from pe_research.tasks.task import Stream
from pe_research.tasks.text.folders import FORMATS
from pe_research.tasks.text.leaks import Leaks, find_leaks
from pe_research.tasks.text.sources import Source
from pe_research.tasks.text.splitting import STREAMS, Spans, Spool
from pe_research.tasks.text.vocabulary import Vocabulary

DEFAULT_SHARE = 0.05

_VERSION = 3  # Raise it if the same source would give other files.
_FACTS, _SEAL = "facts.json", "seal"
_BLOCK, _BLOCKS = 2**20, 32  # How much of a file is checked each time that it is opened.


class _Written(NamedTuple):
    documents: int
    left_out: int  # Tokens.


class Corpus:
    def __init__(self, source: Source, vocabulary: Vocabulary, shares: dict[Stream, float]) -> None:
        self._source, self._vocabulary, self._shares = source, vocabulary, shares
        self._dtype = np.dtype("<u2" if len(vocabulary.sizes) <= 2**16 else "<u4")
        name = digest([_VERSION, source.stamp, vocabulary.stamp, shares])
        folder = fill_once(cache_folder("text") / name, self._fill, _is_sound)
        facts = json.loads((folder / _FACTS).read_bytes())
        self.fingerprint: str = facts["fingerprint"]
        self.left_out: int = facts["left_out"]
        self.remarks: list[str] = facts["remarks"]
        self.tokens = {stream: self._mapped(folder / stream) for stream in STREAMS}

    def _mapped(self, file: Path) -> np.ndarray:
        if not file.stat().st_size:  # An empty file cannot be mapped.
            return np.zeros(0, self._dtype)
        return np.asarray(np.memmap(file, self._dtype, "r"))

    def _fill(self, folder: Path) -> None:
        source = self._source
        print(f"Turning {source.where} into tokens, once.", file=sys.stderr)
        with tempfile.TemporaryFile(dir=folder) as file:
            spool = Spool(file, source.documents)
            spans = spool.split(self._shares)
            self._check(spool, spans)
            leaks = find_leaks(spool, spans, folder)
            written = {s: self._write(spool, spans[s], leaks[s], folder / s) for s in STREAMS}
        for stream in STREAMS[:2]:
            if len(spans[stream]) and not written[stream].documents:
                raise self._all_leaked(stream, stream in spool.given)

        counts = ", ".join(f"{written[s].documents:,} {s}" for s in STREAMS[::-1])
        remarks = [f"Documents: {counts}."]
        if own := [stream for stream in STREAMS[1::-1] if stream in spool.given]:
            remarks.append(f"Splits that came with it: {', '.join(own)}.")
        if spool.copies:
            remarks.append(f"Copies of documents, left out: {spool.copies:,}.")
        if source.skipped:
            remarks.append(f"Skipped: {some(source.skipped)}.")
        if left_out := sum(one.left_out for one in written.values()):
            counts = ", ".join(f"{written[s].left_out:,} {s}" for s in STREAMS[1::-1])
            remarks.append(f"Held-out tokens that repeat other splits, left out: {counts}.")
        identity = [self._vocabulary.identity, [checksum(folder / s) for s in STREAMS]]
        facts = {"fingerprint": digest(identity), "left_out": left_out, "remarks": remarks}
        (folder / _FACTS).write_text(json.dumps(facts))
        (folder / _SEAL).write_bytes(_seal(folder))

    def _check(self, spool: Spool, spans: dict[Stream, Spans]) -> None:
        where, skipped = self._source.where, self._source.skipped
        if not spool.given:
            aside = f" (skipped: {some(skipped)})" if skipped else ""
            raise UsageError(f"{where} has no text{aside}. Give {FORMATS}.")
        for stream, share in self._shares.items():
            if stream in spool.given and share != DEFAULT_SHARE:
                raise UsageError(f"{where} has its own {stream} split. Remove {stream}_share.")
        # A text that is only scored needs no training split, and a split may be given no share.
        carved = {s: share for s, share in self._shares.items() if s not in spool.given}
        wanted = {"test", *spool.given}
        if "train" in spool.given:
            wanted |= {stream for stream, share in carved.items() if share}
            wanted -= {"train"} if math.isclose(sum(carved.values()), 1) else set()
        elif "test" not in spool.given or set(carved.values()) - {DEFAULT_SHARE, 0}:
            raise UsageError(
                f"{where} has no text for training, from which a missing split would be taken. "
                "Add files for that split, or for training."
            )
        for stream in STREAMS[::-1]:
            if stream in wanted and not len(spans[stream]):
                aside = " that is not also in another split" if len(spool.given) > 1 else ""
                raise UsageError(
                    f"{where} is too short: it leaves no {stream} text{aside}. Use more."
                )

    def _all_leaked(self, stream: Stream, is_given: bool) -> UsageError:
        others = "training" if stream == "test" else "training or test"
        remedy = (
            f"Take it out of those files, or remove the {stream} files to have some held out."
            if is_given
            else "Remove the repeats, or set document_separator to what stands between them, such "
            "as '\\n', so that each is kept once."
        )
        return UsageError(
            f"Nothing is left to score: all the {stream} text of {self._source.where} also occurs "
            f"in its {others} text. {remedy}"
        )

    def _write(self, spool: Spool, spans: Spans, leaks: Leaks, target: Path) -> _Written:
        """The text on either side of a leak is joined, since it is still one document."""
        documents, left_out, encode = 0, 0, self._vocabulary.encode
        boundary = np.array(self._vocabulary.boundary, self._dtype).tobytes()
        with target.open("wb") as file:
            for number, (first, last) in enumerate(spans):
                edges = [int(first), *itertools.chain(*leaks.get(number, ())), int(last)]
                parts = list(itertools.pairwise(edges))
                left_out += sum(len(encode(piece)) for piece in _pieces(spool, parts[1::2]))
                for count, piece in enumerate(_pieces(spool, parts[::2])):
                    if count == 0:
                        file.write(boundary if documents else b"")
                        documents += 1
                    file.write(encode(piece).astype(self._dtype).tobytes())
            file.flush()
            os.fsync(file.fileno())
        return _Written(documents, left_out)


def _pieces(spool: Spool, parts: list[tuple[int, int]]) -> Iterator[str]:
    return (piece for start, stop in parts if start < stop for piece in spool.pieces(start, stop))


def _seal(folder: Path) -> bytes:
    """Covers small files whole, and evenly spaced blocks of large ones."""
    seal = hashlib.sha256()
    for name in (*STREAMS, _FACTS):
        size = (folder / name).stat().st_size
        seal.update(str(size).encode())
        with (folder / name).open("rb") as file:
            for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(start)
                seal.update(file.read(_BLOCK))
    return seal.digest()


def _is_sound(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _seal(folder)
    except OSError:
        return False
