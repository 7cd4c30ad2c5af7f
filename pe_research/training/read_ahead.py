"""A Grain pipeline for each seed, which lasts through training and reads a chunk of steps ahead."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

Rows = tuple[np.ndarray, ...]  # One step's arrays.
Load = Callable[[int, int], Rows]  # Of a seed and a step, which alone decide them.

_THREADS = 2  # For each seed. A batch is spread over all cores, and this fills the gaps.


class _Stream:
    """One seed's batches, from some step on."""

    def __init__(self, load: Callable[[int], Rows], first: int, end: int, ahead: int) -> None:
        import grain  # Half a second, which only a slow load is worth.

        steps: Any = range(first, end)
        options = grain.ReadOptions(min(_THREADS, ahead), prefetch_buffer_size=ahead)
        self._batches = iter(grain.MapDataset.source(steps).map(load).to_iter_dataset(options))
        self._batches.start_prefetch()
        # The last chunk stays: a pause may end it early, and other members may have this seed.
        self._first, self._held = first, list[Rows]()

    def reaches(self, step: int) -> bool:
        return self._first <= step <= self._first + len(self._held)

    def take(self, steps: range) -> list[Rows]:
        self._first, self._held = steps.start, self._held[steps.start - self._first :]
        self._held += [next(self._batches) for _ in steps[len(self._held) :]]
        return self._held[: len(steps)]


class _Reader:
    """Keeps the streams of the `most_seeds` that were last asked for, which bounds its memory."""

    def __init__(self, load: Load, end: int, ahead: int, most_seeds: int) -> None:
        self._load, self._end, self._ahead, self._most_seeds = load, end, ahead, most_seeds
        self._streams: dict[int, _Stream] = {}

    def read(self, seeds: Collection[int], steps: range) -> dict[int, list[Rows]]:
        # They are taken out, so that one which raises is not used again.
        streams = {seed: self._stream(seed, steps) for seed in seeds}
        chunks = {seed: stream.take(steps) for seed, stream in streams.items()}
        self._streams = dict([*self._streams.items(), *streams.items()][-self._most_seeds :])
        return chunks

    def _stream(self, seed: int, steps: range) -> _Stream:
        end, stream = max(self._end, steps.stop), self._streams.pop(seed, None)
        if stream and stream.reaches(steps.start) and end == self._end:
            return stream
        return _Stream(functools.partial(self._load, seed), steps.start, end, self._ahead)


reader = functools.lru_cache(1)(_Reader)  # A worker trains one unit at a time.
