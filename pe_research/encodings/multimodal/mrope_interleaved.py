"""MRoPE-Interleave: M-RoPE whose pairs cycle through time, row and column.

With `sections` (t, r, c), by default as 6 : 5 : 5, pair m follows the row if m mod 3 = 1 and
m < 3r, the column if m mod 3 = 2 and m < 3c, and otherwise time. `spatial_reset` counts each clip's
rows and columns from 0. The paper has it; its code's default, and Qwen3-VL, do not. That code cuts
a video into single frames. Here a clip stays whole, and its time id is s + f.
"""

import dataclasses

import numpy as np
from jaxtyping import Array, Float, Int

from pe_research.core import Context, Count, Dims, Setup
from pe_research.encodings.multimodal.mrope import three_ids
from pe_research.encodings.multimodal.segments import Clips, MixedRope, require_sections, split


@dataclasses.dataclass(frozen=True)
class MropeInterleaved(MixedRope):
    """Gives frame, row and column every third pair, so that each spans all frequencies."""

    name = "mrope_interleaved"
    paper = "Huang et al. 2025, arXiv 2510.23095"
    evidence = "authors' code"

    sections: tuple[Count, ...] | None = None
    spatial_reset: bool = True

    def shares(self, dims: Dims) -> tuple[int, ...]:
        return split(dims.head_width // 2, (6, 5, 5)) if self.sections is None else self.sections

    def check(self, setup: Setup) -> None:
        super().check(setup)
        require_sections(self.name, self.shares(setup.dims), setup.dims)

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K 3"]:
        return three_ids(clips, ctx, self.spatial_reset)

    def axes(self, dims: Dims) -> Int[np.ndarray, "1 M"]:
        pair = np.arange(dims.head_width // 2)
        return np.where(pair < 3 * np.array(self.shares(dims))[pair % 3], pair % 3, 0)[None]
