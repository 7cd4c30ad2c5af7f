"""HoPE: a frame is at t = s + gamma f, and its rows and columns are centred on t.

The ids are t + r - floor((R - 1)/2) and t + c - floor((C - 1)/2), and the counter goes on from the
last t plus 1. With `sections` (t, r, c), by default as 2 : 3 : 3, the r + c highest frequencies
alternate between row and column. The t lowest are not rotated, even for text. Training draws gamma
for each clip from `gammas`, and tests use `gamma`, for which the authors' code has no default.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pe_research.core import Context, Dims, Positive, Setup, UsageError
from pe_research.encodings.multimodal.segments import Clips, SectionedRope
from pe_research.encodings.positions.scheme import is_drawing


@dataclasses.dataclass(frozen=True)
class Hope(SectionedRope):
    """Centres each frame on a randomly scaled time, and drops the lowest frequencies."""

    name = "hope"
    paper = "Li et al. 2025, arXiv 2505.20444"
    evidence = "authors' code"
    shift_invariant = True

    gamma: Positive = 1.0
    gammas: tuple[Positive, ...] = (0.5, 0.75, 1.0, 1.25, 1.5)

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if not self.gammas:
            raise UsageError("hope's gammas is empty. List at least one, as in [1].")

    def ids(self, clips: Clips, ctx: Context) -> Float[Array, "K 3"]:
        gamma = clips.drawn(self.gammas, "hope", ctx) if is_drawing(ctx) else self.gamma
        time = clips.start(gamma * (clips.frames - 1) + 1, ctx) + gamma * clips.frame
        centred = clips.within - jnp.maximum(clips.size - 1, 0) // 2
        return time[:, None] + centred * np.array([0, 1, 1])

    def axes(self, dims: Dims) -> Int[np.ndarray, "1 M"]:
        pair = np.arange(dims.head_width // 2)
        return np.where(pair < sum(self.shares(dims)[1:]), 1 + pair % 2, -1)[None]
