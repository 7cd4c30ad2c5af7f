"""Checks of the arrays that users pass to public functions."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import ArrayLike

from pe_research.errors import UsageError


def require_shapes(
    function: str, sizes: Mapping[str, int], **arrays: tuple[ArrayLike, str]
) -> None:
    """Each array must have the axes named beside it, as in `q=(q, "Q H Dh")`.

    An axis has the length that `sizes` gives it, or else that of its first use.
    """
    known = dict(sizes)
    for name, (array, named) in arrays.items():
        shape, axes = np.shape(array), named.split()
        wanted = ", ".join(f"{axis}={known[axis]}" if axis in known else axis for axis in axes)
        lengths = zip(axes, shape, strict=False)
        if len(shape) != len(axes) or any(known.setdefault(axis, n) != n for axis, n in lengths):
            raise UsageError(f"{function} needs {name} of shape ({wanted}), not {shape}.")
