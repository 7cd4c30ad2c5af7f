"""Multi-head RoPE: runs of heads follow time, row and column, each on all of its pairs.

The ids are those of `mrope_interleaved`. `heads` gives the three runs, by default all heads as
2 : 3 : 3. Heads that are left over are not rotated, even for text.
"""

import dataclasses

import numpy as np
from jaxtyping import Array, Float, Int

from pe_research.core import Context, Count, Dims, Setup, UsageError
from pe_research.encodings.multimodal.mrope import three_ids
from pe_research.encodings.multimodal.segments import Clips, MixedRope, split


@dataclasses.dataclass(frozen=True)
class Mhrope(MixedRope):
    """Gives frame, row and column heads of their own."""

    name = "mhrope"
    paper = "Huang et al. 2025, arXiv 2510.23095"
    evidence = "authors' code"

    heads: tuple[Count, ...] | None = None
    spatial_reset: bool = True

    def runs(self, dims: Dims) -> tuple[int, ...]:
        return split(dims.heads, (2, 3, 3)) if self.heads is None else self.heads

    def check(self, setup: Setup) -> None:
        super().check(setup)
        runs, heads = self.runs(setup.dims), setup.dims.heads
        if len(runs) != 3 or min(runs) < 1 or sum(runs) > heads:
            raise UsageError(
                f"mhrope needs a head or more for each of time, row and column, and cannot share "
                f"{heads} as {list(runs)}. Raise model.heads, or change its option heads."
            )

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K 3"]:
        return three_ids(clips, ctx, self.spatial_reset)

    def axes(self, dims: Dims) -> Int[np.ndarray, "H 1"]:
        runs = self.runs(dims)
        return np.repeat([0, 1, 2, -1], [*runs, dims.heads - sum(runs)])[:, None]
