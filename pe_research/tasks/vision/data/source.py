"""What a data set offers, wherever it is kept: numbered records that can be read in any order."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Shaped

# As stored. Those of more than 8 bits may end in a channel of alpha.
Samples = Shaped[np.ndarray, "h w C"]
# With one channel or three, from 0 to 255: uint8, or float32 where 8 bits would lose depth.
Pixels = Shaped[np.ndarray, "h w C"]
Record = tuple[bytes, int]  # An image as it is stored, and its label.


class ImageRecords(Protocol):
    where: str  # A folder or a name, for messages.
    classes: list[str]
    count: int
    training: int  # How many of the records are for training. The rest, if any, are for tests.
    skipped: list[str]  # Folders or splits that are not used.
    stamp: str  # Is quick to find, and changes whenever the records do.

    def read(self, numbers: Sequence[int]) -> list[Record]: ...

    def decode(self, data: bytes) -> Samples: ...

    def describe(self, number: int) -> str: ...
