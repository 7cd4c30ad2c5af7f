"""A split data set, whose images come from memory if they fit, and otherwise from disk."""

import functools
import hashlib
import math
import os
import threading
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int, Shaped

from pe_research.core.resolution import Shape
from pe_research.errors import UsageError
from pe_research.tasks.image_task import Picture, Stream, center_cropped, resized
from pe_research.tasks.vision.data.decoding import FULL_RANGES, scaled
from pe_research.tasks.vision.data.index import (
    IDENTITY,
    content_hash,
    in_blocks,
    index_of,
    ranges_of,
    require_visible,
    split,
)
from pe_research.tasks.vision.data.source import ImageRecords

Batch = Shaped[np.ndarray, "B height width channels"]

_MEMORY = "PE_RESEARCH_IMAGE_MEMORY_MB"


def _memory_budget() -> int:
    text = os.environ.get(_MEMORY, "").strip() or "1024"
    if not text.isdecimal():
        raise UsageError(f"{_MEMORY} must be a whole number of megabytes, not {text!r}.")
    return int(text) * 2**20


def _use(stream: Stream) -> str:
    """Training has a budget of its own, so that scoring never pushes it out."""
    return "train" if stream == "train" else "scoring"


class Dataset:
    def __init__(self, source: ImageRecords, center_crop: float | None = None) -> None:
        self._free_bytes = dict.fromkeys(("train", "scoring"), _memory_budget())
        self._held: dict[tuple[Stream, Shape], tuple[Batch, int]] = {}  # With how many are read.
        self._filling = threading.Lock()  # Batches are read ahead on several threads.
        self._originals: dict[int, Picture] = {}  # By record number.
        self._center_crop = center_crop
        self._source, self._index = source, index_of(source)
        require_visible(source, self._index)
        self._records, self.left_out = split(source, self._index)
        self.classes, self.skipped = source.classes, source.skipped
        self.channels = int(self._index["channels"].max())
        self.labels = {name: self._index["label"][r] for name, r in self._records.items()}
        self._ranges = ranges_of(self._index)
        self.dtype = np.float32 if self._index["needs_float"].any() else np.uint8

        content = hashlib.sha256(f"{len(self.classes)} {self.channels}".encode())
        identities = self._index[list(IDENTITY.names or ())].astype(IDENTITY)
        for stream, records in self._records.items():
            content.update(f"{stream} {len(records)}".encode() + identities[records].tobytes())
        if self._ranges != FULL_RANGES or self.dtype != np.uint8:  # The same files, other pixels.
            content.update(np.array(self._ranges, "<f8").tobytes())
        self.fingerprint = content.hexdigest()[:16]

    def images(self, stream: Stream, places: Int[np.ndarray, "B"], shape: Shape) -> Batch:
        """The images at these places in a stream, scaled to `shape`."""
        load = functools.partial(self._load, shape=shape)
        with self._filling:
            held = self._hold(stream, shape, int(places.max()) + 1)
        if held is None:
            return np.concatenate(list(in_blocks(load, self._records[stream][places].tolist())))
        return held[places]

    def fits(self, stream: Stream, shape: Shape) -> bool:
        values = len(self._records[stream]) * math.prod(shape) * self.channels
        size = values * np.dtype(self.dtype).itemsize
        return size <= self._free_bytes[_use(stream)] or (stream, shape) in self._held

    def _hold(self, stream: Stream, shape: Shape, count: int) -> Batch | None:
        """The whole stream, with at least the first `count` read. None if it does not fit."""
        records, key = self._records[stream], (stream, shape)
        if not self.fits(stream, shape):
            return None
        if key not in self._held:
            self._held[key] = np.empty((len(records), *shape, self.channels), self.dtype), 0
            self._free_bytes[_use(stream)] -= self._held[key][0].nbytes
        held, filled = self._held[key]
        end = len(records) if stream == "train" else count
        load = functools.partial(self._load, shape=shape)
        for block in in_blocks(load, records[filled:end].tolist()):
            held[filled : filled + len(block)] = block
            filled += len(block)
        self._held[key] = held, filled
        return held

    def originals(self, places: Int[np.ndarray, "B"]) -> Iterator[Picture]:
        """The images at these places in the training stream, at their own sizes."""
        records = self._records["train"][places].tolist()
        held = [(number, self._originals.get(number)) for number in records]
        fresh = self._decoded([number for number, pixels in held if pixels is None])
        for number, found in held:
            pixels = next(fresh) if found is None else found
            if found is None and pixels.nbytes <= self._free_bytes["train"]:
                self._free_bytes["train"] -= pixels.nbytes
                self._originals[number] = pixels
            yield np.broadcast_to(pixels, (*pixels.shape[:2], self.channels))

    def _load(self, numbers: list[int], shape: Shape) -> Batch:
        images = np.empty((len(numbers), *shape, self.channels), self.dtype)
        share = self._center_crop
        for slot, pixels in enumerate(self._decoded(numbers)):
            images[slot] = center_cropped(pixels, shape, share) if share else resized(pixels, shape)
        return images

    def _decoded(self, numbers: list[int]) -> Iterator[Picture]:
        digests = self._index["digest"][numbers].tolist()
        for slot, (data, _) in enumerate(self._source.read(numbers)):
            if content_hash(data) != digests[slot]:
                raise UsageError(
                    f"{self._source.describe(numbers[slot])} has changed since the sweep began. "
                    "Put it back, or start the sweep again on the new data."
                )
            yield scaled(self._source.decode(data), self._ranges).astype(self.dtype, copy=False)
