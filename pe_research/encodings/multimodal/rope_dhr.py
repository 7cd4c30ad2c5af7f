"""RoPE-DHR: each token of a frame borrows the id of its position in a thumbnail of n by n tokens.

n is `tile_side`. A frame is cut into Y by X tiles of that size, and token (a, b) of tile (j, i) has
the id s + n p(j + a/(n-1), Y) + p(i + b/(n-1), X), where p(x, Y) = floor(x (n/Y - 1e-6)). So each
tile is sampled from edge to edge, as in the authors' code; the floor is taken in whole numbers
here.

A frame takes up n^2 ids however large it is. An image of n by n that directly follows a larger one
is its thumbnail, and shares them. The paper has no video, and no tiles that are partly filled.
"""

import dataclasses
from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pe_research.core import Context, Params, Setup
from pe_research.core.options import Within
from pe_research.encodings.multimodal.segments import Clips, MixedScheme


def in_thumbnail(position: Int[Array, "K"], size: Int[Array, "K"], side: int) -> Int[Array, "K"]:
    """Along one axis."""
    tile, within = jnp.divmod(position, side)
    tiles = jnp.maximum(-(-size // side), 1)
    return jnp.maximum((tile * (side - 1) + within) * side - 1, 0) // ((side - 1) * tiles)


@dataclasses.dataclass(frozen=True)
class RopeDhr(MixedScheme):
    """Gives a frame of any resolution the ids of one thumbnail."""

    name = "rope_dhr"
    paper = "Liu et al. 2025, arXiv 2506.06279"
    evidence = "authors' code"

    tile_side: Annotated[int, Within(lambda n: 2 <= n <= 256, "from 2 to 256")] = 16

    def shows(self, setup: Setup) -> Setup:
        # At the worst, every token is a frame.
        return dataclasses.replace(setup, span=setup.span * self.tile_side**2, rising=False)

    def positions(
        self, params: Params, pos: Float[Array, "K A"], ctx: Context
    ) -> Float[Array, "K A"]:
        clips, side = Clips.of(ctx), self.tile_side
        frame, row, column, frames, rows, columns = clips
        is_tiled = (frames == 1) & (jnp.maximum(rows, columns) > side)
        previous = jnp.maximum(ctx.keys.index - row * columns - column - 1, 0)
        is_thumbnail = (frames == 1) & (rows == side) & (columns == side) & is_tiled[previous]
        start = clips.start(~is_thumbnail * frames * side**2, ctx)
        within = side * in_thumbnail(row, rows, side) + in_thumbnail(column, columns, side)
        return (start + (frame - is_thumbnail) * side**2 + within)[:, None]
