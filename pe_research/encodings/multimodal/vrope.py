"""VRoPE: a visual token has four ids, which count from the four corners of its frame.

With r' = R - 1 - r, c' = C - 1 - c and S = R + C - 1, they are s + fS + (r + c, r + c', r' + c,
r' + c'), and pair m follows number m mod 4. A clip advances the counter by FS, so a finer grid
also stretches time.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pe_research.core import Context, Dims, Setup, UsageError
from pe_research.encodings.multimodal.segments import Clips, MixedRope


@dataclasses.dataclass(frozen=True)
class Vrope(MixedRope):
    """Counts along both diagonals of a frame, in both directions, so that no corner is favoured."""

    name = "vrope"
    paper = "Liu et al. 2025, arXiv 2502.11664"
    evidence = "authors' code"
    shift_invariant = True

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if setup.dims.head_width < 8:
            raise UsageError("vrope has four ids, so it needs heads at least 8 wide. Widen them.")

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K 4"]:
        frame, row, column, frames, rows, columns = clips
        stride = rows + columns - 1
        corners = [r + c for r in (row, rows - 1 - row) for c in (column, columns - 1 - column)]
        within = clips.is_visual * (frame * stride + jnp.stack(corners))
        return (clips.start(frames * stride, ctx) + within).T

    def axes(self, dims: Dims) -> Int[np.ndarray, "1 M"]:
        return np.arange(dims.head_width // 2)[None] % 4
