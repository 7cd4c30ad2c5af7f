"""What a data set offers, wherever it is kept: numbered records that can be read in any order."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import UInt8

Pixels = UInt8[np.ndarray, "h w C"]  # With one channel or three.


class Record(NamedTuple):
    data: bytes  # The image as it is stored.
    label: int


class ImageRecords(Protocol):
    where: str  # A folder or a name, for messages.
    classes: list[str]
    training: int  # How many of the records are for training. The rest, if any, are for tests.
    stamp: str  # Is quick to find, and changes whenever the records do.

    def __len__(self) -> int: ...

    def read(self, numbers: Sequence[int]) -> list[Record]: ...

    def decode(self, data: bytes) -> Pixels: ...

    def describe(self, number: int) -> str: ...
