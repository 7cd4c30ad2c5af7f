"""One pass over a data set, which finds its faults and what is needed to split and name it."""

import concurrent.futures
import contextlib
import functools
import hashlib
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import Int, Shaped

from pe_research.core.caching import cache_folder
from pe_research.core.cores import core_count
from pe_research.errors import UsageError
from pe_research.tasks.image_task import Stream
from pe_research.tasks.vision.data.decoding import FULL_RANGES, Range, colour, scaled
from pe_research.tasks.vision.data.source import ImageRecords

T = TypeVar("T")
Index = Shaped[np.ndarray, "records"]

_MOST_THREADS = 32  # They share one interpreter lock, so more gain little.
# What the fingerprint covers: a hash of each file's bytes, and what is known of it.
IDENTITY = np.dtype([("digest", "<u8"), ("label", "<i4"), ("channels", "u1")])
_ENTRY = np.dtype(
    [
        *IDENTITY.descr,
        ("pixels", "<u8"),  # A hash, which is the same in any lossless format.
        ("needs_float", "?"),
        ("kind", "i1"),  # 0 for integers of more than 8 bits, 1 for floats, and otherwise -1.
        ("extremes", "<f8", 2),
        ("shown", "<f4", 2),  # The darkest and the brightest pixel, from 0 to 255.
    ]
)
_HELD_OUT_SHARE = 10  # One image in this many.
_BLOCK = 128
_NAMED = 10  # Of the unreadable images.


def content_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


@functools.cache
def _threads() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(min(_MOST_THREADS, core_count()))


def in_blocks(function: Callable[[list[int]], T], numbers: Sequence[int]) -> Iterator[T]:
    """Spreads even one batch over all threads. `function` must not call this again.

    Blocks that have not begun are dropped with the iterator, so Ctrl-C does not wait for them.
    """
    size = max(1, min(_BLOCK, -(-len(numbers) // min(_MOST_THREADS, core_count()))))
    blocks = [list(numbers[start : start + size]) for start in range(0, len(numbers), size)]
    return _threads().map(function, blocks)


def index_of(source: ImageRecords) -> Index:
    """It is kept on disk, so that a large set is read through once on each machine."""
    file = cache_folder("images") / f"index-3-{source.stamp}.npy"
    with contextlib.suppress(Exception):  # A cache in any state is only slow.
        index = np.load(file)
        if index.dtype == _ENTRY and index.shape == (source.count,):
            return index
    if source.count > 1000:
        print(f"Checking the {source.count:,} images of {source.where}, once.", file=sys.stderr)
    index = _scan(source, FULL_RANGES)
    if (ranges := ranges_of(index)) != FULL_RANGES:
        index = _scan(source, ranges)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            np.save(partial, index)
        Path(partial.name).replace(file)
    return index


def ranges_of(index: Index) -> tuple[Range, Range]:
    """One for the whole set, so that a brighter image stays brighter."""
    integers, floats = (index["extremes"][index["kind"] == kind] for kind in (0, 1))
    return (
        Range.holding(integers, is_float=False) if len(integers) else FULL_RANGES[0],
        Range.holding(floats, is_float=True) if len(floats) else FULL_RANGES[1],
    )


def require_visible(source: ImageRecords, index: Index) -> None:
    """A model would train on a blank set without a word, and score chance."""
    darkest, brightest = index["shown"].T
    if np.quantile(brightest, 0.9) - np.quantile(darkest, 0.1) >= 1:
        return
    sizes, remedy = np.abs(index["extremes"]).max(axis=1), "Check how they were saved."
    if np.ptp(index["shown"]) >= 1 and sizes.any():
        low, high = index["extremes"][sizes.argmax()]
        remedy = (
            f"All share one scale, and {source.describe(int(sizes.argmax()))} has values from "
            f"{low:g} to {high:g}. Clip or remove such images."
        )
    raise UsageError(
        f"Most images of {source.where} come out blank, within 1 of 255 levels. {remedy}"
    )


def _scan(source: ImageRecords, ranges: tuple[Range, Range]) -> Index:
    index, faults = np.zeros(source.count, _ENTRY), {}

    def scan(numbers: list[int]) -> None:
        for number, (data, label) in zip(numbers, source.read(numbers), strict=True):
            try:
                if not 0 <= label < len(source.classes):
                    raise ValueError("it has no label")
                pixels = scaled(found := source.decode(data), ranges)
                is_deep = found.dtype != np.uint8
                index[number] = (
                    *(content_hash(data), label, pixels.shape[-1]),
                    content_hash(repr(pixels.shape).encode() + pixels.tobytes()),
                    pixels.dtype != np.uint8,
                    found.dtype.kind == "f" if is_deep else -1,
                    (colour(found).min(), colour(found).max()) if is_deep else (0, 0),
                    (pixels.min(), pixels.max()),
                )
            except Exception as error:  # Pillow raises many kinds.
                faults[number] = f"\n  {source.describe(number)}: {error}"

    # Pillow's warnings name no file, and what matters among them is refused by name.
    with warnings.catch_warnings(action="ignore"):
        list(in_blocks(scan, range(source.count)))
    if faults:
        named = "".join(faults[number] for number in sorted(faults)[:_NAMED])
        raise UsageError(
            f"Cannot read {len(faults):,} of the images of {source.where}. Replace, convert or "
            f"remove {'these' if len(faults) <= _NAMED else 'them, starting with'}:{named}"
        )
    return index


def split(source: ImageRecords, index: Index) -> tuple[dict[Stream, Int[np.ndarray, "_"]], int]:
    """The records of each stream, in the order of their digests, and how many were left out.

    Contents alone decide it, so names, shards and random generators do not, and the copies of an
    image are never on both sides of a line drawn here. A test set that came with the data loses
    the images that are trained on.
    """
    order, pixels = np.lexsort((index["label"], index["digest"])), index["pixels"]
    train, test = order[order < source.training], order[order >= source.training]
    sizes = np.bincount(index["label"][train], minlength=len(source.classes))
    if not sizes.all():
        raise UsageError(
            f"The class {source.classes[sizes.argmin()]!r} of {source.where} has no training "
            "images. Add some, or remove the class."
        )
    shares, needed = np.maximum(sizes // _HELD_OUT_SHARE, 1), 2 if len(test) else 3

    def carve(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distinct = train[np.sort(np.unique(pixels[train], return_index=True)[1])]
        free = distinct[~np.isin(pixels[distinct], pixels[test])]
        labels, chosen = index["label"][free], []
        for label, share in enumerate(shares):
            members = np.flatnonzero(labels == label)
            if len(members) < 2:
                raise UsageError(
                    f"The class {source.classes[label]!r} of {source.where} needs {needed} "
                    "different images or more, so that some can be held out. Add some, or remove "
                    "the class."
                )
            chosen.append(members[: min(share, max(1, len(members) // 3))])
        held = free[np.sort(np.concatenate(chosen))]
        return train[~np.isin(pixels[train], pixels[held])], held

    if not len(test):
        train, test = carve(train, test)
    if not len(unseen := test[~np.isin(pixels[test], pixels[train])]):
        raise UsageError(
            f"Nothing is left to score: every test image of {source.where} is also a training "
            "image. Take them out of training, or remove the test set to have some held out."
        )
    train, validation = carve(train, test)
    return {"train": train, "validation": validation, "test": unseen}, len(test) - len(unseen)
