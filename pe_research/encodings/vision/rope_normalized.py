"""Normalized RoPE: `rope_axial` at the coordinates span * r/(R-1) and span * c/(C-1).

Every grid of R by C patches is stretched over the same range, so a finer grid is interpolated and
its aspect ratio is lost. This follows the code of STAR, whose function has a span of 32, and most
of whose configs have 64 with a base of 10000. On a small grid those put neighbours many radians
apart, so by default each axis spans what it does in training, where the method is `rope_axial`.

A side of one patch, which is 0/0 in the source, sits at 0, and so does a class token. A scheme's
positions are scaled by the same factors, even if they lie beyond the grid.
"""

import dataclasses

import numpy as np
from jaxtyping import Array, Float

from pe_research.core import Context, Params, Positive
from pe_research.encodings.vision.rope_axial import RopeAxial, column_first_angles


def _steps(grid: tuple[int, ...] | None) -> np.ndarray:
    return np.maximum(np.array(grid, np.float32) - 1, 1)


@dataclasses.dataclass(frozen=True)
class RopeNormalized(RopeAxial):
    """Axial RoPE with every grid stretched over the same range of coordinates."""

    name = "rope_normalized"
    paper = "Ma et al. 2024, arXiv 2406.10797"
    evidence = "authors' code"

    span: Positive | None = None

    def key_angles(self, params: Params, ctx: Context) -> Float[Array, "K 1 M"]:
        stretch = (self.span or _steps(ctx.dims.train_grid)) / _steps(ctx.grid)
        return column_first_angles(ctx.keys.pos * stretch, ctx.dims.head_width, self.base)
