"""MRoPE-Interleave: M-RoPE whose pairs cycle through time, row and column.

With `sections` (t, r, c), by default as 6 : 5 : 5, pair m follows the row if m mod 3 = 1 and
m < 3r, the column if m mod 3 = 2 and m < 3c, and otherwise time. `spatial_reset` counts each clip's
rows and columns from 0. The paper has it; its code's default, and Qwen3-VL, do not. That code cuts
a video into single frames. Here a clip stays whole, and its time id is s + f.
"""

import dataclasses

import numpy as np
from jaxtyping import Array, Float, Int

from pe_research.core import Context, Dims
from pe_research.encodings.multimodal.mrope import three_ids
from pe_research.encodings.multimodal.segments import Clips, SectionedRope


@dataclasses.dataclass(frozen=True)
class MropeInterleaved(SectionedRope):
    """Gives frame, row and column every third pair, so that each spans all frequencies."""

    name = "mrope_interleaved"
    paper = "Huang et al. 2025, arXiv 2510.23095"
    evidence = "authors' code"
    proportions = (6, 5, 5)

    spatial_reset: bool = True

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K 3"]:
        return three_ids(clips, ctx, self.spatial_reset)

    def axes(self, dims: Dims) -> Int[np.ndarray, "1 M"]:
        pair = np.arange(dims.head_width // 2)
        return np.where(pair < 3 * np.array(self.shares(dims))[pair % 3], pair % 3, 0)[None]
