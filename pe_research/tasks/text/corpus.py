"""A corpus as three files of tokens, written once and then mapped into memory."""

import hashlib
import json
import mmap
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pe_research.core.caching import cache_folder, digest
from pe_research.errors import UsageError
from pe_research.tasks.data.preparing import fill_once
from pe_research.tasks.task import Stream
from pe_research.tasks.text.sources import Documents
from pe_research.tasks.text.splitting import STREAMS, Spans, Spool
from pe_research.tasks.text.vocabulary import Vocabulary

DEFAULT_SHARE = 0.05

_VERSION = 1  # Raise it if the same source would give other files.
_FACTS = "facts.json"
_BLOCK, _BLOCKS = 2**20, 32  # How much of a file is checked each time that it is opened.
# To find leaks, so many passages of so many tokens are sought in so many bytes of training tokens.
_PROBES, _PROBE, _SEARCHED = 20, 200, 2**27


class Corpus:
    def __init__(
        self, source: Documents, vocabulary: Vocabulary, shares: dict[Stream, float]
    ) -> None:
        self._source, self._vocabulary, self._shares = source, vocabulary, shares
        self._dtype = np.dtype("<u2" if len(vocabulary.sizes) <= 2**16 else "<u4")
        name = digest([_VERSION, source.stamp, vocabulary.stamp, shares])
        folder = fill_once(cache_folder("text") / name, self._fill, _is_sound)
        facts = json.loads((folder / _FACTS).read_bytes())["facts"]
        self.fingerprint: str = facts["fingerprint"]
        self.remarks: list[str] = facts["remarks"]
        self.tokens = {s: np.asarray(np.memmap(folder / s, self._dtype, "r")) for s in STREAMS}

    def _fill(self, folder: Path) -> None:
        source = self._source
        print(f"Turning {source.where} into tokens, once.", file=sys.stderr)
        with tempfile.TemporaryFile(dir=folder) as file:
            spool = Spool(file, source.documents())
            spans = spool.split(self._shares)
            self._check(spool, spans)
            digests = [self._write(spool, spans[stream], folder / stream) for stream in STREAMS]

        remarks = [f"Documents: {', '.join(f'{len(spans[s]):,} {s}' for s in STREAMS[::-1])}."]
        if own := [stream for stream in STREAMS[1::-1] if stream in spool.given]:
            remarks.append(f"Splits that came with it: {', '.join(own)}.")
        if spool.copies:
            remarks.append(f"Copies of documents, left out: {spool.copies:,}.")
        if source.skipped:
            remarks.append(f"Skipped: {_some(source.skipped)}.")
        if leaks := self._leaks(folder):
            remarks.append(
                f"Its text repeats, which flatters scores: {leaks} of {_PROBES} sampled test "
                "passages are also in training."
            )
        facts = {"fingerprint": digest([self._vocabulary.identity, digests]), "remarks": remarks}
        (folder / _FACTS).write_text(json.dumps({"facts": facts, "seal": _seal(folder, facts)}))

    def _check(self, spool: Spool, spans: dict[Stream, Spans]) -> None:
        where, skipped = self._source.where, self._source.skipped
        if "train" not in spool.given:
            raise UsageError(
                f"{where} has no text{' for training' * bool(spool.given)}"
                f"{f' (skipped: {_some(skipped)})' if skipped else ''}. Give plain text or JSON "
                "Lines, gzipped or not."
            )
        for stream, share in self._shares.items():
            if stream in spool.given and share != DEFAULT_SHARE:
                raise UsageError(f"{where} has its own {stream} split. Remove {stream}_share.")
        for stream in STREAMS[::-1]:
            if not len(spans[stream]):
                raise UsageError(
                    f"{where} is too short: it leaves no {stream} text"
                    f"{' that is not also in another split' * (len(spool.given) > 1)}. Use more."
                )

    def _write(self, spool: Spool, spans: Spans, target: Path) -> str:
        content = hashlib.sha256()
        boundary = np.array(len(self._vocabulary.sizes) - 1, self._dtype).tobytes()
        with target.open("wb") as file:

            def add(data: bytes) -> None:
                content.update(data)
                file.write(data)

            for number, (start, stop) in enumerate(spans):
                add(boundary if number else b"")
                for piece in spool.pieces(int(start), int(stop)):
                    add(self._vocabulary.encode(piece).astype(self._dtype).tobytes())
            file.flush()
            os.fsync(file.fileno())
        return content.hexdigest()

    def _leaks(self, folder: Path) -> int:
        """Text can repeat within a document, or across documents that are not quite copies."""
        test = np.memmap(folder / "test", self._dtype, "r")
        if len(test) < _PROBE:
            return 0
        starts = np.linspace(0, len(test) - _PROBE, _PROBES).astype(int)
        with (
            (folder / "train").open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as train,
        ):
            passages = (test[start : start + _PROBE].tobytes() for start in starts)
            return sum(train.find(passage, 0, _SEARCHED) >= 0 for passage in passages)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def _seal(folder: Path, facts: dict[str, Any]) -> str:
    """Covers small files whole, and evenly spaced blocks of large ones."""
    seal = hashlib.sha256(digest(facts).encode())
    for stream in STREAMS:
        size = (folder / stream).stat().st_size
        seal.update(str(size).encode())
        with (folder / stream).open("rb") as file:
            for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(start)
                seal.update(file.read(_BLOCK))
    return seal.hexdigest()


def _is_sound(folder: Path) -> bool:
    try:
        kept = json.loads((folder / _FACTS).read_bytes())
        return kept["seal"] == _seal(folder, kept["facts"])
    except (OSError, ValueError, LookupError, TypeError):
        return False
