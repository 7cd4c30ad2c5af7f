"""The least base of RoPE for a length, by Men et al. 2024, arXiv 2405.14591.

B(r) = sum_m cos(r * theta_m) is how much more a query attends to a similar key than to a random
one, at distance r. The bound is the least base with B(r) >= 0 for every whole r up to the length.
"""

import numpy as np
from jaxtyping import Float, Int

from pe_research.core import Size, UsageError
from pe_research.core.options import convert
from pe_research.encodings.sequence.rope import rope_frequencies

_STEP = 1.01
_LARGEST_BASE = 1e36  # That rope takes.
_DISTANCES_AT_ONCE = 256


def lead(distance: Int[np.ndarray, "N"], width: int, base: float) -> Float[np.ndarray, "N"]:
    """B at each distance, in float64."""
    return np.cos(np.outer(distance, rope_frequencies(width, base))).sum(-1)


def base_bound(length: int, width: int) -> float:
    """The least power of 1.01 that suits `length`, for a RoPE that rotates `width` channels.

    Some larger bases fail again, so use the value as it is and do not round it.
    """
    length, width = convert(length, Size, "length"), convert(width, Size, "width")
    if width % 2:
        raise UsageError(f"RoPE rotates pairs of channels, so width must be even, not {width}.")
    # Longest first, since a base that fails mostly does so there.
    parts = np.array_split(np.arange(length, 0, -1), -(-length // _DISTANCES_AT_ONCE))
    for base in _STEP ** np.arange(np.log(_LARGEST_BASE) // np.log(_STEP)):
        if all(lead(part, width, base).min() >= 0 for part in parts):
            return float(base)
    raise UsageError(f"No base suits {length:,} tokens at a width of {width}. Use a wider head.")
