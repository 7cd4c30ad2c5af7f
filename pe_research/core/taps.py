"""The one way to look inside a model: named points, at which it hands values to `Context.tap`.

A model hands over only what it computes anyway, and with no reader it gets the same value back,
so its program is the same as if there were no taps.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

Point = Literal[
    "tokens",  # The embedded tokens or patches, before the encoding has touched them.
    "positions",  # What the encoding is shown: at the input, and then in each layer.
    "stream",  # The input of the first block, and then the output of each.
    "attention",  # The `Call` of each layer that is not recurrent.
    "hooked",  # q and k after the `qkv` hook. It lies inside a loop, so it is not recorded.
    "attention_output",  # After the output projection, before the residual sum.
    "neurons",  # The MLP's hidden layer, after its activation.
]
Value = TypeVar("Value")
Tap = Callable[[Point, Any], Any]


class Recorder:
    """A tap that keeps all that passes, after any change that it is asked to make."""

    def __init__(self, changes: Mapping[str, Callable[[Any], Any]]) -> None:
        self._changes = changes
        self.seen: dict[Point, list[Any]] = defaultdict(list)

    def __call__(self, point: Point, value: Any) -> Any:
        if point in self._changes:
            value = self._changes[point](value)
        if point != "hooked":
            self.seen[point].append(value)
        return value
