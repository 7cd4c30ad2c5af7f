"""M-RoPE: a visual token has the ids s + (f, r, c), and a text token three equal ones.

A clip advances the counter by max(F, R, C). `sections` cuts the pairs into three sections, for
time, row and column, by default as 2 : 3 : 3. Each pair keeps its frequency, so time has the
highest and the column the lowest: with narrow heads, lower `base` or columns will hardly rotate.
"""

import dataclasses

import numpy as np
from jaxtyping import Array, Float, Int

from pe_research.core import Context, Dims
from pe_research.encodings.multimodal.segments import Clips, SectionedRope


def three_ids(clips: Clips, ctx: Context, reset: bool = False) -> Float[Array, "K 3"]:
    """With `reset`, a clip's rows and columns count from 0."""
    start = clips.start(clips.size.max(-1), ctx)[:, None]
    kept = ~(clips.is_visual[:, None] & np.array([False, reset, reset]))
    return start * kept + clips.within


@dataclasses.dataclass(frozen=True)
class Mrope(SectionedRope):
    """Rotates three sections of pairs by a token's frame, row and column."""

    name = "mrope"
    paper = "Wang et al. 2024, arXiv 2409.12191"
    evidence = "library"
    shift_invariant = True

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K 3"]:
        return three_ids(clips, ctx)

    def axes(self, dims: Dims) -> Int[np.ndarray, "1 M"]:
        return np.repeat(np.arange(3), self.shares(dims))[None]
