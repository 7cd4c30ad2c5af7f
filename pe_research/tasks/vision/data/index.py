"""One pass over a data set, which finds its faults and what is needed to split and name it."""

import concurrent.futures
import contextlib
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import Int, Shaped

from pe_research.core.caching import cache_folder
from pe_research.errors import UsageError
from pe_research.tasks.image_task import Stream
from pe_research.tasks.vision.data.decoding import FULL_RANGES, Range, colour, scaled
from pe_research.tasks.vision.data.source import ImageRecords

T = TypeVar("T")
Index = Shaped[np.ndarray, "records"]

THREADS = min(16, os.cpu_count() or 1)
# What the fingerprint covers: a hash of each file's bytes, and what is known of it.
IDENTITY = np.dtype([("digest", "<u8"), ("label", "<i4"), ("channels", "u1")])
_ENTRY = np.dtype(
    [
        *IDENTITY.descr,
        ("pixels", "<u8"),  # A hash, which is the same in any lossless format.
        ("needs_float", "?"),
        ("kind", "i1"),  # 0 for integers of more than 8 bits, 1 for floats, and otherwise -1.
        ("extremes", "<f8", 2),
    ]
)
_HELD_OUT_SHARE = 10  # One image in this many.
_BLOCK = 128
_NAMED = 10  # Of the unreadable images.


def content_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def in_blocks(function: Callable[[list[int]], T], numbers: Sequence[int]) -> Iterator[T]:
    blocks = [list(numbers[start : start + _BLOCK]) for start in range(0, len(numbers), _BLOCK)]
    pool = concurrent.futures.ThreadPoolExecutor(THREADS)
    try:
        yield from pool.map(function, blocks)
    finally:  # Ctrl-C must not wait for the whole data set.
        pool.shutdown(cancel_futures=True)


def index_of(source: ImageRecords) -> Index:
    """It is kept on disk, so that a large set is read through once on each machine."""
    file = cache_folder("images") / f"index-2-{source.stamp}.npy"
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
