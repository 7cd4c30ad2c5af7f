"""The size of an image in pixels, as configs and records write it."""

import re
from typing import Annotated, Any, Literal

from pe_research.core.options import Parsed, Size, convert
from pe_research.errors import UsageError

Shape = tuple[int, int]  # Height and width, or rows and columns.
Growth = Literal["resize", "canvas"]  # How a task's images are made larger.


def _canonical(value: Any, name: str) -> int | str:
    """28 for a square, and otherwise "28x56". Unlike a pair, these come back from JSON as is."""
    sides = value if isinstance(value, list | tuple) else [value, value]
    if isinstance(value, str):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[xX\u00d7]\s*([0-9]{1,9})\s*)?", value)
        sides = [int(match[1]), int(match[2] or match[1])] if match else []
    if len(sides) != 2:
        raise UsageError(f"{name} must be a side such as 28, or '28x56', not {value!r}.")
    height, width = (convert(side, Size, name) for side in sides)
    return height if height == width else f"{height}x{width}"


Resolution = Annotated[int | str, Parsed(_canonical)]


def resolution_of(shape: Shape) -> Resolution:
    return _canonical(shape, "A resolution")


def shape_of(resolution: Resolution) -> Shape:
    height, _, width = str(resolution).partition("x")
    return int(height), int(width or height)
