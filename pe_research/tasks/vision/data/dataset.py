"""A split data set, whose images come from memory if they fit, and otherwise through Grain."""

import functools
import hashlib
import math
import os
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from pe_research.core.resolution import Shape
from pe_research.errors import UsageError
from pe_research.tasks.image_task import Stream, resized
from pe_research.tasks.vision.data.index import THREADS, content_hash, in_blocks, index_of, split
from pe_research.tasks.vision.data.source import ImageRecords

Batch = UInt8[np.ndarray, "B height width channels"]

_MEMORY = "PE_RESEARCH_IMAGE_MEMORY_MB"


def _memory_budget() -> int:
    text = os.environ.get(_MEMORY, "").strip() or "1024"
    if not text.isdecimal():
        raise UsageError(f"{_MEMORY} must be a whole number of megabytes, not {text!r}.")
    return int(text) * 2**20


class Dataset:
    def __init__(self, source: ImageRecords) -> None:
        # Training has a budget of its own, so that scoring never pushes it out.
        self._free_bytes = dict.fromkeys(("train", "scoring"), _memory_budget())
        self._held: dict[tuple[Stream, Shape], tuple[Batch, int]] = {}  # With how many are read.
        self._source, self._index = source, index_of(source)
        self._records = split(source, self._index)
        self.classes = source.classes
        self.channels = int(self._index["channels"].max())
        self.labels = {name: self._index["label"][r] for name, r in self._records.items()}

        digests = {name: self._index["digest"][r] for name, r in self._records.items()}
        self.test_copies = int(np.isin(digests["test"], digests["train"]).sum())

        content = hashlib.sha256(f"{len(self.classes)} {self.channels}".encode())
        for stream, records in self._records.items():
            content.update(f"{stream} {len(records)}".encode() + self._index[records].tobytes())
        self.fingerprint = content.hexdigest()[:16]

    def images(self, stream: Stream, places: Int[np.ndarray, "B"], shape: Shape) -> Batch:
        """The images at these places in a stream, scaled to `shape`."""
        records, key = self._records[stream], (stream, shape)
        if key not in self._held:
            whole = (len(records), *shape, self.channels)
            use = "train" if stream == "train" else "scoring"
            if math.prod(whole) > self._free_bytes[use]:
                return self._streamed(records[places], shape)
            self._free_bytes[use] -= math.prod(whole)
            self._held[key] = np.empty(whole, np.uint8), 0
        held, filled = self._held[key]
        if places.max() >= filled:
            end = len(records) if stream == "train" else places.max() + 1
            load = functools.partial(self._load, shape=shape)
            for block in in_blocks(load, records[filled:end].tolist()):
                held[filled : filled + len(block)] = block
                filled += len(block)
            self._held[key] = held, filled
        return held[places]

    def _streamed(self, records: Int[np.ndarray, "B"], shape: Shape) -> Batch:
        import grain

        blocks: Any = [part.tolist() for part in np.array_split(records, THREADS) if len(part)]
        loaded = grain.MapDataset.source(blocks).map(functools.partial(self._load, shape=shape))
        options = grain.ReadOptions(num_threads=len(blocks), prefetch_buffer_size=len(blocks))
        return np.concatenate(list(loaded.to_iter_dataset(options)))

    def _load(self, numbers: list[int], shape: Shape) -> Batch:
        images = np.empty((len(numbers), *shape, self.channels), np.uint8)
        digests = self._index["digest"][numbers].tolist()
        for slot, (data, _) in enumerate(self._source.read(numbers)):
            if content_hash(data) != digests[slot]:
                raise UsageError(
                    f"{self._source.describe(numbers[slot])} has changed since the sweep began. "
                    "Put it back, or start the sweep again on the new data."
                )
            images[slot] = resized(self._source.decode(data), shape)
        return images
